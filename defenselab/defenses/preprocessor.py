"""Finds the defense in a model."""

from typing import Any

import keras
import numpy as np
from keras import ops

import halftone
from prefilter.backend import Tensor
from prefilter.keras_internals import flatten_layers
from prefilter.layer import Filter


def find_preprocessor(model: object) -> keras.Layer | None:
    return next((layer for layer in flatten_layers(model) if isinstance(layer, Filter | halftone.Dithers)), None)


def find_vote(model: Any) -> halftone.OrderedDitherVote | None:
    """Returns the ordered dither's vote if that is the whole model. Any other layer would void its certificate."""
    while type(model) is keras.Sequential and len(model.layers) == 1:
        model = model.layers[0]
    return model if type(model) is halftone.OrderedDitherVote else None


def find_certified_vote(model: object) -> halftone.OrderedDitherVote | None:
    """Also requires what the proof assumes: that the network's output depends on one dithered image alone."""
    if (vote := find_vote(model)) is None:
        return None
    blocks = np.random.default_rng(0).random((4, *vote.grid_shape), np.float32)
    first, second = (
        np.asarray(vote.classify_blocks(ops.convert_to_tensor(batch)))[:2]
        for batch in (blocks, np.concatenate([blocks[:2], blocks[2:] / 4]))
    )
    return vote if np.allclose(first, second, rtol=1e-5, atol=0) else None


def add_noise(images: Tensor, noise: Tensor, has_filter: bool) -> Tensor:
    """A filter is defined on [0, 1], so clipping is the first step of a filtered model. No other model gets it."""
    return ops.clip(images + noise, 0.0, 1.0) if has_filter else images + noise
