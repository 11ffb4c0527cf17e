"""The L1 threat model."""

import math
from collections.abc import Sequence
from typing import Any

from keras import ops

from attacks.threats import L2, PIXEL_AXES, TINY, Threat, expand_to_images, normalize_gradient, sample_radii
from prefilter import backend, random
from prefilter.backend import Tensor


class L1(Threat):
    """The absolute changes of all pixel values add up to at most `eps`, on the [0, 1] scale.

    Steepest ascent in this norm moves a single pixel, which soon reaches 0 or 1. So a step spreads its norm evenly
    over the pixels with the steepest slopes.
    """

    is_sparse = True

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        return ops.sum(ops.abs(perturbation), PIXEL_AXES)

    def compute_steepest_direction(self, gradient: Tensor) -> Tensor:
        direction = ops.where(ops.abs(gradient) >= ops.max(ops.abs(gradient), PIXEL_AXES, keepdims=True), gradient, 0.0)
        return self._normalize(ops.sign(direction))

    def _normalize(self, perturbation: Tensor) -> Tensor:
        return perturbation / expand_to_images(ops.maximum(self.compute_norm(perturbation), TINY))

    def sample_unit_ball(self, images: Tensor, seed: Tensor) -> Tensor:
        centered = random.sample_uniform(ops.shape(images), seed) - 0.5
        laplace = -ops.sign(centered) * ops.log(ops.maximum(1 - 2 * ops.abs(centered), 1e-7))
        return self._normalize(laplace) * sample_radii(images, seed)

    def take_step(self, images: Tensor, gradient: Tensor, step_norm: Any, pixel_count: Any = None) -> Tensor:
        """By default, each of the pixels that move takes a step of about a half."""
        count = ops.ceil(2 * step_norm * ops.ones_like(images[:, :1, :1, :1])) if pixel_count is None else pixel_count
        slopes = ops.abs(normalize_gradient(ops.where(ops.where(gradient > 0, images < 1, images > 0), gradient, 0.0)))

        def bisect(_: Any, bounds: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            middle = (bounds[0] + bounds[1]) / 2
            is_enough = ops.sum(ops.cast(slopes > 2.0**middle, "float32"), PIXEL_AXES, keepdims=True) >= count
            return ops.where(is_enough, middle, bounds[0]), ops.where(is_enough, bounds[1], middle)

        # Slopes span many orders of magnitude, so the exponent is bisected. A sort would take longer.
        threshold = 2.0 ** backend.repeat(14, bisect, (ops.zeros_like(count) - 64, ops.zeros_like(count)))[0]
        return images + step_norm * self._normalize(ops.where(slopes > threshold, ops.sign(gradient), 0.0))

    def project(self, images: Tensor, adversarial_images: Tensor) -> Tensor:
        arguments = (images, adversarial_images), ops.convert_to_tensor(self.radius, "float32")
        return (project_l1 if backend.is_traced(images, adversarial_images) else _compiled_project)(*arguments)

    def maximize_linear(self, images: Tensor, gradient: Tensor) -> Tensor:
        """Moves pixels to 0 or 1, by descending slope, until the budget is spent."""
        limits, slopes = (
            ops.reshape(x, (-1, math.prod(images.shape[1:])))
            for x in (ops.where(gradient > 0, 1 - images, images), ops.abs(gradient))
        )
        order = ops.argsort(-slopes, axis=1)
        limits = ops.take_along_axis(limits, order, axis=1)
        changes = ops.minimum(ops.maximum(self.radius - (ops.cumsum(limits, axis=1) - limits), 0.0), limits)
        changes = ops.reshape(ops.take_along_axis(changes, ops.argsort(order, axis=1), axis=1), ops.shape(images))
        return self.project(images, images + ops.sign(gradient) * changes)

    def get_pixel_budget(self, image_shape: Sequence[int]) -> float:
        """Spreads the L2 norm of the ball's sparsest perturbations, because its L1 norm would give too little."""
        return L2(min(self.eps, math.sqrt(self.eps))).get_pixel_budget(image_shape)


def project_l1(batch: tuple[Tensor, Tensor], radius: Tensor) -> Tensor:
    """The Euclidean projection shrinks each change by one threshold, and clips it (Croce and Hein 2021)."""
    images, perturbation = batch[0], batch[1] - batch[0]
    sizes, limits = ops.abs(perturbation), ops.where(perturbation > 0, 1 - images, images)

    def shrink(threshold: Tensor) -> Tensor:
        return ops.minimum(ops.relu(sizes - threshold), limits)

    def bisect(_: Any, bounds: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        middle = (bounds[0] + bounds[1]) / 2
        is_inside = ops.sum(shrink(middle), PIXEL_AXES, keepdims=True) <= radius
        return ops.where(is_inside, bounds[0], middle), ops.where(is_inside, middle, bounds[1])

    largest = ops.max(sizes, PIXEL_AXES, keepdims=True)
    outer, inner = map(shrink, backend.repeat(12, bisect, (ops.zeros_like(largest), largest)))
    # The norm is linear between the two bounds, so this spends the budget exactly.
    outer_norm, inner_norm = (ops.sum(x, PIXEL_AXES, keepdims=True) for x in (outer, inner))
    weight = ops.clip((radius - inner_norm) / ops.maximum(outer_norm - inner_norm, TINY), 0.0, 1.0)
    return ops.clip(images + ops.sign(perturbation) * (inner + weight * (outer - inner)), 0.0, 1.0)


_compiled_project = backend.compile(project_l1)
