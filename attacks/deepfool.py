"""Moosavi-Dezfooli, Fawzi and Frossard, "DeepFool" (2016)."""

import dataclasses

import numpy as np

from attacks import boundary
from attacks.base import MinimumNormAttack, check_minimums
from attacks.candidates import BestCandidates
from attacks.inputs import AttackInputs
from attacks.oracle import Oracle


@dataclasses.dataclass(frozen=True)
class DeepFool(MinimumNormAttack):
    """Steps to the nearest boundary of the linearized model until it is crossed. Minimizes L2.

    Attributes:
        steps: The most steps.
        rivals: How many wrong classes are considered, by descending logit.
        overshoot: Each step goes this fraction further than the boundary.
    """

    steps: int = 50
    rivals: int = 9
    overshoot: float = 0.02
    targeted: bool = False

    def __post_init__(self) -> None:
        check_minimums(self, steps=1, rivals=1, overshoot=0)

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        images, indices, remaining = inputs.images.copy(), np.arange(len(inputs)), inputs
        for step in range(self.steps):
            nearest = boundary.find_nearest_boundary(model, remaining, images[indices], self.rivals, seed + step)
            images[indices] = np.clip(images[indices] + (1 + self.overshoot) * nearest.perturbation, 0, 1)
            remaining = dataclasses.replace(remaining, logits=model.compute_logits(images[indices], seed))
            unfinished = np.flatnonzero(
                np.isfinite(nearest.distance) & ~(boundary.compute_excess_margin(remaining, remaining.logits) > 0)
            )
            indices, remaining = indices[unfinished], remaining.select(unfinished)
            if not len(indices):
                break
        return boundary.run_line_search(model, inputs, images, seed)
