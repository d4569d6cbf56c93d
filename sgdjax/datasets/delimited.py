"""CSV and other delimited text: we find the layout, and pandas parses the rows."""

import csv
import re
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from itertools import takewhile
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sgdjax.datasets.files import TextFile, reading
from sgdjax.datasets.messages import listed, option, quoted
from sgdjax.datasets.tables import (
    MISSING,
    Table,
    clean,
    is_number,
    only_examples,
    parse_column,
    parse_number,
)

# In order of preference, since commas also occur within numbers.
_SEPARATORS = ("\t", ";", "|", ",")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_LONGEST_TITLE = 20


@dataclass(frozen=True)
class TextLayout:
    """Where the cells of a text table are, and how they are written.

    Attributes:
        separator: One character; a space stands for any run of white space.
        quote: The mark around quoted cells.
        is_spaced: Whether spaces follow the separators.
        decimal: The decimal mark, or None if the first rows do not show it.
        names: The column names, or None without a header.
        width: The number of columns.
        widest: The most fields in any of the first rows.
        start: The number of lines above the data.
        notes: What was decided.
    """

    separator: str
    quote: str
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
) -> TextLayout:
    """Works out from the first lines whatever is not given."""
    lines = file.head(skip_rows or 0)
    quote = _quote(lines)
    separator = _separator(file, lines, separator, quote)
    every_row = [
        _Row(line + (skip_rows or 0), row) for line, row in _split(lines, separator, quote)
    ]
    rows = [row for row in every_row if row.filled]
    width = _usual_width(rows)[0]
    title, names = _title_and_header(file, rows, width, header)
    body = rows[len(title) :]
    if not body:
        raise ValueError(f"{file.path} has a header but no rows of data.")
    if names and any(body[0].cells[len(names.cells) :]):
        is_quoted = lines[body[0].line - 1 - (skip_rows or 0)].startswith(quote)
        if not _has_row_names(body, len(names.cells), is_quoted):
            raise ValueError(
                f"{file.path}, line {body[0].line}: the row has {len(body[0].cells)} fields, but "
                f"the header on line {names.line} has {len(names.cells)} names. Name every column, "
                f"and put quotes around cells that hold {separator!r}."
            )
        names.cells.insert(0, "")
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
    return TextLayout(
        separator,
        quote,
        is_spaced,
        decimal,
        names and names.cells,
        width,
        widest,
        start,
        tuple(notes),
    )


def _has_row_names(body: list[_Row], names: int, is_quoted: bool) -> bool:
    """Whether each row starts with a name that has no place in the header, as R writes them."""
    first = [row.cells[0] for row in body]
    if any(len(row.cells) != names + 1 for row in body) or len(set(first)) < len(first):
        return False
    return is_quoted or not any(map(is_number, first)) or _counts_up(first)


def _counts_up(cells: list[str]) -> bool:
    return any(cells == [str(start + i) for i in range(len(cells))] for start in (0, 1))


def _quote(lines: list[str]) -> str:
    """Single quotes if they enclose whole cells and are never apostrophes, or else double ones."""
    text = "".join(lines)
    rest = re.sub(r"(?<![^\s,;|])'[^'\n]*'(?![^\s,;|])", "", text)
    return "'" if rest != text and not re.search("['\"]", rest) else '"'


