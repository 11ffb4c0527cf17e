import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

import prefilter  # noqa: F401 (it configures TensorFlow, so it must be imported first)

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """A directory with cifar10.npz, mnist.npz, tfds/ and photos/."""
    if "DEFENSELAB_DATA" not in os.environ:
        pytest.skip("DEFENSELAB_DATA is not set")
    return Path(os.environ["DEFENSELAB_DATA"])


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    from commands import write_blobs_npz

    return write_blobs_npz(tmp_path_factory.mktemp("data") / "blobs.npz")


@pytest.fixture(scope="session")
def run_dir(dataset, tmp_path_factory):
    """A finished PGD run with the bilateral filter. Copy it before changing it."""
    from commands import train

    directory = tmp_path_factory.mktemp("runs") / "blobs"
    assert train(dataset, directory) == 0
    return directory


@pytest.fixture
def caplog(caplog, monkeypatch):
    """A command that ran earlier in this process has turned propagation off."""
    for package in ("defenselab", "attacks"):
        monkeypatch.setattr(logging.getLogger(package), "propagate", True)
    return caplog
