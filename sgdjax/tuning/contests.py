"""Every method at every batch size, judged against the others, and the one to recommend."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from sgdjax._text import printable
from sgdjax.results import ties
from sgdjax.results.comparisons import (
    Results,
    as_tree,
    metric_names,
    named_results,
    training_metric,
    tuned_for,
)
from sgdjax.results.curves import WORK_TOLERANCE, Curve, curves, in_metric, tuning_groups
from sgdjax.results.equal_work import at_equal_work, unequal_work_note
from sgdjax.results.intervals import Interval
from sgdjax.results.selection import edges, failure
from sgdjax.results.targets import Target, fastest, targets_by_data_set

#: With fewer seeds, a tie says too little to pass over the best batch size for a larger one.
_SEEDS_TO_TRUST_A_TIE = 8
#: The first of these that was recorded is reported.
_HELD_OUT = ("test_accuracy", "test_rmse", "test_loss")


class HeldOut(NamedTuple):
    """A mean over seeds on the held-out data. Its `name` is `accuracy`, `RMSE` or `loss`."""

    name: str
    value: float


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One method at one batch size.

    Attributes:
        group: Its curves, one for each setting that was run.
        standing: How the best of them did.
        curve: That curve. Its `end` is the record at which it is judged.
        failure: As in `Standing`, or `no progress` if no setting lowered the training loss.
        held_out: At that record, if it was measured.
    """

    group: list[Curve]
    standing: ties.Standing
    curve: Curve
    failure: str
    held_out: HeldOut | None

    @property
    def method(self) -> str:
        return self.curve.sweep.method

    @property
    def batch_size(self) -> Any:
        return self.curve.settings["batch_size"]

    @property
    def steps(self) -> int:
        return int(self.curve.step[self.curve.end])

    @property
    def passes(self) -> float:
        return float(self.curve.passes[self.curve.end])

    @property
    def outcome(self) -> str:
        """How the search of `sj.tune` ended. Empty for a sweep."""
        outcome = self.curve.sweep.result.get("outcome")
        if outcome is not None and "batch_size" in outcome.dims:
            outcome = outcome.sel(batch_size=self.batch_size)
        return "" if outcome is None else str(outcome.item())

    @property
    def at_edge(self) -> list[str]:
        """The settings that lie at an end of their grid, and might do better beyond it."""
        return [] if self.curve.at_floor else edges(self.curve, self.group)

    @property
    def is_confined(self) -> bool:
        """Whether a wider grid or range might do better."""
        return bool(self.at_edge) or self.outcome == "range_end"


@dataclasses.dataclass(frozen=True, eq=False)
class Contest:
    """The entries of one data set.

    Attributes:
        entries: By method, and then by batch size.
        target: What was to be reached, or None.
        is_race: Whether entries are judged by their work to the target. If there is none, or no
            entry reached it, they are judged by their final value at equal work.
    """

    entries: list[Entry]
    target: float | None
    is_race: bool

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(entry.method for entry in self.entries))

    @functools.cached_property
    def winner(self) -> Entry | None:
        """The entry to recommend, unless all failed."""
        return next((self.choice(e.method) for e in self.entries if e.standing.is_best), None)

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

    def of(self, method: str) -> list[Entry]:
        """A method's entries, by batch size."""
        return [entry for entry in self.entries if entry.method == method]

    def best(self, method: str) -> Entry | None:
        """A method's entry with the best score, unless all failed."""

        def rank(entry: Entry) -> tuple[float, bool, float]:
            standing, sign = entry.standing, 1 if self.is_race else entry.curve.sign
            return standing.rank, not standing.is_best, sign * standing.score.mean

        return min((e for e in self.of(method) if not e.failure), key=rank, default=None)

    def choice(self, method: str) -> Entry | None:
        """A method's largest batch size that does as well as its best, since it saves steps."""
        best = self.best(method)
        if best is None or len(best.curve.seeds) < _SEEDS_TO_TRUST_A_TIE:
            return best
        mean, *ends = best.standing.score
        # A very noisy entry ties with anything, so its score must also be near the best. The
        # difference of two like means has sqrt(2) times the margin of one.
        low, high = (mean + math.sqrt(2) * (x - mean) if math.isfinite(x) else mean for x in ends)
        high = max(high, WORK_TOLERANCE * mean) if self.is_race else high
        behind = [
            [rival.standing.curve]
            for rival in map(self.best, self.methods)
            if rival and rival.standing.rank > best.standing.rank
        ]

        def is_as_good(entry: Entry) -> bool:
            standing = entry.standing
            if standing.rank != best.standing.rank or not low <= standing.score.mean <= high:
                return False
            # Nor may it lose to a method that the best one beats.
            return self.standings([[standing.curve], *behind])[0].is_tied

        larger = (e for e in self.of(method)[::-1] if e.batch_size > best.batch_size)
        return next((entry for entry in larger if not entry.failure and is_as_good(entry)), best)

    def standings(self, groups: list[list[Curve]]) -> list[ties.Standing]:
        """Judges other groups of this contest's curves in the same way."""
        return _standings(groups, self.target if self.is_race else None)

    def _is_level(self, entry: Entry, winner: Entry) -> bool:
        if entry.failure == "not reached":
            # It may just have missed the target, so it is judged when the winner got there.
            work = WORK_TOLERANCE * winner.passes
            then = [dataclasses.replace(c, end=int(sum(c.passes <= work)) - 1) for c in entry.group]
            then = [curve for curve in then if not (curve.is_scheduled and curve.is_cut_short)]
            return bool(then) and ties.by_final_value([[winner.curve], then])[1].is_tied
        if entry.failure or entry.standing.is_tied or winner.standing.is_best:
            return entry.standing.is_tied
        return self.standings([[winner.standing.curve], [entry.standing.curve]])[1].is_tied


