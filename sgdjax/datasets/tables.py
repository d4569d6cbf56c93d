"""Tables as columns of numbers and text."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from sgdjax._text import counted
from sgdjax.datasets.cells import (
    MISSING,
    MISSING_NUMBER,
    clean,
    decimal_marks,
    parse_number,
    unit_of,
)
from sgdjax.datasets.files import open_binary, reading
from sgdjax.datasets.messages import listed, option, quoted

Values: TypeAlias = np.ndarray | pd.Categorical

_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)


def parse_column(column: pd.Series, decimal: str | None, fallback: str = ".") -> Values:
    """A column as numbers if it can be, or else as categories, which are floats and strings.

    Missing cells are NaN. If `decimal` is not known, it is `fallback`, and thousands marks are
    allowed only if some cell of the column shows that to be right.
    """
    if column.dtype == np.int64:
        return column.to_numpy()
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    if column.dtype == object:
        # A cell that is a number already must not be parsed again, as with another decimal mark.
        column = column.map(lambda c: c if isinstance(c, Real | Decimal) else str(c), "ignore")
    codes, distinct = pd.factorize(column)
    cells = [float(c) if isinstance(c, Real | Decimal) else _text(c) for c in distinct.tolist()]
    marked = [cell for cell in cells if isinstance(cell, str) and ("," in cell or "." in cell)]
    mark = decimal or fallback
    grouped = bool(decimal) or any(decimal_marks(text) == [mark] for text in marked)
    values = [_value(c, mark, grouped) if isinstance(c, str) else c for c in cells]
    return _simplified(
        as_categories(np.array([*_in_one_unit(cells, values), np.nan], object))[codes]
    )


def _text(cell: Any) -> str:
    return clean(re.sub(r'^ +"(.*)"$', r"\1", str(cell)))  # pandas keeps quotes after a space.


def _value(text: str, decimal: str, grouped: bool) -> float | str:
    value = np.nan if text in MISSING else parse_number(text, decimal, grouped=grouped)
    return text if value is None else value


def _in_one_unit(cells: list[Any], values: list[Any]) -> list[Any]:
    """The cells' values, but with amounts left as text where their units do not go together."""
    units = [
        unit_of(cell) if isinstance(cell, str) and isinstance(value, float) else ""
        for cell, value in zip(cells, values, strict=True)
    ]
    usual = next(filter(None, units), "")
    # Beside 12%, a plain 0.15 is a fraction too, but a plain 15 may have lost its sign.
    plain = (v for v, unit in zip(values, units, strict=True) if isinstance(v, float) and not unit)
    if usual == "%" and any(abs(value) > 1 for value in plain):
        usual = ""
    return [v if u in ("", usual) else c for c, v, u in zip(cells, values, units, strict=True)]


def _simplified(column: pd.Categorical) -> Values:
    """The column as numbers, if its only text stands for missing numbers."""
    cells = column.categories.tolist()
    words = [cell.lower() for cell in cells if isinstance(cell, str)]
    if words and not (len(words) < len(cells) and MISSING_NUMBER.issuperset(words)):
        return column
    return np.array([np.nan if isinstance(c, str) else c for c in [*cells, np.nan]])[column.codes]


def stack(first: Values, second: Values) -> Values:
    """One column below another."""
    both = np.concatenate([first, second])
    return as_categories(both) if is_text(first) or is_text(second) else both


def counts_rows(column: Values) -> bool:
    """Whether a column is 0, 1, 2, ... or 1, 2, 3, ..."""
    if is_text(column) or not len(column) or column[0] not in (0, 1):
        return False
    return bool((np.diff(column) == 1).all())


def is_text(column: Values) -> bool:
    """Whether some cells are not numbers."""
    return isinstance(column, pd.Categorical)


def category_name(value: float | str) -> str:
    """A value as the name of a category."""
    return value if isinstance(value, str) else repr(float(value)).removesuffix(".0")


def as_categories(cells: np.ndarray) -> pd.Categorical:
    """An array of numbers and text as a column of categories."""
    codes, distinct = pd.factorize(cells)
    return pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=object))


