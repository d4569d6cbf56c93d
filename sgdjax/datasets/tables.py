"""Tables as columns of numbers and text, and what their cells mean."""

import io
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from sgdjax._text import counted
from sgdjax.datasets.files import TextFile, reading
from sgdjax.datasets.messages import listed, option, quoted

Values: TypeAlias = np.ndarray | pd.Categorical

_SPREADSHEET_ERRORS = ["#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"]
MISSING = frozenset(
    ["", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "\\N", *_SPREADSHEET_ERRORS]
)
# These are missing values among numbers, but categories among text.
_MISSING_NUMBER = frozenset(["-", "--", ".", "none", "na", "\N{EN DASH}", "\N{EM DASH}"])
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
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
    return _simplified(as_categories(np.array([*cells, np.nan], object))[codes])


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
        columns: list[Any] = [column[kept] for column in self.columns]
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
    if array.ndim != (1 if array.dtype.names else 2) or array.dtype.kind in "cS":
        raise ValueError(
            f"{path} holds {array.dtype} of shape {array.shape}, which is no table. Save features "
            "and targets together, with numpy.savez(path, X=..., y=...)."
        )
    table = from_frame(pd.DataFrame(array), decimal, path)
    return table if array.dtype.names else replace(table, names=None)


def is_arff(file: TextFile) -> bool:
    """Whether a file is in Weka's ARFF format."""
    starts = (line.lstrip().lower() for line in file.head())
    return file.suffix == ".arff" or any(line.startswith("@relation") for line in starts)


def read_arff(file: TextFile) -> Table:
    """Reads an ARFF file. Its nominal attributes are categories, even if they look like numbers."""
    from scipy.io.arff import loadarff

    with file.open() as stream:
        top = "".join(takewhile(lambda line: not line.strip().lower().startswith("@data"), stream))
        rows = "".join(line for line in stream if not line.lstrip().startswith("%"))
    if rows.lstrip().startswith("{"):
        raise ValueError(f"{file.path} is sparse ARFF, which is not read. Save it as LIBSVM.")
    # SciPy reads the header only, since it fails on rows with quotes unless the first has some.
    with reading(file.path, "ARFF"):
        header = loadarff(io.StringIO(top + "@data\n"))[1]
        quote = '"' if re.search(r'(?m)(^|,)\s*"', rows) else "'"
        options = {"quotechar": quote, "escapechar": "\\", "skipinitialspace": True}
        options |= {"na_values": "?", "keep_default_na": False, "low_memory": False}
        frame = pd.read_csv(io.StringIO(rows), header=None, **options)
        frame.columns = header.names()
    nominal = frozenset(i for i, kind in enumerate(header.types()) if kind == "nominal")
    table = from_frame(frame, None, file.path)
    return replace(table, categorical=nominal, places=table.places + 1, unit="data row")


def only_examples(table: Table) -> Table:
    """Leaves out the rows that people add to a table and that are no examples."""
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
    """Whether a row holds the totals of the first `size` rows."""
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
