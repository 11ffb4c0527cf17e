"""The pipeline behind `defense="adaptive"` in training. The same call resumes."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import keras
import numpy as np

import attacks
import bfnet
from attacks import surrogates
from defenselab import protocols
from defenselab.adaptive import scoring
from defenselab.adaptive.grid_search import GridSearchResults, run_grid_search
from defenselab.adaptive.predictor import PredictorTrainer
from defenselab.config import ModelConfig, ResolvedTrainConfig, TrainConfig, infer_dataset_family
from defenselab.data.classes import match_classes
from defenselab.data.split import Split
from defenselab.evaluation.runner import AttackRunner, compile_model
from defenselab.models.loading import LoadedModel, resolve_model
from defenselab.options import with_defaults
from defenselab.registries import create_defense
from defenselab.storage import files, model_files
from defenselab.storage.cache import Arrays, ResultCache
from defenselab.storage.hashes import hash_model
from defenselab.storage.run_directory import LOCATION_OPTIONS, RunDirectory
from defenselab.training.data import digest_examples, load_run_data
from prefilter import backend
from prefilter.errors import InputError

FORMAT_VERSION = 1
RESULTS_FILE = "adaptive.json"
FOLD_COUNT = 5
_OPTIONS = (
    *LOCATION_OPTIONS,
    "model",
    "weights",
    "limit",
    "eps",
    "attack_steps",
    "epochs",
    "batch_size",
    "learning_rate",
    "seed",
)
_logger = logging.getLogger(__name__)


def train_adaptive_filter(
    config: TrainConfig, run_dir: Path, dataset: Split | None = None, loaded: LoadedModel | None = None
) -> dict[str, Any]:
    """Writes the filtered classifier to model.keras. Returns the cross-validation, which is also in adaptive.json."""
    config = _resolve_defaults(config)
    loaded = loaded or resolve_model(config.model, ModelConfig(weights=config.weights))
    directory, relabel = (
        RunDirectory(run_dir),
        functools.partial(match_classes, model_names=loaded.class_names, class_count=loaded.class_count),
    )
    run_data = load_run_data(config, loaded.transform, dataset, directory.is_legacy, relabel)
    dataset = run_data.split
    loaded = loaded.with_image_shape(dataset.shape)
    data = dataset.sample(config.limit, config.seed)
    if len(data) < FOLD_COUNT:
        raise InputError(f"Expected at least {FOLD_COUNT} training images. Received {len(data)}.")
    default_eps = protocols.create_threat("linf", None, data.shape).eps
    config = with_defaults(
        config, eps=protocols.BFNET_IMAGENET_EPS if infer_dataset_family(data.shape) == "imagenet" else default_eps
    )
    threat = attacks.Linf(config.eps)
    unaware_attacks, network = (
        protocols.create_bfnet_attacks(threat, config.attack_steps),
        compile_model(loaded.model, data),
    )
    cache = ResultCache(run_dir, (hash_model(loaded.model), network.batch_size, bfnet.adaptive.GRID))
    runner = AttackRunner(network, data, config.seed, cache, progress=True)
    with files.lock_directory(run_dir):
        directory.initialize_run(run_data.create_manifest(config))
        _logger.info("Attacking %d images and searching the grid on %s, in %s", len(data), loaded.name, run_dir)
        search = run_grid_search(runner, unaware_attacks)

        layer = bfnet.AdaptiveFilter(seed=config.seed)
        model = keras.Sequential([keras.Input(data.shape), layer, loaded.model])
        trainer, aware_threat = PredictorTrainer(layer.chooser, config), attacks.Linf(min(default_eps, threat.eps))
        folds = _cross_validate(
            dataclasses.replace(runner, model=compile_model(model, data)), trainer, search, aware_threat
        )
        results = {
            "format_version": FORMAT_VERSION,
            "images": len(data),
            "folds": FOLD_COUNT,
            "eps": config.eps,
            "unaware": scoring.score_methods(
                search, runner.labels, ["Clean", *unaware_attacks], folds["scores"], folds["best_entry"]
            ),
            "aware": {"eps": aware_threat.eps, "standing": int(folds["is_robust"].sum())},
        }
        trainer.fit(search.features, search.compute_targets())
        training_data = digest_examples(data).merge(loaded.training_data)
        model_files.write_model(directory.model_path, model_files.ModelFile(model, dataset.class_names, training_data))
        files.write_json(run_dir / RESULTS_FILE, results)
    return results


def _resolve_defaults(config: TrainConfig) -> ResolvedTrainConfig:
    config = dataclasses.replace(config, adv=None if config.adv == "pgd" else config.adv)  # The stored value.
    applicable = TrainConfig(defense=create_defense("adaptive"), **{name: getattr(config, name) for name in _OPTIONS})
    for expected, actual in ((applicable.defense, config.defense), (applicable, config)):
        for name in (name for name, value in vars(expected).items() if value != getattr(actual, name)):
            raise InputError(f"`{name}` does not apply to training the adaptive filter.")
    defaults = {
        "model": "inception_v3",
        "adv": "pgd",
        "norm": "linf",
        "limit": 1000,
        "epochs": 25,
        "batch_size": 16,
        "learning_rate": 0.03,
    }
    return with_defaults(
        ResolvedTrainConfig(**vars(config)), attack_steps=1000 if backend.has_accelerator() else 10, **defaults
    )


def _cross_validate(
    runner: AttackRunner, trainer: PredictorTrainer, search: GridSearchResults, threat: attacks.Threat
) -> Arrays:
    """Returns each source image's results from a predictor that was trained on none of its versions."""
    apgd, relaxed = attacks.APGD(threat, 50), surrogates.build_relaxed_model(runner.model.classifier)
    aware_attack = attacks.Chain(apgd, attacks.Transfer(apgd, relaxed and compile_model(relaxed, runner.data)))

    def run_fold(name: str, test_indices: np.ndarray) -> Arrays:
        _logger.info("Training a predictor without %d of the images, and attacking it on those", len(test_indices))
        train_indices = np.setdiff1d(np.arange(len(runner.data)), test_indices)
        trainer.fit(search.features[train_indices], search.compute_targets()[train_indices])
        return {
            "scores": trainer.predict_scores(search.features[test_indices]),
            "best_entry": np.full(len(test_indices), search.is_restored[train_indices].sum(axis=(0, 1)).argmax()),
            **runner.run(
                name, aware_attack, lambda chunk: {"is_robust": chunk.result and ~chunk.result.broken}, test_indices
            ),
        }

    order = np.random.default_rng(runner.seed).permutation(len(runner.data))
    folds = {f"fold-{index}": indices for index, indices in enumerate(np.array_split(order, FOLD_COUNT))}
    results = [
        runner.cache.get_or_compute(name, functools.partial(run_fold, name, indices)) for name, indices in folds.items()
    ]
    return {key: np.concatenate([result[key] for result in results])[np.argsort(order)] for key in results[0]}
