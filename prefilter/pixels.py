"""The pixel contract: images are float32, NHWC, in [0, 1]."""

from typing import Any

import numpy as np

from prefilter.errors import InputError

# Graph optimizers turn `x / 255` into `x * (1 / 255)`. The two differ in the last bit, which
# changes a halftone, so graphs look their values up here.
UNIT_VALUES = np.arange(256, dtype=np.float32) / np.float32(255)

_BITS_OF_ONE = np.float32(1).view(np.uint32)


def to_float_images(images: Any) -> np.ndarray:
    """Returns a batch as contiguous float32 in [0, 1]. uint8 is divided by 255."""
    array = np.asarray(images)
    if array.ndim != 4 or 0 in array.shape[1:]:
        raise InputError(f"Expected images of shape (batch, height, width, channels). Received {array.shape}.")
    if array.dtype == np.uint8:
        return np.divide(array, np.float32(255), dtype=np.float32, order="C")
    array = np.ascontiguousarray(array, dtype=np.float32)
    # Read as unsigned integers, negative numbers and NaN lie above 1.0, so one pass validates a batch.
    if np.maximum.reduce(array.view(np.uint32), None, initial=0) > _BITS_OF_ONE:
        low, high = array.min(), array.max()
        if not (low >= 0 and high <= 1):
            raise InputError(f"Expected uint8 pixels or floats in [0, 1]. Received the range [{low:.7g}, {high:.7g}].")
    return array
