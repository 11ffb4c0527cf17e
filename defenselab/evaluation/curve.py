"""Robust accuracy against the budget, on the audit's own images."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from attacks import Square, Threat
from defenselab.evaluation.schedule import AttackSchedule
from defenselab.evaluation.state import Stage
from defenselab.evaluation.suite import CURVE_FACTORS
from defenselab.report.report import CurvePoint

_SELF_CHECK_COUNT = 32
# A single failure among fewer examples than this is not evidence.
_MIN_DENOMINATOR = 8


def _get_unbounded_radius(schedule: AttackSchedule) -> float:
    """Returns the distance from black to white."""
    return float(schedule.threat.compute_norm(np.ones((1, *schedule.state.data.shape), np.float32))[0])


def audit_smaller_budgets(schedule: AttackSchedule, budgets: Sequence[float]) -> int:
    """An example that is robust at a larger budget is not attacked again. Returns what `run` does, at worst."""
    unconverged_count, larger_eps = 0, schedule.threat.eps
    for eps in sorted(budgets, reverse=True):
        indices = schedule.indices[schedule.state.distances[schedule.indices] <= larger_eps]
        smaller, larger_eps = dataclasses.replace(schedule, threat=type(schedule.threat)(eps), indices=indices), eps
        unconverged_count = max(unconverged_count, smaller.run() if smaller.threat.radius > 0 else 0)
    return unconverged_count


def run_curve_attacks(schedule: AttackSchedule) -> list[Threat]:
    """Runs one short attack at each of a few multiples of the budget, and returns those threats."""
    state, unbounded_radius = schedule.state, _get_unbounded_radius(schedule)
    factors = [factor for factor in CURVE_FACTORS if factor != 1 and state.threat.radius * factor < unbounded_radius]
    threats = [state.threat.scale_budget(factor) for factor in factors]
    for threat in threats:
        indices = state.select_undecided(schedule.indices, threat)
        # The audit has searched the whole ball, so inside it only the examples that it broke are attacked.
        indices = indices[(state.distances[indices] <= state.threat.eps) | (threat.eps > state.threat.eps)]
        state.run_stage(
            Stage(f"Short attack at {threat.eps:.3g}", "curve", schedule.create_short_attack(threat)), indices
        )
    return threats


def compute_curve(schedule: AttackSchedule, audited: Sequence[float], others: Sequence[float]) -> list[CurvePoint]:
    """Each point counts the same examples by their smallest known distance, so the curve is monotone."""
    distances, count = schedule.state.distances[schedule.indices], len(schedule.state.data)
    budgets = sorted({schedule.threat.from_norm(0.0), *audited, *others})
    return [CurvePoint(eps, float((distances > eps).sum() / count), count, eps in audited) for eps in budgets]


def run_self_check(schedule: AttackSchedule) -> float:
    """Attacks robust examples with a budget that allows any image, and returns the fraction that stays unbroken."""
    state, threat = schedule.state, type(schedule.threat)(_get_unbounded_radius(schedule))
    indices = state.robust_indices[:_SELF_CHECK_COUNT]
    for name, attack in {"short attack": schedule.create_short_attack(threat), "Square": Square(threat, 500)}.items():
        state.run_stage(Stage(f"Unbounded {name}", "curve", attack), indices[np.isinf(state.distances[indices])])
    return float(np.isinf(state.distances[indices]).sum() / max(len(indices), _MIN_DENOMINATOR))
