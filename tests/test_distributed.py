import json
import socket
import time

import numpy as np
import pytest
from commands import create_blobs, format_train_flags, start, train

from defenselab.data.split import Split
from defenselab.storage.run_directory import RunDirectory
from defenselab.training.batches import create_batch_reader
from defenselab.training.distribution import DistributionStrategy
from prefilter import backend

# A smooth attack and a low rate: a sign step would turn the rounding of a sum into a whole step.
SETTINGS = {"model": "cifar_cnn", "adv": "pgd_l2", "eps": 0.2, "step_size": 0.05, "precision": "float32"}
SETTINGS |= {"epochs": 2, "steps_per_epoch": 3, "learning_rate": 1e-3}


def assert_close(first, second):
    ours, theirs = RunDirectory(first).restore_checkpoint(), RunDirectory(second).restore_checkpoint()
    assert ours.step == theirs.step == 6
    assert ours.history[1]["loss"] == pytest.approx(theirs.history[1]["loss"], abs=1e-4)
    for a, b in zip(ours.best, theirs.best, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


@pytest.fixture(scope="module")
def single_device_run(dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_device_run")
    assert train(dataset, directory, **SETTINGS) == 0
    return directory


def start_workers(dataset, root):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)]
    return [
        start("train.py", format_train_flags(dataset, root / str(i), **SETTINGS), TF_CONFIG=configs[i]) for i in (0, 1)
    ]


def test_two_workers_match_one_process_across_a_kill(dataset, single_device_run, tmp_path):
    workers = start_workers(dataset, tmp_path)
    try:
        while not list(tmp_path.glob("0/checkpoint-*")):
            for worker in workers:
                assert worker.poll() is None, worker.communicate()
            time.sleep(0.005)
        for worker in reversed(workers):
            worker.kill()
            worker.communicate()
        assert 0 < RunDirectory(tmp_path / "0").restore_checkpoint().step < 6
        workers = start_workers(dataset, tmp_path)
        for worker in workers:
            errors = worker.communicate(timeout=600)[1]
            assert worker.returncode == 0 and "from step" in errors, errors
    finally:
        for worker in workers:
            worker.kill()
    assert not (tmp_path / "1").exists()
    assert_close(tmp_path / "0", single_device_run)


def test_two_devices_of_one_machine_match_one(dataset, single_device_run, tmp_path):
    (tmp_path / "mirrored.py").write_text(
        "import sys, tensorflow as tf\n"
        "from defenselab.cli.main import main\n"
        "cpu, defaults = tf.config.list_physical_devices('CPU')[0], tf.distribute.MirroredStrategy\n"
        "tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)\n"
        "tf.distribute.MirroredStrategy = lambda: defaults(['CPU:0', 'CPU:1'])\n"
        "assert main(['train', '--distribute', *sys.argv[1:], '--batch_size=15']) == 2\n"
        "sys.exit(main(['train', '--distribute', *sys.argv[1:]]))\n"
    )
    process = start(tmp_path / "mirrored.py", format_train_flags(dataset, tmp_path / "run", **SETTINGS))
    errors = process.communicate(timeout=600)[1]
    assert process.returncode == 0 and "2 replicas" in errors, errors
    assert_close(tmp_path / "run", single_device_run)


@pytest.mark.both_backends
def test_data_kept_on_the_device_gives_the_same_batches(monkeypatch):
    data = Split.from_arrays(*create_blobs(20, 0))
    from_host = create_batch_reader(data, 8, 0, DistributionStrategy())(3)
    monkeypatch.setattr(backend, "has_accelerator", lambda: True)
    images, labels = create_batch_reader(data, 8, 0, DistributionStrategy())(3)
    assert backend.is_tensor(images) and labels.tolist() == from_host[1].tolist()
    np.testing.assert_array_equal(images, from_host[0])
