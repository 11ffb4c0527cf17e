"""`predict_bytes` must see exactly the pixels that an audit sees."""

import functools
import io

import cv2
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from defenselab.data import images
from defenselab.serving import decoding

TRANSFORMS = [images.ResizeAndCenterCrop(16, 24, 3, 0.875), images.ResizeAndCenterCrop(12, 12, 1)]


@functools.cache
def trace_decoder(transform):
    return tf.function(lambda data: decoding.decode_image(data, transform), [tf.TensorSpec((), tf.string)])


def encode_noise(mode, image_format, size=(37, 21), **options):
    noise = Image.fromarray(np.random.default_rng(size).integers(0, 256, (*size, 4), np.uint8))
    image = Image.frombytes(mode, noise.size, noise.tobytes()) if mode in ("CMYK", "I;16") else noise.convert(mode)
    image.save(stream := io.BytesIO(), image_format, **options)
    return stream.getvalue()


def assert_same_pixels(data):
    for transform in TRANSFORMS:
        expected = transform(images.decode_image(data, transform.channels, "test"))
        np.testing.assert_array_equal(trace_decoder(transform)(data), expected)


@settings(max_examples=100)
@given(st.integers(1, 300), st.integers(1, 300))
def test_upscaling_and_downscaling_are_bit_exact(height, width):
    assert_same_pixels(encode_noise("RGB", "PNG", (height, width)))


@pytest.mark.parametrize("size", [(37, 21), (12, 12)])
@pytest.mark.parametrize(
    "mode, image_format",
    [*((mode, "PNG") for mode in ("1", "L", "LA", "P", "RGBA", "I;16")), *((m, "JPEG") for m in ("L", "RGB", "CMYK"))],
)
def test_color_modes_are_bit_exact(mode, image_format, size):
    assert_same_pixels(encode_noise(mode, image_format, size))


@pytest.mark.parametrize("options", [{}, {"transparency": 1}, {"transparency": b"\x40\x80"}])
@pytest.mark.parametrize("bits", [2, 8])
def test_palettes_are_bit_exact(bits, options):
    image = Image.open(io.BytesIO(encode_noise("RGB", "PNG"))).quantize(4)
    image.save(stream := io.BytesIO(), "PNG", bits=bits, **options)
    assert_same_pixels(stream.getvalue())


def test_16_bit_color_is_bit_exact():
    noise = np.random.default_rng(0).integers(0, 2**16, (20, 30, 4), np.uint16)
    assert_same_pixels(cv2.imencode(".png", noise)[1].tobytes())


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("image_format, byte_order", [("JPEG", "<"), ("JPEG", ">"), ("PNG", ">")])
def test_exif_orientation_is_applied(orientation, image_format, byte_order):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = byte_order, "camera", orientation
    assert_same_pixels(encode_noise("RGB", image_format, exif=exif))


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_an_oversized_image_is_refused_by_its_header(image_format):
    data, side = bytearray(encode_noise("L", image_format)), 13_000
    start, field_size = (16, 4) if image_format == "PNG" else (data.index(b"\xff\xc0") + 5, 2)
    data[start : start + 2 * field_size] = side.to_bytes(field_size) * 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="at most 134217728 pixels"):
        trace_decoder(TRANSFORMS[0])(bytes(data))


@pytest.mark.parametrize("data", [b"", b"text", encode_noise("P", "GIF")], ids=["empty", "text", "GIF"])
def test_other_formats_are_refused(data):
    with pytest.raises(tf.errors.InvalidArgumentError, match="PNG or JPEG"):
        trace_decoder(TRANSFORMS[0])(data)
