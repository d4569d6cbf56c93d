"""Joins the page's files and its data into one document."""

import dataclasses
import html
import importlib.resources
import json
import os
import string
from collections.abc import Mapping
from typing import Any

from sgdjax.explorer.lessons import OPTIMIZERS
from sgdjax.explorer.races import Optimizer
from sgdjax.explorer.scenes import DIVERGED, HEIGHTS_PER_DECADE, MAP_UNITS
from sgdjax.plots.style import distinct_colors
from sgdjax.results.storage import write_atomically

_SCRIPTS = ("races.js", "shapes.js", "axis.js", "drawing.js", "table.js", "controls.js")


@dataclasses.dataclass(frozen=True, repr=False)
class Playground:
    """A finished page. A notebook shows it inline.

    Attributes:
        html: The whole document.
    """

    html: str

    def save(self, path: str | os.PathLike) -> None:
        """Writes the page as one file."""
        write_atomically(path, self.html.encode())

    def __repr__(self) -> str:
        return f"<Playground of {len(self.html) / 1e6:.1f} MB: use .save('page.html')>"

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and ids apart from the notebook's and from other pages'.
        return (
            '<iframe title="Optimizer playground" sandbox="allow-scripts" '
            f'style="width: 100%; height: 790px; border: 0" srcdoc="{html.escape(self.html)}">'
            "</iframe>"
        )


def render(
    scenes: list[dict[str, Any]], optimizers: Mapping[str, Optimizer], grid: int, steps: int
) -> Playground:
    """The page that shows these scenes."""
    colors = distinct_colors(optimizers)
    data = {
        "scenes": scenes,
        "optimizers": [
            # Black would vanish on a dark page, so it becomes the colour of the text.
            {"name": name, "color": colors[name].replace("#000000", "CanvasText")}
            for name in optimizers
        ],
        "footnote": _footnote(optimizers),
        "grid": grid,
        "steps": steps,
        "mapUnits": MAP_UNITS,
        "heightsPerDecade": HEIGHTS_PER_DECADE,
        "diverged": DIVERGED,
    }
    document = string.Template(_read("page.html")).substitute(
        style=_read("page.css"),
        script="\n".join(map(_read, _SCRIPTS)),
        # Without a "<", no name can end the element that holds the data.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
    return Playground(document)


def _footnote(optimizers: Mapping[str, Optimizer]) -> str:
    """Why some optimizers show no step size."""
    built = [optimizer for optimizer in optimizers.values() if not callable(optimizer)]
    if built == [OPTIMIZERS["Newton"]]:
        return "* Newton finds its step from the curvature, and shortens it until the loss falls."
    return (
        "* Its step size was set when it was built, so this page cannot vary it." if built else ""
    )


def _read(name: str) -> str:
    return importlib.resources.files(__package__).joinpath("web", name).read_text(encoding="utf-8")
