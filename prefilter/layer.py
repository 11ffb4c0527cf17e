"""The base of every filter layer."""

from typing import Any

import keras

from prefilter.saved_layers import LAYER_MODULES


class Filter(keras.layers.Layer):
    """Maps images to images of the same shape, in float32 under any mixed-precision policy.

    A subclass is registered with Keras when it is defined, so a saved model that contains it can be loaded.
    """

    # The constructor arguments, kept as attributes, that a saved model must hold.
    settings: tuple[str, ...] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keras.saving.register_keras_serializable(package="defenselab" if cls.__name__ in LAYER_MODULES else "Custom")(
            cls
        )

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.input_spec = keras.InputSpec(ndim=4)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """Nothing depends on the image's shape."""

    def compute_output_spec(self, images: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(images.shape, "float32")

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in self.settings}}
