"""Models in every supported format, with their own inputs and outputs."""

import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from commands import create_blobs, evaluate, format_flags, write_class_directories
from keras import layers
from reference_models import LinearProblem, create_random_images

import attacks
import defenselab
from defenselab.cli.main import main
from defenselab.storage.hashes import hash_model

IMAGES = create_random_images(100)
TORCH_SOURCE = """
import numpy as np, torch
from torch import nn

def build():
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.Tanh(), nn.Dropout(), nn.Flatten(), nn.Linear(216, 5))
    kernel, bias, dense, dense_bias = np.load(__file__.replace(".py", ".npz")).values()
    dense = dense.reshape(6, 6, 6, 5).transpose(3, 2, 0, 1).reshape(5, -1)
    values = kernel.transpose(3, 2, 0, 1), bias, dense, dense_bias
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, values))))
    return model
"""


def build_cnn(shape=(8, 8, 3)):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input(shape), layers.Conv2D(6, 3, activation="tanh"), layers.Flatten(), layers.Dense(5)]
    )


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("formats"), build_cnn()
    np.savez(root / "data.npz", x=IMAGES, y=np.argmax(model(IMAGES), axis=1))
    np.savez(root / "torch_cnn.npz", *model.get_weights())
    (root / "torch_cnn.py").write_text(TORCH_SOURCE)
    model.save(root / "cnn.keras")
    model.save(root / "cnn.h5")
    model.export(root / "saved_model", verbose=False)
    return root


@pytest.mark.parametrize("name", ["cnn.h5", "saved_model", "torch_cnn.py:build"])
@pytest.mark.parametrize("defense", ["none", "bilateral"])
def test_every_format_gives_the_same_result(name, defense, formats, tmp_path):
    if "torch" in name:
        pytest.importorskip("torch")
    options = {"dataset": formats / "data.npz", "eps": 0.01, "defense": defense, "attacks": "pgd,apgd_targeted"}
    expected, actual = (evaluate(formats / model, tmp_path, **options) for model in ("cnn.keras", name))
    assert (
        actual["images"]["clean_prediction"] == expected["images"]["clean_prediction"] and len(actual["warnings"]) == 1
    )
    assert (
        0.1 < actual["robust_accuracy"] == pytest.approx(expected["robust_accuracy"], abs=0.0101)
        and actual["robust_accuracy"] < 0.8
    )


@pytest.mark.both_backends
@pytest.mark.parametrize("head", ["softmax", "sigmoid", "dict"])
def test_a_torch_module_gives_its_true_gradient_and_keeps_its_mode(head):
    torch = pytest.importorskip("torch")
    problem = LinearProblem(2)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout, self.frozen = torch.nn.Dropout(), torch.nn.Dropout().eval()

        def forward(self, images):
            z = 1000 * (
                self.dropout(images).permute(0, 2, 3, 1).flatten(1) @ torch.tensor(problem.weights)
                + torch.tensor(problem.bias)
            )
            return (
                {"features": images, "logits": z}
                if head == "dict"
                else z.softmax(1)
                if head == "softmax"
                else torch.sigmoid(z[:, 1:] - z[:, :1])
            )

    model = Model()
    result = attacks.FGSM(attacks.Linf(problem.find_median_budget(np.inf)))(model, problem.images, problem.labels)
    assert result.success.sum() == 20 and result.backward_passes == 40
    assert model.dropout.training and not model.frozen.training


def audit_with_fgsm(model, problem, **options):
    threat = attacks.Linf(problem.find_median_budget(np.inf))
    report = defenselab.audit(model, problem.images, problem.labels, threat, attacks=["fgsm"], **options)
    return report.clean_accuracy, report.robust_accuracy


@pytest.mark.parametrize(
    "wrap, key",
    [
        (lambda z: {"scores": z}, None),
        (lambda z: [z], None),
        (lambda z: (-z, z), 1),
        (lambda z: {"a": z, "b": -z}, "a"),
    ],
)
def test_structured_outputs(wrap, key):
    problem, images = LinearProblem(2), keras.Input((4, 4, 3))
    for model in (keras.Model(images, wrap(problem.model(images))), lambda x: wrap(problem.model(x))):
        assert audit_with_fgsm(model, problem, output_key=key) == (1, 0.5)
        if key is not None:
            with pytest.raises(ValueError, match=r"output_key.*2\)"):
                audit_with_fgsm(model, problem)


@pytest.mark.both_backends
@pytest.mark.parametrize("activation, scale", [("sigmoid", 1), ("sigmoid", 1000), (None, 0.01)])
def test_a_single_output_is_the_probability_or_logit_of_class_one(activation, scale):
    problem = LinearProblem(2)
    model = keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten(), layers.Dense(1, activation)])
    model.set_weights([scale * np.diff(problem.weights), scale * np.diff(problem.bias)])
    assert audit_with_fgsm(model, problem) == (1, 0.5)


def test_preprocessing_keeps_the_budget_on_the_unit_scale():
    problem, mean, std = LinearProblem(2), np.float32([100, 120, 140]), np.float32([50, 60, 70])
    options = {"input_range": (0, 255), "mean": mean, "std": std, "channel_order": "bgr"}
    assert audit_with_fgsm(lambda x: problem.model(keras.ops.flip(x * std + mean, 3) / 255), problem, **options) == (
        1,
        0.5,
    )


def test_batches_from_tf_data():
    problem = LinearProblem(2)
    batches = tf.data.Dataset.from_tensor_slices((problem.images, problem.labels)).batch(7)
    assert (
        defenselab.audit(problem.model, batches, attacks.Linf(0.1), attacks=[]).images["label"]
        == problem.labels.tolist()
    )
    with pytest.raises(ValueError, match="finite"):
        defenselab.audit(problem.model, batches.repeat(), attacks.Linf(0.1))


