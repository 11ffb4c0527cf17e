"""Cohen, Rosenfeld and Kolter, "Certified Adversarial Robustness via Randomized Smoothing" (2019)."""

import math

import numpy as np
from keras import ops
from scipy import special

from attacks import losses
from defenselab.config import SmoothingConfig
from defenselab.defenses.preprocessor import add_noise, find_preprocessor
from defenselab.evaluation.runner import AttackRunner, concatenate_chunks
from defenselab.storage.cache import Arrays
from prefilter import backend, random
from prefilter.backend import Tensor

ABSTAIN = -1
_SAMPLES_PER_CHUNK = 20_000


def compute_radius(count: int, sample_count: int, sigma: float, alpha: float) -> float:
    """Returns the L2 radius from the one-sided Clopper-Pearson bound on a class's probability. At most 0 abstains."""
    lower_bound = special.betaincinv(count, sample_count - count + 1, alpha) if count else 0.0
    return float(sigma * special.ndtri(lower_bound))


def certify_smoothed(runner: AttackRunner, config: SmoothingConfig) -> Arrays:
    """Returns each image's "predictions" and "radii". A wrong class or an abstention has a radius of -1.

    If the selection samples choose a wrong class, its probability is not estimated.
    """
    model, sigma, has_filter = runner.model, config.sigma, find_preprocessor(runner.model.classifier) is not None
    assert sigma

    def sample_noisy_copies(image: Tensor, count: Tensor, seed: Tensor) -> Tensor:
        shape = (count if backend.supports_dynamic_batch_size() else model.batch_size, *runner.data.shape)
        return add_noise(image, sigma * random.sample_normal(shape, seed), has_filter)

    def classify_noisy_copies(image: Tensor, count: Tensor, seed: Tensor) -> Tensor:
        images = sample_noisy_copies(image, count, seed)
        return losses.predict_classes(model.call_seeded(images, random.fold_seed(seed, 1)))

    classify = model.compile_function(classify_noisy_copies, exact=True)

    def count_classes(image: Tensor, sample_count: int, *seed_numbers: int) -> np.ndarray:
        """The last count is of NaN outputs."""
        batches = []
        for start in range(0, sample_count, model.batch_size):
            size = min(model.batch_size, sample_count - start)
            classes = classify(image, ops.array(size, "int32"), random.create_seed(*seed_numbers, start))
            batches.append((classes, size))
        classes = np.concatenate([np.asarray(classes)[:size] for classes, size in batches])
        return np.bincount(classes % (model.class_count + 1), minlength=model.class_count + 1)

    def certify_image(index: int) -> tuple[int, float]:
        image = ops.convert_to_tensor(runner.read_images(np.array([index])))
        selected = int(count_classes(image, config.selection_samples, runner.seed, index, 0)[:-1].argmax())
        if selected != runner.labels[index]:
            return selected, -1.0
        count = count_classes(image, config.samples, runner.seed, index, 1)[selected]
        radius = compute_radius(count, config.samples, sigma, config.alpha)
        return (selected, radius) if radius > 0 else (ABSTAIN, -1.0)

    def compute(indices: np.ndarray, _: int) -> Arrays:
        predictions, radii = zip(*map(certify_image, indices), strict=True)
        return {"predictions": np.array(predictions), "radii": np.array(radii)}

    chunk_size = math.ceil(_SAMPLES_PER_CHUNK * model.batch_size / 128 / (config.samples + config.selection_samples))
    return concatenate_chunks(runner.map_chunks("certificates", compute, chunk_size))
