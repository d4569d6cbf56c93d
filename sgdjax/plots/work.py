"""Work to reach a target, against batch size."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from sgdjax._text import in_words, measured, shown
from sgdjax.plots import style
from sgdjax.results.curves import curves, grouped, rivals
from sgdjax.results.intervals import CONFIDENCE, margin
from sgdjax.results.sweeps import Results
from sgdjax.results.targets import Crossing, checked_target, fastest

_MOST_TICKS = 9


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

    The band runs from where one end of the mean's 95% interval reaches the target to where the
    other does, or to the end of the runs.

    Args:
        results: A sweep, a comparison, or a dict of them.
        metric: By default `suboptimality`, or else `loss`.
        ax: The axes to draw on.
        target: By default, the tightest that every method and batch size reaches.
        y: `gradient_evaluations`, `step`, `epoch`, `passes` or `seconds`.
        optimal: A predicted best batch size, to mark.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
    """
    found = curves(results, metric, maximize)
    y_label = style.work_label("y", y, found)
    if any("batch_size" not in curve.settings for curve in found):
        raise ValueError("The result has no batch_size. Select one rather than reduce over it.")
    targets = {
        data: checked_target(rivals(members), target)
        for data, members in grouped(found, lambda curve: curve.sweep.data).items()
    }
    looks = style.method_styles(curve.sweep.method for curve in found)

    ax = style.axes(ax)
    bounded, missed = [], []
    for index, (name, members) in enumerate(grouped(found, style.owner).items()):
        data, method, _ = members[0].sweep
        by_size = dict(sorted(grouped(members, lambda curve: curve.settings["batch_size"]).items()))
        crossings = {size: fastest(group, targets[data]) for size, group in by_size.items()}
        mean, low, high = np.transpose([_costs(c, targets[data], y) for c in crossings.values()])
        dashes = style.cycled(style.DASHES, list(targets).index(data))
        marker = style.cycled(style.MARKERS, index)
        look = {"marker": marker, "markersize": 5, "linestyle": dashes} | looks[method]
        ax.plot(list(by_size), mean, **look, label=style.literal(name))
        if len(members[0].seeds) > 1:
            shade = {"color": look["color"], "alpha": 0.2}
            if len(by_size) > 1:
                ax.fill_between(list(by_size), low, high, linewidth=0, **shade)
            else:
                ax.vlines(list(by_size), low, high, linewidth=7, **shade)
        for size, crossing in crossings.items():
            if crossing is None:
                missed.append((size, look["color"]))
            elif crossing.is_upper_bound:
                bounded.append((size, crossing.cost(y), look["color"]))

    style.band_key(ax, found, f"{CONFIDENCE:.0%} interval")
    hollow = {"marker": "v", "markersize": 9, "markerfacecolor": "white", "linestyle": "none"}
    for size, cost, color in bounded:
        ax.plot(size, cost, color=color, **hollow)
        ax.plot([], [], color=style.KEY_COLOR, label="at most: by the first record", **hollow)
    for size, color in missed:
        style.mark_top(ax, size, color, "target not reached")
    if optimal is not None:
        ax.axvline(optimal, color=style.KEY_COLOR, linestyle=":", label=f"predicted: {optimal:,}")

    sizes = sorted({curve.settings["batch_size"] for curve in found} | {optimal} - {None})
    ax.set_xscale("log")
    ax.set_xlim(sizes[0] / 1.4, sizes[-1] * 1.4)
    if len(sizes) <= _MOST_TICKS and (np.diff(np.log(sizes)) > np.log(sizes[-1]) / 14).all():
        ax.set_xticks(sizes, [shown(size) for size in sizes])
        ax.set_xticks([], minor=True)
    _scale(ax)
    goal = in_words(found[0].metric)
    if len(targets) == 1 and not math.isnan(only := next(iter(targets.values()))):
        goal += f" {measured(only)[0]}"
    else:
        goal = f"the target {goal}"
    ax.set(xlabel="batch size", ylabel=f"{y_label}\nto reach {style.literal(goal)}")
    ax.grid(alpha=0.25, linewidth=0.5)
    style.legend(ax)
    return ax


def _costs(crossing: Crossing | None, target: float, unit: str) -> tuple[float, float, float]:
    """The work that the mean takes, and that the hopeful and the wary end of its interval take."""
    if crossing is None:
        return math.nan, math.nan, math.nan
    curve = crossing.curve
    ends = curve.sign * curve.mean + np.outer([-1, 1], margin(curve.values))
    reached = ends <= curve.sign * target
    low, high = getattr(curve, unit)[np.where(reached.any(axis=1), reached.argmax(axis=1), -1)]
    return crossing.cost(unit), low, high


def _scale(ax: Axes) -> None:
    """Spans at least a decade, so that small differences look small."""
    low, high = (ax.dataLim.minposy, ax.dataLim.ymax)
    if not 0 < low <= high < math.inf or not any(map(_has_points, ax.lines)):
        ax.set_yticks([])
        return
    room = max(math.sqrt(12 * low / high), 1.3)
    style.log_scale(ax, low / room, high * room)


def _has_points(line: Line2D) -> bool:
    return bool(np.isfinite(line.get_ydata()).any())
