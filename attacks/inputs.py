"""The images to attack, with their labels."""

import dataclasses
from typing import Any, Self

import numpy as np

from prefilter.errors import InputError


@dataclasses.dataclass(frozen=True)
class AttackInputs:
    """
    Attributes:
        targets: Each image's target class; its label if there is none.
        logits: The model's logits on the clean images.
        targeted: Whether only the target class counts as success.
        start_images: Where the search begins, if not from its own random start.
    """

    images: np.ndarray
    labels: np.ndarray
    targets: np.ndarray
    logits: np.ndarray
    targeted: bool = False
    start_images: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.images)

    def select(self, indices: np.ndarray) -> Self:
        arrays = {name: value[indices] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return dataclasses.replace(self, **arrays)

    def is_adversarial(self, predictions: np.ndarray) -> np.ndarray:
        return predictions == self.targets if self.targeted else predictions != self.labels

    def rank_wrong_classes(self, count: int) -> np.ndarray:
        """Returns each image's `count` wrong classes with the highest clean logits, highest first."""
        scores = np.nan_to_num(self.logits, neginf=-1e30)
        scores[np.arange(len(self)), self.labels] = -np.inf
        return np.argsort(-scores, axis=1, kind="stable")[:, : min(count, scores.shape[1] - 1)].astype(np.int32)


def to_class_indices(labels: Any, count: int, class_count: int | None = None, name: str = "labels") -> np.ndarray:
    """Returns int32 class indices from integers of shape (N,) or (N, 1), or from one-hot rows."""
    array = np.asarray(labels)
    if array.dtype.kind not in "biuf":
        raise InputError(f"Expected {name} to be class indices. Received dtype {array.dtype}.")
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.shape != (count,):
        raise InputError(
            f"Expected {name} for {count} images, as class indices or one-hot rows. Received shape {array.shape}."
        )
    values = array.astype(np.float64)
    is_valid = (values >= 0) & (values < (class_count or np.iinfo(np.int32).max)) & (values == np.floor(values))
    if not is_valid.all():
        valid_range = f"from 0 to {class_count - 1}, the model's classes" if class_count else "of at least 0"
        raise InputError(f"Expected {name} to be integers {valid_range}. Received {array[~is_valid][0]}.")
    return array.astype(np.int32)
