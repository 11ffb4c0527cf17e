"""`certify` from Python and the command line, Gaussian smoothing, and the ordered dither from training to export."""

import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from commands import create_blobs, evaluate, format_flags
from keras import layers
from reference_models import LinearProblem, create_random_images, predict_classes
from scipy import stats

import attacks
import bfnet
import defenselab
import halftone
from defenselab.certification import gaussian
from defenselab.cli.main import main
from defenselab.evaluation.runner import AttackRunner

IMAGES, LABELS = create_blobs(30, 1)


@pytest.fixture(scope="module")
def dither_run(dataset, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("runs") / "dither"
    options = {"defense": "ordered_dither", "max_radius": 2, "block_size": 6, "epochs": 3, "batch_size": 16}
    assert main(["train", *format_flags(dataset=dataset, run_dir=run_dir, **options)]) == 0
    return run_dir


def certify(model, output_dir, **options):
    assert main(["certify", *format_flags(model=model, output_dir=output_dir, **options)]) == 0
    return defenselab.Certificate.load(output_dir / "certificate.json")


def test_the_command_python_the_report_and_the_export_agree(dither_run, tmp_path, capsys):
    expected = defenselab.certify(dither_run, IMAGES, LABELS)
    assert expected.norm == "l1" and expected.get_accuracy(0.5) > 0.5 > expected.get_accuracy(2)
    report = evaluate(dither_run, tmp_path, effort="quick")
    np.testing.assert_array_equal(certify(dither_run, tmp_path).radii, expected.radii)
    assert report["threat"] == {"norm": "l1", "eps": 0.5} and (tmp_path / "report.json").exists()
    assert report["certified_accuracy"] == expected.get_accuracy(0.5) <= report["robust_accuracy"]
    assert "Certified accuracy: at least" in capsys.readouterr().out
    assert "At least" in (tmp_path / "report.html").read_text()

    export = defenselab.export_model(dither_run, tmp_path / "export")
    served = tf.saved_model.load(str(export)).signatures["certify"](images=IMAGES / np.float32(255))
    np.testing.assert_array_equal(served["classes"], expected.predictions)
    is_correct = expected.predictions == LABELS
    np.testing.assert_allclose(served["radii"].numpy()[is_correct], expected.radii[is_correct], rtol=1e-6)


def test_a_misclassified_image_has_a_negative_radius(dither_run):
    certificate = defenselab.certify(dither_run, IMAGES, (LABELS + 1) % 3)
    np.testing.assert_array_equal(certificate.radii < 0, certificate.predictions != (LABELS + 1) % 3)
    assert (certificate.radii < 0).any() and "near chance" in certificate.to_html()


def test_an_attack_inside_a_certified_radius_is_an_error(dither_run, monkeypatch):
    monkeypatch.setattr(halftone.OrderedDitherVote, "compute_radii", lambda _, votes: votes[:, 0] * 0 + 255 * 100)
    with pytest.raises(AssertionError, match="certified radius"):
        defenselab.audit(dither_run, IMAGES, LABELS, attacks.L1(60), attacks=["pgd"])


def test_an_interrupted_certification_resumes(dither_run, tmp_path, monkeypatch):
    monkeypatch.setattr("defenselab.evaluation.certified._CHUNK_SIZE", 8)
    expected, read_images, calls = certify(dither_run, tmp_path / "whole").radii, AttackRunner.read_images, []

    def interrupt_third_chunk(runner, indices):
        calls.append(indices[0])
        if len(calls) == 3:
            raise KeyboardInterrupt
        return read_images(runner, indices)

    monkeypatch.setattr(AttackRunner, "read_images", interrupt_third_chunk)
    assert main(["certify", *format_flags(model=dither_run, output_dir=tmp_path)]) == 130
    np.testing.assert_array_equal(certify(dither_run, tmp_path).radii, expected)
    assert calls == [0, 8, 16, 16, 24] and not list(tmp_path.glob(".progress*"))


def test_a_users_own_file_is_not_replaced(dither_run, tmp_path):
    (tmp_path / "certificate.html").write_text("My diploma")
    assert main(["certify", *format_flags(model=dither_run, output_dir=tmp_path)]) == 2
    assert (tmp_path / "certificate.html").read_text() == "My diploma"


@pytest.mark.parametrize("options", [{"defense": "bilateral"}, {"std": 0.1}])
def test_a_step_before_the_vote_voids_the_certificate(dither_run, options):
    with pytest.raises(ValueError, match="no layer or preprocessing"):
        defenselab.certify(dither_run, IMAGES, LABELS, **options)


@pytest.mark.parametrize("layer", [layers.Dropout(0.5), layers.BatchNormalization()], ids=["random", "batch-dependent"])
def test_a_network_that_breaks_the_proofs_assumption_is_refused(layer):
    images = keras.Input((12, 12, 3))
    body = layers.Lambda(lambda x: layer(x, training=True), output_shape=lambda shape: shape)
    layer.build(images.shape)
    network = keras.Model(images, layers.Dense(3)(layers.Flatten()(body(images))))
    with pytest.raises(ValueError, match="no certificate"):
        defenselab.certify(network, IMAGES, LABELS, defense="ordered_dither", max_radius=0.1)


def test_the_dither_trains_further_and_refuses_an_attack(dither_run, dataset, tmp_path):
    result = defenselab.train(shutil.copytree(dither_run, tmp_path / "run"), dataset, epochs=1, batch_size=16)
    assert defenselab.certify(result.model, IMAGES, LABELS).get_accuracy(0.5) > 0.5
    with pytest.raises(ValueError, match="no attack"):
        defenselab.train(None, dataset, defense="ordered_dither", adv="pgd")


@pytest.mark.parametrize("is_black_box", [False, True])
def test_gaussian_radii_approach_the_closed_form_from_below(is_black_box):
    problem = LinearProblem(2, count=12)
    exact, model = problem.compute_distances(2), problem.model
    if is_black_box:

        def model(images):
            return np.asarray(images).reshape(len(images), -1) @ problem.weights + problem.bias

    options = {"sigma": 0.5, "samples": 20_000, "selection_samples": 4000, "batch_size": 4096}
    certificate = defenselab.certify(model, problem.images, problem.labels, **options)
    is_certified = certificate.radii > 0
    assert certificate.norm == "l2" and "not the original" in certificate.guarantee and is_certified.sum() >= 8
    assert (certificate.radii <= exact).all() and (exact - np.maximum(certificate.radii, 0)).max() < 0.04


def test_a_tie_abstains():
    problem = LinearProblem(2)
    images = np.full((6, 4, 4, 3), 0.5, np.float32)
    certificate = defenselab.certify(problem.model, images, [0] * 6, sigma=0.25, samples=500)
    assert (certificate.radii < 0).all() and -1 in certificate.predictions and certificate.clean_accuracy == 0


@pytest.mark.parametrize("count", [0, 1, 60, 99, 100])
def test_the_bound_is_clopper_pearsons(count):
    low = stats.binomtest(count, 100, alternative="greater").proportion_ci(0.999, "exact").low
    assert gaussian.compute_radius(count, 100, 2.0, 0.001) == pytest.approx(2 * stats.norm.ppf(low))


def test_selection_and_estimation_use_different_noise():
    batches = []

    def record(images):
        batches.append(np.asarray(images))
        return np.tile(np.float32([2, 0]), (len(images), 1))

    defenselab.certify(record, np.full((1, 2, 2, 1), 0.5), [0], sigma=1, samples=17, selection_samples=17)
    assert len(np.unique(np.concatenate(batches[-2:]))) == 2 * 17 * 4


def test_a_filter_denoises_clipped_images():
    model = keras.Sequential([keras.Input((8, 8, 3)), bfnet.BilateralFilter(3), layers.GlobalMaxPooling2D()])
    # Class 0 wins only if the brightest value is above 1.
    model.add(layers.Lambda(lambda x: keras.ops.stack([x[:, 0] - 1.001, 0 * x[:, 0]], axis=1)))
    images = create_random_images(2)
    assert defenselab.certify(model, images, predict_classes(model, images), sigma=1, samples=50).radii.min() > 1


def test_a_gaussian_run_trains_on_noise_and_remembers_its_sigma(dataset, tmp_path):
    options = {"defense": "none", "adv": "gaussian", "sigma": 0.5, "epochs": 3, "batch_size": 16}
    history = defenselab.train("mnist_cnn", dataset, run_dir=tmp_path / "run", **options).history
    assert 0.5 < history[-1]["train_accuracy"] < 0.97 and history[-1]["val_noisy_accuracy"] > 0.5
    certificate = certify(tmp_path / "run", tmp_path, samples=100, limit=10)
    assert certificate.settings["sigma"] == 0.5 and certificate.get_accuracy(0.1) > 0.4
    assert json.loads((tmp_path / "certificate.json").read_text())["curve"][0]["accuracy"] == certificate.clean_accuracy


@pytest.mark.parametrize(
    "options, message", [({}, "sigma"), ({"sigma": 0}, "sigma"), ({"sigma": 1, "samples": 5}, "cannot certify")]
)
def test_invalid_options_are_refused(options, message):
    problem = LinearProblem(2)
    with pytest.raises(ValueError, match=message):
        defenselab.certify(problem.model, problem.images, problem.labels, **options)
