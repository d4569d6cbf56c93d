"""A constant step size's curve, in a number of passes that hardly grows with its length.

A step multiplies `E e e'` by `I - rate * A`, for a symmetric operator A, and adds terms in the mean
error and the noise. The curve needs only what powers of that product do to one observable, and
these lie in a small subspace. It is grown until what it misses is about one part in a million. Each
new direction is the worst residual, divided by the part of A that acts entry by entry.
"""

import math

import numpy as np

from sgdjax.exact.dynamics import Dynamics
from sgdjax.exact.recurrence import Recurrence

#: About how many passes over the data the subspace takes.
USUAL_PASSES = 200
_ACCURACY = 1e-6
_CHECKED_STEPS = 24
#: Below this share of its start, the decaying part of a curve is no longer followed closely.
_NEGLIGIBLE = 1e-3


def projected(dynamics: Dynamics, rate: float, weights: np.ndarray, steps: int) -> Recurrence:
    """`weights @ E e**2` up to `steps`, as a system in the subspace, the mean error and 1."""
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
        kicked = dynamics.adjoint_kick(new.reshape(d, d))
        images[count - 1] = sums * new - rate * kicked[:-1, :-1].ravel()
        borders.append(np.append(2 * kicked[-1, :-1], kicked[-1, -1]))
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
