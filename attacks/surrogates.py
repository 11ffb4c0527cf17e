"""Finds the layers of a Keras model that mask its gradient, and builds surrogate models without them."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from attacks.outputs import Classifier, select_output
from prefilter import backend, random
from prefilter.backend import Tensor
from prefilter.keras_internals import VariableScope, flatten_layers, run_graph, use_inference_mode
from prefilter.layer import Filter


def bpda(transform: Classifier, surrogate: Classifier | None = None) -> Classifier:
    """Returns `transform` with the gradient of `surrogate`, or of the identity (Athalye et al. 2018)."""

    def call(images: Tensor) -> Tensor:
        output = ops.cast(transform(ops.stop_gradient(images)), "float32")
        return backend.straight_through(output, surrogate(images) if surrogate else images)

    return call


def build_surrogates(classifier: Classifier, images: np.ndarray) -> dict[str, Classifier]:
    """Returns whichever of these surrogates can be built:

    - "bpda": masking layers keep their output, and pass the gradient straight through.
    - "transfer": masking layers and filters are removed.

    In both, operations after the logits that preserve the predicted class are removed.
    """
    batch = ops.convert_to_tensor(images)
    with VariableScope(reseed=random.create_seed), use_inference_mode():
        output_shape = tuple(select_output(classifier(batch)).shape)
        for model in _find_models(classifier):
            try:
                masking, removable = _find_masking_layers(model, batch, output_shape)
            except (ValueError, TypeError):  # An inner model that does not accept these images.
                continue
            surrogates: dict[str, Classifier] = {}
            filters = {id(layer) for layer in flatten_layers(model) if isinstance(layer, Filter)}
            if masking - filters or removable:
                surrogates["bpda"] = _apply_bpda(model, masking, removable)
            if masking or filters or model is not classifier:
                surrogates["transfer"] = _apply_bpda(model, set(), masking | removable | filters)
            if surrogates:
                return surrogates
    return {}


def build_relaxed_model(classifier: Classifier) -> Classifier | None:
    """Returns the model with each layer that has a `relaxed` method replaced by it, or None if no layer has one."""

    def visit(operation: Any, apply: Classifier, inputs: Tensor) -> Tensor:
        return getattr(operation, "relaxed", apply)(inputs)

    for model in _find_models(classifier):
        if any(hasattr(layer, "relaxed") for layer in flatten_layers(model)):
            return functools.partial(run_graph, model, visit)
    return None


def _find_models(classifier: Any) -> Iterator[keras.Model]:
    """Yields the Keras models that the classifier is or refers to, outermost first."""
    if isinstance(classifier, functools.partial):
        references = [classifier.func, *classifier.args, *classifier.keywords.values()]
    elif inspect.isfunction(classifier):
        closure = inspect.getclosurevars(classifier)
        references = [*closure.nonlocals.values(), *closure.globals.values(), *(classifier.__defaults__ or ())]
    else:
        owner = getattr(classifier, "__self__", classifier)
        references = [owner] if isinstance(owner, keras.Layer) else list(getattr(owner, "__dict__", {}).values())
    for reference in references:
        yield from (layer for layer in flatten_layers(reference) if isinstance(layer, keras.Model))


def _find_masking_layers(
    model: keras.Model, images: Tensor, output_shape: tuple[int, ...]
) -> tuple[set[int], set[int]]:
    """Returns the ids of the operations that mask the gradient, and of those that a surrogate should omit."""
    masking: set[int] = set()
    casts: set[int] = set()
    postprocessing: set[int] = set()

    def visit(operation: Any, apply: Classifier, inputs: Tensor) -> Tensor:
        outputs = apply(inputs)
        keeps_shape = tuple(outputs.shape) == tuple(inputs.shape)
        is_transform = keeps_shape and not getattr(operation, "trainable_weights", None)
        if is_transform and tuple(outputs.shape) == output_shape and _preserves_classes(inputs, outputs):
            postprocessing.add(id(operation))
            return outputs
        postprocessing.clear()
        if keeps_shape and not all(keras.backend.is_float_dtype(tensor.dtype) for tensor in (inputs, outputs)):
            casts.add(id(operation))
        elif is_transform and not isinstance(operation, keras.layers.ReLU) and _is_gradient_masked(apply, inputs):
            masking.add(id(operation))
        return outputs

    if tuple(run_graph(model, visit, images).shape) != output_shape:
        raise ValueError("The model's output shape differs from the classifier's.")
    return masking, casts | postprocessing


def _preserves_classes(inputs: Tensor, outputs: Tensor) -> bool:
    """Whether each row's highest input is still highest, or tied for highest, in `outputs`."""
    scores, classes = np.asarray(ops.cast(outputs, "float32")), np.asarray(ops.argmax(inputs, axis=1))
    return bool((scores[np.arange(len(scores)), classes] == scores.max(axis=1)).all())


def _is_gradient_masked(apply: Classifier, inputs: Tensor) -> bool:
    """Whether a finite difference along the gradient disagrees with the gradient."""
    weights, center = random.sample_normal(inputs.shape, random.create_seed(0)), ops.cast(inputs, "float32")

    def compute_output(values: Tensor) -> Tensor:
        return ops.cast(apply(ops.cast(values, inputs.dtype)), "float32")

    try:
        gradient = backend.value_and_grad(lambda x: (weights * compute_output(x), ()), center)[1]
    except backend.NO_GRADIENT_ERRORS:
        return True
    step = 0.01 * (ops.std(center) + 1e-6) * ops.sign(gradient)
    difference = compute_output(center + step) - compute_output(center - step)
    expected, actual = float(ops.sum(2 * gradient * step)), float(ops.sum(weights * difference))
    is_discontinuous = float(ops.mean(difference**2)) > 10 * float(ops.mean((2 * step) ** 2) * ops.mean(gradient**2))
    return is_discontinuous or not 0.5 * expected < actual < 2 * expected


def _apply_bpda(model: keras.Model, straight_through_ids: set[int], removed_ids: set[int]) -> Classifier:
    def visit(operation: Any, apply: Classifier, inputs: Tensor) -> Tensor:
        if id(operation) in removed_ids:
            return inputs
        if id(operation) in straight_through_ids:
            return backend.straight_through(ops.cast(apply(ops.stop_gradient(inputs)), inputs.dtype), inputs)
        return apply(inputs)

    return functools.partial(run_graph, model, visit)
