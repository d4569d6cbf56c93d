"""Which of several contenders is best, which tie with it, and how the rest rank."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from sgdjax.results.curves import Curve
from sgdjax.results.equal_work import is_over_budget
from sgdjax.results.intervals import (
    Interval,
    final_value,
    margin,
    paired_difference,
    resampled_work,
    work_ratio,
)
from sgdjax.results.selection import best_curve, failure
from sgdjax.results.targets import Crossing, fastest

_Entry = TypeVar("_Entry")
#: Means that are within this many units in the last place differ only by rounding.
_ROUNDING = 4
#: The test of logarithms is a second chance to tell two methods apart, so it must be strict.
_STRICT_CONFIDENCE = 0.99


class Standing(NamedTuple):
    """How one contender did.

    Attributes:
        curve: Its runs at the settings that did best, or any of its runs if it failed.
        score: Its final mean, or its work to the target, with the 95% interval.
        rank: From 1. Those that tie share the mean of their places, as do those that failed.
        is_best: Whether it has the best score. At most one does.
        is_tied: Whether it cannot be told from the best. The best itself cannot.
        failure: `diverged`, `undefined` or `not reached` if it has no score, or `more work` if it
            has no record as early as the work at which the others are read. Otherwise empty.
    """

    curve: Curve
    score: Interval
    rank: float
    is_best: bool
    is_tied: bool
    failure: str


def by_final_value(groups: Sequence[list[Curve]]) -> list[Standing]:
    """Ranks groups of curves, each at its best. To compare them at equal work, move their ends."""
    winners = [best_curve(group) for group in groups]
    fair = {i: curve for i, curve in enumerate(winners) if curve and not is_over_budget(curve)}
    places = _places(fair, len(groups), best_curve, _ends_alike)
    return [
        Standing(curve, final_value(curve), *place, "more work" * is_over_budget(curve))
        if curve
        else Standing(group[0], Interval(group[0].worst), *place, failure(group))
        for group, curve, place in zip(groups, winners, places, strict=True)
    ]


def by_work(groups: Sequence[list[Curve]], target: float, unit: str = "passes") -> list[Standing]:
    """Ranks groups of curves by the least work in which the mean over seeds reaches `target`."""
    crossings = [fastest(group, target, unit) for group in groups]
    arrived = {index: crossing for index, crossing in enumerate(crossings) if crossing}
    if any(crossing.record == 0 for crossing in arrived.values()):
        raise ValueError(f"The runs meet the target {target:g} at their start. Tighten it.")
    work = {crossing: resampled_work(crossing, target, unit) for crossing in arrived.values()}

    def first(some: list[Crossing]) -> Crossing | None:
        return min(some, key=lambda crossing: crossing.order(unit), default=None)

    def arrives_alike(ours: Crossing, best: Crossing) -> bool:
        is_unresolved = ours.earliest_cost(unit) < best.cost(unit)
        return is_unresolved or work_ratio(work[ours], work[best]).low <= 1

    places = _places(arrived, len(groups), first, arrives_alike)
    return [
        Standing(crossing.curve, work[crossing].interval, *place, "")
        if crossing
        else Standing(group[0], Interval(math.inf), *place, failure(group) or "not reached")
        for group, crossing, place in zip(groups, crossings, places, strict=True)
    ]


def _places(
    entries: dict[int, _Entry],
    count: int,
    best_of: Callable[[list[_Entry]], _Entry | None],
    is_alike: Callable[[_Entry, _Entry], bool],
) -> list[tuple[float, bool, bool]]:
    """The `rank`, `is_best` and `is_tied` of `count` contenders, last if not among `entries`.

    The best and its ties share the first places. The best of the rest and its ties share the next.
    """
    places = [((len(entries) + 1 + count) / 2, False, False)] * count
    left, taken = dict(entries), 0
    while best := best_of(list(left.values())):
        tier = [index for index, entry in left.items() if entry is best or is_alike(entry, best)]
        for index in tier:
            is_best = left.pop(index) is best and taken == 0
            places[index] = taken + (len(tier) + 1) / 2, is_best, taken == 0
        taken += len(tier)
    return places


def _ends_alike(curve: Curve, best: Curve) -> bool:
    """Whether neither the seeds nor the precision can show that `curve` ends behind `best`."""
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
