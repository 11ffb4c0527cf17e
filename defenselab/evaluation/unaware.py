"""The effect of a filter on examples that were made without knowledge of it. This does not measure robustness."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attacks import Oracle
from defenselab.evaluation.runner import AttackRunner, Chunk
from defenselab.evaluation.state import Stage, classify
from defenselab.report.report import UnawareRow
from defenselab.storage.cache import Arrays

BFNET_ATTACKS = ("fgsm", "pgd", "mim", "cw", "deepfool", "lbfgs")


class Predictions(NamedTuple):
    """A model's classes for some images, and whether each label is among its top five."""

    classes: np.ndarray
    top5: np.ndarray


def count_outcomes(
    name: str, labels: np.ndarray, clean: np.ndarray, unfiltered: Predictions, filtered: Predictions
) -> UnawareRow:
    """`clean` is the network's class for each clean image. The other predictions are for the attacked images."""
    is_fooled = unfiltered.classes != clean
    return UnawareRow(
        name=name,
        images=len(labels),
        top1=int((unfiltered.classes == labels).sum()),
        top5=int(unfiltered.top5.sum()),
        filtered_top1=int((filtered.classes == labels).sum()),
        filtered_top5=int(filtered.top5.sum()),
        fooled=int(is_fooled.sum()),
        recovered=int((is_fooled & (filtered.classes == clean)).sum()),
        defeated=int((is_fooled & (filtered.classes != unfiltered.classes)).sum()),
    )


def run_unaware_attacks(runner: AttackRunner, network: Oracle, stages: Sequence[Stage]) -> list[UnawareRow]:
    """Attacks `network`, and evaluates the results on the runner's filtered model too."""

    def measure(chunk: Chunk) -> Arrays:
        logits = chunk.inputs.logits, network.compute_logits(chunk.images), runner.model.compute_logits(chunk.images)
        outcomes = [classify(each, chunk.inputs.labels) for each in logits]
        return {key: np.stack([outcome[key] for outcome in outcomes], axis=1) for key in ("predictions", "top5")}

    rows = []
    for stage in stages:
        arrays = dataclasses.replace(runner, model=network).run(f"unaware {stage.name}", stage.attack, measure)
        clean, unfiltered, filtered = map(Predictions, arrays["predictions"].T, arrays["top5"].T)
        rows.append(count_outcomes(stage.name, runner.labels, clean.classes, unfiltered, filtered))
    return rows
