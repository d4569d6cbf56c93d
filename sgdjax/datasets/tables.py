"""Tables from text files, Parquet files and DataFrames, parsed by pandas."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sgdjax._text import counted
from sgdjax.datasets import cells, layout
from sgdjax.datasets.files import TextFile
from sgdjax.datasets.messages import listed, option, quoted

_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """Columns of numbers and text, and where each row came from.

    Attributes:
        source: The file, as messages name it.
        names: The header, with "" for a column without a name; None if there is no header.
        columns: Each as `cells.values` gives it.
        places: The line or row number of each row.
        unit: What `places` counts.
        categorical: The positions of the columns that the source declares as categories.
        notes: What was decided.
        frame: The same rows as pandas parsed them, if nobody else holds them.
    """

    source: str
    names: list[str] | None
    columns: list[cells.Values]
    places: np.ndarray
    unit: str = "row"
    categorical: frozenset[int] = frozenset()
    notes: tuple[str, ...] = ()
    frame: pd.DataFrame | None = None

    def name(self, position: int) -> str:
        """The name of a column, or else its position."""
        return (self.names and self.names[position]) or str(position)

    def place(self, row: int) -> str:
        """Where to find a row."""
        return f"{self.source}, {self.unit} {self.places[row]}"

    def floats(self, positions: list[int]) -> np.ndarray | None:
        """These columns as a matrix, if pandas holds them as one and a copy can be spared."""
        if self.frame is None or not (self.frame.dtypes.iloc[positions] == np.float64).all():
            return None
        matrix = self.frame.iloc[:, positions].to_numpy()
        with suppress(ValueError):
            matrix.flags.writeable = True
        return matrix

    def named(self, name: str) -> list[int]:
        """The positions of the columns of this name or, failing that, in another letter case."""
        names = list(enumerate(map(self.name, range(len(self.columns)))))
        exact = [position for position, other in names if other == name]
        return exact or [position for position, other in names if other.lower() == name.lower()]

    def position(self, keyword: str, column: Any) -> int:
        """Finds the column that the option `keyword` gives by name or position."""
        width, text = len(self.columns), cells.clean(column)
        matches = self.named(text)
        if len(matches) == 1:
            return matches[0]
        if not matches and re.fullmatch(r"-?\d+", text) and -width <= int(text) < width:
            return int(text) % width
        raise ValueError(
            f"{option(keyword, column)} matches {counted(len(matches), 'column')} of "
            f"{self.source}. Give a position from 0 to {width - 1}, or one of the names "
            f"{listed(map(self.name, range(width)), 20)}."
        )


def from_frame(frame: pd.DataFrame, decimal: str | None = None, source: str = "DataFrame") -> Table:
    """A table of a DataFrame's columns. The index is no feature."""
    return Table(
        source,
        [cells.clean(name) for name in frame.columns],
        [cells.values(column, decimal) for _, column in frame.items()],
        np.arange(len(frame)),
        categorical=frozenset(i for i, kind in enumerate(frame.dtypes) if kind == "category"),
    )


def from_pair(X: pd.DataFrame, y: Any, decimal: str | None = None) -> Table:
    """A table with `y`, matched by position, as its last column."""
    if np.shape(y) not in [(len(X),), (len(X), 1)]:
        raise ValueError(
            f"y must have a value for each of {len(X)} rows, but has shape {np.shape(y)}."
        )
    targets = pd.DataFrame(y).set_axis(X.index)
    return from_frame(pd.concat([X, targets.rename(columns={0: "y"})], axis=1), decimal)


def read_parquet(path: Path, decimal: str | None = None) -> Table:
    """Reads a Parquet file."""
    try:
        frame = pd.read_parquet(path)
    except ImportError:
        raise ValueError(f"To read {path}, run: pip install 'sgdjax[parquet]'") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {path} as Parquet: {error}") from None
    return replace(from_frame(frame, decimal, str(path)), frame=frame)


def read_text(file: TextFile, **options: Any) -> Table:
    """Reads a CSV file or one of its kin, with the options of `layout.find`."""
    found = layout.find(file, **options)
    decimal = found.decimal or ("," if found.separator == ";" else ".")
    frame = _parse(file, found, decimal)
    columns = [cells.values(column, found.decimal, decimal) for _, column in frame.items()]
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


def _parse(file: TextFile, found: layout.Layout, decimal: str) -> pd.DataFrame:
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
                na_values=cells.MISSING,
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


def _too_many_fields(file: TextFile, line: int, found: layout.Layout) -> ValueError:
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
