"""Attack losses. Each gives one value per image, which the attack maximizes."""

import dataclasses
import math

import numpy as np
from keras import ops

from prefilter import backend
from prefilter.backend import Tensor
from prefilter.errors import InputError

LOSS_NAMES = ("ce", "margin", "dlr", "gap")
_HUGE = 1e30


@dataclasses.dataclass(frozen=True)
class Loss:
    """
    Attributes:
        name: "ce" is `logsumexp(other logits) - true logit`, which has the gradient direction of cross-entropy
            but does not saturate. "margin" is the highest other logit minus the true one. "dlr" is the margin
            divided by the range of the top logits (Croce and Hein 2020). "gap" is the target logit minus the true one.
        targeted: Whether the loss favors the target class, and not any wrong class.
        maximum: The loss is clipped here: κ in Carlini and Wagner's loss.
    """

    name: str = "ce"
    targeted: bool = False
    maximum: float = math.inf

    def __post_init__(self) -> None:
        if self.name not in LOSS_NAMES:
            raise InputError(f"Expected `loss` to be one of {LOSS_NAMES}. Received {self.name!r}.")

    def __call__(self, logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        value = self._compute_unclipped(logits, labels, targets)
        return value if self.maximum == math.inf else ops.minimum(value, self.maximum)

    def _compute_unclipped(self, logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        if self.name == "gap":
            return _split_logits(logits, targets)[0] - _split_logits(logits, labels)[0]
        if self.name == "dlr" and logits.shape[1] >= 3 + self.targeted:
            top = ops.top_k(logits, 3 + self.targeted)[0]
            logit_range = top[:, 0] - ops.mean(top[:, 2:], axis=1)
            return Loss("gap" if self.targeted else "margin")(logits, labels, targets) / (logit_range + 1e-12)
        selected, others = _split_logits(logits, targets if self.targeted else labels)
        best_other = ops.logsumexp(others, axis=1) if self.name == "ce" else ops.max(others, axis=1)
        return selected - best_other if self.targeted else best_other - selected


def _split_logits(logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's logit for its class, and the logits with that one masked out."""
    is_selected = ops.equal(ops.arange(logits.shape[1], dtype="int32"), classes[:, None])
    return ops.sum(ops.where(is_selected, logits, 0.0), axis=1), ops.where(is_selected, -_HUGE, logits)


def compute_margin(logits: Tensor, labels: Tensor, targets: Tensor, targeted: bool) -> Tensor:
    """The margin is positive where the attack has succeeded. NaN logits count as a misclassification."""
    margin = Loss("margin", targeted)(logits, labels, targets)
    return ops.where(ops.any(ops.isnan(logits), axis=1), -_HUGE if targeted else _HUGE, margin)


def compute_margin_tolerance(logits: Tensor) -> Tensor:
    """A margin above this stays positive under the rounding of another batch size, or of TF32."""
    magnitude = ops.max(ops.where(ops.isfinite(logits), ops.abs(logits), 0.0), axis=1)
    return magnitude * (3e-3 if backend.has_accelerator() else 1e-5)


def predict_classes(logits: Tensor) -> Tensor:
    """Returns each row's class, or -1 where a logit is NaN."""
    return ops.where(ops.any(ops.isnan(logits), axis=1), -1, ops.cast(ops.argmax(logits, axis=1), "int32"))


def is_in_top_five(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return (np.argsort(-logits, axis=1, kind="stable")[:, :5] == labels[:, None]).any(axis=1)


def predict_array_classes(logits: np.ndarray) -> np.ndarray:
    """`predict_classes` for a host loop that makes many small queries."""
    return np.where(np.isnan(logits).any(axis=1), -1, logits.argmax(axis=1)).astype(np.int32)
