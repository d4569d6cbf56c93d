"""Confidence intervals for a mean over seeds.

SGD's errors are skewed, and near the largest stable step size a few rare runs make up most of
their mean. Student's t interval then misses far more often than it says. So where the runs show a
skew, that side is widened by the bootstrap-t, and it is left open where the tail is too heavy to
have a variance. Elsewhere it is Student's: on a few seeds, the bootstrap-t alone is far too wide.

A tail counts as too heavy if the index of Hill (1975), over the second half of the records, is
under 2. On such runs Student's interval holds the true mean as little as a third of the time.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from sgdjax.results.curves import Curve
from sgdjax.results.targets import Crossing

CONFIDENCE = 0.95

#: With fewer seeds, most resamples repeat one another, and a tail cannot be told from chance.
_FEWEST_SEEDS = 4
#: Beyond this, resampling is slow, and Student's t is as good.
_MOST_SEEDS = 10_000
_RESAMPLES = 2000
#: At 2.5%, the bootstrap-t covers as little as 88% of skewed means from 32 seeds.
_QUANTILE = 0.01
#: Positive values whose standard deviation is over this share of their mean are taken as skewed.
_WIDE_SPREAD = 0.3
#: Hill's estimator reads this share of the values, and needs at least this many.
_TAIL_SHARE, _FEWEST_IN_TAIL = 0.05, 5
#: A run lags if its error is this many times the median run's.
_LAGGING = 2


class Interval(NamedTuple):
    """A mean and its confidence interval, which is NaN for a single seed."""

    mean: float
    low: float = math.nan
    high: float = math.nan


class Work(NamedTuple):
    """The work to a target, and how it depends on the seeds.

    Attributes:
        interval: It reaches back at least to the record before the crossing, and is open if too
            many of the resampled means never get there.
        seeds: Those that ran.
        changes: By resample, the log of the factor by which the work changes. A mean that never
            gets there counts as the whole run.
    """

    interval: Interval
    seeds: frozenset[int]
    changes: np.ndarray


def margin(samples: np.ndarray, confidence: float = CONFIDENCE) -> np.ndarray:
    """Half of Student's t interval for the mean of independent samples, along the first axis."""
    count = len(samples)
    if count < 2:
        return np.full(samples.shape[1:], np.nan)
    # Scaled, because the squares of huge losses would overflow.
    scale = np.maximum(np.abs(samples).max(axis=0), np.finfo(float).tiny)
    error = scale * np.std(samples / scale, axis=0, ddof=1) / math.sqrt(count)
    return stdtrit(count - 1, (1 + confidence) / 2) * error


def final_value(curve: Curve) -> Interval:
    """The final mean. Its interval stops where the metric's range does."""
    interval = _widened(curve.values[:, curve.end], lambda side: _skew_margin(curve, side))
    if _has_rare_bad_runs(curve):
        interval = _opened(interval, curve.sign)
    return Interval(interval.mean, *np.clip(interval[1:], *curve.goal.limits).tolist())


def paired_difference(curve: Curve, baseline: Curve) -> Interval:
    """The final value minus the baseline's, seed by seed, which cancels the luck they share."""
    _, ours, theirs = np.intersect1d(curve.seeds, baseline.seeds, return_indices=True)
    if not len(ours):
        return Interval(math.nan)
    first, second = _later_values(curve)[ours], _later_values(baseline)[theirs]
    count = min(first.shape[1], second.shape[1])
    with np.errstate(invalid="ignore"):
        differences = first[:, -count:] - second[:, -count:]

    def skew_margin(side: int) -> float:
        # A difference is no more skewed than its two methods can make it.
        most = _skew_margin(curve, side) + _skew_margin(baseline, -side)
        return most and min(most, _beyond_student(side * differences[:, -1]))

    interval = _widened(differences[:, -1], skew_margin)
    for method, side in ((curve, curve.sign), (baseline, -curve.sign)):
        # A method's tail does not matter if even its worst runs are small beside the difference.
        if _has_rare_bad_runs(method) and _is_heavy_tailed(side * differences):
            interval = _opened(interval, side)
    return interval


def resampled_work(crossing: Crossing, unit: str) -> Work:
    """The work until the mean over seeds is at the target, on resamples of the seeds.

    Curves on the same seeds get the same resamples.
    """
    seeds, work = crossing.curve.seeds, crossing.cost(unit)
    shares = np.full(len(seeds), 1 / len(seeds))
    counts = np.random.default_rng(0).multinomial(len(seeds), shares, _RESAMPLES)
    costs = crossing.resampled_costs(unit, counts[:, seeds.argsort().argsort()] * shares)
    # Resamples count their first crossing, which under a fitted schedule comes before the end.
    first = min(work, crossing.resampled_costs(unit, shares[None]).item())
    changes = np.log(np.minimum(costs, getattr(crossing.curve, unit)[-1]) / first)
    low, high = work * np.exp(bootstrap_margins(changes, len(seeds)) * (-1, 1))
    is_open = np.isinf(costs).mean() > (1 - CONFIDENCE) / 2
    ends = np.minimum(low, crossing.earliest_cost(unit)), math.inf if is_open else high
    return Work(Interval(work, *map(float, ends)), frozenset(seeds), changes)


def work_ratio(ours: Work, theirs: Work) -> Interval:
    """One method's work over another's, paired if both ran on the same seeds."""
    margins = bootstrap_margins(ours.changes - theirs.changes, len(ours.seeds))
    if ours.seeds != theirs.seeds:
        above = bootstrap_margins(ours.changes, len(ours.seeds))
        below = bootstrap_margins(-theirs.changes, len(theirs.seeds))
        margins = np.hypot(*np.nan_to_num([above, below]))
    ratio = ours.interval.mean / theirs.interval.mean
    return Interval(ratio, *(ratio * np.exp(margins * (-1, 1))).tolist())


