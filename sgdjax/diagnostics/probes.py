"""The curvature and the gradient noise of a problem, measured at given parameters."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.flatten_util import ravel_pytree

from sgdjax._arguments import whole_number
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree
from sgdjax.diagnostics.estimated import Estimated
from sgdjax.estimators import mean_gradient
from sgdjax.problems import Problem, inputs, starts
from sgdjax.results.intervals import margin

#: For a model that takes batch statistics, if the user names no batch size.
_MODEL_BATCH_SIZE = 64
#: With fewer products, a lone large eigenvalue among millions could stay hidden.
_FEWEST_PRODUCTS, _MOST_PRODUCTS = 12, 200
_TOLERANCE = 1e-3
_SAMPLES = 8
#: Limits on the rows, and on the numbers in their gradients, that are held at once.
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 128, 2**22


class _Probe(NamedTuple):
    """A problem on its device, with parameters and a model state."""

    problem: Problem
    params: PyTree
    model_state: PyTree

    @classmethod
    def of(cls, problem: Problem, params: PyTree, model_state: PyTree, seed: int) -> "_Probe":
        """Checks what the user gave, and takes the rest from the problem's start."""
        if not isinstance(problem, Problem):
            raise ValueError(
                "The first argument must be a problem from sj.problems, but got a "
                f"{type(problem).__name__}."
            )
        problem, key = problem.on_device(), jax.random.key(whole_number("seed", seed, minimum=0))
        if params is not None:
            params = np.asarray(params) if starts.is_list_of_numbers(params) else params
            params = starts.trained(params)
            _check(params, _initial.eval_shape(problem, key)[0])
        start, start_state = _initial(problem, key)
        return cls(
            problem,
            start if params is None else starts.drawn(jax.tree.map(np.asarray, params), key),
            start_state if model_state is None else model_state,
        )


def top_curvature(
    problem: Problem,
    params: PyTree = None,
    *,
    model_state: PyTree = None,
    sample_size: int | None = None,
    batch_size: int = _MODEL_BATCH_SIZE,
    seed: int = 0,
) -> Estimated:
    """Estimates the largest eigenvalue of the objective's Hessian at `params`.

    Near `params`, gradient descent is unstable at step sizes above 2 / this. Unlike the smoothness
    L, it says nothing of other points. A model is in training mode, with its dropout held fixed.

    Args:
        problem: Any problem whose loss JAX can differentiate twice.
        params: By default, a start drawn from the problem's `init`.
        model_state: By default, the state that the model starts with.
        sample_size: The most rows to read, chosen at random. By default all of them, since one
            outlier can set the answer.
        batch_size: Rows read at once. It changes the answer only through batch statistics.
        seed: Chooses the rows, the dropout and a random start.

    Examples:
        >>> import sgdjax as sj
        >>> problem = sj.problems.from_function(lambda x: x[0] ** 4 - 9 * x[1] ** 2, [0.5, 0.0])
        >>> sj.diagnostics.top_curvature(problem)
        estimated top curvature: 3
    """
    batch_size = whole_number("batch_size", batch_size)
    probe = _Probe.of(problem, params, model_state, seed)
    random, key = np.random.default_rng(seed), jax.random.key(seed)
    rows = random.choice(problem.n, _row_count(problem, sample_size), replace=False).astype(
        np.int32
    )
    start = random.standard_normal(sum(leaf.size for leaf in jax.tree.leaves(probe.params)))
    times = functools.partial(_hessian_times, probe, key, rows, batch_size)
    value, has_settled = _lanczos(times, start)
    notes = []
    if len(rows) < problem.n:
        notes.append(f"From {len(rows):,} of {problem.n:,} rows, which may miss an outlier.")
    if not has_settled:
        notes.append(f"It was still rising after {_MOST_PRODUCTS} Hessian-vector products.")
    return Estimated(name="top curvature", value=value, notes=tuple(notes))


