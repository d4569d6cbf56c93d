"""Whether the seeds can tell one result from a better one, and the ranks that follow."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from sgdjax.results.curves import WORK_TOLERANCE, Curve
from sgdjax.results.intervals import final_value, margin, paired_difference

_Entry = TypeVar("_Entry")
#: Means that are within this many units in the last place differ only by rounding.
_ROUNDING = 4
#: The test of logarithms is a second chance to tell two methods apart, so it must be strict.
_STRICT_CONFIDENCE = 0.99
#: With so many times the error that counts as solved, a method cannot tie with one that solves.
_NEARLY = 3


def tiers(
    entries: Iterable[_Entry],
    key: Callable[[_Entry], Any],
    ties_with: Callable[[_Entry, _Entry], bool],
) -> list[list[_Entry]]:
    """The best entry and its ties, then the best of the rest and its ties, and so on."""
    left, found = sorted(entries, key=key), []
    while left:
        best, *others = left
        found.append([best, *(entry for entry in others if ties_with(entry, best))])
        left = [entry for entry in others if entry not in found[-1]]
    return found


def ends_alike(curve: Curve, best: Curve) -> bool:
    """Whether neither the seeds nor the precision can show that `curve` ends behind `best`."""
    if (record := curve.solved_at) and best.solved_at:
        # Without a schedule, it may have got there one step after the record before.
        share = 1 if curve.is_scheduled else 1 / max(curve.step[record] - curve.step[record - 1], 1)
        earliest = np.interp(share, (0, 1), curve.passes[record - 1 : record + 1])
        return bool(earliest <= WORK_TOLERANCE * best.passes[best.solved_at])
    if best.solved_at and curve.final > _NEARLY * best.sweep.result.attrs["solved_below"]:
        return False
    gap = curve.sign * (curve.final - best.final)
    if gap <= max(_rounding(curve), _rounding(best)) or (curve.at_floor and best.at_floor):
        return True
    _, ours, theirs = np.intersect1d(curve.seeds, best.seeds, return_indices=True)
    if len(ours) < 2:
        return gap <= math.hypot(_reach(curve, -curve.sign), _reach(best, curve.sign))
    difference = paired_difference(curve, best)
    if not difference.low <= 0 <= difference.high:
        return False
    # One very bad run can stretch that interval over zero, although every run is far behind.
    pairs = np.maximum([curve.values[ours, curve.end], best.values[theirs, best.end]], 0)
    if not (pairs := np.fmax(pairs, curve.floor)).all():
        return True
    logs = curve.sign * np.log(pairs[0] / pairs[1])
    return bool(logs.mean() <= margin(logs, _STRICT_CONFIDENCE))


def _rounding(curve: Curve) -> float:
    epsilon = np.finfo(curve.sweep.result.attrs.get("dtype", float)).eps
    return float(np.fmax(_ROUNDING * float(epsilon) * abs(curve.final), curve.floor))


def _reach(curve: Curve, side: int) -> float:
    """How far the interval of the final mean extends on one side: nowhere, for a single seed."""
    mean, low, high = final_value(curve)
    return float(np.fmax(high - mean if side > 0 else mean - low, 0))
