"""A metric over the course of the runs."""

import functools
from typing import Any, NamedTuple, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from sgdjax._text import in_words
from sgdjax.plots import style
from sgdjax.plots.figures import Canvas, FigureOptions, Panels
from sgdjax.results.comparisons import Results, metric_names, named_results
from sgdjax.results.curves import WORK_UNITS, Curve, bounded_metric, require_work, tuning_groups
from sgdjax.results.equal_work import is_off_budget
from sgdjax.results.goals import shown_and_tuned
from sgdjax.results.judging import judge, judged_curves
from sgdjax.results.selection import best_curve, stated_settings

_MOST_BANDS = 10
_SIZE = ("batch_size",)
_MOST_LABELS = 12
_MOST_IN_ONE_SCALE = 10
#: Values this many times above the start and the best end leave the plot, to keep the rest legible.
_HEADROOM = 30
#: As a share of the axes' diagonal.
_MARKER_GAP = 0.25
_THIN_BOUND = {"linewidth": 0.8, "marker": "v", "markersize": 3, "markevery": 0.12}


class _Line(NamedTuple):
    curve: Curve
    look: dict[str, Any]
    label: str  # Empty for a curve in the background.
    is_best: bool


def convergence(
    results: Results,
    metric: str | None = None,
    *,
    ax: Panels = None,
    x: str | None = None,
    others: bool | None = None,
    bounds: bool = True,
    maximize: bool | None = None,
    tune_on: str | None = None,
    equal_work: bool = True,
    **options: Unpack[FigureOptions],
) -> Axes:
    """Draws the mean over seeds, in a band from the 10th to the 90th percentile of the seeds.

    With several methods or batch sizes, each is drawn and labelled at its best settings. With one,
    as in `result.sel(batch_size=64)`, every setting is. If methods and batch sizes come to more
    than twelve, only each method's best batch size is labelled. Crosses show where runs diverged.
    On several data sets, each of several methods is drawn once, at its best batch size.

    Args:
        results: A sweep, a comparison, or a dict of them.
        metric: By default `squared_distance` if there is a bound to draw over it, or else
            that of `sj.summary`.
        ax: The axes to draw on, or a list with axes for each data set.
        x: `epoch`, `step`, `passes`, `gradient_evaluations` or `seconds`. By default epochs, or
            passes over the data if some method does more than one gradient of each batch.
        others: Whether to draw, faintly, the settings that did not win. By default, unless
            several methods are compared.
        bounds: Whether to draw the theorem's bound on the metric, where there is one.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
        tune_on: The metric that chooses the best settings. By default that of `sj.summary`'s
            default table, whichever metric is drawn.
        equal_work: Whether settings are judged at the work that all have done, as in `sj.summary`.
        **options: `legend`, `width`, `math` and `colors`, as in `FigureOptions`.

    Returns:
        The axes. Several data sets get a panel each, and then the first panel is returned.
    """
    if metric is None and bounds and has_bound(results):
        metric = "squared_distance"
    sweeps = named_results(results)
    with Canvas((sweep.data for sweep in sweeps), ax, **options) as canvas:
        has_methods = len({sweep.method for sweep in sweeps}) > 1
        in_metric, goal = shown_and_tuned(results, metric, tune_on, maximize)
        by = () if canvas.is_split and has_methods else ("batch_size",)
        tuned = judged_curves(results, goal.final, by, equal_work)
        shown = {curve: curve.in_metric(in_metric) for curve in tuned}
        found = list(shown.values())

        @functools.cache
        def chosen() -> set[tuple[Any, ...]]:
            """The key of each method's batch size."""
            contests = judge(results, goal, equal_work=equal_work).values()
            return {row.entry.curve.key(_SIZE) for contest in contests for row in contest.rows}

        x = x or ("passes" if any(curve.does_extra_work for curve in found) else "epoch")
        require_work("x", x, found)
        if others is None:
            others = len(set(map(canvas.name, found))) == 1
        groups = tuning_groups(tuned)
        if not by:
            groups = [group for group in groups if group[0].key(_SIZE) in chosen()]
        is_single = len(groups) == len(canvas.split(tuned)) and not has_methods
        every = _every_setting(canvas, groups) if is_single else _best_settings(canvas, groups)
        is_named = len(set(map(canvas.name, found))) > 1
        if is_named and len(groups) > _MOST_LABELS and not canvas.is_split:
            every = [x if x.curve.key(_SIZE) in chosen() else x._replace(label="") for x in every]
        for panel in canvas.split(found):
            lines = [
                line._replace(curve=shown[line.curve])
                for line in every
                if canvas.panels[line.curve.sweep.data] is panel
            ]
            _draw_panel(canvas, panel, lines, x, others, bounds)
        if tuned[0].metric != found[0].metric and len(groups) < len(found):
            label = canvas.text(f"tuned on {in_words(tuned[0].metric)}")
            canvas.key(Line2D([], [], linestyle="none", label=label))
    return canvas.ax


