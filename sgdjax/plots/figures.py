"""The figure around a plot: a panel for each data set, one legend, and a size to print at."""

import math
import textwrap
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypedDict

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.legend import Legend
from matplotlib.mathtext import MathTextParser
from matplotlib.textpath import text_to_path
from matplotlib.transforms import blended_transform_factory

from sgdjax._text import in_words, printable
from sgdjax.plots import style
from sgdjax.results.curves import Curve, grouped

#: Axes to draw on: one for everything, one for each data set, or None for a new figure.
Panels: TypeAlias = Axes | Sequence[Axes] | np.ndarray | None

#: In inches, as are all sizes here. These fit the two-column styles of ICML, AISTATS and IEEE.
WIDTHS = {"column": 3.25, "page": 6.75}
_SCREEN_SIZE = (5.4, 4.0)
_NARROWEST_PANEL = 1.5
#: For print: the size of text in points, and how much lines shrink.
_POINTS, _THINNING = 7, 0.62
_PRINT_DOTS_PER_INCH = 200
_LONGEST_LINE = 70
_LEGEND_ROWS = 19
_OUR_AXES = "sgdjax"
_BESIDE_AXES: dict[str, dict[str, Any]] = {
    "right": {"loc": "upper left", "bbox_to_anchor": (1.02, 1), "borderaxespad": 0},
    "below": {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4},
    "above": {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 2},
}
_BESIDE_FIGURE = {"right": "right upper", "below": "lower center", "above": "upper center"}
#: The methods on each figure, so that one drawn by a later call is not mistaken for them.
_drawn: weakref.WeakKeyDictionary[Any, dict[str, style.Look]] = weakref.WeakKeyDictionary()


class FigureOptions(TypedDict, total=False):
    """The keywords that every plot takes.

    Attributes:
        legend: `right`, `below` or `above`; a place inside the first panel, such as `lower left`;
            or False for none. By default it is on the right, or below a figure for print.
        width: Makes a figure for print, with 7-point text: `column` (3.25 inches), `page` (6.75)
            or a number of inches. By default `column` for several data sets.
        math: Whether names may hold mathematics between dollar signs, as in `SGD, $1/\\sqrt{k}$`.
        colors: Matplotlib colours by method name, in place of the methods' own.
    """

    legend: bool | str
    width: str | float | None
    math: bool
    colors: Mapping[str, Any] | None


