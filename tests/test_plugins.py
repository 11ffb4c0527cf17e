"""The examples of docs/extending.md, as files outside the checkout."""

import json
import re

import keras
import pytest
from commands import ROOT, create_blobs, format_flags, format_train_flags, run_process, wait_for_checkpoint

import defenselab
from defenselab.cli.main import main
from defenselab.registries import ARCHITECTURES, DEFENSES, OBJECTIVES
from defenselab.storage.run_directory import RunDirectory
from prefilter.errors import InputError


@pytest.fixture
def plugin_flags(tmp_path):
    examples = re.findall(r"```python\n# (\w+\.py)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    for name, code in examples:
        (tmp_path / name).write_text(code)
    return [f"--plugin={tmp_path / name}" for name, _ in examples]


def run_script(script, arguments, **environment):
    with run_process(script, arguments, **environment) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output + errors


def test_a_defense_and_an_attack_are_trained_resumed_evaluated_and_exported(plugin_flags, dataset, tmp_path, capsys):
    run = tmp_path / "run"
    arguments = [*plugin_flags, *format_train_flags(dataset, run, defense="median", window_size=5, steps_per_epoch=40)]
    with run_process("train.py", arguments) as process:
        wait_for_checkpoint(run, process)
    assert 0 < RunDirectory(run).restore_checkpoint().step < 80
    assert "from step" in run_script("train.py", arguments)
    assert json.loads((run / "run.json").read_text())["config"]["defense"] == {"name": "median", "window_size": 5}

    run_script(
        "eval.py",
        [
            *plugin_flags,
            *format_flags(model=run, effort="quick", limit=4, extra_attacks="brightness", output_dir=run / "eval"),
        ],
    )
    assert "<td>brightness</td>" in (run / "eval/report.html").read_text()
    assert "with its audit" in run_script(
        "export.py", [*plugin_flags, *format_flags(model=run, export_dir=tmp_path / "export")]
    )
    assert main(["eval", f"--model={run}"]) == 2 and "--plugin" in capsys.readouterr().err


def test_an_entry_point_adds_choices_and_flags_to_the_help(plugin_flags, tmp_path):
    (metadata := tmp_path / "mine-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[defenselab.plugins]\na = median\nb = brightness\n")
    help_text = run_script("eval.py", ["--help"], PYTHONPATH=str(tmp_path))
    assert all(word in help_text for word in ("median>", "--window_size", "brightness", "--quality", "--bits"))


def test_a_registered_architecture_and_objective_are_used(monkeypatch):
    for registry in (ARCHITECTURES, OBJECTIVES):
        monkeypatch.setattr(registry, "_entries", {name: ("", registry[name]) for name in registry})

    @defenselab.register_architecture("linear", epochs=3, learning_rate=0.01)
    def build_linear(image_shape, class_count):
        return keras.Sequential([keras.Input(image_shape), keras.layers.Flatten(), keras.layers.Dense(class_count)])

    @defenselab.register_objective("inverted")
    class InvertedObjective(defenselab.TrainingObjective):
        def perturb(self, classifier, images, labels, seed, scale):
            return 1 - images

    history = defenselab.train("linear", create_blobs(300, 0), defense="none", adv="inverted", batch_size=16).history
    assert len(history) == 3 and history[-1]["train_accuracy"] > 0.9 and history[-1]["val_accuracy"] < 0.3


def test_a_built_in_name_cannot_be_replaced():
    with pytest.raises(InputError, match="already has"):
        defenselab.register_defense("jpeg")(type("Other", (defenselab.DefenseSpec,), {}))
    assert DEFENSES["jpeg"].layer_class == "JPEG"