def _split(lines: list[str], separator: str, quote: str) -> list[_Row]:
    if separator == " ":
        lines = [line.replace("\t", " ").strip().removeprefix("# ") for line in lines]
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
    try:
        return [_Row(reader.line_num, list(map(clean, row))) for row in reader]
    except csv.Error:
        return []


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of fields above one, and how many rows have it."""
    widths = Counter(len(row.cells) for row in reversed(rows) if len(row.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _separator(file: TextFile, lines: list[str], given: str | None, quote: str) -> str:
    given = given and _SEPARATOR_NAMES.get(given, given)
    if given and (len(given) != 1 or not given.isascii() or given in '"\r\n'):
        raise ValueError(f"{option('separator', given)} must be one character, 'tab' or 'space'.")
    text = "".join(lines)
    for candidates in [given] if given else [_SEPARATORS, " "]:
        splits = {
            mark: [row for row in _split(lines, mark, quote) if row.filled]
            for mark in candidates
            if mark in text + " "
        }
        fits = {mark: _usual_width(rows)[1] for mark, rows in splits.items()}
        best = max(fits, key=lambda mark: fits[mark], default=None)
        # Prose has spaces too, so they must fit nearly every line.
        share = 0.8 if best == " " else 0.5
        if best and fits[best] >= max(share * (len(splits[best]) - 2), 1):
            is_mixed = best == "\t" and not given and _has_spaced_numbers(splits[best])
            return " " if is_mixed else best
    raise _not_a_table(file)


def _has_spaced_numbers(rows: list[_Row]) -> bool:
    """Whether most rows have a cell of several numbers, so that spaces separate columns too."""

    def is_several(cell: str) -> bool:
        return " " in cell and not is_number(cell) and all(map(is_number, cell.split()))

    return 2 * sum(any(map(is_several, row.cells)) for row in rows) > len(rows)


def _not_a_table(file: TextFile) -> ValueError:
    return ValueError(
        f"{file.path} is neither a LIBSVM file nor a table of two or more columns. If it holds "
        f"a table, give its {option('separator')}, or the number of lines above it as "
        f"{option('skip_rows')}."
    )


class _Evidence(NamedTuple):
    """Signs that a row is data or a header: its cells, counted by what lies below them."""

    numbers: int  # Numbers above numbers.
    words: int  # Text above numbers.
    known: int  # Text that its column repeats.
    unknown: int  # Other text, in a column of a few categories.


def _evidence(row: _Row, below: list[_Row]) -> _Evidence:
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
    return _Evidence(*(votes[field] for field in _Evidence._fields))


def _title_and_header(
    file: TextFile, rows: list[_Row], width: int, header: bool | None
) -> tuple[list[_Row], _Row | None]:
    """The rows above the data, and the one among them that names the columns."""

    def evidence(row: _Row) -> _Evidence:
        return _evidence(row, [r for r in rows if r.line > row.line and len(r.cells) >= width])

    def is_remark(row: _Row) -> bool:
        first = row.filled[0]
        is_alone = len(row.filled) == 1 and first not in MISSING and not is_number(first)
        return (is_alone or first.startswith("# ")) and not evidence(row).known

    title: list[_Row] = []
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
        raise _not_a_table(file)
    if names is not None and header is not False:
        return title, names

    title = list(takewhile(is_remark, title))
    if len(title) == len(rows):
        raise _not_a_table(file)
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
            f"{file.path}, line {first.line}: {quoted(' '.join(first.filled))} could be a header "
            f"or a row of data. Say which with {option('header', True)} or "
            f"{option('header', False)}, or skip a title with {option('skip_rows')}."
        )
    return title, None


def _is_pandas_header(row: _Row, below: list[_Row]) -> bool:
    """Whether a row has an empty cell above an index, or before the default names 0, 1, ..."""
    index = [other.cells[0] for other in below]
    if row.cells[0] or not all(row.cells[1:]) or len(index) < 2 or not all(index):
        return False
    if _counts_up(index):
        return True
    return (
        row.cells[1:3] == ["0", "1"]
        and _counts_up(row.cells[1:-1])
        and len(set(index)) == len(index)
    )


def _may_be_names(row: _Row, below: list[_Row]) -> bool:
    """Whether a row of numbers, such as years or wavelengths, is unlike the rows below it."""
    if len(row.cells) > 2 and row.cells[0] == "0" and _counts_up(row.cells[:-1]):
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


def _header_score(row: _Row, width: int) -> tuple[bool, int]:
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
    table = Table(str(file.path), names and names[: len(columns)], columns, lines, "line")
    table = replace(table, notes=found.notes, frame=frame).without(empty)
    table = only_examples(table)
    if found.separator == " " and columns:
        _refuse_short_rows(file, table, found)
    return table


def read_workbook(path: Path, decimal: str | None = None, **options: Any) -> Table:
    """Reads the worksheet with the most filled cells, by the same rules as a CSV file."""
    with reading(path, "an Excel workbook", extra="excel"):
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    name = max(sheets, key=lambda name: (sheets[name] != "").sum().sum())
    sheet = sheets[name].loc[:, (sheets[name] != "").any()]
    if decimal == ",":  # It is meant for numbers stored as text; the others must follow.
        sheet = sheet.map(lambda c: repr(c).replace(".", ",") if isinstance(c, float) else c)
    text = sheet.to_csv(header=False, index=False, quoting=csv.QUOTE_ALL, lineterminator="\n")
    table = read(TextFile(path, text=text), separator=",", decimal=decimal, **options)
    notes = [f"Read {quoted(name)}, the largest of the sheets {listed(sheets)}."] * (
        len(sheets) > 1
    )
    return replace(table, unit="row", notes=(*notes, *table.notes))


def _parse(file: TextFile, found: TextLayout, decimal: str) -> pd.DataFrame:
    with file.open() as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        warnings.simplefilter("error", pd.errors.ParserWarning)
        above = [stream.readline() for _ in range(found.start)]
        # Given a path, pandas reads in parallel, but miscounts lines at an open quote or bare CR.
        by_path = file.is_plain and not (
            "\r" in np.atleast_1d(stream.newlines or "")
            or any(line.count(found.quote) % 2 for line in above)
        )
        unseen = 0 if by_path else found.start
        try:
            return pd.read_csv(
                file.path.absolute() if by_path else stream,
                skiprows=found.start - unseen,
                encoding=stream.encoding,
                compression=None,
                sep=r"\s+" if found.separator == " " else found.separator,
                quotechar=found.quote,
                decimal=decimal,
                names=range(found.widest),
                index_col=False,
                na_values=MISSING,
                keep_default_na=False,
                skipinitialspace=found.is_spaced,  # Only where needed, since it slows pandas down.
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


def _too_many_fields(file: TextFile, line: int, found: TextLayout) -> ValueError:
    return ValueError(
        f"{file.path}, line {line}: the row has more than the table's {found.width} fields. "
        f"Put quotes around values that hold {found.separator!r}, or give another "
        f"{option('separator')}."
    )


def _refuse_short_rows(file: TextFile, table: Table, found: TextLayout) -> None:
    """Between spaces an empty cell leaves no trace, and shifts the cells after it."""
    if suspects := set(table.places[pd.isna(table.columns[-1])].tolist()):
        with file.open() as stream:
            lines = [(number, text) for number, text in enumerate(stream, 1) if number in suspects]
        for number, text in lines:
            if any(len(row.cells) < len(table.columns) for row in _split([text], " ", found.quote)):
                raise ValueError(
                    f"{file.path}, line {number}: the row has fewer than the table's "
                    f"{len(table.columns)} fields. Write NA for each missing value, and put "
                    "quotes around names that hold spaces."
                )
