"""The declaration of a table."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from defenselab.config import TrainConfig
from defenselab.registries import DefenseSpec, create_defense
from defenselab.report.statistics import compute_wilson_interval

_NO_FILTER = create_defense("none")


class Estimate(NamedTuple):
    """A value with its 95% interval for the choice of images.

    Attributes:
        outcomes: For a paired test, whether each image counted towards the value, as 0s and 1s.
        sample: The hash of those images.
    """

    value: float
    low: float
    high: float
    images: int
    outcomes: str | None = None
    sample: str | None = None

    @classmethod
    def from_outcomes(cls, outcomes: np.ndarray, sample: str) -> "Estimate":
        estimate = cls.from_count(int(outcomes.sum()), len(outcomes))
        return estimate._replace(outcomes="".join(map(str, outcomes.astype(int))), sample=sample)

    @classmethod
    def from_count(cls, count: int, images: int) -> "Estimate":
        if not images:
            raise SkippedExperiment("The attack fooled no image.")
        low, high = compute_wilson_interval(count, images)
        return cls(100 * count / images, 100 * low, 100 * high, images)

    @classmethod
    def from_values(cls, values: np.ndarray) -> "Estimate":
        """Of values that cannot be negative, so Student's interval is cut at zero."""
        if len(values) < 2:
            raise SkippedExperiment("Fewer than two images gave a value.")
        mean = float(values.mean())
        half = float(stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values)))
        return cls(mean, max(mean - half, 0.0), mean + half, len(values))


class SkippedExperiment(Exception):
    """A cell has no value, for a reason that should not stop the others."""


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """A model, and how it is tested.

    Attributes:
        name: Its run's directory, or a pretrained model's name.
        data: "mnist", "cifar10" or "imagenet".
        training: None for a pretrained model. Its `dataset` is filled in from `data`.
        defense: Goes in front of the finished model.
    """

    name: str
    data: str
    image_count: int
    training: TrainConfig | None = None
    defense: DefenseSpec = _NO_FILTER
    effort: str = "standard"

    @property
    def size_description(self) -> str:
        config, parts = self.training, [f"{self.image_count:,} images"]
        if config and config.defense.name != "adaptive":
            length = f"{config.steps_per_epoch} steps" if config.steps_per_epoch else f"{config.epochs} epochs"
            parts.append(f"{config.model}, {length}" + f" of PGD-{config.attack_steps}" * bool(config.attack_steps))
        return "; ".join(parts + ["quick audit"] * (self.effort == "quick"))


class Measurement(NamedTuple):
    """A method of `ExperimentRunner`, and its arguments after the spec."""

    method: str
    arguments: tuple[Any, ...] = ()


class Cell(NamedTuple):
    """Without a spec, it is not run at this scale."""

    row: str
    column: str
    published: float | None
    spec: ModelSpec | None
    reproduced: Measurement | None
    audited: Measurement | None = None


class Claim(NamedTuple):
    """That `more` exceeds `less`. Each is a number, or (row, column, "reproduced" or "audited").

    Attributes:
        needs_full_scale: A short training run cannot tell.
    """

    text: str
    more: tuple[str, str, str] | float
    less: tuple[str, str, str] | float
    needs_full_scale: bool = False


class Table(NamedTuple):
    """`cells(full)` lists the cells at the full or the small scale."""

    title: str
    note: str
    cells: Callable[[bool], Iterable[Cell]]
    claims: tuple[Claim, ...] = ()
    number_format: str = ".1f"
    intervals: bool = False