@dataclass(frozen=True)
class Table:
    """Columns of numbers and text, and where each row came from.

    Attributes:
        source: The file, as messages name it.
        names: The header, with "" for a column without a name; None if there is no header.
        columns: Each as `parse_column` gives it.
        places: The line or row number of each row.
        unit: What `places` counts.
        categorical: The positions of the columns that the source declares as categories.
        unfit: By position, why a column cannot be used as it is, such as "holds dates".
        notes: What was decided.
        frame: The same rows as pandas parsed them, if `floats` may share their memory.
        is_file: Whether the table was read from a file, and so may have saved row labels.
    """

    source: str
    names: list[str] | None
    columns: list[Values]
    places: np.ndarray
    unit: str = "row"
    categorical: frozenset[int] = frozenset()
    unfit: dict[int, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    frame: pd.DataFrame | None = None
    is_file: bool = True

    def name(self, position: int) -> str:
        """The name of a column. Without a header, that is its position."""
        if self.names is None:
            return str(position)
        return self.names[position] or f"Unnamed: {position}"

    def handle(self, position: int) -> str | int:
        """How to give a column in an option: by name if that can be typed and is unique."""
        name = self.name(position)
        return name if name.isprintable() and len(self.named(name)) == 1 else position

    def place(self, row: int) -> str:
        """Where to find a row."""
        return f"{self.source}, {self.unit} {self.places[row]}"

    def without(self, rows: np.ndarray, reason: str | None = None) -> Self:
        """The table less these rows, with a note if there is a reason to give."""
        if not len(rows):
            return self
        kept = np.delete(np.arange(len(self.places)), rows)
        columns: list[Any] = [column[kept] for column in self.columns]
        columns = [_simplified(c.remove_unused_categories()) if is_text(c) else c for c in columns]
        notes = self.notes
        if reason:
            more = f", and {len(rows) - 1:,} more like it" if len(rows) > 1 else ""
            notes += (f"Left out {self.unit} {self.places[rows[0]]}, which {reason}{more}.",)
        return replace(self, columns=columns, places=self.places[kept], notes=notes, frame=None)

    def without_empty_last_columns(self) -> Self:
        """The table less the unnamed, empty columns that separators at the end of lines make."""
        width = len(self.columns)
        while width and pd.isna(self.columns[width - 1]).all():
            if (self.names and self.names[width - 1]) or width - 1 in self.unfit:
                break
            width -= 1
        return replace(self, names=self.names and self.names[:width], columns=self.columns[:width])

    def floats(self, positions: list[int]) -> np.ndarray | None:
        """These columns as a matrix, with no copy where possible. None unless all are float64."""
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
        width, text = len(self.columns), clean(column)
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


def from_frame(frame: pd.DataFrame, decimal: str | None = None, path: Path | None = None) -> Table:
    """A table of a DataFrame's columns, which may have come from `path`. The index is left out."""
    return Table(
        str(path or "DataFrame"),
        [clean(name) for name in frame.columns],
        [parse_column(column, decimal) for _, column in frame.items()],
        np.arange(len(frame)),
        categorical=frozenset(i for i, kind in enumerate(frame.dtypes) if kind == "category"),
        frame=frame if path else None,
        is_file=path is not None,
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
    with reading(path, "Parquet", extra="parquet"), open_binary(path) as stream:
        frame = pd.read_parquet(getattr(stream, "name", stream))  # It is quicker given a path.
    return from_frame(frame, decimal, path)


def read_npy(path: Path, decimal: str | None = None) -> Table:
    """Reads a NumPy matrix as a table with no header, or a structured array. Never unpickles."""
    with reading(path, ".npy"), open_binary(path) as stream:
        array = np.lib.format.read_array(stream)
    if array.ndim != (1 if array.dtype.names else 2) or array.dtype.kind in "cS":
        raise ValueError(
            f"{path} holds {array.dtype} of shape {array.shape}, which is no table. Save features "
            "and targets together, with numpy.savez(path, X=..., y=...)."
        )
    table = from_frame(pd.DataFrame(array), decimal, path)
    return table if array.dtype.names else replace(table, names=None)


def only_examples(table: Table) -> Table:
    """Leaves out the rows that people add to a table and that are no examples."""
    empty = np.arange(len(table.places))
    for column in table.columns:
        empty = empty[pd.isna(column[empty])]
    table = table.without(empty)
    return _without_totals(_without_remarks(_without_repeated_headers(table)))


def _without_repeated_headers(table: Table) -> Table:
    """Leaves out copies of the header, as in files that were joined end to end."""
    named = [pair for pair in zip(table.names or (), table.columns, strict=False) if pair[0]]
    if not named or not all(is_text(column) for _, column in named):
        return table
    rows = np.flatnonzero(np.all([column == name for name, column in named], axis=0))
    return table.without(rows, "repeats the header")


def _without_remarks(table: Table) -> Table:
    """Leaves out last rows that hold only text in the first cell, such as a source or footnote."""
    end = size = len(table.places)
    while end > 1 and isinstance(table.columns[0][end - 1], str):
        first, *rest = (column[end - 1] for column in table.columns)
        if not all(map(pd.isna, rest)) or first in table.columns[0][: end - 1]:
            break
        end -= 1
    return table.without(np.arange(end, size), "is a remark below the data")


def _without_totals(table: Table) -> Table:
    """Leaves out up to three last rows whose numbers are the sums or means of the rows above."""
    size = len(table.places)
    for count in range(min(3, size - 2), 0, -1):
        rows = np.arange(size - count, size)
        if all(_is_total(table, row, size - count) for row in rows.tolist()):
            return table.without(rows, "holds totals")
    return table


def _is_total(table: Table, row: int, size: int) -> bool:
    """Whether a row holds the totals of the first `size` rows.

    With a label such as "Total", one column's sum or most columns' means must match. Without one,
    every column's sum must. `excess` is how many times the row's numbers exceed those above.
    """
    words = [
        column[row]
        for column in table.columns
        if isinstance(column[row], str) and column[row] not in column[:size]
    ]
    label = next(filter(_TOTAL.fullmatch, words), None)
    sums, means, excess = [], [], 0.0
    for column in table.columns:
        if is_text(column) or not np.isfinite(value := column[row]):
            continue
        above = column[:size][np.isfinite(column[:size])]
        if np.count_nonzero(above) < (2 if label else 3):
            continue  # Such a column equals its own sum too easily.
        rounding = 0.5 * 10.0 ** -len(category_name(value).partition(".")[2])
        sums.append(np.isclose(value, above.sum(), rtol=1e-3 if label else 1e-9, atol=0))
        if not (label or sums[-1]):
            return False
        means.append(abs(value - above.mean()) <= rounding + 1e-9 * abs(value))
        excess = max(excess, abs(value) / abs(above).max())
    if not label:
        return len(sums) > 1 and excess > 1
    if any(sums) or 2 * sum(means) > len(means):
        return True
    if excess > 2:
        raise ValueError(
            f"{table.place(row)}: {quoted(label)} marks a row of totals, but its numbers are not "
            "those of the rows above. Remove the row, or rename it if it is an example."
        )
    return False
