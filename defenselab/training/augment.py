"""Random crops and flips, as one gather."""

from keras import ops

from prefilter import random
from prefilter.backend import Tensor


def crop_and_flip(images: Tensor, seed: Tensor, max_shift: int | None = None) -> Tensor:
    """Shifts each image over black, by default by up to an eighth of its size, and mirrors half of them."""
    count, (height, width, channels) = ops.shape(images)[0], images.shape[1:]
    margin = min(height, width) // 8 if max_shift is None else min(max_shift, height, width)
    padded = ops.pad(images, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
    samples = ops.unstack(random.sample_uniform((count, 3, 1, 1), seed), axis=1)
    top, left = (ops.cast(samples[axis] * (2 * margin + 1), "int32") for axis in (0, 1))
    rows, columns = ops.arange(height, dtype="int32")[:, None], ops.arange(width, dtype="int32")
    rows = ops.arange(count, dtype="int32")[:, None, None] * (height + 2 * margin) + top + rows
    columns = left + ops.where(samples[2] < 0.5, columns, width - 1 - columns)
    return ops.take(ops.reshape(padded, (-1, channels)), rows * (width + 2 * margin) + columns, axis=0)
