"""Names and numbers as people read them, in tables and on plots."""

import math
import re
from typing import Any

_WORDS = {"learning_rate": "step size", "batch_size": "batch size"}
_METRICS = (
    "squared_distance",
    "test_loss",
    "test_accuracy",
    "validation_loss",
    "validation_accuracy",
    "gradient_norm",
    "noise_scale",
    "top_curvature",
)
#: Control codes, line separators, marks that reorder a line, and what is no character at all.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def in_words(name: str) -> str:
    """What to call a setting or a metric. Users' own names are left as they are."""
    return name.replace("_", " ") if name in _METRICS else _WORDS.get(name, name)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that they cannot act on a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def shown(value: Any, digits: int = 4) -> str:
    """A setting or a count: whole numbers in full, others to `digits` significant digits."""
    if value is None or isinstance(value, str | bool):
        return "" if value is None else str(value)
    if math.isnan(value):
        return ""
    if 10 ** (digits - 1) <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def counted(count: Any, noun: str, plural: str = "") -> str:
    """Such as `1 row` or `32,561 rows`."""
    return f"{shown(count)} {noun if count == 1 else plural or noun + 's'}"


def in_full(target: float) -> str:
    """A target, unrounded, since a curve may only just reach it."""
    return "" if math.isnan(target) else repr(float(target)).removesuffix(".0")
