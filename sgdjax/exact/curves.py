"""Exact curves, each by the cheapest of the methods that apply."""

from functools import cached_property
from typing import Any

import numpy as np

from sgdjax.exact.dynamics import Dynamics
from sgdjax.exact.projection import USUAL_PASSES, projected
from sgdjax.exact.recurrence import Recurrence

# Costs are in operations of a matrix product, which take about as long as these other things.
_CALL = 2e5
_PASS = 10 * _CALL
_TABLE_ENTRY = 10
# The most entries of the moment for which a step's matrix is applied, and for which it is squared.
_LONGEST_TABULATED = 4000
_LONGEST_SQUARED = 800


class Curves:
    """Follows the moment's upper triangle. Long runs use the kick as a matrix, and not the data."""

    def __init__(self, dynamics: Dynamics) -> None:
        self._dynamics = dynamics
        self._upper = np.triu_indices(dynamics.size + 1)
        self._length = len(self._upper[0])
        self._sums = dynamics.sums[self._upper]
        self._start = dynamics.expansion.start[self._upper]

    def at(self, steps: np.ndarray, rates: Any, weights: Any = 1.0) -> np.ndarray:
        """`E sum(weights * e**2)` after these steps, at one step size or at one for each step."""
        weights = np.broadcast_to(weights, self._dynamics.size)
        last = int(steps.max(initial=0))
        with np.errstate(over="ignore", invalid="ignore"):
            if last > self._passes_to_jump and np.ptp(rates) == 0 and np.max(rates) > 0:
                values = self._recurrence(float(np.max(rates)), weights, last).at(steps)
            else:
                values = self._stepped(np.broadcast_to(rates, last), weights)[steps]
        return np.where(np.isfinite(values), np.maximum(values, 0), np.inf)

    def operations(self, steps: int, *, is_constant: bool) -> float:
        """About how much arithmetic a curve of this length takes."""
        if is_constant:
            return self._by_passes(min(steps, self._passes_to_jump))
        return min(self._by_passes(steps), self._by_table(steps))

    def _recurrence(self, rate: float, weights: np.ndarray, steps: int) -> Recurrence:
        if self._length > _LONGEST_SQUARED:
            return projected(self._dynamics, rate, weights, steps)
        step = np.diag(1 - rate * self._sums) + rate**2 * self._table
        return Recurrence(step, self._start, self._observable(weights))

    def _stepped(self, rates: np.ndarray, weights: np.ndarray) -> np.ndarray:
        is_tabulated = self._by_table(len(rates)) < self._by_passes(len(rates))
        kick = self._table.dot if is_tabulated else self._kick
        moment, observable = self._start.copy(), self._observable(weights)
        values = np.empty(len(rates) + 1)
        values[0] = observable.dot(moment)
        for step, rate in enumerate(rates, 1):
            moment += rate * (rate * kick(moment) - self._sums * moment)
            values[step] = observable.dot(moment)
        return values

    @property
    def _passes_to_jump(self) -> int:
        return self._length if self._length <= _LONGEST_SQUARED else USUAL_PASSES

    def _by_passes(self, steps: int) -> float:
        return steps * (self._dynamics.terms.operations + _PASS)

    def _by_table(self, steps: int) -> float:
        if self._length > _LONGEST_TABULATED:
            return np.inf
        return self._by_passes(self._length) + steps * (_TABLE_ENTRY * self._length**2 + _CALL)

    @cached_property
    def _table(self) -> np.ndarray:
        return np.column_stack([self._kick(unit) for unit in np.eye(self._length)])

    def _kick(self, triangle: np.ndarray) -> np.ndarray:
        moment = np.empty_like(self._dynamics.sums)
        moment[self._upper] = moment.T[self._upper] = triangle
        return self._dynamics.kick(moment)[self._upper]

    def _observable(self, weights: np.ndarray) -> np.ndarray:
        return np.diag(np.append(weights, 0))[self._upper]
