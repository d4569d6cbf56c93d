"""Ranges to search, and the scales on which the search moves through them."""

import dataclasses
import math

import numpy as np

_SCALES = ("log", "complement", "linear")
# A linear range is searched as finely as a logarithmic one of this many decades.
_LINEAR_WIDTH = 2


@dataclasses.dataclass(frozen=True)
class Range:
    """See `between`. The search sees a value as its position, which counts decades."""

    low: float
    high: float
    scale: str

    @property
    def ends(self) -> tuple[float, float]:
        """The positions of `low` and `high`."""
        return self.position(self.low), self.position(self.high)

    def position(self, value: float) -> float:
        if self.scale == "linear":
            return _LINEAR_WIDTH * (value - self.low) / (self.high - self.low)
        return math.log10(value) if self.scale == "log" else -math.log10(1 - value)

    def value(self, position: float) -> float:
        """The nearest value in the range, in no more digits than the search can tell apart."""
        first, last = self.ends
        if not first + 1e-9 < position < last - 1e-9:
            return self.low if position < (first + last) / 2 else self.high
        if self.scale == "linear":
            scale = self.high - self.low
            value = self.low + scale * position / _LINEAR_WIDTH
        else:
            scale = 10 ** (position if self.scale == "log" else -position)
            value = scale if self.scale == "log" else 1 - scale
        decimals = (
            (self.scale == "linear") + 1 - math.floor(math.log10(scale * min(last - first, 1)))
        )
        return min(max(round(float(value), decimals), self.low), self.high)


#: What is searched when no step size is given. The search starts well inside it.
ANY_STEP_SIZE = Range(1e-60, 1e30, "log")


def between(low: float, high: float, *, scale: str | None = None) -> Range:
    """A range for `sj.tune` to search, as the step size or as any other float setting.

    Args:
        low: The least value to try.
        high: The greatest.
        scale: What is spaced evenly: "log", the logarithm of the value; "complement", that of one
            minus the value; or "linear", the value. The default is "complement" for a decay such
            as momentum, whose range ends in [0.9, 1) and begins at 0 or from 0.1. Otherwise it is
            "log" if `low` is positive, and else "linear".

    Example:
        >>> between(1e-6, 1e-2).scale, between(0.5, 0.999).scale, between(0, 2).scale
        ('log', 'complement', 'linear')
    """
    for end in (low, high):
        if np.ndim(end) or np.asarray(end).dtype.kind not in "iuf" or not math.isfinite(end):
            raise ValueError(f"The ends of a range must be finite numbers, but got {end!r}.")
    if not low < high:
        raise ValueError(
            f"The range from {low} to {high} is empty: low must be below high. To fix a setting, "
            "pass the number itself."
        )
    if scale is None:
        is_decay = 0.9 <= high < 1 and (low == 0 or low >= 0.1)
        scale = "complement" if is_decay else "log" if low > 0 else "linear"
    if scale not in _SCALES:
        raise ValueError(f"scale must be 'log', 'complement' or 'linear', but got {scale!r}.")
    if (scale == "log" and low <= 0) or (scale == "complement" and high >= 1):
        limit = "above 0" if scale == "log" else "below 1"
        raise ValueError(f"A {scale} range must lie {limit}, but this is from {low} to {high}.")
    return Range(float(low), float(high), scale)
