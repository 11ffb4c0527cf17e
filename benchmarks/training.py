"""One step of PGD training with our defaults, so in bfloat16 where the CPU has it. ART's `AdversarialTrainerMadryPGD`
gets the same network, batch, attack and optimiser, in Keras' default float32, with a compiled update."""

import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf
from art.defences.trainer import AdversarialTrainerMadryPGD
from art.estimators.classification import TensorFlowV2Classifier

from benchmarks.timing import TIMING_COLUMNS, compare_with_peers, format_number, time_side_by_side
from defenselab.config import ResolvedTrainConfig, TrainConfig
from defenselab.data.split import Split
from defenselab.models.networks import build_network
from defenselab.registries import create_defense
from defenselab.training import defaults
from defenselab.training.step import Trainer

_CASES = (("mnist_cnn", (64, 28, 28, 1), 10), ("cifar_cnn", (128, 32, 32, 3), 5), ("resnet18", (32, 32, 32, 3), 5))


def _ours(config: ResolvedTrainConfig, data: Split) -> Callable[[], object]:
    trainer = Trainer(config, data.shape, 10)
    return lambda: trainer(data.read(), data.labels, 0)


def _art(config: ResolvedTrainConfig, data: Split) -> Callable[[], object]:
    model, loss = build_network(config.model, data.shape, 10), keras.losses.CategoricalCrossentropy(from_logits=True)
    optimizer = keras.optimizers.Adam() if config.optimizer == "adam" else keras.optimizers.SGD(0.01, 0.9, True)

    @tf.function
    def update(model: keras.Model, images: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            value = loss(labels, model(images, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_variables), model.trainable_variables)

    classifier = TensorFlowV2Classifier(model, 10, data.shape, loss, train_step=update, clip_values=(0, 1))
    trainer = AdversarialTrainerMadryPGD(classifier, 1, len(data), config.eps, config.step_size, config.attack_steps, 1)
    return functools.partial(trainer.fit, data.read() / np.float32(255), np.eye(10, dtype=np.float32)[data.labels])


def measure_rows() -> Iterator[list[str]]:
    yield ["Model", "Batch", "Attack", "Filter", *TIMING_COLUMNS]
    rng = np.random.default_rng(0)
    for model, shape, steps in _CASES:
        data = Split.from_arrays(rng.integers(0, 256, shape, np.uint8), rng.integers(0, 10, shape[0], np.int32))
        settings = {"model": model, "attack_steps": steps, "batch_size": len(data), "epochs": 10**5, "ramp": 0.0}
        configs = {
            name: defaults.resolve_defaults(TrainConfig(defense=create_defense(name), **settings), data)  # type: ignore[arg-type]
            for name in ("none", "bilateral", "halftone")
        }
        case, plain = [model, str(len(data)), f"PGD-{steps}"], _ours(configs["none"], data)
        yield [*case, "none", *compare_with_peers({"ours": plain, "ART": _art(configs["none"], data)}, 2, 3)]
    times = time_side_by_side(
        {"none": plain, **{name: _ours(configs[name], data) for name in ("bilateral", "halftone")}}, 3
    )
    for name in ("bilateral", "halftone"):
        yield [*case, name, f"{format_number(times[name])} ({times[name] / times['none'] - 1:+.0%})", "", ""]
