"""Cheap checks of a model's gradient. They use only its inputs and outputs."""

import dataclasses

import numpy as np

from attacks import scores
from attacks.losses import Loss
from attacks.oracle import Query
from defenselab.evaluation.state import EvaluationState
from defenselab.storage.cache import Arrays
from prefilter import random


@dataclasses.dataclass(frozen=True)
class GradientDiagnostics:
    """
    Attributes:
        linearization_error: The median relative error of the gradient's prediction for a very small step.
        score_jump: See `scores.measure_score_jump`.
        score_saturation: The same, for a boundary of some width.
        flat_score_fraction: Of the images, those whose loss is the same at a random point of the ball.
        logit_gap: The median difference between the two highest logits.
    """

    image_count: int
    zero_gradient_fraction: float
    nan_gradient_fraction: float
    linearization_error: float
    score_jump: float
    score_saturation: float
    flat_score_fraction: float
    logit_gap: float
    is_random: bool
    has_softmax: bool

    @property
    def has_gradient(self) -> bool:
        return self.zero_gradient_fraction + self.nan_gradient_fraction < 1

    @property
    def has_label_only_scores(self) -> bool:
        """Shattered scores jump everywhere, not only at a boundary, and are still useful to a search."""
        return self.score_jump > scores.MAX_SCORE_JUMP and not self.has_shattered_gradients and not self.is_random

    @property
    def has_saturated_scores(self) -> bool:
        """Whether the scores carry only the label at some distance from a boundary, and nothing can replace them."""
        is_saturated = self.flat_score_fraction > 0 or self.score_saturation > scores.MAX_SCORE_JUMP / 2
        return is_saturated and self.has_missing_gradients and not self.is_random

    @property
    def has_missing_gradients(self) -> bool:
        return self.zero_gradient_fraction > 0.1 or self.nan_gradient_fraction > 0

    @property
    def has_shattered_gradients(self) -> bool:
        return self.linearization_error > 0.5

    @property
    def has_gradient_masking(self) -> bool:
        return (
            self.has_missing_gradients or self.has_shattered_gradients or self.is_random or self.has_label_only_scores
        )


def check_gradients(state: EvaluationState, cache_key: str) -> GradientDiagnostics:
    arrays = state.runner.cache.get_or_compute(f"gradients-{cache_key}", lambda: _measure_gradients(state))
    return GradientDiagnostics(**{name: np.asarray(value).item() for name, value in arrays.items()})


def _measure_gradients(state: EvaluationState) -> Arrays:
    """Checks one batch at random points of the ball, because a clean image can lie on a discontinuity."""
    model, threat, seed = state.model, state.threat, state.runner.seed
    indices = np.random.default_rng(seed).permutation(state.correct_indices)[: model.batch_size]
    padded_indices, size = next(model.iterate_batches(len(indices)))
    images, labels = state.runner.read_images(indices)[padded_indices], state.labels[indices][padded_indices]
    start = np.asarray(threat.scale_budget(0.5).sample_start(images, random.create_seed(seed)))
    result = model.compute_exact_gradient(Loss(), Query(start, labels, labels), random.create_seed(seed))
    # The minimum keeps the step well above float32 rounding.
    stepped = np.clip(threat.take_step(start, result.gradient, max(threat.radius / 64, 5e-5)), 0, 1)
    clean, before, after = (
        np.asarray(Loss()(model.compute_logits(x, seed), labels, labels))[:size] for x in (images, start, stepped)
    )
    boundaries = scores.sample_boundaries(model, images[:size], seed)
    logits, _, gradient, is_nonfinite = (np.asarray(tensor)[:size] for tensor in result)
    predicted = (gradient * (stepped - start)[:size]).sum(axis=(1, 2, 3))
    errors = np.abs(after - before - predicted)[predicted > 0] / predicted[predicted > 0]
    sorted_logits = np.sort(np.nan_to_num(logits), axis=1).astype(np.float64)
    return {
        "image_count": size,
        "zero_gradient_fraction": np.mean(~gradient.any(axis=(1, 2, 3)) & ~is_nonfinite),
        "nan_gradient_fraction": is_nonfinite.mean(),
        "linearization_error": np.nan_to_num(np.median(errors), nan=1e9, posinf=1e9) if len(errors) else 0.0,
        "score_jump": scores.measure_score_jump(model, boundaries),
        "score_saturation": scores.measure_score_jump(model, boundaries, 1 / 16),
        "flat_score_fraction": np.mean(clean == before),
        "logit_gap": np.median(sorted_logits[:, -1] - sorted_logits[:, -2]),
        "is_random": model.is_random,
        "has_softmax": model.has_softmax,
    }
