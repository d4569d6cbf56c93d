"""Printing. Nothing here reads markup, so users' names come out as they are."""

import os
import sys
import textwrap
import time
from collections.abc import Callable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sgdjax._text import counted, printable

PAGE_WIDTH = 100

_UNLIMITED_WIDTH = 10_000
_SECONDS_BEFORE_FORECAST, _SHORT_WAIT = 8.0, 30.0
_NAME_COLUMNS = ("data", "data set", "method")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Discards the output once its reader has gone, as `head` does, and lets the work go on."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def say(*sentences: str) -> None:
    """Prints each sentence on a line of its own."""
    for sentence in sentences:
        _print(Text(printable(sentence)), _Console())


def paragraphs(text: str) -> None:
    """Prints each line of `text` wrapped between words, to the terminal or to 100 columns."""
    width = _width(PAGE_WIDTH)
    for line in text.split("\n"):
        say(*textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False) or [""])


def error(message: str) -> None:
    lines = "\n".join(map(printable, message.split("\n")))
    _print(Text.assemble(("Error: ", "bold red"), lines), _Console(stderr=True))


def progress(clock: Callable[[], float] = time.monotonic) -> Callable[[float], None] | None:
    """A `progress` argument: None for the bar on a terminal, or else a forecast now and then."""
    if sys.stderr is None or sys.stderr.isatty():
        return None
    first_time, first_fraction, due = 0.0, 0.0, _SECONDS_BEFORE_FORECAST

    def forecast(fraction: float) -> None:
        nonlocal first_time, first_fraction, due
        # Timing starts with the first work done, after the solve and most compiling.
        if not first_fraction or fraction < first_fraction:
            first_time, first_fraction = clock(), fraction
        seconds, done = clock() - first_time, fraction - first_fraction
        if seconds >= due and done > 0:
            due, left = 4 * seconds, seconds * (1 - fraction) / done
            if left > _SHORT_WAIT:
                _print(Text(f"About {_duration(left)} to go."), _Console(stderr=True))

    return forecast


def _duration(seconds: float) -> str:
    unit, length = ("hour", 3600) if seconds > 2 * 3600 else ("minute", 60)
    return counted(max(round(seconds / length), 1), unit)


def table(cells: Any, max_width: int = _UNLIMITED_WIDTH) -> None:
    """Prints a DataFrame of text. If it is too wide, its columns go into several tables."""
    console, width = _Console(), _width(max_width)
    keys = [name for name in (*_NAME_COLUMNS, "batch size") if name in cells]
    rest = list(cells.columns.drop(keys))

    def fits(names: list[str]) -> bool:
        room = console.options.update_width(_UNLIMITED_WIDTH)
        return console.measure(_table(cells[keys + names]), options=room).maximum <= width

    # The best place to split is between the final values and the work to the target.
    first_on_target = next((name for name in rest if "fastest" in name or "target" in name), None)
    parts: list[list[str]] = [[]]
    for name in rest:
        if parts[-1] and not fits(rest if name == first_on_target else [*parts[-1], name]):
            parts.append([])
        parts[-1].append(name)
    for part in parts:
        _print(_table(cells[keys + part]), _Console(width=width), soft_wrap=False)


def _width(most: int) -> int:
    console = _Console()
    return min(console.width, most) if console.is_terminal else most


def _table(cells: Any) -> Table:
    built = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, padding=(0, 1))
    for name in cells.columns:
        justify: Any = "left" if name in _NAME_COLUMNS else "right"
        built.add_column(Text(_in_two_lines(name)), justify=justify, overflow="fold")
    for row in cells.itertuples(index=False):
        built.add_row(*map(Text, row))
    return built


def _in_two_lines(heading: str) -> str:
    return heading.replace(" ", "\n", 1)


def _print(content: Any, console: Console, *, soft_wrap: bool = True) -> None:
    # A pipe on Windows, for one, cannot encode every character.
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    console.print(content, soft_wrap=soft_wrap)
