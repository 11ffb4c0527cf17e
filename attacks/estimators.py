"""Gradient estimators. `Oracle.with_estimator` makes any gradient attack use one."""

import dataclasses
import logging
import math

import numpy as np
from keras import ops

from attacks import scores
from attacks.losses import Loss
from attacks.oracle import GradientEstimator, LossAndGradient, Oracle, Query
from attacks.outputs import Classifier
from attacks.probes import assign_tiles
from attacks.surrogates import build_surrogates
from attacks.threats import Threat
from prefilter import backend, random
from prefilter.backend import Tensor
from prefilter.errors import InputError

_MAX_JACOBIAN_VALUES = 2**27
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SurrogateGradient:
    """Takes the loss and gradient from `surrogate`, and the logits from the real model."""

    surrogate: Oracle

    def __call__(self, model: Oracle, loss_function: Loss, query: Query, seed: Tensor) -> LossAndGradient:
        result = self.surrogate.compute_loss_and_gradient(loss_function, query, seed)
        return result._replace(logits=model.run_forward(query.images, seed))


@dataclasses.dataclass(frozen=True)
class ExpectedGradient:
    """Averages `estimator` over the model's randomness and over uniform input noise within ±`noise`."""

    estimator: GradientEstimator
    sample_count: int
    noise: float = 0.0

    def __call__(self, model: Oracle, loss_function: Loss, query: Query, seed: Tensor) -> LossAndGradient:
        count, noise = len(query.images), ops.convert_to_tensor(self.noise, "float32")
        # As many samples as fit are drawn in one batch. An accelerator has room for several full batches.
        capacity = max(model.batch_size * (4 if backend.has_accelerator() else 1) // count, 1)
        group_size = next(
            size for size in range(min(capacity, self.sample_count), 0, -1) if self.sample_count % size == 0
        )
        group = Query(*(ops.concatenate([tensor] * group_size) for tensor in query))
        loss: Tensor = 0.0
        gradient: Tensor = 0.0
        for index in range(self.sample_count // group_size):
            group_seed = random.fold_seed(seed, 100 + index)
            images = _add_noise((group.images,), noise, group_seed) if self.noise else group.images
            result = self.estimator(model, loss_function, group._replace(images=images), group_seed)
            loss, gradient = loss + result.loss, gradient + result.gradient
        loss, gradient = (
            ops.sum(ops.reshape(x, (group_size, count, *x.shape[1:])), 0) / self.sample_count for x in (loss, gradient)
        )
        logits = model.run_forward(query.images, seed) if self.noise else result.logits[:count]
        return LossAndGradient(logits, loss, gradient, result.has_nonfinite_gradient[:count])


@backend.compile
def _add_noise(batch: tuple[Tensor], size: Tensor, seed: Tensor) -> Tensor:
    return ops.clip(batch[0] + size * (2 * random.sample_uniform(ops.shape(batch[0]), seed) - 1), 0.0, 1.0)


class FiniteDifferenceGradient:
    """Estimates the gradient from scores, at one query per pixel value, or per tile of a large image.

    The queries give the slopes of all classes, so they are reused while the images stay the same. The step is the
    budget's change per pixel, which averages over any rounding or roughness on a smaller scale.
    """

    def __init__(self, threat: Threat) -> None:
        self.threat, self._rng = threat, np.random.default_rng(0)
        self._images, self._tiles, self._logits, self._slopes = (
            np.empty(0),
            np.empty(0, int),
            np.empty(0),
            list[np.ndarray](),
        )

    def __call__(self, model: Oracle, loss_function: Loss, query: Query, seed: Tensor) -> LossAndGradient:
        images, labels, targets = map(np.asarray, query)
        if not np.array_equal(images, self._images):
            self._images, self._tiles, self._slopes = images, assign_tiles(images.shape[1:], self._rng), []
            self._logits = model.compute_logits(images)
        logits = ops.convert_to_tensor(self._logits)
        loss, logit_gradients = backend.to_numpy(
            backend.value_and_grad(lambda x: (loss_function(x, labels, targets),) * 2, logits)
        )
        gradient, tile_sizes = np.empty_like(images), np.bincount(self._tiles)
        for index, image in enumerate(images):
            if index < len(self._slopes):
                slopes = self._slopes[index]
            elif not (index and np.array_equal(image, images[index - 1])):  # A batch's padding repeats the slopes.
                slopes = self._estimate_slopes(model, image, self._logits[index])
                self._slopes += [slopes] * (index == len(self._slopes) and index * slopes.size < _MAX_JACOBIAN_VALUES)
            gradient[index] = np.nan_to_num(slopes @ logit_gradients[index] / tile_sizes)[self._tiles].reshape(
                image.shape
            )
        return LossAndGradient(*map(ops.convert_to_tensor, (self._logits, loss, gradient, np.zeros(len(images), bool))))

    def _estimate_slopes(self, model: Oracle, image: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Returns (tile, class). Each tile steps towards 0.5, so that clipping does not shorten the step."""
        tiles, values = self._tiles, image.ravel()
        step_size = min(max(self.threat.get_pixel_budget(image.shape), 2 / 255), 0.1)
        steps = np.where(np.bincount(tiles, values - 0.5) > 0, -step_size, step_size).astype(np.float32)
        stepped, changes = np.clip(values + steps[tiles], 0, 1), []
        for block in np.array_split(np.arange(len(steps)), math.ceil(len(steps) * len(values) / 2**22)):
            changes.append(
                model.compute_logits(np.where(tiles == block[:, None], stepped, values).reshape(-1, *image.shape))
                - logits
            )
        return np.concatenate(changes) / steps[:, None]


class FallbackGradient:
    """The exact gradient or, if the first batch has none at all, an estimate. Zero would overstate robustness."""

    def __init__(self, threat: Threat) -> None:
        self.threat = threat
        self._estimator: GradientEstimator | None = None

    def __call__(self, model: Oracle, loss_function: Loss, query: Query, seed: Tensor) -> LossAndGradient:
        if self._estimator is None:
            result = model.compute_exact_gradient(loss_function, query, seed)
            is_clipped = np.asarray(result.loss) >= loss_function.maximum
            if any(np.asarray(tensor).any() for tensor in (result.gradient, result.has_nonfinite_gradient, is_clipped)):
                self._estimator = Oracle.compute_exact_gradient
                return result
            self._estimator = self._select_estimator(model, loss_function, query, seed)
        return self._estimator(model, loss_function, query, seed)

    def _select_estimator(self, model: Oracle, loss_function: Loss, query: Query, seed: Tensor) -> GradientEstimator:
        boundaries = scores.sample_boundaries(model, model.sample)
        sources: list[Classifier | Oracle] = [scores.recover_logits(model, boundaries)]
        for source in (*sources, *build_surrogates(model.classifier, model.sample[:4]).values()):
            surrogate = model.wrap_surrogate(source, model.sample).with_estimator(Oracle.compute_exact_gradient)
            if np.asarray(surrogate.compute_exact_gradient(loss_function, query, seed).gradient).any():
                _logger.warning("The model has no gradient, so it is taken from the part of the model that has one.")
                return SurrogateGradient(surrogate)
        if scores.measure_score_jump(model, boundaries) > scores.MAX_SCORE_JUMP:
            raise InputError(
                "The model has no gradient, and its scores carry only the label, so this attack cannot run. "
                "Use attacks.BoundarySearch, or the audit."
            )
        _logger.warning("The model has no gradient, so it is estimated by finite differences.")
        return FiniteDifferenceGradient(self.threat)
