"""What all plots share: the methods' colours, scales, and marks with their keys."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb

from sgdjax._text import in_words, shown
from sgdjax.results.curves import Curve
from sgdjax.results.numbers import setting

#: Keywords of `Axes.plot`.
Look: TypeAlias = dict[str, Any]

#: Okabe and Ito's colours less the yellow, then four of Paul Tol's: all made for colour blindness.
PALETTE = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#000000", "#56B4E9"),
    *("#882255", "#999933", "#332288", "#117733"),
)
_USUAL_METHODS = (
    *("sgd", "momentum", "adagrad", "rmsprop", "adam", "newton", "polyak", "bfgs"),
    *("random search", "lbfgs", "saga", "svrg", "sarah"),
)
_USUAL_COLORS = (*PALETTE, "#8A4FD0", "#7A4A12")
#: For all other names, so that a new method never has the colour of a usual baseline.
_OTHER_COLORS = (
    *("#EE3377", "#17BECF", "#7CB518", "#A50F15", "#56626B", "#B08968", "#14284B"),
    *("#C2A500", "#005F5F", "#F4837D", "#9A9AFF", "#3CCB8E", "#2B3BFF"),
)
_COLORS = (*_USUAL_COLORS, *_OTHER_COLORS)
#: Each has one of the other colours, so that none of them is like another by chance.
_OPTAX_METHODS = (
    *("lion", "adamw", "adadelta", "muon", "lamb", "nesterov", "adafactor"),
    *("lars", "radam", "nadam", "prodigy", "adabelief", "amsgrad"),
)
#: Colours within this distance, in RGB from 0 to 1, are hard to tell apart in a thin line.
_ALIKE = 0.22
DASHES = ("-", (0, (5, 1.5)), (0, (4, 1.2, 1, 1.2)), (0, (2.5, 2.5)), (0, (5, 1, 1, 1, 1, 1)))
MARKERS = "osDP^*p<>Xdh"
KEY_COLOR = "0.35"
#: The quantiles over seeds between which a band is shaded.
BAND = (0.1, 0.9)
METRIC_LABELS = {
    "suboptimality": r"suboptimality $f(x) - f^*$",
    "squared_distance": r"squared distance $\Vert x - x^* \Vert^2$",
}


def band_key(ax: Axes, drawn: Iterable[Curve], *, brief: bool = False) -> None:
    """Says in the legend what lines and bands mean."""
    counts = sorted({len(curve.seeds) for curve in drawn})
    if counts and counts[-1] > 1:
        seeds, low, high = " or ".join(map(str, counts)), *(f"{end:.0%}" for end in BAND)
        label = f"lines: mean of {seeds} seeds\nbands: {low} to {high} of seeds"
        if brief:
            label = f"{low[:-1]}\N{EN DASH}{high} of {seeds} seeds"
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
    plain_ticks(ax.yaxis)


def plain_ticks(axis: Axis) -> None:
    """Labels a log axis with plain numbers, if it spans few powers of ten."""
    low, high = axis.get_view_interval()
    if high < 100 * low:
        ticks = ticker.LogLocator(subs=(1, 2, 5)) if high > 5 * low else ticker.AutoLocator()
        axis.set_major_locator(ticks)
        axis.set_major_formatter(lambda value, _: shown(value, 6 if value < 1000 else 4))
        axis.set_minor_formatter(ticker.NullFormatter())


def method_styles(
    names: Iterable[str], earlier: Mapping[str, Look] = {}, colors: Mapping[str, Any] = {}
) -> dict[str, Look]:
    """How to draw each method, and the `earlier` ones of the same figure.

    A colour follows from the name alone, unless `colors` has one, so it is the same in every
    script. Two names may then have like colours, so they get different dashes. Each of several
    methods also has a marker of its own.
    """
    looks = dict(earlier)
    new = sorted({*names} - {*looks}, key=lambda name: (_slot(name), name))
    is_alone = len(looks) + len(new) == 1
    for name in new:
        color = colors.get(name, _COLORS[_slot(name)])
        alike = [look for look in looks.values() if _are_alike(look["color"], color)]
        markers = [cycled(MARKERS, _slot(name) + shift) for shift in range(len(MARKERS))]
        marker = _least_used(markers, "marker", alike, looks.values())
        looks[name] = {"color": color, "linestyle": _least_used(DASHES, "linestyle", alike)}
        looks[name] |= {} if is_alone else {"marker": marker}
    return looks | {name: looks[name] | {"color": colors[name]} for name in colors if name in looks}


def distinct_colors(names: Iterable[str]) -> dict[str, str]:
    """Each name's own colour, or a free one where that is too like another name's."""
    own = {name: _COLORS[_slot(name)] for name in sorted(names, key=_slot)}
    colors: dict[str, str] = {}
    for name, color in own.items():
        if any(_are_alike(color, other) for other in colors.values()):
            taken = [*own.values(), *colors.values()]
            color = min(_COLORS[::-1], key=lambda one: sum(_are_alike(one, x) for x in taken))
        colors[name] = color
    return colors


def _slot(name: str) -> int:
    """The place of a method's colour among the usual colours and then the others."""
    spelled = name.lower().replace("_", " ").replace("-", "")
    if spelled in (known := (*_USUAL_METHODS, *_OPTAX_METHODS)):
        return known.index(spelled)
    return len(_USUAL_COLORS) + zlib.crc32(ascii(name).encode()) % len(_OTHER_COLORS)


def _are_alike(first: Any, second: Any) -> bool:
    return bool(np.linalg.norm(np.subtract(to_rgb(first), to_rgb(second))) < _ALIKE)


def _least_used(choices: Iterable[Any], key: str, *groups: Iterable[Look]) -> Any:
    """The first choice that the first group of looks has least often, and then the next group."""
    used = [[look.get(key) for look in group] for group in groups]
    return min(choices, key=lambda choice: [values.count(choice) for values in used])


def ordered_colors(count: int) -> list[Any]:
    """Colours from dark to light, for the values of a setting in order."""
    return [tuple(color) for color in mpl.colormaps["viridis"](np.linspace(0, 0.85, count))]


def cycled(choices: Any, index: int) -> Any:
    return choices[index % len(choices)]


def method_label(curve: Curve) -> str:
    """The method, and the data set if there are several."""
    data, method, _ = curve.sweep
    return f"{method} on {data}" if data else method


def described(settings: dict[str, Any], names: Iterable[str]) -> list[str]:
    """Phrases such as `batch size 8`."""
    given = (name for name in names if name in settings)
    return [f"{in_words(name)} {setting(name, settings[name])}" for name in given]


def is_logarithmic(curve: Curve, values: np.ndarray) -> bool:
    """Whether a metric suits a log scale: it falls, and by a factor that a linear scale hides."""
    if curve.metric in METRIC_LABELS:
        return bool((values > 0).any())
    return curve.sign > 0 and 0 < 5 * values.min() < values.max()
