import keras
import numpy as np
import pytest
import references
from keras import ops
from reference_models import create_random_images

import bfnet
from bfnet import lattice
from defenselab.data.images import find_images, read_image
from prefilter import backend

pytestmark = pytest.mark.both_backends


def filter_with_kernel(images, space, color):
    return bfnet.bilateral_filter(images, 1, space, color, method="lattice")


def filter_with_ops(images, space, color):
    return lattice.forward(ops.convert_to_tensor(images), ops.stack([space, color], axis=1))


def generic(shape):
    """No pixel lies on the face of a simplex, as black ones do."""
    images = np.random.default_rng(1).uniform(0.2, 0.8, (2, *shape)).astype(np.float32)
    return [images, np.float32([1.3, 3.1]), np.float32([0.21, 0.13])]


def expected(images, space, color):
    return np.stack([references.lattice(*each) for each in zip(images, space, color, strict=True)])


@pytest.mark.parametrize("implementation", [filter_with_kernel, filter_with_ops])
@pytest.mark.parametrize("shape", [(7, 9, 3), (9, 6, 1)])
def test_values_and_gradients_match_the_papers_construction(implementation, shape):
    rng, point = np.random.default_rng(0), generic(shape)
    weights = rng.normal(size=point[0].shape).astype(np.float32)

    def weighted(point):
        filtered = implementation(*point)
        return weights * filtered, filtered

    filtered, gradients = backend.compile(lambda p: backend.value_and_grad(weighted, p))(point)
    np.testing.assert_allclose(filtered, expected(*point), atol=5e-5)
    for index, gradient in enumerate(gradients):
        direction = rng.normal(size=point[index].shape)
        up, down = ([p + s * direction if i == index else p for i, p in enumerate(point)] for s in (1e-7, -1e-7))
        slope = (weights * (expected(*up) - expected(*down))).sum() / 2e-7
        assert abs((np.asarray(gradient) * direction).sum() - slope) <= 1e-3 * np.linalg.norm(gradient)


@pytest.mark.parametrize("shape", [(40, 50, 3), (1, 4000, 1)])
def test_both_implementations_agree_on_extreme_inputs(shape):
    point = [create_random_images(3, shape), np.float32([2, 16, 1e-6]), np.float32([0.1, 0.5, 1e-6])]
    filtered = filter_with_kernel(*point)
    np.testing.assert_allclose(backend.compile(lambda p: filter_with_ops(*p))(point), filtered, atol=1e-5)
    np.testing.assert_allclose(filtered[2], point[0][2], atol=1e-3)
    assert filtered.min() >= 0 and filtered.max() <= 1


@pytest.mark.parametrize("space, color", [(3, 0.1), (3, 0.25), (16, 0.1), (16, 0.25)])
def test_it_is_within_40_db_of_the_direct_filter_on_photos(space, color, real_data):
    photos = np.stack([read_image(path) for path in find_images(real_data / "photos")[::125]])
    error = filter_with_kernel(photos, space, color) - bfnet.bilateral_filter(photos, 6 * space + 1, space, color)
    assert -10 * np.log10((error**2).mean(axis=(1, 2, 3))).max() > 40


def test_the_layer_trains_and_saves(tmp_path):
    layer, images = bfnet.BilateralFilter(1, 2.0, 0.5, "lattice", trainable=True), create_random_images(4)
    model = keras.Sequential([keras.Input((8, 8, 3)), layer])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.train_on_batch(images, images)
    assert layer.sigma_range < 0.5
    model.save(tmp_path / "model.keras")
    filtered = keras.saving.load_model(tmp_path / "model.keras")(images)
    np.testing.assert_allclose(filtered, model(images), atol=1e-6)
    assert np.abs(filtered - bfnet.bilateral_filter(images, 1, 2.0, 0.5)).max() > 0.1
