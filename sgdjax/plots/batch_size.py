"""Work to reach a target, against batch size."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from sgdjax._text import in_words, shown
from sgdjax.plots import style
from sgdjax.results.comparisons import Results
from sgdjax.results.curves import Curve, curves, grouped, tuning_groups
from sgdjax.results.targets import Crossing, checked_target, fastest

_MOST_TICKS = 13
_MARGIN, _SIDE_BY_SIDE = 1.4, 1.3
_HOLLOW: dict[str, Any] = {"marker": "v", "ms": 9, "markerfacecolor": "white", "linestyle": "none"}


def batch_size(
    results: Results,
    metric: str | None = None,
    *,
    ax: Axes | None = None,
    target: float | None = None,
    y: str = "gradient_evaluations",
    optimal: int | None = None,
    maximize: bool | None = None,
) -> Axes:
    """Draws the work until the mean over seeds reaches a target, at the fastest settings.

    The band runs from the 10th to the 90th percentile of the work that single seeds take. A seed
    that never reaches the target counts as its whole run.

    Args:
        results: A sweep, a comparison, or a dict of them.
        metric: By default `suboptimality`, or else `loss`.
        ax: The axes to draw on.
        target: By default, that of `sj.summary`.
        y: `gradient_evaluations`, `step`, `epoch`, `passes` or `seconds`.
        optimal: A predicted best batch size, to mark.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
    """
    found = curves(results, metric, maximize)
    y_label = style.work_label("y", y, found)
    if any("batch_size" not in curve.settings for curve in found):
        raise ValueError("The result has no batch_size. Select one rather than reduce over it.")
    targets = {
        data: checked_target(tuning_groups(members), target)
        for data, members in grouped(found, lambda curve: curve.sweep.data).items()
    }
    looks = style.method_styles(curve.sweep.method for curve in found)

    ax = style.axes(ax)
    methods = grouped(found, style.method_label)
    sizes = {curve.settings["batch_size"] for curve in found}
    # At a single batch size, methods would hide one another.
    spread = _SIDE_BY_SIDE if len(sizes) == 1 and optimal is None else 1
    shifts = np.geomspace(1 / spread, spread, len(methods) + 2)[1:-1]
    marks = []
    for index, (members, shift) in enumerate(zip(methods.values(), shifts, strict=True)):
        data, method, _ = members[0].sweep
        look = {
            "marker": style.cycled(style.MARKERS, index),
            "linestyle": style.cycled(style.DASHES, list(targets).index(data)),
        } | looks[method]
        crossings = _draw(ax, members, targets[data], y, look, shift)
        marks += [(size, crossing, look["color"]) for size, crossing in crossings.items()]
    style.band_key(ax, found)
    for size, crossing, color in marks:
        if crossing is None:
            style.mark_top(ax, size, color, "target not reached")
        elif crossing.is_upper_bound:
            ax.plot(size, crossing.cost(y), color=color, **_HOLLOW)
            ax.plot([], [], color=style.KEY_COLOR, label="at most: by the first record", **_HOLLOW)
    if optimal is not None:
        sizes.add(optimal)
        ax.axvline(optimal, color=style.KEY_COLOR, linestyle=":", label=f"predicted: {optimal:,}")

    _scale_sizes(ax, sorted(sizes))
    _scale_work(ax)
    goal = in_words(found[0].metric)
    if len(targets) == 1 and not math.isnan(only := next(iter(targets.values()))):
        goal += f" {only:.7g}"
    else:
        goal = f"the target {goal}"
    ax.set(xlabel="batch size", ylabel=f"{y_label}\nto reach {style.literal(goal)}")
    ax.grid(alpha=0.25, linewidth=0.5)
    style.legend(ax)
    return ax


def _draw(
    ax: Axes, members: list[Curve], target: float, unit: str, look: dict[str, Any], shift: float
) -> dict[float, Crossing | None]:
    """Draws one method's line and band, and gives its crossing at each place on the axis."""
    by_size = grouped(members, lambda curve: shift * curve.settings["batch_size"])
    sizes = sorted(by_size)
    crossings = {size: fastest(by_size[size], target) for size in sizes}
    mean, low, high = np.transpose([_costs(c, target, unit) for c in crossings.values()])
    ax.plot(sizes, mean, markersize=5, label=style.literal(style.method_label(members[0])), **look)
    if len(members[0].seeds) > 1:
        span, width = (ax.fill_between, 0) if len(sizes) > 1 else (ax.vlines, 7)
        span(sizes, low, high, linewidth=width, color=look["color"], alpha=0.2)
    return crossings


def _costs(crossing: Crossing | None, target: float, unit: str) -> tuple[float, float, float]:
    """The work that the mean takes, and the band of the work that single seeds take."""
    if crossing is None:
        return math.nan, math.nan, math.nan
    low, high = np.quantile(crossing.costs_by_seed(unit, target), style.BAND)
    return crossing.cost(unit), low, high


def _scale_sizes(ax: Axes, sizes: list[float]) -> None:
    """Ticks the batch sizes themselves, unless their labels would collide."""
    ax.set_xscale("log")
    ax.set_xlim(sizes[0] / _MARGIN, sizes[-1] * _MARGIN)
    if (np.diff(np.log(sizes)) > np.log(sizes[-1] / sizes[0]) / _MOST_TICKS).all():
        ax.set_xticks(sizes, [shown(size) for size in sizes])
        ax.set_xticks([], minor=True)


def _scale_work(ax: Axes) -> None:
    """Spans at least a decade, so that small differences look small."""
    low, high = (ax.dataLim.minposy, ax.dataLim.ymax)
    if not 0 < low <= high < math.inf or not any(map(_has_points, ax.lines)):
        ax.set_yticks([])
        return
    room = max(math.sqrt(12 * low / high), 1.3)
    style.log_scale(ax, low / room, high * room)


def _has_points(line: Line2D) -> bool:
    return bool(np.isfinite(line.get_ydata()).any())