class Canvas:
    """The panels of one plot. Leaving its `with` block adds the legend, or closes a failed figure.

    Attributes:
        panels: The axes by data set. If the user gave one set of axes, all share it.
        ax: The first panel, which the plot returns.
        is_split: Whether there are several panels.
        panel_width: That of a panel with its labels in a figure for print, or else None.
    """

    def __init__(
        self,
        data_sets: Iterable[str],
        ax: Panels,
        narrowest: float = _NARROWEST_PANEL,
        /,
        *,
        legend: bool | str = True,
        width: str | float | None = None,
        math: bool = False,
        colors: Mapping[str, Any] | None = None,
    ) -> None:
        names = list(dict.fromkeys(data_sets))
        if legend not in (True, False, None, *_BESIDE_AXES, *Legend.codes):
            raise ValueError(
                "legend must be right, below, above, False, or a place inside the axes such as "
                f"'lower left', but got {legend!r}."
            )
        if ax is not None and width is not None:
            raise ValueError("width sizes a new figure, so it cannot go with ax.")
        self._place, self._math, self._colors = legend, math, dict(colors or {})
        self._is_new, self._columns = ax is None, 0
        self._names: set[str] = set()
        self._keys: list[Artist] = []
        self.panel_width: float | None = None
        if ax is not None:
            axes = _given_axes(ax, len(names))
        elif width is None and len(names) == 1:
            axes = [plt.subplots(figsize=_SCREEN_SIZE, layout="constrained")[1]]
            axes[0].set_gid(_OUR_AXES)
        else:
            axes = self._grid(len(names), _inches(width), narrowest)
        for panel in axes if self._is_new else ():
            panel.spines[["top", "right"]].set_visible(False)
        self._axes = list(dict.fromkeys(axes))
        self.panels = dict(zip(names, axes, strict=True))
        self.ax, self.is_split = axes[0], len(self._axes) > 1
        self._figure: Any = self.ax.get_figure(root=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: Any) -> None:
        is_done = False
        try:
            if error is None:
                self._finish()
                is_done = True
        finally:
            if self._is_new and not is_done:
                plt.close(self._figure)

    def split(self, found: Iterable[Curve]) -> dict[Axes, list[Curve]]:
        """The curves by the panel that they belong on."""
        return grouped(found, lambda curve: self.panels[curve.sweep.data])

    def name(self, curve: Curve) -> str:
        """The method, and the data set too if several share a panel."""
        shares = len(self.panels) > len(self._axes)
        return style.method_label(curve) if shares else curve.sweep.method

    def looks(self, methods: Iterable[str]) -> dict[str, style.Look]:
        """Each method's colour, with dashes and a marker that tell it from the figure's others."""
        earlier = _drawn.get(self._figure, {})
        _drawn[self._figure] = style.method_styles(methods, earlier, self._colors)
        return _drawn[self._figure]

    def text(self, text: str, inches: float | None = None) -> str:
        """Users' text, ready to draw. In print it is wrapped to `inches`, or to the figure."""
        text = printable(text)
        if self._math and "$" in text:
            _check_mathematics(text)
        else:
            letters = _LONGEST_LINE
            if self.panel_width and text:
                letters = _letters_that_fit(text, inches or self._figure.get_figwidth() - 0.3)
            text = textwrap.fill(text, max(letters, 8)).replace("$", r"\$")
        # Matplotlib leaves a label that begins with an underscore off the legend.
        text = f"\N{ZERO WIDTH SPACE}{text}" if text.startswith("_") else text
        self._names.add(text)
        return text

    def metric_label(self, metric: str) -> str:
        """The label of an axis that shows a metric."""
        return style.METRIC_LABELS.get(metric) or self.text(in_words(metric), 1.45)

    def key(self, handle: Artist) -> None:
        """Adds a labelled artist to the legend without drawing it."""
        self._keys.append(handle)

    def resize(self, width: float, height: float = 0) -> None:
        """Makes room for each panel, unless the figure is the user's. Print keeps its width."""
        if self.panel_width:
            self._figure.set_figheight(height * math.ceil(len(self._axes) / self._columns))
        elif self.ax.get_gid() == _OUR_AXES:
            self._figure.set_size_inches(np.maximum((width, height), _SCREEN_SIZE))

    def _grid(self, count: int, width: float, narrowest: float) -> list[Axes]:
        rows = math.ceil(count / max(width // narrowest, 1))
        self._columns = math.ceil(count / rows)
        self.panel_width = width / self._columns
        height = rows * min(0.65 + self.panel_width / 2, 2.8)
        figure = plt.figure(figsize=(width, height), dpi=_PRINT_DOTS_PER_INCH)
        figure.set_layout_engine("constrained", w_pad=0.02, h_pad=0.03)
        grid = figure.add_gridspec(rows, self._columns)
        return [figure.add_subplot(grid[index]) for index in range(count)]

    def _finish(self) -> None:
        if self.is_split:
            for data, panel in self.panels.items():
                # A plot may have put a second line there, such as this data set's target.
                title = self.text(data, (self.panel_width or 0) - 0.4)
                panel.set_title(f"{title}\n{panel.get_title()}".rstrip("\n"))
        if self.panel_width:
            self._drop_repeated_labels()
            self._figure.align_ylabels(self._axes)
            for ax in self._figure.axes:
                _shrink(ax)
            lines = max(panel.get_title().count("\n") for panel in self._axes)
            self._grow(0.13 * lines * math.ceil(len(self._axes) / self._columns))
        if self._place and (entries := self._entries()):
            self._add_legend(entries)

    def _drop_repeated_labels(self) -> None:
        """Labels the axes along the figure's left and lower edges only, unless they differ."""
        for index, panel in reversed(list(enumerate(self._axes))):
            if index % self._columns and panel.get_ylabel() == self._axes[index - 1].get_ylabel():
                panel.set_ylabel("")
        for panel, below in zip(self._axes, self._axes[self._columns :], strict=False):
            if panel.get_xlabel() == below.get_xlabel():
                panel.set_xlabel("")

    def _entries(self) -> dict[str, Any]:
        """Each label once: first the names of what is drawn, and then the keys to the marks."""
        handles = [handle for ax in self._axes for handle in ax.get_legend_handles_labels()[0]]
        entries = {str(handle.get_label()): handle for handle in handles + self._keys}
        if self.is_split:
            return dict(sorted(entries.items(), key=lambda entry: entry[0] not in self._names))
        return entries

    def _add_legend(self, entries: dict[str, Any]) -> None:
        place = self._place
        if place is True:
            if self._fills_spare_cell(entries):
                return
            place = "below" if self.panel_width else "right"
        owner: Any = self._axes[-1]
        if place not in _BESIDE_AXES:
            self._legend(self.ax, entries, loc=place, frameon=True, edgecolor="none")
            return
        position = _BESIDE_AXES[place]
        if self.panel_width or (place != "right" and (self._is_new or self.is_split)):
            owner, position = self.ax.figure, {"loc": f"outside {_BESIDE_FIGURE[place]}"}
        if place == "right":
            columns = math.ceil(len(entries) / _LEGEND_ROWS)
            width, height = _size(self._legend(owner, entries, ncols=columns, **position))
            if not self.panel_width:
                self.resize(_SCREEN_SIZE[0] + width, height + 0.7)
            return
        for columns in range(min(len(entries), 8), 0, -1):
            legend = self._legend(owner, entries, ncols=columns, **position)
            if columns == 1 or _size(legend)[0] < _size(owner)[0] - 0.1:
                break
            legend.remove()
        self._grow(_size(legend)[1])

    def _fills_spare_cell(self, entries: dict[str, Any]) -> bool:
        """Puts the legend in the gap that the last row of panels leaves, if it fits there."""
        if not self.panel_width or not len(self._axes) % self._columns:
            return False
        above, beside = self._axes[-self._columns], self._axes[-1]
        cell = blended_transform_factory(above.transAxes, beside.transAxes)
        anchor = {"bbox_to_anchor": (1, 0.45), "borderaxespad": 0, "bbox_transform": cell}
        legend = self._legend(self._figure, entries, loc="center right", **anchor)
        rows = math.ceil(len(self._axes) / self._columns)
        room = self.panel_width - 0.25, self._figure.get_figheight() / rows - 0.1
        if not (fits := bool((_size(legend) < room).all())):
            legend.remove()
        return fits

    def _legend(self, owner: Any, entries: dict[str, Any], **position: Any) -> Legend:
        look: dict[str, Any] = {"frameon": False, "fontsize": "small", "handlelength": 2.6}
        if self.panel_width:
            look |= {"fontsize": _POINTS, "columnspacing": 1, "labelspacing": 0.25}
            look |= {"handlelength": 2.2, "handletextpad": 0.5, "borderpad": 0.1}
        return owner.legend(entries.values(), entries.keys(), **look | position)

    def _grow(self, height: float) -> None:
        if self._is_new:
            self._figure.set_figheight(self._figure.get_figheight() + height)


def _given_axes(ax: Any, count: int) -> list[Axes]:
    axes = [ax] * count if isinstance(ax, Axes) else list(np.ravel(ax))
    if len(axes) < count or not all(isinstance(one, Axes) for one in axes):
        raise ValueError(
            f"ax must be Matplotlib axes, or a list with axes for each of the {count} data sets."
        )
    return axes[:count]


def _inches(width: str | float | None) -> float:
    inches = WIDTHS.get(width or "column") if width is None or isinstance(width, str) else width
    if not isinstance(inches, int | float | np.number) or not _NARROWEST_PANEL <= inches <= 50:
        raise ValueError(f"width must be column, page, or 1.5 to 50 inches, but got {width!r}.")
    return float(inches)


def _letters_that_fit(text: str, inches: float) -> int:
    font = FontProperties(size=_POINTS + 1)
    points, _, _ = text_to_path.get_text_width_height_descent(text, font, ismath=False)
    return int(len(text) * 72 * inches / max(points, 1))


def _size(artist: Any) -> np.ndarray:
    return artist.get_window_extent().size / artist.get_figure(root=True).dpi


def _check_mathematics(text: str) -> None:
    """Raises now, with the name, rather than when the figure is saved."""
    if not mpl.rcParams["text.usetex"]:
        try:
            MathTextParser("path").parse(text)
        except ValueError as error:
            raise ValueError(f"Matplotlib cannot typeset the name {text!r}: {error}") from None


def _shrink(ax: Axes) -> None:
    """Sets text and lines at their printed size."""
    ax.tick_params(which="both", labelsize=_POINTS, width=0.5, pad=1.5)
    ax.spines[:].set_linewidth(0.5)
    ax.set_title(ax.get_title(), fontsize=_POINTS + 1, pad=4)
    for axis in (ax.xaxis, ax.yaxis):
        axis.labelpad = 2
        axis.label.set_fontsize(_POINTS)
        axis.get_offset_text().set_fontsize(_POINTS)
        if axis.get_major_ticks(1)[0].tick1line.get_markersize():
            axis.set_tick_params(which="major", length=2)
            axis.set_tick_params(which="minor", length=1)
    for line in ax.lines:
        line.set_linewidth(_THINNING * line.get_linewidth())
        line.set_markeredgewidth(_THINNING * line.get_markeredgewidth())
        line.set_markersize(0.75 * line.get_markersize())