@functools.partial(jax.jit, static_argnames="batch_size")
def _hessian_times(
    probe: _Probe, key: jax.Array, rows: jax.Array, batch_size: int, vector: jax.Array
) -> jax.Array:
    flat, unravel = ravel_pytree(probe.params)

    def gradient(flat: jax.Array) -> jax.Array:
        tree = mean_gradient(probe.problem, unravel(flat), probe.model_state, key, rows, batch_size)
        return ravel_pytree(tree)[0]

    with full_precision():
        return jax.jvp(gradient, (flat,), (vector.astype(flat.dtype),))[1]


def _lanczos(times: Callable[[np.ndarray], jax.Array], start: np.ndarray) -> tuple[float, bool]:
    """The largest eigenvalue, and whether it settled.

    ARPACK would hold twenty copies of the parameters, and fails on one parameter or no curvature.
    """
    vector, previous, norm = start / np.linalg.norm(start), np.zeros_like(start), 0.0
    diagonal: list[float] = []
    off_diagonal: list[float] = []
    for count in range(1, _MOST_PRODUCTS + 1):
        rest = np.asarray(times(vector), np.float64) - norm * previous
        _require_finite(rest, "Hessian")
        diagonal.append(rest @ vector)
        rest -= diagonal[-1] * vector
        norm = float(np.linalg.norm(rest))
        values, vectors = scipy.linalg.eigh_tridiagonal(diagonal, off_diagonal)
        scale = np.abs(values).max()
        is_close = norm * abs(vectors[-1, -1]) <= _TOLERANCE * max(abs(values[-1]), 1e-3 * scale)
        if norm <= 1e-12 * scale or (is_close and count >= min(_FEWEST_PRODUCTS, len(start))):
            return float(values[-1]), True
        off_diagonal.append(norm)
        vector, previous = rest / norm, vector
    return float(values[-1]), False


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class NoiseScale(Estimated):
    """See `noise_scale`. Its value is `variance / squared_gradient_norm`."""

    variance: float
    squared_gradient_norm: float


