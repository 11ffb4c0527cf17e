"""The audit's attacks, as data. `VERSION` changes with any change here, and each report records it."""

import dataclasses
from collections.abc import Callable
from typing import Literal

from attacks import (
    APGD,
    EOT,
    Attack,
    BoundarySearch,
    Chain,
    DiverseRestarts,
    NearestBoundary,
    RandomSearch,
    Square,
    Threat,
)

VERSION = 3
CURVE_FACTORS = (0.25, 0.5, 1.0, 1.5, 2.0, 4.0)

# What an attack reads: the model's gradient, a surrogate's, a finite-difference estimate, its scores or its labels.
Access = Literal["gradient", "surrogate", "estimate", "scores", "labels"]


@dataclasses.dataclass(frozen=True)
class Effort:
    """
    Attributes:
        scale: Multiplies the steps and queries of each attack.
        breadth: Multiplies the fraction of examples that a step starts with.
        tolerance: A cycle has converged if it breaks at most this fraction of all examples.
        converged_cycles: The number of consecutive converged cycles that ends the audit.
        max_cycles: The audit ends here even without convergence.
    """

    scale: float
    breadth: float
    tolerance: float
    converged_cycles: int
    max_cycles: int


EFFORTS = {
    "quick": Effort(scale=0.2, breadth=1, tolerance=0.002, converged_cycles=1, max_cycles=8),
    "standard": Effort(scale=1, breadth=1, tolerance=0.001, converged_cycles=1, max_cycles=10),
    "thorough": Effort(scale=2, breadth=3, tolerance=0, converged_cycles=3, max_cycles=24),
}


@dataclasses.dataclass(frozen=True)
class Step:
    """
    Attributes:
        build: Takes the threat and a function that scales a count by the effort.
        fractions: The fraction of the remaining examples to start with, smallest margins first, if the model's
            gradient is trusted, if it is masked, and if its scores carry only the label. A step that reads
            labels also takes the last if the scores saturate. None skips the step.
    """

    name: str
    access: Access
    build: Callable[[Threat, Callable[[int], int]], Attack]
    fractions: tuple[float | None, float | None, float | None]


def _build_square_then_apgd(threat: Threat, scale: Callable[[int], int]) -> Attack:
    """Square reaches regions that APGD's random starts miss, and APGD finds their maxima."""
    return Chain(Square(threat, scale(5000), together=8), APGD(threat, scale(100), "margin"))


def _build_smoothed_search(threat: Threat, scale: Callable[[int], int]) -> Attack:
    return Chain(EOT(APGD(threat, scale(25), "margin"), 8, 1 / 255), RandomSearch(threat, scale(1000), together=8))


# These run once.
INITIAL_STEPS = (
    Step("APGD, cross-entropy", "gradient", lambda threat, n: APGD(threat, n(50)), (1, 1, None)),
    Step("Nearest boundaries", "gradient", lambda threat, n: NearestBoundary(threat, n(20), 3, n(100)), (1, 1, None)),
    Step("APGD", "surrogate", lambda threat, n: APGD(threat, n(100)), (1, 1, 1)),
    Step("Nearest boundaries", "surrogate", lambda threat, n: NearestBoundary(threat, n(20), 3, n(100)), (1, 1, 1)),
    Step("Boundary search", "labels", lambda threat, n: BoundarySearch(threat, max(n(10), 6)), (None, None, 1)),
    Step("EOT, then random search", "gradient", _build_smoothed_search, (None, 1, None)),
    Step("Square, short", "scores", lambda threat, n: Square(threat, n(500)), (1, 1, 0)),
    Step("Nearest boundary", "estimate", lambda threat, n: NearestBoundary(threat, 1, 0, n(100)), (0, 1, None)),
    Step("Square", "scores", lambda threat, n: Square(threat, n(5000), together=8), (None, 1, None)),
)
# These repeat until a cycle converges.
CYCLE_STEPS = (
    Step("APGD, DLR", "gradient", lambda threat, n: APGD(threat, n(100), "dlr"), (0.15, 0.15, None)),
    Step("APGD, diverse starts", "gradient", lambda threat, n: DiverseRestarts(threat, n(40), 6), (0.1, 0.1, None)),
    Step("APGD, diverse starts", "surrogate", lambda threat, n: DiverseRestarts(threat, n(40), 6), (0.1, 0.1, 0.1)),
    Step("Square, then APGD", "scores", _build_square_then_apgd, (0.1, 0.25, None)),
    Step("EOT, then random search", "gradient", _build_smoothed_search, (None, 0.5, None)),
    Step("APGD", "estimate", lambda threat, n: APGD(threat, n(10), "margin"), (None, 0.05, None)),
    Step("Boundary search", "labels", lambda threat, n: BoundarySearch(threat, max(n(10), 6)), (None, 0, 0.25)),
)
