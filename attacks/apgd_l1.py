"""Croce and Hein, "Mind the Box: l1-APGD for Sparse Adversarial Attacks on Image Classifiers" (2021)."""

import dataclasses
from typing import NamedTuple

import numpy as np
from keras import ops

from attacks.base import FixedBudgetAttack
from attacks.candidates import BestCandidates, select_per_example
from attacks.iterative import Batch, IterativeAttack, SearchState
from attacks.l1 import L1, project_l1
from attacks.losses import Loss
from attacks.oracle import LossAndGradient
from attacks.threats import PIXEL_AXES, expand_to_images
from prefilter import random
from prefilter.backend import Tensor


class _Variables(NamedTuple):
    best_images: Tensor
    best_gradient: Tensor
    best_loss: Tensor
    step_fraction: Tensor
    changed_count: Tensor


@dataclasses.dataclass(frozen=True)
class SparseAPGD(IterativeAttack[_Variables], FixedBudgetAttack):
    """Each step moves fewer pixels than the best iterate has changed, and is projected onto the ball and the box.

    A run spends 30% of its steps at three times the budget and 30% at twice, unless it is given a start.
    """

    threat: L1
    steps: int
    loss: Loss
    targeted: bool = False

    @property
    def loss_function(self) -> Loss:
        return self.loss

    def _get_radius(self, batch: Batch, step: Tensor | int) -> Tensor:
        phase_length = int(0.3 * self.steps)
        factor = 1 + sum(ops.cast(ops.less(step, end * phase_length), "float32") for end in (1, 2))
        return self.threat.radius * ops.where(batch.has_start, 1.0, factor)

    def score_candidates(self, state: SearchState[_Variables], logits: Tensor) -> tuple[BestCandidates, Tensor]:
        scored, has_succeeded = super().score_candidates(state, logits)
        is_inside = self._get_radius(state.batch, state.step) <= self._get_radius(state.batch, self.steps)
        return scored._replace(margins=ops.where(is_inside, scored.margins, -np.inf)), has_succeeded & is_inside

    def init_state(self, batch: Batch, seed: Tensor) -> tuple[Tensor, _Variables]:
        noisy = batch.get_start(batch.images + random.sample_normal(ops.shape(batch.images), seed))
        start = project_l1((batch.images, noisy), expand_to_images(self._get_radius(batch, 0)))
        changed_count = _count_changes(batch.images, start)
        return start, _Variables(start, ops.zeros_like(start), batch.fill(-np.inf), batch.fill(1), changed_count)

    def update_state(
        self, state: SearchState[_Variables], result: LossAndGradient, seed: Tensor
    ) -> tuple[Tensor, _Variables, Tensor]:
        batch, variables, current = state.batch, state.variables, (state.candidates, result.gradient, result.loss)
        best = select_per_example(result.loss > variables.best_loss, current, tuple(variables[:3]))
        radius = self._get_radius(batch, state.step + 1)
        is_new_phase = radius < self._get_radius(batch, state.step)
        is_checkpoint = is_new_phase | ((state.step > 0) & ops.equal(state.step % max(self.steps // 75, 1), 0))
        changed_count = ops.where(is_checkpoint, _count_changes(batch.images, best[0]), variables.changed_count)
        # While the best iterate gets sparser, the search restarts from it with a full step.
        should_restart = is_new_phase | (changed_count < 0.95 * variables.changed_count)
        step_fraction = ops.where(
            is_checkpoint, ops.maximum(variables.step_fraction / 1.5, 0.1), variables.step_fraction
        )
        step_fraction = ops.where(should_restart, 1.0, step_fraction)
        images, gradient, _ = select_per_example(should_restart, best, current)
        step_norm, pixel_count = map(expand_to_images, (step_fraction * radius, ops.maximum(changed_count / 1.5, 1.0)))
        stepped = self.threat.take_step(images, gradient, step_norm, pixel_count)
        variables = _Variables(
            best[0], best[1], ops.where(is_new_phase, -np.inf, best[2]), step_fraction, changed_count
        )
        return project_l1((batch.images, stepped), expand_to_images(radius)), variables, state.step >= self.steps


def _count_changes(images: Tensor, perturbed: Tensor) -> Tensor:
    return ops.sum(ops.cast(ops.not_equal(images, perturbed), "float32"), PIXEL_AXES)
