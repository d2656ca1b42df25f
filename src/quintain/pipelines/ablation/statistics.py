"""Compares two arms over paired seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats


@dataclass(frozen=True)
class Comparison:
    arm: str
    against: str
    set: str
    # The arm's bits per byte less the other's, so lower is better, and the ends of a 95% interval for that.
    difference: float
    low: float
    high: float
    # "better", "worse" or "no detectable difference".
    verdict: str


def compare(arm: str, against: str, set: str, own: Sequence[float], others: Sequence[float]) -> Comparison:
    """Uses Student's t, since there are few seeds."""
    differences = np.subtract(own, others)
    mean, margin = differences.mean(), stats.t.ppf(0.975, len(own) - 1) * stats.sem(differences)
    verdict = "no detectable difference" if abs(mean) <= margin else "better" if mean < 0 else "worse"
    return Comparison(arm, against, set, float(mean), float(mean - margin), float(mean + margin), verdict)
