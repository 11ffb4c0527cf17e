"""An ordered dither of block sums, in integers.

With pixels as levels from 0 to 255, and `shift` in [0, period):

    total  = the sum of a block, per channel
    cell   = (total + offset + shift) // period
    low    = cell * period - offset - (the center of the group of shifts that contains `shift`)
    output = the midpoint of [low, low + period) within [0, 255 * block_size**2], scaled to [0, 1]

The output depends on the image only through `cell`. So a change of d in a block's total changes the output for
shifts of total length at most d, which is what `OrderedDitherVote` certifies. Totals and shifts are in fixed point,
with `SUBLEVELS` units per level, so this also holds between the levels of 8-bit images.
"""

import math
from typing import Any

import numpy as np
from keras import ops

from prefilter import backend
from prefilter.backend import Tensor
from prefilter.errors import InputError
from prefilter.layer import Filter

SUBLEVELS = 2**14
# With these limits, total + offset + shift fits in int32.
MAX_RADIUS, MAX_BLOCK_SIZE = 64, 16
SHIFT_GROUP_COUNT = 32
OFFSET_PATTERNS = ("r2", "random")


class OrderedDither(Filter):
    """As a filter, it shows the dither at shift 0, with each block at its original size.

    Args:
        max_radius: The L1 radius that a unanimous vote approaches. The period is `2 * 255 * max_radius` levels.
        block_size: The side of the blocks. Those at the right and bottom edges may be smaller.
        offsets: "r2" is Roberts' low-discrepancy sequence. "random" is independent and uniform, from a fixed seed.
    """

    settings = ("max_radius", "block_size", "offsets")

    def __init__(self, max_radius: float = 8.0, block_size: int = 4, offsets: str = "r2", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not (1 / 255 <= max_radius <= MAX_RADIUS and 1 <= block_size <= MAX_BLOCK_SIZE):
            raise InputError(
                f"Expected a `max_radius` from 1/255 to {MAX_RADIUS} and a `block_size` from 1 to {MAX_BLOCK_SIZE}. "
                f"Received {max_radius} and {block_size}."
            )
        if offsets not in OFFSET_PATTERNS:
            raise InputError(f"Expected `offsets` to be one of {OFFSET_PATTERNS}. Received {offsets!r}.")
        self.max_radius, self.block_size, self.offsets = max_radius, block_size, offsets
        self.period = round(2 * 255 * max_radius)
        self._group_size = math.ceil(self.period / SHIFT_GROUP_COUNT)

    def compute_offsets(self, grid_shape: tuple[int, ...]) -> np.ndarray:
        """Returns each block's offset, in levels."""
        rows, columns, channels = np.indices(grid_shape)
        fractions = 0.7548776662 * rows + 0.5698402910 * columns + channels / 3
        if self.offsets == "random":  # NumPy guarantees this generator's stream, so a saved model keeps its offsets.
            fractions = np.random.RandomState(0).random_sample(grid_shape)
        return np.floor(self.period * (fractions % 1)).astype(np.int32)

    def sum_blocks(self, values: Tensor) -> Tensor:
        (height, width, channels), size = values.shape[1:], self.block_size
        padded = ops.pad(values, ((0, 0), (0, -height % size), (0, -width % size), (0, 0)))
        rows = ops.sum(ops.reshape(padded, (-1, math.ceil(height / size), size, padded.shape[2] * channels)), axis=2)
        return ops.sum(ops.reshape(rows, (-1, rows.shape[1], math.ceil(width / size), size, channels)), axis=3)

    def compute_phases(self, images: Tensor) -> Tensor:
        """Returns total + offset for each block, in sublevels. Each pixel is rounded by at most 0.75 of one."""
        mantissas = ops.cast(ops.round(ops.clip(images, 0.0, 1.0) * 2.0**23), "int32")
        totals = self.sum_blocks(ops.right_shift(255 * mantissas + 2**8, 9))
        return totals + SUBLEVELS * self.compute_offsets(tuple(totals.shape[1:]))

    def find_pieces(self, phases: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the start and the length of each interval of shifts on which an image's dither is constant."""
        end, flat = self.period * SUBLEVELS, ops.reshape(phases, (-1, math.prod(phases.shape[1:])))
        group_starts = ops.zeros_like(flat[:, :1]) + np.arange(0, end, self._group_size * SUBLEVELS, dtype=np.int32)
        starts = ops.sort(ops.concatenate([ops.mod(-flat, end), group_starts], axis=1), axis=1)
        return starts, ops.concatenate([starts[:, 1:], ops.full_like(starts[:, :1], end)], axis=1) - starts

    def dither(self, phases: Tensor, shifts: Tensor, image_shape: tuple[int, ...]) -> Tensor:
        """Returns one value per block, for one shift per image, in sublevels."""
        shifts = ops.reshape(shifts, (-1, 1, 1, 1))
        cells = (phases + shifts) // (self.period * SUBLEVELS)
        group_centers = shifts // (self._group_size * SUBLEVELS) * self._group_size + self._group_size // 2
        low = cells * self.period - group_centers - self.compute_offsets(tuple(phases.shape[1:]))
        maximum = 255 * self._count_block_pixels(image_shape)
        doubled_midpoints = ops.minimum(ops.maximum(low, 0), maximum) + ops.minimum(
            ops.maximum(low + self.period - 1, 0), maximum
        )
        # A single product is rounded alike everywhere. A compiler may replace a division by one.
        return ops.cast(doubled_midpoints, "float32") * (0.5 / maximum).astype(np.float32)

    def _count_block_pixels(self, image_shape: tuple[int, ...]) -> np.ndarray:
        size = self.block_size
        heights, widths = (np.minimum(side - np.arange(0, side, size), size) for side in image_shape[:2])
        return np.outer(heights, widths).astype(np.int32)[..., None]

    def average_blocks(self, images: Tensor) -> Tensor:
        """Returns what the dither approximates, which supplies its gradient."""
        return self.sum_blocks(images) / self._count_block_pixels(images.shape[1:]).astype(np.float32)

    def enlarge_blocks(self, blocks: Tensor, image_shape: tuple[int, ...]) -> Tensor:
        rows, columns = (np.arange(side) // self.block_size for side in image_shape[:2])
        return ops.take(ops.take(blocks, rows, axis=1), columns, axis=2)

    def call(self, images: Tensor) -> Tensor:
        images = backend.to_float_pixels(images)
        phases, image_shape = self.compute_phases(ops.stop_gradient(images)), tuple(images.shape[1:])
        blocks = self.dither(phases, ops.zeros_like(phases[:, 0, 0, 0]), image_shape)
        return self.enlarge_blocks(backend.straight_through(blocks, self.average_blocks(images)), image_shape)
