"""Loads and identifies a run's training data."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from defenselab.config import TrainConfig
from defenselab.data import legacy, sources
from defenselab.data.images import ResizeAndCenterCrop
from defenselab.data.split import Split
from defenselab.storage.model_files import TrainingData
from defenselab.storage.run_directory import Manifest


class RunData(NamedTuple):
    split: Split
    legacy_fingerprint: str | None

    def create_manifest(self, config: TrainConfig) -> Manifest:
        return Manifest(config, self.split.compute_hash(), self.legacy_fingerprint)


def load_run_data(
    config: TrainConfig,
    transform: ResizeAndCenterCrop | None,
    data: Split | None,
    is_legacy: bool,
    relabel: Callable[[Split], Split] = lambda split: split,
) -> RunData:
    """`data` replaces the dataset that `config` names."""
    get_holdout = legacy.get_holdout_mask if is_legacy else sources.get_holdout_mask
    split = relabel(sources.load_train(config, transform, get_holdout) if data is None else data)
    return RunData(split, legacy.compute_fingerprint(split, transform) if is_legacy else None)


def digest_examples(data: Split) -> TrainingData:
    return TrainingData(np.union1d(data.compute_source_digests(), data.compute_pixel_digests()))
