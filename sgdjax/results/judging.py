"""The one judge of results. `best`, `summary`, `ranking`, the verdict and the plots are its views.

Each method at each batch size is an *entry*, which counts at its best settings. A method's
*choice* is its largest batch size that does as well as its best, since that takes fewer steps. The
*winner* is the choice of the method with the best entry.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from sgdjax._text import printable
from sgdjax.results.comparisons import Results
from sgdjax.results.curves import WORK_TOLERANCE, Curve, by_data_set, curves, grouped, tuning_groups
from sgdjax.results.equal_work import at_equal_work, is_over_budget, unequal_work_note
from sgdjax.results.goals import Goal
from sgdjax.results.intervals import Interval, Work, final_value, resampled_work, work_ratio
from sgdjax.results.selection import best_curve, edges, failure, final_order
from sgdjax.results.targets import Crossing, fastest
from sgdjax.results.ties import ends_alike, tiers

#: With fewer seeds, a tie says too little to pass over the best batch size for a larger one.
_SEEDS_TO_TRUST_A_TIE = 8
#: The first of these that was recorded is reported.
_HELD_OUT = {"test_accuracy": "accuracy", "test_rmse": "RMSE", "test_loss": "loss"}


class HeldOut(NamedTuple):
    """A mean over seeds on the held-out data. Its `name` is `accuracy`, `RMSE` or `loss`."""

    name: str
    value: float


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One method at one batch size.

    Attributes:
        group: Its curves, one for each setting that was run.
        curve: The best of them, or any if all failed. Its `end` is the record that is judged.
        failure: Why it has no place in the order, if so: `diverged`, `undefined`, `no progress`
            (on the training loss), `not reached`, or `more work` (than the others at any record).
        crossing: Where that curve reaches the target, if there is one.
    """

    group: list[Curve]
    curve: Curve
    failure: str
    crossing: Crossing | None = None

    @classmethod
    def of(cls, group: list[Curve], target: float | None = None) -> "Entry":
        """Judges the curves by their work to the target, or else by their final value."""
        if target is not None and (crossing := fastest(group, target, group[0].goal.unit)):
            there = dataclasses.replace(crossing.curve, end=crossing.record)
            return cls(group, there, "", crossing)
        if (curve := best_curve(group)) is None:
            return cls(group, group[0], failure(group))
        if curve.is_idle:
            return cls(group, curve, "no progress")
        if target is not None:
            return cls(group, curve, "not reached")
        return cls(group, curve, "more work" if is_over_budget(curve) else "")

    @property
    def has_value(self) -> bool:
        """Whether `curve` is a best one, in which every run has a value."""
        return self.failure not in ("diverged", "undefined")

    @property
    def method(self) -> str:
        return self.curve.sweep.method

    @property
    def batch_size(self) -> Any:
        return self.curve.settings.get("batch_size", math.nan)

    @property
    def steps(self) -> int:
        return int(self.curve.step[self.curve.end])

    @property
    def passes(self) -> float:
        return float(self.curve.passes[self.curve.end])

    @functools.cached_property
    def score(self) -> Interval:
        """The work to the target, or else the final mean, with its 95% interval."""
        return self._work.interval if self.crossing else final_value(self.curve)

    @property
    def order(self) -> tuple[Any, ...]:
        """Sorts the better entry first."""
        return self.crossing.order(self._unit) if self.crossing else final_order(self.curve)

    def ties_with(self, other: "Entry") -> bool:
        """Whether neither the seeds nor the records can show that this is behind `other`."""
        if not (self.crossing and other.crossing):
            return ends_alike(self.curve, other.curve)
        if self.crossing.earliest_cost(self._unit) < other.crossing.cost(self._unit):
            return True
        return self.order <= other.order or work_ratio(self._work, other._work).low <= 1

    @functools.cached_property
    def held_out(self) -> HeldOut | None:
        """At the record that is judged, if it was measured."""
        result = self.curve.sweep.result
        metric = next((name for name in _HELD_OUT if name in result), None)
        if metric is None or self.failure:
            return None
        values = self.curve.in_metric(Goal.on(metric)).values[:, self.curve.end]
        loss = result.attrs.get("loss_name", result.attrs.get("problem"))
        if (metric, loss) == ("test_loss", "ridge"):
            # That loss is half the squared error, and a held-out loss has no regulariser.
            return HeldOut("RMSE", float(((2 * values) ** 0.5).mean()))
        return HeldOut(_HELD_OUT[metric], float(values.mean()))

    @property
    def outcome(self) -> str:
        """How the search of `sj.tune` ended. Empty for a sweep."""
        return str(self.recorded("outcome", ""))

    def recorded(self, name: str, default: Any = math.nan) -> Any:
        """What `sj.tune` noted for this batch size, or for all of them."""
        result = self.curve.sweep.result
        if name not in result.variables:
            return result.attrs.get(name, default)
        own = {"batch_size": self.batch_size} if "batch_size" in result[name].dims else {}
        return result[name].sel(own).item()

    @property
    def is_plain(self) -> bool:
        """Whether the method needs only a batch at a time, and so suits large models."""
        attrs = self.curve.sweep.result.attrs
        return attrs.get("estimator", "minibatch") == "minibatch" and attrs.get("sampler") != "full"

    @property
    def at_edge(self) -> list[str]:
        """The settings that lie at an end of their grid, and might do better beyond it."""
        return [] if self.curve.at_floor else edges(self.curve, self.group)

    @property
    def is_confined(self) -> bool:
        """Whether a wider grid or range might do better."""
        return bool(self.at_edge) or self.outcome == "range_end"

    @property
    def _unit(self) -> str:
        return self.curve.goal.unit

    @functools.cached_property
    def _work(self) -> Work:
        assert self.crossing
        return resampled_work(self.crossing, self._unit)


