"""`.keras` files. Ours have extra entries, which Keras ignores: a format version, class names and the digests of
the training examples, so that a copy of the file is not evaluated on those either."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from defenselab.config import MAX_UNPACKED_BYTES
from defenselab.storage import files
from prefilter.errors import InputError

FORMAT_VERSION = 2
_METADATA_ENTRY, _DIGESTS_ENTRY = "defenselab.json", "training_digests.bin"


class TrainingData(NamedTuple):
    """What any part of a model was trained on. Format version 1 has a fingerprint in place of digests."""

    digests: np.ndarray = np.zeros(0, np.uint64)
    legacy_fingerprints: tuple[str, ...] = ()

    def merge(self, other: "TrainingData") -> "TrainingData":
        return TrainingData(
            np.union1d(self.digests, other.digests), self.legacy_fingerprints + other.legacy_fingerprints
        )


class ModelFile(NamedTuple):
    model: keras.Model
    class_names: Sequence[str] = ()
    training_data: TrainingData = TrainingData()


def write_model(path: Path, content: ModelFile) -> None:
    metadata = {
        "class_names": list(content.class_names),
        "legacy_fingerprints": content.training_data.legacy_fingerprints,
    }
    with files.write_atomically(path) as temporary_path:
        content.model.save(temporary_path)
        with zipfile.ZipFile(temporary_path, "a") as archive:
            archive.writestr(_METADATA_ENTRY, json.dumps({"format_version": FORMAT_VERSION, **metadata}))
            archive.writestr(_DIGESTS_ENTRY, content.training_data.digests.astype("<u8").tobytes())


def read_model(path: Path) -> ModelFile:
    """No code in the file is run."""
    if path.suffix.lower() not in (".keras", ".h5", ".hdf5"):
        raise InputError(
            f"Expected a .keras or .h5 file. Received {path}. A pickle, such as a PyTorch checkpoint, can run code, so "
            "it is never loaded: write a function that returns the model, and pass `model=module:function`."
        )
    try:
        if path.suffix.lower() != ".keras":
            return ModelFile(keras.saving.load_model(path, compile=False, safe_mode=True))
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GiB.")
            metadata = json.loads(archive.read(_METADATA_ENTRY)) if _METADATA_ENTRY in archive.namelist() else {}
            digests = np.frombuffer(
                archive.read(_DIGESTS_ENTRY) if _DIGESTS_ENTRY in archive.namelist() else b"", "<u8"
            )
        files.check_version(path, metadata.get("format_version", 0), FORMAT_VERSION)
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot load {path} as a Keras model: {_describe_root_cause(error)}") from error
    fingerprints = filter(None, metadata.get("legacy_fingerprints", [metadata.get("data_fingerprint")]))
    return ModelFile(model, tuple(metadata.get("class_names", ())), TrainingData(digests, tuple(fingerprints)))


def _describe_root_cause(error: BaseException) -> str:
    """Keras wraps the cause in errors that print the model's whole config."""
    while error.__context__ is not None and not isinstance(error, InputError):
        error = error.__context__
    message = str(error).split(". Full object config")[0][:400]
    return message + ". Name the module that defines it with `plugin`." * message.startswith("Could not locate")
