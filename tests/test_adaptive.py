import json

import keras
import numpy as np
import pytest
import references
from commands import create_blobs, evaluate, format_flags
from keras import ops
from reference_models import create_random_images
from scipy import ndimage

import bfnet
import defenselab
from bfnet.adaptive import extract_features
from defenselab.adaptive import grid_search, scoring
from defenselab.adaptive.predictor import PredictorTrainer
from defenselab.cli.main import main
from defenselab.config import TrainConfig
from defenselab.evaluation.unaware import Predictions, count_outcomes
from prefilter import backend

GRID = ((3, 0.5, 0.1), (5, 2.0, 0.5))


@pytest.fixture(scope="module")
def trained_filter():
    """Trained to give noise the strong filter and constant images the weak one."""
    layer = bfnet.AdaptiveFilter(GRID)
    layer.build((None, 8, 8, 3))
    images = np.stack([0.4 + 0.02 * create_random_images(16), create_random_images(16)], axis=1)
    features = np.stack([extract_features(ops.convert_to_tensor(pair)) for pair in images])
    config = TrainConfig(epochs=8, batch_size=8, learning_rate=0.01)
    PredictorTrainer(layer.chooser, config).fit(features, np.tile(np.eye(2), (16, 1, 1)))
    return layer


@pytest.mark.both_backends
def test_each_image_gets_its_own_parameters_and_the_layer_saves(trained_filter, tmp_path):
    images = np.concatenate([0.4 + 0.02 * create_random_images(1, seed=5), create_random_images(1, seed=5)])
    expected = [references.bilateral(image[None], *entry)[0] for image, entry in zip(images, GRID, strict=True)]
    keras.Sequential([keras.Input((8, 8, 3)), trained_filter]).save(tmp_path / "model.keras")
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "model.keras")(images), expected, atol=1e-5)


@pytest.mark.both_backends
def test_relaxed_has_the_same_value_and_a_gradient_through_the_selection(trained_filter):
    images = ops.convert_to_tensor(
        0.4 + np.linspace(0.02, 0.4, 8, dtype="f")[:, None, None, None] * create_random_images(8)
    )
    (plain, fixed), (relaxed, through) = (
        backend.value_and_grad(
            lambda x, implementation=implementation: (implementation(x) ** 2, implementation(x)), images
        )
        for implementation in (trained_filter, trained_filter.relaxed)
    )
    np.testing.assert_array_equal(plain, relaxed)
    assert np.abs(through - fixed).max() > 1e-3


def test_the_features_are_scipys_sobel():
    images = create_random_images(1)
    sobels = [ndimage.sobel(images[0, ..., 0], axis, mode="mirror") for axis in (1, 0)]
    features = np.asarray(extract_features(ops.convert_to_tensor(images)))[0]
    np.testing.assert_allclose(np.exp(2 * features[..., [3, 6]] - 4) - 1e-4, np.stack(sobels, 2) ** 2, atol=1e-4)


def test_recovery_is_kept_apart_from_being_correct():
    labels, clean, yes = np.array([0, 0, 0, 0]), np.array([0, 0, 0, 5]), np.ones(4, bool)
    row = count_outcomes(
        "x", labels, clean, Predictions(np.array([1, 1, 0, 1]), yes), Predictions(np.array([1, 2, 0, 5]), yes)
    )
    assert (row.fooled, row.recovered, row.defeated, row.top1, row.filtered_top1) == (3, 1, 2, 1, 1)


def test_a_deployed_filter_gets_one_try_and_the_oracle_all():
    classes = np.ones((3, 2, 13), int)
    classes[:, 0] = 0
    classes[[0, 1, 2], 1, [0, 4, 5]] = 0
    tried = grid_search.GridSearchResults(None, classes, classes == 0, np.where(classes == 0, np.arange(13), -1))
    assert tried.compute_targets()[0].nonzero()[1].tolist() == [*range(2, 12), 0]
    rows = scoring.score_methods(
        tried, np.zeros(3), ["Clean", "x"], np.tile(-np.arange(12), (3, 2, 1)), np.array([4, 4, 5])
    )
    found = {name: row[1]["recovered"] for name, row in rows.items()}
    assert found == {"none": 0, "single": 2, "adaptive": 1, "top_five": 2, "oracle": 3}


def test_the_pipeline_resumes_and_its_filter_is_audited(dataset, run_dir, tmp_path, monkeypatch, capsys):
    settings = {"dataset": dataset, "model": run_dir, "limit": 10, "epochs": 1, "attack_steps": 2}
    command = ["train", "--defense=adaptive", *format_flags(run_dir=tmp_path / "run", **settings)]
    original, calls = grid_search.extract_features, []

    def interrupted_once(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(grid_search, "extract_features", interrupted_once)
    assert (main([*command, "--awp=0.1"]), main(command), main(command), len(calls)) == (2, 130, 0, 8)
    assert "UNAWARE" in capsys.readouterr().out
    results = json.loads((tmp_path / "run/adaptive.json").read_text())
    for name in ("none", "single", "adaptive", "top_five"):
        for row, compiled_model in zip(results["unaware"][name], results["unaware"]["oracle"], strict=True):
            assert row["recovered"] <= compiled_model["recovered"] <= row["fooled"] <= row["images"] == 10
    report = evaluate(run_dir, tmp_path, defense="adaptive", adaptive_run=tmp_path / "run", effort="quick", limit=6)
    assert "APGD, through the filter's choice" in [row["name"] for row in report["attacks"]]
    assert isinstance(defenselab.load_model(tmp_path / "run").layers[0], bfnet.AdaptiveFilter)
    assert main(["eval", "--defense=adaptive", *format_flags(model=run_dir, output_dir=tmp_path)]) == 2


def test_an_unaware_result_is_not_reported_as_robust_accuracy(run_dir, tmp_path):
    report = evaluate(run_dir, tmp_path, attacker="unaware", attacks="fgsm,deepfool")
    fgsm, deepfool = defenselab.Report.load(tmp_path / "report.json").unaware
    assert report["robust_accuracy"] is None and report["warnings"][0].startswith("Unaware")
    assert deepfool.top1 == 0 < fgsm.top1 and deepfool.recovered == deepfool.filtered_top1 > 0
    assert "no measure of robustness" in (tmp_path / "report.html").read_text()


def test_a_reused_filter_is_not_tested_on_its_training_images(run_dir, tmp_path):
    images, labels = create_blobs(60, 7)
    np.savez(tmp_path / "all.npz", x=images, y=labels)
    settings = {"dataset": tmp_path / "all.npz", "defense": "adaptive"}
    quick = format_flags(model=run_dir, run_dir=tmp_path / "run", limit=5, epochs=1, attack_steps=1, **settings)
    assert main(["train", *quick]) == 0
    report = evaluate(run_dir, tmp_path, adaptive_run=tmp_path / "run", attacks="none", **settings)
    assert len(report["images"]["id"]) == 55 and report["settings"]["excluded_training_images"] == 5
