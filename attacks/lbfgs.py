"""Szegedy et al., "Intriguing Properties of Neural Networks" (2014)."""

import dataclasses
import math

import numpy as np
from scipy import optimize, special

from attacks import boundary
from attacks.base import MinimumNormAttack, check_minimums
from attacks.candidates import BestCandidates
from attacks.inputs import AttackInputs
from attacks.losses import Loss
from attacks.oracle import Oracle, Query
from prefilter import backend, random


@dataclasses.dataclass(frozen=True)
class LBFGS(MinimumNormAttack):
    """Minimizes `‖perturbation‖² + c * cross-entropy(target)` inside [0, 1] by SciPy's L-BFGS-B.

    A binary search finds the smallest c that succeeds. Untargeted, the target is the class with the nearest
    linearized boundary, and the cross-entropy is between it and the true class alone.

    Attributes:
        searches: The number of values of c.
        steps: The most iterations for each.
    """

    searches: int = 8
    steps: int = 20
    targeted: bool = False

    def __post_init__(self) -> None:
        check_minimums(self, searches=1, steps=1)

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        nearest = boundary.find_nearest_boundary(model, inputs, inputs.images, 9, seed)
        targeted_inputs, images = dataclasses.replace(inputs, targets=nearest.target_class), inputs.images.copy()
        for index in np.flatnonzero(np.isfinite(nearest.distance)):
            images[index] = self._attack_image(
                model, targeted_inputs.select(np.array([index])), float(nearest.distance[index]), seed
            )
        return boundary.run_line_search(model, inputs, images, seed)

    def _attack_image(self, model: Oracle, inputs: AttackInputs, boundary_distance: float, seed: int) -> np.ndarray:
        """Distances are in units of `boundary_distance` and losses in units of the clean one, so c is near 1."""
        loss_function, query_seed = (
            Loss("ce", targeted=True) if self.targeted else Loss("gap"),
            random.create_seed(seed),
        )
        image = inputs.images.ravel().astype(np.float64)
        loss_scale = 4 / max(abs(float(loss_function(inputs.logits, inputs.labels, inputs.targets)[0])), 1e-12)

        def apply_perturbation(perturbation: np.ndarray) -> np.ndarray:
            return (
                np.clip(image + boundary_distance * perturbation, 0, 1).astype(np.float32).reshape(inputs.images.shape)
            )

        def compute_objective(perturbation: np.ndarray, c: float) -> tuple[float, np.ndarray]:
            query = Query(apply_perturbation(perturbation), inputs.labels, inputs.targets)
            result = backend.to_numpy(model.compute_loss_and_gradient(loss_function, query, query_seed))
            margin = loss_scale * float(result.loss[0])
            gradient_scale = c * special.expit(-margin) * loss_scale * boundary_distance
            return perturbation @ perturbation + c * np.logaddexp(
                0, -margin
            ), 2 * perturbation - gradient_scale * result.gradient.ravel()

        bounds = optimize.Bounds(-image / boundary_distance, (1 - image) / boundary_distance)
        perturbation, best, min_squared_norm = np.zeros_like(image), inputs.images, math.inf
        low, high, c = 0.0, math.inf, 1.5
        for _ in range(self.searches):
            options = {"maxiter": self.steps, "maxfun": 2 * self.steps, "ftol": 1e-4}
            perturbation = optimize.minimize(
                compute_objective, perturbation, (c,), "L-BFGS-B", True, bounds=bounds, options=options
            ).x
            if (
                boundary.compute_excess_margin(inputs, model.compute_logits(apply_perturbation(perturbation), seed))[0]
                > 0
            ):
                high = c
                if perturbation @ perturbation < min_squared_norm:
                    best, min_squared_norm = apply_perturbation(perturbation), perturbation @ perturbation
            else:
                low = c
            c = (low + high) / 2 if high < math.inf else 4 * c
        return best[0]
