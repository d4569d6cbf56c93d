"""One row for each data set and method: its score, its rank, and whether it ties with the best."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from sgdjax._text import printable
from sgdjax.results import ties
from sgdjax.results.comparisons import Results, checked_metric, named_results, notes, tuned_for
from sgdjax.results.curves import (
    WORK_UNITS,
    Curve,
    by_data_set,
    curves,
    require_work,
    tuning_groups,
)
from sgdjax.results.equal_work import is_off_budget, tuned_and_shown, unequal_work_note
from sgdjax.results.selection import best_curve, edges, held_out_note
from sgdjax.results.targets import Target, targets_by_data_set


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
    """Ranks the methods on each data set, each at its best settings, and finds the best's ties.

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
    sweeps = named_results(results)
    metric = checked_metric(sweeps, metric)
    if measure is None:
        tuned = [tuned_for([sweep], metric, "target") for sweep in sweeps]
        has_target = target is not None or None not in tuned
        measure = "passes" if has_target else "final"
    if measure == "final":
        if target is not None:
            raise ValueError("A final value has no target. Leave out measure, or target.")
        shown = tuned_and_shown(results, metric, tune_on or metric, maximize, equal_work, by=())
        rows, found = _by_final_value(shown), list(shown)
    elif measure in WORK_UNITS:
        if tune_on not in (None, metric):
            raise ValueError("Work is counted at the fastest settings. Leave out tune_on.")
        found = curves(results, metric, maximize)
        rows = _by_work(found, target, measure)
    else:
        raise ValueError(f"measure must be final, {', '.join(WORK_UNITS)}, but got {measure!r}.")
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


def _by_final_value(shown: Mapping[Curve, Curve]) -> list[dict[str, Any]]:
    rows = []
    for members in by_data_set(shown).values():
        groups = tuning_groups(members, by=())
        winners = [best_curve(group) for group in groups]
        standings = ties.by_final_value(
            [[shown[curve or group[0]]] for curve, group in zip(winners, groups, strict=True)]
        )
        for standing, group in zip(standings, groups, strict=True):
            curve, is_valid = standing.curve, not standing.failure
            rows.append(
                _row(standing, standings, group, "final")
                | {
                    "tuned_on": group[0].metric,
                    "passes": curve.passes[curve.end] if is_valid else math.nan,
                    "equal_work": not (math.isnan(curve.budget) or is_off_budget(curve)),
                    "at_floor": is_valid and curve.at_floor,
                    "ends_worse": is_valid and curve.ends_worse,
                }
            )
    return rows


def _by_work(found: list[Curve], target: Target, unit: str) -> list[dict[str, Any]]:
    require_work("measure", unit, found)
    targets = targets_by_data_set(found, target)
    rows = []
    for data, members in by_data_set(found).items():
        groups = tuning_groups(members, by=())
        standings = ties.by_work(groups, targets[data], unit)
        rows += [
            _row(standing, standings, group, unit) | {"target": targets[data]}
            for standing, group in zip(standings, groups, strict=True)
        ]
    return rows


def _row(
    standing: ties.Standing, rivals: list[ties.Standing], group: list[Curve], measure: str
) -> dict[str, Any]:
    curve, ratio = standing.curve, math.inf
    if not standing.failure:
        best = next(rival.score.mean for rival in rivals if rival.is_best)
        is_cost = best > 0 and (measure != "final" or curve.sign > 0)
        ratio = standing.score.mean / best if is_cost else math.nan
    is_limited = standing.failure or (measure == "final" and curve.at_floor)
    return {
        "data": curve.sweep.data,
        "method": curve.sweep.method,
        **({} if standing.failure else curve.settings),
        "metric": curve.metric,
        "measure": measure,
        **standing.score._asdict(),
        "seeds": len(curve.seeds),
        "rank": standing.rank,
        "is_best": standing.is_best,
        "is_tied": standing.is_tied,
        "ratio": ratio,
        "failure": standing.failure,
        "at_edge": "" if is_limited else ", ".join(edges(curve, group)),
    }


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