def has_bound(results: Results) -> bool:
    """Whether the results hold a bound, and the distances that it bounds."""
    found = named_results(results)
    return "squared_distance" in metric_names(found) and any(
        np.isfinite(sweep.result["bound"]).any()
        for sweep in found
        if bounded_metric(sweep.result) == "squared_distance"
    )


def _shows_bound(curve: Curve) -> bool:
    return bool(np.isfinite(curve.bound).any())


def _draw_panel(
    canvas: Canvas, ax: Axes, lines: list[_Line], x: str, others: bool, bounds: bool
) -> None:
    labelled = [line for line in lines if line.label]
    curves = [line.curve for line in labelled]
    drawn = [line for line in lines if others or line.label or line.is_best]
    bounded = [line for line in labelled if bounds and _shows_bound(line.curve)]
    is_small = bool(canvas.panel_width or canvas.is_split)

    bottom, top = _scale(ax, curves, [line.curve for line in bounded])
    for index, line in enumerate(drawn):
        _draw(ax, line, getattr(line.curve, x), top + 1e6 * (top - bottom), index / len(drawn))
    banded = labelled if len(labelled) <= _MOST_BANDS else [ln for ln in labelled if ln.is_best]
    for curve, look, *_ in banded:
        _draw_band(ax, curve, getattr(curve, x), look["color"], faint=len(banded) > _MOST_BANDS)
    style.band_key(ax, curves, brief=is_small)
    if len(labelled) < len(drawn):
        ax.plot([], [], color=style.KEY_COLOR, linewidth=0.7, alpha=0.5, label="other settings")
    _draw_bounds(ax, bounded, x)
    if floors := [curve.floor for curve in curves if curve.at_floor]:
        ax.axhline(max(floors), color="0.6", linestyle="--", linewidth=1, label="rounding floor")
    _mark_equal_work(ax, curves, x, "equal work" if is_small else "compared here, at equal work")
    for line in drawn if is_small else lines:
        _mark_divergence(ax, line, getattr(line.curve, x))

    ax.set(xlabel=WORK_UNITS[x], ylabel=canvas.metric_label(curves[0].metric))
    _scale_work(ax, [getattr(curve, x) for curve in curves], is_small)
    ax.grid(alpha=0.25, linewidth=0.5)


