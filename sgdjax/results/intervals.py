"""Uncertainty over seeds."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from sgdjax.results.curves import Curve

CONFIDENCE = 0.95


class Interval(NamedTuple):
    """A mean and its confidence interval, which is NaN for a single seed."""

    mean: float
    low: float = math.nan
    high: float = math.nan


def margin(samples: np.ndarray) -> np.ndarray:
    """Half of Student's t interval for the mean of independent samples, along the first axis."""
    count = len(samples)
    if count < 2:
        return np.full(samples.shape[1:], np.nan)
    # Scaled, because the squares of huge losses would overflow.
    scale = np.maximum(np.abs(samples).max(axis=0), np.finfo(float).tiny)
    error = scale * np.std(samples / scale, axis=0, ddof=1) / math.sqrt(count)
    return stdtrit(count - 1, (1 + CONFIDENCE) / 2) * error


def estimate(samples: np.ndarray) -> Interval:
    """The mean of independent samples, with its interval."""
    mean, half = float(samples.mean()) if len(samples) else math.nan, float(margin(samples))
    return Interval(mean, mean - half, mean + half)


def final_value(curve: Curve) -> Interval:
    """The mean at the last record. The interval stops where the metric's range does."""
    mean, low, high = estimate(curve.values[:, -1])
    is_share = curve.metric in ("accuracy", "test_accuracy")
    if is_share or curve.metric in ("suboptimality", "squared_distance"):
        low, high = np.clip([low, high], 0, 1 if is_share else None).tolist()
    return Interval(mean, low, high)


def paired_difference(curve: Curve, baseline: Curve) -> Interval:
    """The final value less the baseline's, seed by seed, so that luck that they share cancels."""
    _, ours, theirs = np.intersect1d(curve.seeds, baseline.seeds, return_indices=True)
    return estimate(curve.values[ours, -1] - baseline.values[theirs, -1])
