"""A plurality vote over all shifts of an ordered dither, and the L1 radius within which it cannot change.

This extends Levine and Feizi, "Improved, Deterministic Smoothing for L1 Certified Robustness" (2021).
"""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from halftone.ordered import SUBLEVELS, OrderedDither
from prefilter import backend
from prefilter.backend import Tensor
from prefilter.errors import InputError

# The network always gets batches of this many values, whatever the number of images, so that it rounds alike.
_BATCH_VALUES, _MAX_BATCH_SIZE = 2**17, 128
_ACCELERATOR_BATCH_FACTOR = 32
_SAMPLED_SHIFT_COUNT = 16


@keras.saving.register_keras_serializable(package="defenselab")
class OrderedDitherVote(keras.layers.Layer):
    """Returns the logarithm of each class's fraction of the votes, or in training the logits at one random shift.

    The gradient is that of the mean softmax over a sample of shifts, straight through the dither.

    Args:
        dither: The dither.
        network: Takes one value per block if it has that input shape, or else images of the original size.
    """

    def __init__(self, dither: OrderedDither, network: keras.Model, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.dither, self.network, self.seed_generator = dither, network, keras.random.SeedGenerator(0)

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.image_shape = tuple(input_shape[1:])
        self.grid_shape = (*(math.ceil(side / self.dither.block_size) for side in input_shape[1:3]), input_shape[3])
        self._takes_blocks = tuple(getattr(self.network, "input_shape", ()))[1:] == self.grid_shape
        network_shape = self.grid_shape if self._takes_blocks else self.image_shape
        self.dither.build(input_shape)
        self.class_count = self.network(keras.KerasTensor((None, *network_shape))).shape[-1]
        if not self.class_count or self.class_count < 2:
            raise InputError("A vote needs a network that returns a score for each of at least 2 classes.")
        self.batch_size = min(max(_BATCH_VALUES // math.prod(network_shape), 1), _MAX_BATCH_SIZE)
        self.batch_size *= _ACCELERATOR_BATCH_FACTOR if backend.has_accelerator() else 1

    def classify_blocks(self, blocks: Tensor, training: bool = False) -> Tensor:
        inputs = blocks if self._takes_blocks else self.dither.enlarge_blocks(blocks, self.image_shape)
        return ops.cast(self.network(inputs, training=training), "float32")

    def count_votes(self, images: Tensor) -> Tensor:
        """Returns each class's votes, in sublevels. The network runs once per interval of equal dithers."""
        phases = self.dither.compute_phases(ops.stop_gradient(images))
        starts, lengths = self.dither.find_pieces(phases)
        piece_count, starts, lengths = starts.shape[1], ops.reshape(starts, (-1,)), ops.reshape(lengths, (-1,))
        is_empty = ops.cast(ops.equal(lengths, 0), "int32")
        # Empty pieces go last, and are not evaluated. The last batch is padded with pieces of weight 0.
        order = ops.cast(ops.argsort(is_empty), "int32")
        nonempty_count = ops.sum(1 - is_empty)

        def add_votes(first: Tensor, votes: Tensor) -> tuple[Tensor, Tensor]:
            positions = first + ops.arange(self.batch_size, dtype="int32")
            pieces = ops.take(order, ops.minimum(positions, nonempty_count - 1))
            owners = pieces // piece_count
            blocks = self.dither.dither(ops.take(phases, owners, axis=0), ops.take(starts, pieces), self.image_shape)
            classes = ops.cast(ops.argmax(self.classify_blocks(blocks), axis=1), "int32")
            weights = ops.where(positions < nonempty_count, ops.take(lengths, pieces), 0)
            new_votes = ops.segment_sum(weights, owners * self.class_count + classes, ops.shape(votes)[0])
            return first + self.batch_size, votes + new_votes

        votes = ops.zeros((ops.shape(images)[0] * self.class_count,), "int32")
        _, votes = backend.repeat_while(
            lambda first, _: first < nonempty_count, add_votes, (ops.array(0, "int32"), votes)
        )
        return ops.reshape(votes, (-1, self.class_count))

    def compute_radii(self, votes: Tensor) -> Tensor:
        """Returns the largest L1 norm, in levels, of a perturbation that cannot change the plurality.

        A perturbation moves at most its norm in votes. Rounding two images moves 1.5 more sublevels per pixel value.
        """
        top, runner_up = ops.unstack(ops.top_k(votes, 2)[0], axis=1)
        return ops.maximum((top - runner_up - 3 * math.prod(self.image_shape) - 1) // (2 * SUBLEVELS), 0)

    def compute_scores(self, votes: Tensor) -> Tensor:
        # Counts can differ by less than float32 resolves, so the winner is raised.
        is_winner = ops.one_hot(ops.argmax(votes, axis=1), self.class_count)
        return ops.log((ops.cast(votes, "float32") / SUBLEVELS + 1e-3) / self.dither.period) + 1e-5 * is_winner

    def sample_logits(self, images: Tensor) -> Tensor:
        """Returns (image, shift, class), at evenly spaced shifts that start from a hash of the image."""
        phases, spacing = self.dither.compute_phases(ops.stop_gradient(images)), self.dither.period * SUBLEVELS
        spacing //= _SAMPLED_SHIFT_COUNT
        first_shifts = ops.mod(ops.sum(phases, (1, 2, 3)) * 40503, spacing)
        shifts = first_shifts[:, None] + spacing * np.arange(_SAMPLED_SHIFT_COUNT, dtype=np.int32)
        phases, means = (
            ops.repeat(tensor, _SAMPLED_SHIFT_COUNT, axis=0) for tensor in (phases, self.dither.average_blocks(images))
        )
        blocks = backend.straight_through(self.dither.dither(phases, shifts, self.image_shape), means)
        return ops.reshape(self.classify_blocks(blocks), (-1, _SAMPLED_SHIFT_COUNT, self.class_count))

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        images = backend.to_float_pixels(images)
        if training:
            shifts = keras.random.randint(ops.shape(images)[:1], 0, self.dither.period, seed=self.seed_generator)
            blocks = self.dither.dither(self.dither.compute_phases(images), SUBLEVELS * shifts, self.image_shape)
            return self.classify_blocks(blocks, training=True)
        surrogate = ops.logsumexp(ops.log_softmax(self.sample_logits(images)), axis=1)
        surrogate = ops.where(ops.isfinite(surrogate), surrogate, 0.0)
        return backend.straight_through(self.compute_scores(self.count_votes(images)), surrogate)

    def compute_output_spec(self, images: keras.KerasTensor, training: bool = False) -> keras.KerasTensor:
        return keras.KerasTensor((images.shape[0], self.class_count), "float32")

    def get_config(self) -> dict[str, Any]:
        layers = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in ("dither", "network")}
        return {**super().get_config(), **layers}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "OrderedDitherVote":
        layers = {name: keras.saving.deserialize_keras_object(config[name]) for name in ("dither", "network")}
        return cls(**config | layers)
