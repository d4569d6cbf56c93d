"""Tables as columns of numbers and text, and what their cells mean."""

import io
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from sgdjax._text import counted
from sgdjax.datasets.files import TextFile, reading
from sgdjax.datasets.messages import listed, option

Values: TypeAlias = np.ndarray | pd.Categorical

_SPREADSHEET_ERRORS = ["#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"]
MISSING = frozenset(
    ["", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "\\N", *_SPREADSHEET_ERRORS]
)
# These are missing values among numbers, but categories among text.
_MISSING_NUMBER = frozenset(["-", "--", ".", "none", "na", "\N{EN DASH}", "\N{EM DASH}"])
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
_PLAIN_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)", re.IGNORECASE)
_GROUPED_NUMBER = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, '\u2019]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. '\u2019]\d{3})+(,\d*)?"),
}


def clean(text: Any) -> str:
    """Text without surrounding spaces, and with one spelling of each accent."""
    return unicodedata.normalize("NFC", str(text)).strip()


def parse_number(text: str, decimal: str, *, grouped: bool = True) -> float | None:
    """The number that `text` spells with this decimal mark, if any.

    >>> parse_number("1.234,5", ","), parse_number("1.5", ","), parse_number("31.01.2024", ",")
    (1234.5, None, None)
    """
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if grouped and _GROUPED_NUMBER[decimal].fullmatch(text):
        text = re.sub(rf"[^-\d{decimal}]", "", text)
    if decimal == ",":
        text = text.translate({ord(","): ".", ord("."): ","})
    return float(text) if _PLAIN_NUMBER.fullmatch(text) else _TRUTH_VALUES.get(text.lower())


def is_number(text: str) -> bool:
    """Whether `text` spells a number with either decimal mark."""
    is_plain = _PLAIN_NUMBER.fullmatch(text.replace(",", "."))  # The usual case, and quicker.
    return bool(is_plain) or any(parse_number(text, mark) is not None for mark in ".,")


def parse_column(column: pd.Series, decimal: str | None, fallback: str = ".") -> Values:
    """A column as numbers if it can be, or else as categories, which are floats and strings.

    Missing cells are NaN. If `decimal` is not known, numbers may have the `fallback` mark but no
    thousands marks.
    """
    if column.dtype == np.int64:
        return column.to_numpy()
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    if column.dtype == object:
        # Long files come back in chunks, of which some are numbers already.
        column = column.map(lambda cell: cell if isinstance(cell, float) else str(cell), "ignore")
    codes, distinct = pd.factorize(column)
    cells = [_value(cell, decimal or fallback, bool(decimal)) for cell in distinct.tolist()]
    return _simplified(_categories(np.array([*cells, np.nan], object))[codes])


def _simplified(column: pd.Categorical) -> Values:
    """The column as numbers, if its only text stands for missing numbers."""
    cells = column.categories.tolist()
    words = [cell.lower() for cell in cells if isinstance(cell, str)]
    if words and not (len(words) < len(cells) and _MISSING_NUMBER.issuperset(words)):
        return column
    return np.array([np.nan if isinstance(c, str) else c for c in [*cells, np.nan]])[column.codes]


def stack(first: Values, second: Values) -> Values:
    """One column below another."""
    both = np.concatenate([first, second])
    return _categories(both) if is_text(first) or is_text(second) else both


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


def _categories(cells: np.ndarray) -> pd.Categorical:
    codes, distinct = pd.factorize(cells)
    return pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=object))


def _value(cell: Any, decimal: str, grouped: bool) -> float | str:
    if isinstance(cell, float):
        return cell
    text = clean(re.sub(r'^ +"(.*)"$', r"\1", str(cell)))  # pandas keeps quotes after a space.
    value = np.nan if text in MISSING else parse_number(text, decimal, grouped=grouped)
    return text if value is None else value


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
    notes: tuple[str, ...] = ()
    frame: pd.DataFrame | None = None
    is_file: bool = True

    def name(self, position: int) -> str:
        """The name of a column. Without a header, that is its position."""
        if self.names is None:
            return str(position)
        return self.names[position] or f"Unnamed: {position}"

    def place(self, row: int) -> str:
        """Where to find a row."""
        return f"{self.source}, {self.unit} {self.places[row]}"

    def without(self, rows: np.ndarray, reason: str | None = None) -> Self:
        """The table less these rows, with a note if there is a reason to give."""
        if not len(rows):
            return self
        kept = np.delete(np.arange(len(self.places)), rows)
        columns = [column[kept] for column in self.columns]
        columns = [_simplified(c.remove_unused_categories()) if is_text(c) else c for c in columns]
        notes = self.notes
        if reason:
            more = f", and {len(rows) - 1:,} more like it" if len(rows) > 1 else ""
            notes += (f"Left out {self.unit} {self.places[rows[0]]}, which {reason}{more}.",)
        return replace(self, columns=columns, places=self.places[kept], notes=notes, frame=None)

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
    with reading(path, "Parquet", extra="parquet"):
        frame = pd.read_parquet(path)
    return from_frame(frame, decimal, path)


def read_npy(path: Path, decimal: str | None = None) -> Table:
    """Reads a NumPy matrix as a table with no header, or a structured array. Never unpickles."""
    with reading(path, ".npy"), path.open("rb") as stream:
        array = np.lib.format.read_array(stream)
    if array.ndim != (1 if array.dtype.names else 2) or array.dtype.kind == "c":
        raise ValueError(
            f"{path} holds {array.dtype} of shape {array.shape}, which is no table. Save features "
            "and targets together, with numpy.savez(path, X=..., y=...)."
        )
    table = from_frame(_frame_of(array), decimal, path)
    return table if array.dtype.names else replace(table, names=None)


def is_arff(file: TextFile) -> bool:
    """Whether a file is in Weka's ARFF format."""
    starts = (line.lstrip().lower() for line in file.head())
    return file.suffix == ".arff" or any(line.startswith("@relation") for line in starts)


def read_arff(file: TextFile) -> Table:
    """Reads an ARFF file. Its nominal attributes are categories, even if they look like numbers."""
    from scipy.io.arff import loadarff

    with file.open() as stream:
        text = io.StringIO(stream.read())
    with reading(file.path, "dense ARFF"):
        rows, header = loadarff(text)
    nominal = frozenset(i for i, kind in enumerate(header.types()) if kind == "nominal")
    return replace(from_frame(_frame_of(rows), None, file.path), categorical=nominal)


def _frame_of(array: np.ndarray) -> pd.DataFrame:
    """A DataFrame of an array's columns or fields, with bytes as text."""
    columns = {name: array[name] for name in array.dtype.names or ()} or dict(enumerate(array.T))
    return pd.DataFrame(
        {k: v.astype(str) if v.dtype.kind == "S" else v for k, v in columns.items()}
    )