def contests(
    results: Results, metric: str | None, target: Target, maximize: bool | None
) -> dict[str, Contest]:
    """The contest on each data set. The defaults are what `sj.tune` was given."""
    by_data: dict[str, dict[str, xr.Dataset]] = {}
    for data, method, result in named_results(results):
        by_data.setdefault(data, {})[method] = result
    # Each is read by itself, since one may have an accuracy and the next an RMSE.
    return {
        data: _contest({data: as_tree(methods)}, metric, target, maximize)
        for data, methods in by_data.items()
    }


def _contest(
    results: Results, metric: str | None, target: Target, maximize: bool | None
) -> Contest:
    found, sweeps = curves(results, metric, maximize), named_results(results)
    _require_whole(found)
    goal = None
    if target is not None or tuned_for(sweeps, found[0].metric, "target") is not None:
        [goal] = targets_by_data_set(found, target).values()
    is_race = goal is not None and fastest(found, goal) is not None
    found = found if is_race else at_equal_work(found, by=())

    training = in_metric(found, results, training_metric(sweeps))
    idle = {
        c for c, loss in training.items() if not _improves(c if c.metric == loss.metric else loss)
    }
    held_out = next((name for name in _HELD_OUT if name in metric_names(sweeps)), None)
    tested = in_metric(found, results, held_out) if held_out else {}

    methods = [sweep.method for sweep in sweeps]
    groups = tuning_groups(found)
    groups.sort(key=lambda g: (methods.index(g[0].sweep.method), g[0].settings["batch_size"]))
    # Reaching the target is progress enough.
    running = [[curve for curve in group if is_race or curve not in idle] for group in groups]
    standings = iter(_standings([one for one in running if one], goal if is_race else None))
    entries = []
    for group, runners in zip(groups, running, strict=True):
        standing = next(standings) if runners else _absent(group)
        curve, reason = standing.curve, standing.failure
        if reason and idle.issuperset(group):
            reason = failure(group) or "no progress"
        crossing = fastest([curve], goal) if goal is not None and is_race else None
        end = crossing.record if crossing else curve.end
        score = _held_out(tested[curve], end) if tested and not reason else None
        entries.append(Entry(group, standing, dataclasses.replace(curve, end=end), reason, score))
    return Contest(entries, goal, is_race)


def _require_whole(found: list[Curve]) -> None:
    for curve in found:
        if "batch_size" not in curve.settings or np.isnan(curve.passes).any():
            raise ValueError(
                f"The result of {printable(curve.sweep.method)} has lost its batch_size, its "
                "gradient_evaluations or its attrs. Select from it rather than reduce over it."
            )


def _standings(groups: list[list[Curve]], target: float | None) -> list[ties.Standing]:
    return ties.by_final_value(groups) if target is None else ties.by_work(groups, target)


def _absent(group: list[Curve]) -> ties.Standing:
    return ties.Standing(group[0], Interval(math.nan), math.inf, False, False, "no progress")


def _improves(curve: Curve) -> bool:
    """Whether the mean ends better than it began. A lone record shows nothing to the contrary."""
    return len(curve.mean) == 1 or curve.sign * curve.final < curve.sign * curve.mean[0]


def _held_out(curve: Curve, record: int) -> HeldOut:
    values, attrs = curve.values[:, record], curve.sweep.result.attrs
    if curve.metric == "test_accuracy":
        return HeldOut("accuracy", float(values.mean()))
    if curve.metric == "test_rmse":
        return HeldOut("RMSE", float(values.mean()))
    if attrs.get("loss_name", attrs.get("problem")) == "ridge":
        # That loss is half the squared error, and a held-out loss has no regulariser.
        return HeldOut("RMSE", float(np.sqrt(2 * values).mean()))
    return HeldOut("loss", float(values.mean()))
