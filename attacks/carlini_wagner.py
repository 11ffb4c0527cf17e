"""Carlini and Wagner, "Towards Evaluating the Robustness of Neural Networks" (2017)."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from keras import ops

from attacks import boundary, losses
from attacks.base import MinimumNormAttack, check_minimums
from attacks.candidates import BestCandidates, select_per_example
from attacks.inputs import AttackInputs
from attacks.iterative import Batch, IterativeAttack, SearchState
from attacks.oracle import LossAndGradient, Oracle
from attacks.threats import expand_to_images
from prefilter.backend import Tensor

# Pixels are 0.5 + _TANH_SCALE * tanh(w). At the paper's 0.5, a black or white pixel could never change.
_TANH_SCALE = 0.6
_PLATEAU_STEPS = 5


class _OptimizerState(NamedTuple):
    """Adam's state for one value of c."""

    step: Tensor
    steps_without_progress: Tensor
    plateau_count: Tensor
    first_moment: Tensor
    second_moment: Tensor
    lowest_objective: Tensor
    has_succeeded: Tensor


class _BinarySearchState(NamedTuple):
    c: Tensor
    lower_bound: Tensor
    upper_bound: Tensor
    iteration: Tensor
    best_score: Tensor


_Variables = tuple[_OptimizerState, _BinarySearchState]


@dataclasses.dataclass(frozen=True)
class CarliniWagnerL2(IterativeAttack[_Variables], MinimumNormAttack):
    """Minimizes `‖perturbation‖² + c * max(confidence - margin, 0)` with Adam and a binary search on c.

    The start, the first c and the learning rate come from the nearest linearized boundary, so nothing depends on
    the scale of the logits. Each image halves its learning rate on a plateau, and takes its next c after five.

    Attributes:
        confidence: κ, the margin that an example must reach.
        searches: The most values of c.
        steps: The most steps for each.
    """

    confidence: float = 0.0
    searches: int = 9
    steps: int = 1000
    targeted: bool = False

    def __post_init__(self) -> None:
        check_minimums(self, confidence=0, searches=1, steps=1)

    @property
    def loss_function(self) -> losses.Loss:
        return losses.Loss("margin", self.targeted)

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        nearest = boundary.find_nearest_boundary(model, inputs, inputs.images, 9, seed, self.confidence)
        start_images = np.clip(inputs.images + nearest.perturbation, 0, 1)
        best = super().search(model, dataclasses.replace(inputs, start_images=start_images), seed)
        return boundary.run_line_search(model, inputs, best.images, seed, self.confidence)

    def score_candidates(self, state: SearchState[_Variables], logits: Tensor) -> tuple[BestCandidates, Tensor]:
        """An adversarial candidate scores its inverse distance, and does not stop the search."""
        scored = super().score_candidates(state, logits)[0]
        inverse_distance = 1 / (self.threat.compute_norm(state.candidates - state.batch.images) + 1e-12)
        is_adversarial = scored.margins > self.confidence + losses.compute_margin_tolerance(logits)
        return scored._replace(margins=ops.where(is_adversarial, inverse_distance, -math.inf)), ops.zeros_like(
            is_adversarial
        )

    def _init_optimizer(self, batch: Batch) -> _OptimizerState:
        zero, zero_moment = batch.fill(0), ops.zeros_like(batch.images)
        return _OptimizerState(zero, zero, zero, zero_moment, zero_moment, batch.fill(math.inf), zero > 0)

    def init_state(self, batch: Batch, seed: Tensor) -> tuple[Tensor, _Variables]:
        search = _BinarySearchState(*map(batch.fill, (0, 0, math.inf, 0, 0)))
        return batch.start_images, (self._init_optimizer(batch), search)

    def update_state(
        self, state: SearchState[_Variables], result: LossAndGradient, seed: Tensor
    ) -> tuple[Tensor, _Variables, Tensor]:
        (optimizer, search), perturbation = state.variables, state.candidates - state.batch.images
        distance = self.threat.compute_norm(perturbation)
        # A linear model's boundary is reached for any c of at least 2 * distance / slope.
        initial_c = ops.clip(3 * distance / (self.threat.compute_norm(result.gradient) + 1e-30), 1e-12, 1e12)
        c = ops.where(state.step == 0, initial_c, search.c)
        deficit = self.confidence + losses.compute_margin_tolerance(result.logits) - result.loss
        objective = distance**2 + c * ops.maximum(deficit, 0.0)

        idle_steps = ops.where(objective < 0.99 * optimizer.lowest_objective, 0.0, optimizer.steps_without_progress + 1)
        tanh_values = (state.candidates - 0.5) / _TANH_SCALE
        gradient = 2 * perturbation - expand_to_images(ops.where(deficit >= 0, c, 0.0)) * result.gradient
        gradient *= 1 - tanh_values**2
        optimizer = _OptimizerState(
            step=optimizer.step + 1,
            steps_without_progress=ops.where(idle_steps >= _PLATEAU_STEPS, 0.0, idle_steps),
            plateau_count=optimizer.plateau_count + ops.cast(idle_steps >= _PLATEAU_STEPS, "float32"),
            first_moment=0.8 * optimizer.first_moment + 0.2 * gradient,
            second_moment=0.99 * optimizer.second_moment + 0.01 * gradient**2,
            lowest_objective=ops.where(idle_steps == 0, objective, optimizer.lowest_objective),
            has_succeeded=optimizer.has_succeeded | (deficit < 0),
        )
        learning_rate = distance / math.sqrt(math.prod(perturbation.shape[1:])) * 0.5**optimizer.plateau_count
        learning_rate *= ops.sqrt(1 - 0.99**optimizer.step) / (1 - 0.8**optimizer.step)
        update = expand_to_images(learning_rate) * optimizer.first_moment / (ops.sqrt(optimizer.second_moment) + 1e-20)
        candidates = ops.clip(0.5 + _TANH_SCALE * ops.tanh(ops.arctanh(tanh_values) - update), 0.0, 1.0)

        is_c_finished, search = (optimizer.plateau_count >= 5) | (optimizer.step >= self.steps), search._replace(c=c)
        next_search, has_converged = self._bisect_c(search, optimizer.has_succeeded, state.best.margins)
        variables = select_per_example(
            is_c_finished, (self._init_optimizer(state.batch), next_search), (optimizer, search)
        )
        return candidates, variables, is_c_finished & has_converged

    def _bisect_c(
        self, search: _BinarySearchState, success: Tensor, score: Tensor
    ) -> tuple[_BinarySearchState, Tensor]:
        """Takes one step of the binary search. It ends after `searches` steps, or when it gains less than 1%."""
        lower, upper = (
            ops.where(success, search.lower_bound, search.c),
            ops.where(success, search.c, search.upper_bound),
        )
        score, iteration = ops.maximum(score, 0.0), search.iteration + 1
        c = ops.where(ops.isfinite(upper), (lower + upper) / 2, 10 * search.c)
        has_converged = (iteration >= self.searches) | ((score > 0) & (score < 1.01 * search.best_score))
        return _BinarySearchState(c, lower, upper, iteration, score), has_converged
