import concurrent.futures

import keras
import numpy as np
import pytest
import references
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from reference_models import create_random_images

import bfnet
from bfnet import direct as direct_ops
from prefilter import backend
from prefilter.kernels import direct

pytestmark = pytest.mark.both_backends


def filter_with_ops(images, size, space, color):
    sigmas = ops.stack([ops.broadcast_to(ops.cast(s, "float32"), (len(images),)) for s in (space, color)], axis=1)
    return direct_ops.forward(ops.convert_to_tensor(images), sigmas, size // 2)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 12), st.integers(1, 12), st.sampled_from([1, 3, 4])),
    size=st.sampled_from([1, 3, 5, 9]),
    space=st.floats(0.3, 5),
    color=st.floats(0.02, 1),
)
@settings(max_examples=12)
def test_both_implementations_match_float64(shape, size, space, color):
    images = create_random_images(shape[0], shape[1:])
    expected = references.bilateral(images, size, space, color)
    np.testing.assert_allclose(bfnet.bilateral_filter(images, size, space, color), expected, atol=1e-5)
    np.testing.assert_allclose(filter_with_ops(images, size, space, color), expected, atol=1e-5)


@pytest.mark.parametrize("shape, size", [((299, 299, 3), 5), ((1, 4000, 1), 7), ((70, 700, 1), 3), ((40, 40, 3), 31)])
def test_tile_boundaries_match_the_reference(shape, size):
    images, space, color = create_random_images(2, shape), [1.0, 6.0], [0.5, 0.1]
    filtered = bfnet.bilateral_filter(images, size, space, color)
    np.testing.assert_allclose(filtered, references.bilateral(images, size, space, color), atol=1e-5)
    assert filtered.min() >= 0 and filtered.max() <= 1


@pytest.mark.parametrize("implementation", [bfnet.bilateral_filter, filter_with_ops])
@pytest.mark.parametrize("shape", [(2, 3, 3), (40, 330, 1)])
def test_gradients_match_finite_differences(implementation, shape):
    rng = np.random.default_rng(0)
    point = [create_random_images(2, shape), np.float32([1.0, 2.0]), np.float32([0.4, 0.2])]
    weights = rng.normal(size=point[0].shape).astype(np.float32)
    tensors = [ops.convert_to_tensor(part) for part in point]
    gradients = backend.value_and_grad(lambda p: (weights * implementation(p[0], 5, *p[1:]), ()), tensors)[1]
    for index, gradient in enumerate(gradients):
        direction = rng.normal(size=point[index].shape)

        def loss(step, index=index, direction=direction):
            moved = [part + step * direction if i == index else part for i, part in enumerate(point)]
            return (weights * references.bilateral(moved[0], 5, *moved[1:])).sum()

        assert (np.asarray(gradient) * direction).sum() == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-3)


def test_a_large_window_loops_in_a_graph_and_keeps_its_gradient():
    images = create_random_images(2)
    by_loop, filter_with_kernel = (
        backend.compile(lambda x, f=f: backend.value_and_grad(lambda y: (f(y) ** 2, f(y)), x))(images)
        for f in (lambda y: direct_ops.forward(y, ops.ones((2, 2)), 5), lambda y: bfnet.bilateral_filter(y, 11, 1, 1))
    )
    np.testing.assert_allclose(by_loop, filter_with_kernel, atol=1e-5)


def test_the_kernel_runs_only_in_our_own_traces(monkeypatch):
    calls, original, images = [], direct._forward, create_random_images(2)
    monkeypatch.setattr(direct, "_forward", lambda *a, **k: calls.append(1) or original(*a, **k))
    model = keras.Sequential([keras.Input((8, 8, 3)), bfnet.BilateralFilter()])
    theirs = model.predict(images, verbose=0)
    assert not calls
    np.testing.assert_allclose(backend.compile(model)(images), theirs, atol=1e-6)
    assert calls


def test_the_layer_stays_float32_and_saves(tmp_path):
    layer = bfnet.BilateralFilter(3, 0.7, 0.3, dtype="mixed_bfloat16")
    model, images = keras.Sequential([keras.Input((None, None, 3)), layer]), create_random_images(2)
    model.save(tmp_path / "model.keras")
    filtered = keras.saving.load_model(tmp_path / "model.keras").predict(images, verbose=0)
    np.testing.assert_allclose(filtered, references.bilateral(images, 3, 0.7, 0.3), atol=1e-5)
    assert not model.trainable_weights


def test_learned_sigmas_move_and_stay_bounded():
    layer = bfnet.BilateralFilter(3, 1.0, 0.5, trainable=True)
    model, images = keras.Sequential([keras.Input((8, 8, 3)), layer]), create_random_images(4)
    model.compile(keras.optimizers.SGD(1e6), "mse")
    model.train_on_batch(images, images)
    assert (layer.sigma_space, layer.sigma_range) == pytest.approx((0.25, 0.01))


def test_calls_from_several_threads():
    batches = [create_random_images(20, (32, 32, 3), seed) for seed in range(8)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda images: bfnet.bilateral_filter(images, 5, 1.5, 0.3), batches))
    np.testing.assert_array_equal(together, [bfnet.bilateral_filter(images, 5, 1.5, 0.3) for images in batches])


@pytest.mark.parametrize(
    "arguments, message",
    [((4, 1, 1), "odd"), ((257, 1, 1), "255"), ((3, 0, 1), "sigma_space"), ((3, 1, [1, 1, 1]), "each of 2")],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bfnet.bilateral_filter(create_random_images(2), *arguments)
