"""Attacks that choose where, and towards which class, another attack starts."""

import dataclasses

import numpy as np

from attacks.apgd import APGD
from attacks.base import FixedBudgetAttack, check_minimums
from attacks.candidates import BestCandidates, run_restarts
from attacks.inputs import AttackInputs
from attacks.losses import Loss
from attacks.oracle import Oracle, Query
from attacks.targets import rank_targets
from prefilter import random


@dataclasses.dataclass(frozen=True)
class NearestBoundary(FixedBudgetAttack):
    """Tries the optimum of the linearized model, then runs APGD towards each of the nearest classes.

    Attributes:
        steps: APGD's steps for each class.
        rivals: The number of classes to run APGD for. With 0, only the linear optimum is tried.
        shortlist: The number of classes whose distance is estimated, at one gradient each.
    """

    steps: int = 20
    rivals: int = 3
    shortlist: int = 32

    def __post_init__(self) -> None:
        check_minimums(self, steps=1, rivals=0, shortlist=1)

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        classes, optima = rank_targets(model, inputs, self.threat, self.shortlist, seed)
        apgd = APGD(self.threat, self.steps, "margin", rivals=1)

        def search_target(rank: int, indices: np.ndarray) -> BestCandidates:
            if rank == 0:
                return BestCandidates.score(optima, model.compute_logits(optima, seed), inputs)
            selected = dataclasses.replace(inputs.select(indices), targets=classes[indices, rank - 1])
            return apgd.search_once(model, selected, seed * 1009 + rank)

        return run_restarts(inputs, 1 + min(self.rivals, classes.shape[1]), search_target)


@dataclasses.dataclass(frozen=True)
class DiverseRestarts(FixedBudgetAttack):
    """Restarts APGD from points that are far apart in output space (after Tashiro et al. 2020).

    Each start takes a few steps that raise one random logit over another. APGD then targets the raised class.

    Attributes:
        steps: APGD's steps for each restart.
        count: The number of restarts.
    """

    steps: int = 30
    count: int = 4

    def __post_init__(self) -> None:
        check_minimums(self, steps=1, count=1)

    def search(self, model: Oracle, inputs: AttackInputs, seed: int) -> BestCandidates:
        rng, wrong_classes = np.random.default_rng(seed), inputs.rank_wrong_classes(9)

        def restart(restart_index: int, indices: np.ndarray) -> BestCandidates:
            remaining, restart_seed = inputs.select(indices), seed * 1013 + restart_index
            raised = wrong_classes[indices, rng.integers(wrong_classes.shape[1], size=len(indices))]
            lowered = (raised + rng.integers(1, model.class_count, len(indices), np.int32)) % model.class_count
            starts = np.array(self.threat.sample_start(remaining.images, random.create_seed(restart_seed)))
            for batch, size in model.iterate_batches(len(indices)):
                images = starts[batch]
                for _ in range(3):
                    query = Query(images, lowered[batch], raised[batch])
                    gradient = model.compute_loss_and_gradient(
                        Loss("gap"), query, random.create_seed(restart_seed)
                    ).gradient
                    images = self.threat.project(
                        remaining.images[batch], self.threat.take_step(images, gradient, self.threat.radius)
                    )
                starts[batch[:size]] = np.asarray(images)[:size]
            apgd = APGD(self.threat, self.steps, "margin", rivals=restart_index % 2)
            return apgd.search_once(
                model, dataclasses.replace(remaining, targets=raised, start_images=starts), restart_seed
            )

        return run_restarts(inputs, self.count, restart)
