"""Opening a source and reading all of it. Ours checks the data too."""

from collections.abc import Iterator

import keras
import numpy as np

from benchmarks import inputs
from benchmarks.timing import TIMING_COLUMNS, compare_with_peers
from defenselab.config import DataConfig
from defenselab.data import sources
from defenselab.data.images import ResizeAndCenterCrop


def measure_rows() -> Iterator[list[str]]:
    photos, archive = str(inputs.get_data_path("photos")), str(inputs.get_data_path("cifar10.npz"))
    yield ["Source", *TIMING_COLUMNS]
    by_directory = {
        "ours": lambda: sources.load_test(DataConfig(dataset=photos), transform=ResizeAndCenterCrop(224, 224)).read(),
        "Keras": lambda: list(keras.utils.image_dataset_from_directory(photos, image_size=(224, 224), verbose=False)),
    }
    yield ["A directory of 500 photos, to 224×224", *compare_with_peers(by_directory)]
    by_archive = {
        "ours": lambda: sources.load_train(DataConfig(dataset=archive)).read(),
        "NumPy": lambda: np.load(archive)["x_train"],
    }
    yield ["An `.npz` of 50,000 images", *compare_with_peers(by_archive)]
