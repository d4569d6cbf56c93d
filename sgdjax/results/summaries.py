"""One row for each data set, method and batch size, at its best settings."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from sgdjax._text import printable
from sgdjax.results.comparisons import HELD_OUT, Results, metric_names, named_results, notes
from sgdjax.results.curves import Curve
from sgdjax.results.equal_work import has_ended_early, is_off_budget, unequal_work_note
from sgdjax.results.goals import Goal, Target
from sgdjax.results.intervals import Interval, final_value, paired_difference
from sgdjax.results.judging import Contest, Standing, judge
from sgdjax.results.selection import best_curve, edges, held_out_note
from sgdjax.results.targets import with_target

_COSTS = {
    "steps_to_target": "step",
    "epochs_to_target": "epoch",
    "gradients_to_target": "gradient_evaluations",
    "passes_to_target": "passes",
    "seconds_to_target": "seconds",
}
_DIFFERENCE = ("difference", "difference_low", "difference_high")


def summary(
    results: Results,
    metric: str | None = None,
    *,
    target: Target = None,
    by: str | Sequence[str] = "batch_size",
    baseline: str | None = None,
    maximize: bool | None = None,
    equal_work: bool = True,
) -> pd.DataFrame:
    """Tabulates the best settings, the final value, the work to a target, and what went wrong.

    `docs/results.md` describes the columns. `attrs["notes"]` holds what a reader should be told.

    Args:
        results: A sweep, a comparison, or a dict of either by data set.
        metric: By default the one that `sj.tune` tuned, or `suboptimality`, or else `loss`.
        target: The value that the mean over seeds is to reach, or a dict of them by data set. By
            default that of `sj.tune`, if it had one. For a sweep, the tightest that every row of
            the data set reaches, leaving out rows that are far behind the rest.
        by: The settings that get rows of their own; the rest are tuned. `()` tunes them all.
        baseline: The method that paired differences are taken from. By default, the best one.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
        equal_work: Whether final values are taken at the work that all methods have done, rather
            than at the end of each run.

    Examples:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1.0], [2.0]], [1.0, 2.0])
        >>> result = sj.sweep(problem, batch_size=2, learning_rate=[0.01, 0.1, 9], seeds=1, steps=9)
        >>> sj.summary(result)[["batch_size", "learning_rate", "runs"]]
           batch_size  learning_rate  runs
        0           2            0.1     3
    """
    goal = Goal.of(results, metric, maximize, target)
    if goal.unit == "passes":  # Those need the number of examples, which a result may have lost.
        goal = dataclasses.replace(goal, unit="gradient_evaluations")
    by = [by] if isinstance(by, str) else list(by)
    finals = judge(results, goal.final, by, equal_work)
    found = [curve for contest in finals.values() for curve in contest.curves]
    settings = list(dict.fromkeys(name for curve in found for name in curve.settings))
    _require_among("by", by, settings)
    if baseline is not None:
        _require_among("baseline", [baseline], list(dict.fromkeys(c.sweep.method for c in found)))
    tuned = [name for name in settings if name not in by]
    swept = [name for name in tuned if any(name in curve.swept for curve in found)]
    recorded = metric_names(named_results(results))
    held_out = [Goal.on(name) for name in recorded if name in HELD_OUT and name != goal.metric]
    races = judge(results, with_target(goal, found, by), by, equal_work=False)
    # It is only asked for its winner, which is found when needed.
    overall = judge(results, goal, equal_work=equal_work)

    rows = []
    for data, contest in finals.items():
        # Settings that were tuned for one goal say little about the other.
        is_tuned = all("tuned_metric" in curve.sweep.result.attrs for curve in contest.curves)
        has_target = goal.target_on(data) is not None
        race = races[data] if has_target or not is_tuned else None
        pairs = list(zip(contest.rows, (race or contest).rows, strict=True))
        if is_tuned and has_target:
            pairs = [(_as_in_race(contest, row, fastest), fastest) for row, fastest in pairs]
        method = baseline or _leader(overall[data])
        baselines = [
            x.entry.curve for x, _ in pairs if x.entry.has_value and x.entry.method == method
        ]
        for row, fastest in pairs:
            entry, curve = row.entry, row.entry.curve if row.entry.has_value else None
            rows.append(
                {"data": data, "method": entry.method}
                | {name: entry.curve.settings.get(name) for name in by}
                | {name: curve.settings.get(name) if curve else None for name in tuned}
                | _final_columns(row, curve)
                | {x.metric: curve.in_metric(x).final if curve else math.nan for x in held_out}
                | _paired_columns(curve, baselines, by)
                | _target_columns(fastest, race.target if race else math.nan, swept)
                | _failure_columns(row.group)
            )

    table = pd.DataFrame(rows)
    unused = [] if any(curve.sweep.data for curve in found) else ["data"]
    if table["method"].nunique() == 1:
        unused += ["baseline", *_DIFFERENCE, "paired_seeds"]
    if all(math.isnan(curve.seconds_per_step) for curve in found):
        unused += ["seconds_to_target"]
    if not any(curve.does_extra_work for curve in found):
        unused += ["passes_to_target"]
    table = table.drop(columns=unused)
    groups = [row.group for contest in finals.values() for row in contest.rows]
    remarks = _remarks(table, groups) + _on_budgets(finals.values())
    table.attrs["notes"] = remarks + notes(named_results(results))
    return table


def _on_budgets(contests: Iterable[Contest]) -> list[str]:
    """A note if the rows of batch sizes are at different work, so that none is the overall best."""
    budgets = ([x.budget for x in contest.curves if x.budget > 0] for contest in contests)
    if all(max(own, default=0) <= 2 * min(own, default=0) for own in budgets):
        return []
    return [
        "Each batch size is shown after its own amount of work. sj.best and the verdict compare "
        "them at equal work, where other settings may win: by=() shows those."
    ]


def _require_among(argument: str, names: list[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            choices = printable(", ".join(known))
            raise ValueError(f"{argument} names {name!r}, but the choices are {choices}.")


def _leader(contest: Contest) -> str:
    """The winning method. A lone one needs no tests of ties."""
    is_open = len(contest.methods) > 1 and contest.ranked
    return contest.ranked[0][0].method if is_open else contest.methods[0]


def _as_in_race(contest: Contest, row: Standing, fastest: Standing) -> Standing:
    """A row of final values, at the batch size that is chosen for the target."""
    own = {entry.batch_size: entry for entry in contest.entries if entry.group[0] in row.group}
    return row._replace(entry=own.get(fastest.entry.batch_size, row.entry))


def _final_columns(row: Standing, curve: Curve | None) -> dict[str, Any]:
    entry, group = row
    at_floor = bool(curve and curve.at_floor)
    return {
        "metric": group[0].metric,
        **(final_value(curve) if curve else Interval(group[0].goal.worst))._asdict(),
        "seeds": len((curve or group[0]).seeds),
        "passes": curve.passes[curve.end] if curve else math.nan,
        "cut_short": bool(curve and curve.is_cut_short),
        "equal_work": not curve or not (math.isnan(curve.budget) or is_off_budget(curve)),
        "failure": "" if curve else entry.failure,
        # Nothing beyond the grid can do better than the floor.
        "at_edge": ", ".join(edges(curve, group)) if curve and not at_floor else "",
        "at_floor": at_floor,
        "ends_worse": bool(curve and curve.ends_worse),
    }


def _paired_columns(curve: Curve | None, baselines: list[Curve], by: list[str]) -> dict[str, Any]:
    """Compares with the baseline at the same batch size if it ran there, or else at its best."""
    difference, seeds = Interval(math.nan), math.nan
    if curve and baselines:
        alike = [
            b for b in baselines if all(b.settings.get(n) == curve.settings.get(n) for n in by)
        ]
        other = best_curve(alike or baselines)
        if other and other is not curve and not (is_off_budget(curve) or is_off_budget(other)):
            difference = paired_difference(curve, other)
            seeds = len(np.intersect1d(curve.seeds, other.seeds))
    return {
        "baseline": baselines[0].sweep.method if baselines else "",
        **dict(zip(_DIFFERENCE, difference, strict=True)),
        "paired_seeds": seeds,
    }


def _target_columns(row: Standing, target: float | None, swept: list[str]) -> dict[str, Any]:
    crossing, group = row.entry.crossing, row.group
    settings = crossing.curve.settings if crossing else {}
    return {
        "target": target,
        **{f"fastest_{name}": settings.get(name) for name in swept},
        "fastest_at_edge": ", ".join(edges(crossing.curve, group)) if crossing else "",
        **{name: crossing.cost(unit) if crossing else math.nan for name, unit in _COSTS.items()},
        "by_first_record": bool(crossing and crossing.is_upper_bound),
    }


def _failure_columns(group: list[Curve]) -> dict[str, int]:
    return {
        "runs": sum(len(curve.seeds) for curve in group),
        "diverged": sum(int(curve.diverged.sum()) for curve in group),
        "undefined": sum(int(curve.undefined.sum()) for curve in group),
        "worsened": sum(int(curve.worsened.sum()) for curve in group),
    }


def _remarks(table: pd.DataFrame, groups: list[list[Curve]]) -> list[str]:
    runs, diverged, undefined, worse = table[["runs", "diverged", "undefined", "worsened"]].sum()
    ends = table.filter(["low", "high", *_DIFFERENCE[1:]])
    found = [curve for group in groups for curve in group]
    remarks = {
        held_out_note(groups): True,
        unequal_work_note(found): True,
        "Longer or costlier runs are read at the work that all have done, before their end. To let "
        "every method finish at the same work, sweep with passes=.": (table["cut_short"].any()),
        "Some settings have no record near that work, so their comparison is rough and is not "
        "paired: keep more records, or sweep with passes=.": any(
            is_off_budget(c) and not has_ended_early(c) for c in found if not c.diverged.any()
        ),
        "An interval that ends at inf is open: rare, very bad runs may make up most of the true "
        "mean. A smaller step size makes them less extreme.": np.isinf(ends).any(axis=None),
        f"{diverged} of {runs} runs diverged. A setting with such a run never wins.": diverged,
        f"{undefined} of {runs} runs did not diverge, but ended with a metric that is NaN or "
        "infinite. A setting with such a run never wins.": undefined,
        "Where even the best setting diverged or ended worse, try smaller step sizes.": (
            (table["failure"] == "diverged") | table["ends_worse"]
        ).any(),
        f"{worse} of {runs} runs ended worse than they began, without diverging.": worse,
        "A setting at the edge of its grid may be beaten by one beyond it: widen the grid.": (
            (table[["at_edge", "fastest_at_edge"]] != "").any(axis=None)
        ),
        "A value at the rounding floor is as small as this precision can show.": (
            table["at_floor"].any()
        ),
        "Work to a target that was reached by the first record is an upper bound: keep more "
        "records, or tighten the target.": table["by_first_record"].any(),
    }
    return [remark for remark, applies in remarks.items() if remark and applies]
