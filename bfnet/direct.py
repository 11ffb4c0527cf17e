"""The bilateral filter in plain tensor operations, for GPUs and export."""

from typing import Any

from keras import ops

from prefilter import backend
from prefilter.backend import Tensor
from prefilter.borders import pad_by_reflection

# A compiler can fuse an unrolled window into one pass. A larger one loops over its rows, to keep the graph small.
_MAX_UNROLLED_KERNEL_SIZE = 7
# TensorFlow slices the first axis without a copy if each row is a multiple of this many values.
_ALIGNMENT = 16


def forward(images: Tensor, sigmas: Tensor, radius: int) -> Tensor:
    """`sigmas` has a row (space, range) per image.

    The weight between two pixels is the same from either end, so only the lower half of the window is computed.
    """
    height, width = ops.shape(images)[1:3]
    # The axes are (row, channel, image, column). Columns are padded twice, since border pixels have neighbors too.
    padded = ops.transpose(pad_by_reflection(images, radius), (1, 3, 0, 2))
    length = width + 2 * radius + (0 if images.shape[2] is None else -(width + 2 * radius) % _ALIGNMENT)
    padded = ops.pad(padded, ((0, 0), (0, 0), (0, 0), (radius, length - width - radius)))
    space_scale, range_scale = ops.split(-0.5 / ops.square(sigmas), 2, axis=1)
    own = padded[..., radius : radius + length]

    def get_rows(tensor: Tensor, start: Any, count: Any) -> Tensor:
        if isinstance(start, int):
            return tensor[start : start + count]
        return ops.take(tensor, start + ops.arange(count, dtype="int32"), axis=0)

    def sum_column(dx: int) -> tuple[Tensor, Tensor]:
        """Returns the weighted differences and the weights of the neighbors at ±(dy, dx), for each dy in one half."""
        neighbors, first_dy = padded[..., radius + dx : radius + dx + length], int(dx <= 0)

        def add_row(index: Any, sums: list[Tensor]) -> list[Tensor]:
            dy = index + first_dy
            difference = get_rows(neighbors, dy, height + radius) - own[: height + radius]
            distance = ops.sum(ops.square(difference), axis=1, keepdims=True)
            weight = ops.exp(range_scale * distance + space_scale * ops.cast(dy**2 + dx**2, "float32"))
            terms = [get_rows(x, top, height) for top in (radius, radius - dy) for x in (weight * difference, weight)]
            return [ops.reshape(total + term, ops.shape(total)) for total, term in zip(sums, terms, strict=True)]

        sums = [ops.zeros_like(x) for x in (own[:height], own[:height, :1])] * 2
        if 2 * radius + 1 > _MAX_UNROLLED_KERNEL_SIZE:
            sums = backend.repeat(radius + 1 - first_dy, add_row, sums)
        else:
            for index in range(radius + 1 - first_dy):
                sums = add_row(index, sums)
        ahead, behind = slice(radius, radius + width), slice(radius - dx, radius - dx + width)
        return sums[0][..., ahead] - sums[2][..., behind], sums[1][..., ahead] + sums[3][..., behind]

    differences, weights = zip(*map(sum_column, range(-radius, radius + 1)), strict=True)
    return images + ops.transpose(sum(differences) / (1 + sum(weights)), (2, 0, 3, 1))
