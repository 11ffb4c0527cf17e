"""Measures a model on held-out training images, and selects the best epoch."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import attacks
from defenselab.data.split import Split
from defenselab.defenses.preprocessor import find_vote
from defenselab.training.objectives import TrainingObjective
from prefilter import backend, pixels, random

# The first of these that a run records selects its best epoch.
_SELECTION_METRICS = ("val_robust_accuracy", "val_noisy_accuracy", "val_radius", "val_accuracy")


def find_best_epoch(history: list[dict[str, Any]]) -> dict[str, Any]:
    """Ties go to the later epoch."""
    return max(reversed(history), key=lambda row: next(row[name] for name in _SELECTION_METRICS if name in row))


class Validator:
    """Reads the weights of `model` at each call of `measure`."""

    def __init__(self, model: keras.Model, objective: TrainingObjective, data: Split) -> None:
        self.model, self.objective, self.seed = model, objective, objective.config.seed
        self.images, self.labels, self.vote = pixels.to_float_images(data.read()), data.labels, find_vote(model)

    @functools.cached_property
    def compiled_model(self) -> attacks.Oracle:
        return attacks.Oracle(self.model, self.images)

    @functools.cached_property
    def _sample_logits(self) -> Callable[[np.ndarray], Any]:
        assert self.vote
        return backend.compile(self.vote.sample_logits)

    def measure(self) -> dict[str, float]:
        if self.vote:
            return self._estimate_certificates(self.vote.dither.max_radius)
        images, labels, model = self.images, self.labels, self.compiled_model
        inputs = attacks.AttackInputs(images, labels, labels, model.compute_logits(images))
        metrics = {"val_accuracy": float(np.mean(inputs.logits.argmax(axis=1) == labels))}
        if self.objective.config.sigma is not None:
            noisy = np.asarray(self.objective.perturb(self.model, images, labels, random.create_seed(self.seed), 1.0))
            metrics["val_noisy_accuracy"] = float(np.mean(model.compute_logits(noisy).argmax(axis=1) == labels))
        if self.objective.config.eps is not None:
            # `run` uses the exact gradient, also for a model that has collapsed to a constant.
            result = attacks.PGD(self.objective.threat, 10).run(model, inputs, self.seed)
            metrics["val_robust_accuracy"] = float(np.mean(~result.broken))
        return metrics

    def _estimate_certificates(self, max_radius: float) -> dict[str, float]:
        """Estimates the vote from a sample of shifts. A misclassified image has a radius of 0."""
        batches = (self.images[start : start + 20] for start in range(0, len(self.images), 20))
        logits = np.concatenate([np.asarray(self._sample_logits(batch)) for batch in batches])
        fractions = np.mean(logits.argmax(axis=2)[..., None] == np.arange(logits.shape[2]), axis=1)
        is_correct, (runner_up, top) = fractions.argmax(axis=1) == self.labels, np.sort(fractions)[:, -2:].T
        radii = is_correct * max_radius * (top - runner_up)
        return {"val_accuracy": float(is_correct.mean()), "val_radius": float(radii.mean())}
