"""Where a training step runs: on one device, or on several through `tf.distribute`."""

import contextlib
import contextvars
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prefilter import backend
from prefilter.backend import Tensor
from prefilter.errors import InputError


class DistributionStrategy:
    """One device.

    Attributes:
        replica_count: The number of copies of the model, on all workers.
        is_chief: Whether this process writes the run directory.
    """

    replica_count = 1
    is_chief = True

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Variables made inside are copied to every replica."""
        return contextlib.nullcontext()

    def shard_batch(self, indices: np.ndarray) -> np.ndarray:
        """Returns this process's shard of a batch."""
        return indices

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return backend.compile(step)

    def average_over_replicas(self, tensors: list[Tensor]) -> list[Tensor]:
        """Averages inside a step."""
        return tensors

    def broadcast_from_chief(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Every process passes arrays of the same shapes, and receives the chief's."""
        return list(arrays)


class ReplicatedStrategy(DistributionStrategy):
    def __init__(self, strategy: Any) -> None:
        self.strategy, self.replica_count = strategy, strategy.num_replicas_in_sync
        self._local_count = len(strategy.extended.worker_devices)
        ids = strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
        self._first_replica_id = int(strategy.experimental_local_results(ids)[0])
        self.is_chief = self._first_replica_id == 0

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self.strategy.scope()

    def shard_batch(self, indices: np.ndarray) -> np.ndarray:
        if len(indices) % self.replica_count:
            raise InputError(
                f"Expected a `batch_size` divisible by {self.replica_count} replicas. Received {len(indices)}."
            )
        return indices.reshape(self.replica_count, -1)[self._first_replica_id :][: self._local_count].ravel()

    def compile(self, step: Callable[..., Any]) -> Callable[..., Any]:
        import tensorflow as tf

        def run_on_replicas(batch: tuple[Tensor, ...], seed: Tensor) -> tuple[()]:
            parts = list(zip(*(tf.split(tensor, self._local_count) for tensor in batch), strict=True))
            shards = self.strategy.experimental_distribute_values_from_function(
                lambda context: parts[context.replica_id_in_sync_group - self._first_replica_id]
            )
            # Each replica is traced in a thread of its own, which must know that the trace is ours.
            trace_context = contextvars.copy_context()
            self.strategy.run(
                tf.autograph.experimental.do_not_convert(lambda x: trace_context.copy().run(step, x, seed)), (shards,)
            )
            return ()

        return backend.compile(run_on_replicas, xla=False)

    def average_over_replicas(self, tensors: list[Tensor]) -> list[Tensor]:
        import tensorflow as tf

        return tf.distribute.get_replica_context().all_reduce("mean", tensors)

    def broadcast_from_chief(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        import tensorflow as tf

        flat = np.concatenate([np.ravel(array).astype(np.float64) for array in arrays])
        contributions = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(flat * (context.replica_id_in_sync_group == 0))
        )
        parts = np.split(self.strategy.reduce("sum", contributions, None).numpy(), np.cumsum([a.size for a in arrays]))
        return [part.reshape(array.shape).astype(array.dtype) for part, array in zip(parts, arrays, strict=False)]


def is_in_cluster() -> bool:
    try:
        return bool(json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster"))
    except (ValueError, AttributeError) as error:
        raise InputError(f"Expected TF_CONFIG to be a JSON object: {error}") from error


def create_strategy(distribute: bool) -> DistributionStrategy:
    """A cluster in TF_CONFIG must be joined before TensorFlow runs any operation."""
    if not (distribute or is_in_cluster()):
        return DistributionStrategy()
    if not backend.IS_TENSORFLOW:
        raise InputError("Training on several devices needs KERAS_BACKEND=tensorflow.")
    import tensorflow as tf

    return ReplicatedStrategy(
        tf.distribute.MultiWorkerMirroredStrategy() if is_in_cluster() else tf.distribute.MirroredStrategy()
    )
