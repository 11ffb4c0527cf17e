"""Applies a filter to image files."""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from defenselab.data.images import encode_png, find_images, read_image
from defenselab.registries import DefenseSpec
from defenselab.storage import files
from prefilter import pixels
from prefilter.errors import InputError


def filter_files(inputs: Sequence[Path], output_dir: Path, defense: DefenseSpec, side_by_side: bool = False) -> int:
    """Writes a PNG for each image, in the input's directory layout, and returns their number. No file is replaced."""
    sources = _map_outputs_to_sources(inputs, output_dir)
    get_filter, filter_lock = functools.lru_cache(8)(defense.build_array_filter), threading.Lock()

    def filter_file(output_path: Path, source_path: Path) -> None:
        image = pixels.to_float_images(read_image(source_path)[None])
        with filter_lock:
            filtered = np.asarray(get_filter(image.shape[1:])(image))[0]
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with files.write_atomically(output_path) as temporary_path:
            temporary_path.write_bytes(encode_png(np.hstack([image[0], filtered]) if side_by_side else filtered))

    # The filter has its own threads. These overlap it with decoding, encoding and disk access.
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(filter_file, sources, sources.values())
        return sum(1 for _ in tqdm(results, total=len(sources), unit="image", disable=None, leave=False))


def _map_outputs_to_sources(inputs: Sequence[Path], output_dir: Path) -> dict[Path, Path]:
    """Every collision is found before anything is written."""
    sources: dict[Path, Path] = {}
    for path in inputs:
        root, images = (path, find_images(path)) if path.is_dir() else (path.parent, [path])
        if not images or not path.exists():
            raise InputError(f"Found no image at {path}.")
        for image in images:
            output_path = output_dir / image.relative_to(root).with_suffix(".png")
            if output_path.exists():
                raise InputError(f"{output_path} exists already. Choose another `output_dir`.")
            if sources.setdefault(output_path, image) != image:
                raise InputError(f"{sources[output_path]} and {image} would both become {output_path}.")
    return sources
