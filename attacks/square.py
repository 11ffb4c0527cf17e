"""Andriushchenko et al., "Square Attack: a Query-Efficient Black-Box Adversarial Attack" (2020)."""

import dataclasses

import numpy as np
from keras import ops

from attacks.candidates import BestCandidates
from attacks.inputs import AttackInputs
from attacks.iterative import Batch, SearchState
from attacks.oracle import Oracle
from attacks.score_based import ScoreBasedAttack, create_interval_mask
from attacks.square_l1 import SparseSquare
from attacks.threats import PIXEL_AXES, expand_to_images
from prefilter import random
from prefilter.backend import Tensor

# The fractions of the query budget after which the squares' area is halved.
_HALVING_SCHEDULE = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000]) / 10_000


@dataclasses.dataclass(frozen=True)
class Square(ScoreBasedAttack):
    """Starts from vertical stripes, then overwrites squares of decreasing size with a random sign per channel.

    Under L∞ this is the paper's algorithm. Under L2 a square is constant and takes a random fraction of the
    budget, which is simpler than the paper's L2 algorithm. Perturbations are represented with norm 1.
    Under L1, `SparseSquare` runs in its place.

    Attributes:
        area: The fraction of the image that the first squares cover.
    """

    area: float = 0.8

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        if not self.threat.is_sparse:
            return super().search(model, inputs, seed)
        sparse = SparseSquare(self.threat, self.queries, targeted=self.targeted, together=self.together)
        return sparse.search(model, inputs, seed)

    def apply_perturbation(self, images: Tensor, perturbation: Tensor) -> Tensor:
        return ops.clip(self.threat.apply_perturbation(images, self.threat.radius * perturbation), 0.0, 1.0)

    def init_perturbation(self, batch: Batch, seed: Tensor) -> Tensor:
        count, (_, width, channels) = ops.shape(batch.images)[0], batch.images.shape[1:]
        stripes = ops.where(random.sample_uniform((count, 1, width, channels), seed) < 0.5, -1.0, 1.0)
        return self.threat.compute_steepest_direction(stripes + ops.zeros_like(batch.images))

    def get_side_length(self, state: SearchState) -> Tensor:
        height, width = state.candidates.shape[1:3]
        fractions = self.area / 2.0 ** np.searchsorted(_HALVING_SCHEDULE, np.arange(self.queries) / self.queries)
        sides = np.clip(np.rint(np.sqrt(fractions * height * width)), 1, max(min(height, width) - 1, 1))
        return ops.take(sides.astype(np.float32), ops.minimum(state.step * self.together, self.queries - 1))

    def propose_perturbation(self, state: SearchState, perturbation: Tensor, seed: Tensor) -> Tensor:
        count, (height, width, channels) = ops.shape(perturbation)[0], perturbation.shape[1:]
        side, samples = self.get_side_length(state), random.sample_uniform((count, 3 + channels), seed)
        # Masks and values are expanded to whole rows first, because broadcasting over three channels is slow.
        zero_row = ops.zeros((1, 1, width, channels))
        columns = ops.cast(create_interval_mask(width, 2, side, samples[:, 1]), "float32") + zero_row
        window = ops.cast(create_interval_mask(height, 1, side, samples[:, 0]), "float32") * columns
        magnitude = ops.sqrt(ops.mean(ops.square(perturbation), PIXEL_AXES)) * 8 ** samples[:, 2] / 2
        square_values = ops.where(samples[:, None, None, 3:] < 0.5, -1.0, 1.0) * expand_to_images(magnitude) + zero_row
        proposed = self.threat.compute_steepest_direction(perturbation + window * (square_values - perturbation))
        # A proposal that changes nothing is replaced by one with the opposite signs.
        is_unchanged = ops.max(ops.abs(proposed - perturbation), PIXEL_AXES, keepdims=True) == 0
        return proposed * (1 - window * ops.where(is_unchanged, 2.0, 0.0))
