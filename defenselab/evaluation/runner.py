"""The one loop that runs an attack over a dataset: in chunks, with progress, and resumably."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from attacks import Attack, AttackInputs, Oracle, Result
from attacks.inputs import to_class_indices
from attacks.oracle import get_default_batch_size
from attacks.outputs import Classifier
from defenselab.data.split import Split
from defenselab.storage.cache import Arrays, ResultCache
from defenselab.storage.hashes import hash_value
from prefilter import backend, pixels
from prefilter.errors import InputError

_MAX_CHUNK_VALUES = 1024 * 32 * 32 * 3


class Chunk(NamedTuple):
    """`indices` are positions in the dataset. `result` is None if there was no attack."""

    indices: np.ndarray
    inputs: AttackInputs
    result: Result | None

    @property
    def images(self) -> np.ndarray:
        return self.result.images if self.result else self.inputs.images


def compile_model(classifier: Classifier, data: Split, batch_size: int | None = None) -> Oracle:
    if not len(data):
        raise InputError("Expected at least one image. Received none.")
    size = get_default_batch_size(data.shape) if batch_size is None else batch_size
    sample = pixels.to_float_images(data.read(slice(max(size, 1))))
    # A black-box attack makes many queries per image, so even a few images get a full batch where that is free.
    sample_size = size if backend.supports_dynamic_batch_size() else max(len(sample), min(size, 32))
    return Oracle(classifier, np.resize(sample, (sample_size, *data.shape)), size)


@dataclasses.dataclass
class AttackRunner:
    model: Oracle
    data: Split
    seed: int = 0
    cache: ResultCache = dataclasses.field(default_factory=ResultCache)
    progress: bool = False

    def __post_init__(self) -> None:
        self.labels = to_class_indices(self.data.labels, len(self.data), self.model.class_count)

    def read_images(self, indices: np.ndarray) -> np.ndarray:
        return pixels.to_float_images(self.data.read(indices))

    def iterate_chunks(
        self,
        name: str,
        attack: Attack | None,
        measure: Callable[[Chunk], Arrays],
        indices: np.ndarray | None = None,
        run_index: int = 0,
    ) -> Iterator[tuple[str, np.ndarray, Arrays]]:
        """Yields each chunk's cache key, indices and `measure`. `name` and `run_index` must identify the work."""

        def compute(chunk_indices: np.ndarray, chunk_seed: int) -> Arrays:
            images, labels = self.read_images(chunk_indices), self.labels[chunk_indices]
            inputs = AttackInputs(images, labels, labels, self.model.compute_logits(images, self.seed))
            return measure(Chunk(chunk_indices, inputs, attack.run(self.model, inputs, chunk_seed) if attack else None))

        size = self.model.batch_size
        size *= max(min(_MAX_CHUNK_VALUES // (math.prod(self.data.shape) * size), 2), 1)
        return self.map_chunks(name, compute, size, indices, run_index)

    def map_chunks(
        self,
        name: str,
        compute: Callable[[np.ndarray, int], Arrays],
        size: int,
        indices: np.ndarray | None = None,
        run_index: int = 0,
    ) -> Iterator[tuple[str, np.ndarray, Arrays]]:
        """Yields the cache key, the indices and the cached `compute(indices, seed)` of each chunk of `size` images."""
        indices, disable = np.arange(len(self.data)) if indices is None else indices, None if self.progress else True
        with tqdm(desc=name, total=len(indices), unit="image", leave=False, disable=disable) as bar:
            for chunk_index, start in enumerate(range(0, len(indices), size)):
                chunk_indices, key = indices[start : start + size], hash_value([run_index, name, chunk_index])[:24]
                chunk_seed = self.seed * 1_000_003 + run_index * 10_000 + chunk_index
                arrays = self.cache.get_or_compute(key, functools.partial(compute, chunk_indices, chunk_seed))
                yield key, chunk_indices, arrays
                bar.update(len(chunk_indices))

    def run(
        self, name: str, attack: Attack | None, measure: Callable[[Chunk], Arrays], indices: np.ndarray | None = None
    ) -> Arrays:
        """Concatenates the arrays that `measure` returns for each chunk."""
        return concatenate_chunks(self.iterate_chunks(name, attack, measure, indices))


def concatenate_chunks(results: Iterable[tuple[str, np.ndarray, Arrays]]) -> Arrays:
    chunks = [arrays for _, _, arrays in results]
    return {key: np.concatenate([arrays[key] for arrays in chunks]) for key in chunks[0]}
