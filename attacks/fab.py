"""Croce and Hein, "Minimally Distorted Adversarial Examples with a Fast Adaptive Boundary Attack" (2020)."""

import dataclasses
from typing import Any

import numpy as np
from keras import ops

from attacks import losses
from attacks.base import FixedBudgetAttack, check_minimums
from attacks.candidates import BestCandidates, run_restarts, select_per_example
from attacks.inputs import AttackInputs
from attacks.iterative import Batch, IterativeAttack, SearchState
from attacks.oracle import LossAndGradient, Oracle
from attacks.threats import L2, PIXEL_AXES, Linf, expand_to_images
from prefilter import backend
from prefilter.backend import Tensor
from prefilter.errors import InputError

_MAX_BIAS, _OVERSHOOT, _BACKWARD_STEP = 0.1, 1.05, 0.9


@dataclasses.dataclass(frozen=True)
class FAB(IterativeAttack[Tensor], FixedBudgetAttack):
    """The targeted FAB attack. It follows the boundary towards the image, and stops once it is within the budget.

    Attributes:
        steps: The number of projections for each class.
        rivals: The number of wrong classes to target in turn, by descending logit.
    """

    steps: int = 100
    rivals: int = 9

    def __post_init__(self) -> None:
        check_minimums(self, steps=1, rivals=1)
        if not isinstance(self.threat, Linf | L2):
            raise InputError(f"Expected an L∞ or L2 threat for FAB. Received {self.threat}.")

    @property
    def loss_function(self) -> losses.Loss:
        return losses.Loss("gap")

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        classes = inputs.rank_wrong_classes(self.rivals)

        def search_target(rank: int, indices: np.ndarray) -> BestCandidates:
            selected = dataclasses.replace(inputs.select(indices), targets=classes[indices, rank])
            return IterativeAttack.search(self, model, selected, seed)

        return run_restarts(inputs, classes.shape[1], search_target)

    def score_candidates(self, state: SearchState[Tensor], logits: Tensor) -> tuple[BestCandidates, Tensor]:
        scored, has_succeeded = super().score_candidates(state, logits)
        is_inside = self.threat.compute_norm(state.candidates - state.batch.images) <= self.threat.radius
        return scored._replace(margins=ops.where(is_inside, scored.margins, -np.inf)), has_succeeded & is_inside

    def init_state(self, batch: Batch, seed: Tensor) -> tuple[Tensor, Tensor]:
        """The variable counts projections. It is negated after a backward step, which is not repeated."""
        return batch.images, batch.fill(0)

    def update_state(
        self, state: SearchState[Tensor], result: LossAndGradient, seed: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        images, current, count = state.batch.images, state.candidates, ops.abs(state.variables)
        image_loss = result.loss + ops.sum(result.gradient * (images - current), PIXEL_AXES)
        from_current, from_image = (
            self._project(x, result.gradient, loss) for x, loss in ((current, result.loss), (images, image_loss))
        )
        current_norm, image_norm = (
            ops.maximum(self.threat.compute_norm(step), 1e-8) for step in (from_current, from_image)
        )
        bias = expand_to_images(ops.minimum(current_norm / (current_norm + image_norm), _MAX_BIAS))
        projected = (1 - bias) * (current + _OVERSHOOT * from_current) + bias * (images + _OVERSHOOT * from_image)
        is_adversarial = losses.compute_margin(result.logits, state.batch.labels, state.batch.targets, False) > 0
        steps_back = is_adversarial & (state.variables > 0)
        candidates = select_per_example(
            steps_back, images + _BACKWARD_STEP * (current - images), ops.clip(projected, 0.0, 1.0)
        )
        return candidates, ops.where(steps_back, -count, count + 1), count >= self.steps

    def _project(self, images: Tensor, gradient: Tensor, loss: Tensor) -> Tensor:
        """Returns the smallest step inside [0, 1] that makes the linearized `loss` zero, by bisecting its log scale."""
        gradient = -expand_to_images(ops.sign(loss)) * gradient
        direction = self.threat.compute_steepest_direction(gradient)

        def get_step(log_scale: Tensor) -> Tensor:
            return ops.clip(images + expand_to_images(2.0**log_scale) * direction, 0.0, 1.0) - images

        def bisect(_: Any, bounds: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            middle = (bounds[0] + bounds[1]) / 2
            reaches = ops.sum(gradient * get_step(middle), PIXEL_AXES) >= ops.abs(loss)
            return ops.where(reaches, bounds[0], middle), ops.where(reaches, middle, bounds[1])

        return get_step(backend.repeat(16, bisect, (ops.zeros_like(loss) - 20, ops.zeros_like(loss) + 12))[1])
