"""Data, models and outputs are identified by content."""

import json
import shutil

import keras
import numpy as np
import pytest
from commands import ROOT, create_blobs, evaluate, format_flags, train, write_class_directories
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import attacks
import defenselab
from defenselab.cli.main import main
from defenselab.config import DataConfig, EvalConfig
from defenselab.data import sources
from defenselab.data.split import Split
from defenselab.evaluation.evaluate import evaluate_model
from defenselab.storage.hashes import hash_model

IMAGES, LABELS = create_blobs(90, 0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on a directory without splits, and the indices in IMAGES of the examples that it saw."""
    root = tmp_path_factory.mktemp("identity")
    source = DataConfig(dataset=str(write_class_directories(root / "data", 90)))
    assert train(source.dataset, root / "run", adv="none", attack_steps=None, defense="none", epochs=1) == 0
    data = sources.load_train(source)
    return root / "run", {int(data.files[i][2:-4]) for i in data.ids}


@given(
    indices=st.lists(st.integers(0, 89), min_size=40, max_size=120),
    layout=st.sampled_from(["png", "bmp", "test/", "uint8", "float"]),
    limit=st.sampled_from([0, 5]),
)
def test_no_training_example_reaches_a_report(indices, layout, limit, trained, tmp_path_factory):
    """Examples are deleted, duplicated, reordered, renamed and stored in other formats."""
    (run, seen), root = trained, tmp_path_factory.mktemp("copy")
    indices = [*indices, min(set(range(90)) - seen)]
    if layout in ("uint8", "float"):
        np.savez(
            dataset := root / "d.npz",
            x=IMAGES[indices] / 255 if layout == "float" else IMAGES[indices],
            y=LABELS[indices],
        )
    else:
        dataset = root / "data"
        for position, index in enumerate(indices):
            (directory := dataset / ("test" if "/" in layout else "") / str(LABELS[index])).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(IMAGES[index]).save(directory / f"{position}.{'bmp' if layout == 'bmp' else 'png'}")
    report = evaluate_model(str(run), EvalConfig(dataset=str(dataset), attacks=(), limit=limit), root / "report")
    positions = [int(name[2:-4]) for name in report.images["file"]] if report.images["file"] else report.images["id"]
    unseen_count = sum(index not in seen for index in indices)
    assert not {indices[position] for position in positions} & seen and report.count == min(limit or 999, unseen_count)
    assert limit or report.settings["excluded_training_images"] == len(indices) - unseen_count


def test_the_python_audit_excludes_training_examples(trained):
    model, threat = defenselab.load_model(trained[0]), attacks.Linf(0.1)
    report = defenselab.audit(model, IMAGES, LABELS, threat, attacks=[])
    assert (
        set(report.images["id"]) == set(range(90)) - trained[1]
        and f"{len(trained[1])} images were excluded" in report.notes[0]
    )
    with pytest.raises(ValueError, match="trained on all"):
        defenselab.audit(model, IMAGES[list(trained[1])], LABELS[list(trained[1])], threat)


def test_the_holdout_depends_on_content_alone():
    mask = sources.get_holdout_mask(Split.from_arrays(IMAGES, LABELS))
    assert 8 < mask.sum() < 30
    np.testing.assert_array_equal(
        sources.get_holdout_mask(Split.from_arrays(IMAGES[:0:-1], LABELS[:0:-1])), mask[:0:-1]
    )


def build_model(mean=0.1, activation="relu", swap=False):
    images = keras.Input((12, 12, 3))
    features = keras.layers.GlobalAveragePooling2D()(
        keras.layers.Normalization(mean=[mean, 0, 0], variance=[1, 1, 1])(images)
    )
    pair = [features, keras.layers.Activation(activation)(features)]
    return keras.Model(images, keras.layers.Subtract()(pair[::-1] if swap else pair))


@pytest.mark.parametrize("change", [{"mean": 0.2}, {"activation": "tanh"}, {"swap": True}])
def test_an_export_refuses_the_report_of_another_model(change, tmp_path):
    build_model().save(tmp_path / "same.keras")
    report = defenselab.audit(build_model(), IMAGES, LABELS, attacks.Linf(0.1), attacks=[])
    assert hash_model(defenselab.load_model(tmp_path / "same.keras")) == report.model["sha256"]
    with pytest.raises(ValueError, match="another model"):
        defenselab.export_model(build_model(**change), tmp_path / "export", report=report)


@pytest.mark.parametrize("changed", ["model", "data"])
def test_a_killed_evaluation_is_not_resumed_after_a_change(changed, tmp_path, monkeypatch):
    images, labels = create_blobs(600, 0)
    build_model(mean=0.0, activation="exponential").save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=images, y=labels)
    options = {"dataset": tmp_path / "data.npz", "attacks": "none"}
    with monkeypatch.context() as patch:
        patch.setattr(
            "defenselab.evaluation.gallery.select_examples", lambda _: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        assert (
            main(["eval", *format_flags(model=tmp_path / "model.keras", output_dir=tmp_path / "resumed", **options)])
            == 130
        )
    if changed == "model":
        build_model(mean=0.9, activation="exponential").save(tmp_path / "model.keras")
    else:
        np.savez(
            tmp_path / "data.npz",
            x=np.where((np.arange(600) % 3 == 1)[:, None, None, None], images[..., [1, 2, 0]], images),
            y=labels,
        )
    resumed, new = (evaluate(tmp_path / "model.keras", tmp_path / name, **options) for name in ("resumed", "new"))
    assert resumed["images"] == new["images"] and not list(tmp_path.glob("resumed/.progress-*"))


def test_training_does_not_resume_after_any_image_changes(dataset, run_dir, tmp_path, capsys):
    arrays = dict(np.load(dataset))
    arrays["x_train"][1, 0, 0, 0] ^= 1
    np.savez(tmp_path / "changed.npz", **arrays)
    assert train(tmp_path / "changed.npz", run_dir) == 2 and "data differs" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["report.html", "report.json"])
@pytest.mark.parametrize("was_ours", [False, True])
def test_a_users_file_in_the_output_directory_survives(name, was_ours, run_dir, tmp_path):
    if was_ours:
        evaluate(run_dir, tmp_path, attacks="none")
    with (tmp_path / name).open("a") as stream:
        stream.write("my notes")
    assert main(["eval", *format_flags(model=run_dir, output_dir=tmp_path, attacks="none")]) == 2
    assert (tmp_path / name).read_text().endswith("my notes")


def test_no_stale_output_remains(run_dir, tmp_path):
    shutil.copy(ROOT / "tests/stored/v2/report.json", tmp_path)
    (tmp_path / "notes.txt").touch()
    evaluate(run_dir, tmp_path, "--save_adversarial", attacks="fgsm")
    assert main(["eval", f"--model={run_dir}", *format_flags(model=run_dir, output_dir=tmp_path, attacks="none")]) == 0
    assert not (tmp_path / "adversarial.npz").exists() and not (tmp_path / "report.json").exists()
    evaluate(run_dir, tmp_path, attacks="none")
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["notes.txt", "report.html", "report.json"]
    assert json.loads((tmp_path / "report.json").read_text())["robust_accuracy"] is None