def _every_setting(canvas: Canvas, groups: list[list[Curve]]) -> list[_Line]:
    """For one group on each panel: colours the first setting's values, and dashes the rest's."""
    found = [curve for group in groups for curve in group]
    varied = (n for g in groups for n in g[0].swept if len({c.settings[n] for c in g}) > 1)
    swept = [name for name in dict.fromkeys(varied) if all(name in c.settings for c in found)]
    if not swept:
        return _best_settings(canvas, groups)
    firsts = sorted({curve.settings[swept[0]] for curve in found})
    colors = dict(zip(firsts, style.ordered_colors(len(firsts)), strict=True))
    rests = [tuple(curve.settings[name] for name in swept[1:]) for curve in found]
    kinds, winners = list(dict.fromkeys(rests)), list(map(best_curve, groups))
    lines = []
    for curve, rest in zip(found, rests, strict=True):
        first = curve.settings[swept[0]]
        # Neighbours in a long scale of colours are too alike without dashes.
        is_crowded = len(kinds) == 1 and len(firsts) > _MOST_IN_ONE_SCALE
        kind = firsts.index(first) if is_crowded else kinds.index(rest)
        look = {"color": colors[first], "linestyle": style.cycled(style.DASHES, kind)}
        if len(kinds) > len(style.DASHES) and kind >= len(style.DASHES):
            look["marker"] = style.cycled(style.MARKERS, kind // len(style.DASHES))
        lines.append(_Line(curve, look, _label(canvas, curve, swept), curve in winners))
    return lines


def _best_settings(canvas: Canvas, groups: list[list[Curve]]) -> list[_Line]:
    """Colours methods and marks their batch sizes; with one method, colours its batch sizes."""
    methods = canvas.looks(group[0].sweep.method for group in groups)
    sizes = list(dict.fromkeys(group[0].settings.get("batch_size") for group in groups))
    colors = dict(zip(sizes, style.ordered_colors(len(sizes)), strict=True))
    is_named = len({canvas.name(group[0]) for group in groups}) > 1
    is_named |= len(groups) == len(canvas.panels)
    # Panels share a legend, so it leaves out the settings, which differ from one to the next.
    has_sizes = len(sizes) > 1 and not (canvas.is_split and is_named)
    lines = []
    for group in groups:
        method, best = group[0].sweep.method, _best_or_longest(group)
        look = methods[method] if is_named else {"color": colors[best.settings.get("batch_size")]}
        if is_named and not canvas.is_split and len(groups) > len(methods):
            # Dashes count on from the method's own, which tell it from one of a like colour.
            place = sizes.index(best.settings.get("batch_size"))
            dashes = style.cycled(style.DASHES, style.DASHES.index(look["linestyle"]) + place)
            look = look | {"linestyle": dashes, "marker": style.cycled(style.MARKERS, place)}
        tuned = [n for n in best.swept if n != "batch_size" and len(groups) > 1]
        names = (["batch_size"] if has_sizes else []) + ([] if canvas.is_split else tuned)
        label = _label(canvas, best, names, named=is_named)
        lines += [_Line(c, look, label if c is best else "", c is best) for c in group]
    return lines


def _best_or_longest(group: list[Curve]) -> Curve:
    return best_curve(group) or max(
        group, key=lambda curve: (curve.values != curve.goal.worst).sum()
    )


def _label(canvas: Canvas, curve: Curve, names: list[str], *, named: bool = False) -> str:
    parts = [canvas.name(curve)] * named + style.described(stated_settings(curve), names)
    lost = f" ({curve.diverged.sum()}/{len(curve.seeds)} diverged)"
    return canvas.text(", ".join(parts) + lost * bool(curve.diverged.any() and not canvas.is_split))


def _scale(ax: Axes, labelled: list[Curve], bounded: list[Curve]) -> tuple[float, float]:
    """Fits the vertical axis to the labelled curves, short of those that blow up."""
    values = np.concatenate([np.r_[curve.mean, _band(curve).ravel()] for curve in labelled])
    values = values[np.isfinite(values)]
    if labelled[0].sign > 0 and len(values):
        starts, ends = np.transpose([curve.mean[[0, -1]] for curve in labelled])
        usual = max(filter(np.isfinite, [*starts, ends.min(), values.min()]))
        values = values[values <= usual + _HEADROOM * max(abs(usual), usual - values.min())]
    values = np.concatenate([values, *(c.bound[np.isfinite(c.bound)] for c in bounded)])
    if ax.has_data():
        values = np.r_[values, ax.get_ylim()]
    values = values if len(values) else np.zeros(1)
    if style.is_logarithmic(labelled[0], values):
        low, high = np.log10([values[values > 0].min(), values.max()])
        margin = 0.04 * (high - low) or 0.5
        style.log_scale(ax, 10 ** max(low - margin, -300), 10 ** min(high + margin, 300))
        return ax.get_ylim()
    margin = 0.04 * np.ptp(values) or 0.5
    return ax.set_ylim(values.min() - margin, values.max() + margin)


def _scale_work(ax: Axes, points: list[np.ndarray], is_small: bool) -> None:
    """Turns logarithmic if a linear axis would squeeze some curve's records to its left end."""
    end = max(x[-1] for x in points)
    if end > 0 and min(np.median(x) for x in points) < end / 10:
        first = min(x[x > 0].min(initial=end) for x in points)
        if is_small:  # No room for a tick at zero.
            ax.set_xscale("log", nonpositive="mask")
        else:
            ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(first)), linscale=0.3)
    ax.margins(x=0)


