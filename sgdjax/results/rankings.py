"""One row for each data set and method: its score, its rank, and whether it ties with the best."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from sgdjax._text import printable
from sgdjax.results.comparisons import Results, named_results, notes
from sgdjax.results.curves import (
    WORK_UNITS,
    Curve,
    by_data_set,
    curves,
    require_work,
    tuning_groups,
)
from sgdjax.results.equal_work import is_off_budget, unequal_work_note
from sgdjax.results.goals import Goal, Target, shown_and_tuned
from sgdjax.results.intervals import Interval
from sgdjax.results.judging import Contest, Entry, judge
from sgdjax.results.selection import edges, held_out_note
from sgdjax.results.targets import with_target


def ranking(
    results: Results,
    metric: str | None = None,
    *,
    measure: str | None = None,
    target: Target = None,
    tune_on: str | None = None,
    maximize: bool | None = None,
    equal_work: bool = True,
) -> pd.DataFrame:
    """Ranks the methods on each data set, as `sj.best` sets them, and finds the best's ties.

    A method ties with the best if the 95% interval of their difference, paired by seed, holds
    zero. `sj.results.to_latex` and `to_markdown` lay the ranking out as methods by data sets.

    Args:
        results: A comparison, from `sj.compare` or `sj.tune`, or a dict of them by data set.
        metric: By default the one that `sj.tune` tuned, or `suboptimality`, or else `loss`.
        measure: `final` ranks the metric's final mean. `passes`, `epoch`, `step`,
            `gradient_evaluations` or `seconds` ranks the work until the mean reaches the target.
            By default `passes` if a target is given or was tuned for, or else `final`.
        target: A value, or a dict of them by data set. By default, that of `sj.summary`.
        tune_on: The metric that chooses the settings of a final value. By default, `metric`.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
        equal_work: Whether final values are taken at the work that all methods have done.

    Returns:
        The `data`, the `method` and its settings; its score, as `mean`, `low` and `high`; its
        `rank`; `is_best` and `is_tied`; and its `ratio` to the best score. `docs/results.md` has
        the other columns, and `attrs["notes"]` holds what a reader should be told.

    Examples:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1.0], [2.0]], [1.0, 2.0])
        >>> rates = {"slow": 0.01, "fast": 0.1, "copy": 0.1}
        >>> methods = {name: dict(learning_rate=rate) for name, rate in rates.items()}
        >>> results = sj.compare(problem, methods, batch_size=1, seeds=8, steps=9)
        >>> sj.results.ranking(results)[["method", "rank", "is_tied"]]
          method  rank  is_tied
        0   slow   3.0    False
        1   fast   1.5     True
        2   copy   1.5     True
    """
    sweeps, goal = named_results(results), Goal.of(results, metric, maximize, target)
    if measure is None:
        has_target = all(goal.target_on(sweep.data) is not None for sweep in sweeps)
        measure = "passes" if has_target else "final"
    if measure == "final":
        if target is not None:
            raise ValueError("A final value has no target. Leave out measure, or target.")
        _, chooser = shown_and_tuned(results, metric, tune_on or goal.metric, maximize)
        judged = judge(results, chooser.final, equal_work=equal_work)
    elif measure in WORK_UNITS:
        if tune_on not in (None, goal.metric):
            raise ValueError("Work is counted at the fastest settings. Leave out tune_on.")
        require_work("measure", measure, found := curves(results, goal))
        judged = judge(results, dataclasses.replace(with_target(goal, found), unit=measure))
    else:
        raise ValueError(f"measure must be final, {', '.join(WORK_UNITS)}, but got {measure!r}.")
    rows = [row for contest in judged.values() for row in _rows(contest, goal, measure)]
    found = [curve for contest in judged.values() for curve in contest.curves]
    table = pd.DataFrame(rows)
    settings = list(dict.fromkeys(name for curve in found for name in curve.settings))
    first = ["data", "method", *settings]
    table = table.reindex(columns=[*first, *(name for name in table if name not in first)])
    table.attrs["notes"] = _remarks(table, found) + notes(sweeps)
    return table


def mean_ranks(table: pd.DataFrame) -> pd.Series:
    """Each method's mean rank over the data sets of a ranking, best first."""
    return _by_method(table, "rank").mean(axis=1).sort_values(kind="stable").rename("mean rank")


def performance_profile(table: pd.DataFrame) -> pd.DataFrame:
    """The share of the data sets on which each method is within a factor of the best.

    This is the profile of Dolan and Moré, "Benchmarking optimization software with performance
    profiles" (2002). A method that failed on a data set is within no factor of the best there.

    Args:
        table: A ranking by work, or by a final value that is positive and minimised.

    Returns:
        A column for each method, and a row for each factor at which some share rises.
    """
    ratios = _by_method(table, "ratio")
    if ratios.isna().any(axis=None):
        raise ValueError(
            "A performance profile needs scores that are positive, and better when less. Rank by "
            "the work to a target, with measure='passes'."
        )
    factors = np.union1d(1, ratios.values[np.isfinite(ratios.values)])
    shares = (ratios.values <= factors[:, None, None]).mean(axis=2)
    return pd.DataFrame(shares, pd.Index(factors, name="factor"), ratios.index)


