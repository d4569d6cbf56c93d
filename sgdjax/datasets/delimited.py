"""CSV and other delimited text: we find the separator and quotes, and pandas parses the rows."""

import csv
import re
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sgdjax.datasets.cells import MISSING, clean, is_number
from sgdjax.datasets.files import TextFile
from sgdjax.datasets.layout import Row, counts_up, find_decimal, find_layout, usual_width
from sgdjax.datasets.messages import option
from sgdjax.datasets.tables import Table, only_examples, parse_column

# In order of preference, since commas also occur within numbers.
_SEPARATORS = ("\t", ";", "|", ",")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class _Format:
    """Where the cells of a text table are, and how they are written.

    Attributes:
        separator: One character; a space stands for any run of white space.
        quote: The mark around quoted cells.
        is_spaced: Whether spaces follow the separators.
        decimal: The decimal mark.
        width: The number of columns.
        widest: The most fields in any of the first rows.
        start: The number of lines above the data.
    """

    separator: str
    quote: str
    is_spaced: bool
    decimal: str
    width: int
    widest: int
    start: int


def read(
    file: TextFile,
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
) -> Table:
    """Reads a CSV file or one of its kin. Its first lines show whatever is not given."""
    lines = file.head(skip_rows)
    quote = _quote(lines)
    separator = _separator(file, lines, separator, quote)
    rows = [Row(line + skip_rows, cells) for line, cells in _split(lines, separator, quote)]
    layout = find_layout(file.path, "line", [row for row in rows if row.filled], header)
    start = max(layout.start, skip_rows)
    body, body_lines = [row for row in rows if row.line > start], lines[start - skip_rows :]
    names, filled = layout.names, [row for row in body if row.filled]
    if layout.header and names and any(filled[0].cells[len(names) :]):
        is_quoted = lines[filled[0].line - 1 - skip_rows].startswith(quote)
        if not _has_row_names(filled, len(names), is_quoted):
            raise ValueError(
                f"{file.path}, line {filled[0].line}: the row has {len(filled[0].cells)} fields, "
                f"but the header on line {layout.header.line} has {len(names)} names. Name every "
                f"column, and put quotes around cells that hold {separator!r}."
            )
        names = ["", *names]
    decimal = decimal or find_decimal(
        file.path, "line", body, expects_points=separator not in ";\t"
    )

    notes = layout.notes
    if separator != "," or decimal == ",":
        mark = " and a decimal comma" if decimal == "," else ""
        notes += (f"Read with the separator {separator!r}{mark}.",)
    width = len(names) if names else layout.width
    found = _Format(
        separator,
        quote,
        is_spaced=any(f"{separator} " in line for line in body_lines),
        decimal=decimal or ("," if separator == ";" else "."),
        width=width,
        widest=max(width, *(len(row.cells) for row in body)),
        start=start,
    )
    frame = _parse(file, found)
    columns = [parse_column(column, decimal, found.decimal) for _, column in frame.items()]
    places = np.arange(len(frame)) + start + 1
    for surplus in columns[width:]:
        if (is_filled := pd.notna(surplus)).any():
            raise _too_many_fields(file, places[is_filled.argmax()], found)
    table = Table(str(file.path), names, columns[:width], places, "line", notes=notes, frame=frame)
    table = only_examples(table).without_empty_last_columns()
    if separator == " " and table.columns:
        _refuse_short_rows(file, table, found)
    return table


def _has_row_names(body: list[Row], names: int, is_quoted: bool) -> bool:
    """Whether each row starts with a name that has no place in the header, as R writes them."""
    first = [row.cells[0] for row in body]
    if any(len(row.cells) != names + 1 for row in body) or len(set(first)) < len(first):
        return False
    return is_quoted or not any(map(is_number, first)) or counts_up(first)


def _quote(lines: list[str]) -> str:
    """Single quotes if they enclose whole cells and are never apostrophes, or else double ones."""
    text = "".join(lines)
    rest = re.sub(r"(?<![^\s,;|])'[^'\n]*'(?![^\s,;|])", "", text)
    return "'" if rest != text and not re.search("['\"]", rest) else '"'


def _split(lines: list[str], separator: str, quote: str) -> list[Row]:
    if separator == " ":
        lines = [line.replace("\t", " ").strip().removeprefix("# ") for line in lines]
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
    try:
        return [Row(reader.line_num, list(map(clean, row))) for row in reader]
    except csv.Error:
        return []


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
        fits = {mark: usual_width(rows)[1] for mark, rows in splits.items()}
        best = max(fits, key=lambda mark: fits[mark], default=None)
        # Prose has spaces too, so they must fit nearly every line.
        share = 0.8 if best == " " else 0.5
        if best and fits[best] >= max(share * (len(splits[best]) - 2), 1):
            is_mixed = best == "\t" and not given and _has_spaced_numbers(splits[best])
            return " " if is_mixed else best
    raise ValueError(
        f"{file.path} is neither a LIBSVM file nor a table of two or more columns. If it holds "
        f"a table, give its {option('separator')}, or the number of lines above it as "
        f"{option('skip_rows')}."
    )


def _has_spaced_numbers(rows: list[Row]) -> bool:
    """Whether most rows have a cell of several numbers, so that spaces separate columns too."""

    def is_several(cell: str) -> bool:
        return " " in cell and not is_number(cell) and all(map(is_number, cell.split()))

    return 2 * sum(any(map(is_several, row.cells)) for row in rows) > len(rows)


def _parse(file: TextFile, found: _Format) -> pd.DataFrame:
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
                decimal=found.decimal,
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


def _too_many_fields(file: TextFile, line: int, found: _Format) -> ValueError:
    return ValueError(
        f"{file.path}, line {line}: the row has more than the table's {found.width} fields. "
        f"Put quotes around values that hold {found.separator!r}, or give another "
        f"{option('separator')}."
    )


def _refuse_short_rows(file: TextFile, table: Table, found: _Format) -> None:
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
