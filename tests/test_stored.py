"""Files written by each format version must keep opening. Never regenerate them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from commands import ROOT, create_blobs, evaluate, write_class_directories

import defenselab
from defenselab.adaptive import scoring
from defenselab.cli.main import main
from defenselab.experiments import page
from defenselab.models.loading import resolve_model
from defenselab.storage.run_directory import RunDirectory
from prefilter.saved_layers import LAYER_MODULES

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("directory", sorted(STORED.glob("v[0-9]")), ids=lambda path: path.name)
def test_a_stored_run_and_its_report_open_whole(directory):
    loaded, report = resolve_model(directory), defenselab.Report.load(directory / "report.json")
    predictions = np.argmax(loaded.model(create_blobs(30, 1)[0] / np.float32(255)), axis=1)
    assert predictions.tolist() == report.images["clean_prediction"]
    assert loaded.class_names == ("red", "green", "blue")
    stored, config = json.loads((directory / "run.json").read_text())["config"], loaded.config.to_dict()
    assert {key: value for key, value in stored.pop("defense").items() if value}.items() <= config["defense"].items()
    assert stored.items() <= config.items()
    for expected, actual in zip(
        RunDirectory(directory).restore_checkpoint().best, loaded.model.get_weights(), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
    assert f"At most {100 * report.robust_accuracy:.1f}% robust" in report.to_html()


def test_warnings_of_an_old_report_get_codes(tmp_path):
    stored = json.loads((STORED / "v2/report.json").read_text())
    (tmp_path / "report.json").write_text(json.dumps(stored | {"warnings": ["Sign of gradient masking: x", "y"]}))
    report = defenselab.Report.load(tmp_path / "report.json")
    assert report.masking and report.warning_codes == ["masking", "other"]


def test_every_layer_class_gives_its_stored_logits():
    images, class_names = create_blobs(4, 1)[0] / np.float32(255), set()
    for name, expected in json.loads((STORED / "layers_v1/logits.json").read_text()).items():
        model = defenselab.load_model(STORED / f"layers_v1/{name}.keras")
        np.testing.assert_allclose(model(images), expected, atol=1e-4, err_msg=name)
        class_names |= {type(layer).__name__ for layer in model.layers}
    assert set(LAYER_MODULES) - class_names == {"OrderedDither", "OrderedDitherVote"}  # The next test has those.


def test_a_stored_dither_gives_its_stored_certificate():
    expected = defenselab.Certificate.load(STORED / "dither_v1/certificate.json")
    actual = defenselab.certify(STORED / "dither_v1/model.keras", create_blobs(12, 1)[0], expected.labels)
    np.testing.assert_array_equal(actual.radii, expected.radii)
    assert actual.model["sha256"] == expected.model["sha256"] and "L1 radius" in expected.to_html()


@pytest.mark.parametrize("imports", ["defenselab, keras", "keras, bfnet", "halftone, keras"])
def test_importing_any_package_lets_keras_load_every_layer(imports):
    code = f"import sys, {imports}; [keras.saving.load_model(path) for path in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", code, *STORED.glob("*_v1/*.keras")], cwd=ROOT, check=True)


def test_an_unfinished_run_resumes_and_keeps_its_holdout(tmp_path):
    data, run = (
        write_class_directories(tmp_path / "data", 60),
        shutil.copytree(STORED / "v2_unfinished", tmp_path / "run"),
    )
    options = {"image_size": 4, "optimizer": "sgd", "epochs": 2, "batch_size": 8, "attack_steps": 2}
    history = defenselab.train("mnist_cnn", data, run_dir=run, precision="float32", **options).history
    assert history[0] == json.loads((STORED / "v2_unfinished/history.json").read_text())[0] and history[1]["step"] == 10
    expected = json.loads((STORED / "v2_unfinished/holdout.json").read_text())
    for model in (run, STORED / "v2_unfinished"):
        assert evaluate(model, tmp_path / "report", dataset=data, attacks="none")["images"]["file"] == expected


def test_a_run_without_digests_is_refused_on_changed_data(tmp_path, capsys):
    data = write_class_directories(tmp_path / "data", 60)
    (data / "0/0.png").unlink()
    assert main(["eval", f"--model={STORED / 'v2_unfinished'}", f"--dataset={data}", f"--output_dir={tmp_path}"]) == 2
    assert "no digests" in capsys.readouterr().err


def test_adaptive_results_and_result_files_open(tmp_path):
    summary = scoring.format_summary(json.loads((STORED / "adaptive_v1.json").read_text()))
    assert "at most 40.0 (12-77)" in summary
    shutil.copy(STORED / "adaptive_run_v2.json", tmp_path / "run.json")
    assert RunDirectory(tmp_path).read_manifest().config.defense.name == "adaptive"
    assert "53.0 (48.6–57.3) / **3.8 (2.4–5.9)**" in page.render_page(STORED / "results_v1")
