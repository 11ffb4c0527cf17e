import csv
import html.parser
import json
import os
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
from commands import ROOT, create_blobs, evaluate, format_flags, start, train
from PIL import Image

import defenselab
from defenselab.cli.main import main
from defenselab.evaluation.state import EvaluationState
from defenselab.registries import ATTACKS

HOSTILE = ["<img src=x onerror=alert(1)>", "=1+1", "plain"]


@pytest.fixture(scope="module")
def audited(run_dir, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    return directory, evaluate(run_dir, directory, "--save_adversarial", effort="quick")


def test_the_report_agrees_with_itself_and_the_model(audited, run_dir):
    directory, report = audited
    images, model = report["images"], defenselab.load_model(run_dir)
    assert 0 < report["robust_accuracy"] <= report["paper"]["accuracy"] < report["clean_accuracy"]
    assert report["robust_accuracy"] == images["broken_by"].count(None) / 30
    saved = np.load(directory / "adversarial.npz")
    assert len(saved["x"]) == round(30 * (report["clean_accuracy"] - report["robust_accuracy"]))
    stated = [images["worst_prediction"][images["id"].index(i)] for i in saved["ids"]]
    assert np.asarray(model(saved["x"])).argmax(axis=1).tolist() == stated
    assert np.abs(saved["x"] - create_blobs(30, 1)[0][saved["ids"]] / 255).max() <= 8 / 255 + 1e-6
    assert defenselab.Report.load(directory / "report.json").attacks[1].engine == "cleverhans"


def test_an_interrupted_audit_resumes_to_the_same_result(audited, run_dir, tmp_path, monkeypatch):
    original, calls = EvaluationState._measure_chunk, []

    def interrupted_once(self, stage, *arguments):
        calls.append(stage.name)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return original(self, stage, *arguments)

    monkeypatch.setattr(EvaluationState, "_measure_chunk", interrupted_once)
    assert main(["eval", *format_flags(model=run_dir, output_dir=tmp_path, effort="quick")]) == 130
    assert evaluate(run_dir, tmp_path, effort="quick")["images"] == audited[1]["images"]
    assert calls.count("FGSM") == 1


def test_every_attack_can_be_named(run_dir, tmp_path):
    report = evaluate(run_dir, tmp_path, attacks=",".join(ATTACKS), limit=3, eps=0.3)
    assert len(report["attacks"]) == len(ATTACKS) and report["robust_accuracy"] == 0
    for row in report["attacks"][-3:]:
        assert row["distances"]["failures"] == 0 and 0 < row["distances"]["median_linf"] < row["distances"]["median_l2"]
    assert "Only the attacks" in report["warnings"][0]


def test_an_external_model_with_its_own_input_range(run_dir, dataset, tmp_path, audited):
    wide = keras.Sequential(
        [keras.Input((12, 12, 3)), keras.layers.Rescaling(1 / 255), *defenselab.load_model(run_dir).layers[1:]]
    )
    wide.add(keras.layers.Softmax())
    wide.save(tmp_path / "wide.keras")
    settings = {"dataset": dataset, "input_range": "0,255", "defense": "bilateral", "attacks": "pgd"}
    report = evaluate(tmp_path / "wide.keras", tmp_path, **settings)
    assert report["images"]["clean_prediction"] == audited[1]["images"]["clean_prediction"]
    assert report["paper"] == audited[1]["paper"]


def test_code_in_a_model_file_is_refused(dataset, tmp_path, capsys):
    keras.Sequential([keras.Input((12, 12, 3)), keras.layers.Lambda(lambda x: x[:, 0, 0])]).save(tmp_path / "m.keras")
    assert main(["eval", *format_flags(model=tmp_path / "m.keras", dataset=dataset, output_dir=tmp_path)]) == 2
    assert "Lambda" in capsys.readouterr().err


def test_the_exit_code_follows_the_required_accuracy(run_dir, tmp_path):
    command = ["eval", *format_flags(model=run_dir, output_dir=tmp_path, attacks="fgsm")]
    assert (main([*command, "--min_robust_accuracy=0.1"]), main([*command, "--min_robust_accuracy=1"])) == (0, 1)


def test_clean_accuracy_alone_claims_no_robustness(run_dir, tmp_path):
    report = evaluate(run_dir, tmp_path, attacks="none", limit=10, seed=4)
    assert report["robust_accuracy"] is None and len(report["images"]["id"]) == 10
    assert report["images"]["id"] != list(range(10))


def test_a_report_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        defenselab.Report.load(tmp_path / "report.json")


def test_invalid_input_gives_a_one_line_error(run_dir):
    process = start("eval.py", [f"--model={run_dir}", "--eps=8"], TF_CPP_MIN_LOG_LEVEL="3")
    out, errors = process.communicate()
    assert (process.returncode, out, len(errors.splitlines())) == (2, "", 2)
    assert errors.startswith("Device: ") and "8/255" in errors


@pytest.mark.parametrize("script", ["train.py", "eval.py"])
def test_help_imports_no_backend(script):
    done = subprocess.run([sys.executable, "-X", "importtime", ROOT / script, "--help"], capture_output=True, text=True)
    assert "--dataset" in done.stdout
    assert not any(name in done.stderr for name in ("keras", "tensorflow", "numba"))


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.text, self.sources = "", []
        self.feed(source)

    def handle_data(self, data):
        self.text += data

    def handle_starttag(self, tag, attrs):
        self.sources += [value for name, value in attrs if name in ("src", "href", "onerror")]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory, run_dir):
    """A run trained on class directories with hostile names, compared with a plain file."""
    root = tmp_path_factory.mktemp("hostile")
    for number, (image, label) in enumerate(zip(*create_blobs(150, 0), strict=True)):
        (root / "data" / HOSTILE[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / "data" / HOSTILE[label] / f"{number}.png")
    assert train(root / "data", root / "=1+1", adv="none", attack_steps=None, epochs=4) == 0
    shutil.copy(run_dir / "model.keras", root / "a_b.keras")
    models = [f"--model={root / name}" for name in ("=1+1", "a_b.keras")]
    assert (
        main(["eval", *models, *format_flags(dataset=root / "data", output_dir=root / "out", attacks="fgsm", eps=0.3)])
        == 0
    )
    return root / "out"


def test_users_text_stays_text(comparison):
    page = Page((comparison / "1-=1+1/report.html").read_text())
    assert HOSTILE[0] in page.text and all(source.startswith("data:image/png") for source in page.sources)
    rows = list(csv.reader((comparison / "table.csv").open()))
    assert [row[0] for row in rows] == ["Model", "'=1+1", "a_b"]
    assert int(rows[1][2]) < 50 and int(rows[2][2]) == 150  # The run is tested only on what it kept back.
    assert r"a\_b &" in (comparison / "table.tex").read_text()
    assert "a_b" in Page((comparison / "report.html").read_text()).text


def test_a_copied_model_file_is_still_not_tested_on_its_training_images(comparison, tmp_path):
    root = comparison.parent
    copy = shutil.copy(root / "=1+1/model.keras", tmp_path / "copy.keras")
    assert len(evaluate(copy, tmp_path, dataset=root / "data", attacks="none")["images"]["id"]) < 50


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_opens_in_chromium(audited, tmp_path):
    directory, report = audited
    quiet = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    command = ["chromium", "--headless", *(f"--{flag}" for flag in quiet.split()), f"--user-data-dir={tmp_path}"]
    command += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command += [f"--screenshot={tmp_path / 'page.png'}", "--dump-dom", (directory / "report.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)
    assert f"At most {100 * report['robust_accuracy']:.1f}% robust" in page.text
    assert len(page.sources) == 4 * len(report["gallery"]) > 0
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    assert (pixels == (0x1F, 0x5F, 0xBF)).all(axis=2).sum() > 500  # The worst case's bar is on the first screen.
