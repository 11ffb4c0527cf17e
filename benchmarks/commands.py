"""Whole processes, start-up included. The peer of `filter` is a loop over OpenCV's read, filter and write. Ours starts
by importing numba, and `eval` and `export` by importing TensorFlow. A first call compiles its kernel, which is then
cached on disk."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import inputs
from benchmarks.timing import TIMING_COLUMNS, compare_with_peers, format_number, time_call
from defenselab.data.images import find_images

_OURS = "import sys; from defenselab.cli.main import main; sys.exit(main())"
_OPENCV = """import cv2, pathlib, sys
source = pathlib.Path(sys.argv[1])
for path in source.rglob("*.png") if source.is_dir() else [source]:
    cv2.imwrite(f"{sys.argv[2]}/{path.name}", cv2.bilateralFilter(cv2.imread(str(path)), 7, 64, 3))"""


def _run(code: str, *arguments: str, cold: bool = False) -> None:
    """OUT in an argument is a new directory."""
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", code, *(argument.replace("OUT", out) for argument in arguments)]
        subprocess.run(
            command, env={**os.environ, **({"NUMBA_CACHE_DIR": cache} if cold else {})}, capture_output=True, check=True
        )


def _time_command(title: str, *arguments: str, cold: bool = False) -> list[str]:
    return [title, format_number(1000 * time_call(lambda: _run(_OURS, *arguments, cold=cold))[0]), "", ""]


def measure_rows() -> Iterator[list[str]]:
    photos: Path = inputs.get_data_path("photos")
    one, model = find_images(photos)[0], f"--model={inputs.get_run_path('cifar10-cifar_cnn-bilateral-pgd')}"
    yield ["Command", *TIMING_COLUMNS]
    for title, source in (("one photo", one), ("500 photos", photos)):
        runners = {
            "ours": functools.partial(_run, _OURS, "filter", f"--input={source}", "--output_dir=OUT"),
            "OpenCV": functools.partial(_run, _OPENCV, str(source), "OUT"),
        }
        yield [f"`filter`, {title}", *compare_with_peers(runners, 0, 1)]
    for flag in ("--method=direct", "--method=lattice", "--defense=halftone"):
        yield _time_command(
            f"`filter {flag}`, first call", "filter", flag, f"--input={one}", "--output_dir=OUT", cold=True
        )
    yield _time_command("`eval --help`", "eval", "--help")
    yield _time_command(
        "`eval --attacks=none`, 10,000 images", "eval", model, "--attacks=none", "--limit=0", "--output_dir=OUT"
    )
    yield _time_command("`export`, with its check", "export", model, "--export_dir=OUT")
