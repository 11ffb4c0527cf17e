"""Attacks each image in six ways, and evaluates every grid entry of filter parameters on each result."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from keras import ops

import bfnet
from attacks import Attack, losses
from bfnet.adaptive import GRID, extract_features
from defenselab.evaluation.runner import AttackRunner, Chunk
from defenselab.evaluation.unaware import Predictions
from defenselab.storage.cache import Arrays

MAX_TARGETS = 10


@dataclasses.dataclass(frozen=True)
class GridSearchResults:
    """Every array begins (source image, version). Version 0 is the clean image, and the others are attacked.

    Attributes:
        features: The parameter predictor's input.
        classes: The classifier's prediction with each grid entry and, last, with no filter.
        top5: Whether the label was among its top five.
        margins: The logit margin of the class of the clean, unfiltered image.
    """

    features: np.ndarray
    classes: np.ndarray
    top5: np.ndarray
    margins: np.ndarray

    @property
    def clean_classes(self) -> np.ndarray:
        return self.classes[:, 0, -1]

    @property
    def is_restored(self) -> np.ndarray:
        return self.classes[..., :-1] == self.clean_classes[:, None, None]

    def compute_targets(self) -> np.ndarray:
        """Marks up to ten grid entries that restore each version: those with the largest margins."""
        ranks = np.argsort(np.argsort(-self.margins[..., :-1], kind="stable"))
        return self.is_restored & (ranks < MAX_TARGETS)

    def get_predictions(self, version: int, entries: np.ndarray | int) -> Predictions:
        indices = np.arange(len(self.classes))
        return Predictions(self.classes[indices, version, entries], self.top5[indices, version, entries])


def run_grid_search(runner: AttackRunner, attacks: Mapping[str, Attack]) -> GridSearchResults:
    def measure(chunk: Chunk) -> Arrays:
        clean_classes, network = losses.predict_classes(chunk.inputs.logits), runner.model
        logits = [network.compute_logits(bfnet.bilateral_filter(chunk.images, *parameters)) for parameters in GRID]
        logits.append(network.compute_logits(chunk.images))
        return {
            "features": np.asarray(extract_features(ops.convert_to_tensor(chunk.images)), np.float16),
            "classes": np.stack([losses.predict_classes(each) for each in logits], axis=1),
            "top5": np.stack([losses.is_in_top_five(each, chunk.inputs.labels) for each in logits], axis=1),
            "margins": np.stack(
                [-losses.compute_margin(each, clean_classes, clean_classes, False) for each in logits], axis=1
            ),
        }

    versions = [runner.run(name, attack, measure) for name, attack in {"Clean": None, **attacks}.items()]
    return GridSearchResults(**{key: np.stack([version[key] for version in versions], axis=1) for key in versions[0]})
