"""The best step size against batch size, and how the result depends on the step size."""

import json
import math
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
import optax
import pandas as pd
from matplotlib.axes import Axes

from sgdjax import samplers, theory
from sgdjax._text import in_words, printable, shown
from sgdjax.optim import sgd
from sgdjax.optim.export import described
from sgdjax.plots import style
from sgdjax.plots.batch_size import scale_sizes
from sgdjax.plots.figures import Canvas, FigureOptions, Panels
from sgdjax.plots.response import fit_response
from sgdjax.plots.scaling import RING, add_key
from sgdjax.problems import Problem
from sgdjax.problems.identity import data_fingerprint
from sgdjax.results.comparisons import Results, tuned_for
from sgdjax.results.curves import Curve
from sgdjax.results.goals import Goal, Target
from sgdjax.results.judging import Contest, Entry, judge_batch_sizes
from sgdjax.results.targets import fastest
from sgdjax.results.trials import trials

_HOLLOW: style.Look = {"markerfacecolor": "white", "linestyle": "none", "ms": 7, "zorder": 3}
_ARROW: style.Look = {"marker": r"$\uparrow$", "ms": 7, "mew": 0.2, "linestyle": "none"}


def best_step_size(
    results: Results,
    metric: str | None = None,
    *,
    ax: Panels = None,
    target: Target = None,
    problem: Problem | Mapping[str, Problem] | None = None,
    maximize: bool | None = None,
    **options: Unpack[FigureOptions],
) -> Axes:
    """Draws each method's best step size against the batch size, as `sj.verdict` judges it.

    Args:
        results: What `sj.tune`, `sj.compare` or `sj.sweep` returned, or a dict of that by data set.
        metric: By default that of `sj.verdict`.
        ax: The axes to draw on, or a list with axes for each data set.
        target: A value, or a dict of them by data set. By default that of `sj.tune`, if any.
        problem: The problem that was run, or a dict of them by data set. It adds the line of
            `sj.theory.step_size`, if the theory covers the problem and a method is plain SGD.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
        **options: `legend`, `width`, `math` and `colors`, as in `FigureOptions`.
    """
    judged = judge_batch_sizes(results, Goal.of(results, metric, maximize, target))
    problems = problem if isinstance(problem, Mapping) else dict.fromkeys(judged, problem)
    with Canvas(judged, ax, **options) as canvas:
        looks = canvas.looks(method for contest in judged.values() for method in contest.methods)
        for data, contest in judged.items():
            panel = canvas.panels[data]
            for method in _with_step_sizes(contest):
                label = canvas.text(canvas.name(contest.of(method)[0].curve))
                _draw_best(panel, contest.of(method), {"marker": "o"} | looks[method], label)
            sizes = sorted({entry.batch_size for entry in contest.entries})
            if (own := problems.get(data)) is not None:
                _draw_theory(panel, contest, own, sizes)
            _scale_rates(panel)
            scale_sizes(panel, sizes, canvas.panel_width)
            panel.set(xlabel="batch size", ylabel="best step size")
            panel.grid(alpha=0.25, linewidth=0.5)
    return canvas.ax


def sensitivity(
    results: Results,
    metric: str | None = None,
    *,
    ax: Panels = None,
    target: Target = None,
    batch_size: float | None = None,
    maximize: bool | None = None,
    **options: Unpack[FigureOptions],
) -> Axes:
    """Draws the final value, or the passes to the target, against the step size.

    For a sweep the points are its step sizes, each at the best of any other settings. For `sj.tune`
    they are the candidates that it raced at the chosen other settings, larger the more seeds they
    had. The line is then a smooth fit that allows for the luck of each race's seeds. With a target
    there is none, since a race times only its winner.

    Args:
        results: What `sj.tune`, `sj.compare` or `sj.sweep` returned, or a dict of that by data set.
        metric: By default that of `sj.verdict`. The trials of `sj.tune` hold only the tuned one.
        ax: The axes to draw on, or a list with axes for each data set.
        target: A value, or a dict of them by data set. By default that of `sj.tune`, if any.
        batch_size: By default, for each method, the one that `sj.verdict` would recommend.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
        **options: `legend`, `width`, `math` and `colors`, as in `FigureOptions`.
    """
    judged = judge_batch_sizes(results, Goal.of(results, metric, maximize, target))
    with Canvas(judged, ax, **options) as canvas:
        looks = canvas.looks(method for contest in judged.values() for method in contest.methods)
        for data, contest in judged.items():
            panel, first = canvas.panels[data], contest.entries[0].curve
            tried = {entry: _tried(contest, entry) for entry in _shown(contest, batch_size)}
            for entry, points in tried.items():
                _draw_tried(canvas, panel, entry, points)
                if "race" in points and not contest.is_race:
                    _draw_response(panel, entry.curve, points, looks[entry.method]["color"])
            for entry, points in tried.items():
                color = looks[entry.method]["color"]
                for rate in points["learning_rate"][points["value"].isna()].unique():
                    style.mark_top(panel, rate, color, "diverged or ended worse")
            values = pd.concat(tried.values())["value"].dropna().to_numpy()
            if len(values) and (contest.is_race or style.is_logarithmic(first, values)):
                style.log_scale(panel, values[values > 0].min() / 1.5, 1.5 * values.max())
            elif not len(values):
                panel.set_yticks([])
            panel.set(xscale="log", xlabel="step size")
            style.plain_ticks(panel.xaxis)
            if contest.is_race:
                goal = canvas.text(f"to reach {in_words(first.metric)} {contest.target:.7g}", 1.4)
                panel.set_ylabel(f"passes over the data\n{goal}")
            else:
                panel.set_ylabel(f"final {canvas.metric_label(first.metric)}")
            panel.grid(alpha=0.25, linewidth=0.5)
    return canvas.ax


