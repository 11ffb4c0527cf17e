"""The loop for attacks in which each example has its own step counter.

A finished example leaves the batch and a pending one takes its slot, so no pass is spent on an example that is
already broken, and nothing is compiled again.
"""

import abc
import functools
import itertools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from keras import ops, tree

from attacks import losses
from attacks.base import Attack
from attacks.candidates import BestCandidates, select_per_example
from attacks.inputs import AttackInputs
from attacks.oracle import LossAndGradient, Oracle, Query
from prefilter import backend, random
from prefilter.backend import Tensor

V = TypeVar("V")
# The host queues this many steps before it waits for the device. An example may get up to that many extra steps.
_ACCELERATOR_BLOCK_SIZE = 8


class Batch(NamedTuple):
    """`start_images` are valid where `has_start` is true."""

    images: Tensor
    labels: Tensor
    targets: Tensor
    start_images: Tensor
    has_start: Tensor

    def fill(self, value: float) -> Tensor:
        """Returns one float per example."""
        return ops.full(ops.shape(self.labels), value, "float32")

    def get_start(self, default: Tensor) -> Tensor:
        return select_per_example(self.has_start, self.start_images, default)


class SearchState(NamedTuple, Generic[V]):
    """
    Attributes:
        step: The number of queries made for each example.
        candidates: The images of the next query.
        variables: The attack's own per-example tensors.
    """

    batch: Batch
    step: Tensor
    candidates: Tensor
    best: BestCandidates
    variables: V


class IterativeAttack(Attack, Generic[V]):
    """A subclass defines its variables and one step, in `keras.ops`."""

    @property
    @abc.abstractmethod
    def loss_function(self) -> losses.Loss | None:
        """The loss whose gradient the attack uses, or None if it uses only logits."""

    @abc.abstractmethod
    def init_state(self, batch: Batch, seed: Tensor) -> tuple[Tensor, V]:
        """Returns the first candidates and the variables."""

    @abc.abstractmethod
    def update_state(self, state: SearchState[V], result: LossAndGradient, seed: Tensor) -> tuple[Tensor, V, Tensor]:
        """Given the result at `state.candidates`, returns the next ones, the variables, and who has no steps left."""

    def score_candidates(self, state: SearchState[V], logits: Tensor) -> tuple[BestCandidates, Tensor]:
        """Scores `state.candidates`, and returns which examples can stop early."""
        scored = BestCandidates.score(state.candidates, logits, state.batch, self.targeted)
        return scored, scored.margins > losses.compute_margin_tolerance(logits)

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        best, (initialize, refill, take_step) = BestCandidates.create_empty(inputs), _compile_functions(self)
        indices, next_index = next(model.iterate_batches(len(inputs)))
        is_active = np.arange(len(indices)) < next_index
        state = initialize(_get_batch(inputs, indices), random.create_seed(seed))
        block, block_size = list[Tensor](), _ACCELERATOR_BLOCK_SIZE if backend.has_accelerator() else 1
        for step in itertools.count():
            step_seed = random.create_seed(seed, step)
            if self.loss_function is None:
                result: tuple[Tensor, ...] = (model.run_forward(state.candidates, step_seed),)
            else:
                query = Query(state.candidates, state.batch.labels, state.batch.targets)
                result = tuple(model.compute_loss_and_gradient(self.loss_function, query, step_seed))
            state, is_finished = take_step((state, result), step_seed)
            block.append(is_finished)
            if len(block) < block_size:
                continue
            slots, block = np.flatnonzero(np.any(backend.to_numpy(block), axis=0) & is_active), []
            if not len(slots):
                continue
            best.update_best(indices[slots], BestCandidates(*(np.asarray(array)[slots] for array in state.best)))
            refilled, emptied = np.split(slots, [len(inputs) - next_index])
            is_active[emptied] = False
            if not is_active.any():
                break
            if len(refilled):
                indices[refilled] = next_index + np.arange(len(refilled))
                next_index += len(refilled)
                state = refill(
                    (state, _get_batch(inputs, indices), np.isin(np.arange(len(indices)), refilled)), step_seed
                )
            if len(emptied) and backend.supports_dynamic_batch_size():
                state = tree.map_structure(functools.partial(_apply_mask, is_active), state)
                indices, is_active = indices[is_active], is_active[is_active]
        return best


def _apply_mask(mask: np.ndarray, tensor: Tensor) -> Tensor:
    return ops.convert_to_tensor(np.asarray(tensor)[mask])


def _get_batch(inputs: AttackInputs, indices: np.ndarray) -> Batch:
    has_start = inputs.start_images is not None
    arrays = inputs.images, inputs.labels, inputs.targets, inputs.start_images if has_start else inputs.images
    return Batch._make([*(np.asarray(array)[indices] for array in arrays), np.full(len(indices), has_start)])


@functools.lru_cache(64)
def _compile_functions(attack: IterativeAttack) -> tuple[Callable[..., Any], ...]:
    """None of these contains the model, so they serve every classifier."""

    def initialize(batch: Batch, seed: Tensor) -> SearchState:
        candidates, variables = attack.init_state(batch, random.fold_seed(seed, 1_000_001))
        best = BestCandidates(batch.images, batch.labels, batch.fill(-np.inf))
        return SearchState(batch, ops.zeros_like(batch.labels), candidates, best, variables)

    def refill(arguments: tuple[SearchState, Batch, Tensor], seed: Tensor) -> SearchState:
        state, batch, mask = arguments
        return select_per_example(mask, initialize(batch, seed), state)

    def take_step(arguments: tuple[SearchState, tuple[Tensor, ...]], seed: Tensor) -> tuple[SearchState, Tensor]:
        state, result = arguments[0], LossAndGradient._make([*arguments[1], None, None, None][:4])
        scored, has_succeeded = attack.score_candidates(state, result.logits)
        state = state._replace(best=state.best.select_best(scored))
        candidates, variables, is_exhausted = attack.update_state(state, result, random.fold_seed(seed, 1_000_002))
        return state._replace(
            step=state.step + 1, candidates=candidates, variables=variables
        ), has_succeeded | is_exhausted

    return backend.compile(initialize), backend.compile(refill), backend.compile(take_step)
