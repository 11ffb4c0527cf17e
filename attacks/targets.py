"""Ranks wrong classes by their estimated distance, which their logits alone do not give."""

import numpy as np

from attacks import losses
from attacks.inputs import AttackInputs
from attacks.oracle import Oracle, Query
from attacks.threats import Threat
from prefilter import random

_PROBE_COUNT = 24


def rank_targets(
    model: Oracle, inputs: AttackInputs, threat: Threat, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Linearizes the model at each clean image, for up to `count` wrong classes.

    Returns those classes, nearest first, and the optimal input for the nearest. Both are exact for a linear model.
    """
    classes = _shortlist_classes(model, inputs, threat, count, seed)
    progress, best_images = np.empty(classes.shape, np.float32), inputs.images.copy()
    for indices, size in model.iterate_batches(len(inputs)):
        images, labels, unpadded = inputs.images[indices], inputs.labels[indices], indices[:size]
        for rank, targets in enumerate(classes[indices].T):
            result = model.compute_loss_and_gradient(
                losses.Loss("gap"), Query(images, labels, targets), random.create_seed(seed)
            )
            gradient = np.asarray(result.gradient)
            optimum = np.asarray(threat.maximize_linear(images, gradient))
            gain = (gradient * (optimum - images)).sum(axis=(1, 2, 3))
            # The fraction of the logit gap that the budget closes.
            progress[unpadded, rank] = np.nan_to_num(gain / np.maximum(-np.asarray(result.loss), 1e-30))[:size]
            is_nearest = progress[unpadded, : rank + 1].argmax(axis=1) == rank
            best_images[unpadded[is_nearest]] = optimum[:size][is_nearest]
    return np.take_along_axis(classes, np.argsort(-progress, axis=1, kind="stable"), axis=1), best_images


def _shortlist_classes(model: Oracle, inputs: AttackInputs, threat: Threat, count: int, seed: int) -> np.ndarray:
    """Of more than `count` classes, keeps those with the highest logits and the smallest gaps in units of their slope.

    A few random probes estimate the slopes of all classes at once.
    """
    by_logit = inputs.rank_wrong_classes(count)
    if count >= model.class_count - 1:
        return by_logit
    rows = np.arange(len(inputs))[:, None]
    gaps = inputs.logits[rows, inputs.labels[:, None]] - inputs.logits
    squared_changes = np.full_like(gaps, 1e-30)
    for probe in range(_PROBE_COUNT):
        logits = model.compute_logits(np.asarray(threat.sample_start(inputs.images, random.create_seed(seed, probe))))
        squared_changes += (logits[rows, inputs.labels[:, None]] - logits - gaps) ** 2
    distances = gaps / np.sqrt(squared_changes)
    distances[rows, by_logit[:, : count // 3]], distances[rows, inputs.labels[:, None]] = -np.inf, np.nan
    return np.argsort(distances, axis=1, kind="stable")[:, :count].astype(np.int32)
