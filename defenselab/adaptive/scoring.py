"""Compares the adaptive filter with no filter, the best fixed parameters and the oracle."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from defenselab.adaptive.grid_search import GridSearchResults
from defenselab.evaluation import unaware
from defenselab.report import text
from defenselab.report.statistics import compute_wilson_interval

METHODS = {
    "none": "No filter",
    "single": "Best fixed setting",
    "adaptive": "Adaptive",
    "top_five": "Any of its top five",
    "oracle": "Oracle",
}


def score_methods(
    search: GridSearchResults, labels: np.ndarray, versions: Sequence[str], scores: np.ndarray, single: np.ndarray
) -> dict[str, list[dict[str, Any]]]:
    """For each method, a row of counts for each version of the images.

    `scores` are the predictor's and `single` is one grid entry for each image, both found without that image.
    """
    ranking = np.argsort(-scores, kind="stable")
    changes = search.classes[..., :-1] != search.classes[..., -1:]
    quality = np.take_along_axis(2 * search.is_restored + changes, ranking, axis=2)

    def select_best_of(tries: int) -> np.ndarray:
        """Using the label: a grid entry that restores the image, or else one that changes its class."""
        return np.take_along_axis(ranking, quality[..., :tries].argmax(axis=2, keepdims=True), axis=2)[..., 0]

    choices = np.broadcast_arrays(-1, single[:, None], *map(select_best_of, (1, 5, scores.shape[2])))

    def count_row(version: int, chosen: np.ndarray) -> dict[str, Any]:
        unfiltered, filtered = search.get_predictions(version, -1), search.get_predictions(version, chosen[:, version])
        counts = dataclasses.asdict(
            unaware.count_outcomes(versions[version], labels, search.clean_classes, unfiltered, filtered)
        )
        return {**counts, "same_as_clean": int((filtered.classes == search.clean_classes).sum())}

    return {
        name: [count_row(v, chosen) for v in range(len(versions))]
        for name, chosen in zip(METHODS, choices, strict=True)
    }


def format_summary(results: dict[str, Any]) -> str:
    def format_cell(correct_count: int, count: int) -> str:
        low, high = compute_wilson_interval(correct_count, count)
        return f"{100 * correct_count / count:.1f} ({100 * low:.0f}-{100 * high:.0f})"

    count, aware = results["images"], results["aware"]
    lines = [
        f"Percent correct (95% interval) on {count} images, each unseen in {results['folds']}-fold cross-validation.",
        f"The attacker is UNAWARE of the filter, at L∞ {text.format_budget(results['eps'])} where it has a budget.",
        "".join([f"{'':10}", *(f"{title:>21}" for title in METHODS.values())]),
    ]
    for rows in zip(*(results["unaware"][name] for name in METHODS), strict=True):
        lines.append(
            "".join([f"{rows[0]['name']:10}", *(f"{format_cell(row['filtered_top1'], count):>21}" for row in rows)])
        )
    lines.append("The last two columns select with the clean class known; a deployed filter cannot.")
    lines.append(
        f"An AWARE attacker at L∞ {text.format_budget(aware['eps'])} leaves the adaptive filter "
        f"at most {format_cell(aware['standing'], count)}."
    )
    return "\n".join(lines)
