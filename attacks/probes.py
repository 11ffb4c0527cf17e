"""The coordinates in which a black-box attack probes an image."""

import math
from collections.abc import Sequence

import numpy as np

MAX_PROBE_DIMENSION = 4096


def assign_tiles(image_shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """Returns each pixel value's coordinate index, flattened. A large image is divided into square tiles.

    The grid's offset is random, so that repeated estimates do not all lie in one subspace.
    """
    height, width, channels = image_shape
    side = math.ceil(math.sqrt(math.prod(image_shape) / MAX_PROBE_DIMENSION))
    rows, columns = ((np.arange(size) + rng.integers(side)) // side for size in (height, width))
    return (((rows[:, None] * (columns[-1] + 1) + columns) * channels)[..., None] + np.arange(channels)).ravel()