def _with_step_sizes(contest: Contest) -> list[str]:
    methods = [m for m in contest.methods if "learning_rate" in contest.of(m)[0].curve.settings]
    if not methods:
        raise ValueError("These results have no step size. Sweep or tune learning_rate.")
    return methods


def _draw_best(ax: Axes, entries: list[Entry], look: style.Look, label: str) -> None:
    rates = [math.nan if e.failure else e.curve.settings["learning_rate"] for e in entries]
    ax.plot([entry.batch_size for entry in entries], rates, markersize=5, label=label, **look)
    for entry, rate in zip(entries, rates, strict=True):
        if entry.failure:
            key = {"not reached": "target not reached"}.get(entry.failure, "no step size worked")
            style.mark_top(ax, entry.batch_size, look["color"], key)
        elif "learning_rate" in entry.at_edge or entry.outcome == "range_end":
            ax.plot(entry.batch_size, rate, **look | _HOLLOW)
            ax.plot([], [], "o", color=style.KEY_COLOR, label="at an edge of the search", **_HOLLOW)


def _draw_theory(ax: Axes, contest: Contest, problem: Problem, sizes: list[float]) -> None:
    attrs = contest.entries[0].curve.sweep.result.attrs
    if not isinstance(problem, Problem) or data_fingerprint(problem) != attrs["data_fingerprint"]:
        raise ValueError("problem must be the one that these results come from.")
    if not any(_is_covered_by_theory(entry.curve) for entry in contest.entries):
        return
    whole = np.unique(np.geomspace(sizes[0], sizes[-1], 40).round().astype(int)).tolist()
    try:
        constants = theory.constants(problem)
        rates = [theory.step_size(constants, samplers.nice(problem.n, size)) for size in whole]
    except ValueError:
        return  # The theory does not cover this problem.
    look: style.Look = {"linestyle": "--", "linewidth": 1, "marker": "_" if len(whole) == 1 else ""}
    ax.plot(whole, rates, color="black", label="largest that SGD's theory covers", **look)


def _is_covered_by_theory(curve: Curve) -> bool:
    attrs = curve.sweep.result.attrs
    return (
        attrs.get("factory") in (described(sgd), described(optax.sgd))
        and attrs.get("step_kind", "gradient") == "gradient"
        and attrs.get("estimator") == "minibatch"
        and attrs.get("sampler") in ("nice", "full")
        and attrs.get("step_size_rule") in ("constant", "theory")
        and curve.settings.keys() == {"batch_size", "learning_rate"}
    )


def _scale_rates(ax: Axes) -> None:
    rates = np.concatenate([line.get_ydata() for line in ax.lines if line.get_marker() != "x"])
    if len(rates := rates[rates > 0]):
        style.log_scale(ax, rates.min() / 2, rates.max() * 2)
    else:
        ax.set_yticks([])


def _shown(contest: Contest, batch_size: float | None) -> list[Entry]:
    """Each method's entry at the batch size to draw."""
    methods = _with_step_sizes(contest)
    if batch_size is None:
        return [*map(contest.choice, methods)]
    entries = [entry for method in methods for entry in contest.of(method)]
    if chosen := [entry for entry in entries if entry.batch_size == batch_size]:
        return chosen
    sizes = " ".join(f"{size:g}" for size in sorted({entry.batch_size for entry in entries}))
    raise ValueError(f"batch_size is {batch_size!r}, but those that were run are: {sizes}.")