@keras.saving.register_keras_serializable("tests")
class ChannelMeans(keras.Layer):
    def call(self, images):
        return keras.ops.mean(images, axis=(1, 2))


def test_a_free_input_size_and_a_registered_layer(dataset, tmp_path):
    keras.Sequential([keras.Input((None, None, 3)), ChannelMeans()]).save(tmp_path / "free.keras")
    for data in (dataset, write_class_directories(tmp_path / "data", 9)):
        report = evaluate(
            tmp_path / "free.keras", tmp_path / "report", dataset=data, defense="jpeg", quality=95, attacks="fgsm"
        )
        assert report["clean_accuracy"] == 1


def test_a_comparison_of_defenses_and_preprocessing(dataset, tmp_path):
    keras.Sequential([keras.Input((12, 12, 3)), ChannelMeans()]).save(model := tmp_path / "m.keras")
    command = [
        "eval",
        *[f"--model={model}"] * 2,
        "--mean=",
        "--mean=0,0,-1",
        "--defense=none",
        "--defense=jpeg",
        "--quality=95",
    ]
    command += format_flags(dataset=dataset, output_dir=tmp_path, attacks="none")
    assert (main([*command, "--min_clean_accuracy=0.3"]), main([*command, "--min_clean_accuracy=0.5"])) == (0, 1)
    reports = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*/report.json"))]
    assert [(r["model"]["name"], round(r["clean_accuracy"], 2)) for r in reports] == [
        ("m", 1),
        ("m + jpeg", 1),
        ("m", 0.33),
        ("m + jpeg", 0.33),
    ]


def test_no_code_in_a_model_file_is_run(dataset, tmp_path, capsys):
    (tmp_path / "model.pt").write_bytes(pickle.dumps({}))
    keras.Sequential([keras.Input((12, 12, 3)), layers.Lambda(lambda x: x[:, 0, 0])]).save(tmp_path / "lambda.h5")
    module = tf.Module()
    module.write = tf.function(
        lambda x: (tf.io.write_file(str(tmp_path / "written"), ""), x[:, 0, 0])[1], [tf.TensorSpec((None, 12, 12, 3))]
    )
    tf.saved_model.save(module, str(tmp_path / "unsafe"))
    for name, message in {"model.pt": "module:function", "lambda.h5": "Lambda", "unsafe": "WriteFile"}.items():
        assert main(["eval", *format_flags(model=tmp_path / name, dataset=dataset, output_dir=tmp_path)]) == 2
        assert message in capsys.readouterr().err


def test_an_internal_error_does_not_exit_with_one(run_dir, monkeypatch, capsys):
    monkeypatch.setattr("defenselab.evaluation.evaluate.evaluate_models", None)
    assert main(["eval", f"--model={run_dir}"]) == 3 and "Traceback" in capsys.readouterr().err


def test_a_new_head_is_trained_on_a_frozen_backbone(dataset, tmp_path):
    (model := build_cnn((12, 12, 3))).save(tmp_path / "five_classes.keras")
    options = format_flags(
        model=tmp_path / "five_classes.keras", dataset=dataset, run_dir=tmp_path / "run", epochs=2, batch_size=16
    )
    assert main(["train", *options, "--freeze_backbone", "--adv=fgsm", "--mean=0.4", "--std=0.1", "--noaugment"]) == 0
    weights = defenselab.load_model(tmp_path / "run").get_weights()
    np.testing.assert_array_equal(weights[2], model.get_weights()[0])
    assert (
        weights[-1].shape == (3,)
        and evaluate(tmp_path / "run", tmp_path / "report", attacks="none")["clean_accuracy"] > 0.8
    )


@pytest.mark.parametrize("defense, expected", [(None, ["BilateralFilter"]), ("halftone", ["Halftone"])])
def test_a_finished_run_is_continued_with_one_filter(defense, expected, run_dir):
    initial_hash = hash_model(defenselab.load_model(run_dir))
    result = defenselab.train(
        run_dir, create_blobs(40, 5), defense=defense, adv="none", epochs=1, batch_size=36, learning_rate=1e-9
    )
    assert [type(layer).__name__ for layer in result.model.layers if not isinstance(layer, keras.Model)] == expected
    np.testing.assert_allclose(
        result.model.get_weights()[-2], defenselab.load_model(run_dir).get_weights()[-2], atol=1e-6
    )
    assert hash_model(defenselab.load_model(run_dir)) == initial_hash
    with pytest.raises(ValueError, match="trained on all"):
        defenselab.audit(result.model, *create_blobs(300, 0), attacks.Linf(0.1))


@pytest.mark.both_backends
def test_the_default_audit_uses_a_torch_modules_own_gradient():
    torch = pytest.importorskip("torch")
    problem = LinearProblem(3)
    kernel, bias = problem.model.get_weights()
    dense = torch.nn.Linear(*kernel.shape)
    channels_first = kernel.reshape(*problem.images.shape[1:], -1).transpose(3, 2, 0, 1).reshape(len(bias), -1)
    dense.load_state_dict({"weight": torch.tensor(channels_first), "bias": torch.tensor(bias)})
    module, eps = torch.nn.Sequential(torch.nn.Flatten(), dense), problem.find_median_budget(np.inf)
    report = defenselab.audit(module, problem.images, problem.labels, attacks.Linf(eps), "quick")
    assert report.robust_accuracy == (problem.compute_distances(np.inf) > eps).mean() and report.warnings == []
