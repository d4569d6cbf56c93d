"""The work to reach a target, or the final value, against batch size."""

import math
from typing import Any, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from sgdjax._text import in_words, shown
from sgdjax.plots import style
from sgdjax.plots.figures import Canvas, FigureOptions, Panels
from sgdjax.results.comparisons import Results
from sgdjax.results.curves import WORK_UNITS, Curve, curves, grouped, require_work
from sgdjax.results.equal_work import unequal_work_note
from sgdjax.results.goals import Goal, Target
from sgdjax.results.judging import judged_curves
from sgdjax.results.selection import best_curve
from sgdjax.results.targets import Crossing, fastest, with_target

_MOST_TICKS = 13
_MARGIN, _SIDE_BY_SIDE = 1.4, 1.3
_HOLLOW: dict[str, Any] = {"marker": "v", "ms": 9, "markerfacecolor": "white", "linestyle": "none"}


def batch_size(
    results: Results,
    metric: str | None = None,
    *,
    ax: Panels = None,
    target: Target = None,
    y: str = "gradient_evaluations",
    optimal: int | None = None,
    maximize: bool | None = None,
    **options: Unpack[FigureOptions],
) -> Axes:
    """Draws the work until the mean over seeds reaches a target, at the fastest settings.

    The band runs from the 10th to the 90th percentile of the work that single seeds take. A seed
    that never reaches the target counts as its whole run.

    Args:
        results: A sweep, a comparison, or a dict of them.
        metric: By default that of `sj.summary`.
        ax: The axes to draw on, or a list with axes for each data set.
        target: A value, or a dict of them by data set. By default, that of `sj.summary`.
        y: `gradient_evaluations`, `step`, `epoch`, `passes` or `seconds`. Or `final`, for the final
            value at equal work and the best settings, which needs no target.
        optimal: A predicted best batch size, to mark.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
        **options: `legend`, `width`, `math` and `colors`, as in `FigureOptions`.

    Returns:
        The axes. Several data sets get a panel each, and then the first panel is returned.
    """
    goal = Goal.of(results, metric, maximize, target)
    found = curves(results, goal)
    if any("batch_size" not in curve.settings for curve in found):
        raise ValueError("The result has no batch_size. Select one rather than reduce over it.")
    if y == "final":
        if target is not None or optimal is not None:
            raise ValueError("target and optimal go with work. Leave them out for a final value.")
        return _final_values(judged_curves(results, goal.final), ax, options)
    require_work("y", y, found)
    targets: Any = with_target(goal, found).target
    metric = in_words(found[0].metric)
    with Canvas(targets, ax, **options) as canvas:
        canvas.looks(curve.sweep.method for curve in found)
        for panel, members in canvas.split(found).items():
            _draw_panel(canvas, panel, members, targets, y, optimal)
            own = {targets[curve.sweep.data] for curve in members}
            value = f"{max(own):.7g}" if len(own) == 1 and not math.isnan(max(own)) else ""
            aim = f"to reach {metric} {value}" if value else f"to reach the target {metric}"
            if canvas.is_split:
                aim = f"to target {metric}"
                panel.set_title(value and f"target {value}")
            panel.set(xlabel="batch size", ylabel=f"{WORK_UNITS[y]}\n{canvas.text(aim, 1.8)}")
    return canvas.ax


def _final_values(found: list[Curve], ax: Panels, options: FigureOptions) -> Axes:
    with Canvas((curve.sweep.data for curve in found), ax, **options) as canvas:
        looks = canvas.looks(curve.sweep.method for curve in found)
        for panel, members in canvas.split(found).items():
            values = []
            for name, own in grouped(members, canvas.name).items():
                look = {"marker": "o", "label": canvas.text(name)} | looks[own[0].sweep.method]
                values += _draw_finals(panel, own, look)
            style.band_key(panel, members, brief=bool(canvas.panel_width))
            sizes = sorted({curve.settings["batch_size"] for curve in members})
            scale_sizes(panel, sizes, canvas.panel_width)
            if values and style.is_logarithmic(members[0], np.array(values)):
                panel.set_yscale("log")
                style.plain_ticks(panel.yaxis)
            work = "after unequal work" if unequal_work_note(members) else "at equal work"
            metric = canvas.metric_label(members[0].metric)
            panel.set(xlabel="batch size", ylabel=f"final {metric}\n{work}")
            panel.grid(alpha=0.25, linewidth=0.5)
    return canvas.ax


