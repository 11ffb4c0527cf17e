"""Recovers the logits of a classifier that returns probabilities."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from keras import ops
from scipy import special

from prefilter import backend, intermediates, keras_internals, random
from prefilter.backend import Tensor
from prefilter.errors import InputError

Classifier: TypeAlias = Callable[[Tensor], Tensor]


def select_output(outputs: Any, key: str | int | None = None) -> Tensor:
    """From a dict, tuple or list, selects `key`, or else "logits", or else the only matrix of floats."""
    if isinstance(outputs, list) and outputs and not hasattr(outputs[0], "shape"):
        outputs = np.asarray(outputs, np.float32)  # Nested lists of numbers.
    if not isinstance(outputs, Mapping | tuple | list):
        if key is not None:
            raise InputError(f"`output_key` is {key!r}, but the model has a single output.")
        return outputs
    names = outputs if isinstance(outputs, Mapping) else getattr(outputs, "_fields", range(len(outputs)))
    values = dict(zip(map(str, names), outputs.values() if isinstance(outputs, Mapping) else outputs, strict=True))
    shapes = {name: tuple(value.shape) for name, value in values.items() if hasattr(value, "shape")}
    matrices = [name for name, shape in shapes.items() if len(shape) == 2 and "float" in str(values[name].dtype)]
    candidates = [str(key)] if key is not None else ["logits"] if "logits" in matrices else matrices or list(shapes)
    if len(candidates) != 1 or candidates[0] not in shapes:
        raise InputError(f"Set `output_key` to the output that holds the class scores. The model returns {shapes}.")
    return values[candidates[0]]


def wrap_torch_module(classifier: Any, output_key: str | int | None = None) -> Classifier:
    """Anything but a PyTorch module is returned unchanged. PyTorch is never imported for that."""
    if "torch" not in sys.modules or not isinstance(classifier, sys.modules["torch"].nn.Module):
        return classifier
    from attacks.torch_adapter import TorchClassifier

    return TorchClassifier(classifier, output_key)


def expand_binary_output(classifier: Classifier, images: np.ndarray) -> Classifier:
    """Turns one output, the probability or the logit of class 1, into two columns."""
    # Far outside the pixel range, a logit leaves [0, 1]. A probability never does.
    probes = np.concatenate([scale * (images[:2] - 0.5) for scale in (1, -30, 30, -1000, 1000)])
    values = np.asarray(call_for_inference(classifier, ops.convert_to_tensor(probes)))
    is_probability = not ((values < 0) | (values > 1)).any()

    def classify(images: Tensor) -> Tensor:
        column = ops.reshape(call_for_inference(classifier, images), (-1, 1))
        return ops.concatenate([1 - column if is_probability else ops.zeros_like(column), column], axis=1)

    return classify


def call_for_inference(classifier: Classifier, images: Tensor) -> Tensor:
    """Returns float32 outputs, with `training=False` as the default of every Keras layer that is called."""
    with keras_internals.use_inference_mode():
        return ops.cast(ops.convert_to_tensor(select_output(classifier(images))), "float32")


def are_probabilities(outputs: np.ndarray) -> bool:
    return bool((outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-2))


def compute_log_probabilities(probabilities: Tensor) -> Tensor:
    """These are logits too, but they have no gradient where a probability has rounded to zero."""
    return ops.log(ops.maximum(probabilities, 1e-37))


def trace_scores(classifier: Classifier, images: Tensor, class_count: int) -> list[Tensor]:
    """Returns the output, then every intermediate value of the same shape, last first. Requires a trace."""
    column_counts = (1, 2) if class_count == 2 else (class_count,)  # A single column may be the logit of class 1.
    matrices = intermediates.trace_matrices(functools.partial(call_for_inference, classifier), images, column_counts)
    scores = [ops.cast(matrix, "float32") for matrix in matrices]
    return [ops.pad(matrix, ((0, 0), (class_count - matrix.shape[1], 0))) for matrix in scores]


def compile_scores(classifier: Classifier, class_count: int) -> Callable[[np.ndarray], list[np.ndarray]]:
    def trace(batch: Tensor) -> list[Tensor]:
        with keras_internals.VariableScope(reseed=random.create_seed):
            return trace_scores(classifier, batch, class_count)

    compiled = backend.compile(trace, exact=True)
    return lambda images: backend.to_numpy(compiled(images))


def select_scores(classifier: Classifier, class_count: int, index: int, images: Tensor) -> Tensor:
    """Returns the intermediate value at `index` in place of the output.

    The index was chosen on a few images. Where the value disagrees with the model's decision, the decided class is
    raised above the others, so that every verdict stays the model's own.
    """
    output, *candidates = trace_scores(classifier, images, class_count)
    scores, is_decided = candidates[index], ops.one_hot(ops.argmax(output, axis=1), class_count)
    agrees = ops.equal(ops.argmax(scores, axis=1), ops.argmax(output, axis=1))[:, None]
    highest = ops.max(scores, axis=1, keepdims=True)
    correction = ops.where(agrees, 0.0, is_decided * (highest - scores + 1e-6 * ops.abs(highest) + 1e-30))
    return scores + ops.stop_gradient(correction + ops.where(ops.isnan(output), output, 0.0))


def remove_softmax(classifier: Classifier, images: np.ndarray, class_count: int) -> Classifier | None:
    """Returns the classifier up to its final softmax, however that is written, or None if it has none."""
    probabilities, *candidates = compile_scores(classifier, class_count)(images)
    errors = np.array([np.abs(special.softmax(logits, axis=1) - probabilities).max() for logits in candidates])
    matches = np.flatnonzero(errors <= min(2 * np.nanmin(errors, initial=1) + 1e-6, 1e-2))
    return functools.partial(select_scores, classifier, class_count, matches[0]) if len(matches) else None
