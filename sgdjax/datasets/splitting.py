"""Holding rows out for testing."""

import os
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from sgdjax._text import counted
from sgdjax.datasets.dataset import Dataset
from sgdjax.datasets.messages import option, require_count


@dataclass(frozen=True)
class Fraction:
    """A share of the rows, picked at random."""

    share: float
    seed: int

    @classmethod
    def of(cls, test: Any, seed: int) -> Self | None:
        """The fraction that the option `test` asks for, or None if it is no number."""
        if not isinstance(test, Real | str) or (isinstance(test, str) and os.path.exists(test)):
            return None
        try:
            share = float(test)
        except ValueError:
            return None
        if not 0 < share < 1:
            raise ValueError(f"{option('test', test)} must be a file, or above 0 and below 1.")
        require_count("split_seed", seed)
        return cls(share, seed)

    def choose(self, y: np.ndarray) -> np.ndarray:
        """Marks the held-out rows, among which each label has its share."""
        count = round(self.share * len(y))
        if not 0 < count < len(y):
            raise ValueError(
                f"{option('test', self.share)} would hold out {count} of "
                f"{counted(len(y), 'row')}; both parts need at least one."
            )
        random = np.random.default_rng(self.seed)
        rows = np.lexsort((random.random(len(y)), y))
        # A class's only example has to be trained on. Where many are alone, they are no classes.
        sizes = np.unique(y, return_counts=True)[1]
        is_alone = np.repeat(sizes == 1, sizes)
        if is_alone.mean() < min(0.1, 1 - self.share):
            rows = rows[~is_alone]
        evenly_spaced = (np.arange(count) * len(rows) + random.integers(len(rows))) // count
        is_held_out = np.zeros(len(y), bool)
        is_held_out[rows[evenly_spaced]] = True
        return is_held_out


def split(data: Dataset, is_held_out: np.ndarray) -> Dataset:
    """Moves the marked rows, if any, to `.test`."""
    if not is_held_out.any():
        return data
    train, test = (
        replace(data, X=data.X[rows], y=data.y[rows]) for rows in (~is_held_out, is_held_out)
    )
    return replace(train, test=test).noting(f"Held out {counted(len(test.y), 'row')} for testing.")
