"""A directory of image files, labeled by subdirectories or by a label file."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from defenselab.data import label_files
from defenselab.data.classes import SPLIT_NAMES, index_labels, sort_names
from defenselab.data.images import SUFFIXES, ResizeAndCenterCrop, find_images, is_hidden
from defenselab.data.split import Split
from prefilter.errors import InputError

_ALL_SPLIT_NAMES = {name for names in SPLIT_NAMES.values() for name in names}
_logger = logging.getLogger(__name__)


def read_directory(
    root: Path, split_name: str, transform: ResizeAndCenterCrop | None, label_file: str | None
) -> tuple[Split, bool]:
    """Returns the split and True, or all of a directory that has no splits and False."""
    splits = _find_split_directories(root, label_file)
    name, has_splits = _select_split(list(splits), split_name, root)
    directory = splits[name] if name else root
    if label_file or not _has_class_directories(directory):
        table = Path(label_file).expanduser() if label_file else label_files.find_label_file(directory, root)
        paths, texts, has_splits = _read_label_file(table, root, directory, split_name, has_splits)
        labels, class_names = index_labels(texts)
    else:
        paths, labels, class_names = _read_class_directories(directory)
    if not paths:
        raise InputError(f"Expected {directory} to hold a directory of images for each class. Found no such image.")
    files = [path.relative_to(directory).as_posix() for path in paths]
    return Split.from_files(
        lambda i: (paths[i].read_bytes(), str(paths[i])), labels, transform, class_names, files
    ), has_splits


def _find_split_directories(root: Path, label_file: str | None) -> dict[str, Path]:
    """A class can be named "train" too, so a split must have class directories or a label file of its own."""
    subdirectories = _list_subdirectories(root)
    named = {child.name.lower(): child for child in subdirectories if child.name.lower() in _ALL_SPLIT_NAMES}
    has_only_splits = len(named) == len(subdirectories)
    is_labeled = label_file or (has_only_splits and label_files.list_label_files(root))
    splits = {
        name: path
        for name, path in named.items()
        if is_labeled or _list_subdirectories(path) or label_files.list_label_files(path)
    }
    if named and has_only_splits and not splits:
        raise InputError(f"{root} has the splits {sorted(named)}, but no class directories in them and no label file.")
    return splits


def _select_split(available: Sequence[str], split_name: str, source: Path) -> tuple[str | None, bool]:
    """Returns the name to read, if any, and whether there is a test split."""
    train, test = (next((name for name in SPLIT_NAMES[key] if name in available), None) for key in ("train", "test"))
    if test and not train and split_name == "train":
        raise InputError(f"Expected a train split in {source}. Found only {sorted(available)}.")
    return (test if test and split_name == "test" else train), test is not None


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(child for child in directory.iterdir() if not is_hidden(child.name) and child.is_dir())


def _has_class_directories(directory: Path) -> bool:
    """A single subdirectory beside a label file, such as images/, is not a class."""
    return len(_list_subdirectories(directory)) > bool(label_files.list_label_files(directory))


def _read_class_directories(directory: Path) -> tuple[list[Path], np.ndarray, list[str]]:
    unlabeled = [
        path.name
        for path in directory.iterdir()
        if path.suffix.lower() in SUFFIXES and path.is_file() and not is_hidden(path.name)
    ]
    if unlabeled:
        _logger.warning(
            "Skipped %d images in %s that are in no class directory, such as %s.",
            len(unlabeled),
            directory,
            min(unlabeled),
        )
    images = {child.name: find_images(child) for child in _list_subdirectories(directory)}
    class_names = sort_names(images)
    labels = np.repeat([class_names.index(name) for name in images], [len(paths) for paths in images.values()])
    return [path for paths in images.values() for path in paths], labels, class_names


def _read_label_file(
    table: Path, root: Path, directory: Path, split_name: str, has_splits: bool
) -> tuple[list[Path], list[str], bool]:
    """A file in `root` may cover every split. Its own split column applies if there are no split directories."""
    is_for_all_splits = table.parent != directory and table.stem.lower() not in _ALL_SPLIT_NAMES
    base = root if is_for_all_splits else directory
    paths = find_images(base)
    required = [path for path in paths if path.is_relative_to(directory)]
    if not required:
        return [], [], has_splits
    rows = label_files.read_label_file(table, base, paths, required)
    if directory == root:
        name, has_splits = _select_split(
            list({row.split for row in rows.values()} & _ALL_SPLIT_NAMES), split_name, table
        )
        if name and (unknown := {row.split for row in rows.values()} - _ALL_SPLIT_NAMES):
            raise InputError(f"{table}: expected each split to be train, test or val. Found {sorted(unknown)}.")
        required = [path for path in required if name in (None, rows[path].split)]
    return required, [rows[path].label for path in required], has_splits
