"""Intervals and tests for accuracies. They cover the choice of test images alone."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

_Z = 1.959964


def compute_wilson_interval(successes: int, trials: int) -> list[float]:
    center = (successes + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return [max(center - half, 0.0) if successes else 0.0, min(center + half, 1.0)]


class PairedDifference(NamedTuple):
    """A difference of two accuracies, its 95% interval (Agresti and Min 2005), and McNemar's exact two-sided test."""

    value: float
    low: float
    high: float
    p_value: float

    @property
    def is_significant(self) -> bool:
        return self.p_value < 0.05

    def format(self) -> str:
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.2g}"
        return f"{100 * self.value:+.1f} points ({100 * self.low:+.1f} to {100 * self.high:+.1f}), {p_value}"


def compare_paired(first: np.ndarray, second: np.ndarray) -> PairedDifference:
    """Returns `first` minus `second`. Each holds one boolean per image, for the same images."""
    gains, losses, count = int((first & ~second).sum()), int((second & ~first).sum()), len(first)
    center = (gains - losses) / (count + 2)
    half = _Z * math.sqrt((gains + losses + 1) / (count + 2) - center**2) / math.sqrt(count + 2)
    p_value = min(2 * float(special.bdtr(min(gains, losses), gains + losses, 0.5)), 1.0)
    return PairedDifference((gains - losses) / count, max(center - half, -1.0), min(center + half, 1.0), p_value)
