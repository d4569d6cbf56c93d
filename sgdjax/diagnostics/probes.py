"""The curvature and the gradient noise of a problem, measured at given parameters."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.linalg

from sgdjax import _xla
from sgdjax._arguments import whole_number
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree
from sgdjax.diagnostics.estimated import Estimated
from sgdjax.engine.derivatives import (
    MODEL_BATCH_SIZE,
    Lanczos,
    Probe,
    noise_batch_size,
    to_one_example,
)
from sgdjax.problems import Problem, inputs, starts
from sgdjax.results.intervals import margin

#: With fewer products, a lone large eigenvalue among millions could stay hidden.
_FEWEST_PRODUCTS, _MOST_PRODUCTS = 12, 200
_TOLERANCE = 1e-3
_SAMPLES = 8
#: Limits on the rows, and on the numbers in their gradients, that are held at once.
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 128, 2**22


def top_curvature(
    problem: Problem,
    params: PyTree = None,
    *,
    model_state: PyTree = None,
    sample_size: int | None = None,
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
    probe = _probe(problem, params, model_state, seed)
    random, key = np.random.default_rng(seed), jax.random.key(seed)
    rows = random.choice(problem.n, _row_count(problem, sample_size), replace=False).astype(
        np.int32
    )
    hessian_times = _xla.jit_for(problem, Probe.hessian_times, "batch_size")
    times = functools.partial(hessian_times, probe, key, rows, batch_size=batch_size)
    with full_precision():
        value, has_settled = _lanczos(times, random.standard_normal(probe.size))
    notes = []
    if len(rows) < problem.n:
        notes.append(f"From {len(rows):,} of {problem.n:,} rows, which may miss an outlier.")
    if not has_settled:
        notes.append(f"It was still rising after {_MOST_PRODUCTS} Hessian-vector products.")
    return Estimated(name="top curvature", value=value, notes=tuple(notes))


def _lanczos(times: Callable[[np.ndarray], jax.Array], start: np.ndarray) -> tuple[float, bool]:
    """The largest eigenvalue, and whether it settled.

    ARPACK would hold twenty copies of the parameters, and fails on one parameter or no curvature.
    """

    def product(vector: np.ndarray) -> np.ndarray:
        values = np.asarray(times(vector), np.float64)
        _require_finite(values, "Hessian")
        return values

    state = Lanczos.at(start)
    diagonal: list[float] = []
    off_diagonal: list[float] = []
    for count in range(1, _MOST_PRODUCTS + 1):
        state, entry = state.step(product)
        diagonal.append(entry)
        norm = state.norm
        values, vectors = scipy.linalg.eigh_tridiagonal(diagonal, off_diagonal)
        scale = np.abs(values).max()
        is_close = norm * abs(vectors[-1, -1]) <= _TOLERANCE * max(abs(values[-1]), 1e-3 * scale)
        if norm <= 1e-12 * scale or (is_close and count >= min(_FEWEST_PRODUCTS, len(start))):
            return float(values[-1]), True
        off_diagonal.append(norm)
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
        batch_size: Of the batches whose gradients are compared: by default 1, but 64 for a model
            that may take batch statistics. For one that does, pass the size that you train with.
        seed: Chooses the rows, the dropout and a random start.

    Examples:
        >>> import numpy as np, sgdjax as sj
        >>> problem = sj.problems.from_loss(lambda w, x: (w - x) ** 2, np.array([-2.0, 4.0]), 0.0)
        >>> sj.diagnostics.noise_scale(problem)
        estimated gradient noise scale: 9
    """
    probe = _probe(problem, params, model_state, seed)
    n, size = problem.n, _batch_size(problem, batch_size)
    count = max(_row_count(problem, sample_size) // size, 1)
    random, width = np.random.default_rng(seed), probe.size
    at_once = max(1, min(_ROWS_AT_ONCE // size, _NUMBERS_AT_ONCE // width, count))
    means, squares = np.empty((_SAMPLES, width)), np.empty(_SAMPLES)
    moments = _xla.jit_for(problem, Probe.moments, "at_once")
    for sample, key in enumerate(jax.random.split(jax.random.key(seed), _SAMPLES)):
        batches = random.choice(n, (count, size), replace=False).astype(np.int32)
        with full_precision():
            means[sample], squares[sample] = moments(probe, key, batches, at_once=at_once)
    _require_finite(squares, "gradient")

    products = means @ means.T
    scale = to_one_example(n, size)

    def parts(kept: np.ndarray) -> tuple[float, float]:
        # Products of independent means estimate |g|^2 without bias; squares add the variance.
        signal = products[np.outer(kept, kept) & ~np.eye(_SAMPLES, dtype=bool)].mean()
        return float(signal), max(0.0, float(squares[kept].mean() - signal) * scale)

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
        return noise_batch_size(problem)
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


def _probe(problem: Problem, params: PyTree, model_state: PyTree, seed: int) -> Probe:
    """Checks what the user gave, and takes the rest from the problem's start."""
    if not isinstance(problem, Problem):
        raise ValueError(
            "The first argument must be a problem from sj.problems, but got a "
            f"{type(problem).__name__}."
        )
    problem, key = problem.on_device(), jax.random.key(whole_number("seed", seed, minimum=0))
    start, start_state = _xla.jit_for(problem, _initial)(problem, key)
    if params is not None:
        params = np.asarray(params) if starts.is_list_of_numbers(params) else params
        params = starts.trained(params)
        _check(params, start)
    return Probe(
        problem,
        start if params is None else starts.drawn(jax.tree.map(np.asarray, params), key),
        start_state if model_state is None else model_state,
    )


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
