"""The public functions and layers on float32 noise. OpenCV's bilateral window is a disc, with 13 taps to our 25 at
K 5, and it takes no 4-channel image. Pillow is given each 8-bit plane ready-made. "Gradient" is a forward and
backward pass."""

import functools
import io
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from keras import ops
from PIL import Image

import bfnet
import halftone
from benchmarks.timing import TIMING_COLUMNS, Runners, compare_with_peers
from prefilter import backend, comparisons, jpeg

SMALL, LARGE = (128, 32, 32, 3), (32, 299, 299, 3)
SHAPES = [SMALL, LARGE, (1280, 28, 28, 1), (1, 32, 32, 3), (1, 299, 299, 3), (1, 1, 4000, 3), (1, 3000, 4000, 3)]
SHAPES += [(1, 3000, 4000, 1), (8, 200, 200, 4)]
SIGMAS = (1.5, 0.1)


def prepare_forward_and_backward(images: np.ndarray) -> Callable[[], object]:
    tensor = ops.convert_to_tensor(images)
    return lambda: backend.value_and_grad(lambda x: (bfnet.bilateral_filter(x, 5, *SIGMAS), ()), tensor)


def _bilateral(images: np.ndarray, size: int = 5) -> Runners:
    ours = {"ours": lambda: bfnet.bilateral_filter(images, size, *SIGMAS)}
    if images.shape[3] == 4:
        return {**ours, "Kornia": _kornia(images, False)}
    return {**ours, "OpenCV": lambda: [cv2.bilateralFilter(image, size, *SIGMAS[::-1]) for image in images]}


def _kornia(images: np.ndarray, gradient: bool) -> Callable[[], object]:
    import kornia
    import torch

    tensor = torch.tensor(images).permute(0, 3, 1, 2).contiguous().requires_grad_(gradient)

    def run() -> object:
        filtered = kornia.filters.bilateral_blur(tensor, 5, SIGMAS[1], (SIGMAS[0],) * 2, color_distance_type="l2")
        return filtered.sum().backward() if gradient else filtered

    return run


def _gradient(images: np.ndarray) -> Runners:
    return {"ours": prepare_forward_and_backward(images), "Kornia": _kornia(images, True)}


def _halftone(images: np.ndarray) -> Runners:
    planes = [Image.fromarray(np.uint8(255 * image[..., c])) for image in images for c in range(images.shape[3])]
    return {"ours": lambda: halftone.floyd_steinberg(images), "Pillow": lambda: [p.convert("1") for p in planes]}


def _comparison(name: str, images: np.ndarray) -> Runners:
    def by_pillow(image: np.ndarray) -> np.ndarray:
        Image.fromarray(np.uint8(255 * image)).save(file := io.BytesIO(), "JPEG", quality=30)
        return np.asarray(Image.open(file)) / np.float32(255)

    peers: dict[str, tuple[Callable[[], Any], str, Callable[[np.ndarray], Any]]] = {
        "gaussian": (comparisons.GaussianBlur, "OpenCV", lambda image: cv2.GaussianBlur(image, (5, 5), 1.5)),
        "mean": (comparisons.MeanFilter, "OpenCV", lambda image: cv2.blur(image, (3, 3))),
        "bit_depth": (comparisons.BitDepth, "NumPy", np.round),
        "jpeg": (jpeg.JPEG, "Pillow", by_pillow),
    }
    layer, peer, each = peers[name]
    compiled, tensor = backend.compile(layer()), ops.convert_to_tensor(images)
    return {"ours": lambda: compiled(tensor), peer: lambda: [each(image) for image in images]}


def measure_rows() -> Iterator[list[str]]:
    comparisons: list[tuple[str, Callable[[np.ndarray], Runners], list[tuple[int, int, int, int]]]] = [
        ("bilateral, K 5", _bilateral, SHAPES),
        *((f"bilateral, K {k}", functools.partial(_bilateral, size=k), [(4, 299, 299, 3)]) for k in (3, 9, 31)),
        ("bilateral, K 5, gradient", _gradient, [SMALL, (8, 299, 299, 3), (1, 32, 32, 3)]),
        ("halftone", _halftone, SHAPES),
        *((n, functools.partial(_comparison, n), [SMALL]) for n in ("gaussian", "mean", "bit_depth", "jpeg")),
    ]
    yield ["Filter", "Batch", *TIMING_COLUMNS]
    for title, runners, shapes in comparisons:
        for shape in shapes:
            images = np.random.default_rng(0).random(shape, np.float32)
            yield [title, "×".join(map(str, shape)), *compare_with_peers(runners(images))]
    memory = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True, check=True).stdout
    yield ["bilateral, K 5, gradient: extra memory", "×".join(map(str, LARGE)), f"{memory.strip()} inputs", "", ""]


def _extra_memory() -> float:
    """The peak growth of this process over one forward and backward pass, in inputs. Linux only."""

    def kilobytes(name: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])

    images = np.random.default_rng(0).random(LARGE, np.float32)
    prepare_forward_and_backward(images[:2, :40])()
    run = prepare_forward_and_backward(images)
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    run()
    return (kilobytes("VmHWM") - before) * 1024 / images.nbytes


if __name__ == "__main__":
    print(f"{_extra_memory():.1f}")
