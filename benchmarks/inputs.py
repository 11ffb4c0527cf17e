"""The real data and the trained models that benchmarks use."""

import os
from pathlib import Path

import numpy as np

from defenselab.data.images import find_images, read_image


def get_data_path(name: str) -> Path:
    return Path(os.environ["DEFENSELAB_DATA"], name)


def get_run_path(name: str) -> str:
    return str(Path(os.environ.get("DEFENSELAB_RUNS", "runs/reproduce"), name))


def read_photos(count: int) -> np.ndarray:
    """uint8, evenly spaced through the directory."""
    paths = find_images(get_data_path("photos"))
    return np.stack([read_image(path) for path in paths[:: len(paths) // count][:count]])
