"""Exact curves, each by the cheapest of three methods.

A schedule is followed step by step. At a constant step size, a step is one fixed linear map: with
few features its matrix is raised to a power, and with more it is first projected onto a subspace.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sgdjax.exact.dynamics import Dynamics

# The overhead of a NumPy call, of a pass over the data, and of reading one entry of a matrix, each
# as the number of operations that a matrix product does in the same time.
_CALL = 2e5
_PASS = 10 * _CALL
_TABLE_ENTRY = 10
# The most entries of the moment for which a step's matrix is applied, and for which it is squared.
_LONGEST_TABULATED = 4000
_LONGEST_SQUARED = 800
#: About how many passes over the data the subspace takes.
_SUBSPACE_PASSES = 200
_ACCURACY = 1e-6
_CHECKED_STEPS = 24
#: Below this share of its start, the decaying part of a curve is no longer followed closely.
_NEGLIGIBLE = 1e-3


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


class Curves:
    """Follows the upper triangle of the second moment. Long runs tabulate a step as a matrix."""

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
            if last > self._passes_for_recurrence and np.ptp(rates) == 0 and np.max(rates) > 0:
                values = self._recurrence(float(np.max(rates)), weights, last).at(steps)
            else:
                values = self._stepped(np.broadcast_to(rates, last), weights)[steps]
        return np.where(np.isfinite(values), np.maximum(values, 0), np.inf)

    def operations(self, steps: int, *, is_constant: bool) -> float:
        """About how much arithmetic a curve of this length takes."""
        if is_constant:
            return self._by_passes(min(steps, self._passes_for_recurrence))
        return min(self._by_passes(steps), self._by_table(steps))

    def _recurrence(self, rate: float, weights: np.ndarray, steps: int) -> Recurrence:
        if self._length > _LONGEST_SQUARED:
            return _projected(self._dynamics, rate, weights, steps)
        step = np.diag(1 - rate * self._sums) + rate**2 * self._table
        return Recurrence(step, self._start, self._observable(weights))

    def _stepped(self, rates: np.ndarray, weights: np.ndarray) -> np.ndarray:
        is_tabulated = self._by_table(len(rates)) < self._by_passes(len(rates))
        second_order = self._table.dot if is_tabulated else self._second_order
        moment, observable = self._start.copy(), self._observable(weights)
        values = np.empty(len(rates) + 1)
        values[0] = observable.dot(moment)
        for step, rate in enumerate(rates, 1):
            moment += rate * (rate * second_order(moment) - self._sums * moment)
            values[step] = observable.dot(moment)
        return values

    @property
    def _passes_for_recurrence(self) -> int:
        return self._length if self._length <= _LONGEST_SQUARED else _SUBSPACE_PASSES

    def _by_passes(self, steps: int) -> float:
        return steps * (self._dynamics.terms.operations + _PASS)

    def _by_table(self, steps: int) -> float:
        if self._length > _LONGEST_TABULATED:
            return np.inf
        return self._by_passes(self._length) + steps * (_TABLE_ENTRY * self._length**2 + _CALL)

    @cached_property
    def _table(self) -> np.ndarray:
        return np.column_stack([self._second_order(unit) for unit in np.eye(self._length)])

    def _second_order(self, triangle: np.ndarray) -> np.ndarray:
        moment = np.empty_like(self._dynamics.sums)
        moment[self._upper] = moment.T[self._upper] = triangle
        return self._dynamics.second_order(moment)[self._upper]

    def _observable(self, weights: np.ndarray) -> np.ndarray:
        return np.diag(np.append(weights, 0))[self._upper]


def _projected(dynamics: Dynamics, rate: float, weights: np.ndarray, steps: int) -> Recurrence:
    """`weights @ E e**2` up to `steps`, as a system in a subspace, the mean error and 1.

    A step multiplies `E e e'` by `I - rate * A`, for a symmetric operator A, and adds terms in the
    mean error and the noise. The curve needs only what powers of that do to one observable, and
    these lie in a small subspace. As in Davidson's method, it grows by the worst residual, divided
    by the part of A that acts entry by entry, until what it misses is about one part in a million.
    """
    basis, reduced, borders = _subspace(dynamics, rate, weights, steps)
    count, moment = len(basis), dynamics.expansion.start
    step = np.diag(1 - rate * np.r_[np.zeros(count), dynamics.sums[-1]])
    step[:count, :count] -= rate * reduced
    step[:count, count:] = rate**2 * borders
    start = np.r_[basis @ moment[:-1, :-1].ravel(), moment[-1]]
    return Recurrence(step, start, np.linalg.norm(weights) * np.eye(1, len(start))[0])


def _subspace(
    dynamics: Dynamics, rate: float, weights: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An orthonormal basis as rows, A in that basis, and how `[E e, 1]` drives each row."""
    d, sums = dynamics.size, dynamics.sums[:-1, :-1].ravel()
    entrywise = np.abs(sums - rate * dynamics.products[:-1, :-1].ravel())
    checked = np.unique(np.geomspace(1, steps, _CHECKED_STEPS).round())[:, None]
    damping = 1 / (entrywise + 1 / (rate * checked))
    rounding = 20 * np.finfo(float).eps * max(sums.max(), entrywise.max()) * damping.max(axis=1)
    basis, images, borders = np.empty((2, d * d)), np.empty((2, d * d)), []
    reduced, direction = np.empty((0, 0)), np.diag(weights).ravel()
    for count in range(1, d * (d + 1) // 2 + 1):
        if count > len(basis):
            basis, images = (np.vstack([rows, np.empty_like(rows)]) for rows in (basis, images))
        new = basis[count - 1] = direction / np.linalg.norm(direction)
        image = dynamics.adjoint_second_order(new.reshape(d, d))
        images[count - 1] = sums * new - rate * image[:-1, :-1].ravel()
        borders.append(np.append(2 * image[-1, :-1], image[-1, -1]))
        reduced = np.pad(reduced, (0, 1))
        reduced[-1] = reduced[:, -1] = basis[:count] @ images[count - 1]

        states = _relative_states(reduced, rate, checked)
        errors = damping * (states @ images[:count] - (states @ reduced) @ basis[:count])
        excess = np.linalg.norm(errors, axis=1) / (_ACCURACY + rounding)
        if excess.max() <= 1:
            break
        worst = errors[np.argmax(excess)].reshape(d, d)
        direction = (worst + worst.T).ravel()
        for _ in range(2):  # Once leaves too much of the old directions.
            direction -= (basis[:count] @ direction) @ basis[:count]
    return basis[:count], reduced, np.array(borders)


def _relative_states(reduced: np.ndarray, rate: float, steps: np.ndarray) -> np.ndarray:
    """`(I - rate * reduced)^k` times the first unit vector, as rows of a size that stays near 1."""
    values, vectors = np.linalg.eigh(reduced)
    factors = 1 - rate * values
    logs = steps * np.log(np.maximum(np.abs(factors), np.finfo(float).tiny))
    logs += np.log(np.maximum(np.abs(vectors[0]), np.finfo(float).tiny))
    scale = np.maximum(logs.max(axis=1, keepdims=True), math.log(_NEGLIGIBLE))
    return (np.sign(vectors[0]) * np.sign(factors) ** steps * np.exp(logs - scale)) @ vectors.T
