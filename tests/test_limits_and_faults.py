import concurrent.futures
import errno
import os
import shutil
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from commands import ROOT, format_train_flags, run_process, train, wait_for_checkpoint
from PIL import Image
from reference_models import create_random_images

import bfnet
import halftone
from defenselab.storage.run_directory import RunDirectory

REFUSALS = """
import resource, sys
from defenselab.cli.main import main
assert main(["filter", "--input=small.png", "--output_dir=out", "--defense=mean"]) == 0
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
for command in sys.argv[1:]:
    assert main(command.split()) == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
def test_input_past_each_limit_is_refused_under_a_memory_cap(tmp_path):
    Image.new("1", (8, 8)).save(tmp_path / "small.png")
    Image.new("1", (16_000, 16_000)).save(tmp_path / "huge.png")
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.filelist[0].file_size = 2**35
    shutil.copy(tmp_path / "bomb.npz", tmp_path / "bomb.keras")
    commands = {
        "filter --input=huge.png --output_dir=out": "limit on pixels",
        "filter --input=small.png --output_dir=wide --kernel_size=100001": "255",
        "train --dataset=bomb.npz": "16 GiB",
        "eval --model=bomb.keras": "16 GiB",
    }
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-c", REFUSALS, *commands], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for line, limit in zip(
        [line for line in done.stderr.splitlines() if not line.startswith("Device")], commands.values(), strict=True
    ):
        assert limit in line


def test_a_full_disk_stops_a_run_and_leaves_it_resumable(dataset, run_dir, tmp_path, monkeypatch, capsys):
    copy = shutil.copytree(run_dir, tmp_path / "run")
    before = {path.name: path.read_bytes() for path in copy.iterdir() if path.is_file()}

    def fill_up(path, **_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(np, "savez", fill_up)
    assert train(dataset, copy) == 2
    assert "No space left" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in copy.iterdir() if path.is_file()} == before


def test_ctrl_c_ends_in_a_message_and_a_good_checkpoint(dataset, tmp_path):
    with run_process("train.py", format_train_flags(dataset, tmp_path, steps_per_epoch=100_000)) as process:
        wait_for_checkpoint(tmp_path, process)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 130 and "Interrupted" in errors and "Traceback" not in errors
    assert RunDirectory(tmp_path).restore_checkpoint().step > 0


@pytest.mark.parametrize(
    "filter", [halftone.floyd_steinberg, lambda x: bfnet.bilateral_filter(x, 1, 2, 0.2, "lattice")]
)
def test_filters_called_from_several_threads(filter):
    batches = [create_random_images(40, (32, 32, 3), seed) for seed in range(8)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(list(pool.map(filter, batches)), list(map(filter, batches)))


@pytest.mark.parametrize("writable", [True, False])
def test_kernels_run_from_a_read_only_install(writable, tmp_path):
    shutil.copytree(ROOT / "prefilter", tmp_path / "prefilter", ignore=shutil.ignore_patterns("__pycache__"))
    # A file in a directory's place stops even root from writing there.
    for blocked in ("prefilter/kernels/__pycache__", *([] if writable else ["cache"])):
        (tmp_path / blocked).touch()
    code = "import numpy, prefilter.kernels.threads as t; assert t.allocate_like(numpy.zeros(3)).ctypes.data % 64 == 0"
    environment = {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | environment, check=True)
    assert bool(list(tmp_path.glob("cache/**/*.nbi"))) == writable
