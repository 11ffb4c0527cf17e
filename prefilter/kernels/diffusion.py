"""Floyd-Steinberg error diffusion on the CPU.

Each pixel depends on its predecessor, so a plane cannot be vectorized. Planes are independent,
so a group of them is interleaved in the vector lanes, one row at a time.
"""

import functools

import numpy as np

from prefilter.kernels.threads import allocate_like, jit, run_parallel_for

ONE = 1 << 24
_LANES = 48


def forward(images: np.ndarray) -> np.ndarray:
    bits = allocate_like(images)
    count, _, width, channels = images.shape
    group = max(1, _LANES // channels) if count > 4 else 1
    pixel = _get_pixel_dtype(channels)
    source, target = images.view(pixel)[..., 0], bits.view(pixel)[..., 0]

    def run(start: int, stop: int) -> None:
        row = np.zeros(width * group * channels, np.float32)
        for first in range(start * group, stop * group, group):
            batch_slice = slice(first, first + group)
            _diffuse(
                source[batch_slice],
                target[batch_slice],
                row.view(pixel).reshape(width, group),
                row,
                (0,) * (group * channels),
            )

    run_parallel_for(run, -(-count // group), images.size)
    return bits


@functools.cache
def _get_pixel_dtype(channels: int) -> np.dtype:
    """Seen as one record, a pixel moves between the two layouts in one copy."""
    return np.dtype([("channels", np.float32, (channels,))])


@jit()
def _diffuse(images: np.ndarray, bits: np.ndarray, row_pixels: np.ndarray, row: np.ndarray, lanes: tuple) -> None:
    """`row_pixels` and `row` are one buffer. `lanes` is a tuple so that numba compiles its length in."""
    count, height, width = images.shape
    # Errors of the last row and of this one, each with a column of zeros at both ends.
    above = np.zeros((width + 2) * len(lanes), np.int32)
    errors = np.zeros_like(above)
    for y in range(height):
        for n in range(count):
            for x in range(width):
                row_pixels[x, n] = images[n, y, x]
        _diffuse_row(row, above, errors, lanes)
        for n in range(count):
            for x in range(width):
                bits[n, y, x] = row_pixels[x, n]
        above, errors = errors, above


@jit()
def _diffuse_row(row: np.ndarray, above: np.ndarray, errors: np.ndarray, lanes: tuple) -> None:
    step = len(lanes)
    for i in range(len(row)):
        diffused_error = np.int32(7 * errors[i] + above[i] + 5 * above[i + step] + 3 * above[i + 2 * step])
        value = np.int32(np.int32(row[i] * np.float32(ONE)) + (diffused_error >> 4))
        is_on = value > ONE // 2
        errors[i + step] = value - ONE if is_on else value
        row[i] = np.float32(1) if is_on else np.float32(0)
