"""One row for each data set, method and batch size, at its best settings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from sgdjax._text import printable
from sgdjax.results.comparisons import (
    HELD_OUT,
    Results,
    metric_names,
    named_results,
    notes,
    tuned_for,
)
from sgdjax.results.curves import Curve, by_data_set, curves, grouped, in_metric, tuning_groups
from sgdjax.results.equal_work import (
    at_equal_work,
    has_ended_early,
    is_off_budget,
    unequal_work_note,
)
from sgdjax.results.intervals import Interval, final_value, paired_difference
from sgdjax.results.selection import best_curve, edges, failure, held_out_note
from sgdjax.results.targets import Target, fastest, targets_by_data_set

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
    found = curves(results, metric, maximize)
    by = [by] if isinstance(by, str) else list(by)
    settings = list(dict.fromkeys(name for curve in found for name in curve.settings))
    _require_among("by", by, settings)
    if baseline is not None:
        _require_among("baseline", [baseline], list(grouped(found, lambda c: c.sweep.method)))
    found = at_equal_work(found, by) if equal_work else found
    tuned = [name for name in settings if name not in by]
    swept = [name for name in tuned if any(name in curve.swept for curve in found)]
    held_out = {
        name: in_metric(found, results, name)
        for name in metric_names(named_results(results))
        if name in HELD_OUT and name != found[0].metric
    }
    targets = targets_by_data_set(found, target, by)
    for data, members in by_data_set(found).items():
        # Settings that were tuned for a final value say little about the work to any other.
        if target is None and all(map(_was_tuned_without_target, members)):
            targets[data] = math.nan

    rows = []
    for data, members in by_data_set(found).items():
        groups = tuning_groups(members, by)
        winners = [best_curve(group) for group in groups]
        baselines = _baselines(winners, baseline)
        for group, curve in zip(groups, winners, strict=True):
            rows.append(
                {"data": data, "method": group[0].sweep.method}
                | {name: group[0].settings.get(name) for name in by}
                | {name: curve.settings.get(name) if curve else None for name in tuned}
                | _final_columns(group, curve)
                | {name: of[curve].final if curve else math.nan for name, of in held_out.items()}
                | _paired_columns(curve, baselines, by)
                | _target_columns(group, targets[data], swept)
                | _failure_columns(group)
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
    table.attrs["notes"] = _remarks(table, tuning_groups(found, by)) + notes(named_results(results))
    return table


def _require_among(argument: str, names: list[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            choices = printable(", ".join(known))
            raise ValueError(f"{argument} names {name!r}, but the choices are {choices}.")


def _was_tuned_without_target(curve: Curve) -> bool:
    is_tuned = "tuned_metric" in curve.sweep.result.attrs
    return is_tuned and tuned_for([curve.sweep], curve.metric, "target") is None


def _baselines(winners: list[Curve | None], method: str | None) -> list[Curve]:
    """The tuned curves of the baseline method."""
    stable = [curve for curve in winners if curve]
    if method is None and (overall := best_curve(stable)):
        method = overall.sweep.method
    return [curve for curve in stable if curve.sweep.method == method]


def _final_columns(group: list[Curve], curve: Curve | None) -> dict[str, Any]:
    at_floor = bool(curve and curve.at_floor)
    return {
        "metric": group[0].metric,
        **(final_value(curve) if curve else Interval(group[0].worst))._asdict(),
        "seeds": len((curve or group[0]).seeds),
        "passes": curve.passes[curve.end] if curve else math.nan,
        "cut_short": bool(curve and curve.is_cut_short),
        "equal_work": not curve or not (math.isnan(curve.budget) or is_off_budget(curve)),
        "failure": failure(group),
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


def _target_columns(group: list[Curve], target: float, swept: list[str]) -> dict[str, Any]:
    crossing = fastest(group, target)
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
