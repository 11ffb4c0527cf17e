"""Atomic writes, versioned JSON and directory locks."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from prefilter.errors import InputError


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block raises no exception."""
    temporary_path = path.with_name(f".partial-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as written:
            os.fsync(written.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_versioned_json(path: Path, newest: int) -> dict[str, Any]:
    """Reads one of our JSON files, unless a later release wrote it."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is corrupt, or is not a defenselab file: {error!r}") from error
    check_version(path, version, newest)
    return content


def check_version(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(f"{path} has format {version}; this release reads up to {newest}. Upgrade defenselab.")


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Creates `directory` and locks it against other commands. The lock is released when its process exits."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another command is writing to {directory}. Wait for it, or choose another directory."
        ) from None
    try:
        yield
    finally:
        lock.release()
