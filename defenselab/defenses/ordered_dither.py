"""The ordered dither, whose vote has an L1 certificate."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

from defenselab.options import option
from defenselab.registries import DefenseSpec, register_defense


@register_defense("ordered_dither")
@dataclasses.dataclass(frozen=True)
class OrderedDitherDefense(DefenseSpec):
    default_objective, default_architecture = "none", "block_cnn"

    max_radius: float = option(8.0, "The L1 radius that a certificate can approach. More costs accuracy.", 1 / 255, 64)
    block_size: int = option(4, "The side of the blocks of pixels that are summed.", 1, 16)
    offsets: Literal["r2", "random"] = option("r2", "The pattern of the dither.")

    def get_network_shape(self, image_shape: Sequence[int]) -> tuple[int, ...]:
        return *(math.ceil(side / self.block_size) for side in image_shape[:2]), image_shape[2]

    def build_layer(self, image_shape: Sequence[int]) -> Any:
        import halftone

        return halftone.OrderedDither(self.max_radius, self.block_size, self.offsets)

    def apply(self, network: Any, image_shape: Sequence[int]) -> Any:
        import keras

        import halftone

        vote = halftone.OrderedDitherVote(self.build_layer(image_shape), network)
        return keras.Sequential([keras.Input(tuple(image_shape)), vote])
