"""A number that says that it is an estimate."""

import dataclasses
import math

from sgdjax._text import shown
from sgdjax.results.intervals import CONFIDENCE


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Estimated:
    """A measured quantity, which `float` turns into its value.

    Attributes:
        name: What is estimated.
        value: The estimate.
        low: With `high`, a 95% interval; NaN if there is none.
        notes: Sentences on what limits the estimate.
    """

    name: str
    value: float
    low: float = math.nan
    high: float = math.nan
    notes: tuple[str, ...] = ()

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        line = f"estimated {self.name}: {shown(self.value, 3)}"
        if not math.isnan(self.low) and shown(self.low, 3) != shown(self.high, 3):
            line += f" ({CONFIDENCE:.0%} interval {shown(self.low, 3)} to {shown(self.high, 3)})"
        return "\n".join([line, *self.notes])
