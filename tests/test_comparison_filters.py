import functools
import io

import cv2
import keras
import numpy as np
import pytest
from keras import ops
from PIL import Image
from reference_models import create_random_images
from scipy import special

from prefilter import backend, comparisons, jpeg


def test_blurs_match_opencv():
    images = create_random_images(1, (9, 11, 3))
    np.testing.assert_allclose(
        comparisons.GaussianBlur()(images)[0], cv2.GaussianBlur(images[0], (5, 5), 1.5), atol=1e-6
    )
    np.testing.assert_allclose(comparisons.MeanFilter()(images)[0], cv2.blur(images[0], (3, 3)), atol=1e-6)


def test_non_local_means_follows_its_definition():
    images = create_random_images(1, (4, 5, 3))
    flat = images.reshape(20, 3).astype(np.float64)
    weights = special.softmax(-((flat[:, None] - flat) ** 2).sum(axis=2) / 0.5**2, axis=1)
    np.testing.assert_allclose(np.reshape(comparisons.NonLocalMeans(0.5)(images), (20, 3)), weights @ flat, atol=1e-5)


def test_one_bit_is_a_threshold():
    images = create_random_images(2)
    np.testing.assert_array_equal(comparisons.BitDepth()(images), images > 0.5)


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 28, 1), (45, 51, 3)])
@pytest.mark.parametrize("quality", [30, 80])
def test_jpeg_follows_libjpeg(shape, quality):
    levels = cv2.resize((create_random_images(1, (9, 9, shape[2]))[0] * 255).astype(np.uint8), shape[1::-1])
    stream = io.BytesIO()
    Image.fromarray(levels).save(stream, "JPEG", quality=quality)
    expected = np.asarray(Image.open(stream), np.float32).reshape(shape)
    ours = np.asarray(jpeg.JPEG(quality)(levels.reshape(1, *shape) / np.float32(255)))[0] * 255
    # libjpeg's integer arithmetic rounds a few coefficients the other way.
    assert np.mean((ours - expected) ** 2) < 0.1 * np.mean((levels.reshape(shape) - expected) ** 2)


@pytest.mark.parametrize("layer", [comparisons.BitDepth(3), jpeg.JPEG(50)])
def test_quantizers_pass_gradients_through_and_serialize(layer):
    images = ops.convert_to_tensor(create_random_images(2))
    np.testing.assert_array_equal(backend.value_and_grad(lambda x: (layer(x), ()), images)[1], 1)
    again = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    np.testing.assert_array_equal(again(images), layer(images))


@pytest.mark.parametrize("shape", [(3, 1, 2, 1), (2, 9, 11, 3), (2, 300, 200, 4)])
def test_the_blur_kernel_matches_the_operations_and_their_gradient(shape):
    images, taps = create_random_images(shape[0], shape[1:]), np.array([1.0, 2, 3, 4, 3, 2, 1])
    blur_with_ops = functools.partial(comparisons._blur_with_ops, weights=(taps / 16).tolist())
    np.testing.assert_allclose(comparisons.apply_separable_blur(images, taps), blur_with_ops(images), atol=1e-6)
    tensor = ops.convert_to_tensor(images)
    # `_differentiate` is what a user's own tape does: it does not announce the gradient.
    actual, expected = (
        backend._differentiate(lambda x, blur=blur: (blur(x) ** 2, ()), tensor)[1]
        for blur in (functools.partial(comparisons.apply_separable_blur, taps=taps), blur_with_ops)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)
