"""How much work it takes for the mean over seeds to reach a target."""

import dataclasses
import decimal
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sgdjax.results.comparisons import tuned_for
from sgdjax.results.curves import Curve, by_data_set, tuning_groups
from sgdjax.results.goals import Goal

#: A crossing within this share of the records is too coarsely known to compare with another.
_EARLY = 0.05


class Crossing(NamedTuple):
    """The first record at which a curve's mean is at the target or past it."""

    curve: Curve
    record: int
    target: float

    def cost(self, unit: str) -> float:
        """The work until then. `unit` names one of the curve's arrays, such as `epoch`."""
        return getattr(self.curve, unit)[self.record].item()

    def order(self, unit: str) -> tuple[float, float]:
        """A key that sorts the least work first, and then the furthest past the target."""
        work, value = self.cost(unit), self.curve.sign * self.curve.mean[self.record]
        return self.cost("epoch") if math.isnan(work) else work, value

    def earliest_cost(self, unit: str) -> float:
        """The work at the record before, just after which the mean may have crossed."""
        return self._replace(record=max(self.record - 1, 0)).cost(unit)

    def costs_by_seed(self, unit: str) -> np.ndarray:
        """The work until each run itself is at the target; all of its work if it never is."""
        reached = _is_at(self.target, self.curve, self.curve.values)
        return getattr(self.curve, unit)[np.where(reached.any(axis=1), reached.argmax(axis=1), -1)]

    def resampled_costs(self, unit: str, weights: np.ndarray) -> np.ndarray:
        """The work for each row of weights on the seeds; infinite if that mean never gets there."""
        with np.errstate(invalid="ignore"):
            reached = self.curve.sign * (weights @ self.curve.values[:, 1:] - self.target) <= 0
        costs = getattr(self.curve, unit)[1 + reached.argmax(axis=1)]
        return np.where(reached.any(axis=1), costs, math.inf)

    @property
    def is_upper_bound(self) -> bool:
        """Whether it came by the first record, and so perhaps many times sooner."""
        return self.record == 1 and self.curve.step[1] > 1


def with_target(goal: Goal, found: list[Curve], by: Iterable[str] = ("batch_size",)) -> Goal:
    """The goal, with the `default_target` of its rows on each data set for which it has none."""
    targets = {}
    for data, members in by_data_set(found).items():
        given = goal.target_on(data)
        targets[data] = default_target(tuning_groups(members, by)) if given is None else given
    return dataclasses.replace(goal, target=targets)


def default_target(groups: list[list[Curve]]) -> float:
    """The tightest target that every group reaches.

    Two kinds of group are ignored: those that never improve on their start, and those so poor that
    most others pass them at once, and would all look alike. With no group left, the target is NaN.
    It is cut to as few digits as change no crossing, so that it can be printed in full.
    """
    # For each group, its best value at all and its best in the early records. Less is better.
    reached, seen = [], []
    for group in groups:
        scores = [curve.sign * curve.mean for curve in group if not curve.diverged.any()]
        seen += scores
        if gains := [score for score in scores if score.min() < score[0]]:
            early = min(score[: 1 + max(int(_EARLY * len(score)), 1)].min() for score in gains)
            reached.append((min(score.min() for score in gains), early))
    if not reached:
        return math.nan
    reached.sort()
    tightest = reached.pop()[0]
    while sum(best < early <= tightest for best, early in reached) >= max(len(reached) / 2, 2):
        tightest = reached.pop()[0]
    values = np.concatenate(seen)
    return groups[0][0].sign * _rounded_up(float(tightest), below=values[values > tightest].min())


def _rounded_up(value: float, below: float) -> float:
    """`value` with the fewest digits, but at least three, that keep it `below`."""
    contexts = (decimal.Context(digits, decimal.ROUND_CEILING) for digits in range(3, 18))
    candidates = (float(context.create_decimal(repr(value))) for context in contexts)
    return next(candidate for candidate in candidates if candidate < below)


def fastest(
    group: list[Curve], target: float, unit: str = "gradient_evaluations"
) -> Crossing | None:
    """The crossing that takes the least work, of the curves with no diverged run."""
    crossings = [
        Crossing(curve, int(reached.argmax()), target)
        for curve in group
        if not curve.diverged.any() and (reached := _is_at(target, curve, curve.mean)).any()
    ]
    return min(crossings, key=lambda crossing: crossing.order(unit), default=None)


def _is_at(target: float, curve: Curve, values: np.ndarray) -> np.ndarray:
    """By record. A schedule that `sj.tune` fitted to this target counts only at its end."""
    is_fitted = curve.is_scheduled and tuned_for([curve.sweep], curve.metric, "target") == target
    is_judged = curve.step == curve.step[-1] if is_fitted else True
    return is_judged & (curve.sign * values <= curve.sign * target)