def _tried(contest: Contest, entry: Entry) -> pd.DataFrame:
    """Points with a `learning_rate`, `seeds` and a `value`, which is NaN for one that blew up.

    Where `is_bound`, the runs ended before the target, and the value is the passes until then.
    """
    curve = entry.curve
    if "trials" in curve.sweep.result.attrs:
        points = _raced(contest, entry)
    else:
        points = pd.DataFrame([_swept(contest, one) for one in entry.group])
    is_lost = points["diverged"] | ~(curve.sign * points["final"] <= curve.sign * curve.mean[0])
    if contest.is_race:
        is_lost &= points["is_bound"]
    points["value"] = points["passes" if contest.is_race else "final"].mask(is_lost)
    points["is_bound"] &= contest.is_race
    if "trials" in curve.sweep.result.attrs:
        return points
    sign = 1 if contest.is_race else curve.sign
    ranked = points.assign(rank=sign * points["value"]).sort_values(["is_bound", "rank"])
    return ranked.drop_duplicates("learning_rate")


def _swept(contest: Contest, curve: Curve) -> dict[str, float]:
    crossing = None if contest.target is None else fastest([curve], contest.target)
    return {
        "learning_rate": curve.settings["learning_rate"],
        "seeds": len(curve.seeds),
        "final": curve.final,
        "diverged": curve.diverged.any(),
        "passes": crossing.cost("passes") if crossing else curve.passes[-1],
        "is_bound": crossing is None,
    }


def _raced(contest: Contest, entry: Entry) -> pd.DataFrame:
    curve, sweep = entry.curve, entry.curve.sweep
    is_same = sweep.result.attrs["tuned_metric"] == curve.metric
    if not is_same or tuned_for([sweep], curve.metric, "target") != contest.target:
        raise ValueError(
            f"The trials of {printable(entry.method)} hold only what it was tuned for. Leave out "
            "metric and target."
        )
    rows = trials(sweep.result).query("stage != 'scout' and batch_size == @entry.batch_size")
    for name in set(json.loads(sweep.result.attrs["tuned"])) - {"learning_rate"}:
        rows = rows[rows[name] == curve.settings[name]]
    return pd.DataFrame(
        {
            "learning_rate": rows.get("learning_rate", curve.settings["learning_rate"]),
            "seeds": rows["seeds"],
            # Results of 0.2.0 tell races apart only by their number of seeds.
            "race": rows.get("first_seed", rows["seeds"]),
            "final": rows["value"],
            "diverged": rows["diverged"],
            "passes": rows["steps"] * curve.passes[-1] / curve.step[-1],
            "is_bound": rows.get("steps_to_target", math.inf) == math.inf,
        }
    )


def _draw_response(ax: Axes, curve: Curve, points: pd.DataFrame, color: Any) -> None:
    points = points.dropna(subset="value")
    if points["learning_rate"].nunique() < 2 or not np.isfinite(curve.final):
        return
    values, finals = points["value"].to_numpy(), curve.values[:, -1]
    # Luck multiplies an error, and adds to a score.
    is_log = curve.sign > 0 and min(values.min(), finals.min()) > 0
    y, finals = (np.log(one) if is_log else curve.sign * one for one in (values, finals))
    x = np.log10(points["learning_rate"].to_numpy())
    response = fit_response(
        x, y, points["race"].to_numpy(), points["seeds"].to_numpy(), finals.std()
    )
    grid = np.linspace(x.min(), x.max(), 200)
    fitted = np.exp(response(grid)) if is_log else curve.sign * response(grid)
    ax.plot(10**grid, fitted, color=color, linewidth=1.2)


def _draw_tried(canvas: Canvas, ax: Axes, entry: Entry, points: pd.DataFrame) -> None:
    look: style.Look = {"marker": "o"} | canvas.looks([entry.method])[entry.method]
    color, label = look["color"], canvas.text(canvas.name(entry.curve))
    if not canvas.is_split:
        label += f", batch size {shown(entry.batch_size)}"
    known = points.assign(value=points["value"].mask(points["is_bound"]))
    if "trials" in entry.curve.sweep.result.attrs:
        marks: style.Look = {
            "color": color,
            "marker": look["marker"],
            "linewidths": 0,
            "alpha": 0.7,
        }
        areas = (4 if canvas.panel_width else 10) * np.sqrt(known["seeds"])
        ax.scatter(known["learning_rate"], known["value"], areas, **marks)
        ax.plot([], [], color=color, marker=look["marker"], ms=5, linestyle="none", label=label)
        add_key(canvas, "smaller marks: fewer seeds", marker=".", linestyle="none")
    else:
        known = known.sort_values("learning_rate")
        ax.plot(known["learning_rate"], known["value"], markersize=5, label=label, **look)
    if len(bounds := points[points["is_bound"]].dropna(subset="value")):
        ax.plot(bounds["learning_rate"], bounds["value"], color=color, **_ARROW)
        add_key(canvas, "more: ended before the target", **_ARROW)
    if not entry.failure:
        rate = entry.curve.settings["learning_rate"]
        ax.plot(rate, entry.score.mean, color=color, **RING)
        add_key(canvas, "chosen", **RING)
