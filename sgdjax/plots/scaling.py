"""Steps to a target against batch size, with the fitted curve and the critical batch size."""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from sgdjax._text import in_words, shown
from sgdjax.diagnostics.critical import CriticalBatchSize, fitted, levels_off
from sgdjax.plots import style
from sgdjax.plots.batch_size import scale_sizes, scale_work
from sgdjax.plots.figures import Canvas, FigureOptions, Panels
from sgdjax.results.comparisons import Results
from sgdjax.results.goals import Goal, Target
from sgdjax.results.intervals import CONFIDENCE, resampled_work
from sgdjax.results.judging import Contest, judge_batch_sizes
from sgdjax.results.targets import Crossing, default_target, fastest

RING: style.Look = {"marker": "o", "ms": 11, "fillstyle": "none", "linestyle": "none"}
_PREDICTED: style.Look = {"linestyle": ":", "linewidth": 1.3}


def steps_to_target(
    results: Results,
    metric: str | None = None,
    *,
    ax: Panels = None,
    target: Target = None,
    noise_scale: SupportsFloat | Mapping[str, SupportsFloat] | None = None,
    maximize: bool | None = None,
    **options: Unpack[FigureOptions],
) -> Axes:
    """Draws the steps until the mean over seeds reaches a target, against the batch size.

    The curves are fits of `steps = fewest * (1 + critical / batch_size)`, and a ring marks each
    critical batch size that the runs show. Under perfect scaling, twice the batch halves the steps.
    The gradient noise scale predicts the critical batch size (McCandlish et al., 2018).

    Args:
        results: What `sj.tune`, `sj.compare` or `sj.sweep` returned, or a dict of that by data set.
        metric: By default that of `sj.verdict`.
        ax: The axes to draw on, or a list with axes for each data set.
        target: A value, or a dict of them by data set. By default, that of `sj.summary`.
        noise_scale: A gradient noise scale to mark, or a dict of them by data set. By default each
            method's average on its way to the target, if the metric `noise_scale` was recorded.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
        **options: `legend`, `width`, `math` and `colors`, as in `FigureOptions`.
    """
    judged = judge_batch_sizes(results, Goal.of(results, metric, maximize, target))
    scales = noise_scale if isinstance(noise_scale, Mapping) else dict.fromkeys(judged, noise_scale)
    given = {str(data): _checked(scale) for data, scale in scales.items() if scale is not None}
    with Canvas(judged, ax, **options) as canvas:
        canvas.looks(method for contest in judged.values() for method in contest.methods)
        for data, contest in judged.items():
            _draw_panel(canvas, canvas.panels[data], contest, given.get(data))
    return canvas.ax


def average_noise_scale(crossing: Crossing) -> float | None:
    """The recorded noise scale until the crossing, weighted by progress. None if there is none.

    A step at batch size `b` and noise scale `B` does `1 / (1 + B / b)` of a noiseless step, and
    the critical batch size is the mean of `B` over those (McCandlish et al., 2018, appendix D).
    """
    curve, count = crossing.curve, crossing.record + 1
    if "noise_scale" not in curve.sweep.result:
        return None
    noise = curve.in_metric(Goal.on("noise_scale"))
    # The median, since one seed's estimate is infinite where its gradient is lost in the noise.
    size, scale = curve.settings["batch_size"], np.median(noise.values[:, :count], axis=0)
    progress = np.trapezoid(1 / (1 + scale / size), curve.step[:count])
    return float(size * (curve.step[crossing.record] / progress - 1)) if progress > 0 else None


def add_key(canvas: Canvas, label: str, **look: Any) -> None:
    """Explains a mark in the legend, below the methods."""
    canvas.key(Line2D([], [], label=label, color=style.KEY_COLOR, **look))


def _checked(scale: Any) -> float:
    if not isinstance(scale, SupportsFloat) or not 0 < float(scale) < math.inf:
        raise ValueError(f"noise_scale must be a positive, finite number, but got {scale!r}.")
    return float(scale)