def _band(curve: Curve) -> np.ndarray:
    """The percentiles by record, NaN from where any run diverged."""
    finite = np.where(np.isfinite(curve.values), curve.values, np.nan)
    return np.quantile(finite, style.BAND, axis=0)


def _draw(ax: Axes, line: _Line, x: np.ndarray, far_above: float, shift: float) -> None:
    """Draws a mean. `shift`, from 0 to 1, keeps its markers off those of other lines."""
    # Clipped, an infinite mean is drawn leaving through the top rather than just stopping.
    mean = line.curve.mean
    mean = np.minimum(mean, far_above) if line.curve.sign > 0 else mean
    if line.label:
        width = 1.9 if line.is_best else 1.2
        marks = _MARKER_GAP * shift, _MARKER_GAP
        ax.plot(x, mean, **line.look, linewidth=width, markevery=marks, ms=5, label=line.label)
    else:
        ax.plot(x, mean, color=line.look["color"], linewidth=0.6, alpha=0.25, zorder=0.5)


def _draw_band(ax: Axes, curve: Curve, x: np.ndarray, color: Any, *, faint: bool) -> None:
    if len(curve.seeds) > 1:
        ax.fill_between(x, *_band(curve), color=color, alpha=0.08 if faint else 0.2, linewidth=0)


def _draw_bounds(ax: Axes, lines: list[_Line], x: str) -> None:
    """Draws bounds dotted. If curves share a colour, a bound takes its curve's dashes instead."""
    shares_colors = len({line.look["color"] for line in lines}) < len(lines)
    kind: dict[str, Any] = _THIN_BOUND if shares_colors else {"linestyle": ":", "marker": ""}
    for curve, look, *_ in lines:
        ax.plot(getattr(curve, x), curve.bound, **look | kind)
        ax.plot([], [], color=style.KEY_COLOR, label="bound on the mean", **kind)


def _mark_equal_work(ax: Axes, drawn: list[Curve], x: str, label: str) -> None:
    """Puts a ring on each curve at its final value, if some go on past the work that all did."""
    equal = [curve for curve in drawn if not is_off_budget(curve)]
    if any(curve.is_cut_short for curve in equal):
        points = np.array([(getattr(curve, x)[curve.end], curve.final) for curve in equal])
        ring: dict[str, Any] = {"color": style.KEY_COLOR, "fillstyle": "none", "zorder": 4}
        ax.plot(*points.T, "o", label=label, **ring)


def _mark_divergence(ax: Axes, line: _Line, x: np.ndarray) -> None:
    if line.curve.diverged.any():
        # A run keeps the worst value from the record at which it diverged.
        is_lost = line.curve.values[line.curve.diverged] == line.curve.goal.worst
        first = x[-max(np.cumprod(is_lost[:, ::-1], axis=1).sum(axis=1).max(), 1)]
        label = "a run diverged" if line.label else "another setting diverged"
        style.mark_top(ax, first, line.look["color"], label, faint=not line.label)
