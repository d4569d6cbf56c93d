"""What all plots share: colours, axes, legends and the treatment of users' text."""

import itertools
import math
import textwrap
import zlib
from collections.abc import Iterable
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from sgdjax._text import in_words, printable, shown
from sgdjax.results.curves import Curve

#: Okabe and Ito's colours less the yellow, then three of Paul Tol's: all made for colour blindness.
PALETTE = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#000000", "#56B4E9"),
    *("#882255", "#999933", "#332288"),
)
_MOST_DISTINCT = 7
DASHES = ("-", (0, (5, 1.5)), (0, (4, 1.2, 1, 1.2)), (0, (2.5, 2.5)), (0, (5, 1, 1, 1, 1, 1)))
MARKERS = "osDP*hp"
KEY_COLOR = "0.35"
#: The quantiles over seeds between which a band is shaded.
BAND = (0.1, 0.9)

_USUAL_METHODS = (
    *("sgd", "momentum", "adagrad", "rmsprop", "adam", "newton", "polyak", "bfgs"),
    *("random search", "lbfgs"),
)
_AXIS_LABELS = {
    "epoch": "epochs",
    "step": "steps",
    "passes": "work (passes over the data)",
    "gradient_evaluations": "gradient evaluations",
    "seconds": "seconds",
}
_METRIC_LABELS = {
    "suboptimality": r"suboptimality $f(x) - f^*$",
    "squared_distance": r"squared distance $\Vert x - x^* \Vert^2$",
}
_OUR_AXES = "sgdjax"
_PLOT_SIZE = (5.4, 4.0)
_LEGEND_ROWS = 19
_LONGEST_LINE = 70
#: The place in the palette that each of the users' own names has had in this process.
_given_slots: dict[str, int] = {}


def axes(ax: Axes | None) -> Axes:
    """`ax`, or axes on a new figure."""
    if ax is None:
        _, ax = plt.subplots(figsize=_PLOT_SIZE, layout="constrained")
        ax.set_gid(_OUR_AXES)
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def resize(ax: Axes, width: float, height: float = 0) -> None:
    """Makes room, in inches, if the figure is ours rather than the user's."""
    if ax.get_gid() == _OUR_AXES and (figure := ax.get_figure(root=True)):
        figure.set_size_inches(max(width, _PLOT_SIZE[0]), max(height, _PLOT_SIZE[1]))


def legend(ax: Axes) -> None:
    """Puts the legend beside the axes, where it hides nothing, with each label once."""
    handles, labels = ax.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    if entries:
        box = ax.legend(
            entries.values(),
            entries.keys(),
            loc="upper left",
            bbox_to_anchor=(1.02, 1),
            borderaxespad=0,
            frameon=False,
            fontsize="small",
            handlelength=2.6,
            ncols=math.ceil(len(entries) / _LEGEND_ROWS),
        )
        width, height = np.divide(box.get_window_extent().size, ax.figure.dpi)
        resize(ax, _PLOT_SIZE[0] + width, height + 0.7)


def band_key(ax: Axes, drawn: Iterable[Curve]) -> None:
    """Says in the legend what lines and bands mean."""
    counts = sorted({len(curve.seeds) for curve in drawn})
    if counts and counts[-1] > 1:
        seeds = " or ".join(map(str, counts))
        label = f"lines: mean of {seeds} seeds\nbands: {BAND[0]:.0%} to {BAND[1]:.0%} of seeds"
        ax.fill_between([], [], color=KEY_COLOR, alpha=0.25, linewidth=0, label=label)


def mark_top(ax: Axes, x: float, color: Any, label: str, *, faint: bool = False) -> None:
    """Puts a cross on the top edge, for what has no value to plot, and a key in the legend."""
    cross: dict[str, Any] = {"marker": "x", "linestyle": "none", "markeredgewidth": 1.5}
    if faint:
        cross |= {"markeredgewidth": 0.8, "markersize": 4}
    top = ax.get_xaxis_transform()
    ax.plot(x, 1, transform=top, color=color, clip_on=False, zorder=5, **cross)
    ax.plot([], [], color=KEY_COLOR, label=label, **cross)


