"""Columns of numbers as text, each in one format, so that its rows can be compared at a glance."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sgdjax._text import shown

#: A column that would need more digits than this is written with powers of ten.
_MOST_DIGITS = 7


def column_format(rows: Iterable[Sequence[float]], digits: int = 4) -> str:
    """One format for rows of `(mean, low, high)` or `(mean,)`, which tells intervals' ends apart.

    If no row has such an interval, each mean gets at least `digits` significant digits.
    """
    sizes, widths = [], []
    for mean, *ends in rows:
        width = ends[1] - ends[0] if ends and all(map(math.isfinite, ends)) else 0
        # A difference can be far smaller than its own interval.
        if 0 < (size := max(abs(mean), width / 10)) < math.inf:
            sizes.append(size)
            widths.append(width)
    if not sizes:
        return ".0f"
    fewest = 3 if any(widths) else digits
    needed = [
        np.clip(2 + math.ceil(math.log10(size / width)), fewest, _MOST_DIGITS) if width else fewest
        for size, width in zip(sizes, widths, strict=True)
    ]
    powers = [math.floor(math.log10(size)) for size in sizes]
    decimals = max(0, *(count - 1 - power for count, power in zip(needed, powers, strict=True)))
    is_short = max(*powers, 0) + 1 + decimals <= _MOST_DIGITS
    return f".{decimals}f" if is_short else f".{max(needed) - 1}e"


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
    """Each `setting` with no padding, and with a power of ten if any of them needs one."""
    texts = [setting(name, value) for value in values]
    numbers = [i for i, value in enumerate(values) if isinstance(value, float) and texts[i]]
    if any("e" in texts[index] for index in numbers):
        for index in numbers:
            rounded = float(texts[index].replace(",", ""))
            texts[index] = np.format_float_scientific(rounded, trim="-")
    return texts
