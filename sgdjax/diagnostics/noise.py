"""The size of the gradient's noise beside the gradient itself."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from sgdjax._arguments import whole_number
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree
from sgdjax.diagnostics.estimated import Estimated
from sgdjax.diagnostics.points import MODEL_BATCH_SIZE, Point, require_finite
from sgdjax.estimators.passes import mean_gradient
from sgdjax.problems import Problem
from sgdjax.results.intervals import margin

_SAMPLES = 8
#: Limits on the rows, and on the numbers in their gradients, that are held at once.
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 128, 2**22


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
    sample_size: int = 4096,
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
        sample_size: The most rows in each of eight independent samples.
        batch_size: Of the batches whose gradients are compared: by default 1, but 64 for a
            `from_model` problem. Pass the one that you train with if it takes batch statistics.
        seed: Chooses the rows, the dropout and a random start.

    Example:
        >>> import numpy as np, sgdjax as sj
        >>> problem = sj.problems.from_loss(lambda w, x: (w - x) ** 2, np.array([-2.0, 4.0]), 0.0)
        >>> sj.diagnostics.noise_scale(problem)
        estimated gradient noise scale: 9
    """
    sample_size = whole_number("sample_size", sample_size)
    point = Point.of(problem, params, model_state, seed)
    n, size = problem.n, _batch_size(problem, batch_size)
    count = max(min(sample_size, n) // size, 1)
    random, width = np.random.default_rng(seed), sum(x.size for x in jax.tree.leaves(point.params))
    at_once = max(1, min(_ROWS_AT_ONCE // size, _NUMBERS_AT_ONCE // width, count))
    means, squares = np.empty((_SAMPLES, width)), np.empty(_SAMPLES)
    for sample, key in enumerate(jax.random.split(jax.random.key(seed), _SAMPLES)):
        batches = random.choice(n, (count, size), replace=False).astype(np.int32)
        means[sample], squares[sample] = _moments(point, key, batches, at_once)
    require_finite(squares, "gradient")

    products = means @ means.T
    # Distinct rows vary less than independent ones.
    to_one_example = size * (n - 1) / (n - size) if size < n else 1.0

    def parts(kept: np.ndarray) -> tuple[float, float]:
        # The noise of independent samples cancels in their products, but not in their squares.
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
        return min(MODEL_BATCH_SIZE, most) if problem.mixes_examples else 1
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
    point: Point, key: jax.Array, batches: jax.Array, at_once: int
) -> tuple[jax.Array, jax.Array]:
    """The mean of the batches' gradients, and of their squared norms."""
    count, size = batches.shape

    def share(place: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows, batch_key = batches[jnp.minimum(place, count - 1)], jax.random.fold_in(key, place)
        gradient, _ = ravel_pytree(mean_gradient(*point, batch_key, rows, size))
        gradient = jnp.where(place < count, gradient, 0)
        return gradient / count, jnp.sum(jnp.square(gradient)) / count

    def add(totals: PyTree, first: jax.Array) -> tuple[PyTree, None]:
        shares = jax.vmap(share)(first + jnp.arange(at_once, dtype=jnp.int32))
        return jax.tree.map(lambda total, part: total + part.sum(axis=0), totals, shares), None

    zeros = jnp.zeros_like(ravel_pytree(point.params)[0]), jnp.zeros(())
    with full_precision():
        return jax.lax.scan(add, zeros, jnp.arange(0, count, at_once, dtype=jnp.int32))[0]
