"""The final value of a metric over a grid of settings."""

import math
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.patches import Rectangle

from sgdjax._text import in_words, shown
from sgdjax.plots import style
from sgdjax.results.comparisons import Results
from sgdjax.results.curves import Curve, grouped, tuning_groups
from sgdjax.results.equal_work import tuned_and_shown
from sgdjax.results.selection import best_curve, stated_settings

_MOST_NUMBERED_COLUMNS = 14
_MOST_NUMBERED_ROWS = 32


def heatmap(
    results: Results,
    metric: str | None = None,
    *,
    ax: Axes | None = None,
    x: str = "learning_rate",
    y: str = "batch_size",
    maximize: bool | None = None,
    tune_on: str | None = None,
    equal_work: bool = True,
) -> Axes:
    """Colours the final mean over two settings, with any others at their best.

    Each row's best cell is outlined, and a cell with a diverged run is crossed out. Several
    methods get rows of their own.

    Args:
        results: A sweep, a comparison, or a dict of them.
        metric: By default `suboptimality`, or else `loss`.
        ax: The axes to draw on.
        x: The setting along the columns.
        y: The setting along the rows.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
        tune_on: The metric that chooses the best settings. By default that of `sj.summary`'s
            default table, whichever metric is drawn.
        equal_work: Whether settings are judged at the work that all have done, as in `sj.summary`.
    """
    in_colour = tuned_and_shown(results, metric, tune_on, maximize, equal_work, [y])
    tuned, found = list(in_colour), list(in_colour.values())
    known = dict.fromkeys(["batch_size", "learning_rate", *(n for c in found for n in c.settings)])
    for argument, name in (("x", x), ("y", y)):
        if name not in known:
            raise ValueError(f"{argument} must be one of {', '.join(known)}, but got {name!r}.")
    if x == y:
        raise ValueError(f"x and y are both {x!r}. Name another setting as y.")

    def column(curve: Curve) -> Any:
        return stated_settings(curve).get(x, "its own")

    rows = tuning_groups(tuned, [y])
    columns = sorted(set(map(column, found)), key=lambda value: (isinstance(value, str), value))
    values = np.full((len(rows), len(columns)), np.nan)
    for row, group in enumerate(rows):
        for value, members in grouped(group, column).items():
            best = best_curve(members)
            values[row, columns.index(value)] = in_colour[best].final if best else math.inf

    ax = style.axes(ax)
    colors = mpl.colormaps["viridis_r" if found[0].sign > 0 else "viridis"]
    norm, overflows = _norm(found, values[np.isfinite(values)])
    image = ax.imshow(np.ma.masked_invalid(values), cmap=colors, norm=norm, aspect="auto")
    if np.isfinite(values).any():
        seeds = "mean over seeds" if any(len(c.seeds) > 1 for c in found) else "one seed"
        label = f"final {style.metric_label(found[0].metric)}, {seeds}"
        if any(curve.is_cut_short for curve in found):
            label += "\nat equal work"
        bar = ax.figure.colorbar(
            image, ax=ax, label=label, extend="max" if overflows else "neither"
        )
        if isinstance(norm, LogNorm):
            style.plain_ticks(bar.ax)
    is_numbered = len(columns) <= _MOST_NUMBERED_COLUMNS and len(rows) <= _MOST_NUMBERED_ROWS
    for (row, place), value in np.ndenumerate(values):
        if math.isinf(value):
            _outline(ax, row, place, facecolor="0.92", edgecolor="0.7", hatch="xx", linewidth=0)
        elif is_numbered and not math.isnan(value):
            is_dark = np.dot(colors(norm(value))[:3], (0.3, 0.59, 0.11)) < 0.5
            ink = "white" if is_dark else "black"
            ax.text(place, row, _brief(value, norm), ha="center", va="center", size=8, color=ink)
    for row, group in enumerate(rows):
        if len(columns) > 1 and (best := best_curve(group)):
            _outline(ax, row, columns.index(column(best)), fill=False, edgecolor="#D55E00", lw=2)

    is_named = len(set(map(style.method_label, found))) > 1
    names = [
        ", ".join(
            filter(None, [style.method_label(first) * is_named, shown(first.settings.get(y), 3)])
        )
        for first, *_ in rows
    ]
    names = list(map(style.literal, names))
    ax.set_yticks(range(len(rows)), names)
    labels = [style.literal(shown(value, 3)) for value in columns]
    ax.set_xticks(range(len(columns)), labels, rotation=0 if is_numbered else 90)
    ax.set_xlabel(style.literal(in_words(x)))
    ax.set_ylabel("method, " * is_named + style.literal(in_words(y)))
    keys = []
    if len(columns) > 1 and np.isfinite(values).any():
        criterion = "" if tuned[0].metric == found[0].metric else f" {in_words(tuned[0].metric)}"
        keys.append(style.literal(f"outlined: best{criterion} in its row"))
    if np.isinf(values).any():
        is_undefined = any(curve.undefined.any() for curve in found)
        keys.append("hatched: a run diverged" + " or has no value" * is_undefined)
    ax.set_title("\n".join(keys), loc="left", fontsize="small", color=style.KEY_COLOR)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    width = (
        1.7
        + 0.08 * max(map(len, "\n".join(names).split("\n")))
        + (0.6 if is_numbered else 0.2) * len(columns)
    )
    height = 0.9 + len(rows) * (0.24 + 0.17 * max(name.count("\n") for name in names))
    style.resize(ax, min(width, 20), min(height, 20))
    return ax


def _norm(found: list[Curve], values: np.ndarray) -> tuple[Normalize, bool]:
    """The colour scale, which stops at the start's value, and whether any cell is beyond it."""
    start = max(curve.mean[0] for curve in found)
    overflows = bool(found[0].sign > 0 and (values > start).any() and (values < start).any())
    values = np.minimum(values, start) if overflows else values
    if not len(values):
        return Normalize(0, 1), False
    if style.is_logarithmic(found[0], values) and 0 < values.min() < values.max():
        return LogNorm(values.min(), values.max()), overflows
    return Normalize(values.min(), values.max()), overflows


def _brief(value: float, norm: Normalize) -> str:
    if isinstance(norm, LogNorm) or not 0.01 <= abs(value) < 1000:
        mantissa, exponent = f"{value:.1e}".split("e")
        return f"{mantissa}e{int(exponent)}".removesuffix("e0")
    return f"{value:#.4g}"


def _outline(ax: Axes, row: int, column: int, **look: Any) -> None:
    ax.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, clip_on=False, **look))
