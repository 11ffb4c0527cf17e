"""The Floyd-Steinberg halftone, and a vote over several."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from defenselab.options import option
from defenselab.registries import DefenseSpec, register_defense


@register_defense("halftone")
class HalftoneDefense(DefenseSpec):
    requires_keras = False

    def build_layer(self, image_shape: Sequence[int]) -> Any:
        import halftone

        return halftone.Halftone()

    def build_array_filter(self, image_shape: Sequence[int]) -> Callable[[Any], Any]:
        from prefilter.kernels import diffusion

        return diffusion.forward


@register_defense("halftone_vote")
@dataclasses.dataclass(frozen=True)
class HalftoneVoteDefense(DefenseSpec):
    votes: int = option(16, "The number of dithers.", 1)
    vote_spread: float = option(2 / 255, "The range of their offsets.", 0, 1)

    def apply(self, network: Any, image_shape: Sequence[int]) -> Any:
        """The dithers replace a halftone that the network already has."""
        import keras

        import halftone

        has_halftone = isinstance(network, keras.Sequential) and isinstance(network.layers[0], halftone.Halftone)
        layers = network.layers[1:] if has_halftone else [network]
        dithers = halftone.Dithers(self.votes, self.vote_spread)
        return keras.Sequential([keras.Input(tuple(image_shape)), dithers, *layers, halftone.Vote(self.votes)])
