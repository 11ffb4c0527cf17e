import dataclasses
import html
import inspect
import re
import subprocess
import sys

import keras
import numpy as np
import pytest
from commands import ROOT, create_blobs
from reference_models import LinearProblem

import attacks
import defenselab
from defenselab.config import TrainConfig
from defenselab.options import get_options
from defenselab.storage.hashes import hash_model
from defenselab.training.step import Trainer
from prefilter.errors import InputError


def build_cnn(image_shape=(12, 12, 3), class_count=3):
    body = [keras.layers.Conv2D(4, 3), keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.2)]
    head = [keras.layers.Flatten(), keras.layers.Dense(class_count, "softmax")]
    return keras.Sequential([keras.Input(image_shape), *body, *head])


def test_a_keras_model_is_trained_audited_and_exported(tmp_path):
    model = build_cnn()
    initial_hash = hash_model(model)
    result = defenselab.train(
        model, create_blobs(300, 0), defense="jpeg", quality=90, epochs=3, batch_size=16, augment=False
    )
    assert hash_model(model) == initial_hash and result.run_dir is None and result.model.layers[0].quality == 90
    report = defenselab.audit(result.model, *create_blobs(30, 1), attacks.Linf(8 / 255), attacks=["pgd"])
    assert report.robust_accuracy > 0.6
    assert (defenselab.export_model(result.model, tmp_path, report=report) / "assets.extra/audit.json").exists()


def test_a_model_function_with_dropout_resumes_bit_for_bit(tmp_path, monkeypatch):
    def train(name):
        options = {"defense": "none", "adv": "fgsm", "epochs": 2, "batch_size": 16, "run_dir": tmp_path / name}
        return defenselab.train(build_cnn, create_blobs(60, 0), **options).model

    def interrupt(self, images, labels, step):
        if step == 4:
            raise KeyboardInterrupt
        run_step(self, images, labels, step)

    expected, run_step = train("whole"), Trainer.__call__
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "__call__", interrupt)
        train("resumed")
    assert list(tmp_path.glob("resumed/checkpoint-*")) and hash_model(train("resumed")) == hash_model(expected)


def test_a_report_renders_and_returns_its_examples(tmp_path):
    problem = LinearProblem(3)
    threat = attacks.Linf(problem.find_median_budget(np.inf))
    weak, strong = attacks.FGSM(threat.scale_budget(0.3)), attacks.APGD(threat, 10, "dlr", 2)
    report = defenselab.audit(
        problem.model, problem.images, problem.labels, threat, attacks=[weak], extra_attacks=[strong]
    )
    assert [row.attacked for row in report.attacks] == [40, 40 - report.attacks[0].newly_broken]
    examples = report.get_adversarial_examples()
    assert sorted(examples["ids"]) == np.flatnonzero(problem.compute_distances(np.inf) < threat.eps).tolist()
    assert (np.argmax(problem.model(examples["x"]), axis=1) != examples["y"]).all()
    for name in ("report.html", "report.json"):
        report.save(tmp_path / name)
    assert (tmp_path / "report.html").read_text() == report.to_html() and html.escape(
        report.to_html()
    ) in report._repr_html_()
    assert defenselab.Report.load(tmp_path / "report.json") == report


@pytest.mark.parametrize(
    "options, message",
    [
        ({"epochs": 0}, "`epochs`"),
        ({"epoch": 3}, "`epoch`"),
        ({"optimizer": "lion"}, "sgd, adam"),
        ({"adv": "x"}, "trades"),
    ],
)
def test_an_invalid_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        defenselab.train("mnist_cnn", create_blobs(30, 0), **options)


def test_train_accepts_every_flag_with_its_default():
    parameters = inspect.signature(defenselab.train).parameters
    for name, option in get_options(TrainConfig).items():
        if option.help and name not in ("model", "dataset"):
            assert parameters[name].default == option.default


@pytest.mark.parametrize("name", defenselab.__all__)
def test_public_names_are_listed_and_document_each_parameter(name):
    value = getattr(defenselab, name)
    assert name in dir(defenselab) and f"{name}" in (ROOT / "docs/api.md").read_text()
    if not inspect.isclass(value) and not dataclasses.is_dataclass(value):
        assert [p for p in inspect.signature(value).parameters if not re.search(rf"\b{p}\b", value.__doc__)] == []


def test_private_keras_interfaces_are_used_in_one_module():
    pattern = re.compile(r"keras\.src|\._(flatten_layers|nodes_by_depth|functional|direct_assign)|state_mapping")
    paths = (
        path
        for package in ("attacks", "bfnet", "defenselab", "halftone", "prefilter")
        for path in (ROOT / package).rglob("*.py")
    )
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["keras_internals.py"]


def test_the_gpu_benchmark_runs_without_tensorflow_and_resumes(dataset, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['tensorflow'] = None\n")
    command = [
        "env",
        "KERAS_BACKEND=jax",
        f"PYTHONPATH={tmp_path}:{ROOT}",
        sys.executable,
        "-m",
        "benchmarks",
        "gpu",
        "--smoke",
        f"--dataset={dataset}",
    ]
    first, second = (subprocess.run(command, cwd=tmp_path, capture_output=True, text=True) for _ in range(2))
    assert first.returncode == 0, first.stderr
    assert "| halftone |" in first.stdout and second.stdout == first.stdout and "epoch" not in second.stderr
