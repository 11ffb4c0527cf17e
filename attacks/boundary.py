"""For minimum-norm attacks: finds the nearest linearized decision boundary, and refines an example towards it."""

from typing import NamedTuple

import numpy as np
from keras import ops

from attacks import losses
from attacks.candidates import BestCandidates
from attacks.inputs import AttackInputs
from attacks.oracle import Oracle, Query
from attacks.threats import L2, PIXEL_AXES, expand_to_images
from prefilter import backend, random
from prefilter.backend import Tensor

_SLOPE_SAFETY_FACTOR = 2.0
_LINE_SEARCH_STEPS = 5


class Boundary(NamedTuple):
    """The smallest `perturbation` that reaches `target_class` in the linearized model, and its L2 `distance`."""

    perturbation: np.ndarray
    distance: np.ndarray
    target_class: np.ndarray


def find_nearest_boundary(
    model: Oracle, inputs: AttackInputs, images: np.ndarray, class_count: int, seed: int, confidence: float = 0.0
) -> Boundary:
    """Linearizes the model at `images`, whose logits are `inputs.logits`, for the target or `class_count` classes.

    A class is skipped if it would not be the nearest even with twice the steepest slope seen so far.
    """
    loss_function = losses.Loss("margin", targeted=True) if inputs.targeted else losses.Loss("gap")
    classes = inputs.targets[:, None] if inputs.targeted else inputs.rank_wrong_classes(class_count)
    nearest = Boundary(np.zeros_like(images), np.full(len(inputs), np.inf, np.float32), classes[:, 0].copy())
    max_slope, all_indices = np.zeros(len(inputs), np.float32), np.arange(len(inputs))
    for targets in classes.T:
        logit_gap = confidence + inputs.logits[all_indices, inputs.labels] - inputs.logits[all_indices, targets]
        required_slope = logit_gap / nearest.distance.clip(1e-30)
        eligible = np.flatnonzero(np.isinf(nearest.distance) | (required_slope < _SLOPE_SAFETY_FACTOR * max_slope))
        for padded_indices, size in model.iterate_batches(len(eligible)):
            indices = eligible[padded_indices]
            query = Query(images[indices], inputs.labels[indices], targets[indices])
            result = model.compute_loss_and_gradient(loss_function, query, random.create_seed(seed, indices[0]))
            solution = _solve_linearized((query.images, result.gradient, confidence - result.loss, result.logits))
            (perturbation, distance, slope), indices = (
                (np.asarray(tensor)[:size] for tensor in solution),
                indices[:size],
            )
            max_slope[indices], is_nearer = np.maximum(max_slope[indices], slope), distance < nearest.distance[indices]
            for array, values in zip(nearest, (perturbation, distance, targets[indices]), strict=True):
                array[indices[is_nearer]] = values[is_nearer]
    return nearest


@backend.compile
def _solve_linearized(batch: tuple[Tensor, Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    images, gradient, logit_gap, logits = batch
    # A pixel at a bound of [0, 1] cannot move past it.
    gradient = ops.where(ops.where(gradient > 0, images < 1, images > 0), gradient, 0.0)
    direction = L2(0).compute_steepest_direction(gradient)
    slope = ops.sum(direction * gradient, PIXEL_AXES)
    distance = (ops.maximum(logit_gap, 0.0) + 2 * losses.compute_margin_tolerance(logits)) / slope
    return direction * expand_to_images(distance), distance, slope


def compute_excess_margin(inputs: AttackInputs, logits: np.ndarray, confidence: float = 0.0) -> np.ndarray:
    """The result is positive where the margin exceeds both `confidence` and the rounding tolerance."""
    margin = losses.compute_margin(logits, inputs.labels, inputs.targets, inputs.targeted)
    return np.asarray(margin - losses.compute_margin_tolerance(logits)) - confidence


def run_line_search(
    model: Oracle, inputs: AttackInputs, images: np.ndarray, seed: int, confidence: float = 0.0
) -> BestCandidates:
    """Moves each adversarial image towards its original by false position. Any other becomes its original."""
    best, logits = BestCandidates.create_empty(inputs), model.compute_logits(images, seed)
    indices = np.flatnonzero(compute_excess_margin(inputs, logits, confidence) > 0)
    if not len(indices):
        return best
    inputs, logits = inputs.select(indices), logits[indices]
    low, high = inputs.images.copy(), images[indices]
    low_margin, high_margin = (compute_excess_margin(inputs, each, confidence) for each in (inputs.logits, logits))
    for _ in range(_LINE_SEARCH_STEPS):
        fraction = np.clip(low_margin / (low_margin - high_margin) + 0.002, 0.3, 0.998)
        middle = np.clip(low + fraction[:, None, None, None] * (high - low), 0, 1)
        middle_logits = model.compute_logits(middle, seed)
        margin = compute_excess_margin(inputs, middle_logits, confidence)
        success = margin > 0
        high[success], high_margin[success], logits[success] = middle[success], margin[success], middle_logits[success]
        low[~success], low_margin[~success] = middle[~success], margin[~success]
    best.update_best(indices, BestCandidates(high, losses.predict_classes(logits), np.ones(len(indices), np.float32)))
    return best