def _draw_finals(ax: Axes, members: list[Curve], look: dict[str, Any]) -> list[float]:
    """Draws one method's line and band, and gives the means."""
    by_size = grouped(members, lambda curve: curve.settings["batch_size"])
    best = {size: curve for size in sorted(by_size) if (curve := best_curve(by_size[size]))}
    means = [curve.final for curve in best.values()]
    ax.plot([*best], means, markersize=5, **look)
    if best:
        bands = [np.quantile(curve.values[:, curve.end], style.BAND) for curve in best.values()]
        _draw_band(ax, [*best], np.transpose(bands), look["color"])
    for size in by_size.keys() - best.keys():
        style.mark_top(ax, size, look["color"], "no setting worked")
    return means


def _draw_band(ax: Axes, sizes: list[float], ends: Any, color: Any) -> None:
    span, width = (ax.fill_between, 0) if len(sizes) > 1 else (ax.vlines, 7)
    span(sizes, ends[0], ends[1], linewidth=width, color=color, alpha=0.2)


def _draw_panel(
    canvas: Canvas,
    ax: Axes,
    found: list[Curve],
    targets: dict[str, float],
    y: str,
    optimal: int | None,
) -> None:
    methods = grouped(found, canvas.name)
    looks = canvas.looks(curve.sweep.method for curve in found)
    sizes = {curve.settings["batch_size"] for curve in found}
    # At a single batch size, methods would hide one another.
    spread = _SIDE_BY_SIDE if len(sizes) == 1 and optimal is None else 1
    shifts = np.geomspace(1 / spread, spread, len(methods) + 2)[1:-1]
    marks = []
    for (name, members), shift in zip(methods.items(), shifts, strict=True):
        data, method, _ = members[0].sweep
        look = {"marker": "o", "label": canvas.text(name)} | looks[method]
        if len(targets) > 1 and not canvas.is_split:
            look["linestyle"] = style.cycled(style.DASHES, list(targets).index(data))
        crossings = _draw(ax, members, targets[data], y, look, shift)
        marks += [(size, crossing, look["color"]) for size, crossing in crossings.items()]
    style.band_key(ax, found, brief=bool(canvas.panel_width))
    for size, crossing, color in marks:
        if crossing is None:
            style.mark_top(ax, size, color, "target not reached")
        elif crossing.is_upper_bound:
            ax.plot(size, crossing.cost(y), color=color, **_HOLLOW)
            ax.plot([], [], color=style.KEY_COLOR, label="at most: by the first record", **_HOLLOW)
    if optimal is not None:
        sizes.add(optimal)
        ax.axvline(optimal, color=style.KEY_COLOR, linestyle=":", label=f"predicted: {optimal:,}")

    scale_sizes(ax, sorted(sizes), canvas.panel_width)
    scale_work(ax)
    ax.grid(alpha=0.25, linewidth=0.5)


def _draw(
    ax: Axes, members: list[Curve], target: float, unit: str, look: dict[str, Any], shift: float
) -> dict[float, Crossing | None]:
    """Draws one method's line and band, and gives its crossing at each place on the axis."""
    by_size = grouped(members, lambda curve: shift * curve.settings["batch_size"])
    sizes = sorted(by_size)
    crossings = {size: fastest(by_size[size], target) for size in sizes}
    mean, low, high = np.transpose([_costs(c, unit) for c in crossings.values()])
    ax.plot(sizes, mean, markersize=5, **look)
    if len(members[0].seeds) > 1:
        _draw_band(ax, sizes, (low, high), look["color"])
    return crossings


def _costs(crossing: Crossing | None, unit: str) -> tuple[float, float, float]:
    """The work that the mean takes, and the band of the work that single seeds take."""
    if crossing is None:
        return math.nan, math.nan, math.nan
    low, high = np.quantile(crossing.costs_by_seed(unit), style.BAND)
    return crossing.cost(unit), low, high


def scale_sizes(ax: Axes, sizes: list[float], panel_width: float | None = None) -> None:
    """Ticks the batch sizes themselves, unless their labels would collide."""
    most_ticks = min(_MOST_TICKS, 3 * (panel_width or math.inf))
    ax.set_xscale("log")
    ax.set_xlim(sizes[0] / _MARGIN, sizes[-1] * _MARGIN)
    if (np.diff(np.log(sizes)) > np.log(sizes[-1] / sizes[0]) / most_ticks).all():
        ax.set_xticks(sizes, [shown(size) for size in sizes])
        ax.set_xticks([], minor=True)


def scale_work(ax: Axes) -> None:
    """Spans at least a decade, so that small differences look small."""
    low, high = (ax.dataLim.minposy, ax.dataLim.ymax)
    if not 0 < low <= high < math.inf or not any(map(_has_points, ax.lines)):
        ax.set_yticks([])
        return
    room = max(math.sqrt(12 * low / high), 1.3)
    style.log_scale(ax, low / room, high * room)


def _has_points(line: Line2D) -> bool:
    return bool(np.isfinite(line.get_ydata()).any())
