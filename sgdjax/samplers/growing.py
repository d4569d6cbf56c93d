"""Uniform batches whose size grows during the run."""

import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._arguments import number, whole_number
from sgdjax._indexing import lookup
from sgdjax._pytree import pytree, static
from sgdjax.samplers.base import Batch, Sampler, SecondMoments, checked_sizes, require_concrete
from sgdjax.samplers.uniform import Nice

_MOST_GROWTHS = 10**5


@pytree
class Growing(Sampler):
    """See `growing`. A *stage* is a stretch of steps with one batch size.

    Attributes:
        batch_size: That of the first stage.
        sizes: Each stage's batch size, increasing.
        starts: Each stage's first step, increasing from 0.
    """

    batch_size: Any
    sizes: Any
    starts: Any
    n: int = static()
    capacity: int = static()

    def draw(self, key: jax.Array, step: ArrayLike) -> Batch:
        step = jnp.asarray(step, jnp.int32)
        stage = jnp.searchsorted(self.starts, step, side="right", method="scan_unrolled") - 1
        return Nice(lookup(self.sizes, stage), self.n, self.capacity).draw(key, step)

    def second_moments(self) -> SecondMoments:
        raise ValueError(
            "The theorems do not cover growing, whose batch size changes during the run. "
            "Use the nice sampler, or a numeric learning_rate."
        )

    def rows_in(self, steps: Any) -> np.ndarray:
        stage = np.searchsorted(self.starts[1:], steps, side="right")
        return self._rows_before[stage] + (np.int64(steps) - self.starts[stage]) * self.sizes[stage]

    def steps_for(self, rows: Any) -> np.ndarray:
        """The fewest steps whose batches hold so many rows."""
        stage = np.searchsorted(self._rows_before[1:], rows, side="right")
        return self.starts[stage] - (self._rows_before[stage] - rows) // self.sizes[stage]

    @property
    def _rows_before(self) -> np.ndarray:
        return np.append(0, np.cumsum(np.diff(self.starts).astype(np.int64) * self.sizes[:-1]))


def growing(
    n: int,
    batch_size: int,
    *,
    factor: float = 2.0,
    every_epochs: float | None = None,
    every_steps: int | None = None,
    largest: int | None = None,
) -> Growing:
    """Draws as `nice` does, with a batch size that is multiplied by `factor` at regular intervals.

    After j intervals the size is `batch_size * factor**j`, rounded, up to `largest`. The noise then
    falls with no decay of the step size. See Friedlander and Schmidt (2012), "Hybrid
    Deterministic-Stochastic Methods for Data Fitting".

    Args:
        n: The number of rows.
        batch_size: Rows in the first batch.
        factor: Above 1.
        every_epochs: The interval, in epochs of n rows drawn. The default is 1.
        every_steps: The interval in steps, instead of `every_epochs`.
        largest: Where the growth stops. The default is n, which ends in gradient descent.

    Example:
        >>> import jax, sgdjax as sj
        >>> sampler, key = sj.samplers.growing(8, 2), jax.random.key(0)
        >>> [int(sampler.count(sampler.draw(key, step))) for step in range(8)]
        [2, 2, 2, 2, 4, 4, 8, 8]
    """
    require_concrete(batch_size, "growth")
    n, batch_size, _ = checked_sizes(n, batch_size, None)
    largest = whole_number("largest", n if largest is None else largest, minimum=batch_size)
    if largest > n:
        raise ValueError(f"largest is {largest}, but the data has {n} rows. Use at most {n}.")
    if every_epochs is not None and every_steps is not None:
        raise ValueError("Give the interval as one of every_epochs and every_steps, not both.")

    sizes = _geometric_sizes(batch_size, number("factor", factor), largest)
    if every_steps is None:
        epochs = number("every_epochs", 1 if every_epochs is None else every_epochs)
        starts = _starts_by_rows(sizes, Fraction(str(epochs)) * n)
    else:
        interval = whole_number("every_steps", every_steps)
        starts = [interval * growths for growths in range(len(sizes))]
    # Of the sizes that start together the last counts, and the step counter is an int32.
    size_from = {start: size for start, size in zip(starts, sizes, strict=True) if start < 2**31}
    stages = np.array([*size_from.items()], np.int32)
    distinct, firsts = np.unique(stages[:, 1], return_index=True)
    return Growing(batch_size, distinct, stages[firsts, 0], n, int(distinct[-1]))


def _geometric_sizes(first: int, factor: float, largest: int) -> list[int]:
    if factor <= 1:
        raise ValueError(f"factor must be above 1, but got {factor:g}. For one size, use nice.")
    growths = math.ceil(math.log(largest / first, factor))
    if growths > _MOST_GROWTHS:
        raise ValueError(
            f"A factor of {factor} takes {growths:,} intervals to reach {largest}, and the limit "
            f"is {_MOST_GROWTHS:,}. Use a larger factor with a longer interval."
        )
    return [*(math.floor(first * factor**j + 0.5) for j in range(growths)), largest]


def _starts_by_rows(sizes: list[int], interval: Fraction) -> list[int]:
    """For the j-th size, the first step before which j intervals of rows have been drawn."""
    starts, drawn = [0], 0
    for growths, size in enumerate(sizes[:-1], 1):
        steps = max(math.ceil((growths * interval - drawn) / size), 0)
        starts.append(starts[-1] + steps)
        drawn += steps * size
    return starts
