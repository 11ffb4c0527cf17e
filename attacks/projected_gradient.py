"""Projected gradient ascent, the loop behind FGSM, PGD and MIM."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from attacks import cleverhans_adapter
from attacks.base import FixedBudgetAttack
from attacks.candidates import BestCandidates
from attacks.inputs import AttackInputs
from attacks.losses import Loss
from attacks.oracle import Oracle, Query, differentiate_loss
from attacks.outputs import Classifier
from attacks.threats import PIXEL_AXES, Threat, normalize_gradient
from prefilter import backend, random
from prefilter.backend import Tensor


class PGDConfig(NamedTuple):
    """`step_norm` is the norm of each step. `decay` is the momentum's; None means no momentum."""

    steps: int
    step_norm: float
    random_start: bool
    loss_function: Loss
    decay: float | None = None


def run_gradient_ascent(
    compute_gradient: Callable[[Tensor, Any], Tensor],
    threat: Threat,
    images: Tensor,
    start: Tensor,
    config: PGDConfig,
) -> Tensor:
    """Returns the last iterate. `compute_gradient(iterate, step_index)` receives every earlier one."""

    def take_step(index: Any, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        iterate, momentum = state
        direction = compute_gradient(iterate, index)
        if config.decay is not None:
            direction = normalize_gradient(direction)
            magnitude = ops.maximum(ops.mean(ops.abs(direction), PIXEL_AXES, keepdims=True), 1e-12)
            direction = momentum = config.decay * momentum + direction / magnitude
        stepped = threat.take_step(iterate, direction, config.step_norm)
        # As in CleverHans, PGD clips before it projects and MIM does not. It matters only under L2.
        return threat.project(images, ops.clip(stepped, 0.0, 1.0) if config.decay is None else stepped), momentum

    return backend.repeat(config.steps, take_step, (start, ops.zeros_like(start)))[0]


@dataclasses.dataclass(frozen=True)
class ProjectedGradientAttack(FixedBudgetAttack):
    """Runs every step on every image and returns the last iterate, as the papers do."""

    targeted: bool = dataclasses.field(default=False, kw_only=True)

    @property
    @abc.abstractmethod
    def config(self) -> PGDConfig: ...

    @property
    def engine(self) -> str:
        return "cleverhans" if cleverhans_adapter.can_run(self.threat, self.config.step_norm) else "defenselab"

    @property
    def pass_count(self) -> float:
        return self.config.steps + 1

    def perturb(self, classifier: Classifier, images: Tensor, labels: Tensor, seed: Tensor, scale: Any = 1.0) -> Tensor:
        """Returns the last iterate, unverified, inside a compiled training step. `scale` multiplies the budget."""

        def compute_gradient(iterate: Tensor, _: Any) -> Tensor:
            return differentiate_loss(classifier, self.config.loss_function, Query(iterate, labels, labels)).gradient

        return ops.stop_gradient(self._run_steps(compute_gradient, images, seed, scale))

    def _run_steps(
        self, compute_gradient: Callable[[Tensor, Any], Tensor], images: Tensor, seed: Tensor, scale: Any
    ) -> Tensor:
        config, threat = self.config._replace(step_norm=self.config.step_norm * scale), self.threat.scale_budget(scale)
        start = threat.sample_start(images, seed) if config.random_start else images
        run = cleverhans_adapter.run_gradient_ascent if self.engine == "cleverhans" else run_gradient_ascent
        return run(compute_gradient, threat, images, start, config)

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        best, output = self.search_with_output(model, inputs, seed)
        last = BestCandidates.score(output, model.compute_logits(output, seed), inputs, inputs.targeted)
        best.update_best(np.arange(len(inputs)), last)
        return best

    def search_with_output(self, model: Oracle, inputs: AttackInputs, seed: int) -> tuple[BestCandidates, np.ndarray]:
        batches = []
        for indices, size in model.iterate_batches(len(inputs)):
            arrays = self._search_batch(model, inputs.select(indices), random.create_seed(seed, indices[0]))
            batches.append([np.asarray(array)[:size] for array in arrays])
        *best, last_iterate = map(np.concatenate, zip(*batches, strict=True))
        return BestCandidates(*best), last_iterate

    def _search_batch(self, model: Oracle, inputs: AttackInputs, seed: Tensor) -> tuple[Tensor, ...]:
        clean = Query(*map(ops.convert_to_tensor, (inputs.images, inputs.labels, inputs.targets)))
        best, update_best = BestCandidates.create_empty(inputs), _compile_update(inputs.targeted)

        def compute_gradient(iterate: Tensor, index: int) -> Tensor:
            nonlocal best
            query = clean._replace(images=iterate)
            result = model.compute_loss_and_gradient(
                self.config.loss_function, query, random.fold_seed(seed, index + 1)
            )
            best = update_best((best, query, result.logits))
            return result.gradient

        last_iterate = self._run_steps(compute_gradient, clean.images, seed, 1.0)
        return *best, last_iterate


@functools.cache
def _compile_update(targeted: bool) -> Callable[..., BestCandidates]:
    def update_best(arguments: tuple[BestCandidates, Query, Tensor]) -> BestCandidates:
        best, query, logits = arguments
        return best.select_best(BestCandidates.score(query.images, logits, query, targeted))

    return backend.compile(update_best)
