"""A run directory: its config, its checkpoints and its best model."""

import dataclasses
import json
import logging
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from defenselab.config import TrainConfig
from defenselab.registries import create_defense
from defenselab.storage import files
from defenselab.storage.hashes import to_json_value
from prefilter.errors import InputError

FORMAT_VERSION = 3
LOCATION_OPTIONS = ("dataset", "data_dir", "label_file")
# Versions 1 and 2 do not store `norm`.
_NORMS_BEFORE_VERSION_3 = {"pgd_l2": "l2", "mult_linf": "ratio_linf", "mult_l2": "ratio_l2"}
_logger = logging.getLogger(__name__)


class Manifest(NamedTuple):
    """A run that began before 0.4.0 has a `legacy_fingerprint`, and keeps the holdout split of that release."""

    config: TrainConfig
    data_hash: str | None
    legacy_fingerprint: str | None = None


@dataclasses.dataclass
class Checkpoint:
    """`state` holds the values of `Trainer.state`, and `best` the weights of the best epoch."""

    step: int = 0
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    state: list[np.ndarray] = dataclasses.field(default_factory=list)
    best: list[np.ndarray] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def model_path(self) -> Path:
        return self.path / "model.keras"

    @property
    def manifest_path(self) -> Path:
        return self.path / "run.json"

    @property
    def is_legacy(self) -> bool:
        return self.manifest_path.exists() and self.read_manifest().legacy_fingerprint is not None

    def read_manifest(self) -> Manifest:
        """Options that an earlier format lacks take their defaults."""
        stored = files.read_versioned_json(self.manifest_path, FORMAT_VERSION)
        options = {"norm": _NORMS_BEFORE_VERSION_3.get(stored["config"]["adv"], "linf"), **stored["config"]}
        options["defense"] = create_defense(**options["defense"])
        return Manifest(TrainConfig(**options), stored.get("data_hash"), stored.get("data_fingerprint"))

    def initialize_run(self, manifest: Manifest) -> None:
        """Starts a run here, or checks that the existing one is the same. The data may have moved."""
        new = to_json_value(manifest.config.to_dict())
        if self.manifest_path.exists():
            stored = self.read_manifest()
            old = to_json_value(stored.config.to_dict())
            changes = [
                f"{key} was {old[key]}, now {new[key]}"
                for key in old
                if old[key] != new[key] and key not in LOCATION_OPTIONS
            ]
            if (
                stored.data_hash not in (None, manifest.data_hash)
                or stored.legacy_fingerprint != manifest.legacy_fingerprint
            ):
                changes.append("the training data differs")
            if changes:
                raise InputError(f"{self.path} holds a different run ({'; '.join(changes)}). Choose another `run_dir`.")
        elif any(not child.name.startswith(".") for child in self.path.iterdir()):
            raise InputError(f"{self.path} holds files that are not a run. Choose another `run_dir`.")
        identity = {"data_hash": manifest.data_hash, "data_fingerprint": manifest.legacy_fingerprint}
        files.write_json(self.manifest_path, {"format_version": FORMAT_VERSION, "config": new, **identity})

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """The previous checkpoint is kept too, in case the newest becomes corrupt."""
        arrays: dict[str, Any] = {
            f"{group}_{index}": array
            for group in ("state", "best")
            for index, array in enumerate(getattr(checkpoint, group))
        }
        header = json.dumps({"step": checkpoint.step, "history": checkpoint.history})
        with files.write_atomically(self.path / f"checkpoint-{checkpoint.step:09d}.npz") as temporary_path:
            np.savez(temporary_path, header=header, **arrays)
        for path in self._list_checkpoints()[2:]:
            path.unlink()

    def restore_checkpoint(self) -> Checkpoint:
        """Returns the newest readable checkpoint, or an empty one if none was written."""
        paths = self._list_checkpoints()
        for index, path in enumerate(paths):
            try:
                with np.load(path) as stored:
                    state, best = ([stored[name] for name in stored if name.startswith(k)] for k in ("state", "best"))
                    checkpoint = Checkpoint(**json.loads(str(stored["header"])), state=state, best=best)
            except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
                _logger.warning("%s is corrupt.", path)
                continue
            for corrupt_path in paths[:index]:
                corrupt_path.replace(corrupt_path.with_suffix(".damaged"))
            return checkpoint
        if paths or self.model_path.exists():
            raise InputError(f"{self.path} has no readable checkpoint to resume from. Choose another `run_dir`.")
        return Checkpoint()

    def _list_checkpoints(self) -> list[Path]:
        return sorted(self.path.glob("checkpoint-*.npz"), reverse=True)
