"""The contract with Keras' private interfaces. A failure here means that a Keras release changed one."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from reference_models import create_random_images

from prefilter import keras_internals, random

pytestmark = pytest.mark.both_backends

IMAGES = ops.convert_to_tensor(create_random_images(20))


def test_inference_mode_disables_augmentation_and_is_restored():
    flip = layers.RandomFlip(seed=0)
    with keras_internals.use_inference_mode():
        np.testing.assert_array_equal(flip(flip(IMAGES)), IMAGES)
    assert not np.array_equal(flip(IMAGES), IMAGES)


def test_run_graph_visits_nested_layers_in_order():
    first, second, visited = layers.Rescaling(2.0), layers.Rescaling(3.0), []
    inner = keras.Sequential([keras.Input((8, 8, 3)), second])
    model = keras.Sequential([keras.Input((8, 8, 3)), first, inner])

    def skip_first(layer, apply, inputs):
        visited.append(layer)
        return inputs if layer is first else apply(inputs)

    np.testing.assert_allclose(keras_internals.run_graph(model, skip_first, IMAGES), 3 * IMAGES)
    assert visited == [first, second] and {model, first, inner, second} <= set(keras_internals.flatten_layers(model))


def test_a_scope_records_assignments_and_reseeds_generators():
    variable, dropout = keras.Variable(1.0), layers.Dropout(0.5)
    with keras_internals.VariableScope() as scope:
        variable.assign(variable + 1)
    assert (float(variable), float(scope.get_updates()[0])) == (1, 2)
    keras_internals.assign_unchecked(variable, scope.get_updates()[0])
    assert float(variable) == 2

    def apply_dropout(seed):
        with keras_internals.VariableScope(reseed=lambda _: random.create_seed(seed)):
            return np.asarray(dropout(IMAGES, training=True)).tobytes()

    assert apply_dropout(0) == apply_dropout(0) != apply_dropout(1)
