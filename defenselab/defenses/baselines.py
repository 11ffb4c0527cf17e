"""No filter, and the filters that the two papers compare with."""

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any, ClassVar

from defenselab.options import option
from defenselab.registries import DefenseSpec, register_defense
from prefilter.saved_layers import LAYER_MODULES


@register_defense("none")
class NoDefense(DefenseSpec):
    def apply(self, network: Any, image_shape: Sequence[int]) -> Any:
        return network


class _LayerDefense(DefenseSpec):
    """The options are the arguments of the layer, in order."""

    layer_class: ClassVar[str]

    def build_layer(self, image_shape: Sequence[int]) -> Any:
        module = importlib.import_module(LAYER_MODULES[self.layer_class])
        return getattr(module, self.layer_class)(*dataclasses.astuple(self))


@register_defense("gaussian")
@dataclasses.dataclass(frozen=True)
class GaussianDefense(_LayerDefense):
    layer_class = "GaussianBlur"
    radius: int = option(2, "The window's radius, in pixels.", 0, 127)
    blur_sigma: float = option(1.5, "The standard deviation, in pixels.", 1e-6)


@register_defense("mean")
@dataclasses.dataclass(frozen=True)
class MeanDefense(_LayerDefense):
    layer_class = "MeanFilter"
    radius: int = option(1, "The window's radius, in pixels.", 0, 127)


@register_defense("nonlocal")
@dataclasses.dataclass(frozen=True)
class NonLocalMeansDefense(_LayerDefense):
    layer_class = "NonLocalMeans"
    strength: float = option(0.2, "The color distance at which a weight falls to 1/e.", 1e-6)


@register_defense("bit_depth")
@dataclasses.dataclass(frozen=True)
class BitDepthDefense(_LayerDefense):
    layer_class = "BitDepth"
    bits: int = option(1, "Bits per channel.", 1, 16)


@register_defense("jpeg")
@dataclasses.dataclass(frozen=True)
class JPEGDefense(_LayerDefense):
    layer_class = "JPEG"
    quality: int = option(30, "The quality, on libjpeg's scale.", 1, 100)
