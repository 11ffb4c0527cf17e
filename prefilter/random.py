"""Stateless random numbers from explicit seeds, on both backends and inside traces."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from prefilter.backend import IS_TENSORFLOW, Tensor

if IS_TENSORFLOW:
    import tensorflow as tf
else:
    import jax


def create_seed(*numbers: int) -> Tensor:
    """Hashes non-negative integers into a seed tensor."""
    state = np.random.SeedSequence([len(numbers), *numbers]).generate_state(2) >> 1
    return ops.convert_to_tensor(state.astype(np.int32 if IS_TENSORFLOW else np.uint32))


def fold_seed(seed: Tensor, number: Any) -> Tensor:
    """Derives another seed from `seed` and an integer."""
    return ops.flip(seed) * 40503 + ops.cast(number, seed.dtype) + 1


def sample_uniform(shape: Sequence[Any], seed: Tensor) -> Tensor:
    """Samples from [0, 1). `keras.random` takes no seed tensor on TensorFlow."""
    return _sample(tf.random.stateless_uniform, shape, seed) if IS_TENSORFLOW else jax.random.uniform(seed, shape)


def sample_normal(shape: Sequence[Any], seed: Tensor) -> Tensor:
    return _sample(tf.random.stateless_normal, shape, seed) if IS_TENSORFLOW else jax.random.normal(seed, shape)


def _sample(sampler: Callable[..., Tensor], shape: Sequence[Any], seed: Tensor) -> Tensor:
    """Each replica takes its shard of the global batch's sample, so that the replicas together match one device."""
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        return sampler(shape, seed)
    return sampler((replica.num_replicas_in_sync, *shape), seed)[replica.replica_id_in_sync_group]
