"""Selects the examples to evaluate on. None of them is one that the model was trained on."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from defenselab.config import CertifyConfig, DataConfig, EvalConfig, ModelConfig, PreprocessingConfig
from defenselab.data import imagenet, legacy, sources
from defenselab.data.classes import match_classes
from defenselab.data.images import decode_image
from defenselab.data.split import Split
from defenselab.models.loading import LoadedModel, load_source
from prefilter.errors import InputError


class Sample(NamedTuple):
    """`available_count` examples remained after `excluded_count` training examples were removed."""

    data: Split
    available_count: int
    excluded_count: int


def resolve_source(loaded: LoadedModel, config: DataConfig) -> DataConfig:
    """Options that `config` omits come from the model's run."""
    trained = loaded.config or DataConfig()
    dataset = config.dataset or trained.dataset
    if not dataset:
        raise InputError("This model does not record a dataset, so name its test data with `dataset`.")
    label_file = config.label_file or (trained.label_file if sources.resolve_path(dataset) == trained.dataset else None)
    return DataConfig(dataset=dataset, data_dir=config.data_dir or trained.data_dir, label_file=label_file)


def load_model_and_sample(model: str, config: EvalConfig | CertifyConfig) -> tuple[LoadedModel, DataConfig, Sample]:
    """A model that does not declare its input size takes the data's."""
    loaded = load_source(model, config)
    source = resolve_source(loaded, config)
    data, has_splits = sources.read_split(source, "test", loaded.transform)
    if loaded.transform is None and data.read_file:
        content, name = data.read_file(0)
        loaded = loaded.with_image_shape(decode_image(content, loaded.image_shape[2] or 3, name).shape)
        data, has_splits = sources.read_split(source, "test", loaded.transform)
    loaded = loaded.with_image_shape(data.shape, source.dataset).apply_config(config)
    data = match_classes(data, loaded.class_names, loaded.class_count)
    digests = [loaded.training_data.digests]
    if not has_splits:
        digests += [
            recover_digests(loaded, fingerprint, source) for fingerprint in loaded.training_data.legacy_fingerprints
        ]
    data = dataclasses.replace(data, class_names=imagenet.get_display_names(data.class_names))
    return loaded, source, sample_unseen_examples(data, np.concatenate(digests), config.limit, config.seed)


def describe_evaluation(config: ModelConfig, source: DataConfig, data_hash: str, test_count: int) -> dict[str, Any]:
    """Returns what a report or a certificate records about its data and the model's preprocessing."""
    return {
        "dataset": Path(str(source.dataset)).name,
        "data_sha256": data_hash,
        "test_images": test_count,
        "defense": config.defense.to_dict(),
        **{name: getattr(config, name) for name in PreprocessingConfig.__dataclass_fields__},
    }


def sample_unseen_examples(data: Split, training_digests: np.ndarray, limit: int = 0, seed: int = 0) -> Sample:
    """Every file is compared by its bytes. One that is drawn is decoded, and compared by its pixels too."""
    remaining = data
    if len(training_digests):
        remaining = data.select(np.flatnonzero(~np.isin(data.compute_source_digests(), training_digests)))
    order, sample, is_seen = np.random.default_rng(seed).permutation(len(remaining)), list[int](), np.zeros(0, bool)
    while len(is_seen) < len(order) and len(sample) < (limit or len(order)):
        drawn = order[len(is_seen) :][: (limit or len(order)) - len(sample)]
        digests = remaining.select(drawn).compute_pixel_digests() if len(training_digests) else drawn
        is_seen = np.concatenate([is_seen, np.isin(digests, training_digests)])
        sample = order[: len(is_seen)][~is_seen].tolist()
    if len(data) and not sample:
        raise InputError(f"The model was trained on all {len(data)} of these images, so none can be used to test it.")
    available_count = len(remaining) - int(is_seen.sum())
    return Sample(remaining.select(np.sort(np.array(sample, int))), available_count, len(data) - available_count)


def recover_digests(loaded: LoadedModel, fingerprint: str, source: DataConfig) -> np.ndarray:
    """Finds the training data of a model from before 0.4.0, in `source` or where its run recorded it."""
    for candidate in filter(None, (source, loaded.config)):
        with contextlib.suppress(InputError, OSError):
            data = sources.load_train(candidate, loaded.transform, legacy.get_holdout_mask)
            if (
                legacy.compute_fingerprint(
                    match_classes(data, loaded.class_names, loaded.class_count), loaded.transform
                )
                == fingerprint
            ):
                return np.concatenate([data.compute_source_digests(), data.compute_pixel_digests()])
    raise InputError(
        f"This model is from a release before 0.4.0 and records no digests of its training examples. Its training "
        f"data has changed or moved, so {source.dataset} may contain them. Restore that data or train again. If this "
        "is separate test data, put it in a directory named test, or under the keys x_test and y_test."
    )
