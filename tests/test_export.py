import base64
import http.server
import json
import pickle
import re
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import cv2
import keras
import numpy as np
import pytest
import tensorflow as tf
from commands import ROOT, create_blobs, evaluate, format_flags
from scipy import special
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

import bfnet
import defenselab
from defenselab.cli.main import main
from defenselab.registries import DEFENSES, create_defense
from defenselab.serving import client
from defenselab.serving import export as exporting
from defenselab.serving.signatures import INPUT_NAMES
from prefilter import backend


@pytest.fixture(scope="module")
def exported(run_dir, tmp_path_factory):
    """The bilateral run behind a halftone, so that one export holds both graph forms."""
    root = tmp_path_factory.mktemp("serving")
    run = shutil.copytree(run_dir, root / "run")
    evaluate(run, root / "report", defense="halftone", attacks="fgsm")
    (root / "name/3").mkdir(parents=True)
    settings = format_flags(model=run, defense="halftone", export_dir=root / "name", report=root / "report/report.json")
    assert main(["export", *settings]) == 0
    return root, defenselab.load_model(run, defense="halftone")


def requests(count):
    """(signature, batch, the pixels that it holds), for floats, PNG and JPEG."""
    levels = create_blobs(count, 3)[0]
    yield "serving_default", levels / np.float32(255), levels
    for suffix in (".png", ".jpg"):
        encoded = [cv2.imencode(suffix, image[..., ::-1])[1] for image in levels]
        decoded = np.stack([cv2.imdecode(data, cv2.IMREAD_COLOR_RGB) for data in encoded])
        yield "predict_bytes", [data.tobytes() for data in encoded], decoded


def probabilities(model, levels):
    return special.softmax(model(levels / np.float32(255)), axis=1)


@pytest.mark.parametrize("count", [1, 7])
def test_both_signatures_match_the_model(exported, count):
    root, model = exported
    signatures = tf.saved_model.load(str(root / "name/4")).signatures
    for name, batch, seen in requests(count):
        answer, expected = signatures[name](tf.constant(batch)), probabilities(model, seen)
        np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-4)
        assert [int(label) for label in answer["labels"].numpy()] == answer["classes"].numpy().tolist()
        assert answer["classes"].numpy().tolist() == expected.argmax(axis=1).tolist()
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[0, 1\]"):
        signatures["serving_default"](images=seen.astype(np.float32))


@pytest.mark.skipif(sys.platform != "linux", reason="The library's name is Linux's")
def test_the_c_api_gives_the_same_answers(exported, tmp_path):
    (root, model), asked = exported, [*requests(1), *requests(7)]
    known = SavedModel.FromString((root / "name/4/saved_model.pb").read_bytes()).meta_graphs[0].signature_def
    jobs = [
        (known[n].inputs[INPUT_NAMES[n]].name, known[n].outputs["probabilities"].name, batch) for n, batch, _ in asked
    ]
    (tmp_path / "jobs").write_bytes(pickle.dumps(jobs))
    library = Path(tf.__file__).with_name("libtensorflow_cc.so.2")
    subprocess.run(
        [sys.executable, ROOT / "tests/c_consumer.py", library, root / "name/4", tmp_path / "jobs"], check=True
    )
    for answer, (_, _, seen) in zip(pickle.loads((tmp_path / "jobs").read_bytes()), asked, strict=True):
        np.testing.assert_allclose(answer, probabilities(model, seen), atol=1e-4)


def assert_serves(port, model):
    _, (_, batch, seen), _ = requests(7)
    answers = client.predict(f"http://127.0.0.1:{port}/v1/models/name", batch)
    np.testing.assert_allclose([answer["probabilities"] for answer in answers], probabilities(model, seen), atol=1e-4)
    with pytest.raises(OSError, match=r"400.*format"):
        client.predict(f"http://127.0.0.1:{port}/v1/models/name", [b"no image"])


def assert_the_curl_example_sends_a_large_file(port, directory):
    command = re.search(r"^\{ printf.*\n.*curl.*", (ROOT / "docs/serving.md").read_text(), re.MULTILINE)[0]
    cv2.imwrite(directory / "seven.png", np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8))
    command = command.replace("localhost:8501/v1/models/digits", f"127.0.0.1:{port}/v1/models/name")
    assert (directory / "seven.png").stat().st_size > 200_000
    assert len(json.loads(subprocess.check_output(command, shell=True, cwd=directory))["predictions"]) == 1


def test_the_documented_server_listens_only_on_loopback():
    commands = re.findall(
        r"^(?:docker run|tensorflow_model_server).*", (ROOT / "docs/serving.md").read_text(), re.MULTILINE
    )
    assert [re.findall(r"-p (\S+)", command) for command in commands] == [["127.0.0.1:8501:8501"]]


def test_the_client_against_a_mock_of_the_rest_interface(exported, monkeypatch, tmp_path):
    signatures = tf.saved_model.load(str(exported[0] / "name/4")).signatures

    class Mock(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/models/name:predict"
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            batch = tf.constant([base64.b64decode(instance["b64"]) for instance in body["instances"]])
            try:
                rows = signatures[body["signature_name"]](batch)["probabilities"].numpy().tolist()
                code, answer = 200, {"predictions": [{"probabilities": row} for row in rows]}
            except tf.errors.InvalidArgumentError as error:
                code, answer = 400, {"error": error.message.replace("\n", " ")}
            self.send_response(code)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Mock) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert_serves(server.server_port, exported[1])
        if shutil.which("curl"):
            assert_the_curl_example_sends_a_large_file(server.server_port, tmp_path)
        server.shutdown()


