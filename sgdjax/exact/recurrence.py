"""A small linear system, read at any step without taking the steps before it."""

import math
from typing import NamedTuple

import numpy as np


class Recurrence(NamedTuple):
    """The sequence `observable @ step^k @ start`."""

    step: np.ndarray
    start: np.ndarray
    observable: np.ndarray

    def at(self, steps: np.ndarray) -> np.ndarray:
        """The values at these k."""
        last = int(steps.max(initial=0))
        stride = math.isqrt(last) + 1
        if len(steps) <= 2 * stride:
            return self.observable @ _powers(self.step, self.start, steps)
        # For many values, one product pairs every long stride with every short one.
        long = _powers(self.step, self.start, np.arange(0, last + 1, stride))
        short = _powers(self.step.T, self.observable, np.arange(stride))
        if len(steps) * len(self.start) < last:
            return np.einsum("ik,ik->k", long[:, steps // stride], short[:, steps % stride])
        return (long.T @ short).ravel()[steps]


def _powers(matrix: np.ndarray, vector: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """`matrix^k @ vector` as a column for each exponent k, by repeated squaring."""
    columns = np.repeat(vector[:, None], len(exponents), axis=1)
    for bit in range(int(exponents.max(initial=0)).bit_length()):
        matrix = matrix @ matrix if bit else matrix
        is_set = (exponents >> bit) & 1 == 1
        columns[:, is_set] = matrix @ columns[:, is_set]
    return columns
