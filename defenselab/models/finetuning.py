"""Copies a Keras model for training: with a new head, frozen layers or synchronized batch norm."""

from collections.abc import Sequence
from typing import Any

import keras

import halftone
from defenselab.defenses.preprocessor import find_preprocessor, find_vote
from defenselab.models.networks import LayerFactory
from prefilter.errors import InputError
from prefilter.keras_internals import flatten_layers


def remove_defense(model: keras.Model) -> keras.Model:
    """Returns the network behind a defense that `DefenseSpec.apply` put in front of it."""
    if vote := find_vote(model):
        return vote.network
    if not isinstance(model, keras.Sequential) or model.layers[0] is not find_preprocessor(model):
        return model
    layers = [layer for layer in model.layers[1:] if not isinstance(layer, halftone.Vote)]
    return keras.Sequential([keras.Input(model.input_shape[1:]), *layers])


def _find_head(model: keras.Layer) -> keras.Layer | None:
    for layer in reversed(model.layers if isinstance(model, keras.Model) else []):
        if isinstance(layer, keras.layers.Dense):
            return layer
        if layer.weights:
            return _find_head(layer)
    return None


def copy_model(
    model: keras.Model, freeze_backbone: bool, image_shape: Sequence[int], class_count: int, create: LayerFactory
) -> keras.Model:
    """The head, the last Dense layer, is replaced if it has another number of units than `class_count`."""
    head, copies = _find_head(model), dict[int, tuple[keras.Layer, keras.Layer]]()
    if freeze_backbone and head is None:
        raise InputError("`freeze_backbone` needs a model that ends in a Dense layer.")

    def copy_layer(layer: Any) -> Any:
        if not isinstance(layer, keras.Layer) or isinstance(layer, keras.layers.Lambda):
            return layer
        if head is not None and layer is head and layer.units != class_count:
            return create(keras.layers.Dense, class_count, dtype="float32", name=layer.name)
        config = layer.get_config() | ({"trainable": layer is head} if freeze_backbone else {})
        if isinstance(layer, keras.layers.BatchNormalization):
            config["synchronized"] = create.synchronized
        return copies.setdefault(id(layer), (layer, type(layer).from_config(config)))[1]

    if hasattr(model, "inputs"):
        copy = keras.models.clone_model(model, clone_function=copy_layer, recursive=True)
    else:  # A subclassed model can only be rebuilt from its config.
        copy = keras.models.clone_model(model)
        copies[id(model)] = model, copy
    # The network of an ordered dither takes blocks, which are fewer than the image's pixels.
    own_shape = model.inputs[0].shape[1:] if hasattr(model, "inputs") else image_shape
    copy(keras.ops.zeros((1, *(own or size for own, size in zip(own_shape, image_shape, strict=True)))), training=False)
    for layer, layer_copy in copies.values():
        if layer.built:
            for variable, value in zip(layer_copy.weights, layer.weights, strict=True):
                variable.assign(value.numpy())
    if freeze_backbone and not hasattr(model, "inputs"):
        for layer in flatten_layers(copy)[1:]:
            layer.trainable = layer is _find_head(copy) or isinstance(layer, keras.Model)
    return copy
