"""Records which attack broke which example."""

import dataclasses
import functools
import math
import time
from collections.abc import Iterator

import numpy as np

from attacks import L1, Attack, Linf, Oracle, Threat, losses
from defenselab.evaluation import certified
from defenselab.evaluation.runner import AttackRunner, Chunk
from defenselab.report.report import AttackRow
from defenselab.storage.cache import Arrays
from defenselab.storage.hashes import to_json_value

NOT_BROKEN, MISCLASSIFIED = -2, -1
_GALLERY_EXAMPLES_PER_CHUNK = 8


@dataclasses.dataclass(frozen=True)
class Stage:
    """One attack of an evaluation.

    Attributes:
        kind: "paper", "gradient", "adaptive" (BPDA, EOT, transfer), "search" (gradient-free), "distance"
            (minimum-norm), "curve" or "custom".
        attacks_all: Whether to attack every correct example, to measure this attack by itself.
    """

    name: str
    kind: str
    attack: Attack
    attacks_all: bool = False


class EvaluationState:
    """
    Attributes:
        broken_by: For each example, an index into `rows`, or NOT_BROKEN, or MISCLASSIFIED.
        predictions: The model's class for each adversarial example, or else for the clean image.
        distances: For each example, the smallest distance of a known adversarial example, in the threat's units.
        certified_radii: Under L1, for a model that has a certificate: each example's, or -1 if it is misclassified.
    """

    def __init__(self, runner: AttackRunner, threat: Threat, keep_examples: bool = False) -> None:
        self.runner, self.threat, self._keep_examples = runner, threat, keep_examples
        self.data, self.labels = runner.data, runner.labels
        self._example_keys: list[tuple[str, np.ndarray]] = []
        self.rows: list[AttackRow] = []
        self.nan_gradients = 0
        clean = runner.run("clean", None, lambda chunk: classify(chunk.inputs.logits, chunk.inputs.labels))
        self.clean_predictions, self.is_in_top_five = clean["predictions"], clean["top5"]
        self.predictions = self.clean_predictions.copy()
        self.broken_by = np.where(self.predictions == self.labels, NOT_BROKEN, MISCLASSIFIED)
        self.distances = np.where(self.broken_by == NOT_BROKEN, np.inf, 0.0)
        self.certified_radii = certified.compute_radii(runner) if isinstance(threat, L1) else None

    def select_undecided(self, indices: np.ndarray, threat: Threat) -> np.ndarray:
        """Returns those of `indices` that are neither broken nor certified under `threat`."""
        is_undecided = self.distances[indices] > threat.eps
        if self.certified_radii is not None:
            is_undecided &= self.certified_radii[indices] < threat.eps
        return indices[is_undecided]

    @property
    def model(self) -> Oracle:
        return self.runner.model

    @property
    def robust_indices(self) -> np.ndarray:
        return np.flatnonzero(self.broken_by == NOT_BROKEN)

    @property
    def correct_indices(self) -> np.ndarray:
        return np.flatnonzero(self.broken_by != MISCLASSIFIED)

    def run_stage(self, stage: Stage, indices: np.ndarray | None = None) -> np.ndarray:
        """Returns the margins reached. Any example inside the evaluation's threat counts, whatever the attack's."""
        if indices is None:
            indices = self.correct_indices if stage.attacks_all else self.robust_indices
        row_index, previous_count, outcomes = len(self.rows), len(self.robust_indices), []
        measure, self._chunk_start_time = functools.partial(self._measure_chunk, stage), time.monotonic()
        for key, chunk_indices, outcome in self.runner.iterate_chunks(
            stage.name, stage.attack, measure, indices, row_index
        ):
            is_new = outcome["newly_successful"]
            broken_indices = chunk_indices[is_new]
            self.broken_by[broken_indices], self.predictions[broken_indices] = row_index, outcome["predictions"][is_new]
            self.distances[chunk_indices] = np.minimum(self.distances[chunk_indices], outcome["distances"])
            self._example_keys.append((key, broken_indices[: len(outcome["images"])]))
            outcomes.append({name: value for name, value in outcome.items() if name != "images"})
            self._chunk_start_time = time.monotonic()

        def concatenate(name: str) -> np.ndarray:
            return np.concatenate([np.zeros(0), *(np.ravel(outcome[name]) for outcome in outcomes)])

        if self.certified_radii is not None and (self.distances <= self.certified_radii).any():
            raise AssertionError(f"{stage.name} broke an image within its certified radius. This is a bug.")
        self.nan_gradients += int(concatenate("nan_gradients").sum())
        row = AttackRow(
            name=stage.name,
            kind=stage.kind,
            engine=stage.attack.engine,
            settings=to_json_value(stage.attack),
            attacked=len(indices),
            fooled=int(concatenate("broken").sum()),
            newly_broken=previous_count - len(self.robust_indices),
            accuracy_so_far=len(self.robust_indices) / len(self.data),
            accuracy_alone=(len(indices) - int(concatenate("success").sum())) / len(self.data)
            if stage.attacks_all
            else None,
            forward_passes=int(concatenate("forward").sum()),
            backward_passes=int(concatenate("backward").sum()),
            seconds=round(float(concatenate("seconds").sum()), 2),
            distances=_summarize_distances(concatenate("l2"), concatenate("linf"))
            if stage.attack.minimizes_norm
            else None,
        )
        self.rows.append(row)
        return concatenate("margins")

    def _measure_chunk(self, stage: Stage, chunk: Chunk) -> Arrays:
        indices, inputs, result = chunk
        assert result
        is_within_threat = self.threat.contains(inputs.images, result.worst_images)
        newly_successful = result.broken & is_within_threat & (self.broken_by[indices] == NOT_BROKEN)
        distances = self.threat.compute_distance(inputs.images, result.worst_images).astype(np.float64)
        # `contains` allows for rounding, and the attack has been checked against its own budget.
        distances = np.where(is_within_threat, np.minimum(distances, self.threat.eps), distances)
        if type(stage.attack.threat) is type(self.threat):
            distances = np.minimum(distances, stage.attack.threat.eps)
        return {
            "distances": np.where(result.broken, distances, np.inf),
            "margins": result.margins,
            "newly_successful": newly_successful,
            "broken": result.broken,
            # A minimum-norm attack is unbounded, so its successes count only within the budget.
            "success": result.success & is_within_threat if stage.attack.minimizes_norm else result.success,
            "predictions": result.worst_predictions,
            "images": result.worst_images[newly_successful][
                : None if self._keep_examples else _GALLERY_EXAMPLES_PER_CHUNK
            ],
            "l2": result.distance,
            "linf": Linf(0).compute_distance(inputs.images, result.images),
            "forward": result.forward_passes + len(indices),
            "backward": result.backward_passes,
            "nan_gradients": result.nan_gradients,
            "seconds": time.monotonic() - self._chunk_start_time,
        }

    def iterate_examples(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the stored adversarial examples as (indices, images), in the order found."""
        return ((indices, self.runner.cache.read(key)["images"]) for key, indices in self._example_keys if len(indices))

    def get_example_metadata(self) -> dict[str, np.ndarray]:
        indices = np.concatenate([np.zeros(0, int), *(indices for _, indices in self._example_keys)])
        return {"ids": self.data.ids[indices], "y": self.labels[indices], "predictions": self.predictions[indices]}


def classify(logits: np.ndarray, labels: np.ndarray) -> Arrays:
    return {"predictions": np.asarray(losses.predict_classes(logits)), "top5": losses.is_in_top_five(logits, labels)}


def _summarize_distances(l2: np.ndarray, linf: np.ndarray) -> dict[str, float | None]:
    """A failure has infinite distance, so it raises the median and leaves the mean undefined."""
    failed = ~np.isfinite(l2)
    summary: dict[str, float | None] = {"failures": int(failed.sum())}
    for norm, values in (("l2", l2), ("linf", np.where(failed, np.inf, linf))):
        for name, statistic in (("median", np.median), ("mean", np.mean)):
            value = float(statistic(values)) if len(values) else math.inf
            summary[f"{name}_{norm}"] = value if math.isfinite(value) else None
        summary[f"mean_{norm}_of_successes"] = float(values[~failed].mean()) if (~failed).any() else None
    return summary
