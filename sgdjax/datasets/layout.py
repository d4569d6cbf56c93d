"""What the first rows of a text table or a worksheet show: its title, header and decimal mark."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sgdjax.datasets.cells import MISSING, decimal_marks, is_number, parse_number, unit_of
from sgdjax.datasets.messages import option, quoted

_LONGEST_TITLE = 20


class Row(NamedTuple):
    """The cells of a row as text, and its line or row number."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


class Layout(NamedTuple):
    """Where a table's data is.

    Attributes:
        header: The row that names the columns, if there is one.
        width: The usual number of cells in a row.
        start: The number of the last row of the title and header, or 0.
        notes: What was decided.
    """

    header: Row | None
    width: int
    start: int
    notes: tuple[str, ...]

    @property
    def names(self) -> list[str] | None:
        """The column names, without the comment mark that NumPy puts before them."""
        if self.header is None:
            return None
        first, *rest = self.header.cells
        return [first.removeprefix("# "), *rest]


def find_layout(path: Path, unit: str, rows: list[Row], header: bool | None) -> Layout:
    """The layout of a table that starts with these filled rows, which messages call `unit`."""
    width = usual_width(rows)[0]
    title, header_row = _title_and_header(path, unit, rows, width, header)
    if len(title) == len(rows):
        raise ValueError(f"{path} has a header but no rows of data.")
    notes = [
        f"Skipped {unit} {row.line}, above the data: {quoted(' '.join(row.filled))}."
        for row in title
        if row is not header_row
    ]
    if header_row is None:
        notes.append("There is no header, so columns are named by position, from 0.")
    return Layout(header_row, width, title[-1].line if title else 0, tuple(notes))


def usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of fields above one, and how many rows have it."""
    widths = Counter(len(row.cells) for row in reversed(rows) if len(row.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def counts_up(cells: list[str]) -> bool:
    """Whether the cells are 0, 1, 2, ... or 1, 2, 3, ..."""
    return any(cells == [str(start + i) for i in range(len(cells))] for start in (0, 1))


def _not_a_table(path: Path, unit: str) -> ValueError:
    return ValueError(
        f"Found no table of two or more columns at the top of {path}. If it holds one, give the "
        f"number of {unit}s above it as {option('skip_rows')}, and for text its "
        f"{option('separator')}."
    )


class _Evidence(NamedTuple):
    """Signs that a row is data or a header: its cells, counted by what lies below them."""

    numbers: int  # Numbers above numbers.
    words: int  # Text above numbers.
    known: int  # Text that its column repeats.
    unknown: int  # Other text, in a column of a few categories.


def _evidence(row: Row, below: list[Row]) -> _Evidence:
    votes: Counter[str] = Counter()
    for index, cell in enumerate(row.cells):
        if cell in MISSING:
            continue
        column = [other.cells[index] for other in below if index < len(other.cells)]
        column = [other for other in column if other not in MISSING]
        last = column[-7:]
        if 2 * sum(map(is_number, last)) > len(last):
            # 25% above plain numbers is the name of a quantile.
            is_alike = is_number(cell) and unit_of(cell) in ("", *map(unit_of, last))
            votes["numbers" if is_alike else "words"] += 1
        elif cell in column:
            votes["known"] += 1
        elif 0 < 2 * len(set(column)) <= len(column):
            votes["unknown"] += 1
    return _Evidence(*(votes[field] for field in _Evidence._fields))


def _title_and_header(
    path: Path, unit: str, rows: list[Row], width: int, header: bool | None
) -> tuple[list[Row], Row | None]:
    """The rows above the data, and the one among them that names the columns."""

    def evidence(row: Row) -> _Evidence:
        return _evidence(row, [r for r in rows if r.line > row.line and len(r.cells) >= width])

    def is_remark(row: Row) -> bool:
        first = row.filled[0]
        is_alone = len(row.filled) == 1 and first not in MISSING and not is_number(first)
        return (is_alone or first.startswith("# ")) and not evidence(row).known

    title: list[Row] = []
    names = None
    for row in rows[: _LONGEST_TITLE + 1]:
        seen = evidence(row)
        is_full = 2 * len(row.filled) > width
        is_words = seen.numbers == 0 and (seen.words > seen.known or seen.known == 0)
        is_detail = len(row.cells) != width or len(row.filled) < min(width, 3)
        is_detail &= not (seen.known or is_number(row.filled[0]))
        if names is None:
            is_above_data = is_words or is_detail or is_remark(row)
        else:  # Below a header may come units, or the real header if that one named groups.
            is_above_data = is_words and seen.words > 0 and not seen.known
        if not is_above_data:
            break
        if is_words and is_full and title and row.line > title[-1].line + 1:
            names = None  # A row with an empty line below it was a title, not the header.
        title.append(row)
        if (
            is_words
            and is_full
            and (names is None or _header_score(row, width) > _header_score(names, width))
        ):
            names = row
    if len(title) > _LONGEST_TITLE:
        raise _not_a_table(path, unit)
    if names is not None and header is not False:
        return title, names

    title = list(takewhile(is_remark, title))
    if len(title) == len(rows):
        raise _not_a_table(path, unit)
    first = rows[len(title)]
    if header:
        return [*title, first], first
    if header is not None:
        return title, None
    below = [row for row in rows[len(title) + 1 :] if len(row.cells) >= len(first.cells)]
    if _is_pandas_header(first, below):
        return [*title, first], first
    seen = evidence(first)
    if seen.words or (seen.unknown and not seen.known) or _may_be_names(first, below):
        raise ValueError(
            f"{path}, {unit} {first.line}: {quoted(' '.join(first.filled))} could be a header "
            f"or a row of data. Say which with {option('header', True)} or "
            f"{option('header', False)}, or skip a title with {option('skip_rows')}."
        )
    return title, None


def _is_pandas_header(row: Row, below: list[Row]) -> bool:
    """Whether a row has an empty cell above an index, or before the default names 0, 1, ..."""
    index = [other.cells[0] for other in below]
    if row.cells[0] or not all(row.cells[1:]) or len(index) < 2 or not all(index):
        return False
    if counts_up(index):
        return True
    return (
        row.cells[1:3] == ["0", "1"]
        and counts_up(row.cells[1:-1])
        and len(set(index)) == len(index)
    )


def _may_be_names(row: Row, below: list[Row]) -> bool:
    """Whether a row of numbers, such as years or wavelengths, is unlike the rows below it."""
    if len(row.cells) > 2 and row.cells[0] == "0" and counts_up(row.cells[:-1]):
        return True
    if not below or len(set(row.filled)) < len(row.filled):
        return False
    width = min(len(row.cells), 10)  # Enough to judge by, and quick.
    cells = [other.cells[:width] for other in [row, *below[:30]]]
    table = np.array([[_either_number(cell) for cell in each] for each in cells])
    table = table[:, np.isfinite(table[0]) & np.isfinite(table[1:]).any(axis=0)]
    if not table.size:
        return False
    first, rest = table[0], table[1:]
    low, high = np.nanmin(rest, axis=0), np.nanmax(rest, axis=0)
    # A few rows show little of their column's range, so they get a wider margin.
    margin = (high - low) * (1 + 30 / len(rest))
    is_far = ((first < low - margin) | (first > high + margin)) & (len(rest) > 2)
    is_year = np.isin(table, range(1900, 2100))
    is_only_year = is_year[0] & ~is_year[1:].any(axis=0)
    is_only_whole = (first % 1 == 0) & (rest % 1 > 0).all(axis=0) & (len(rest) > 5)
    steps = np.diff(table, axis=1)
    is_even: Any = np.isclose(steps, steps[:, :1]).all(axis=1) & (len(first) > 2) & (len(rest) > 5)
    is_unlike = is_far | is_only_year | is_only_whole
    return is_unlike.mean() > 0.5 or (is_even[0] and not is_even[1:].any())


def _either_number(cell: str) -> float:
    numbers = (parse_number(cell, mark, grouped=False) for mark in ".,")
    return next((number for number in numbers if number is not None and isfinite(number)), np.nan)


def _header_score(row: Row, width: int) -> tuple[bool, int]:
    """How well a row would serve as the header."""
    return abs(len(row.cells) - width) <= 1, len(set(row.filled))


def find_decimal(
    path: Path, unit: str, rows: Iterable[Row], *, expects_points: bool = False
) -> str | None:
    """The mark that most numbers need, or None if they do not show it.

    Raises an error if the only clues are like 1,234 or, unless it `expects_points`, like 1.234.
    """
    votes: Counter[str] = Counter()
    doubtful = None
    for row in rows:
        for cell in filter(re.compile(r"[.,]\d").search, row.cells):
            marks = decimal_marks(cell)
            if len(marks) == 1:
                votes.update(marks)
            elif marks and ("," in cell or not expects_points):
                doubtful = doubtful or (row.line, cell)
        if votes.total() > 100:
            break
    if votes:
        return votes.most_common(1)[0][0]
    if doubtful:
        line, cell = doubtful
        raise ValueError(
            f"{path}, {unit} {line}: {quoted(cell)} could have a decimal mark or a thousands "
            f"mark. Name the decimal mark with {option('decimal', '.')} or "
            f"{option('decimal', ',')}."
        )
    return None