@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="tensorflow_model_server is not on the PATH")
def test_the_real_server(exported, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shutil.copytree(exported[0] / "name/4", tmp_path / "4")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        grpc, rest = first.getsockname()[1], second.getsockname()[1]
    settings = format_flags(port=grpc, rest_api_port=rest, model_name="name", model_base_path=tmp_path)
    with subprocess.Popen(["tensorflow_model_server", *settings], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("HTTP/REST" in line for line in server.stderr)
            assert_serves(rest, exported[1])
        finally:
            server.kill()


def test_the_export_has_only_standard_operations_and_its_assets(exported):
    version = exported[0] / "name/4"
    graph = (version / "saved_model.pb").read_bytes()
    assert b"PyFunc" not in graph and b"_XlaMustCompile" not in graph
    assert json.loads((version / "assets.extra/audit.json").read_text())["count"] == 30
    records = tf.data.TFRecordDataset(str(version / "assets.extra/tf_serving_warmup_requests"))
    asked = [PredictionLog.FromString(record).predict_log.request for record in records.as_numpy_iterator()]
    assert [(each.model_spec.name, each.model_spec.signature_name) for each in asked] == [
        ("name", n) for n in INPUT_NAMES
    ]
    signatures = tf.saved_model.load(str(version)).signatures
    for request in asked:
        inputs = {name: tf.constant(tf.make_ndarray(tensor)) for name, tensor in request.inputs.items()}
        assert signatures[request.model_spec.signature_name](**inputs)["probabilities"].shape == (1, 3)


def test_a_refused_export_leaves_nothing(exported, monkeypatch, capsys):
    root = exported[0]
    command = ["export", *format_flags(model=root / "run", export_dir=root / "name")]
    assert main([*command, "--version=4"]) == 2
    assert main([*command, f"--report={root / 'report/report.json'}"]) == 2
    monkeypatch.setattr(exporting.special, "softmax", lambda logits, axis: logits)
    assert main(command) == 2
    errors = capsys.readouterr().err
    assert "already" in errors and "another model" in errors and "discarded" in errors
    assert sorted(child.name for child in (root / "name").iterdir() if child.is_dir()) == ["3", "4"]


@pytest.mark.parametrize("name", [*(name for name in DEFENSES if name not in ("none", "ordered_dither")), "lattice"])
def test_a_users_own_export_of_each_filter_matches_on_real_images(name, real_data, tmp_path):
    options = {"lattice": {"method": "lattice"}, "halftone_vote": {"votes": 2}}.get(name, {})
    defense = create_defense("bilateral" if name == "lattice" else name, **options)
    network = keras.Sequential(
        [keras.Input((32, 32, 3)), *[bfnet.AdaptiveFilter()] * (name == "adaptive"), keras.layers.Flatten()]
    )
    model = defense.apply(network, (32, 32, 3))
    images = np.load(real_data / "cifar10.npz")["x_test"][:20] / np.float32(255)
    model.export(tmp_path, verbose=False)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(images), model(images), atol=0 if "halftone" in name else 1e-5)


def export_layers(directory, *layers):
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers, keras.layers.Flatten(), keras.layers.Dense(3)])
    model.save(directory / "model.keras")
    return main(["export", *format_flags(model=directory / "model.keras", export_dir=directory / "export")])


def test_augmentation_and_grouped_convolutions_export_without_xla(tmp_path):
    convolutions = keras.layers.Conv2D(4, 3), keras.layers.Conv2D(4, 3, groups=2)
    assert export_layers(tmp_path, keras.layers.RandomFlip(), *convolutions) == 0
    assert b"_XlaMustCompile" not in (tmp_path / "export/1/saved_model.pb").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="XLA is disabled through a Linux library")
def test_an_export_that_requires_xla_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("defenselab.serving.signatures._remove_xla_requirement", lambda directory: None)
    assert export_layers(tmp_path, keras.layers.Conv2D(3, 3, groups=3)) == 2
    assert "XLA" in capsys.readouterr().err and not (tmp_path / "export/1").exists()


@keras.saving.register_keras_serializable()
class SimulatedTF32(keras.Layer):
    """Adds an error at run time, in a process that believes it has a GPU, unless TF32 is disabled."""

    def call(self, images):
        if backend.is_in_own_trace():
            is_enabled = tf.config.experimental.tensor_float_32_execution_enabled
            return images + tf.ensure_shape(tf.numpy_function(lambda: np.float32(is_enabled()), [], tf.float32), ())
        return images + 0.05 * (tf.executing_eagerly() and tf.config.experimental.tensor_float_32_execution_enabled())


def test_the_export_check_ignores_tf32(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "has_accelerator", lambda: True)
    monkeypatch.setattr(backend, "get_device_name", lambda: "simulated GPU")
    assert export_layers(tmp_path, SimulatedTF32()) == 0
