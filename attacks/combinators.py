"""Attacks that wrap other attacks."""

import dataclasses
from typing import Any

import numpy as np

from attacks import surrogates
from attacks.base import Attack, check_minimums
from attacks.boundary_search import BoundaryNormalGradient, BoundarySearch
from attacks.candidates import BestCandidates, run_restarts
from attacks.estimators import ExpectedGradient, FiniteDifferenceGradient, SurrogateGradient
from attacks.inputs import AttackInputs
from attacks.oracle import GradientEstimator, Oracle
from prefilter.errors import InputError


@dataclasses.dataclass(frozen=True)
class _AttackWrapper(Attack):
    attack: Attack

    def __post_init__(self) -> None:
        for name in ("threat", "targeted"):
            object.__setattr__(self, name, getattr(self.attack, name))

    @property
    def engine(self) -> str:
        return self.attack.engine

    @property
    def minimizes_norm(self) -> bool:
        return self.attack.minimizes_norm


@dataclasses.dataclass(frozen=True)
class Restarts(_AttackWrapper):
    """Runs `attack` up to `count` times, each time on the images not yet broken."""

    count: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_minimums(self, count=1)

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        def restart(restart_index: int, indices: np.ndarray) -> BestCandidates:
            return self.attack.search(model, inputs.select(indices), seed * 1013 + restart_index)

        return run_restarts(inputs, self.count, restart)


@dataclasses.dataclass(frozen=True)
class Chain(_AttackWrapper):
    """Runs `attack`, and where it fails runs `then` from its best candidates. APGD and RandomSearch use such starts."""

    then: Attack

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        best = BestCandidates(*map(np.array, self.attack.search(model, inputs, seed)))
        indices = np.flatnonzero(~(best.margins > 0))
        if len(indices):
            remaining = dataclasses.replace(inputs, start_images=best.images).select(indices)
            best.update_best(indices, self.then.search(model, remaining, seed))
        return best


class _EstimatorWrapper(_AttackWrapper):
    """Runs `attack` with another gradient estimator."""

    def build_estimator(self, model: Oracle, inputs: AttackInputs) -> GradientEstimator:
        raise NotImplementedError

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        return self.attack.search(model.with_estimator(self.build_estimator(model, inputs)), inputs, seed)

    def search_with_output(
        self, model: Oracle, inputs: AttackInputs, seed: int
    ) -> tuple[BestCandidates, np.ndarray | None]:
        return self.attack.search_with_output(model.with_estimator(self.build_estimator(model, inputs)), inputs, seed)


@dataclasses.dataclass(frozen=True)
class EOT(_EstimatorWrapper):
    """Averages the gradients of `attack` over several samples (Athalye et al. 2018).

    Attributes:
        draws: The number of samples, each with new randomness inside the model.
        noise: Each sample adds uniform noise within ±`noise` to each pixel. Success is judged without it.
    """

    draws: int = 8
    noise: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_minimums(self, draws=1, noise=0)

    def build_estimator(self, model: Oracle, inputs: AttackInputs) -> GradientEstimator:
        return ExpectedGradient(model.estimator, self.draws, self.noise)


@dataclasses.dataclass(frozen=True)
class Transfer(_EstimatorWrapper):
    """Runs `attack` with the gradients of a surrogate model, and evaluates every iterate on the real one.

    Attributes:
        source: The surrogate. The default is the same model without its filter.
    """

    source: Any = None

    def build_estimator(self, model: Oracle, inputs: AttackInputs) -> GradientEstimator:
        source = self.source
        if source is None:
            source = surrogates.build_surrogates(model.classifier, inputs.images[:4]).get("transfer")
        if source is None:
            raise InputError("Found no filter to remove from this model. Pass Transfer(attack, source=...).")
        return SurrogateGradient(model.wrap_surrogate(source, inputs.images))


@dataclasses.dataclass(frozen=True)
class FiniteDifference(_EstimatorWrapper):
    """Runs `attack` with gradients that are estimated from the model's scores."""

    def build_estimator(self, model: Oracle, inputs: AttackInputs) -> GradientEstimator:
        return FiniteDifferenceGradient(self.threat)


@dataclasses.dataclass(frozen=True)
class BoundaryNormal(_EstimatorWrapper):
    """Runs an untargeted `attack` with gradients that are estimated from labels.

    Attributes:
        queries: As in `BoundarySearch`, for each gradient.
    """

    queries: float = 4

    def build_estimator(self, model: Oracle, inputs: AttackInputs) -> GradientEstimator:
        return BoundaryNormalGradient(BoundarySearch(self.threat, self.queries))
