"""An evaluation's output directory. It never replaces a file that we did not write, or keeps a stale one of ours."""

import contextlib
import hashlib
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from defenselab.storage import files
from prefilter.errors import InputError

FORMAT_VERSION = 1
# Releases before 0.4.0 wrote no manifest. Each of their files contains its marker.
_MARKERS = {
    "report.json": b'"clean_top5_accuracy"',
    "report.html": b"content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\"",
    "table.csv": b"Model,Threat,Images,Clean %,",
    "table.tex": b"Model & Threat & Images & Clean",
}


class OutputDirectory:
    """A manifest lists the SHA-256 of each file that we wrote, so a file that the user edited is the user's."""

    def __init__(self, path: Path) -> None:
        self.path, self._manifest_path = path, path / ".outputs.json"
        if self._manifest_path.exists():
            self._hashes: dict[str, list[str]] = files.read_versioned_json(self._manifest_path, FORMAT_VERSION)["files"]
        else:
            names = (name for name in (*_MARKERS, "adversarial.npz") if _is_from_earlier_release(path / name))
            self._hashes = {name: [_hash_file(path / name)] for name in names}

    def _is_ours(self, name: str) -> bool:
        return (self.path / name).is_file() and _hash_file(self.path / name) in self._hashes.get(name, ())

    def check_writable(self, names: Iterable[str]) -> None:
        for name in names:
            if (self.path / name).exists() and not self._is_ours(name):
                raise InputError(
                    f"{self.path / name} is not as this command wrote it. Move it, or choose another `output_dir`."
                )

    @contextlib.contextmanager
    def write_file(self, name: str) -> Iterator[Path]:
        """Until the new file is in place, the manifest lists both versions."""
        with files.write_atomically(self.path / name) as temporary_path:
            yield temporary_path
            self.check_writable([name])
            self._hashes[name] = [*self._hashes.get(name, [])[-1:], _hash_file(temporary_path)]
            files.write_json(self._manifest_path, {"format_version": FORMAT_VERSION, "files": self._hashes})

    def remove_stale(self, current_names: Iterable[str] = ()) -> None:
        """Removes our other files, the caches of interrupted evaluations, and the reports of an earlier comparison."""
        current = set(current_names)
        for name in self._hashes.keys() & {*_MARKERS, "adversarial.npz"} - current:
            if self._is_ours(name):
                (self.path / name).unlink()
        for cache in self.path.glob(f".progress-{'[0-9a-f]' * 16}"):
            shutil.rmtree(cache)
        for marker in self.path.glob("[0-9]*-*/.comparison"):
            if marker.parent.name not in current:
                OutputDirectory(marker.parent).remove_stale()
                for name in (".outputs.json", ".lock", ".comparison"):
                    (marker.parent / name).unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # It holds a file of the user's.
                    marker.parent.rmdir()

    def create_comparison_entry(self, name: str) -> Path:
        """Returns the subdirectory for one model of a comparison."""
        (self.path / name).mkdir(exist_ok=True)
        (self.path / name / ".comparison").touch()
        return self.path / name


def _hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _is_from_earlier_release(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.name in _MARKERS:
        return _MARKERS[path.name] in path.read_bytes()
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.namelist() == ["ids.npy", "y.npy", "predictions.npy", "x.npy"] and _is_from_earlier_release(
            path.with_name("report.json")
        )
    return False
