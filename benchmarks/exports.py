"""Each export's `serving_default` in TensorFlow's Python loader, in milliseconds, and what its filter adds. ResNet-18
has random weights, and the adaptive filter is untrained; neither changes the time. The last column compares the export
with its Keras model on real images: how many get the same class, and the largest difference in a probability. It
uses the trained `cifar_cnn` in ResNet-18's place."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import special

import bfnet
import defenselab
from attacks import Oracle
from benchmarks import inputs
from benchmarks.timing import format_number, time_side_by_side
from defenselab.data.images import ResizeAndCenterCrop
from defenselab.models.networks import build_network
from defenselab.registries import DEFENSES, create_defense
from defenselab.serving.signatures import write_saved_model


def _apply_defense(network: keras.Model, name: str) -> keras.Model:
    shape = network.input_shape[1:]
    if name == "adaptive":
        return keras.Sequential([keras.Input(shape), bfnet.AdaptiveFilter(), network])
    defense = create_defense("bilateral", method="lattice") if name == "lattice" else create_defense(name)
    return defense.apply(network, shape)


def _export_and_load(model: keras.Model) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        names = tuple(map(str, range(model.output_shape[1])))
        write_saved_model(model, model, ResizeAndCenterCrop(*model.input_shape[1:]), names, Path(directory))
        return tf.saved_model.load(directory).signatures["serving_default"]


def _agreement(model: keras.Model, served: Any, images: np.ndarray) -> str:
    expected = special.softmax(Oracle(model, images).compute_logits(images), axis=1)
    batches = np.array_split(images, -(-len(images) // 7))
    found = np.concatenate([served(images=batch)["probabilities"] for batch in batches])
    same = (found.argmax(axis=1) == expected.argmax(axis=1)).sum()
    return f"{same:,} of {len(images):,}; {np.abs(found - expected).max():.0e}"


def _latency(plain: Any, served: Any, images: np.ndarray) -> str:
    batch = tf.constant(images)
    runners = {"plain": functools.partial(plain, images=batch), "filtered": functools.partial(served, images=batch)}
    times = time_side_by_side(runners, 0.5, 2)
    return f"{format_number(times['filtered'])} ({times['filtered'] / times['plain'] - 1:+.0%})"


def measure_rows() -> Iterator[list[str]]:
    yield ["Model", "Filter", "Batch 1", "Batch 32", "Agreement"]
    images = np.load(inputs.get_data_path("cifar10.npz"))["x_test"][:1000] / np.float32(255)
    resnet, trained = build_network("resnet18", (32, 32, 3), 10), inputs.get_run_path("cifar10-cifar_cnn-none-pgd")
    plain, small = _export_and_load(resnet), defenselab.load_model(trained)
    for name in ("none", "lattice", *(name for name in DEFENSES if name not in ("none", "ordered_dither"))):
        served, model = (
            plain if name == "none" else _export_and_load(_apply_defense(resnet, name)),
            _apply_defense(small, name),
        )
        times = [_latency(plain, served, images[:size]) for size in (1, 32)]
        yield ["ResNet-18", name, *times, _agreement(model, _export_and_load(model), images)]
    images, inception = inputs.read_photos(100) / np.float32(255), defenselab.load_model("inception_v3")
    plain = _export_and_load(inception)
    for name in ("none", "bilateral", "lattice", "adaptive", "halftone"):
        model = _apply_defense(inception, name)
        served = plain if name == "none" else _export_and_load(model)
        yield ["Inception V3", name, _latency(plain, served, images[:1]), "", _agreement(model, served, images)]
