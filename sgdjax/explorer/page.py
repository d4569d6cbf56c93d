"""Joins the page's files and its data into one document."""

import dataclasses
import html
import importlib.resources
import json
import os
import string
from typing import Any

from sgdjax.explorer.scenes import HEIGHT_UNITS, MAP_UNITS
from sgdjax.plots.style import method_styles
from sgdjax.results.storage import write_atomically

_SCRIPTS = ("races.js", "drawing.js", "controls.js")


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
            f'style="width: 100%; height: 740px; border: 0" srcdoc="{html.escape(self.html)}">'
            "</iframe>"
        )


def render(
    scenes: list[dict[str, Any]], names: list[str], choices: list[str], grid: int, steps: int
) -> Playground:
    """The page for these scenes, optimizers' names and labels of step sizes."""
    styles = method_styles(names)
    data = {
        "scenes": scenes,
        "optimizers": [{"name": name, "color": styles[name]["color"]} for name in names],
        "choices": choices,
        "grid": grid,
        "steps": steps,
        "mapUnits": MAP_UNITS,
        "heightUnits": HEIGHT_UNITS,
    }
    document = string.Template(_read("page.html")).substitute(
        style=_read("page.css"),
        script="\n".join(map(_read, _SCRIPTS)),
        # Without a "<", no name can end the element that holds the data.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
    return Playground(document)


def _read(name: str) -> str:
    return importlib.resources.files(__package__).joinpath("web", name).read_text(encoding="utf-8")
