"""Each step's batch, which depends only on the seed and the step's index."""

import functools
import math
from collections.abc import Callable

import numpy as np
from keras import ops

from defenselab.data.split import Split
from defenselab.training.distribution import DistributionStrategy
from prefilter import backend
from prefilter.backend import Tensor

_MAX_VALUES_ON_DEVICE = 2**28


def create_batch_reader(
    data: Split, size: int, seed: int, strategy: DistributionStrategy
) -> Callable[[int], tuple[Tensor, np.ndarray]]:
    """Each pass over the data is shuffled anew. A small dataset is kept on the accelerator."""
    steps_per_pass, fetch = len(data) // size, data.read
    if (
        backend.has_accelerator()
        and strategy.replica_count == 1
        and len(data) * math.prod(data.shape) <= _MAX_VALUES_ON_DEVICE
    ):
        fetch = functools.partial(ops.take, ops.convert_to_tensor(data.read()), axis=0)

    @functools.lru_cache(1)
    def get_order(pass_index: int) -> np.ndarray:
        return np.random.default_rng([seed, pass_index, 1]).permutation(len(data))

    def read(step: int) -> tuple[Tensor, np.ndarray]:
        indices = strategy.shard_batch(get_order(step // steps_per_pass)[step % steps_per_pass * size :][:size])
        return fetch(indices), data.labels[indices]

    return read
