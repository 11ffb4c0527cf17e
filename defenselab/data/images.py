"""Decodes, resizes and encodes images. `serving.decoding` reproduces the first two bit for bit in TensorFlow."""

import dataclasses
import io
import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageChops, ImageOps

from prefilter.errors import InputError

# Pillow knows further formats, some of which it reads by starting another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "PPM", "GIF", "AVIF", "JPEG2000")
SUFFIXES = frozenset(
    [
        ".png",
        ".apng",
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".mpo",
        ".webp",
        ".bmp",
        ".tif",
        ".tiff",
        ".ppm",
        ".pgm",
        ".pbm",
        ".pnm",
        ".gif",
        ".avif",
        ".jp2",
        ".j2k",
    ]
)
_UNSUPPORTED_SUFFIXES = frozenset(
    [
        ".heic",
        ".heif",
        ".jxl",
        ".dng",
        ".cr2",
        ".cr3",
        ".nef",
        ".arw",
        ".dcm",
        ".exr",
        ".hdr",
        ".psd",
        ".tga",
        ".pcx",
        ".qoi",
        ".svg",
        ".ico",
    ]
)


@dataclasses.dataclass(frozen=True)
class ResizeAndCenterCrop:
    """Scales an image to cover `(height, width) / crop` and keeps the center, with Pillow's bicubic filter."""

    height: int
    width: int
    channels: int = 3
    crop: float = 1.0

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def compute_crop_size(self, image_size: Any, numpy: Any = np) -> Any:
        """Returns the (height, width) to keep of a float64 `image_size`, using the array module `numpy`."""
        output_size = np.array([self.height, self.width], np.float64)
        scale = numpy.max(output_size / image_size) / self.crop
        # The excess over 0.5 rounds ties up, whatever the last bit of the quotient is.
        return numpy.maximum(numpy.floor(output_size / scale + 0.500001), 1.0)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """An image that already has the output size is returned unchanged."""
        if image.shape[:2] == (self.height, self.width):
            return image
        height, width = self.compute_crop_size(np.array(image.shape[:2], np.float64)).astype(int)
        center = Image.fromarray(crop_center(image if self.channels == 3 else image[..., 0], height, width))
        return np.asarray(center.resize((self.width, self.height), Image.Resampling.BICUBIC)).reshape(self.shape)


def crop_center(image: np.ndarray, height: int, width: int) -> np.ndarray:
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]


def find_images(directory: Path) -> list[Path]:
    """Returns every image file under `directory`, sorted, following links. Hidden entries are skipped."""
    paths = []
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        ancestors = {path.resolve() for path in (Path(parent), *Path(parent).parents)}
        subdirectories[:] = (
            name for name in subdirectories if not is_hidden(name) and Path(parent, name).resolve() not in ancestors
        )
        paths += [Path(parent, name) for name in names if not is_hidden(name)]
    if unsupported := sorted(path for path in paths if path.suffix.lower() in _UNSUPPORTED_SUFFIXES):
        raise InputError(
            f"Cannot read {len(unsupported)} images, such as {unsupported[0]}. Convert them to PNG or JPEG."
        )
    return sorted(path for path in paths if path.suffix.lower() in SUFFIXES)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def read_image(path: Path, channels: int = 3) -> np.ndarray:
    return decode_image(path.read_bytes(), channels, str(path))


def decode_image(data: bytes, channels: int, name: str) -> np.ndarray:
    """Returns uint8 (height, width, channels), with EXIF orientation applied and transparency composited on white."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        ImageOps.exif_transpose(image, in_place=True)
        return np.atleast_3d(np.asarray(_convert_to_opaque_8_bit(image).convert("L" if channels == 1 else "RGB")))
    except Image.DecompressionBombError as error:
        raise InputError(f"Cannot read {name}: it exceeds the limit on pixels. {error}") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"Cannot read {name}: it is truncated, corrupt or in an unsupported format.") from error


def _convert_to_opaque_8_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # `convert` would clip 16-bit values.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "F":
        return Image.fromarray(np.rint(255 * np.asarray(image).clip(0, 1)).astype(np.uint8))
    if image.mode == "CMYK":  # `convert` rounds this product, and TensorFlow's decoder truncates it.
        *colors, black = ImageChops.invert(image).split()
        return Image.merge("RGB", [ImageChops.multiply(color, black) for color in colors])
    if not image.has_transparency_data:
        return image
    foreground, background = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    background.paste(foreground, mask=foreground)
    return background


def encode_png(image: np.ndarray) -> bytes:
    """Encodes one image in [0, 1] with 8 bits: grayscale for one channel, otherwise its first three."""
    levels = np.rint(np.clip(image, 0, 1) * 255).astype(np.uint8)
    bgr = cv2.cvtColor(levels[..., :3], cv2.COLOR_RGB2BGR) if levels.shape[2] >= 3 else levels[..., 0]
    return cv2.imencode(".png", bgr)[1].tobytes()
