"""The L2 algorithm of Andriushchenko et al., "Square Attack" (2020)."""

import dataclasses
import math

import numpy as np
from keras import ops

from attacks.iterative import Batch, SearchState
from attacks.square import Square
from attacks.threats import PIXEL_AXES, expand_to_images
from prefilter import random
from prefilter.backend import Tensor


@dataclasses.dataclass(frozen=True)
class SquareL2(Square):
    """Moves the norm of one square into another, in the shape of two peaks of opposite sign."""

    def init_perturbation(self, batch: Batch, seed: Tensor) -> Tensor:
        count, (height, width, channels) = ops.shape(batch.images)[0], batch.images.shape[1:]
        side = max(min(height, width) // 5, 2)
        rows, columns = np.indices((height, width))
        peaks = _create_peaks(
            *(
                ops.convert_to_tensor(x[None, ..., None], "float32")
                for x in (rows % side, columns % side, np.full_like(rows, side))
            )
        )
        tiles = rows // side * math.ceil(width / side) + columns // side
        signs = ops.where(random.sample_uniform((count, int(tiles.max()) + 1, channels), seed) < 0.5, -1.0, 1.0)
        return self.threat.compute_steepest_direction(peaks * ops.take(signs, tiles.astype(np.int32), axis=1))

    def propose_perturbation(self, state: SearchState, perturbation: Tensor, seed: Tensor) -> Tensor:
        images, (height, width, channels) = state.batch.images, perturbation.shape[1:]
        perturbation = (self.apply_perturbation(images, perturbation) - images) / max(self.threat.radius, 1e-30)
        side = expand_to_images(
            ops.minimum(ops.maximum(self.get_side_length(state), 3) // 2 * 2 + 1, min(height, width))
        )
        samples = random.sample_uniform((ops.shape(images)[0], 1, 1, 5 + channels), seed)

        def create_window(index: int) -> tuple[Tensor, Tensor, Tensor]:
            rows = np.arange(height, dtype="f")[:, None, None] - ops.floor(
                samples[..., index, None] * (height - side + 1)
            )
            columns = np.arange(width, dtype="f")[:, None] - ops.floor(
                samples[..., index + 1, None] * (width - side + 1)
            )
            return rows, columns, ops.cast((rows >= 0) & (rows < side) & (columns >= 0) & (columns < side), "float32")

        (rows, columns, target), source = create_window(0), create_window(2)[2]
        transposes = samples[..., 4, None] < 0.5
        peaks = target * _create_peaks(ops.where(transposes, columns, rows), ops.where(transposes, rows, columns), side)
        values = _normalize_channels(peaks) * ops.where(samples[..., 5:] < 0.5, -1.0, 1.0) + _normalize_channels(
            target * perturbation
        )
        both = ops.maximum(target, source)
        unused = ops.maximum(1 - ops.sum(perturbation**2, PIXEL_AXES, keepdims=True), 0.0) / channels
        norm = ops.sqrt(unused + ops.sum((both * perturbation) ** 2, (1, 2), keepdims=True))
        return self.threat.compute_steepest_direction((1 - both) * perturbation + norm * _normalize_channels(values))


def _create_peaks(rows: Tensor, columns: Tensor, side: Tensor) -> Tensor:
    """In each half of a square, a value is the sum of 1 / k² over the concentric rectangles that contain it."""
    upper_height = side // 2
    is_upper = rows < upper_height
    height = ops.where(is_upper, upper_height, side - upper_height)
    ring = ops.maximum(
        ops.abs(ops.where(is_upper, rows, rows - upper_height) - height // 2), ops.abs(columns - side // 2)
    )
    # The sum of 1 / k² over k > n is close to 1 / (n + 0.6).
    return ops.where(is_upper, 1.0, -1.0) * (1 / (ring + 0.6) - 1 / (side // 2 + 1.6))


def _normalize_channels(values: Tensor) -> Tensor:
    return values / (ops.sqrt(ops.sum(values**2, (1, 2), keepdims=True)) + 1e-12)
