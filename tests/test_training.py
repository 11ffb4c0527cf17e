import json
import shutil
import time

import keras
import numpy as np
import pytest
from commands import create_blobs, evaluate, format_train_flags, start, train
from keras import layers, ops
from reference_models import HALF, compute_linear_logits, create_random_images
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import defenselab
from defenselab.config import TrainConfig
from defenselab.data.split import Split
from defenselab.models.networks import build_network
from defenselab.registries import OBJECTIVES, create_defense
from defenselab.storage import files
from defenselab.storage.run_directory import RunDirectory
from defenselab.training import defaults
from defenselab.training.augment import crop_and_flip
from defenselab.training.convolutions import pad_small_inputs
from defenselab.training.loop import find_best_epoch
from defenselab.training.step import Trainer
from prefilter import backend, random


def history(directory):
    return json.loads((directory / "history.json").read_text())


def assert_same_state(first, second):
    ours, theirs = RunDirectory(first).restore_checkpoint(), RunDirectory(second).restore_checkpoint()
    assert (ours.step, ours.history) == (theirs.step, theirs.history)
    for a, b in zip(ours.state + ours.best, theirs.state + theirs.best, strict=True):
        np.testing.assert_array_equal(a, b)


def test_a_run_learns_and_logs(run_dir):
    rows = history(run_dir)
    assert rows[1]["loss"] < rows[0]["loss"] and rows[1]["val_robust_accuracy"] > 0.5
    logged = EventAccumulator(str(run_dir / "logs")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([row["loss"] for row in rows])
    assert defenselab.load_model(run_dir).layers[0].kernel_size == 5


def test_the_best_epoch_is_chosen_by_robust_accuracy():
    rows = [{"val_accuracy": 0.9, "val_robust_accuracy": 0.4}, {"val_accuracy": 0.95, "val_robust_accuracy": 0.3}]
    assert find_best_epoch(rows) is rows[0]


def test_kill_then_resume_gives_the_same_weights(dataset, tmp_path):
    settings = {"model": "cifar_cnn", "epochs": 3, "steps_per_epoch": 25, "weight_average": 0.9}
    process = start("train.py", format_train_flags(dataset, tmp_path / "killed", **settings))
    while not list(tmp_path.glob("killed/checkpoint-*")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)
    process.kill()
    process.communicate()
    assert 0 < RunDirectory(tmp_path / "killed").restore_checkpoint().step < 75
    assert train(dataset, tmp_path / "killed", **settings) == train(dataset, tmp_path / "whole", **settings) == 0
    assert_same_state(tmp_path / "killed", tmp_path / "whole")


def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(dataset, run_dir, tmp_path, capsys):
    copy = shutil.copytree(run_dir, tmp_path / "run")
    newest = max(copy.glob("checkpoint-*"))
    newest.write_bytes(newest.read_bytes()[:1000])
    assert train(dataset, copy) == 0
    assert "is corrupt" in capsys.readouterr().err
    assert_same_state(copy, run_dir)


def test_a_directory_with_other_content_is_refused(dataset, run_dir, tmp_path, capsys):
    before = (run_dir / "model.keras").read_bytes()
    assert train(dataset, run_dir, seed=1) == 2
    assert "seed was 0, now 1" in capsys.readouterr().err
    np.savez(tmp_path / "other.npz", x_train=create_blobs(300, 5)[0], y_train=create_blobs(300, 5)[1])
    assert train(tmp_path / "other.npz", run_dir) == 2
    assert "data differs" in capsys.readouterr().err
    assert train(dataset, tmp_path) == 2
    assert "not a run" in capsys.readouterr().err
    with files.lock_directory(run_dir):
        assert train(dataset, run_dir) == 2
    assert "Another command" in capsys.readouterr().err
    assert (run_dir / "model.keras").read_bytes() == before


def test_a_nan_loss_stops_with_a_message(dataset, tmp_path, capsys):
    assert train(dataset, tmp_path, optimizer="sgd", learning_rate=1e30, l2=1) == 2
    assert "NaN" in capsys.readouterr().err
    assert all(np.isfinite(array).all() for array in RunDirectory(tmp_path).restore_checkpoint().state)


def test_a_full_disk_leaves_the_old_file(tmp_path):
    files.write_text(tmp_path / "kept", "old")
    with pytest.raises(OSError), files.write_atomically(tmp_path / "kept") as temporary_path:
        temporary_path.write_text("half")
        raise OSError(28, "No space left on device")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept": "old"}


def test_jax_trains_and_evaluates_with_tensorflow_absent(dataset, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['tensorflow'] = None\n")
    run = tmp_path / "run"
    jobs = {
        "train.py": format_train_flags(dataset, run, defense="halftone"),
        "eval.py": [f"--model={run}", "--attacks=pgd,apgd", f"--output_dir={tmp_path}"],
    }
    for script, arguments in jobs.items():
        process = start(script, arguments, KERAS_BACKEND="jax", PYTHONPATH=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["versions"]["backend"] == "jax" and report["clean_accuracy"] > 0.6
    assert evaluate(run, tmp_path / "again", attacks="none")["clean_accuracy"] == report["clean_accuracy"]


@pytest.mark.parametrize("adv", sorted(set(OBJECTIVES) - {"none", "trades", "fast", "gaussian"}))
def test_each_adversary_lowers_the_true_logit_in_step_with_the_ramp(adv):
    config = defaults.resolve_defaults(TrainConfig(adv=adv), Split.from_arrays(HALF, np.zeros(1, np.int32)))
    adversary = OBJECTIVES[adv](config).perturb
    attack = backend.compile(lambda batch, seed, scale: adversary(compute_linear_logits, *batch, seed, scale))
    half, full = (attack((HALF, np.int32([0])), random.create_seed(0), np.float32(scale)) for scale in (0.5, 1))
    assert np.mean(full) < np.mean(half) < 0.5


@pytest.mark.parametrize("more", [{"adv": "trades", "awp": 0.005}, {"adv": "fast"}, {"adv": "none"}], ids=str)
def test_recipes_learn_and_the_average_has_its_own_statistics(more):
    images, labels = create_blobs(32, 0)
    data = Split.from_arrays(images, labels.astype(np.int32))
    defense = create_defense("bilateral", learn_sigmas=True)
    config = TrainConfig(model="cifar_cnn", defense=defense, epochs=60, augment=False, weight_average=0.9, **more)
    trainer = Trainer(defaults.resolve_defaults(config, data), data.shape, 3)
    for step in range(60):
        trainer(images, data.labels, step)
    assert (np.asarray(trainer.average(images / np.float32(255))).argmax(axis=1) == labels).mean() > 0.9
    assert trainer.model.layers[0].sigma_range != pytest.approx(0.1, abs=1e-6)
    norms = [
        next(x for x in m.layers[1].layers if isinstance(x, layers.BatchNormalization))
        for m in (trainer.model, trainer.average)
    ]
    assert 0 < np.abs(norms[0].moving_mean.numpy() - norms[1].moving_mean.numpy()).max() < 0.5


def test_augmentation_gives_every_crop_and_nothing_else():
    image = create_random_images(1)
    padded = np.pad(image[0], ((1, 1), (1, 1), (0, 0)))
    crops = {padded[y : y + 8, x : x + 8][:, ::way].tobytes() for y in range(3) for x in range(3) for way in (1, -1)}
    augmented = crop_and_flip(ops.convert_to_tensor(image.repeat(300, axis=0)), random.create_seed(0))
    assert {crop.tobytes() for crop in np.asarray(augmented)} == crops


@pytest.mark.parametrize(
    "name, shape, count", [("resnet18", (32, 32, 3), 11_173_962), ("mnist_cnn", (28, 28, 1), 3_274_634)]
)
def test_networks_have_their_well_known_sizes(name, shape, count):
    assert sum(np.prod(weight.shape) for weight in build_network(name, shape, 10).trainable_weights) == count


def test_a_model_without_a_gradient_is_still_validated():
    def build_constant(image_shape, class_count):
        dead = layers.Dense(4, "relu", kernel_initializer="zeros")
        return keras.Sequential([keras.Input(image_shape), layers.Flatten(), dead, layers.Dense(class_count)])

    (row,) = defenselab.train(build_constant, create_blobs(60, 0), defense="none", epochs=1).history
    assert row["val_robust_accuracy"] == row["val_accuracy"] > 0


@pytest.mark.both_backends
@pytest.mark.parametrize("shape, size, stride", [((2, 2), 3, 1), ((1, 7), 3, 2), ((4, 3), 5, 2), ((2, 2), 4, 1)])
def test_explicit_padding_preserves_a_convolution(shape, size, stride, monkeypatch):
    model = keras.Sequential([keras.Input((*shape, 2)), keras.layers.Conv2D(3, size, stride, "same")])
    images = np.random.default_rng(0).random((2, *shape, 2), np.float32)
    expected = model(images)
    pad_small_inputs(model)
    monkeypatch.setattr(keras.layers.Conv2D, "convolution_op", None)
    np.testing.assert_allclose(model(images), expected, atol=1e-6)
