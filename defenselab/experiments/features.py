"""How much an attack changes a network's last convolutional features: the halftoning paper's Figures 3 and 4."""

from pathlib import Path

import cv2
import keras
import numpy as np

from attacks import Attack
from defenselab.data.images import encode_png
from defenselab.evaluation.runner import AttackRunner, Chunk
from defenselab.storage import files
from defenselab.storage.cache import Arrays

_SHOWN_COUNT = 8


def compare_features(runner: AttackRunner, attack: Attack, image_path: Path) -> Arrays:
    """Returns, for each image, the mean square of its clean features and of their change, behind any filter.

    `image_path` gets three rows: clean images, attacked ones after the filter, and where the features changed.
    """
    model: keras.Model = runner.model.classifier
    *filters, network = model.layers if isinstance(model, keras.Sequential) else [model]
    last_convolution = [layer for layer in network.layers if isinstance(layer, keras.layers.Conv2D)][-1]
    extractor = keras.Model(network.input, last_convolution.output)

    def measure(chunk: Chunk) -> Arrays:
        batches = [chunk.inputs.images, chunk.images]
        for layer in filters:
            batches = [np.asarray(layer(images)) for images in batches]
        before, after = (np.asarray(extractor(images)) for images in batches)
        maps, magnitude = ((after - before) ** 2).mean(axis=3), (before**2).mean(axis=(1, 2, 3))
        if chunk.indices[0] == 0:
            rows = chunk.inputs.images, batches[1], maps / magnitude.mean()
            _draw_grid(image_path, *(row[:_SHOWN_COUNT] for row in rows))
        return {"magnitude": magnitude, "change": maps.mean(axis=(1, 2))}

    return runner.run(f"features {attack}", attack, measure)


def _draw_grid(path: Path, clean: np.ndarray, attacked: np.ndarray, maps: np.ndarray) -> None:
    """White is a change as large as the features themselves."""
    enlarged = np.stack([cv2.resize(each, clean.shape[2:0:-1], interpolation=cv2.INTER_NEAREST) for each in maps])
    rows = (clean, attacked, np.broadcast_to(np.sqrt(enlarged)[..., None], clean.shape))
    with files.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_png(np.vstack([np.hstack(list(row)) for row in rows])))
