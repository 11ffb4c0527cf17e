"""TensorFlow Datasets, by name."""

import inspect
from pathlib import Path

import numpy as np

from defenselab.data.images import ResizeAndCenterCrop
from defenselab.data.split import Split
from prefilter.errors import InputError

_LOCAL_DATA_HINT = "To use local data, pass `data_dir=TFDS_DIRECTORY`, `dataset=FILE.npz` or `dataset=DIRECTORY`."


def read_tfds(name: str, data_dir: str | None, split_name: str, transform: ResizeAndCenterCrop | None) -> Split:
    """Images of one size are held in memory. Images of many sizes are resized as they are read."""
    try:
        import tensorflow  # noqa: F401
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(
            f"{name!r} is no file or directory, and TensorFlow Datasets is not installed. {_LOCAL_DATA_HINT}"
        ) from error

    try:
        builder = tfds.builder(name, data_dir=data_dir and Path(data_dir).expanduser())
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise InputError(f"{name!r} is no file, directory or TensorFlow Datasets name. {_LOCAL_DATA_HINT}") from error
    if not builder.is_prepared():
        try:
            builder.download_and_prepare()
        except Exception as error:  # Each transport and each builder raises its own kinds.
            if instructions := builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
                instructions = str(error) if isinstance(error, AssertionError) else instructions
                raise InputError(f"{name} needs a manual download. {inspect.cleandoc(instructions)}") from error
            raise InputError(f"Could not download {name} ({type(error).__name__}). {_LOCAL_DATA_HINT}") from error

    info = builder.info
    if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise InputError(
            f"{name} is prepared as {info.file_format.value}, and only TFRecord is supported. Prepare it in another "
            "`data_dir` with file_format='tfrecord'."
        )
    for split in ("train",) if split_name == "train" else ("test", "validation"):
        if split in info.splits and {"image", "label"} <= set(info.features):
            # ImageNet's test split, like many others, marks every label as -1.
            first = next(builder.as_dataset(split).as_numpy_iterator())
            if first["label"] >= 0:
                break
    else:
        raise InputError(f"Expected {name} to have a {split_name} split of labelled images.")
    names = tuple(info.features["label"].names)
    if None in info.features["image"].shape:
        from defenselab.data.tfrecord import read_records

        return read_records([Path(path) for path in info.splits[split].filepaths], transform, names)
    batches = list(builder.as_dataset(split, batch_size=1000).as_numpy_iterator())
    images, labels = (np.concatenate([batch[key] for batch in batches]) for key in ("image", "label"))
    return Split.from_arrays(images, labels.astype(np.int32), names)
