"""The training loop. A step depends only on the config and its index, so a run resumes exactly."""

import logging
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from defenselab.config import TrainConfig
from defenselab.data.classes import match_classes
from defenselab.data.images import ResizeAndCenterCrop
from defenselab.data.split import Split
from defenselab.models.loading import LoadedModel
from defenselab.registries import ARCHITECTURES, Architecture
from defenselab.storage import files, model_files
from defenselab.storage.hashes import hash_value
from defenselab.storage.model_files import TrainingData
from defenselab.storage.run_directory import LOCATION_OPTIONS, Checkpoint, RunDirectory
from defenselab.training.batches import create_batch_reader
from defenselab.training.data import digest_examples, load_run_data
from defenselab.training.defaults import resolve_defaults
from defenselab.training.distribution import DistributionStrategy
from defenselab.training.step import Trainer
from defenselab.training.tensorboard_writer import TensorBoardWriter
from defenselab.training.validation import Validator, find_best_epoch
from prefilter import backend
from prefilter.errors import InputError

_logger = logging.getLogger(__name__)


def run_training(
    config: TrainConfig,
    run_dir: Path,
    strategy: DistributionStrategy | None = None,
    data: Split | None = None,
    architecture: Architecture | None = None,
    initial: LoadedModel | None = None,
) -> list[dict[str, Any]]:
    """Trains or resumes the run in `run_dir`, and returns the metrics of each epoch.

    `data` and `architecture` replace the ones that `config` names, and `initial` is the model that
    `architecture` copies, if any. Of several workers, only the chief accesses
    the directory. The others return no metrics.
    """
    strategy = strategy or DistributionStrategy()
    architecture = architecture or (ARCHITECTURES[config.model] if config.model else None)
    transform = ResizeAndCenterCrop(config.image_size, config.image_size) if config.image_size else None
    transform = (initial and initial.transform) or transform
    directory = RunDirectory(run_dir)
    is_legacy = strategy.is_chief and directory.is_legacy
    run_data = load_run_data(config, transform, data, bool(strategy.broadcast_from_chief([np.array(is_legacy)])[0]))
    data = _match_existing_head(run_data.split, initial)
    if min(len(data), config.limit or 10) < 10 or data.class_count < 2:
        raise InputError(f"Expected at least 10 training images in 2 classes. Received {config.limit or len(data)}.")
    if transform and transform.shape != data.shape:
        raise InputError(
            f"Expected images of shape {transform.shape}. The data has {data.shape}, and only image files are resized."
        )
    sample = data.sample(config.limit, config.seed + 1)
    validation_data, training_data = sample.partition(min(1000, len(sample) // 10), config.seed)
    config = resolve_defaults(config, training_data, architecture)
    strategy.shard_batch(np.arange(config.batch_size))  # An indivisible batch is refused before anything is written.
    trainer, manifest = (
        Trainer(config, data.shape, data.class_count, strategy, architecture),
        run_data.create_manifest(config),
    )
    loop = _TrainingLoop(
        trainer,
        training_data,
        validation_data,
        directory,
        digest_examples(sample).merge(initial.training_data if initial else TrainingData()),
    )
    identity = np.array(
        int(hash_value([config.to_dict() | dict.fromkeys(LOCATION_OPTIONS), manifest.data_hash])[:12], 16)
    )
    if strategy.broadcast_from_chief([identity])[0] != identity:
        raise InputError("This worker's options or data differ from the chief's.")
    if not strategy.is_chief:
        return loop.run()
    with files.lock_directory(run_dir):
        directory.initialize_run(manifest)
        return loop.run()


def _match_existing_head(data: Split, initial: LoadedModel | None) -> Split:
    """A head that is kept keeps its order of classes."""
    if initial and len(initial.class_names) == data.class_count and set(data.class_names) <= set(initial.class_names):
        return match_classes(data, initial.class_names, data.class_count)
    return data


class _TrainingLoop:
    def __init__(
        self, trainer: Trainer, data: Split, validation_data: Split, directory: RunDirectory, seen_data: TrainingData
    ) -> None:
        self.trainer, self.data, self.directory, self.seen_data = trainer, data, directory, seen_data
        self.config, self.strategy, self.model = trainer.config, trainer.strategy, trainer.build_model()
        self.read_batch = create_batch_reader(data, self.config.batch_size, self.config.seed, self.strategy)
        # Validation stays a small part of a short epoch.
        validation_count = max(100, self.config.steps_per_epoch * self.config.batch_size // 10)
        validation_data = validation_data.sample(validation_count, self.config.seed)
        self.validator = Validator(self.model, trainer.objective, validation_data)
        self.checkpoint, self._next_save_time = Checkpoint(), 0.0

    def run(self) -> list[dict[str, Any]]:
        trainer, config = self.trainer, self.config
        first_step, total_steps = self._restore_checkpoint(), trainer.total_steps
        _logger.info(
            "%s, defense %s, objective %s: %d epochs of %d steps on %d images, in %s%s",
            *(config.model, config.defense.name, config.adv, config.epochs, config.steps_per_epoch, len(self.data)),
            *(self.directory.path, f", from step {first_step}" if first_step else ""),
        )
        writer = TensorBoardWriter(self.directory.path / "logs")
        for step in tqdm(
            range(first_step, total_steps),
            initial=first_step,
            total=total_steps,
            unit="step",
            disable=None,
            leave=False,
            smoothing=0.05,
        ):
            start_time = time.monotonic()
            trainer(*self.read_batch(step), step)
            self.checkpoint.step = step + 1
            if step == first_step + 1 and not backend.has_accelerator():
                self._log_time_estimate((total_steps - step) * (time.monotonic() - start_time))
            if (step + 1) % config.steps_per_epoch == 0:
                self._finish_epoch(writer)
            if first_step < step < total_steps - 1 and time.monotonic() > self._next_save_time:
                self._save_checkpoint()
        self._save_checkpoint()
        return self.checkpoint.history

    def _restore_checkpoint(self) -> int:
        if self.strategy.is_chief:
            self.checkpoint = self.directory.restore_checkpoint()
        state = self.checkpoint.state or [variable.numpy() for variable in self.trainer.state]
        step, *state = self.strategy.broadcast_from_chief([np.array(self.checkpoint.step), *map(np.asarray, state)])
        for variable, value in zip(self.trainer.state, state, strict=True):
            variable.assign(value)
        self.checkpoint.step = int(step)
        return self.checkpoint.step

    def _log_time_estimate(self, seconds: float) -> None:
        if seconds < 3600:
            _logger.info("This will take about %d min on this CPU.", math.ceil(seconds / 60))
            return
        _logger.info(
            "This will take about %.1f hours on this CPU. For a short run, add %s`epochs=2` `steps_per_epoch=20`.",
            seconds / 3600,
            "`model=cifar_cnn`, or " if self.config.model == "resnet18" else "",
        )

    def _check_finite(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        if not all(np.isfinite(array).all() for array in arrays):
            raise InputError(
                f"The loss or the weights became NaN or infinite by step {self.checkpoint.step}. "
                "The last checkpoint is intact. Try a lower `learning_rate` in a new `run_dir`."
            )
        return arrays

    def _finish_epoch(self, writer: TensorBoardWriter) -> None:
        metric_sums, *weights = self._check_finite([self.trainer.metric_sums.numpy(), *self.trainer.get_weights()])
        loss, accuracy = metric_sums / self.config.steps_per_epoch
        self.trainer.metric_sums.assign(np.zeros(2, np.float32))
        if not self.strategy.is_chief:
            return
        self.model.set_weights(weights)
        history = self.checkpoint.history
        metrics = {"loss": float(loss), "train_accuracy": float(accuracy), **self.validator.measure()}
        history.append({"epoch": len(history) + 1, "step": self.checkpoint.step, **metrics})
        if find_best_epoch(history) is history[-1]:
            self.checkpoint.best = weights
        writer.write_scalars(self.checkpoint.step, metrics)
        _logger.info("epoch %d: %s", len(history), "  ".join(f"{name} {value:.3f}" for name, value in metrics.items()))

    def _save_checkpoint(self) -> None:
        """The model file and the history are derived from the checkpoint, which is written first."""
        if not self.strategy.is_chief:
            return
        start_time, checkpoint = time.monotonic(), self.checkpoint
        checkpoint.state = self._check_finite([variable.numpy() for variable in self.trainer.state])
        self.directory.save_checkpoint(checkpoint)
        if checkpoint.best:
            self.model.set_weights(checkpoint.best)
            model_files.write_model(
                self.directory.model_path, model_files.ModelFile(self.model, self.data.class_names, self.seen_data)
            )
            files.write_json(self.directory.path / "history.json", checkpoint.history)
        # Saving takes at most 2% of the time.
        self._next_save_time = time.monotonic() + max(2.0, 50 * (time.monotonic() - start_time))
