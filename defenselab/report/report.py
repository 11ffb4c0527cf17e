"""What an evaluation found, and its stored form."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from defenselab.report.document import Document
from defenselab.storage import files
from prefilter.errors import InputError

FORMAT_VERSION = 3


@dataclasses.dataclass(frozen=True)
class AttackRow:
    """
    Attributes:
        fooled: How many of the attacked images some input of this attack broke, in its own threat.
        newly_broken: How many of those were not yet broken, and within the report's threat.
        accuracy_so_far: The worst case over this and all earlier attacks.
        accuracy_alone: Under this attack's output alone, if it ran on every image.
        distances: For a minimum-norm attack, over the images that the model classified correctly.
    """

    name: str
    kind: str
    engine: str
    settings: Any
    attacked: int
    fooled: int
    newly_broken: int
    accuracy_so_far: float
    accuracy_alone: float | None
    forward_passes: int
    backward_passes: int
    seconds: float
    distances: dict[str, float | None] | None


@dataclasses.dataclass(frozen=True)
class UnawareRow:
    """Counts of images, under one attack on the network without its filter.

    Attributes:
        top1: Correct without the filter; `filtered_top1` is with it.
        fooled: Those whose class the attack changed, without the filter.
        recovered: Those of the fooled that the filter gives their clean class again, correct or not.
        defeated: Those of the fooled that the filter gives any class but the attacker's.
    """

    name: str
    images: int
    top1: int
    top5: int
    filtered_top1: int
    filtered_top5: int
    fooled: int
    recovered: int
    defeated: int


@dataclasses.dataclass(frozen=True)
class CurvePoint:
    eps: float
    accuracy: float
    images: int
    audited: bool = False


@dataclasses.dataclass(frozen=True)
class Example:
    """`pictures` are PNG files in base64."""

    label: str
    prediction: str
    attack: str
    pictures: dict[str, str]


@dataclasses.dataclass
class Report(Document):
    """Accuracies are fractions.

    Attributes:
        robust_accuracy: The fraction of images that have no known adversarial example: an upper bound on
            robustness. None if no attack was asked for, or the attacker was unaware.
        certified_accuracy: For a model with a certificate in the threat's norm, the fraction of images that provably
            have none: a lower bound. Otherwise None.
        interval: The 95% Wilson interval of `robust_accuracy`, for the sampling of images alone.
        paper: The paper's attack and the accuracy at its last iterate.
        warning_codes: A stable code for each of `warnings`.
        images: Lists with one entry per image.
    """

    clean_accuracy: float
    robust_accuracy: float | None
    interval: list[float] | None
    clean_top5_accuracy: float
    paper: dict[str, Any] | None
    warnings: list[str]
    warning_codes: list[str]
    notes: list[str]
    threat: dict[str, Any]
    model: dict[str, Any]
    settings: dict[str, Any]
    versions: dict[str, str]
    attacks: list[AttackRow] = dataclasses.field(repr=False)
    curve: list[CurvePoint] = dataclasses.field(repr=False)
    images: dict[str, Any] = dataclasses.field(repr=False)
    gallery: list[Example] = dataclasses.field(repr=False)
    unaware: list[UnawareRow] = dataclasses.field(repr=False)
    certified_accuracy: float | None = None
    # The arrays or the file behind `get_adversarial_examples`. It is not stored.
    adversarial_source: dict[str, np.ndarray] | Path | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def count(self) -> int:
        return len(self.images["id"])

    @property
    def masking(self) -> bool:
        return any(code.startswith("masking") for code in self.warning_codes)

    @property
    def inconclusive(self) -> bool:
        """Whether the audit's self-check failed, so that `robust_accuracy` may be far too high."""
        return any(code.startswith("inconclusive") for code in self.warning_codes)

    @property
    def queries(self) -> int:
        return sum(row.forward_passes for row in self.attacks)

    @property
    def audited(self) -> bool:
        return self.settings["attacks"] is None

    def get_adversarial_examples(self) -> dict[str, np.ndarray]:
        """Returns the float32 examples as "x", with their labels "y", image "ids" and the model's "predictions"."""
        if isinstance(self.adversarial_source, dict):
            return self.adversarial_source
        if self.adversarial_source is None or not self.adversarial_source.exists():
            raise InputError("This report's adversarial examples were not saved. Evaluate with `save_adversarial`.")
        with np.load(self.adversarial_source) as arrays:
            return dict(arrays)

    def to_html(self) -> str:
        """Returns a self-contained page."""
        from defenselab.report import page

        return page.render_report(self)

    def _to_json(self) -> dict[str, Any]:
        content = dataclasses.asdict(dataclasses.replace(self, adversarial_source=None))
        del content["adversarial_source"]
        return {"format_version": FORMAT_VERSION, **content, "queries": self.queries, "inconclusive": self.inconclusive}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Reads the JSON file at `path`, of this or any earlier format version."""
        stored = files.read_versioned_json(Path(path), FORMAT_VERSION)
        if stored["format_version"] < 3:
            is_masking = (warning.startswith("Sign of gradient masking") for warning in stored["warnings"])
            stored = {"unaware": [], "warning_codes": ["masking" if each else "other" for each in is_masking], **stored}
        row_classes = {"attacks": AttackRow, "curve": CurvePoint, "gallery": Example, "unaware": UnawareRow}
        stored |= {name: [row_class(**row) for row in stored[name]] for name, row_class in row_classes.items()}
        stored["adversarial_source"] = Path(path).with_name("adversarial.npz")
        return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls) if field.name in stored})
