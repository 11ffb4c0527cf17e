"""Reuses the oracle of the last Keras model attacked, so that repeated calls do not probe and trace it again."""

import copy
import math
from typing import Any

import keras
import numpy as np

from attacks.oracle import Oracle, QueryCounter
from attacks.outputs import Classifier
from prefilter import backend
from prefilter.keras_internals import flatten_layers

# The layers of these packages depend only on their own attributes and weights.
_STATELESS_PACKAGES = ("keras", "bfnet", "halftone", "prefilter")
_last_entry: tuple[Any, Oracle, bool] | None = None


def get_oracle(classifier: Classifier | Oracle, images: np.ndarray, batch_size: int | None, passes: float) -> Oracle:
    """The first call for a model may run it eagerly. From the second on, it is compiled."""
    global _last_entry
    if isinstance(classifier, Oracle):
        return classifier
    if (attributes := _list_attributes(classifier)) is None:
        return Oracle(classifier, images, batch_size, passes)
    key, entry = (attributes, images.shape, batch_size, backend.has_accelerator()), _last_entry
    is_repeated = entry is not None and entry[0] == key
    if entry is None or not (is_repeated and entry[2]):
        oracle = Oracle(classifier, images, batch_size, math.inf if is_repeated else passes)
        # An oracle that recovered logits from probabilities chose them by the weights, which may change.
        entry = _last_entry = key, oracle, oracle.is_compiled and oracle.is_direct
    view = copy.copy(entry[1])
    view.counter, view.sample = QueryCounter(), images[: view.batch_size]
    return view


def _list_attributes(classifier: Any) -> list[Any] | None:
    """Returns what a trace of the classifier depends on, or None if that is not known."""
    layers = flatten_layers(classifier)
    if not layers or any(
        type(layer).__module__.partition(".")[0] not in _STATELESS_PACKAGES or isinstance(layer, keras.layers.Lambda)
        for layer in layers
    ):
        return None
    values = [value for layer in layers for name, value in vars(layer).items() if not name.startswith("_")]
    if any(
        callable(value) and getattr(value, "__module__", "keras").partition(".")[0] not in _STATELESS_PACKAGES
        for value in values
    ):
        return None
    # Holding the objects keeps their ids unique.
    return [
        _Identity(value) if not isinstance(value, int | float | str | None) else value for value in (*layers, *values)
    ]


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value, self.items = value, list(map(id, value)) if isinstance(value, list) else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value and self.items == other.items
