"""Labeled images that can be read a few at a time, and identified by their content."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from defenselab.data.images import ResizeAndCenterCrop, decode_image
from defenselab.storage.hashes import digest_bytes, digest_images, hash_value

_MAX_INFERRED_SIDE = 64
_MAX_CACHED_BYTES = 2**28
_MAX_BLOCK_VALUES = 2**23


@dataclasses.dataclass(frozen=True)
class Split:
    """
    Attributes:
        fetch: Returns the images with the given ids, as uint8 or as float32 in [0, 1].
        ids: Each image's position in its source.
        shape: (height, width, channels).
        class_names: Empty if the source has none.
        files: For a directory, the relative path of each id.
        read_file: For encoded images, returns an id's bytes and a name for error messages.
    """

    fetch: Callable[[np.ndarray], np.ndarray]
    ids: np.ndarray
    labels: np.ndarray
    shape: tuple[int, ...]
    class_names: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    read_file: Callable[[int], tuple[bytes, str]] | None = None
    # By id. Every selection from one source refers to the same dict.
    _source_digests: dict[int, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_arrays(cls, images: np.ndarray, labels: np.ndarray, class_names: Sequence[str] = ()) -> "Split":
        return cls(images.__getitem__, np.arange(len(images)), labels, images.shape[1:], tuple(class_names))

    @classmethod
    def from_files(
        cls,
        read_file: Callable[[int], tuple[bytes, str]],
        labels: Sequence[int] | np.ndarray,
        transform: ResizeAndCenterCrop | None,
        class_names: Sequence[str],
        files: Sequence[str] = (),
    ) -> "Split":
        """Images are decoded when first read, and cached up to a fixed total size.

        Without `transform`, they get the first image's size, or 64×64 if that is larger.
        """

        def decode(image_id: int, channels: int) -> np.ndarray:
            data, name = read_file(image_id)
            return decode_image(data, channels, name)

        if transform is None:
            size = decode(0, 3).shape[:2]
            transform = ResizeAndCenterCrop(*(size if max(size) <= _MAX_INFERRED_SIDE else [_MAX_INFERRED_SIDE] * 2))
        cache, capacity = dict[int, np.ndarray](), _MAX_CACHED_BYTES // math.prod(transform.shape)

        def fetch(ids: np.ndarray) -> np.ndarray:
            missing = [image_id for image_id in ids if image_id not in cache]
            with ThreadPoolExecutor(4) as pool:
                decoded = dict(
                    zip(missing, pool.map(lambda i: transform(decode(i, transform.channels)), missing), strict=True)
                )
            cache.update(list(decoded.items())[: max(capacity - len(cache), 0)])
            return np.stack([decoded[image_id] if image_id in decoded else cache[image_id] for image_id in ids])

        return cls(
            fetch,
            np.arange(len(labels)),
            np.array(labels, np.int32),
            transform.shape,
            tuple(class_names),
            tuple(files),
            read_file,
        )

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def class_count(self) -> int:
        return len(self.class_names) or int(self.labels.max(initial=0)) + 1

    def read(self, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self.fetch(self.ids[indices])

    def select(self, indices: np.ndarray) -> "Split":
        return dataclasses.replace(self, ids=self.ids[indices], labels=self.labels[indices])

    def sample(self, count: int | None, seed: int) -> "Split":
        """Returns a seeded sample, in the source's order. A smaller sample is a subset of a larger one."""
        return self.partition(count or len(self), seed)[0]

    def partition(self, count: int, seed: int) -> tuple["Split", "Split"]:
        """Returns `count` random images, and the others."""
        order = np.random.default_rng(seed).permutation(len(self))
        return self.select(np.sort(order[:count])), self.select(np.sort(order[count:]))

    def compute_pixel_digests(self) -> np.ndarray:
        """Returns a digest of each image as the model sees it, whatever format it is stored in."""
        return self._digest_pixels(self.ids) if self.read_file else self.compute_source_digests()

    def compute_source_digests(self) -> np.ndarray:
        """Returns a digest of each image's file, without decoding it, or else of its pixels."""
        missing = np.array([i for i in self.ids.tolist() if i not in self._source_digests], int)
        read_file = self.read_file
        digests = (
            [digest_bytes(read_file(i)[0]) for i in missing] if read_file else self._digest_pixels(missing).tolist()
        )
        self._source_digests.update(zip(missing.tolist(), digests, strict=True))
        return np.array([self._source_digests[i] for i in self.ids.tolist()], np.uint64)

    def _digest_pixels(self, ids: np.ndarray) -> np.ndarray:
        size = max(_MAX_BLOCK_VALUES // math.prod(self.shape), 1)
        blocks = (self.fetch(ids[start : start + size]) for start in range(0, len(ids), size))
        return np.array([digest for block in blocks for digest in digest_images(block)], np.uint64)

    def compute_hash(self) -> str:
        """Returns the SHA-256 of every example and label, in order, with the shape and the class names."""
        content = self.compute_source_digests().astype("<u8").tobytes() + self.labels.astype("<i4").tobytes()
        return hash_value([hashlib.sha256(content).hexdigest(), self.shape, self.class_names])
