"""The final value of a metric over a grid of settings."""

import math
from typing import Any, Unpack

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.patches import Patch, Rectangle

from sgdjax._text import in_words
from sgdjax.plots import style
from sgdjax.plots.figures import Canvas, FigureOptions, Panels
from sgdjax.results.comparisons import Results
from sgdjax.results.curves import Curve, curves, grouped, tuning_groups
from sgdjax.results.equal_work import unequal_work_note
from sgdjax.results.goals import shown_and_tuned
from sgdjax.results.judging import judged_curves
from sgdjax.results.numbers import settings_column
from sgdjax.results.selection import best_curve, stated_settings

_MOST_NUMBERED_COLUMNS = 14
_MOST_NUMBERED_ROWS = 32
#: In print, the inches that a panel needs, that its labels take, and that a number takes.
_NARROWEST, _MARGINS, _NUMBER = 3.2, 1.2, 0.38
_BEST: dict[str, Any] = {"fill": False, "edgecolor": "#D55E00", "linewidth": 1.5}
_FAILED: dict[str, Any] = {"facecolor": "0.92", "edgecolor": "0.7", "hatch": "xx", "linewidth": 0}


def heatmap(
    results: Results,
    metric: str | None = None,
    *,
    ax: Panels = None,
    x: str | None = None,
    y: str | None = None,
    maximize: bool | None = None,
    tune_on: str | None = None,
    equal_work: bool = True,
    **options: Unpack[FigureOptions],
) -> Axes:
    """Colours the final mean over two settings, with any others at their best.

    Each row's best cell is outlined, and a cell with a diverged run is crossed out. Several
    methods get rows of their own.

    Args:
        results: A sweep, a comparison, or a dict of them.
        metric: By default that of `sj.summary`.
        ax: The axes to draw on, or a list with axes for each data set.
        x: The setting along the columns. By default one that varies, first of all the step size.
        y: The setting along the rows. By default another, first of all the batch size.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
        tune_on: The metric that chooses the best settings. By default that of `sj.summary`'s
            default table, whichever metric is drawn.
        equal_work: Whether settings are judged at the work that all have done, as in `sj.summary`.
        **options: `legend`, `width`, `math` and `colors`, as in `FigureOptions`.

    Returns:
        The axes. Several data sets get a panel each, and then the first panel is returned.
    """
    shown, tuned = shown_and_tuned(results, metric, tune_on, maximize)
    x, y = _axes(curves(results, shown), x, y)
    in_colour = {
        c: c.in_metric(shown) for c in judged_curves(results, tuned.final, [y], equal_work)
    }
    found = list(in_colour.values())
    options.setdefault("legend", "below")
    with Canvas((curve.sweep.data for curve in found), ax, _NARROWEST, **options) as canvas:
        sizes = [
            _draw_panel(canvas, panel, {curve: in_colour[curve] for curve in tuned}, x, y)
            for panel, tuned in canvas.split(in_colour).items()
        ]
        canvas.resize(*np.minimum(np.max(sizes, axis=0), 20))
    return canvas.ax


def _axes(found: list[Curve], x: str | None, y: str | None) -> tuple[str, str]:
    """`x` and `y`, where one that was left out is a setting that varies within some method."""
    known = dict.fromkeys(["batch_size", "learning_rate", *(n for c in found for n in c.settings)])
    for argument, name in (("x", x), ("y", y)):
        if name is not None and name not in known:
            raise ValueError(f"{argument} must be one of {', '.join(known)}, but got {name!r}.")
    if x is not None and x == y:
        raise ValueError(f"x and y are both {x!r}. Name another setting as y.")
    methods = tuning_groups(found, by=())

    def is_fixed(name: str) -> bool:
        return all(len({curve.settings.get(name) for curve in own}) == 1 for own in methods)

    free = sorted((name for name in known if name not in (x, y)), key=is_fixed)
    chosen = sorted(free[: [x, y].count(None)], key=lambda name: name == "batch_size")
    return x or chosen[0], y or chosen[-1]


