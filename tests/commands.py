"""Runs the commands on a small data set that a network learns in seconds."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from defenselab.cli.main import main

ROOT = Path(__file__).parent.parent


def create_blobs(count, seed):
    """Three classes of 12×12 images, each brighter in its own channel."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    tint = np.eye(3)[labels][:, None, None] * rng.uniform(10, 70, (count, 1, 1, 1))
    return (rng.uniform(40, 140, (count, 12, 12, 3)) + tint).astype(np.uint8), labels


def write_blobs_npz(path):
    (x_train, y_train), (x_test, y_test) = create_blobs(300, 0), create_blobs(30, 1)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return path


def format_flags(**values):
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def format_train_flags(dataset, run_dir, **more):
    defaults = {"model": "mnist_cnn", "epochs": 2, "batch_size": 16, "attack_steps": 2}
    return format_flags(dataset=dataset, run_dir=run_dir, **defaults | more)


def train(dataset, run_dir, **more):
    return main(["train", *format_train_flags(dataset, run_dir, **more)])


def evaluate(model, output_dir, *extra, **more):
    assert main(["eval", *extra, *format_flags(model=model, output_dir=output_dir, **more)]) == 0
    return json.loads((output_dir / "report.json").read_text())


def start(script, arguments, **environment):
    command = [sys.executable, str(ROOT / script), *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | environment, text=True, **pipes)


@contextlib.contextmanager
def run_process(script, arguments, **environment):
    """Kills the process on exit. A shell's background job ignores SIGINT, so the child gets the default handler."""
    command = [sys.executable, str(ROOT / script), *arguments]
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | environment, text=True, **pipes) as process:
        signal.signal(signal.SIGINT, previous_handler)
        try:
            yield process
        finally:
            process.kill()


def wait_for_checkpoint(run_directory, *processes):
    while not list(run_directory.glob("checkpoint-*")):
        for process in processes:
            assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def write_class_directories(root, count):
    for index, (image, label) in enumerate(zip(*create_blobs(count, 0), strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / f"{label}/{index}.png")
    return root
