"""Stores each finished unit of work, so that an interrupted computation resumes."""

import contextlib
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from defenselab.storage import files
from defenselab.storage.hashes import hash_value

Arrays = dict[str, Any]


class ResultCache:
    """Without a `directory` it is kept in memory. `identity` is everything that the results depend on."""

    def __init__(self, directory: Path | None = None, identity: object = None) -> None:
        self._memory: dict[str, Arrays] = {}
        self._directory = directory and directory / f".progress-{hash_value(identity)[:16]}"

    def get_or_compute(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        with contextlib.suppress(KeyError, FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return self.read(key)
        arrays = compute()
        if self._directory is None:
            self._memory[key] = arrays
        else:
            self._directory.mkdir(exist_ok=True)
            with files.write_atomically(self._directory / f"{key}.npz") as temporary_path:
                np.savez(temporary_path, **arrays)
        return arrays

    def clear(self) -> None:
        if self._directory is not None:
            shutil.rmtree(self._directory, ignore_errors=True)

    def read(self, key: str) -> Arrays:
        if self._directory is None:
            return self._memory[key]
        with np.load(self._directory / f"{key}.npz") as stored:
            return dict(stored)
