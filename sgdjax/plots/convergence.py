"""A metric over the course of the runs."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from sgdjax._text import in_words
from sgdjax.plots import style
from sgdjax.results.comparisons import Results, metric_names, named_results
from sgdjax.results.curves import Curve, tuning_groups
from sgdjax.results.equal_work import is_off_budget, tuned_and_shown
from sgdjax.results.selection import best_curve, stated_settings

_MOST_BANDS = 10
_MOST_LABELS = 12
_MOST_IN_ONE_SCALE = 10
#: Values this many times above the start and the best end leave the plot, to keep the rest legible.
_HEADROOM = 30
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
    ax: Axes | None = None,
    x: str | None = None,
    others: bool | None = None,
    bounds: bool = True,
    maximize: bool | None = None,
    tune_on: str | None = None,
    equal_work: bool = True,
) -> Axes:
    """Draws the mean over seeds, in a band from the 10th to the 90th percentile of the seeds.

    With several methods or batch sizes, each is drawn and labelled at its best settings. With one,
    as in `result.sel(batch_size=64)`, every setting is. If methods and batch sizes come to more
    than twelve, only each method's best batch size is labelled. Crosses show where runs diverged.

    Args:
        results: A sweep, a comparison, or a dict of them.
        metric: By default `squared_distance` if there is a bound to draw over it, or else
            `suboptimality` or `loss`.
        ax: The axes to draw on.
        x: `epoch`, `step`, `passes`, `gradient_evaluations` or `seconds`. By default epochs, or
            passes over the data if some method does more than one gradient of each batch.
        others: Whether to draw, faintly, the settings that did not win. By default, unless
            several methods are compared.
        bounds: Whether to draw the theorem's bound on `squared_distance`, where there is one.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
        tune_on: The metric that chooses the best settings. By default that of `sj.summary`'s
            default table, whichever metric is drawn.
        equal_work: Whether settings are judged at the work that all have done, as in `sj.summary`.
    """
    if metric is None and bounds and has_bound(results):
        metric = "squared_distance"
    shown = tuned_and_shown(results, metric, tune_on, maximize, equal_work)
    found = list(shown.values())
    x = x or ("passes" if any(curve.does_extra_work for curve in found) else "epoch")
    x_label = style.work_label("x", x, found)
    groups = tuning_groups(list(shown))
    lines = _every_setting(groups[0]) if len(groups) == 1 else _best_settings(groups)
    lines = [line._replace(curve=shown[line.curve]) for line in lines]
    if others is None:
        others = len({style.method_label(curve) for curve in found}) == 1
    labelled = [line for line in lines if line.label]
    drawn = [line for line in lines if others or line.label or line.is_best]
    bounded = [line for line in labelled if bounds and _shows_bound(line.curve)]

    ax = style.axes(ax)
    bottom, top = _scale(ax, [line.curve for line in labelled], [line.curve for line in bounded])
    banded = labelled if len(labelled) <= _MOST_BANDS else [ln for ln in labelled if ln.is_best]
    for line in drawn:
        _draw(ax, line, getattr(line.curve, x), top + 1e6 * (top - bottom))
    for curve, look, *_ in banded:
        _draw_band(ax, curve, getattr(curve, x), look["color"], faint=len(banded) > _MOST_BANDS)
    style.band_key(ax, [ln.curve for ln in labelled])
    if len(labelled) < len(drawn):
        ax.plot([], [], color=style.KEY_COLOR, linewidth=0.7, alpha=0.5, label="other settings")
    _draw_bounds(ax, bounded, x)
    if floors := [line.curve.floor for line in labelled if line.curve.at_floor]:
        ax.axhline(max(floors), color="0.6", linestyle="--", linewidth=1, label="rounding floor")
    _mark_equal_work(ax, [line.curve for line in labelled], x)
    if groups[0][0].metric != found[0].metric and len(groups) < len(found):
        ax.plot([], [], " ", label=style.literal(f"tuned on {in_words(groups[0][0].metric)}"))
    for line in lines:
        _mark_divergence(ax, line, getattr(line.curve, x))

    ax.set(xlabel=x_label, ylabel=style.metric_label(found[0].metric))
    _scale_work(ax, [getattr(line.curve, x) for line in labelled])
    ax.grid(alpha=0.25, linewidth=0.5)
    style.legend(ax)
    return ax


def has_bound(results: Results) -> bool:
    """Whether the results hold a bound, and the distances that it bounds."""
    found = named_results(results)
    return "squared_distance" in metric_names(found) and any(
        "bound" in sweep.result and np.isfinite(sweep.result["bound"]).any() for sweep in found
    )


def _shows_bound(curve: Curve) -> bool:
    return curve.metric == "squared_distance" and bool(np.isfinite(curve.bound).any())


def _every_setting(group: list[Curve]) -> list[_Line]:
    """Colours the values of the first setting, and dashes those of the rest."""
    swept = [name for name in group[0].swept if len({c.settings[name] for c in group}) > 1]
    if not swept:
        look = style.method_styles([group[0].sweep.method])[group[0].sweep.method]
        return [_Line(group[0], look, _label(group[0], [], named=True), True)]
    firsts = sorted({curve.settings[swept[0]] for curve in group})
    colors = dict(zip(firsts, style.ordered_colors(len(firsts)), strict=True))
    rests = [tuple(curve.settings[name] for name in swept[1:]) for curve in group]
    kinds, best = list(dict.fromkeys(rests)), best_curve(group)
    lines = []
    for curve, rest in zip(group, rests, strict=True):
        first = curve.settings[swept[0]]
        # Neighbours in a long scale of colours are too alike without dashes.
        is_crowded = len(kinds) == 1 and len(firsts) > _MOST_IN_ONE_SCALE
        kind = firsts.index(first) if is_crowded else kinds.index(rest)
        look = {"color": colors[first], "linestyle": style.cycled(style.DASHES, kind)}
        if len(kinds) > len(style.DASHES) and kind >= len(style.DASHES):
            look["marker"] = style.cycled(style.MARKERS, kind // len(style.DASHES))
        lines.append(_Line(curve, look, _label(curve, swept, named=False), curve is best))
    return lines


def _best_settings(groups: list[list[Curve]]) -> list[_Line]:
    """Colours methods and dashes their batch sizes; with one method, colours its batch sizes."""
    methods = style.method_styles(group[0].sweep.method for group in groups)
    is_named = len({style.method_label(group[0]) for group in groups}) > 1
    colors = style.ordered_colors(len(groups))
    has_sizes = len({group[0].settings.get("batch_size") for group in groups}) > 1
    lines = []
    for index, group in enumerate(groups):
        method = group[0].sweep.method
        earlier = sum(other[0].sweep.method == method for other in groups[:index])
        look = {"color": colors[index]}
        if is_named:
            look = methods[method] | {"linestyle": style.cycled(style.DASHES, earlier)}
        best = _best_or_longest(group)
        names = ["batch_size"] * has_sizes + [n for n in best.swept if n != "batch_size"]
        label = _label(best, names, named=is_named)
        lines += [_Line(c, look, label if c is best else "", c is best) for c in group]
    if is_named and len(groups) > _MOST_LABELS:
        leaders = list(map(_best_or_longest, tuning_groups([line.curve for line in lines], by=())))
        return [line if line.curve in leaders else line._replace(label="") for line in lines]
    return lines


def _best_or_longest(group: list[Curve]) -> Curve:
    return best_curve(group) or max(group, key=lambda curve: (curve.values != curve.worst).sum())


def _label(curve: Curve, names: list[str], *, named: bool) -> str:
    parts = [style.method_label(curve)] * named + style.described(stated_settings(curve), names)
    lost = f" ({curve.diverged.sum()}/{len(curve.seeds)} diverged)" if curve.diverged.any() else ""
    return style.literal(", ".join(parts) + lost)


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


def _scale_work(ax: Axes, points: list[np.ndarray]) -> None:
    """Turns logarithmic if a linear axis would squeeze some curve's records to its left end."""
    end = max(x[-1] for x in points)
    if end > 0 and min(np.median(x) for x in points) < end / 10:
        first = min(x[x > 0].min(initial=end) for x in points)
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(first)), linscale=0.3)
    ax.margins(x=0)


