"""A separable blur with reflected borders, on the CPU. OpenCV would take one call per image."""

import numpy as np

from prefilter.kernels.direct import reflect_index
from prefilter.kernels.threads import allocate_like, jit, run_parallel_for

# A band of rows, with its border, stays in the cache.
_BAND_VALUES = 2**14


def forward(images: np.ndarray, weights: np.ndarray) -> np.ndarray:
    blurred, (count, height, width, channels) = allocate_like(images), images.shape
    source, target = (array.reshape(count * height, width * channels) for array in (images, blurred))

    def run(start: int, stop: int) -> None:
        _blur_rows(source, tuple(weights), height, channels, target, start, stop)

    run_parallel_for(run, count * height, images.size // 8)
    return blurred


@jit(fastmath=True)
def _blur_rows(
    source: np.ndarray, weights: tuple, height: int, channels: int, target: np.ndarray, start: int, stop: int
) -> None:
    """A row's pixels and channels form one axis. `weights` is a tuple so that numba compiles its length in."""
    radius, length = len(weights) // 2, source.shape[1]
    border, stride = radius * channels, length + 2 * radius * channels
    columns = [
        reflect_index(i // channels - radius, length // channels) * channels + i % channels for i in range(stride)
    ]
    band_size = min(max(_BAND_VALUES // stride, 8 * radius, 1), height)
    padded, blurred = np.empty((band_size + 2 * radius) * stride, np.float32), np.empty(band_size * stride, np.float32)
    while start < stop:
        top = start % height
        row_count = min(band_size, height - top, stop - start)
        for row in range(row_count + 2 * radius):
            line, padded_line = source[start - top + reflect_index(top + row - radius, height)], padded[row * stride :]
            for i in range(np.uint64(length)):
                padded_line[np.uint64(border) + i] = line[i]
            for i in range(border):
                padded_line[i], padded_line[stride - 1 - i] = line[columns[i]], line[columns[stride - 1 - i]]
        _convolve(padded, weights, stride, blurred[: row_count * stride])
        for row in range(row_count):
            _convolve(blurred[row * stride :], weights, channels, target[start + row])
        start += row_count


@jit(fastmath=True, inline="always")
def _convolve(source: np.ndarray, weights: tuple, step: int, target: np.ndarray) -> None:
    for i in range(np.uint64(len(target))):
        total = np.float32(0)
        for tap in range(len(weights)):
            total += weights[tap] * source[i + np.uint64(tap * step)]
        target[i] = total
