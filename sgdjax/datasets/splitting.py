"""Holding rows out for testing."""

from dataclasses import replace

import numpy as np

from sgdjax.datasets.dataset import Dataset
from sgdjax.datasets.messages import counted, option


def choose_held_out(y: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Marks a random `fraction` of the rows, in which each label has its share."""
    count = round(fraction * len(y))
    if not 0 < count < len(y):
        raise ValueError(
            f"{option('test', fraction)} would hold out {count} of {counted(len(y), 'row')}; "
            "both parts need at least one."
        )
    random = np.random.default_rng(seed)
    rows = np.lexsort((random.random(len(y)), y))
    # The only example of a class has to be trained on. Where many are alone, they are no classes.
    sizes = np.unique(y, return_counts=True)[1]
    is_alone = np.repeat(sizes == 1, sizes)
    if is_alone.mean() < min(0.1, 1 - fraction):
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
