"""A score-based attack for the L1 norm, in the manner of Croce et al., "Sparse-RS" (2022)."""

import dataclasses

from keras import ops

from attacks.iterative import Batch, SearchState
from attacks.score_based import ScoreBasedAttack, create_interval_mask
from attacks.threats import expand_to_images
from prefilter import random
from prefilter.backend import Tensor


@dataclasses.dataclass(frozen=True)
class SparseSquare(ScoreBasedAttack):
    """Restores some changed pixel values, and spends the freed budget on a small square that moves towards 0 or 1.

    A perturbation is represented by the perturbed image.
    """

    def apply_perturbation(self, images: Tensor, perturbation: Tensor) -> Tensor:
        return perturbation

    def init_perturbation(self, batch: Batch, seed: Tensor) -> Tensor:
        return self.threat.maximize_linear(batch.images, random.sample_normal(ops.shape(batch.images), seed))

    def propose_perturbation(self, state: SearchState, perturbation: Tensor, seed: Tensor) -> Tensor:
        images, (height, width, channels) = state.batch.images, perturbation.shape[1:]
        samples = random.sample_uniform((ops.shape(images)[0], 5 + channels), seed)
        # The side is between 1 and that of a square which can take the whole budget, and usually small.
        side = ops.floor(min(2 + self.threat.radius**0.5, height, width) ** (samples[:, 2] ** 2))
        window = create_interval_mask(height, 1, side, samples[:, 0])
        window &= create_interval_mask(width, 2, side, samples[:, 1])
        # Half of the squares change one channel alone.
        channel_index = expand_to_images(ops.floor(2 * channels * samples[:, 3]))
        window &= (channel_index >= channels) | ops.equal(channel_index, ops.arange(channels, dtype="float32"))
        square = ops.where(window, ops.round(samples[:, None, None, 5:]) - images, 0.0)

        change = ops.where(window, 0.0, perturbation - images)
        # On average, the restored values free up to twice what the square can take.
        fraction = 2 * samples[:, 4] * self.threat.compute_norm(square) / max(self.threat.radius, 1e-30)
        is_kept = random.sample_uniform(ops.shape(images), random.fold_seed(seed, 1)) >= expand_to_images(fraction)
        change = ops.where(is_kept, change, 0.0)
        free_budget = self.threat.radius - self.threat.compute_norm(change)
        scale = ops.clip(free_budget / ops.maximum(self.threat.compute_norm(square), 1e-30), 0.0, 1.0)
        return ops.clip(images + change + expand_to_images(scale) * square, 0.0, 1.0)
