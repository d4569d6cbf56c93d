"""Checks on numbers that users pass. Each returns the plain Python value."""

import math
from typing import Any

import jax
import numpy as np


def is_traced(value: Any) -> bool:
    """Whether `value` is unknown until run time, and so cannot be checked."""
    return isinstance(value, jax.core.Tracer)


def number(name: str, value: Any, *, allow_zero: bool = False) -> float:
    """Requires a finite number above zero, or at zero if that is allowed."""
    real = _real(value)
    if not (math.isfinite(real) and (real > 0 or (allow_zero and real == 0))):
        kind = "zero or a positive, finite number" if allow_zero else "a positive, finite number"
        raise ValueError(f"{name} must be {kind}, but got {_shown(value)}.")
    return real


def whole_number(name: str, value: Any, *, minimum: int = 1) -> int:
    """Requires a whole number of at least `minimum`."""
    real = _real(value)
    if not (real.is_integer() and real >= minimum):
        raise ValueError(
            f"{name} must be a whole number of at least {minimum}, but got {_shown(value)}."
        )
    return int(real)


def _real(value: Any) -> float:
    is_real = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
    return float(value) if is_real else math.nan


def _shown(value: Any) -> str:
    return repr(value) if isinstance(value, str) else str(value)