def _band(curve: Curve) -> np.ndarray:
    """The percentiles by record, NaN from where any run diverged."""
    finite = np.where(np.isfinite(curve.values), curve.values, np.nan)
    return np.quantile(finite, style.BAND, axis=0)


def _draw(ax: Axes, line: _Line, x: np.ndarray, far_above: float) -> None:
    # Clipped, an infinite mean is drawn leaving through the top rather than just stopping.
    mean = line.curve.mean
    mean = np.minimum(mean, far_above) if line.curve.sign > 0 else mean
    if line.label:
        width = 1.9 if line.is_best else 1.2
        ax.plot(x, mean, **line.look, linewidth=width, markevery=0.15, ms=4, label=line.label)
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


def _mark_equal_work(ax: Axes, drawn: list[Curve], x: str) -> None:
    """Puts a ring on each curve at its final value, if some go on past the work that all did."""
    equal = [curve for curve in drawn if not is_off_budget(curve)]
    if any(curve.is_cut_short for curve in equal):
        points = np.array([(getattr(curve, x)[curve.end], curve.final) for curve in equal])
        ring: dict[str, Any] = {"color": style.KEY_COLOR, "fillstyle": "none", "zorder": 4}
        ax.plot(*points.T, "o", label="compared here, at equal work", **ring)


def _mark_divergence(ax: Axes, line: _Line, x: np.ndarray) -> None:
    if line.curve.diverged.any():
        # A run keeps the worst value from the record at which it diverged.
        is_lost = line.curve.values[line.curve.diverged] == line.curve.worst
        first = x[-max(np.cumprod(is_lost[:, ::-1], axis=1).sum(axis=1).max(), 1)]
        label = "a run diverged" if line.label else "another setting diverged"
        style.mark_top(ax, first, line.look["color"], label, faint=not line.label)
