"""CSV and other delimited text: we find the layout, and pandas parses the rows."""

import csv
import re
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sgdjax.datasets.files import TextFile
from sgdjax.datasets.messages import option, quoted
from sgdjax.datasets.tables import MISSING, Table, clean, is_number, parse_column, parse_number

_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
# In order of preference, since commas also occur within numbers.
_SEPARATORS = ("\t", ";", "|", ",")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_LONGEST_TITLE = 20


@dataclass(frozen=True)
class Layout:
    """What pandas needs to know.

    Attributes:
        separator: One character; a space stands for any run of white space.
        is_spaced: Whether spaces follow the separators.
        decimal: The decimal mark, or None if the first rows do not show it.
        names: The column names, or None without a header.
        width: The number of columns.
        widest: The most fields in any of the first rows.
        start: The number of lines above the data.
        notes: What was decided.
    """

    separator: str
    is_spaced: bool
    decimal: str | None
    names: list[str] | None
    width: int
    widest: int
    start: int
    notes: tuple[str, ...]


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def _find_layout(
    file: TextFile,
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
) -> Layout:
    """Works out from the first lines whatever is not given."""
    lines = file.head(skip_rows or 0)
    separator = _separator(file, lines, separator)
    every_row = [_Row(line + (skip_rows or 0), row) for line, row in _split(lines, separator)]
    rows = [row for row in every_row if row.filled]
    width = _usual_width(rows)[0]
    title, names = _title_and_header(file, rows, width, header)
    body = rows[len(title) :]
    if not body:
        raise ValueError(f"{file.path} has a header but no rows of data.")
    if names and any(body[0].cells[len(names.cells) :]):
        raise ValueError(
            f"{file.path}, line {body[0].line}: the row has {len(body[0].cells)} fields, but the "
            f"header has {len(names.cells)} names. Correct the file, or ignore the header with "
            f"{option('skip_rows', names.line)}."
        )
    decimal = decimal or _decimal(file, body, separator)

    notes = [
        f"Skipped line {row.line}, above the data: {quoted(' '.join(row.filled))}."
        for row in title
        if row is not names
    ]
    if separator != "," or decimal == ",":
        mark = " and a decimal comma" if decimal == "," else ""
        notes.append(f"Read with the separator {separator!r}{mark}.")
    if names is None:
        notes.append("There is no header, so columns are named by position, from 0.")
    else:
        width = len(names.cells)
    start = title[-1].line if title else skip_rows or 0
    widest = max(width, *(len(row.cells) for row in every_row if row.line > start))
    is_spaced = any(f"{separator} " in line for line in lines[start - (skip_rows or 0) :])
    return Layout(
        separator, is_spaced, decimal, names and names.cells, width, widest, start, tuple(notes)
    )


