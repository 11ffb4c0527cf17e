"""The best input that a search has tried for each image."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from attacks import losses
from attacks.inputs import AttackInputs
from attacks.threats import expand_to_images
from prefilter.backend import Tensor


class BestCandidates(NamedTuple):
    """One row per image, as tensors inside a search and as NumPy arrays between searches.

    Attributes:
        predictions: The class that the model gave `images`.
        margins: Higher is better for the attack, and positive is a success.
    """

    images: Tensor
    predictions: Tensor
    margins: Tensor

    @classmethod
    def create_empty(cls, inputs: AttackInputs) -> "BestCandidates":
        return cls(
            inputs.images.copy(),
            inputs.logits.argmax(axis=1).astype(np.int32),
            np.full(len(inputs), -np.inf, np.float32),
        )

    @classmethod
    def score(cls, images: Tensor, logits: Tensor, inputs: Any, targeted: bool = False) -> "BestCandidates":
        """Scores `images` by their `logits`, against the `labels` and `targets` of `inputs`."""
        margins = losses.compute_margin(logits, inputs.labels, inputs.targets, targeted)
        return cls(images, losses.predict_classes(logits), margins)

    def select_best(self, other: "BestCandidates") -> "BestCandidates":
        return select_per_example(other.margins > self.margins, other, self)

    def update_best(self, indices: np.ndarray, other: "BestCandidates") -> None:
        """Copies in the rows of `other`, a search of `indices`, that have a higher margin."""
        is_better = np.asarray(other.margins) > self.margins[indices]
        for array, other_array in zip(self, other, strict=True):
            array[indices[is_better]] = np.asarray(other_array)[is_better]


def select_per_example(mask: Tensor, if_true: Any, if_false: Any) -> Any:
    """Applies `where` to two trees whose leaves hold one value or one image per example."""

    def select(first: Tensor, second: Tensor) -> Tensor:
        return ops.where(expand_to_images(mask) if len(first.shape) == 4 else mask, first, second)

    return tree.map_structure(select, if_true, if_false)


def run_restarts(
    inputs: AttackInputs, count: int, search: Callable[[int, np.ndarray], BestCandidates]
) -> BestCandidates:
    """Calls `search(restart_index, indices)` up to `count` times, on the examples not yet broken."""
    best = BestCandidates.create_empty(inputs)
    for restart_index in range(count):
        indices = np.flatnonzero(~(best.margins > 0))
        if len(indices):
            best.update_best(indices, search(restart_index, indices))
    return best
