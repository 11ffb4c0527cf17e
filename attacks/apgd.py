"""Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
Parameter-free Attacks" (2020)."""

import dataclasses
from typing import NamedTuple

import numpy as np
from keras import ops

from attacks.apgd_l1 import SparseAPGD
from attacks.base import FixedBudgetAttack, check_minimums
from attacks.candidates import BestCandidates, run_restarts, select_per_example
from attacks.inputs import AttackInputs
from attacks.iterative import Batch, IterativeAttack, SearchState
from attacks.l1 import L1
from attacks.losses import Loss
from attacks.oracle import LossAndGradient, Oracle
from attacks.targets import rank_targets
from attacks.threats import expand_to_images
from prefilter.backend import Tensor
from prefilter.errors import InputError


class _Iterate(NamedTuple):
    images: Tensor
    gradient: Tensor
    loss: Tensor


class _Variables(NamedTuple):
    previous_images: Tensor
    previous_loss: Tensor
    best_iterate: _Iterate
    step_size: Tensor
    loss_increase_count: Tensor
    best_loss_at_checkpoint: Tensor
    halved_at_checkpoint: Tensor


@dataclasses.dataclass(frozen=True)
class APGD(IterativeAttack[_Variables], FixedBudgetAttack):
    """PGD with momentum, whose step size is halved for each image when its loss plateaus.

    Under L1, `SparseAPGD` takes its steps.

    Attributes:
        steps: The number of steps of each run.
        loss: "ce", "dlr" or "margin".
        rivals: Above 0, one run targets each of this many nearest classes in turn, and any misclassification
            counts as success. With "dlr", that is the paper's targeted APGD.
    """

    steps: int = 100
    loss: str = "ce"
    rivals: int = 0
    targeted: bool = False

    def __post_init__(self) -> None:
        check_minimums(self, steps=1, rivals=0)
        if self.targeted and self.rivals:
            raise InputError("Expected either `targeted=True` or `rivals`. Received both.")
        _ = self.loss_function

    @property
    def loss_function(self) -> Loss:
        if self.rivals and self.loss == "margin":
            return Loss("gap")
        return Loss(self.loss, self.targeted or self.rivals > 0)

    def search_once(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        """Makes one run, towards `inputs.targets` if the loss has a target."""
        if isinstance(self.threat, L1):
            return SparseAPGD(self.threat, self.steps, self.loss_function, self.targeted).search(model, inputs, seed)
        return super().search(model, inputs, seed)

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        if not self.rivals:
            return self.search_once(model, inputs, seed)
        target_classes = rank_targets(model, inputs, self.threat, max(self.rivals, 32), seed)[0][:, : self.rivals]

        def search_target(rank: int, indices: np.ndarray) -> BestCandidates:
            selected = dataclasses.replace(inputs.select(indices), targets=target_classes[indices, rank])
            return self.search_once(model, selected, seed * 1009 + rank)

        return run_restarts(inputs, target_classes.shape[1], search_target)

    def get_checkpoint_intervals(self) -> np.ndarray:
        """Returns, at each checkpoint's step, the number of steps since the previous one, and 0 elsewhere."""
        intervals = np.zeros(self.steps + 1, np.float32)
        interval, decrement, minimum = (max(int(fraction * self.steps), 1) for fraction in (0.22, 0.03, 0.06))
        step = interval
        while step <= self.steps:
            intervals[step] = interval
            interval = max(interval - decrement, minimum)
            step += interval
        return intervals

    def init_state(self, batch: Batch, seed: Tensor) -> tuple[Tensor, _Variables]:
        start = batch.get_start(self.threat.sample_start(batch.images, seed))
        lowest, zero, step_size = map(batch.fill, (-np.inf, 0, 2 * self.threat.radius))
        best_iterate = _Iterate(start, ops.zeros_like(start), lowest)
        return start, _Variables(start, batch.fill(np.inf), best_iterate, step_size, zero, lowest, zero > -1)

    def update_state(
        self, state: SearchState[_Variables], result: LossAndGradient, seed: Tensor
    ) -> tuple[Tensor, _Variables, Tensor]:
        variables, current = state.variables, _Iterate(state.candidates, result.gradient, result.loss)
        best_iterate = select_per_example(result.loss > variables.best_iterate.loss, current, variables.best_iterate)
        increase_count = variables.loss_increase_count + ops.cast(result.loss > variables.previous_loss, "float32")
        interval = ops.take(self.get_checkpoint_intervals(), ops.minimum(state.step, self.steps))
        is_checkpoint = interval > 0
        has_plateaued = ~variables.halved_at_checkpoint & (best_iterate.loss <= variables.best_loss_at_checkpoint)
        should_halve = is_checkpoint & ((increase_count <= 0.75 * interval) | has_plateaued)
        images, gradient, _ = select_per_example(should_halve, best_iterate, current)
        step_size = ops.where(should_halve, variables.step_size / 2, variables.step_size)

        stepped = self.threat.project(
            state.batch.images, self.threat.take_step(images, gradient, expand_to_images(step_size))
        )
        weight = expand_to_images(ops.where(state.step > 0, 0.75, 1.0))
        with_momentum = images + weight * (stepped - images) + (1 - weight) * (images - variables.previous_images)
        variables = _Variables(
            previous_images=images,
            previous_loss=result.loss,
            best_iterate=best_iterate,
            step_size=step_size,
            loss_increase_count=ops.where(is_checkpoint, 0.0, increase_count),
            best_loss_at_checkpoint=ops.where(is_checkpoint, best_iterate.loss, variables.best_loss_at_checkpoint),
            halved_at_checkpoint=ops.where(is_checkpoint, should_halve, variables.halved_at_checkpoint),
        )
        return self.threat.project(state.batch.images, with_momentum), variables, state.step >= self.steps
