"""How releases before 0.4.0 split and identified data. Their runs store no digests, and depend on these exactly."""

import hashlib
import zlib

import cv2
import numpy as np

from defenselab.data.images import ResizeAndCenterCrop, crop_center
from defenselab.data.split import Split


def get_holdout_mask(split: Split) -> np.ndarray:
    """Selects by each file's name, or by each array row's index."""
    keys = (split.files[i] if split.files else str(i) for i in split.ids)
    return np.array([zlib.crc32(ascii(key).encode()) % 5 == 0 for key in keys])


def compute_fingerprint(split: Split, transform: ResizeAndCenterCrop | None) -> str:
    """Hashes every label, every file name and up to 256 evenly spaced images."""
    digest = hashlib.sha256(split.labels.astype("<i4").tobytes())
    digest.update(ascii([split.files[i] for i in split.ids] if split.files else []).encode())
    transform = transform or ResizeAndCenterCrop(*split.shape)
    for image_id in split.ids[:: max(-(-len(split) // 256), 1)]:
        image = (
            _decode_with_opencv(split.read_file(image_id)[0], transform) if split.read_file else split.fetch(image_id)
        )
        digest.update(image.tobytes())
    return digest.hexdigest()


def _decode_with_opencv(data: bytes, transform: ResizeAndCenterCrop) -> np.ndarray:
    mode = cv2.IMREAD_GRAYSCALE if transform.channels == 1 else cv2.IMREAD_COLOR_RGB
    image = cv2.imdecode(np.frombuffer(data, np.uint8), mode) if data else None
    if image is None or image.shape[:2] == transform.shape[:2]:
        return np.zeros(0) if image is None else image
    scale = max(transform.height / image.shape[0], transform.width / image.shape[1]) / transform.crop
    center = crop_center(image, *(max(round(side / scale), 1) for side in transform.shape[:2]))
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return cv2.resize(center, (transform.width, transform.height), interpolation=method)
