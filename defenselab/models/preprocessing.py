"""Makes a model take images in [0, 1] and return one tensor, with standard layers only."""

from collections.abc import Sequence

import keras
import numpy as np

from attacks.outputs import select_output
from defenselab.config import PreprocessingConfig
from prefilter.errors import InputError


def apply_preprocessing(
    network: keras.Layer, config: PreprocessingConfig, image_shape: Sequence[int | None]
) -> keras.Model:
    """Scales to `input_range`, reorders the channels, then subtracts `mean` and divides by `std`."""
    (low, high), mean, std = config.input_range, np.array(config.mean), np.array(config.std)
    for name, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, image_shape[-1]):
            raise InputError(
                f"Expected `{name}` to have 1 value or {image_shape[-1]}, one per channel. Received {len(values)}."
            )
    x = images = keras.Input(tuple(image_shape))
    if config.channel_order == "bgr":
        x = keras.ops.flip(x, axis=3)
    scale, offset = np.squeeze((high - low) / std), np.squeeze((low - mean) / std)
    if (scale != 1).any() or offset.any():
        x = keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")(x)
    if isinstance(network, keras.Model):
        inputs = (
            keras.tree.map_structure(lambda _: x, network.input)
            if isinstance(getattr(network, "input", None), dict)
            else x
        )
        outputs = network(inputs)
        is_unchanged = x is images and inputs is x and not keras.tree.is_nested(outputs) and config.output_key is None
        if is_unchanged and getattr(network, "input_shape", None) == images.shape:
            return network
        return keras.Model(images, select_output(outputs, config.output_key))
    return keras.Model(images, network(x))
