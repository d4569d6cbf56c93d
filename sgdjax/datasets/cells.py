"""What the cells of a table mean: a number, text or nothing."""

import re
import unicodedata
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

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


def number(text: str, decimal: str, *, grouped: bool = True) -> float | None:
    """The number that `text` spells with this decimal mark, if any.

    >>> number("1.234,5", ","), number("1.5", ","), number("31.01.2024", ",")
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
    return bool(is_plain) or any(number(text, mark) is not None for mark in ".,")


def values(column: pd.Series, decimal: str | None, fallback: str = ".") -> Values:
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
    words = {cell.lower() for cell in cells if isinstance(cell, str)}
    has_numbers = any(isinstance(cell, float) and not np.isnan(cell) for cell in cells)
    if not words or (has_numbers and words <= _MISSING_NUMBER):
        return np.array([np.nan if isinstance(c, str) else c for c in [*cells, np.nan]])[codes]
    return _categories(np.array([*cells, np.nan], object))[codes]


def joined(first: Values, second: Values) -> Values:
    """One column below another."""
    both = np.concatenate([first, second])
    return _categories(both) if is_text(first) or is_text(second) else both


def is_text(column: Values) -> bool:
    """Whether some cells are not numbers."""
    return isinstance(column, pd.Categorical)


def label(value: float | str) -> str:
    """A value as the name of a category."""
    return value if isinstance(value, str) else repr(float(value)).removesuffix(".0")


def _categories(cells: np.ndarray) -> pd.Categorical:
    codes, distinct = pd.factorize(cells)
    return pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=object))


def _value(cell: Any, decimal: str, grouped: bool) -> float | str:
    if isinstance(cell, float):
        return cell
    text = clean(re.sub(r'^ +"(.*)"$', r"\1", str(cell)))  # pandas keeps quotes after a space.
    value = np.nan if text in MISSING else number(text, decimal, grouped=grouped)
    return text if value is None else value
