"""The base of gradient-free attacks: propose a perturbation, and accept it unless the loss decreases."""

import abc
import dataclasses
from typing import NamedTuple

import numpy as np
from keras import ops

from attacks import losses
from attacks.base import FixedBudgetAttack, check_minimums
from attacks.candidates import BestCandidates, select_per_example
from attacks.inputs import AttackInputs
from attacks.iterative import Batch, IterativeAttack, SearchState
from attacks.oracle import LossAndGradient, Oracle
from attacks.threats import expand_to_images
from prefilter.backend import Tensor


class _Variables(NamedTuple):
    proposed: Tensor
    accepted: Tensor
    accepted_loss: Tensor


@dataclasses.dataclass(frozen=True)
class ScoreBasedAttack(IterativeAttack[_Variables], FixedBudgetAttack):
    """A subclass chooses how to represent a perturbation, as a tensor of the images' shape.

    Attributes:
        queries: The most queries per image.
        together: When there are too few images to fill a batch, each evaluates up to this many proposals at
            once and accepts the best. That makes the same number of queries in fewer passes.
    """

    queries: int = 5000
    targeted: bool = dataclasses.field(default=False, kw_only=True)
    together: int = dataclasses.field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        check_minimums(self, queries=1, together=1)

    @property
    def loss_function(self) -> None:
        return None

    @abc.abstractmethod
    def init_perturbation(self, batch: Batch, seed: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def propose_perturbation(self, state: SearchState, perturbation: Tensor, seed: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def apply_perturbation(self, images: Tensor, perturbation: Tensor) -> Tensor: ...

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        """An image's copies are adjacent in the batch, and enter and leave it together."""
        max_copies = min(self.together, max(2 * model.batch_size // len(inputs), 1))
        copy_count = next(n for n in range(max_copies, 0, -1) if model.batch_size % n == self.queries % n == 0)
        attack = dataclasses.replace(self, together=copy_count)
        best = IterativeAttack.search(attack, model, inputs.select(np.arange(len(inputs)).repeat(copy_count)), seed)
        indices = np.asarray(attack._find_best_copies(best.margins))[::copy_count]
        return BestCandidates(*(array[indices] for array in best))

    def _find_best_copies(self, values: Tensor) -> Tensor:
        """Returns, for each row, the index of the highest value among its image's copies."""
        groups = ops.reshape(values, (-1, self.together))
        first_indices = ops.arange(ops.shape(groups)[0], dtype="int32") * self.together
        return ops.repeat(first_indices + ops.cast(ops.argmax(groups, axis=1), "int32"), self.together)

    def score_candidates(self, state: SearchState[_Variables], logits: Tensor) -> tuple[BestCandidates, Tensor]:
        scored, has_succeeded = super().score_candidates(state, logits)
        return scored, ops.take(has_succeeded, self._find_best_copies(ops.cast(has_succeeded, "float32")))

    def init_state(self, batch: Batch, seed: Tensor) -> tuple[Tensor, _Variables]:
        proposed = self.init_perturbation(batch, seed)
        return self.apply_perturbation(batch.images, proposed), _Variables(proposed, proposed, batch.fill(-np.inf))

    def update_state(
        self, state: SearchState[_Variables], result: LossAndGradient, seed: Tensor
    ) -> tuple[Tensor, _Variables, Tensor]:
        # A targeted margin ignores all other classes but one, so the smooth loss works better there.
        loss_function = losses.Loss("ce" if self.targeted else "margin", self.targeted)
        loss = loss_function(result.logits, state.batch.labels, state.batch.targets)
        proposed, accepted, accepted_loss = state.variables
        # Accepting ties lets the search cross the plateaus of a model with quantized outputs.
        accepted, loss = select_per_example(loss >= accepted_loss, (proposed, loss), (accepted, accepted_loss))
        if self.together > 1:
            accepted, loss = (ops.take(tensor, self._find_best_copies(loss), axis=0) for tensor in (accepted, loss))
        proposed = self.propose_perturbation(state, accepted, seed)
        is_exhausted = (state.step + 1) * self.together >= self.queries
        return self.apply_perturbation(state.batch.images, proposed), _Variables(proposed, accepted, loss), is_exhausted


def create_interval_mask(size: int, axis: int, length: Tensor, position: Tensor) -> Tensor:
    """Returns a mask of `length` consecutive indices along an image axis, at a relative `position` in [0, 1)."""
    start = expand_to_images(ops.floor(position * (size - length + 1)))
    indices = ops.reshape(ops.arange(size, dtype="float32"), [size if a == axis else 1 for a in range(4)])
    return (indices >= start) & (indices < start + expand_to_images(length))
