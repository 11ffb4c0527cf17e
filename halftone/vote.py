"""A vote over several fixed dithers: `Dithers`, then a network, then `Vote`.

One halftone's quantization noise lets an attacker sample inputs until one is misclassified. The mean over
several has less variance. The offsets are stored with the model, so it stays deterministic and claims no secret.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from halftone.diffusion import floyd_steinberg
from prefilter.backend import Tensor
from prefilter.errors import InputError


@keras.saving.register_keras_serializable(package="defenselab")
class Dithers(keras.layers.Layer):
    """Returns `votes` consecutive halftones per image, each after a fixed offset within ±`spread`, from `seed`."""

    def __init__(self, votes: int = 16, spread: float = 2 / 255, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        if votes < 1 or not 0 <= spread <= 1:
            raise InputError(f"Expected at least 1 vote and a spread in [0, 1]. Received {votes} and {spread}.")
        self.votes, self.spread, self.seed = votes, spread, seed

    def build(self, input_shape: tuple[int, ...]) -> None:
        offsets = np.random.default_rng(self.seed).uniform(-self.spread, self.spread, (self.votes, *input_shape[1:]))
        self.offsets = self.add_weight(offsets.shape, "zeros", trainable=False, name="offsets")
        self.offsets.assign(offsets.astype(np.float32))

    def call(self, images: Tensor) -> Tensor:
        return floyd_steinberg(ops.reshape(images[:, None] + self.offsets, (-1, *images.shape[1:])))

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return None, *input_shape[1:]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "votes": self.votes, "spread": self.spread, "seed": self.seed}


@keras.saving.register_keras_serializable(package="defenselab")
class Vote(keras.layers.Layer):
    """Averages each group of `votes` consecutive rows of logits."""

    def __init__(self, votes: int = 16, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.votes = votes

    def call(self, logits: Tensor) -> Tensor:
        return ops.mean(ops.reshape(logits, (-1, self.votes, logits.shape[1])), axis=1)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return None, input_shape[1]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "votes": self.votes}
