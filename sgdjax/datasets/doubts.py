"""Columns that were probably not meant as they would be read, and one message about them all."""

import re
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sgdjax.datasets.cells import is_date, is_number, parse_number
from sgdjax.datasets.messages import option, quoted
from sgdjax.datasets.tables import Table

MOST_CATEGORIES = 100
_MOST_LINES = 20
# Such as "5-9", "5 to 9" or "[5, 10)".
_RANGE = re.compile(r"[\[(]?(-?[\d.]+) ?(?:-|\N{EN DASH}|to|, ) ?(-?[\d.]+)[\])]?")


class Doubt(NamedTuple):
    """What is wrong with a column.

    Attributes:
        cause: Words that follow the column's name, such as "is a date or time".
        value: A cell that shows it, or None if the cause is about the whole column.
        row: The row of that cell.
        may_be_categories: Whether it makes sense to declare the column categorical.
    """

    cause: str
    value: Any = None
    row: Any = None
    may_be_categories: bool = False


def doubt_about_text(column: pd.Categorical) -> Doubt | None:
    """Why a column with text in it was probably not meant as categories, if there is a reason."""

    def doubt(word: str, cause: str, may_be_categories: bool = True) -> Doubt:
        return Doubt(cause, word, np.argmax(column == word), may_be_categories)

    categories = column.categories.tolist()
    counts = np.bincount(column.codes[column.codes >= 0], minlength=len(categories))
    is_word = [isinstance(value, str) for value in categories]
    words = list(compress(categories, is_word))
    numbers = [value for value in categories if not isinstance(value, str)]

    if all(map(is_number, words)):
        cause = (
            "has a decimal or thousands mark, or a unit, that does not fit. If all numbers are "
            f"written so, name the mark with {option('decimal')}"
        )
        return doubt(words[0], cause, may_be_categories=False)
    dates = list(filter(is_date, words))
    if 2 * len(dates) > len(categories):
        return doubt(dates[0], "is a date or time")
    quantities = [w for w in words if re.match(r"\W{0,3}\d", w) and not _is_range(w)]
    if 2 * counts[is_word].sum() <= counts.sum() or len(numbers) + len(quantities) > 10:
        # As categories, measurements would make a wrong table, so that is not offered for them.
        is_measured = len(numbers) > 10 or any(number % 1 for number in numbers)
        return doubt((quantities or words)[0], "is not a plain number", not is_measured)
    if len(counts) > min(max(counts.sum() / 2, 4), MOST_CATEGORIES):
        return doubt(words[0], f"is one of {len(counts):,} different texts, like an id")
    spellings: dict[str, str] = {}
    for word in words:
        if (other := spellings.setdefault(word.lower(), word)) != word:
            return doubt(word, f"differs from {quoted(other)} only in case")
    return None


def _is_range(text: str) -> bool:
    """Whether `text` is a range such as "5-9". A month such as "2024-05" is not."""
    match = _RANGE.fullmatch(text)
    low, high = (parse_number(end, ".") for end in match.groups()) if match else (None, None)
    return low is not None and high is not None and low < high


def refusal(
    table: Table,
    doubts: dict[int, Doubt],
    target: int,
    given: dict[str, set[int]],
    place: Callable[[int], str],
) -> ValueError:
    """The error that names every doubtful column, and the options that settle them.

    Args:
        table: The training table.
        doubts: The doubts, by the column's position.
        target: The position of the target.
        given: The columns already in "drop" and "categorical", which the new options must keep.
        place: Says where a row is.
    """

    def extended(name: str, positions: set[int]) -> str:
        return option(name, [table.handle(p) for p in sorted(positions | given[name])])

    lines = []
    for position, (cause, value, row, _) in sorted(doubts.items())[:_MOST_LINES]:
        where = f"{table.source}:" if value is None else f"{place(row)}: {quoted(value)} in"
        lines.append(f"{where} column {quoted(table.name(position))} {cause}.")
    if len(doubts) > _MOST_LINES:
        lines.append(f"In all, {len(doubts):,} columns cannot be used as they are.")
    fixes = []
    if features := set(doubts) - {target}:
        which = "the column" if len(features) == 1 else "the columns"
        fixes.append(f"Correct {which}, or use {extended('drop', features)}.")
    if target in doubts:
        name = quoted(table.name(target))
        fixes.append(f"{name} is the target: correct it, or pick another with {option('target')}.")
    if possible := {position for position, doubt in doubts.items() if doubt.may_be_categories}:
        fixes.append(f"For values that are categories, say {extended('categorical', possible)}.")
    return ValueError((" " if len(doubts) == 1 else "\n").join(lines + fixes))
