"""`method="lattice"` on 299×299 photos, beside OpenCV with a window of ±3σs. The time is for 4 photos. PSNR is against
our direct filter with that window, on 20."""

from collections.abc import Iterator

import cv2
import numpy as np

import bfnet
from benchmarks import inputs
from benchmarks.timing import TIMING_COLUMNS, compare_with_peers


def _measure_row(photos: np.ndarray, space: int, color: float) -> list[str]:
    size, few = 6 * space + 1, photos[:4]
    lattice, direct = (bfnet.bilateral_filter(photos, size, space, color, each) for each in ("lattice", "direct"))
    psnr = -10 * np.log10(((lattice - direct) ** 2).mean(axis=(1, 2, 3)))
    runners = {
        "ours": lambda: bfnet.bilateral_filter(few, size, space, color, "lattice"),
        "OpenCV": lambda: [cv2.bilateralFilter(photo, size, color, space) for photo in few],
    }
    return [str(space), str(color), f"{psnr.mean():.1f}", f"{psnr.min():.1f}", *compare_with_peers(runners)]


def measure_rows() -> Iterator[list[str]]:
    photos = inputs.read_photos(20) / np.float32(255)
    yield ["σs", "σr", "Mean PSNR, dB", "Least", *TIMING_COLUMNS]
    yield from (_measure_row(photos, space, color) for space in (3, 16) for color in (0.1, 0.25))
