"""The time per image of `defenselab.certify`, compiling included. The ordered dither is the default `block_cnn` at a
`max_radius` of 8, beside one compiled forward pass per shift, which must give the same radii. Gaussian smoothing takes
100 + 10,000 samples of the unfiltered `cifar_cnn` at σ 0.05, on images that it certifies. ART gets the same model,
compiled, and our batch size. The last rows time the dither's exported `certify` signature."""

import tempfile
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from art.estimators.certification.randomized_smoothing import TensorFlowV2RandomizedSmoothing
from keras import ops

import defenselab
from benchmarks import inputs
from benchmarks.timing import TIMING_COLUMNS, format_number, time_call, time_side_by_side
from halftone.ordered import SUBLEVELS
from prefilter import backend


def _format_row(title: str, count: int, our_seconds: float, peer: str, peer_seconds: float) -> list[str]:
    ours, theirs = (format_number(1000 * seconds / count) for seconds in (our_seconds, peer_seconds))
    return [f"{title}, {count} images", ours, f"{peer} {theirs}", f"{peer_seconds / our_seconds:.1f}x"]


def _certify_shift_by_shift(vote: Any, images: np.ndarray) -> np.ndarray:
    @backend.compile
    def classify(shifts: tf.Tensor, phases: tf.Tensor) -> tf.Tensor:
        return ops.argmax(vote.classify_blocks(vote.dither.dither(phases, shifts, vote.image_shape)), axis=1)

    shifts = SUBLEVELS * np.arange(vote.dither.period, dtype=np.int32)
    batches, votes = np.split(shifts, range(vote.batch_size, len(shifts), vote.batch_size)), []
    for phases in vote.dither.compute_phases(tf.constant(images)):
        votes.append(np.bincount(np.concatenate([classify(batch, phases[None]) for batch in batches]), minlength=10))
    runner_up, top = np.sort(votes)[:, -2:].T
    return np.maximum((top - runner_up - 1) // 2, 0) / 255


def _measure_dither(model: keras.Model, images: np.ndarray, labels: np.ndarray) -> list[str]:
    our_seconds, certificate = time_call(lambda: defenselab.certify(model, images, labels))
    peer_seconds, radii = time_call(lambda: _certify_shift_by_shift(model.layers[0], images))
    is_correct = certificate.radii >= 0
    np.testing.assert_array_equal(certificate.radii[is_correct], radii[is_correct])
    return _format_row("Ordered dither", len(images), our_seconds, "A pass per shift", peer_seconds)


def _measure_gaussian(images: np.ndarray, labels: np.ndarray) -> list[str]:
    model = defenselab.load_model(inputs.get_run_path("cifar10-cifar_cnn-none-pgd"))
    indices = np.flatnonzero(defenselab.certify(model, images[:20], labels[:20], sigma=0.05, samples=50).radii > 0)[:4]
    images, labels, compiled = images[indices], labels[indices], tf.function(model)
    peer = TensorFlowV2RandomizedSmoothing(compiled, 10, images.shape[1:], sample_size=100, scale=0.05, alpha=0.001)
    our_seconds, certificate = time_call(lambda: defenselab.certify(model, images, labels, sigma=0.05))
    peer_seconds, (_, radii) = time_call(lambda: peer.certify(images, 10_000, batch_size=128))
    np.testing.assert_allclose(certificate.radii, radii, atol=0.02)
    return _format_row("Gaussian smoothing", len(images), our_seconds, "ART", peer_seconds)


def measure_rows() -> Iterator[list[str]]:
    data = np.load(inputs.get_data_path("cifar10.npz"))
    images, labels = data["x_test"][:200] / np.float32(255), data["y_test"][:200].ravel()
    model = defenselab.load_model(inputs.get_run_path("cifar10-ordered_dither-none"))
    yield ["Certificate", *TIMING_COLUMNS]
    yield _measure_dither(model, images, labels)
    yield _measure_gaussian(images, labels)
    with tempfile.TemporaryDirectory() as directory:
        served = tf.saved_model.load(str(defenselab.export_model(model, directory))).signatures["certify"]
        times = time_side_by_side({"1": lambda: served(images=images[:1]), "32": lambda: served(images=images[:32])})
    for size, milliseconds in times.items():
        yield [f"Served, batch {size}", format_number(milliseconds / int(size)), "", ""]
