"""How long runs last, and at which steps they are recorded."""

import dataclasses
import math
from fractions import Fraction
from typing import Any

import numpy as np

from sgdjax._arguments import number, whole_number
from sgdjax.sweeping.axes import Axis

# The step counter is an int32, and a block of draws reads a little past the end.
_MOST_STEPS = 2**31 - 2**16
_MOST_RECORDS = 10**6


@dataclasses.dataclass(frozen=True)
class Horizon:
    """The length of a sweep.

    Attributes:
        unit: "epochs" or "steps".
        length: How many of them.
        records: A count, or the points to record, in `unit`.
        spacing: How a count is spread: "linear" or "log".
    """

    unit: str
    length: float
    records: int | tuple[float, ...]
    spacing: str

    @classmethod
    def of(cls, epochs: Any, steps: Any, records: Any, spacing: str) -> "Horizon":
        if (epochs is None) == (steps is None):
            raise ValueError("Give the length of the runs as either epochs= or steps=.")
        if spacing not in ("linear", "log"):
            raise ValueError(f"spacing must be 'linear' or 'log', but got {spacing!r}.")
        unit = "epochs" if steps is None else "steps"
        length = number(unit, epochs) if steps is None else whole_number(unit, steps)
        if np.ndim(records) == 0:
            count = whole_number("records", records)
            if count > _MOST_RECORDS:
                raise ValueError(f"records can be at most {_MOST_RECORDS:,}, but got {count:,}.")
            return cls(unit, length, count, spacing)
        given = Axis.of("records", records).values
        points = {number("A point of records", point, allow_zero=True) for point in given}
        if max(points) > length:
            raise ValueError(f"records holds {max(points):g}, past the end at {length:g} {unit}.")
        return cls(unit, length, tuple(sorted((points | {length}) - {0})), spacing)

    @property
    def record_count(self) -> int:
        """The start included."""
        return 1 + (len(self.records) if isinstance(self.records, tuple) else self.records)

    def steps(self, n: int, batch_size: float) -> int:
        """The length in steps."""
        steps = self._steps_to(self.length, n, batch_size)
        if steps > _MOST_STEPS:
            raise ValueError(
                f"{self.length:g} {self.unit} at batch size {batch_size:g} take {steps:,} steps, "
                f"and the limit is {_MOST_STEPS:,}. Use fewer, or a larger batch."
            )
        return steps

    def stops(self, n: int, batch_size: float) -> np.ndarray:
        """The step of each record, the start included."""
        steps = self.steps(n, batch_size)
        if isinstance(self.records, tuple):
            return np.array([0, *(self._steps_to(x, n, batch_size) for x in self.records)])
        if self.spacing == "log":
            later = np.geomspace(steps, 1, self.records)[::-1]
            return np.append(0, np.round(later).astype(np.int64))
        return -(-np.arange(self.records + 1) * steps // self.records)

    def _steps_to(self, point: float, n: int, batch_size: float) -> int:
        # As typed, not as rounded to binary: 0.1 epochs of 30 rows are 3 steps, not 4.
        exact = Fraction(str(point))
        return math.ceil(exact if self.unit == "steps" else exact * n / Fraction(str(batch_size)))
