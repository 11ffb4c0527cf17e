"""Lets Keras load a model with any of our layers, whichever of our packages was imported."""

import importlib
from typing import Any

LAYER_MODULES = {
    **dict.fromkeys(("BilateralFilter", "AdaptiveFilter"), "bfnet"),
    **dict.fromkeys(("Halftone", "Dithers", "Vote", "OrderedDither", "OrderedDitherVote"), "halftone"),
    **dict.fromkeys(("GaussianBlur", "MeanFilter", "NonLocalMeans", "BitDepth"), "prefilter.comparisons"),
    "JPEG": "prefilter.jpeg",
}


def _load_layer(placeholder: type, config: dict[str, Any]) -> Any:
    class_name = placeholder.__name__
    return getattr(importlib.import_module(LAYER_MODULES[class_name]), class_name).from_config(config)


def register_lazy_layers(keras: Any) -> None:
    """Importing a layer's module replaces its placeholder. Keras builds nested layers in order only for a `Layer`."""
    for class_name in LAYER_MODULES:
        placeholder = type(class_name, (keras.layers.Layer,), {"from_config": classmethod(_load_layer)})
        keras.saving.get_custom_objects().setdefault(f"defenselab>{class_name}", placeholder)