def _split(lines: list[str], separator: str) -> list[_Row]:
    if separator == " ":
        lines = [line.replace("\t", " ").strip().removeprefix("# ") for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        return [_Row(reader.line_num, list(map(clean, row))) for row in reader]
    except csv.Error:
        return []


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of fields above one, and how many rows have it."""
    widths = Counter(len(row.cells) for row in reversed(rows) if len(row.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _separator(file: TextFile, lines: list[str], given: str | None) -> str:
    given = given and _SEPARATOR_NAMES.get(given, given)
    if given and (len(given) != 1 or not given.isascii() or given in '"\r\n'):
        raise ValueError(f"{option('separator', given)} must be one character, 'tab' or 'space'.")
    text = "".join(lines)
    for candidates in [given] if given else [_SEPARATORS, " "]:
        splits = {
            mark: [row for row in _split(lines, mark) if row.filled]
            for mark in candidates
            if mark in text + " "
        }
        fits = {mark: _usual_width(rows)[1] for mark, rows in splits.items()}
        best = max(fits, key=lambda mark: fits[mark], default=None)
        # Prose has spaces too, so they must fit nearly every line.
        share = 0.8 if best == " " else 0.5
        if best and fits[best] >= max(share * (len(splits[best]) - 2), 1):
            return best
    raise _not_a_table(file)


def _not_a_table(file: TextFile) -> ValueError:
    return ValueError(
        f"{file.path} is neither a LIBSVM file nor a table of two or more columns. If it holds "
        f"a table, give its {option('separator')}, or the number of lines above it as "
        f"{option('skip_rows')}."
    )


class _Likeness(NamedTuple):
    """How the cells of a row compare with those further down."""

    numbers: int  # Numbers above numbers.
    words: int  # Text above numbers.
    known: int  # Text that its column repeats.
    unknown: int  # Other text, in a column of a few categories.


def _likeness(row: _Row, below: list[_Row]) -> _Likeness:
    votes: Counter[str] = Counter()
    for index, cell in enumerate(row.cells):
        if cell in MISSING:
            continue
        column = [other.cells[index] for other in below if index < len(other.cells)]
        column = [other for other in column if other not in MISSING]
        last = column[-7:]
        if 2 * sum(map(is_number, last)) > len(last):
            votes["numbers" if is_number(cell) else "words"] += 1
        elif cell in column:
            votes["known"] += 1
        elif 0 < 2 * len(set(column)) <= len(column):
            votes["unknown"] += 1
    return _Likeness(*(votes[field] for field in _Likeness._fields))


def _title_and_header(
    file: TextFile, rows: list[_Row], width: int, header: bool | None
) -> tuple[list[_Row], _Row | None]:
    """The rows above the data, and the one among them that names the columns."""

    def likeness(row: _Row) -> _Likeness:
        return _likeness(row, [r for r in rows if r.line > row.line and len(r.cells) >= width])

    def is_remark(row: _Row) -> bool:
        first = row.filled[0]
        is_alone = len(row.filled) == 1 and first not in MISSING and not is_number(first)
        return (is_alone or first.startswith("# ")) and not likeness(row).known

    title: list[_Row] = []
    names = None
    for row in rows[: _LONGEST_TITLE + 1]:
        like = likeness(row)
        is_full = 2 * len(row.filled) > width
        is_text = like.numbers == 0 and (like.words > like.known or like.known == 0)
        is_detail = len(row.cells) != width or len(row.filled) < min(width, 3)
        is_detail &= not (like.known or is_number(row.filled[0]))
        if names is None:
            is_above_data = is_text or is_detail or is_remark(row)
        else:  # Units, or the header proper under a row of group names.
            is_above_data = is_text and like.words > 0 and not like.known
        if not is_above_data:
            break
        if is_text and is_full and title and row.line > title[-1].line + 1:
            names = None  # What stands apart from the table, above an empty line, is no header.
        title.append(row)
        if is_text and is_full and (names is None or _naming(row, width) > _naming(names, width)):
            names = row
    if len(title) > _LONGEST_TITLE:
        raise _not_a_table(file)
    if names is not None and header is not False:
        return title, names

    title = list(takewhile(is_remark, title))
    if len(title) == len(rows):
        raise _not_a_table(file)
    first = rows[len(title)]
    if header:
        return [*title, first], first
    like = likeness(first)
    counts_up = width > 2 and first.cells[:-1] == [str(index) for index in range(width - 1)]
    if header is None and (like.words or (like.unknown and not like.known) or counts_up):
        raise ValueError(
            f"{file.path}, line {first.line}: {quoted(' '.join(first.filled))} could be a header "
            f"or a row of data. Say which with {option('header', True)} or "
            f"{option('header', False)}, or skip a title with {option('skip_rows')}."
        )
    return title, None


def _naming(row: _Row, width: int) -> tuple[bool, int]:
    """How well a row would serve as the header."""
    return abs(len(row.cells) - width) <= 1, len(set(row.filled))


def _decimal(file: TextFile, rows: list[_Row], separator: str) -> str | None:
    """The mark that most numbers need. 1,234 and 1.234 can be read with either."""
    votes: Counter[str] = Counter()
    doubtful = None
    for row in rows:
        for cell in filter(re.compile(r"[.,]\d").search, row.cells):
            marks = [mark for mark in ".," if parse_number(cell, mark) is not None]
            if len(marks) == 1:
                votes.update(marks)
            elif marks and ("," in cell or separator in ";\t"):
                doubtful = doubtful or (row.line, cell)
        if votes.total() > 100:
            break
    if votes:
        return votes.most_common(1)[0][0]
    if doubtful:
        line, cell = doubtful
        raise ValueError(
            f"{file.path}, line {line}: {quoted(cell)} could have a decimal mark or a thousands "
            f"mark. Name the decimal mark with {option('decimal', '.')} or "
            f"{option('decimal', ',')}."
        )
    return None


def read(file: TextFile, **options: Any) -> Table:
    """Reads a CSV file or one of its kin, with the options of `_find_layout`."""
    found = _find_layout(file, **options)
    decimal = found.decimal or ("," if found.separator == ";" else ".")
    frame = _parse(file, found, decimal)
    columns = [parse_column(column, found.decimal, decimal) for _, column in frame.items()]
    lines = np.arange(len(frame)) + found.start + 1
    for surplus in columns[found.width :]:
        if (is_filled := pd.notna(surplus)).any():
            raise _too_many_fields(file, lines[is_filled.argmax()], found)

    names, columns = found.names, columns[: found.width]
    if names:
        names = [names[0].removeprefix("# "), *names[1:]]
    # A separator at the end of each line makes no column, and an empty row no example.
    while columns and not (names and names[len(columns) - 1]) and pd.isna(columns[-1]).all():
        columns.pop()
    empty = np.arange(len(frame))
    for column in columns:
        empty = empty[pd.isna(column[empty])]
    if len(empty):
        kept = np.delete(np.arange(len(frame)), empty)
        lines, columns = lines[kept], [column[kept] for column in columns]
    table = Table(str(file.path), names and names[: len(columns)], columns, lines, "line")
    _refuse_totals(table)
    return replace(table, notes=found.notes, frame=None if len(empty) else frame)


def _parse(file: TextFile, found: Layout, decimal: str) -> pd.DataFrame:
    with file.open() as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        warnings.simplefilter("error", pd.errors.ParserWarning)
        above = [stream.readline() for _ in range(found.start)]
        # Given a path, pandas reads in parallel, but miscounts lines at an open quote or bare CR.
        by_path = not (
            file.is_compressed
            or "\r" in np.atleast_1d(stream.newlines or "")
            or any(line.count('"') % 2 for line in above)
        )
        unseen = 0 if by_path else found.start
        try:
            return pd.read_csv(
                file.path.absolute() if by_path else stream,
                skiprows=found.start - unseen,
                encoding=stream.encoding,
                compression=None,
                sep=r"\s+" if found.separator == " " else found.separator,
                decimal=decimal,
                names=range(found.widest),
                index_col=False,
                na_values=MISSING,
                keep_default_na=False,
                skipinitialspace=found.is_spaced,  # It is slower.
                skip_blank_lines=False,  # Keeps rows in step with line numbers.
            )
        except pd.errors.ParserWarning:
            raise _too_many_fields(file, found.start + 1, found) from None
        except pd.errors.ParserError as error:
            if place := re.search(r"fields in line (\d+)", str(error)):
                raise _too_many_fields(file, unseen + int(place[1]), found) from None
            if place := re.search(r"inside string starting at row (\d+)", str(error)):
                line = unseen + int(place[1]) + 1
                raise ValueError(f"{file.path}, line {line}: a quote is never closed.") from None
            raise ValueError(f"Cannot read {file.path} as a table: {error}") from None


def _too_many_fields(file: TextFile, line: int, found: Layout) -> ValueError:
    return ValueError(
        f"{file.path}, line {line}: the row has more than the table's {found.width} fields. "
        f"Put quotes around values that hold {found.separator!r}, or give another "
        f"{option('separator')}."
    )


def _refuse_totals(table: Table) -> None:
    for column in table.columns:
        last = column[-1] if len(column) else None
        if isinstance(last, str) and _TOTAL.fullmatch(last) and last not in column[:-1]:
            raise ValueError(
                f"{table.place(-1)}: {quoted(last)} marks a row of totals, which is no example. "
                "Remove the row."
            )
