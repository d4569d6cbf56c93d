"""The records at which curves of different lengths or costs have done the same work."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from sgdjax.results.curves import WORK_TOLERANCE, Curve, grouped

#: Shares of the shortest run's work, largest first, at which to look for a record of every curve.
_SHARES = np.geomspace(1, 0.5, 71)


def at_equal_work(found: list[Curve], by: Iterable[str]) -> list[Curve]:
    """One data set's curves, with each `end` moved to the work that all have done.

    If `by` gives each batch size its own row, and all methods ran at the same ones, no two batch
    sizes are compared. Each then has its own budget.

    A scheduled curve keeps its end, so the longest of those sets the budget. Curves that end sooner
    are then short of it.
    """
    methods = grouped(found, lambda curve: curve.sweep.method).values()
    sizes = {frozenset(map(_batch_size, method)) for method in methods}
    is_by_size = "batch_size" in by and len(sizes) == 1
    groups = grouped(found, _batch_size).values() if is_by_size else [found]
    budgets: dict[Curve, float] = {}
    for group in groups:
        budgets |= dict.fromkeys(group, _common_budget(group))
    return [_ended_at(curve, budgets[curve]) for curve in found]


def is_off_budget(curve: Curve) -> bool:
    """Whether the curve has no record near the work at which it is compared."""
    return bool(_mismatch(curve, curve.end, curve.budget) > WORK_TOLERANCE)


def is_over_budget(curve: Curve) -> bool:
    """Whether the curve's final value comes from more work than the others were allowed."""
    return is_off_budget(curve) and bool(curve.gradient_evaluations[curve.end] > curve.budget)


def unequal_work_note(found: Iterable[Curve]) -> str:
    """What to tell a reader if a schedule kept curves from being read at equal work; else empty."""
    if not any(has_ended_early(curve) and not curve.diverged.any() for curve in found):
        return ""
    return (
        "The runs did unequal work, which favours the longer ones: a run with a schedule is judged "
        "only at its end. To compare them fairly, give all the same number of passes."
    )


def has_ended_early(curve: Curve) -> bool:
    """Whether the runs were over before the budget, which only a longer schedule can cause."""
    return is_off_budget(curve) and bool(curve.gradient_evaluations[-1] < curve.budget)


def _batch_size(curve: Curve) -> float:
    return curve.settings.get("batch_size", 1)


def _common_budget(group: list[Curve]) -> float:
    """The most work near which every curve has a record, or else the nearest to that."""
    # A diverged run is never chosen, so what it spent must not limit the others.
    stable = [curve for curve in group if not curve.diverged.any()] or group
    shortest = float(np.min([curve.gradient_evaluations[-1] for curve in stable]))
    if not shortest > 0:
        return math.nan
    # Up to a batch of a run's work comes from rounding its length up to whole steps.
    if ends := [c.gradient_evaluations[-1] - _batch_size(c) + 1 for c in stable if c.is_scheduled]:
        return float(max(shortest, *ends))
    budgets, worst = shortest * _SHARES, np.full(len(_SHARES), WORK_TOLERANCE)
    for curve in stable:
        mismatch = _mismatch(curve, _nearest_record(curve, budgets), budgets)
        # One that has no record in this range cannot be helped by the choice.
        if mismatch.min() <= WORK_TOLERANCE:
            worst = np.maximum(worst, mismatch)
    if worst.argmin() == 0:
        return shortest
    # Of the first stretch of equally good budgets, the middle is nearest to the records.
    first = int(worst.argmin())
    length = np.argmax(np.append(worst[first:], math.inf) > worst[first])
    return float(budgets[first + (length - 1) // 2])


def _ended_at(curve: Curve, budget: float) -> Curve:
    if math.isnan(budget):
        return curve
    if curve.is_scheduled:
        return dataclasses.replace(curve, budget=budget)
    is_equal = _mismatch(curve, curve.end, budget) <= WORK_TOLERANCE
    end = curve.end if is_equal else int(_nearest_record(curve, budget))
    ended = dataclasses.replace(curve, end=end, budget=budget)
    if is_over_budget(ended) and end > 1:
        return dataclasses.replace(ended, end=end - 1)
    return ended


def _nearest_record(curve: Curve, budgets: np.ndarray | float) -> np.ndarray:
    """The record whose work is nearest to each budget, other than the start."""
    work = curve.gradient_evaluations
    first = min(int(np.searchsorted(work, 0, side="right")), len(work) - 1)
    before = np.searchsorted(work, budgets, side="right") - 1
    before, after = np.clip([before, before + 1], first, len(work) - 1)
    is_nearer = _mismatch(curve, after, budgets) < _mismatch(curve, before, budgets)
    return np.where(is_nearer, after, before)


def _mismatch(curve: Curve, records: np.ndarray | int, budgets: np.ndarray | float) -> np.ndarray:
    """The factor by which the work at a record misses a budget: 1 if it is only by rounding.

    A length is rounded up to whole steps, so a record may be up to a batch past its budget.
    """
    work = np.maximum(curve.gradient_evaluations[records], 1)
    return np.maximum(np.maximum(budgets / work, (work - _batch_size(curve) + 1) / budgets), 1)