def noise_scale(
    problem: Problem,
    params: PyTree = None,
    *,
    model_state: PyTree = None,
    sample_size: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> NoiseScale:
    """Estimates `E|g_i - g|^2 / |g|^2`, for one example's gradient g_i and their mean g.

    This is the simple noise scale of McCandlish et al. (2018): the batch size at which noise and
    gradient are equally large. It grows as training goes on, and is infinite at a minimum.

    Args:
        problem: Any problem. A model is in training mode, so its dropout counts as noise.
        params: By default, a start drawn from the problem's `init`.
        model_state: By default, the state that the model starts with.
        sample_size: The most rows in each of eight independent samples. By default all of them.
        batch_size: Of the batches whose gradients are compared: by default 1, but 64 for a
            `from_model` problem. Pass the one that you train with if it takes batch statistics.
        seed: Chooses the rows, the dropout and a random start.

    Examples:
        >>> import numpy as np, sgdjax as sj
        >>> problem = sj.problems.from_loss(lambda w, x: (w - x) ** 2, np.array([-2.0, 4.0]), 0.0)
        >>> sj.diagnostics.noise_scale(problem)
        estimated gradient noise scale: 9
    """
    probe = _Probe.of(problem, params, model_state, seed)
    n, size = problem.n, _batch_size(problem, batch_size)
    count = max(_row_count(problem, sample_size) // size, 1)
    random, width = np.random.default_rng(seed), sum(x.size for x in jax.tree.leaves(probe.params))
    at_once = max(1, min(_ROWS_AT_ONCE // size, _NUMBERS_AT_ONCE // width, count))
    means, squares = np.empty((_SAMPLES, width)), np.empty(_SAMPLES)
    for sample, key in enumerate(jax.random.split(jax.random.key(seed), _SAMPLES)):
        batches = random.choice(n, (count, size), replace=False).astype(np.int32)
        means[sample], squares[sample] = _moments(probe, key, batches, at_once)
    _require_finite(squares, "gradient")

    products = means @ means.T
    # Undoes the finite population correction of batches drawn without replacement.
    to_one_example = size * (n - 1) / (n - size) if size < n else 1.0

    def parts(kept: np.ndarray) -> tuple[float, float]:
        # Products of independent means estimate |g|^2 without bias; squares add the variance.
        signal = products[np.outer(kept, kept) & ~np.eye(_SAMPLES, dtype=bool)].mean()
        return float(signal), max(0.0, float(squares[kept].mean() - signal) * to_one_example)

    signal, variance = parts(np.ones(_SAMPLES, bool))
    value, low, high = _ratio(
        signal, variance, np.array([*map(parts, ~np.eye(_SAMPLES, dtype=bool))])
    )
    note = "The gradient is too small to tell from zero: this is a minimum, or needs more rows."
    return NoiseScale(
        name="gradient noise scale",
        value=value,
        low=low,
        high=high,
        notes=(note,) if math.inf in (value, high) else (),
        variance=variance,
        squared_gradient_norm=max(signal, 0.0),
    )


def _batch_size(problem: Problem, given: int | None) -> int:
    most = max(problem.n // 2, 1)
    if given is None:
        return min(_MODEL_BATCH_SIZE, most) if problem.mixes_examples else 1
    if whole_number("batch_size", given) > most:
        raise ValueError(
            f"batch_size {given} leaves the batches of {problem.n} rows too alike to compare. "
            f"Use at most {most}."
        )
    return int(given)


def _ratio(signal: float, variance: float, left_out: np.ndarray) -> tuple[float, float, float]:
    """`variance / signal` and its interval, given both again with each sample left out."""
    if variance == 0 or not left_out[:, 1].all():
        return (variance / signal if signal > 0 else math.inf), math.nan, math.nan
    # A jackknife of the inverse, which stays near normal as the signal nears zero.
    half = (_SAMPLES - 1) * float(margin(left_out[:, 0] / left_out[:, 1]))
    inverse = max(signal, 0) / variance
    value, low, high = (1 / x if x > 0 else math.inf for x in inverse + np.array([0, half, -half]))
    return float(value), float(low), float(high)


@functools.partial(jax.jit, static_argnames="at_once")
def _moments(
    probe: _Probe, key: jax.Array, batches: jax.Array, at_once: int
) -> tuple[jax.Array, jax.Array]:
    """The mean of the batches' gradients, and of their squared norms."""
    count, size = batches.shape

    def share(place: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows, batch_key = batches[jnp.minimum(place, count - 1)], jax.random.fold_in(key, place)
        gradient, _ = ravel_pytree(mean_gradient(*probe, batch_key, rows, size))
        gradient = jnp.where(place < count, gradient, 0)
        return gradient / count, jnp.sum(jnp.square(gradient)) / count

    def add(totals: PyTree, first: jax.Array) -> tuple[PyTree, None]:
        shares = jax.vmap(share)(first + jnp.arange(at_once, dtype=jnp.int32))
        return jax.tree.map(lambda total, part: total + part.sum(axis=0), totals, shares), None

    zeros = jnp.zeros_like(ravel_pytree(probe.params)[0]), jnp.zeros(())
    with full_precision():
        return jax.lax.scan(add, zeros, jnp.arange(0, count, at_once, dtype=jnp.int32))[0]


def _row_count(problem: Problem, sample_size: int | None) -> int:
    if sample_size is None:
        return problem.n
    return min(whole_number("sample_size", sample_size), problem.n)


def _require_finite(values: Any, what: str) -> None:
    """Refuses to report on a point where the derivatives overflow."""
    if not np.all(np.isfinite(values)):
        raise ValueError(
            f"The {what} is not finite at these parameters. Check the loss with "
            "sj.checks.gradcheck, or use parameters from earlier in the run."
        )


@jax.jit
def _initial(problem: Problem, key: jax.Array) -> tuple[PyTree, PyTree]:
    return problem.initial(key)


def _check(params: PyTree, expected: PyTree) -> None:
    def form(tree: PyTree) -> Any:
        return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]

    given = jax.tree.map(np.asarray, params)
    if form(given) != form(expected):
        raise ValueError(
            f"params must have {inputs.shapes(expected)}, but has {inputs.shapes(given)}. Pass "
            "those of one run; sj.restore_params rebuilds them from a sweep's result."
        )
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(given)):
        raise ValueError("params is not finite. Pass those of a run that did not diverge.")