def is_ranking(table: Any) -> bool:
    """Whether `table` has the columns of a ranking, and at least one row."""
    return isinstance(table, pd.DataFrame) and not table.empty and "is_tied" in table


def is_complete(table: pd.DataFrame) -> bool:
    """Whether every method ran on every data set."""
    return len(table) == table["method"].nunique() * table["data"].nunique()


def _by_method(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """One column of a ranking, as methods by data sets."""
    if not is_ranking(table):
        raise ValueError("Expected the table of sj.results.ranking(results).")
    if not is_complete(table):
        counts = table["method"].value_counts()
        missing = printable(", ".join(counts.index[counts < table["data"].nunique()]))
        raise ValueError(f"Every method must have run on every data set, but {missing} did not.")
    return table.pivot(index="method", columns="data", values=column).loc[table["method"].unique()]


def _rows(chosen: Contest, goal: Goal, measure: str) -> Iterator[dict[str, Any]]:
    """Each method at the settings that `chosen` picks, ranked on the goal's metric."""
    chosen.require_comparable()
    contest = chosen
    if chosen.curves[0].metric != goal.metric:
        shown = [row.entry.curve.in_metric(goal) for row in chosen.rows]
        contest = dataclasses.replace(chosen, curves=shown)
    # If nothing reached the target, the judge went by final values, which are no work.
    tiers = contest.ranked if contest.is_race or measure == "final" else []
    ranks: dict[Entry, float] = {}
    for tier in tiers:
        ranks |= dict.fromkeys(tier, len(ranks) + (len(tier) + 1) / 2)
    least = min((entry.score.mean for entry in ranks), default=math.nan)
    for (entry, _), (_, group) in zip(contest.rows, chosen.rows, strict=True):
        curve, (failure, score) = entry.curve, _score(entry, measure)
        ratio = score.mean / least if least > 0 and (contest.is_race or goal.sign > 0) else math.nan
        is_limited = failure or (measure == "final" and curve.at_floor)
        row = {
            "data": curve.sweep.data,
            "method": entry.method,
            **({} if failure else curve.settings),
            "metric": goal.metric,
            "measure": measure,
            **score._asdict(),
            "seeds": len(curve.seeds),
            # Those that have no place share the last ones.
            "rank": ranks.get(entry, (len(ranks) + 1 + len(contest.rows)) / 2),
            "is_best": bool(tiers) and entry is tiers[0][0],
            "is_tied": bool(tiers) and entry in tiers[0],
            "ratio": math.inf if failure else ratio,
            "failure": failure,
            "at_edge": "" if is_limited else ", ".join(edges(curve, group)),
        }
        if measure != "final":
            yield row | {"target": contest.target}
            continue
        yield row | {
            "tuned_on": group[0].metric,
            "passes": math.nan if failure else entry.passes,
            "equal_work": not (math.isnan(curve.budget) or is_off_budget(curve)),
            "at_floor": not failure and curve.at_floor,
            "ends_worse": not failure and curve.ends_worse,
        }


def _score(entry: Entry, measure: str) -> tuple[str, Interval]:
    """Why an entry has no score, if so, and the score. One without progress still has a value."""
    if measure != "final" and not entry.crossing:
        return "not reached" if entry.has_value else entry.failure, Interval(math.inf)
    score = entry.score if entry.has_value else Interval(entry.curve.goal.worst)
    return "" if entry.failure == "no progress" else entry.failure, score


def _remarks(table: pd.DataFrame, found: list[Curve]) -> list[str]:
    remarks = [held_out_note(tuning_groups(found, by=())), unequal_work_note(found)]
    for members in by_data_set(found).values():
        seeds = [set(group[0].seeds) for group in tuning_groups(members, by=())]
        if len(seeds) > 1 and len(set.intersection(*seeds)) < 2:
            remarks.append(
                "Methods that share fewer than two seeds are not paired, and a single seed is "
                "taken to have no noise. Run all on the same seeds to judge ties."
            )
    if count := (table["at_edge"] != "").sum():
        remarks.append(
            f"In {count} of {len(table)} entries a best setting is at the edge of its grid, so a "
            "wider grid may do better."
        )
    if np.isinf(table[["low", "high"]]).any(axis=None):
        remarks.append("An interval is left open where the seeds cannot bound it.")
    if "tuned_on" in table:
        if table["at_floor"].any():
            remarks.append("A value marked ≤ is as small as this precision can show.")
        if worse := table.loc[table["ends_worse"], ["method", "data"]].values.tolist():
            names = "; ".join(" on ".join(filter(None, name)) for name in worse)
            remarks.append(f"These ended worse than they began: {names}.")
    return [remark for remark in dict.fromkeys(remarks) if remark]
