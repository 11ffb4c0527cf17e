"""JPEG's loss (ITU-T T.81) in tensor operations, with libjpeg's quality scale and 4:2:0 chroma."""

from typing import Any

import numpy as np
from keras import ops

from prefilter import backend
from prefilter.backend import Tensor
from prefilter.errors import InputError
from prefilter.layer import Filter

# Tables K.1 and K.2 of the standard.
_LUMA = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
_CHROMA = np.pad([[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]], (0, 4), constant_values=99)
_TO_YCC = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
_COSINES = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8) * np.sqrt([1 / 8, *[1 / 4] * 7])[:, None]
_DCT = np.kron(_COSINES, _COSINES).astype(np.float32)


def compress_jpeg(images: Tensor, quality: int = 30) -> Tensor:
    """Encodes and decodes grayscale or RGB images of a static size. The gradient passes straight through."""
    if images.shape[3] not in (1, 3) or not 1 <= quality <= 100:
        raise InputError(f"Expected 1 or 3 channels and a `quality` from 1 to 100. Received {images.shape}, {quality}.")
    height, width = images.shape[1:3]
    levels = ops.round(images * 255)
    if images.shape[3] == 1:
        decoded = _quantize(levels[..., 0] - 128, _LUMA, quality)[..., None] + 128
    else:
        luma, *chroma = (ops.round(_mix_channels(levels, row)) for row in _TO_YCC)
        planes = [_quantize(luma - 128, _LUMA, quality) + 128]
        planes += [_upsample(_quantize(_downsample(plane), _CHROMA, quality))[:, :height, :width] for plane in chroma]
        decoded = ops.stack([_mix_channels(ops.stack(planes, axis=3), row) for row in np.linalg.inv(_TO_YCC)], axis=3)
    return backend.straight_through(ops.clip(ops.round(decoded), 0, 255) / 255, images)


def _mix_channels(pixels: Tensor, weights: np.ndarray) -> Tensor:
    return ops.sum(pixels * weights.astype(np.float32), axis=3)


def _pad_to_multiple(plane: Tensor, multiple: int) -> Tensor:
    """Repeats the last row and column up to a multiple."""
    for axis in (1, 2):
        size = plane.shape[axis]
        plane = ops.take(plane, np.minimum(np.arange(size + -size % multiple), size - 1), axis=axis)
    return plane


def _downsample(plane: Tensor) -> Tensor:
    plane = _pad_to_multiple(plane, 2)
    return ops.round(ops.mean(ops.reshape(plane, (-1, plane.shape[1] // 2, 2, plane.shape[2] // 2, 2)), axis=(2, 4)))


def _upsample(plane: Tensor) -> Tensor:
    """Triangle interpolation: three quarters of the nearest sample and a quarter of the next."""
    for axis in (1, 2):
        positions = np.arange(2 * plane.shape[axis])
        second_nearest = np.clip(positions // 2 + 2 * (positions % 2) - 1, 0, plane.shape[axis] - 1)
        plane = 0.75 * ops.take(plane, positions // 2, axis=axis) + 0.25 * ops.take(plane, second_nearest, axis=axis)
    return ops.round(plane)


def _quantize(plane: Tensor, table: np.ndarray, quality: int) -> Tensor:
    """For a plane centered on zero."""
    percent = 5000 // quality if quality < 50 else 200 - 2 * quality
    steps = np.clip((table.ravel() * percent + 50) // 100, 1, 255).astype(np.float32)
    padded = _pad_to_multiple(plane, 8)
    rows, columns = padded.shape[1] // 8, padded.shape[2] // 8
    blocks = ops.reshape(ops.swapaxes(ops.reshape(padded, (-1, rows, 8, columns, 8)), 2, 3), (-1, 64))
    # libjpeg holds coefficients in eighths, and rounds their halves away from zero.
    eighths = ops.round(8 * ops.matmul(blocks, _DCT.T))
    blocks = ops.matmul(ops.sign(eighths) * ops.floor((ops.abs(eighths) + 0.5) / (8 * steps) + 0.5) * steps, _DCT)
    padded = ops.reshape(
        ops.swapaxes(ops.reshape(blocks, (-1, rows, columns, 8, 8)), 2, 3), (-1, rows * 8, columns * 8)
    )
    return ops.clip(ops.round(padded[:, : plane.shape[1], : plane.shape[2]]), -128, 127)


class JPEG(Filter):
    settings = ("quality",)

    def __init__(self, quality: int = 30, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.quality = quality

    def call(self, images: Tensor) -> Tensor:
        return compress_jpeg(images, self.quality)
