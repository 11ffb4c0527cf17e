"""BFNet's bilateral filter, with fixed or with predicted parameters."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from defenselab.config import infer_dataset_family
from defenselab.options import option, with_defaults
from defenselab.registries import DefenseSpec, register_defense
from prefilter.errors import InputError


@register_defense("bilateral")
@dataclasses.dataclass(frozen=True)
class BilateralDefense(DefenseSpec):
    requires_keras = False

    kernel_size: int | None = option(None, "The window's side, odd. Default: by image size.", 1)
    sigma_space: float | None = option(None, "The spatial sigma, in pixels. Default: by image size.")
    sigma_range: float | None = option(None, "The range sigma, on the [0, 1] scale. Default: by image size.")
    method: Literal["direct", "lattice"] = option("direct", "The algorithm. The lattice has no window.")
    learn_sigmas: bool = option(False, "Train both sigmas.")

    def resolve_defaults(self, image_shape: Sequence[int]) -> Self:
        if infer_dataset_family(image_shape) == "imagenet":
            return with_defaults(self, kernel_size=7, sigma_space=3.0, sigma_range=0.25)
        return with_defaults(self, kernel_size=5, sigma_space=1.5, sigma_range=0.1)

    def build_layer(self, image_shape: Sequence[int]) -> Any:
        import bfnet

        return bfnet.BilateralFilter(*dataclasses.astuple(self.resolve_defaults(image_shape)))

    def build_array_filter(self, image_shape: Sequence[int]) -> Callable[[Any], Any]:
        from prefilter.kernels import bilateral

        spec = self.resolve_defaults(image_shape)
        forward, _ = bilateral.get_kernels(spec.kernel_size, spec.method)
        return functools.partial(forward, sigmas=bilateral.stack_sigmas(spec.sigma_space, spec.sigma_range, 1))


@register_defense("adaptive")
@dataclasses.dataclass(frozen=True)
class AdaptiveDefense(DefenseSpec):
    adaptive_run: str | None = option(None, "The run that trained the filter, unless that run is the model.")

    def build_layer(self, image_shape: Sequence[int]) -> Any:
        import bfnet
        from defenselab.defenses.preprocessor import find_preprocessor
        from defenselab.storage import model_files

        run = self.adaptive_run
        layer = find_preprocessor(model_files.read_model(Path(run, "model.keras").expanduser()).model) if run else None
        if not isinstance(layer, bfnet.AdaptiveFilter):
            raise InputError("`defense=adaptive` needs `adaptive_run`, a run that was trained with that defense.")
        return layer

    def apply(self, network: Any, image_shape: Sequence[int]) -> Any:
        import bfnet
        from defenselab.defenses.preprocessor import find_preprocessor

        is_applied = not self.adaptive_run and isinstance(find_preprocessor(network), bfnet.AdaptiveFilter)
        return network if is_applied else super().apply(network, image_shape)