def log_scale(ax: Axes, low: float, high: float) -> None:
    """Makes the vertical axis logarithmic."""
    ax.set_ylim(low, high)
    ax.set_yscale("log")
    plain_ticks(ax)


def plain_ticks(ax: Axes) -> None:
    """Labels a vertical log axis with plain numbers, if it spans few powers of ten."""
    low, high = ax.get_ylim()
    if high < 100 * low:
        ticks = ticker.LogLocator(subs=(1, 2, 5)) if high > 5 * low else ticker.AutoLocator()
        ax.yaxis.set_major_locator(ticks)
        ax.yaxis.set_major_formatter(lambda value, _: shown(value, 6 if value < 1000 else 4))
        ax.yaxis.set_minor_formatter(ticker.NullFormatter())


def method_styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A colour for each method, which it keeps from plot to plot.

    The usual optimizers have fixed colours. Another name's follows from its spelling, or is a free
    one if that is taken. Markers are added once the colours are used up.
    """
    known = {name: _known_slot(name) for name in names}
    slots: dict[str, int] = {}
    for name in sorted(known, key=lambda name: (known[name] is None, name in _given_slots, name)):
        choices = itertools.chain(
            [known[name], zlib.crc32(name.encode()) % _MOST_DISTINCT], itertools.count()
        )
        slots[name] = next(s for s in choices if s is not None and s not in slots.values())
        if known[name] is None and slots[name] < len(PALETTE):
            _given_slots[name] = slots[name]
    return {
        name: {"color": PALETTE[slot % len(PALETTE)]}
        | ({"marker": cycled(MARKERS, slot // len(PALETTE))} if slot >= len(PALETTE) else {})
        for name, slot in slots.items()
    }


def _known_slot(name: str) -> int | None:
    spelled = name.lower().replace("_", " ").replace("-", "")
    return _USUAL_METHODS.index(spelled) if spelled in _USUAL_METHODS else _given_slots.get(name)


def ordered_colors(count: int) -> list[Any]:
    """Colours from dark to light, for the values of a setting in order."""
    return [tuple(color) for color in mpl.colormaps["viridis"](np.linspace(0, 0.85, count))]


def cycled(choices: Any, index: int) -> Any:
    return choices[index % len(choices)]


def literal(text: str) -> str:
    """Users' text, wrapped, and escaped so that `$x$` is not typeset nor `_x` left off a legend."""
    text = textwrap.fill(printable(text), _LONGEST_LINE).replace("$", r"\$")
    return f"\N{ZERO WIDTH SPACE}{text}" if text.startswith("_") else text


def method_label(curve: Curve) -> str:
    """The method, and the data set if there are several."""
    data, method, _ = curve.sweep
    return f"{method} on {data}" if data else method


def described(settings: dict[str, Any], names: Iterable[str]) -> list[str]:
    """Phrases such as `batch size 8`."""
    return [f"{in_words(name)} {shown(settings[name], 3)}" for name in names if name in settings]


def metric_label(metric: str) -> str:
    return _METRIC_LABELS.get(metric) or literal(in_words(metric))


def work_label(argument: str, unit: str, drawn: Iterable[Curve]) -> str:
    """The axis label for a unit of work, which the curves must know."""
    if unit not in _AXIS_LABELS:
        raise ValueError(f"{argument} must be one of {', '.join(_AXIS_LABELS)}, but got {unit!r}.")
    if any(np.isnan(getattr(curve, unit)).any() for curve in drawn):
        fix = "Add the variable seconds_per_step to it." if unit == "seconds" else "Choose another."
        raise ValueError(f"The result does not hold what {argument}={unit!r} needs. {fix}")
    return _AXIS_LABELS[unit]


def is_logarithmic(curve: Curve, values: np.ndarray) -> bool:
    """Whether a metric suits a log scale: it falls, and by a factor that a linear scale hides."""
    if curve.metric in _METRIC_LABELS:
        return bool((values > 0).any())
    return curve.sign > 0 and 0 < 5 * values.min() < values.max()