def _draw_panel(
    canvas: Canvas, ax: Axes, in_colour: dict[Curve, Curve], x: str, y: str
) -> tuple[float, float]:
    """Draws the cells, and gives the width and the height that they need, in inches."""
    tuned, found = list(in_colour), list(in_colour.values())

    def column(curve: Curve) -> Any:
        return stated_settings(curve).get(x, "its own")

    rows = tuning_groups(tuned, [y])
    columns = sorted(set(map(column, found)), key=lambda value: (isinstance(value, str), value))
    values = np.full((len(rows), len(columns)), np.nan)
    for row, group in enumerate(rows):
        for value, members in grouped(group, column).items():
            best = best_curve(members)
            values[row, columns.index(value)] = in_colour[best].final if best else math.inf

    most_columns = _MOST_NUMBERED_COLUMNS
    if canvas.panel_width:
        most_columns = int((canvas.panel_width - _MARGINS) / _NUMBER)
    is_numbered = len(columns) <= most_columns and len(rows) <= _MOST_NUMBERED_ROWS
    _draw_cells(canvas, ax, found, values, is_numbered)
    if np.isinf(values).any():
        is_undefined = any(curve.undefined.any() for curve in found)
        label = "a run diverged or has no value" if is_undefined else "a run diverged"
        canvas.key(Patch(label=label, **_FAILED))
    criterion = "" if tuned[0].metric == found[0].metric else f" {in_words(tuned[0].metric)}"
    for row, group in enumerate(rows):
        if len(columns) > 1 and (best := best_curve(group)):
            _outline(ax, row, columns.index(column(best)), **_BEST)
            canvas.key(Patch(label=canvas.text(f"best{criterion} in its row"), **_BEST))

    is_named = len(set(map(canvas.name, found))) > 1
    settings = settings_column(y, [first.settings.get(y) for first, *_ in rows])
    parts = zip([canvas.name(first) * is_named for first, *_ in rows], settings, strict=True)
    names = [canvas.text(", ".join(filter(None, part)), 1.1) for part in parts]
    ax.set_yticks(range(len(rows)), names)
    labels = list(map(canvas.text, settings_column(x, columns)))
    ax.set_xticks(range(len(columns)), labels, rotation=0 if is_numbered else 90)
    ax.set_xlabel(canvas.text(in_words(x)))
    ax.set_ylabel(("method, " if is_named else "") + canvas.text(in_words(y)))
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    lines = [name.split("\n") for name in names]
    width = 1.7 + 0.08 * max(len(line) for name in lines for line in name)
    height = 0.9 + len(rows) * (0.07 + 0.17 * max(map(len, lines)))
    if canvas.panel_width:
        height = max(0.62 * height, 1.65)
    return width + (0.6 if is_numbered else 0.2) * len(columns), height


def _draw_cells(
    canvas: Canvas, ax: Axes, found: list[Curve], values: np.ndarray, is_numbered: bool
) -> None:
    colors = mpl.colormaps["viridis_r" if found[0].sign > 0 else "viridis"]
    norm, overflows = _norm(found, values[np.isfinite(values)])
    image = ax.imshow(np.ma.masked_invalid(values), cmap=colors, norm=norm, aspect="auto")
    if np.isfinite(values).any():
        label = f"final {canvas.metric_label(found[0].metric)}"
        label += "\n" if canvas.panel_width else ", "
        label += "mean over seeds" if any(len(c.seeds) > 1 for c in found) else "one seed"
        if unequal_work_note(found):
            label += "\nafter unequal work"
        elif any(curve.is_cut_short for curve in found):
            label += "\nat equal work"
        extend = "max" if overflows else "neither"
        bar = ax.figure.colorbar(image, ax=ax, label=label, extend=extend)
        if isinstance(norm, LogNorm):
            style.plain_ticks(bar.ax.yaxis)
    text: dict[str, Any] = {"ha": "center", "va": "center", "size": 6 if canvas.panel_width else 8}
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    is_plain = not isinstance(norm, LogNorm) and bool(((sizes >= 0.01) & (sizes < 1000)).all())
    for (row, place), value in np.ndenumerate(values):
        if math.isinf(value):
            _outline(ax, row, place, **_FAILED)
        elif is_numbered and not math.isnan(value):
            is_dark = np.dot(colors(norm(value))[:3], (0.3, 0.59, 0.11)) < 0.5
            ax.text(
                place, row, _brief(value, is_plain), color="white" if is_dark else "black", **text
            )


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


def _brief(value: float, is_plain: bool) -> str:
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{value:#.4g}" if is_plain else f"{mantissa}e{int(exponent)}"


def _outline(ax: Axes, row: int, column: int, **look: Any) -> None:
    ax.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, clip_on=False, **look))
