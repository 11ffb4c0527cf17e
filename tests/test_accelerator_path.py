"""Runs what a GPU runs on the CPU: XLA compilation, fixed batch sizes and the `keras.ops` filters."""

import keras
import numpy as np
import pytest
from reference_models import create_random_images, predict_classes

import attacks
import bfnet
from defenselab import hardware
from defenselab.config import TrainConfig
from defenselab.data.split import Split
from defenselab.registries import DEFENSES, Architecture, create_defense
from defenselab.training import defaults, step
from prefilter import backend

pytestmark = pytest.mark.both_backends

VARIANTS = {
    **{name: create_defense(name) for name in DEFENSES if name != "ordered_dither"},
    "bilateral": create_defense("bilateral", kernel_size=3, learn_sigmas=True),
    "large kernel": create_defense("bilateral", kernel_size=9),
    "lattice": create_defense("bilateral", method="lattice"),
    "halftone_vote": create_defense("halftone_vote", votes=2),
}


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(backend, "has_accelerator", lambda: True)
    monkeypatch.setattr(backend, "call_kernel", None)


def build_linear_model(shape, class_count, *filters):
    dense = keras.layers.Dense(class_count, kernel_initializer=keras.initializers.GlorotUniform(0))
    return keras.Sequential([keras.Input(shape), *filters, keras.layers.Flatten(), dense])


@pytest.mark.parametrize("name", VARIANTS)
def test_a_training_step_and_an_attack_match_the_cpu_path(name, request, caplog):
    images = 0.1 + 0.8 * create_random_images(5, (6, 6, 3))
    data = Split.from_arrays(images, np.arange(5, dtype=np.int32) % 2)
    config = TrainConfig(model="cifar_cnn", defense=VARIANTS[name], adv="pgd_l2", eps=0.1, precision="float32")
    config = defaults.resolve_defaults(config, data)

    def build_network(shape, class_count, _):
        return build_linear_model(shape, class_count, *[bfnet.AdaptiveFilter([(3, 1.0, 0.1)])] * (name == "adaptive"))

    model = config.defense.apply(build_network(data.shape, 2, None), data.shape)
    labels, attack = predict_classes(model, images), attacks.FGSM(attacks.L2(0.1))
    expected = attack(model, images, labels).images

    request.getfixturevalue("accelerator")
    np.testing.assert_allclose(attack(model, images, labels, batch_size=2).images, expected, atol=1e-4)
    trainer = step.Trainer(config, data.shape, 2, architecture=Architecture(build_network, {}))
    trainer(images, data.labels, 0)
    change = np.abs(trainer.get_weights()[-2] - model.get_weights()[-2]).max()
    assert 0 < change < 0.1 and np.isfinite(trainer.metric_sums.numpy()).all()
    assert "eagerly" not in caplog.text


@pytest.mark.parametrize(
    "attack",
    [attacks.APGD(attacks.Linf(0.2), 5), attacks.Square(attacks.Linf(0.2), 40, together=2), attacks.DeepFool()],
    ids=lambda attack: type(attack).__name__,
)
def test_iterative_attacks_run_with_padded_batches(attack, accelerator):
    model, images = (
        build_linear_model((4, 5, 3), 3),
        create_random_images(7, (4, 5, 3)),
    )
    labels = predict_classes(model, images)
    result = attack(model, images, labels, batch_size=4)
    assert result.success.sum() >= 4
    np.testing.assert_array_equal(result.success, predict_classes(model, result.images) != labels)


def is_tf32_disabled():
    if backend.IS_TENSORFLOW:
        return not backend.tf.config.experimental.tensor_float_32_execution_enabled()
    return backend.jax.config.jax_default_matmul_precision == "highest"


def test_an_eager_fallback_is_logged_and_verified_in_float32(accelerator, caplog):
    precisions = []

    def classify(images):
        precisions.append(is_tf32_disabled())
        return np.asarray(images).sum(axis=(1, 2))

    model = attacks.Oracle(classify, create_random_images(2))
    precisions.clear()
    model.compute_logits(create_random_images(2))
    assert precisions == [True] and not is_tf32_disabled()
    assert "runs eagerly" in caplog.text


@pytest.mark.parametrize(
    "environment, has_libraries, reason",
    [({"CUDA_VISIBLE_DEVICES": "-1"}, True, "CUDA_VISIBLE"), ({}, False, "cuda]'"), ({}, True, "driver is too old")],
)
def test_an_unused_gpu_is_explained(environment, has_libraries, reason, tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA H100")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr("os.defpath", str(tmp_path))
    environment["PATH"] = str(tmp_path)
    monkeypatch.setattr(backend, "has_accelerator", lambda: False)
    monkeypatch.setitem(hardware._CUDA_EXTRAS, backend.NAME, ("numpy" if has_libraries else "absent", "cuda"))
    hardware.log_device("noise\nThe CUDA driver is too old")
    assert "NVIDIA H100 is present but not used" in caplog.text and reason in caplog.text