def bootstrap_margins(changes: np.ndarray, count: int) -> np.ndarray:
    """Student's margins below and above a statistic, from how resampling `count` seeds moves it.

    Each side has its own spread, since near a noise floor a crossing can come far later, but not
    far sooner.
    """
    if count < 2:
        return np.full(2, math.nan)
    variances = 2 * np.mean(np.maximum([-changes, changes], 0) ** 2, axis=1)
    return stdtrit(count - 1, (1 + CONFIDENCE) / 2) * np.sqrt(variances * count / (count - 1))


def _opened(interval: Interval, side: int) -> Interval:
    return interval._replace(high=math.inf) if side > 0 else interval._replace(low=-math.inf)


def _has_rare_bad_runs(curve: Curve) -> bool:
    """Whether the distance from the metric's best value is heavy-tailed."""
    if curve.goal.limits[1] < math.inf or curve.at_floor:
        return False
    errors = curve.sign * _later_values(curve)
    if curve.goal.limits[0] < 0:
        return _is_heavy_tailed(errors - errors.min())
    return _is_heavy_tailed(errors) or _waits_for_refresh(curve)


def _waits_for_refresh(curve: Curve) -> bool:
    """Whether the runs refresh a reference point at random, and one has been seen to lag.

    A run that waits long for a refresh stalls while the others converge. Such runs grow rarer but
    ever further behind, so they still make up the mean once no seed shows one.
    """
    if curve.sweep.result.attrs.get("estimator") not in ("svrg", "sarah") or curve.sign < 0:
        return False
    values = curve.values[:, : curve.end + 1]
    has_lagged = values.max(axis=0) > _LAGGING * np.median(values, axis=0)
    return len(values) >= _FEWEST_SEEDS and bool(has_lagged.any())


def _later_values(curve: Curve) -> np.ndarray:
    """By seed, the second half of the records up to the final one."""
    return curve.values[:, (curve.end + 1) // 2 : curve.end + 1]


def _widened(samples: np.ndarray, extra: Callable[[int], float]) -> Interval:
    """Student's interval, with `extra(-1)` more below it and `extra(1)` more above."""
    mean, half = float(samples.mean()), float(margin(samples))
    return Interval(mean, mean - half - extra(-1), mean + half + extra(1))


def _skew_margin(curve: Curve, side: int) -> float:
    """What the final mean's interval needs beyond Student's, above (1) or below (-1)."""
    least = curve.sweep.result.attrs.get("optimal_loss", 0) if curve.metric == "loss" else 0
    values = side * (_later_values(curve) - least)
    extra = _beyond_student(values[:, -1])
    return extra if extra and _is_skewed(values) else 0.0


def _is_skewed(values: np.ndarray) -> bool:
    """Whether values, by seed and record, show an upper tail that is longer than the lower."""
    values = values[:, np.isfinite(values).all(axis=0)]
    values = values[:, np.ptp(values, axis=0) > 0]
    values = values / np.abs(values).max(axis=0)
    # A few seeds cannot show a skew, but errors that spread widely have room only upwards.
    if values[:, -1].min() >= 0 and values[:, -1].std(ddof=1) > _WIDE_SPREAD * values[:, -1].mean():
        return True
    cubes = (((values - values.mean(axis=0)) / values.std(axis=0)) ** 3).mean(axis=1)
    # A normal sample's skewness has a standard error under sqrt(6 / n). Records that vary
    # independently of each other narrow that, which the seeds' own scatter shows.
    return bool(cubes.mean() > min(2 * math.sqrt(6 / len(cubes)), float(margin(cubes))))


def _beyond_student(samples: np.ndarray) -> float:
    """How far the bootstrap-t interval (Efron and Tibshirani, 1993) ends above Student's."""
    return _resampled_excess(tuple(samples.tolist()))


@functools.lru_cache(maxsize=1024)  # Every view of a result judges the same curves again.
def _resampled_excess(values: tuple[float, ...]) -> float:
    samples = np.array(values)
    count, half = len(samples), float(margin(samples))
    if not (_FEWEST_SEEDS <= count <= _MOST_SEEDS and half > 0):
        return 0.0
    # In units of `half`, and sorted so that the order of the seeds does not matter.
    centred = np.sort(samples - samples.mean()) / half
    resamples = np.random.default_rng(0).choice(centred, (count, _RESAMPLES))
    resamples = resamples[:, np.ptp(resamples, axis=0) > 0]
    errors = resamples.mean(axis=0) / margin(resamples) if resamples.size else np.zeros(1)
    return half * max(-float(np.quantile(errors, _QUANTILE)) - 1, 0)


def _is_heavy_tailed(values: np.ndarray) -> bool:
    """Whether Hill's (1975) index of the upper tail is under 2, so that the variance is infinite.

    One record has too few seeds to show a tail. So the values, by seed and record, are pooled,
    each record in units of its median size.
    """
    if len(values) < _FEWEST_SEEDS:
        return False
    scale = np.median(np.abs(values), axis=0)
    usable = (scale > 0) & np.isfinite(values).all(axis=0)
    pooled = np.sort(np.maximum(values[:, usable] / scale[usable], 1), axis=None)
    count = max(int(_TAIL_SHARE * len(pooled)), _FEWEST_IN_TAIL)
    if len(pooled) < 6 * count:
        return False
    inverse_index = np.log(pooled[-count:] / pooled[-count - 1]).mean()
    return bool(inverse_index > 1 / 2)