class Standing(NamedTuple):
    """A method at one value of each setting that gets rows of its own.

    Attributes:
        entry: Its choice. If all its entries failed, the one that came nearest.
        group: All its curves.
    """

    entry: Entry
    group: list[Curve]


@dataclasses.dataclass(frozen=True, eq=False)
class Contest:
    """The judged table of one data set. The tests of ties are made only when they are read.

    Attributes:
        curves: One for each method and setting.
        by: The settings that get rows of their own.
        target: What was to be reached, or None.
        is_race: Whether entries are judged by their work to the target. If there is none, or no
            entry reached it, they are judged by their final value.
    """

    curves: list[Curve]
    by: tuple[str, ...]
    target: float | None
    is_race: bool

    @functools.cached_property
    def entries(self) -> list[Entry]:
        return [*map(self.entry, tuning_groups(self.curves, (*self.by, "batch_size")))]

    def entry(self, group: list[Curve]) -> Entry:
        """Any of the contest's curves, judged as its entries are."""
        return Entry.of(group, self.target if self.is_race else None)

    @functools.cached_property
    def rows(self) -> list[Standing]:
        groups = tuning_groups(self.curves, self.by)
        own = grouped(self.entries, lambda entry: entry.curve.key(self.by)).values()
        return [Standing(self._choice(x), group) for x, group in zip(own, groups, strict=True)]

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(entry.method for entry in self.entries))

    def of(self, method: str) -> list[Entry]:
        """A method's entries, by batch size."""
        own = (entry for entry in self.entries if entry.method == method)
        return sorted(own, key=lambda entry: entry.batch_size)

    def best(self, method: str) -> Entry | None:
        """A method's entry with the best score, unless all failed."""
        return _best(self.of(method))

    def choice(self, method: str) -> Entry:
        """The entry in a method's row. If it has several rows, the best."""
        return _nearest([row.entry for row in self.rows if row.entry.method == method])

    @functools.cached_property
    def winner(self) -> Entry | None:
        """The entry to recommend, unless all failed."""
        best = _best(self.entries)
        return next((row.entry for row in self.rows if best and best.group[0] in row.group), None)

    @property
    def best_plain(self) -> Entry | None:
        """The choice of the best method that `is_plain`, of batches smaller than the data."""
        plain = [x for x in self.entries if x.is_plain and x.batch_size < x.recorded("n")]
        best = _best(plain)
        return best and self._choice([entry for entry in plain if entry.method == best.method])

    @functools.cached_property
    def ranked(self) -> list[list[Entry]]:
        """The `tiers` of the rows that have a score, in the order of their methods' best."""

        def is_level(row: Entry, leader: Entry) -> bool:
            if row.failure or leader.failure:
                return row.ties_with(leader)
            own = (entry for entry in self.of(row.method) if not entry.failure)
            return any(self._is_level(entry, leader) for entry in own)

        # A final value without progress is still a score, though never one to recommend.
        allowed = ("",) if self.is_race else ("", "no progress")
        scored = (row.entry for row in self.rows if row.entry.failure in allowed)
        return tiers(scored, lambda row: _nearest(self.of(row.method)).order, is_level)

    @functools.cached_property
    def tied(self) -> list[Entry]:
        """The winner, and the entries that cannot be told from it or from the best."""
        winner = self.winner
        return [entry for entry in self.entries if winner and self._is_level(entry, winner)]

    @property
    def leaders(self) -> list[str]:
        """The winning method and those that tie with it."""
        return list(dict.fromkeys(entry.method for entry in self.tied))

    @property
    def unequal_work(self) -> str:
        """A note if schedules of different lengths make the work unequal. Otherwise empty."""
        return unequal_work_note(entry.curve for entry in self.entries)

    def require_comparable(self) -> None:
        """Refuses to choose among different objectives, or by a target that takes no work."""
        if name := next((x for curve in self.curves for x in curve.objective_settings), ""):
            raise ValueError(
                f"{name} changes the problem itself, so {self.curves[0].metric} cannot choose it. "
                f"Judge by a metric on validation data, or select one with .sel({name}=...)."
            )
        if any(entry.crossing and not entry.crossing.record for entry in self.entries):
            raise ValueError(
                f"The runs meet the target {self.target:g} at their start. Tighten it."
            )

    @functools.cached_property
    def _tier(self) -> dict[Entry, int]:
        scored = (entry for entry in self.entries if not entry.failure)
        found = tiers(scored, lambda entry: entry.order, Entry.ties_with)
        return {entry: place for place, tier in enumerate(found) for entry in tier}

    def _choice(self, entries: list[Entry]) -> Entry:
        best = _nearest(entries)
        larger = [x for x in entries if x.batch_size > best.batch_size and not x.failure]
        is_free = best.crossing and not best.crossing.record
        if not larger or is_free or len(best.curve.seeds) < _SEEDS_TO_TRUST_A_TIE:
            return best
        # A very noisy entry ties with anything, so its score must also be near the best. The
        # difference of two like means has sqrt(2) times the margin of one.
        mean, *ends = best.score
        low, high = (mean + math.sqrt(2) * (x - mean) if math.isfinite(x) else mean for x in ends)
        high = max(high, WORK_TOLERANCE * mean) if self.is_race else high
        # Nor may it lose to a method that the best entry beats.
        rivals = filter(None, map(self.best, self.methods))
        beaten = [rival for rival in rivals if self._tier[rival] > self._tier[best]]

        def is_as_good(entry: Entry) -> bool:
            is_solved = not self.is_race and entry.curve.solved_at is not None
            is_near = is_solved or low <= entry.score.mean <= high
            is_tied = self._tier[entry] == self._tier[best]
            return is_near and is_tied and all(map(entry.ties_with, beaten))

        return max(filter(is_as_good, larger), key=lambda entry: entry.batch_size, default=best)

    def _is_level(self, entry: Entry, leader: Entry) -> bool:
        if entry.failure == "not reached":
            # It may just have missed the target, so it is judged when the leader got there.
            unit = leader.curve.goal.unit
            work = WORK_TOLERANCE * getattr(leader.curve, unit)[leader.curve.end]
            ends = {curve: int(sum(getattr(curve, unit) <= work)) - 1 for curve in entry.group}
            then = [dataclasses.replace(curve, end=end) for curve, end in ends.items()]
            curve = best_curve([c for c in then if not (c.is_scheduled and c.is_cut_short)])
            return curve is not None and ends_alike(curve, leader.curve)
        if entry.failure:
            return False
        return self._tier[entry] <= self._tier[leader] or entry.ties_with(leader)


