"""Runs the suite under one budget rule: attack the smallest margins, and widen while that succeeds."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from attacks import APGD, Attack, BoundarySearch, NearestBoundary, Threat, Transfer
from attacks.combinators import FiniteDifference
from defenselab.evaluation import suite
from defenselab.evaluation.gradient_checks import GradientDiagnostics
from defenselab.evaluation.presets import AttackContext
from defenselab.evaluation.state import EvaluationState, Stage

_KINDS = {"gradient": "gradient", "surrogate": "adaptive", "estimate": "search", "scores": "search", "labels": "search"}
_SURROGATE_TITLES = {
    "bpda": "BPDA",
    "transfer": "transfer from the inner network",
    "relaxed": "through the filter's choice",
}
_MIN_EXAMPLE_COUNT = 4
# Gradient-free successes on this fraction of the examples bring in the whole suite for masked gradients.
_FULL_MASKING_FRACTION = 0.1


def get_min_success_count(image_count: int) -> int:
    """Returns the fewest successes that are more than chance: 1% of the images, and at least 2."""
    return max(2, math.ceil(image_count / 100))


def _adds_work_if_masked(step: suite.Step) -> bool:
    return step.access == "surrogate" or step.fractions[0] != step.fractions[1]


@dataclasses.dataclass
class AttackSchedule:
    """Audits the examples at `indices` under `threat`, which may be smaller than the evaluation's."""

    state: EvaluationState
    context: AttackContext
    gradients: GradientDiagnostics
    effort: suite.Effort
    threat: Threat
    indices: np.ndarray

    def __post_init__(self) -> None:
        self.is_masked, self._gradient_free_successes = self.gradients.has_gradient_masking, 0
        self._margins = np.full(len(self.state.data), -np.inf)

    def run(self) -> int:
        """Returns the number of examples that the last cycle broke, or 0 if the audit converged."""
        was_masked, converged_count = self.is_masked, 0
        self._run_steps(suite.INITIAL_STEPS, "")
        for cycle in range(1, self.effort.max_cycles + 1):
            if self.is_masked != was_masked:
                was_masked = True
                self._run_steps([step for step in suite.INITIAL_STEPS if _adds_work_if_masked(step)], ", as masked")
            success_count = self._run_steps(suite.CYCLE_STEPS, f", cycle {cycle}" if cycle > 1 else "")
            has_converged = (
                success_count <= self.effort.tolerance * len(self.state.data) and self.is_masked == was_masked
            )
            converged_count = converged_count + 1 if has_converged else 0
            if converged_count == self.effort.converged_cycles or not len(self._get_remaining()):
                return 0
        return success_count

    def _get_remaining(self) -> np.ndarray:
        """Returns the examples that are neither broken nor certified, nearest to the boundary first."""
        remaining = self.state.select_undecided(self.indices, self.threat)
        return remaining[np.argsort(-self._margins[remaining], kind="stable")]

    def _run_steps(self, steps: Sequence[suite.Step], suffix: str) -> int:
        initial_count = len(self._get_remaining())
        suffix += "" if self.threat == self.state.threat else f", at {self.threat.eps:.3g}"
        for step in steps:
            fraction = self._select_fraction(step)
            attack = step.build(self.threat, lambda count: max(round(count * self.effort.scale), 2))
            for title, each in self._apply_access(step.access, attack) if fraction is not None else ():
                kind = _KINDS[step.access] if self.threat == self.state.threat else "curve"
                success_count = self._run_widening(Stage(step.name + title + suffix, kind, each), fraction or 0)
                # Success without gradients, where gradient attacks have failed, shows masking that no check found.
                if _KINDS[step.access] == "search" and self.gradients.has_gradient:
                    self._gradient_free_successes += success_count
                self.is_masked |= self._gradient_free_successes >= get_min_success_count(len(self.state.data))
        return initial_count - len(self._get_remaining())

    def _select_fraction(self, step: suite.Step) -> float | None:
        trusted, masked, label_only = step.fractions
        if self.gradients.has_label_only_scores or (step.access == "labels" and self.gradients.has_saturated_scores):
            return label_only
        if self.gradients.has_gradient_masking:
            return masked
        # The checks passed, so any masking was found through the scores, and is only as widespread as that showed.
        if not self.is_masked or masked is None or step.access == "labels":
            return trusted
        evidence = min(self._gradient_free_successes / (_FULL_MASKING_FRACTION * len(self.indices)), 1)
        return max(trusted or 0, masked * evidence)

    def _apply_access(self, access: suite.Access, attack: Attack) -> Iterator[tuple[str, Attack]]:
        """Yields a title and the attack for each available source of this kind of access."""
        if access == "surrogate":
            surrogates = self.context.surrogates if self.is_masked or self.context.relaxed_model else {}
            for name, surrogate in ({"relaxed": self.context.relaxed_model} | surrogates).items():
                if surrogate and (self.is_masked or name == "relaxed"):
                    yield f", {_SURROGATE_TITLES[name]}", Transfer(attack, surrogate)
        elif access == "estimate":
            yield ", finite differences", FiniteDifference(attack)
        elif access != "gradient" or self.gradients.has_gradient:
            yield "", attack

    def _run_widening(self, stage: Stage, fraction: float) -> int:
        """Attacks a `fraction` of the examples, then further ones up to twice the rank of the last success."""
        remaining, start = self._get_remaining(), 0
        end = max(
            math.ceil(fraction * self.effort.breadth * len(remaining)), round(_MIN_EXAMPLE_COUNT * self.effort.breadth)
        )
        while start < min(end, len(remaining)):
            indices = np.sort(remaining[start:end])
            self._margins[indices] = np.fmax(self._margins[indices], self.state.run_stage(stage, indices))
            successful_ranks = np.flatnonzero(self.state.distances[remaining] <= self.threat.eps)
            start, end = end, 2 * (successful_ranks.max(initial=-1) + 1)
            end = max(end, start + _MIN_EXAMPLE_COUNT) if end > start else 0
        return int((self.state.distances[remaining] <= self.threat.eps).sum())

    def create_short_attack(self, threat: Threat) -> Attack:
        """Returns one cheap attack with the best access that the model gives."""
        if self.gradients.has_gradient_masking and self.context.surrogates and self.gradients.has_missing_gradients:
            return Transfer(APGD(threat, 10), next(iter(self.context.surrogates.values())))
        if self.gradients.has_label_only_scores:
            return BoundarySearch(threat, 1, 3)
        return APGD(threat, 10) if self.gradients.has_gradient else FiniteDifference(NearestBoundary(threat, 1, 0))
