"""ResNet-18 on CIFAR-10 with the default schedule (24 epochs of PGD-5 at batch size 256), then the standard audit of
1,000 test images at L∞ 8/255. An epoch's time excludes compilation and validation. The peer is the same training in
PyTorch, with bfloat16, channels-last tensors and all data on the device."""

import argparse
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import inputs
from benchmarks.timing import time_call, time_side_by_side
from defenselab.config import EvalConfig, TrainConfig
from defenselab.data import sources
from defenselab.evaluation.evaluate import evaluate_model
from defenselab.registries import create_defense
from defenselab.storage import files
from defenselab.training import defaults, loop
from defenselab.training.batches import create_batch_reader
from defenselab.training.distribution import DistributionStrategy
from defenselab.training.step import Trainer
from prefilter import backend

DEFENSES = ("none", "bilateral", "halftone")
_SMOKE_SETTINGS: dict[str, Any] = {
    "model": "mnist_cnn",
    "epochs": 1,
    "steps_per_epoch": 2,
    "batch_size": 4,
    "limit": 40,
}


def measure_rows(arguments: list[str]) -> Iterator[list[str]]:
    parser = argparse.ArgumentParser("python -m benchmarks gpu", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="a few steps of a small network, on any device")
    parser.add_argument("--dataset", help="an .npz file; default: cifar10.npz in DEFENSELAB_DATA")
    parser.add_argument("--output_dir", type=Path, help="default: runs/gpu, or runs/gpu-smoke")
    flags = parser.parse_args(arguments)
    if not (flags.smoke or backend.has_accelerator()):
        parser.error(f"{backend.NAME} uses no GPU. Pass --smoke to test the command on a CPU.")
    directory = flags.output_dir or Path("runs/gpu-smoke" if flags.smoke else "runs/gpu")
    base = TrainConfig(
        dataset=flags.dataset or str(inputs.get_data_path("cifar10.npz")), **(_SMOKE_SETTINGS if flags.smoke else {})
    )
    configs = {name: dataclasses.replace(base, defense=create_defense(name)) for name in DEFENSES}
    audit_config = EvalConfig(limit=2, effort="quick") if flags.smoke else EvalConfig()

    seconds = _get_or_measure(directory, "epoch_seconds", lambda: _time_epochs(configs))
    yield ["Filter", "Clean, %", "Its paper's attack, %", "Audited, %", "Audit, s", "Epoch, s", "Ratio to PyTorch"]
    for name, config in configs.items():
        result = _get_or_measure(directory, name, functools.partial(_train_and_audit, config, audit_config, directory))
        accuracies = [f"{100 * result[key]:.1f}" for key in ("clean", "paper", "robust")]
        epoch = f"{seconds[name]:.2f} ({seconds[name] / seconds['none'] - 1:+.0%})"
        yield [name, *accuracies, f"{result['audit_seconds']:.0f}", epoch, f"{seconds['PyTorch'] / seconds[name]:.1f}x"]
    yield [f"PyTorch, none; all on {backend.get_device_name()}", "", "", "", "", f"{seconds['PyTorch']:.2f}", ""]


def _get_or_measure(directory: Path, key: str, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    """Each result is added to results.json when it is measured, and is not measured again."""
    path = directory / "results.json"
    results: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {"device": backend.get_device_name()}
    if key not in results:
        results[key] = measure()
        directory.mkdir(parents=True, exist_ok=True)
        files.write_json(path, results)
    return results[key]


def _train_and_audit(config: TrainConfig, audit_config: EvalConfig, directory: Path) -> dict[str, float]:
    run_directory = directory / config.defense.name
    training_seconds, _ = time_call(lambda: loop.run_training(config, run_directory))
    audit_seconds, report = time_call(lambda: evaluate_model(str(run_directory), audit_config, run_directory / "eval"))
    assert report.paper and report.robust_accuracy is not None
    accuracies = {"clean": report.clean_accuracy, "paper": report.paper["accuracy"], "robust": report.robust_accuracy}
    return {**accuracies, "training_seconds": training_seconds, "audit_seconds": audit_seconds}


def _time_epochs(configs: dict[str, TrainConfig]) -> dict[str, float]:
    from benchmarks.torch_training import TorchTrainer

    data = sources.load_train(configs["none"])
    resolved = {name: defaults.resolve_defaults(config, data) for name, config in configs.items()}
    read_batch = create_batch_reader(data, resolved["none"].batch_size, 0, DistributionStrategy())

    def run_epoch(trainer: Trainer) -> object:
        for step in range(trainer.config.steps_per_epoch):
            trainer(*read_batch(step), step)
        return trainer.metric_sums.numpy()

    runners: dict[str, Callable[[], object]] = {
        name: functools.partial(run_epoch, Trainer(config, data.shape, data.class_count))
        for name, config in resolved.items()
    }
    runners["PyTorch"] = TorchTrainer(resolved["none"], data.read(), data.labels).run_epoch
    return {name: milliseconds / 1000 for name, milliseconds in time_side_by_side(runners, seconds=0, rounds=2).items()}
