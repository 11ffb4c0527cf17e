"""The base classes of attacks: input validation, and the one place where results are verified."""

import abc
import dataclasses
import math
from typing import Any

import numpy as np

from attacks import losses, oracle_cache
from attacks.candidates import BestCandidates
from attacks.estimators import FallbackGradient
from attacks.inputs import AttackInputs, to_class_indices
from attacks.oracle import Oracle
from attacks.outputs import Classifier
from attacks.threats import L2, Threat
from prefilter import pixels
from prefilter.errors import InputError


@dataclasses.dataclass(frozen=True)
class Result:
    """One row per image. An image that is adversarial from the start is returned unchanged.

    Attributes:
        images: The attack's output. For FGSM, PGD and MIM, the last iterate. For the others, the input that
            succeeded, or else the one with the highest margin (minimum-norm attacks: the clean image).
        success: Whether `images` is adversarial.
        distance: From the clean image, in the threat's units. Minimum-norm attacks give L2, or infinity on failure.
        predictions: The model's classes for `images`; -1 for NaN logits.
        broken: Whether any input that the attack tried is adversarial.
        worst_images: `images` if that is adversarial, or else the input tried with the highest margin.
        worst_predictions: The model's classes for `worst_images`.
        margins: The search's own score of `worst_images`. Higher is nearer to success.
        forward_passes: The number of images evaluated.
        backward_passes: The number of gradients computed.
        nan_gradients: How many of those held NaN or infinity. Such entries were replaced by zero.
        engine: "cleverhans" or "defenselab".
    """

    images: np.ndarray
    success: np.ndarray
    distance: np.ndarray
    predictions: np.ndarray
    broken: np.ndarray
    worst_images: np.ndarray
    worst_predictions: np.ndarray
    margins: np.ndarray
    forward_passes: int
    backward_passes: int
    nan_gradients: int
    engine: str


class Attack(abc.ABC):
    """A subclass is a frozen dataclass that has a `threat` and implements `search`."""

    threat: Threat
    targeted: bool = False

    @property
    def engine(self) -> str:
        return "defenselab"

    @property
    def pass_count(self) -> float:
        """The number of passes per image, if it is known in advance."""
        return math.inf

    @property
    def minimizes_norm(self) -> bool:
        return False

    @abc.abstractmethod
    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        """Attacks `inputs`, none of which is adversarial yet. `run` verifies what is returned."""

    def search_with_output(
        self, model: Oracle, inputs: AttackInputs, seed: int
    ) -> tuple[BestCandidates, np.ndarray | None]:
        """Also returns the attack's output, if that is not its best candidate. `run` scores that output."""
        return self.search(model, inputs, seed), None

    def __call__(
        self,
        classifier: Classifier | Oracle,
        images: Any,
        labels: Any,
        seed: int = 0,
        *,
        targets: Any = None,
        batch_size: int | None = None,
    ) -> Result:
        """
        Args:
            classifier: A PyTorch module, or any callable from a batch of images to logits or probabilities.
            images: (N, height, width, channels) in [0, 1], or uint8.
            labels: Class indices, (N,) or (N, 1), or one-hot rows.
            seed: The same seed, inputs and batch size give the same result.
            targets: For a targeted attack, each image's target class.
            batch_size: The most images per pass. The default depends on their size and the device.
        """
        if self.targeted != (targets is not None):
            raise InputError("A targeted attack needs both `targeted=True` and `targets`. Received only one.")
        images = pixels.to_float_images(images)
        if not len(images):
            raise InputError("Expected at least one image. Received none.")
        model = oracle_cache.get_oracle(classifier, images, batch_size, self.pass_count)
        labels = to_class_indices(labels, len(images), model.class_count)
        targets = labels if targets is None else to_class_indices(targets, len(images), model.class_count, "targets")
        inputs = AttackInputs(images, labels, targets, model.compute_logits(images), self.targeted)
        return self.run(model.with_estimator(FallbackGradient(self.threat)), inputs, seed)

    def run(self, model: Oracle, inputs: AttackInputs, seed: int) -> Result:
        """Searches, then checks the budget and evaluates the real model, whatever the search reported."""
        model.counter.collect_nan_gradients()
        initial_counts = dataclasses.replace(model.counter)
        clean_predictions = losses.predict_array_classes(inputs.logits)
        indices = np.flatnonzero(~inputs.is_adversarial(clean_predictions))
        worst_images, worst_predictions = inputs.images.copy(), clean_predictions.copy()
        images, predictions, margins = worst_images, worst_predictions, np.full(len(inputs), np.inf, np.float32)
        if len(indices):
            remaining = inputs.select(indices)
            best, output = self.search_with_output(model, remaining, seed)
            worst_images[indices], margins[indices] = best.images, best.margins
            needs_verification = np.ones(len(indices), bool)
            if output is not None:
                images, predictions = inputs.images.copy(), clean_predictions.copy()
                logits = self._verify_candidates(model, remaining, output, seed + 1)
                images[indices], predictions[indices] = output, losses.predict_array_classes(logits)
                output_margins = np.asarray(
                    losses.compute_margin(logits, remaining.labels, remaining.targets, inputs.targeted)
                )
                # The verified output is also the worst input, unless it failed and the search has a better one.
                needs_verification = (best.margins > output_margins) & ~remaining.is_adversarial(predictions[indices])
                replaced = indices[~needs_verification]
                worst_images[replaced], worst_predictions[replaced] = images[replaced], predictions[replaced]
                margins[replaced] = output_margins[~needs_verification]
            if len(unverified := indices[needs_verification]):
                logits = self._verify_candidates(model, inputs.select(unverified), worst_images[unverified], seed)
                worst_predictions[unverified] = losses.predict_array_classes(logits)
        success, distance = inputs.is_adversarial(predictions), self.threat.compute_distance(inputs.images, images)
        return Result(
            images=images,
            success=success,
            distance=np.where(success, distance, np.float32("inf")) if self.minimizes_norm else distance,
            predictions=predictions,
            broken=inputs.is_adversarial(worst_predictions),
            worst_images=worst_images,
            worst_predictions=worst_predictions,
            margins=margins,
            forward_passes=model.counter.forward - initial_counts.forward,
            backward_passes=model.counter.backward - initial_counts.backward,
            nan_gradients=model.counter.collect_nan_gradients(),
            engine=self.engine,
        )

    def _verify_candidates(self, model: Oracle, inputs: AttackInputs, images: np.ndarray, seed: int) -> np.ndarray:
        """Checks the budget, and returns the real model's logits."""
        if not (images.min() >= 0 and images.max() <= 1 and self.threat.contains(inputs.images, images).all()):
            raise AssertionError(f"{self} left its budget or [0, 1]. This is a bug in the attack.")
        return model.compute_logits(images, seed)


@dataclasses.dataclass(frozen=True)
class FixedBudgetAttack(Attack):
    """Maximizes a loss within `threat`. With `targeted`, it is called with `targets`."""

    threat: Threat


class MinimumNormAttack(Attack):
    """Minimizes the L2 distance to an adversarial example, within a ball that contains every image."""

    threat = L2(1e30)

    @property
    def minimizes_norm(self) -> bool:
        return True


def check_minimums(attack: object, **minimums: float) -> None:
    """Checks that each named field, unless it is None, is at least the given value."""
    for name, minimum in minimums.items():
        value = getattr(attack, name)
        if value is not None and not value >= minimum:
            raise InputError(f"Expected {type(attack).__name__}'s `{name}` to be at least {minimum}. Received {value}.")
