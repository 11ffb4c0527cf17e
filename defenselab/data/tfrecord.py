"""Reads single examples from TFRecord files, so that a large dataset need not fit in memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.lib.io.tf_record import tf_record_random_reader
from tqdm import tqdm

from defenselab.data.images import ResizeAndCenterCrop
from defenselab.data.split import Split
from prefilter.errors import InputError


def read_records(paths: Sequence[Path], transform: ResizeAndCenterCrop | None, class_names: Sequence[str]) -> Split:
    """One pass indexes each example's offset and label. Its image is decoded when it is read."""
    shards = tqdm(paths, "indexing", leave=False, disable=None)
    index = np.array([(shard, *entry) for shard, path in enumerate(shards) for entry in _index_shard(path)])

    def read_file(example_id: int) -> tuple[bytes, str]:
        shard, offset, _ = index[example_id]
        features, _ = _read_example(tf_record_random_reader(str(paths[shard])), int(offset))
        return features["image"].bytes_list.value[0], f"an image in {paths[shard]}"

    return Split.from_files(read_file, index[:, 2], transform, class_names)


def _read_example(reader: Any, offset: int) -> tuple[Any, int]:
    record, next_offset = reader.read(offset)
    return tf.train.Example.FromString(record).features.feature, next_offset


def _index_shard(path: Path) -> Iterator[tuple[int, int]]:
    reader, offset, size = tf_record_random_reader(str(path)), 0, path.stat().st_size
    while offset < size:
        try:
            features, next_offset = _read_example(reader, offset)
        except (tf.errors.DataLossError, IndexError) as error:
            raise InputError(f"{path} is truncated or corrupt.") from error
        yield offset, features["label"].int64_list.value[0]
        offset = next_offset
