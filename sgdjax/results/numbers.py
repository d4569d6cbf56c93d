"""Columns of numbers as text, each in one format, so that its rows can be compared at a glance."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sgdjax._text import shown

#: A column that would need more digits than this is written with powers of ten.
_MOST_DIGITS = 7


def column_format(rows: Iterable[Sequence[float]], digits: int = 4) -> str:
    """One format for rows of `(mean, low, high)` or `(mean,)`.

    It has the significant digits that tell a typical interval's ends apart, or else `digits`.
    """
    powers, needed = [], []
    for mean, *ends in rows:
        width = ends[1] - ends[0] if ends and all(map(math.isfinite, ends)) else 0
        # A difference can be far smaller than its own interval.
        if 0 < (size := max(abs(mean), width / 10)) < math.inf:
            powers.append(math.floor(math.log10(size)))
            if width:
                needed.append(2 + math.ceil(math.log10(size / width)))
    if needed:
        digits = min(max(statistics.median_low(needed), 3), _MOST_DIGITS)
    decimals = max(digits - 1 - min(powers, default=0), 0)
    is_short = max([*powers, 0]) + 1 + decimals <= _MOST_DIGITS
    return f".{decimals}f" if is_short else f".{digits - 1}e"


def formatted(value: float, spec: str) -> str:
    """A number in a `column_format`. NaN is left blank."""
    return "" if math.isnan(value) else format(value, spec)


def interval(low: float, high: float, spec: str) -> str:
    """An interval in a `column_format`, or nothing if there is none."""
    return "" if math.isnan(low) else f"[{low:{spec}}, {high:{spec}}]"


def setting(name: str, value: Any) -> str:
    """A setting's value. A decay such as 0.9999 needs more digits than a step size."""
    return shown(value, 3 if name == "learning_rate" else _MOST_DIGITS)


def settings_column(name: str, values: Sequence[Any]) -> list[str]:
    """Each value as a `setting`, but all with a power of ten if one of them needs it."""
    texts = [setting(name, value) for value in values]
    numbers = [i for i, value in enumerate(values) if isinstance(value, float) and texts[i]]
    if any("e" in texts[index] for index in numbers):
        for index in numbers:
            rounded = float(texts[index].replace(",", ""))
            texts[index] = np.format_float_scientific(rounded, trim="-")
    return texts