def judge(
    results: Results, goal: Goal, by: Iterable[str] = (), equal_work: bool = True
) -> dict[str, Contest]:
    """The contest on each data set, whose name is empty if there is only one.

    Args:
        results: A sweep, a comparison, or a dict of either by data set.
        goal: What to judge by.
        by: The settings that get rows of their own. The rest are chosen.
        equal_work: Whether final values are taken at the work that all have done.
    """
    contests, by = {}, tuple(by)
    for data, found in by_data_set(curves(results, goal)).items():
        target = goal.target_on(data)
        is_race = target is not None and fastest(found, target) is not None
        found = at_equal_work(found, by) if equal_work and not is_race else found
        contests[data] = Contest(found, by, target, is_race)
    return contests


def judged_curves(
    results: Results, goal: Goal, by: Iterable[str] = (), equal_work: bool = True
) -> list[Curve]:
    """The curves of all contests, for a reader that needs only their `best_curve`s."""
    return [x for one in judge(results, goal, by, equal_work).values() for x in one.curves]


def judge_batch_sizes(results: Results, goal: Goal) -> dict[str, Contest]:
    """`judge`, for a reader that goes on to compare batch sizes by their work."""
    contests = judge(results, goal)
    for contest in contests.values():
        for curve in contest.curves:
            if "batch_size" not in curve.settings or np.isnan(curve.passes).any():
                raise ValueError(
                    f"The result of {printable(curve.sweep.method)} has lost its batch_size, its "
                    "gradient_evaluations or its attrs. Select from it rather than reduce over it. "
                    "If it is an earlier version's checkpoint, repeat its call to complete it."
                )
        contest.require_comparable()
    return contests


def _best(entries: Iterable[Entry]) -> Entry | None:
    return min((x for x in entries if not x.failure), key=lambda entry: entry.order, default=None)


def _nearest(entries: list[Entry]) -> Entry:
    """The best entry or, if all failed, the one that ended best."""
    valued = (entry for entry in entries if entry.has_value)
    return _best(entries) or min(valued, key=lambda x: final_order(x.curve), default=entries[0])
