"""The largest eigenvalue of the Hessian, from Hessian-vector products."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import scipy.linalg
from jax.flatten_util import ravel_pytree

from sgdjax._arguments import whole_number
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree
from sgdjax.diagnostics.estimated import Estimated
from sgdjax.diagnostics.points import MODEL_BATCH_SIZE, Point, require_finite
from sgdjax.estimators.passes import mean_gradient
from sgdjax.problems import Problem

#: With fewer products, a lone large eigenvalue among millions could stay hidden.
_FEWEST_PRODUCTS, _MOST_PRODUCTS = 12, 200
_TOLERANCE = 1e-3


def top_curvature(
    problem: Problem,
    params: PyTree = None,
    *,
    model_state: PyTree = None,
    sample_size: int = 4096,
    batch_size: int = MODEL_BATCH_SIZE,
    seed: int = 0,
) -> Estimated:
    """Estimates the largest eigenvalue of the objective's Hessian at `params`.

    Near `params`, gradient descent is unstable at step sizes above 2 / this. Unlike the smoothness
    L, it says nothing of other points. A model is in training mode, with its dropout held fixed.

    Args:
        problem: Any problem whose loss JAX can differentiate twice.
        params: By default, a start drawn from the problem's `init`.
        model_state: By default, the state that the model starts with.
        sample_size: The most rows to read, chosen at random.
        batch_size: Rows read at once. It changes the answer only through batch statistics.
        seed: Chooses the rows, the dropout and a random start.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.from_function(lambda x: x[0] ** 4 - 9 * x[1] ** 2, [0.5, 0.0])
        >>> sj.diagnostics.top_curvature(problem)
        estimated top curvature: 3
    """
    sample_size = whole_number("sample_size", sample_size)
    batch_size = whole_number("batch_size", batch_size)
    point = Point.of(problem, params, model_state, seed)
    random, key = np.random.default_rng(seed), jax.random.key(seed)
    rows = random.choice(problem.n, min(sample_size, problem.n), replace=False).astype(np.int32)
    start = random.standard_normal(sum(leaf.size for leaf in jax.tree.leaves(point.params)))
    times = functools.partial(_hessian_times, point, key, rows, batch_size)
    value, has_settled = _lanczos(times, start)
    notes = []
    if len(rows) < problem.n:
        notes.append(f"From {len(rows):,} of {problem.n:,} rows; sample_size= reads more.")
    if not has_settled:
        notes.append(f"It was still rising after {_MOST_PRODUCTS} Hessian-vector products.")
    return Estimated(name="top curvature", value=value, notes=tuple(notes))


@functools.partial(jax.jit, static_argnames="batch_size")
def _hessian_times(
    point: Point, key: jax.Array, rows: jax.Array, batch_size: int, vector: jax.Array
) -> jax.Array:
    flat, unravel = ravel_pytree(point.params)

    def gradient(flat: jax.Array) -> jax.Array:
        tree = mean_gradient(point.problem, unravel(flat), point.model_state, key, rows, batch_size)
        return ravel_pytree(tree)[0]

    with full_precision():
        return jax.jvp(gradient, (flat,), (vector.astype(flat.dtype),))[1]


def _lanczos(times: Callable[[np.ndarray], jax.Array], start: np.ndarray) -> tuple[float, bool]:
    """The largest eigenvalue, and whether it settled.

    ARPACK would hold twenty copies of the parameters, and fails on one parameter or no curvature.
    """
    vector, previous, norm = start / np.linalg.norm(start), np.zeros_like(start), 0.0
    diagonal: list[float] = []
    beside: list[float] = []
    for count in range(1, _MOST_PRODUCTS + 1):
        rest = np.asarray(times(vector), np.float64) - norm * previous
        require_finite(rest, "Hessian")
        diagonal.append(rest @ vector)
        rest -= diagonal[-1] * vector
        norm = float(np.linalg.norm(rest))
        values, vectors = scipy.linalg.eigh_tridiagonal(diagonal, beside)
        scale = np.abs(values).max()
        is_close = norm * abs(vectors[-1, -1]) <= _TOLERANCE * max(abs(values[-1]), 1e-3 * scale)
        if norm <= 1e-12 * scale or (is_close and count >= min(_FEWEST_PRODUCTS, len(start))):
            return float(values[-1]), True
        beside.append(norm)
        vector, previous = rest / norm, vector
    return float(values[-1]), False
