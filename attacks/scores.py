"""Checks a model's scores against its own decisions, and recovers its logits where it returns something else."""

import functools
from typing import NamedTuple

import numpy as np
from keras import ops

from attacks import outputs
from attacks.losses import Loss
from attacks.oracle import Oracle, Query
from prefilter import random
from prefilter.backend import Tensor

# Above this, scores carry only the label.
MAX_SCORE_JUMP = 0.7
_MAX_SEGMENTS = 16
_BISECTION_STEPS = 14
# Positions along a segment, relative to the decision boundary: its two sides, then two points further out.
_OFFSETS = np.array([-1, 1, -(2**11), 2**11]) * 2.0**-_BISECTION_STEPS


class BoundarySamples(NamedTuple):
    """`images` has shape (offset, segment, ...). `classes` holds the classes on the two sides of each boundary."""

    images: np.ndarray
    classes: np.ndarray


def sample_boundaries(model: Oracle, images: np.ndarray, seed: int = 0) -> BoundarySamples:
    """Bisects segments between inputs of different classes, drawn from `images` and from noise."""
    rng = np.random.default_rng(seed)
    starts = np.resize(images[:_MAX_SEGMENTS], (_MAX_SEGMENTS, *images.shape[1:]))
    noise = rng.random(starts.shape, np.float32)
    ends = np.concatenate([starts, noise, np.round(noise), 1 - starts])
    end_classes = model.compute_logits(ends).argmax(axis=1)
    start_classes = end_classes[: len(starts)]
    # The first end of another class, searched from each start's own position, so that the segments differ.
    order = np.concatenate([np.roll(np.arange(len(starts)), -1)[:, None] + k * len(starts) for k in range(4)], axis=1)
    order = np.concatenate([order, np.tile(np.arange(len(ends)), (len(starts), 1))], axis=1)
    differs = end_classes[order] != start_classes[:, None]
    ends, is_valid = ends[order[np.arange(len(starts)), differs.argmax(axis=1)]], differs.any(axis=1)
    starts, ends, start_classes = starts[is_valid], ends[is_valid], start_classes[is_valid]

    def interpolate(fractions: np.ndarray) -> np.ndarray:
        return np.clip(starts + fractions[:, None, None, None] * (ends - starts), 0, 1).astype(np.float32)

    position = np.full(len(starts), 0.5)
    for step in range(2, _BISECTION_STEPS + 1):
        position += (
            np.where(model.compute_logits(interpolate(position)).argmax(axis=1) == start_classes, 1, -1) * 2.0**-step
        )
    samples = np.stack([interpolate(position + offset) for offset in _OFFSETS])
    return BoundarySamples(samples, np.stack([start_classes, model.compute_logits(samples[1]).argmax(axis=1)]))


def measure_score_jump(model: Oracle, samples: BoundarySamples, width: float = 0.0) -> float:
    """Returns how much of the change in the scores across a boundary happens at the boundary itself.

    That is near 0 for logits, and near 1 for scores that carry only the label, whatever is added to them.
    With a `width`, that fraction of the distance between the outer points counts as the boundary.
    """
    if not samples.classes.size:
        return float(
            not np.ptp(model.compute_logits(np.concatenate([model.sample[:1], 1 - model.sample[:1] / 2])), axis=0).any()
        )
    segments, (first, second) = np.arange(samples.classes.shape[1]), samples.classes
    images = samples.images.copy()
    images[:2] += width * (images[2:] - images[:2])
    gaps = [logits[segments, first] - logits[segments, second] for logits in map(model.compute_logits, images)]
    with np.errstate(all="ignore"):
        return float(np.median(np.nan_to_num(np.abs((gaps[0] - gaps[1]) / (gaps[2] - gaps[3])), nan=1.0)))


def recover_logits(model: Oracle, samples: BoundarySamples) -> Oracle:
    """Returns a view of the model that ends at the first intermediate value which determines its decisions.

    That removes any softmax, argmax, rounding or decoy after the logits, however it is written. The value must
    agree with the model on both sides of every sampled boundary.
    """
    if not model.is_compiled or not samples.classes.size:
        return model
    batch = samples.images.reshape(-1, *samples.images.shape[2:])
    compute_scores = outputs.compile_scores(model.scores_function, model.class_count)
    chunks = [
        [scores[:size] for scores in compute_scores(batch[indices])]
        for indices, size in model.iterate_batches(len(batch))
    ]
    decisions, *candidates = (np.concatenate(scores) for scores in zip(*chunks, strict=True))
    # A tie in a rounded output moves a boundary slightly, so the points at the boundary need only be near a tie.
    matches = [
        index for index, scores in enumerate(candidates) if _explains_decisions(scores, decisions.argmax(axis=1))
    ]
    if not matches or (np.array_equal(candidates[matches[-1]], decisions) and matches[-1] == 0):
        return model
    # A custom gradient is attached to a copy of a value that has none, so the first copy with a gradient is used.
    select = functools.partial(outputs.select_scores, model.scores_function, model.class_count)
    copies = [index for index in reversed(matches) if np.array_equal(candidates[index], candidates[matches[-1]])]
    views = [model.with_function(functools.partial(select, index)) for index in copies]
    return next((view for view in views if len(views) == 1 or _has_gradient(view, batch)), views[0])


def _has_gradient(model: Oracle, images: np.ndarray) -> bool:
    indices, _ = next(model.iterate_batches(len(images)))
    labels = model.compute_logits(images[indices]).argmax(axis=1).astype(np.int32)
    result = model.compute_exact_gradient(Loss(), Query(images[indices], labels, labels), random.create_seed(0))
    return bool(np.asarray(result.gradient).any())


def _explains_decisions(scores: np.ndarray, classes: np.ndarray) -> bool:
    deficits = (scores.max(axis=1) - scores[np.arange(len(scores)), classes]).reshape(4, -1)
    sorted_scores = np.sort(scores, axis=1)
    typical_gap = np.median((sorted_scores[:, -1] - sorted_scores[:, -2]).reshape(4, -1)[2:])
    return bool(typical_gap > 0 and deficits.max() <= 0.02 * typical_gap)


def average_over_draws(model: Oracle, draw_count: int) -> Oracle:
    """Returns a view of a random model whose logits are the mean of `draw_count` draws, made in one batch."""

    def compute_mean_logits(images: Tensor) -> Tensor:
        logits = model.logits_function(ops.tile(images, (draw_count, 1, 1, 1)))
        return ops.mean(ops.reshape(logits, (draw_count, -1, model.class_count)), axis=0)

    return model.with_function(compute_mean_logits)