def _draw_panel(canvas: Canvas, ax: Axes, contest: Contest, noise_scale: float | None) -> None:
    target, looks = contest.target, canvas.looks(contest.methods)
    if target is None:
        target = default_target([entry.group for entry in contest.entries])
    crossings = {entry: fastest(entry.group, target) for entry in contest.entries}
    arrived = {entry: one for entry, one in crossings.items() if one and one.record > 0}
    predictions = [(noise_scale, "black")] if noise_scale else []
    for method in contest.methods:
        look = {"marker": "o"} | looks[method]
        own = [arrived[entry] for entry in contest.of(method) if entry in arrived]
        fit = fitted(contest, method, target)
        facts = _draw_fit(canvas, ax, fit, look) if fit else []
        cheapest = min(own, key=lambda one: one.cost("passes"), default=None)
        if cheapest and not noise_scale and (scale := average_noise_scale(cheapest)):
            facts.append(f"predicted {_size(scale)}")
            predictions.append((scale, look["color"]))
        label = canvas.text(canvas.name(contest.of(method)[0].curve))
        if facts and not canvas.is_split:
            label += f": {', '.join(facts)}"
        _draw_points(canvas, ax, own, look | {"linestyle": "none", "label": label})
    for entry in (entry for entry, crossing in crossings.items() if crossing is None):
        style.mark_top(ax, entry.batch_size, looks[entry.method]["color"], "target not reached")

    scale_work(ax)
    scale_sizes(ax, sorted({entry.batch_size for entry in crossings}), canvas.panel_width)
    for scale, color in predictions:
        ax.axvline(scale, color=color, **_PREDICTED)
        ax.set_xlim(min(ax.get_xlim()[0], scale / 1.4), max(ax.get_xlim()[1], scale * 1.4))
        value = f": {_size(scale)}" if noise_scale and not canvas.is_split else ""
        add_key(canvas, f"predicted by the noise scale{value}", **_PREDICTED)
    if arrived:
        _draw_perfect_scaling(ax, list(arrived.values()))
    name = in_words(contest.entries[0].curve.metric)
    goal = f"a target {name}" if math.isnan(target) else f"{name} {target:.7g}"
    ax.set(xlabel="batch size", ylabel=f"steps\n{canvas.text(f'to reach {goal}', 1.4)}")
    ax.grid(alpha=0.25, linewidth=0.5)


def _draw_points(canvas: Canvas, ax: Axes, crossings: list[Crossing], look: style.Look) -> None:
    sizes = [crossing.curve.settings["batch_size"] for crossing in crossings]
    ax.plot(sizes, [crossing.cost("step") for crossing in crossings], markersize=5, **look)
    for size, crossing in zip(sizes, crossings, strict=True):
        if len(crossing.curve.seeds) > 1 or crossing.is_upper_bound:
            steps, low, high = resampled_work(crossing, "step").interval
            # An open interval is drawn to the end of the runs, and none goes below one step.
            ends = np.fmax(low, 1), np.fmin(np.fmax(high, steps), crossing.curve.step[-1])
            ax.vlines(size, *ends, color=look["color"], linewidth=1)
            add_key(canvas, f"{CONFIDENCE:.0%} interval", marker="|", ms=9, linestyle="none")


def _draw_fit(canvas: Canvas, ax: Axes, fit: CriticalBatchSize, look: style.Look) -> list[str]:
    """Draws the fitted curve, and says what it found."""
    known, steps = np.array([*fit.steps]), np.array([*fit.steps.values()])

    def shape(size: Any) -> Any:
        return 1 / size if fit.value == math.inf else 1 + fit.value / size

    factor = np.exp(np.log(steps / shape(known)).mean())
    sizes = np.geomspace(known.min(), known.max(), 100)
    ax.plot(sizes, factor * shape(sizes), color=look["color"], ls=look["linestyle"], linewidth=1.2)
    add_key(canvas, "fitted curve", linewidth=1.2)
    if not (min(fit.steps) <= fit.value and levels_off(fit)):
        return []
    ax.plot(fit.value, factor * shape(fit.value), color=look["color"], **RING)
    add_key(canvas, "critical batch size", **RING)
    return [f"critical {_size(fit.value)}"]


def _draw_perfect_scaling(ax: Axes, crossings: list[Crossing]) -> None:
    """The line along which every batch size would need the least work that any did."""
    work = min(one.cost("step") * one.curve.settings["batch_size"] for one in crossings)
    sizes = np.array(ax.get_xlim())
    look: style.Look = {"color": "0.6", "linestyle": "--", "linewidth": 1, "zorder": 1}
    ax.plot(sizes, work / sizes, label="perfect scaling", scalex=False, scaley=False, **look)


def _size(size: float) -> str:
    return shown(float(f"{size:.2g}"))
