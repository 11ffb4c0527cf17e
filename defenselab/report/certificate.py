"""What a certification proved, and its stored form."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from defenselab.report.document import Document
from defenselab.report.statistics import compute_wilson_interval
from defenselab.storage import files
from defenselab.storage.hashes import to_json_value
from prefilter.errors import InputError

FORMAT_VERSION = 1
_ARRAY_NAMES = ("radii", "predictions", "labels", "ids")


@dataclasses.dataclass(eq=False)
class Certificate(Document):
    """The arrays have one entry per image.

    Attributes:
        method: "ordered_dither" or "gaussian".
        norm: "l1" or "l2". Radii are on the [0, 1] scale.
        guarantee: Exactly what a radius means.
        max_radius: No radius can exceed this.
        radii: Negative for an image that is misclassified, or on which the model abstains.
        predictions: The certified classifier's classes; -1 is an abstention.
        ids: Each image's index in the data that was given.
    """

    method: str
    norm: str
    guarantee: str = dataclasses.field(repr=False)
    max_radius: float
    radii: np.ndarray = dataclasses.field(repr=False)
    predictions: np.ndarray = dataclasses.field(repr=False)
    labels: np.ndarray = dataclasses.field(repr=False)
    ids: np.ndarray = dataclasses.field(repr=False)
    files: list[str] | None = dataclasses.field(repr=False)
    model: dict[str, Any]
    settings: dict[str, Any]
    versions: dict[str, str] = dataclasses.field(repr=False)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def clean_accuracy(self) -> float:
        return self.get_accuracy(0)

    def get_accuracy(self, radius: float) -> float:
        """Returns the fraction of images that are classified correctly under every perturbation within `radius`."""
        if not radius >= 0:
            raise InputError(f"Expected a `radius` of at least 0. Received {radius}.")
        return float(np.mean(self.radii >= radius))

    def get_interval(self, radius: float) -> list[float]:
        """Returns the 95% Wilson interval of the accuracy at `radius`, for the sampling of images alone."""
        return compute_wilson_interval(round(self.get_accuracy(radius) * len(self.radii)), len(self.radii))

    def select_radii(self) -> list[float]:
        """Returns round radii from 0 to `max_radius` or just above, for a table or an axis."""
        magnitude = 10.0 ** math.floor(math.log10(self.max_radius / 8))
        step = next(factor * magnitude for factor in (1, 2, 2.5, 5, 10) if 8 * factor * magnitude >= self.max_radius)
        return [round(index * step, 12) for index in range(math.ceil(self.max_radius / step - 1e-9) + 1)]

    def to_html(self) -> str:
        """Returns a self-contained page."""
        from defenselab.report import page

        return page.render_certificate(self)

    def _to_json(self) -> dict[str, Any]:
        curve = [{"radius": radius, "accuracy": self.get_accuracy(radius)} for radius in self.select_radii()]
        summary = {"format_version": FORMAT_VERSION, "clean_accuracy": self.clean_accuracy, "curve": curve}
        return summary | to_json_value(vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Certificate":
        """Reads the JSON file at `path`."""
        stored = files.read_versioned_json(Path(path), FORMAT_VERSION)
        if not stored.keys() >= cls.__dataclass_fields__.keys():
            raise InputError(f"{path} is not a certificate.")
        arrays: dict[str, Any] = {name: np.array(stored[name]) for name in _ARRAY_NAMES}
        return cls(**{name: stored[name] for name in cls.__dataclass_fields__} | arrays)
