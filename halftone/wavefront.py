"""Floyd-Steinberg error diffusion in plain tensor operations, for GPUs and export.

Pixel (i, j) needs only pixels with a smaller j + 2i. So row i is shifted right by 2i, and the
loop takes one column of that skewed image per step.
"""

from keras import ops

from prefilter import backend
from prefilter.backend import Tensor
from prefilter.kernels.diffusion import ONE


def forward(images: Tensor) -> Tensor:
    count, height, width, channels = ops.shape(images)
    planes, steps = count * channels, width + 2 * (height - 1)
    rows, columns = ops.arange(height, dtype="int32"), ops.arange(width, dtype="int32")
    values = ops.transpose(ops.cast(images * float(ONE), "int32"), (1, 2, 0, 3))
    source_columns = ops.arange(steps, dtype="int32")[:, None] - 2 * rows
    skewed = ops.take(
        ops.reshape(values, (height * width, planes)), rows * width + ops.clip(source_columns, 0, width - 1), axis=0
    )
    is_inside = ops.cast((source_columns >= 0) & (source_columns < width), "int32")[:, :, None]

    def step(errors: tuple[Tensor, ...], column: tuple[Tensor, Tensor]) -> tuple[tuple[Tensor, ...], Tensor]:
        last, second, third = errors
        from_above = ops.pad((3 * last + 5 * second + third)[:-1], ((1, 0), (0, 0)))
        value = column[0] + ops.right_shift(7 * last + from_above, 4)
        bit = ops.cast(value > ONE // 2, "int32")
        return ((value - bit * ONE) * column[1], last, second), bit

    bits = backend.scan(step, (ops.zeros_like(skewed[0]),) * 3, (skewed, is_inside))
    unskew_indices = (columns + 2 * rows[:, None]) * height + rows[:, None]
    bits = ops.take(ops.reshape(bits, (steps * height, planes)), unskew_indices, axis=0)
    bits = ops.transpose(ops.reshape(bits, (height, width, count, channels)), (2, 0, 1, 3))
    return ops.cast(bits, "float32")
