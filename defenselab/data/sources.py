"""Turns the `dataset` option into a split."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from defenselab.config import DataConfig
from defenselab.data import arrays, directories, tfds
from defenselab.data.images import ResizeAndCenterCrop
from defenselab.data.split import Split
from prefilter.errors import InputError

C = TypeVar("C", bound=DataConfig)


def get_holdout_mask(split: Split) -> np.ndarray:
    """Selects about a fifth by content, so that no other example, name or position affects an example's side."""
    return split.compute_source_digests() % np.uint64(5) == 0


def load_train(
    source: DataConfig,
    transform: ResizeAndCenterCrop | None = None,
    get_holdout: Callable[[Split], np.ndarray] = get_holdout_mask,
) -> Split:
    """A source without a test split holds some of its images out, for evaluation."""
    split, has_splits = read_split(source, "train", transform)
    return split if has_splits else split.select(np.flatnonzero(~get_holdout(split)))


def load_test(source: DataConfig, transform: ResizeAndCenterCrop | None = None) -> Split:
    """Returns the test split, or all of a source that has none. Evaluation excludes a model's training examples."""
    return read_split(source, "test", transform)[0]


def resolve_path(name: str | os.PathLike[str]) -> str:
    """Makes a path absolute, so that a run finds it from any directory. A dataset's name is returned unchanged."""
    path = Path(name).expanduser()
    return str(path.resolve()) if name != "mnist_sample" and path.exists() else os.fspath(name)


def resolve_paths(config: C) -> C:
    paths = {name: getattr(config, name) for name in DataConfig.__dataclass_fields__}
    return dataclasses.replace(config, **{name: resolve_path(path) for name, path in paths.items() if path})


def read_split(source: DataConfig, split_name: str, transform: ResizeAndCenterCrop | None) -> tuple[Split, bool]:
    """Returns the split and True, or all of a source that has no splits and False."""
    dataset = str(source.dataset)
    path = Path(dataset).expanduser()
    if source.label_file and not path.is_dir():
        raise InputError(f"`label_file` applies to a directory of images. There is no directory {dataset}.")
    if dataset == "mnist_sample":
        return arrays.read_mnist_sample(split_name), True
    if path.is_dir():
        return directories.read_directory(path, split_name, transform, source.label_file)
    if path.is_file():
        return arrays.read_npz(path, split_name)
    if path.suffix == ".npz" or path.is_absolute() or dataset.startswith("."):
        raise InputError(f"There is no file or directory {dataset}.")
    return tfds.read_tfds(dataset, source.data_dir, split_name, transform), True
