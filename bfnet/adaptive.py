"""BFNet's adaptive filter: a small network chooses each image's (K, σs, σr) from a grid."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from bfnet.bilateral import bilateral_filter
from prefilter import backend
from prefilter.backend import Tensor
from prefilter.borders import pad_by_reflection
from prefilter.errors import InputError
from prefilter.kernels.bilateral import check_kernel_size, check_sigma
from prefilter.layer import Filter

GRID = tuple(
    (size, space, color)
    for size, space in ((3, 0.5), (3, 1.0), (5, 1.0), (5, 2.0), (7, 1.5), (7, 3.0))
    for color in (0.05, 0.1, 0.25, 0.5, 1.0)
)
_POOLED_SIDE = 32


def extract_features(images: Tensor) -> Tensor:
    """Concatenates the image and its Sobel gradients, and average-pools them to a side of 32 to 63.

    Averaging would erase pixel noise, so each gradient's log energy is taken first, at full size.
    """
    if None in images.shape[1:]:
        raise InputError(f"The adaptive filter needs images of a fixed size. Received {images.shape}.")
    padded = pad_by_reflection(images, 1)
    down, across = padded[:, 2:] - padded[:, :-2], padded[:, :, 2:] - padded[:, :, :-2]
    sobels = (
        across[:, :-2] + 2 * across[:, 1:-1] + across[:, 2:],
        down[:, :, :-2] + 2 * down[:, :, 1:-1] + down[:, :, 2:],
    )
    features = ops.concatenate([4 * images - 2, *(ops.log(sobel**2 + 1e-4) / 2 + 2 for sobel in sobels)], axis=3)
    side = max(min(images.shape[1:3]) // _POOLED_SIDE, 1)
    return ops.average_pool(features, side, side, data_format="channels_last")  # On JAX, the default strides fail.


class AdaptiveFilter(Filter):
    """Filters each image with the `grid` entry that the parameter predictor scores highest (untrained: the first).

    Attributes:
        grid: The candidate filter parameters, each (kernel_size, sigma_space, sigma_range).
        seed: Seeds the predictor's initial weights.
        chooser: The parameter predictor, from `extract_features(images)` to a logit for each grid entry. Its name is
            part of a weight path in saved models.
    """

    settings = ("grid", "seed")

    def __init__(self, grid: Sequence[Sequence[Any]] = GRID, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.grid, self.seed = tuple((check_kernel_size(k), float(s), float(r)) for k, s, r in grid), seed
        check_sigma("sigma", [sigma for _, *sigmas in self.grid for sigma in sigmas], None)

    def build(self, input_shape: tuple[Any, ...]) -> None:
        with backend.use_channels_last():
            self.chooser = self._build_predictor(input_shape)

    def _build_predictor(self, input_shape: tuple[Any, ...]) -> keras.Model:
        def get_layer_options(index: int) -> dict[str, Any]:
            initializer = keras.initializers.HeUniform(4 * self.seed + index)
            return {"activation": "relu", "kernel_initializer": initializer, "dtype": "float32"}

        x = features = keras.Input((None, None, 3 * input_shape[3]))
        for index, width in enumerate((64, 128, 256)):
            x = layers.Conv2D(width, 3, padding="same", dilation_rate=2, **get_layer_options(index))(x)
            x = layers.MaxPooling2D(padding="same", dtype="float32")(x)
        x = layers.Dense(64, **get_layer_options(3))(layers.GlobalAveragePooling2D(dtype="float32")(x))
        logits = layers.Dense(len(self.grid), kernel_initializer="zeros", dtype="float32")(x)
        return keras.Model(features, logits)

    def call(self, images: Tensor) -> Tensor:
        return self._filter(images, self.chooser(extract_features(ops.stop_gradient(images))), relaxed=False)

    def relaxed(self, images: Tensor) -> Tensor:
        """The same output, with a gradient through the selection, as if the sigmas were a softmax-weighted mean."""
        return self._filter(images, self.chooser(extract_features(images)), relaxed=True)

    def _filter(self, images: Tensor, scores: Tensor, relaxed: bool) -> Tensor:
        grid = np.array(self.grid, np.float32)
        chosen = ops.take(grid, ops.argmax(scores, axis=1), axis=0)
        if relaxed:
            chosen = backend.straight_through(chosen, ops.matmul(ops.softmax(scores), grid))
        filtered = images
        for size in sorted({size for size, _, _ in self.grid}):
            candidate = bilateral_filter(images, size, chosen[:, 1], chosen[:, 2])
            filtered = ops.where(chosen[:, 0, None, None, None] == size, candidate, filtered)
        return filtered
