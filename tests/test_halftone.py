import keras
import numpy as np
import pytest
import references
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from reference_models import build_small_cnn, create_random_images

import halftone
from defenselab.registries import create_defense
from halftone import wavefront
from prefilter import backend, pixels

pytestmark = pytest.mark.both_backends


def assert_all_implementations_match(images):
    expected = references.halftone(images)
    np.testing.assert_array_equal(halftone.floyd_steinberg(images), expected)
    np.testing.assert_array_equal(backend.compile(halftone.floyd_steinberg)(images), expected)
    np.testing.assert_array_equal(backend.compile(wavefront.forward)(images), expected)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3, 4]))
@settings(max_examples=8)
def test_small_images_match_plain_python(count, height, width, channels):
    assert_all_implementations_match(np.random.default_rng(count).random((count, height, width, channels), np.float32))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 400, 1), (400, 1, 3), (299, 299, 3)])
def test_extreme_sizes_match_plain_python(shape):
    assert_all_implementations_match(create_random_images(1, shape))


def test_a_half_is_off_and_the_mean_is_kept():
    bits = halftone.floyd_steinberg(np.full((1, 64, 64, 1), 0.5, np.float32))
    assert bits[0, 0, :4, 0].tolist() == [0, 1, 0, 1]
    assert bits.mean() == pytest.approx(0.5, abs=0.005)


def test_uint8_is_divided_alike_in_numpy_and_in_graphs():
    levels = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)
    np.testing.assert_array_equal(backend.compile(backend.to_float_pixels)(levels), levels.astype(np.float32) / 255)
    np.testing.assert_array_equal(pixels.to_float_images(levels), levels.astype(np.float32) / 255)


def test_the_gradient_passes_straight_through():
    images, weights = ops.convert_to_tensor(create_random_images(2)), create_random_images(2, seed=1)
    gradient = backend.value_and_grad(lambda x: (weights * halftone.Halftone()(x), ()), images)[1]
    np.testing.assert_array_equal(gradient, weights)


def test_the_layer_takes_any_size_under_mixed_precision():
    model = keras.Sequential([keras.Input((None, None, 3)), halftone.Halftone(dtype="mixed_bfloat16")])
    images = create_random_images(2, (5, 7, 3))
    np.testing.assert_array_equal(model.predict(images, verbose=0), references.halftone(images))


def test_the_vote_replaces_a_halftone_and_averages_its_dithers(tmp_path):
    network, images = build_small_cnn(), create_random_images(3)
    trained = create_defense("halftone").apply(network, (8, 8, 3))
    create_defense("halftone_vote", votes=4).apply(trained, (8, 8, 3)).save(tmp_path / "vote.keras")
    voting = keras.saving.load_model(tmp_path / "vote.keras")
    offsets = voting.layers[0].offsets.numpy()
    assert 0 < np.abs(offsets).max() <= 2 / 255
    expected = np.mean([network(references.halftone(images + offset)) for offset in offsets], axis=0)
    np.testing.assert_allclose(voting(images), expected, atol=1e-5)
