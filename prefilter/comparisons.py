"""The simple filters that the two papers compare with."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from prefilter import backend
from prefilter.backend import Tensor
from prefilter.borders import pad_by_reflection
from prefilter.errors import InputError
from prefilter.kernels import blur
from prefilter.layer import Filter

MAX_NONLOCAL_PIXELS = 128 * 128


def apply_separable_blur(images: Tensor, taps: np.ndarray) -> Tensor:
    """Convolves rows and columns with an odd number of `taps`, normalized, with reflected borders."""
    weights, images = (taps / taps.sum()).astype(np.float32), backend.to_float_pixels(images)
    if not backend.should_use_kernel(images) or backend.is_differentiating():
        return _blur_with_ops(images, weights.tolist())

    @ops.custom_gradient
    def apply_kernel(images: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def compute_gradient(upstream: Tensor) -> Tensor:
            return backend.value_and_grad(lambda x: (upstream * _blur_with_ops(x, weights.tolist()), ()), images)[1]

        return backend.call_kernel(lambda x: [blur.forward(x, weights)], [images], [images])[0], compute_gradient

    return apply_kernel(images)


def _blur_with_ops(images: Tensor, weights: list[float]) -> Tensor:
    count, height, width, channels = ops.shape(images)
    line = width * channels
    # A row's pixels and channels form one axis, so that every slice is long and contiguous.
    padded = ops.reshape(pad_by_reflection(images, len(weights) // 2), (count, height + len(weights) - 1, -1))
    rows: Tensor = sum(weight * padded[:, i : i + height] for i, weight in enumerate(weights))
    blurred = sum(weight * rows[:, :, i * channels : i * channels + line] for i, weight in enumerate(weights))
    return ops.reshape(blurred, (count, height, width, channels))


def apply_non_local_means(images: Tensor, strength: float) -> Tensor:
    """Each pixel becomes a mean of all pixels, by a softmax of `-‖color difference‖² / strength²`."""
    count, height, width, channels = ops.shape(images)
    if None not in images.shape[1:3] and height * width > MAX_NONLOCAL_PIXELS:
        raise InputError(f"Non-local means compares all pairs of pixels, and accepts up to {MAX_NONLOCAL_PIXELS}.")
    flat = ops.reshape(images, (count, height * width, channels))
    # The pixel's own squared length is the same along a row of the softmax, and cancels.
    queries = ops.pad(2 * flat, ((0, 0), (0, 0), (0, 1)), constant_values=-1) / strength**2
    keys = ops.concatenate([flat, ops.sum(flat**2, axis=2, keepdims=True)], axis=2)
    scores = ops.matmul(queries, ops.swapaxes(keys, 1, 2))
    return ops.reshape(ops.matmul(ops.softmax(scores), flat), (count, height, width, channels))


def reduce_bit_depth(images: Tensor, bits: int) -> Tensor:
    levels = float(2**bits - 1)
    return backend.straight_through(ops.round(images * levels) / levels, images)


class GaussianBlur(Filter):
    settings = ("radius", "sigma")

    def __init__(self, radius: int = 2, sigma: float = 1.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.radius, self.sigma = radius, sigma

    def call(self, images: Tensor) -> Tensor:
        return apply_separable_blur(images, np.exp(-0.5 * (np.arange(-self.radius, self.radius + 1) / self.sigma) ** 2))


class MeanFilter(Filter):
    settings = ("radius",)

    def __init__(self, radius: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.radius = radius

    def call(self, images: Tensor) -> Tensor:
        return apply_separable_blur(images, np.ones(2 * self.radius + 1))


class NonLocalMeans(Filter):
    settings = ("strength",)

    def __init__(self, strength: float = 0.2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.strength = strength

    def call(self, images: Tensor) -> Tensor:
        return apply_non_local_means(images, self.strength)


class BitDepth(Filter):
    """The gradient passes straight through."""

    settings = ("bits",)

    def __init__(self, bits: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bits = bits

    def call(self, images: Tensor) -> Tensor:
        return reduce_bit_depth(images, self.bits)
