"""What the text in one cell means: a number, an amount, a date or a missing value."""

import re
import unicodedata
from typing import Any

_SPREADSHEET_ERRORS = ["#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"]
MISSING = frozenset(
    ["", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "\\N", *_SPREADSHEET_ERRORS]
)
# These are missing values among numbers, but categories among text.
MISSING_NUMBER = frozenset(["-", "--", ".", "none", "na", "\N{EN DASH}", "\N{EM DASH}"])

_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
_PLAIN_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)", re.IGNORECASE)
_GROUPED_NUMBER = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, '\u2019]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. '\u2019]\d{3})+(,\d*)?"),
}
# The range is Unicode's block of currency signs, which holds the euro and the rupee.
_UNIT = r"%|[A-Z]{0,2}\$|[£¥\u20a0-\u20c0]|USD|EUR|GBP|CHF"
_AMOUNT = re.compile(rf"([-+(]?) *({_UNIT})? *([-+(]?[\d.,][\d.,' \u2019]*?) *({_UNIT})?(\)?)")
_MONTHS = "january february march april may june july august september october november december"
_MONTH = "|".join(f"{name}|{name[:3]}" for name in _MONTHS.split())
_DATE_OR_TIME = re.compile(
    r"\d{4}([-/.])\d\d?\1\d\d?(?![\d.])"  # 2024-01-31
    r"|\d\d?([-/.])\d\d?\2(\d\d){1,2}(?![\d.])"  # 31.01.2024 or 1/31/24
    r"|(19|20)\d\d-(0\d|1[0-2])$"  # 2024-01
    rf"|(\w+,? )?(\d\w*\.?[- ]?)?({_MONTH})\.?[- ](\d\w*,? )?(\d\d){{1,2}}\b"  # May 31, 2024
    r"|\d\d?:\d\d(:[\d.]+)?( ?[ap]m)?$",  # 9:30
    re.IGNORECASE,
)


def clean(text: Any) -> str:
    """Text without surrounding spaces, and with one spelling of each accent."""
    return unicodedata.normalize("NFC", str(text)).strip()


def parse_number(text: str, decimal: str, *, grouped: bool = True) -> float | None:
    """The number that `text` spells with this decimal mark, if any.

    >>> parse_number("1.234,5", ","), parse_number("1.5", ","), parse_number("31.01.2024", ",")
    (1234.5, None, None)
    >>> parse_number("-$1,250.00", "."), parse_number("12%", ".")
    (-1250.0, 0.12)
    """
    text, unit = _split_unit(text)
    if grouped and _GROUPED_NUMBER[decimal].fullmatch(text):
        text = re.sub(rf"[^-\d{decimal}]", "", text)
    if decimal == ",":
        text = text.translate({ord(","): ".", ord("."): ","})
    if not _PLAIN_NUMBER.fullmatch(text):
        return _TRUTH_VALUES.get(text.lower())
    return float(f"{text}e-2" if unit == "%" else text)  # Dividing by 100 would round twice.


def unit_of(text: str) -> str:
    """The currency or percent sign of an amount, or else an empty string."""
    return _split_unit(text)[1]


def _split_unit(text: str) -> tuple[str, str]:
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if match := _AMOUNT.fullmatch(text):
        sign, before, digits, after, bracket = match.groups("")
        if bool(before) != bool(after):
            # Accountants put a negative amount in brackets.
            return re.sub(r"\((.*)\)", r"-\1", sign + digits + bracket), before or after
    return text, ""


def decimal_marks(text: str) -> list[str]:
    """The decimal marks with which `text` is a number. Both fit 1,234 and 1.234."""
    marks = [mark for mark in ".," if parse_number(text, mark) is not None]
    # Nobody writes dollars or pounds with a decimal comma and three places.
    return marks[:1] if "," in text and unit_of(text) in ("$", "£") else marks


def is_number(text: str) -> bool:
    """Whether `text` spells a number with either decimal mark."""
    is_plain = _PLAIN_NUMBER.fullmatch(text.replace(",", "."))  # The usual case, and quicker.
    return bool(is_plain or decimal_marks(text))


def is_date(text: str) -> bool:
    """Whether `text` starts with a date, or is a time of day."""
    return bool(_DATE_OR_TIME.match(text))
