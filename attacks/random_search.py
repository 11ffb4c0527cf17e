"""Gradient-free search for models with shattered gradients."""

import dataclasses

from keras import ops

from attacks.iterative import Batch, SearchState
from attacks.score_based import ScoreBasedAttack, create_interval_mask
from attacks.threats import expand_to_images
from prefilter import random
from prefilter.backend import Tensor


@dataclasses.dataclass(frozen=True)
class RandomSearch(ScoreBasedAttack):
    """Adds noise to a random patch. A perturbation is represented by the perturbed image.

    Behind a chaotic filter, such as a halftone, any change resamples the model's quantization noise, and this
    search accepts the favorable samples. It works best from a gradient attack's best candidates: see `Chain`.

    Attributes:
        noise: The maximum norm of the noise, as a fraction of the budget.
    """

    queries: int = 1000
    noise: float = 0.5

    def apply_perturbation(self, images: Tensor, perturbation: Tensor) -> Tensor:
        return perturbation

    def init_perturbation(self, batch: Batch, seed: Tensor) -> Tensor:
        return batch.get_start(self.threat.sample_start(batch.images, seed))

    def propose_perturbation(self, state: SearchState, perturbation: Tensor, seed: Tensor) -> Tensor:
        threat, (height, width) = self.threat, perturbation.shape[1:3]
        samples = random.sample_uniform((ops.shape(perturbation)[0], 4), seed)
        patch_height, patch_width = (ops.floor((size / 4 + 1) ** samples[:, 0]) for size in (height, width))
        window = create_interval_mask(height, 1, patch_height, samples[:, 1])
        window &= create_interval_mask(width, 2, patch_width, samples[:, 2])
        noise_norm = threat.radius * self.noise * 0.1 ** samples[:, 3]
        noise = expand_to_images(noise_norm) * threat.sample_unit_ball(perturbation, random.fold_seed(seed, 1))
        return threat.project(
            state.batch.images, threat.apply_perturbation(perturbation, ops.where(window, noise, 0.0))
        )
