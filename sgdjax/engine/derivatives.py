"""The gradient noise and the curvature at one point, for a sweep's metrics and `sj.diagnostics`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from sgdjax._pytree import PyTree
from sgdjax.engine.step import key_of
from sgdjax.estimators import mean_gradient
from sgdjax.problems import Problem

#: The batches that a model sees when batch statistics or dropout make their size matter.
MODEL_BATCH_SIZE = 64
#: This errs low by under 0.3% on 999 eigenvalues that are evenly spread from 0.
_LANCZOS_STEPS = 32


class Probe(NamedTuple):
    """A problem at one point. Its model is in training mode, and gradients are flat vectors."""

    problem: Problem
    params: PyTree
    model_state: PyTree

    @property
    def size(self) -> int:
        """The number of parameters."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.params))

    def gradient(self, key: jax.Array, rows: jax.Array, batch_size: int) -> jax.Array:
        """The objective's gradient over `rows`, which are read a batch at a time."""
        return ravel_pytree(mean_gradient(*self, key, rows, batch_size))[0]

    def hessian_times(
        self, key: jax.Array, rows: jax.Array, vector: jax.Array, batch_size: int
    ) -> jax.Array:
        """The derivative of `gradient` along `vector`."""
        flat, unravel = ravel_pytree(self.params)

        def gradient(flat: jax.Array) -> jax.Array:
            return self._replace(params=unravel(flat)).gradient(key, rows, batch_size)

        return jax.jvp(gradient, (flat,), (vector.astype(flat.dtype),))[1]

    def moments(
        self, key: jax.Array, batches: jax.Array, at_once: int
    ) -> tuple[jax.Array, jax.Array]:
        """The mean of the gradients of `batches`, and the mean of their squared norms."""
        count, size = batches.shape

        def share(place: jax.Array) -> tuple[jax.Array, jax.Array]:
            rows, batch_key = batches[jnp.minimum(place, count - 1)], jax.random.fold_in(key, place)
            gradient = jnp.where(place < count, self.gradient(batch_key, rows, size), 0)
            return gradient / count, jnp.sum(jnp.square(gradient)) / count

        def add(totals: PyTree, first: jax.Array) -> tuple[PyTree, None]:
            shares = jax.vmap(share)(first + jnp.arange(at_once, dtype=jnp.int32))
            return jax.tree.map(lambda total, part: total + part.sum(axis=0), totals, shares), None

        zeros = jnp.zeros_like(ravel_pytree(self.params)[0]), jnp.zeros(())
        return jax.lax.scan(add, zeros, jnp.arange(0, count, at_once, dtype=jnp.int32))[0]


def noise_scale(probe: Probe, batch_size: int, at_once: int) -> jax.Array:
    """`E|g_i - g|^2 / |g|^2` over all rows, with `at_once` of the gradients g_i held at a time."""
    n, size, rows = probe.problem.n, noise_batch_size(probe.problem), _all_rows(probe.problem)
    batches = rows[: n - n % size].reshape(-1, size)
    mean, square = probe.moments(key_of(1), batches, at_once)
    # The mean's own square would count its dropout as signal, so take it times a second draw.
    if size == 1 and probe.problem.mixes_examples:
        # The rows of a larger batch might share their draw.
        signal = mean @ probe.moments(key_of(2), batches, at_once)[0]
    else:
        signal = mean @ probe.gradient(key_of(2), rows, size if size > 1 else batch_size)
    variance = jnp.maximum(square - signal, 0) * to_one_example(n, size)
    return jnp.where(signal > 0, variance / signal, jnp.inf)


def top_curvature(probe: Probe, batch_size: int) -> jax.Array:
    """The Hessian's largest eigenvalue, from below, after a fixed number of Lanczos steps."""
    rows, count = _all_rows(probe.problem), min(_LANCZOS_STEPS, probe.size)

    def step(state: Lanczos, _: None) -> tuple[Lanczos, tuple[jax.Array, jax.Array]]:
        state, diagonal = state.step(lambda x: probe.hessian_times(key_of(1), rows, x, batch_size))
        return state, (diagonal, state.norm)

    start = Lanczos.at(jax.random.normal(key_of(2), (probe.size,)))
    _, (diagonal, norms) = jax.lax.scan(step, start, length=count)
    top = jax.scipy.linalg.eigh_tridiagonal(
        diagonal, norms[:-1], eigvals_only=True, select="i", select_range=(count - 1, count - 1)
    )
    return jnp.where(jnp.isfinite(norms).all(), top[0], jnp.nan)


class Lanczos(NamedTuple):
    """The Lanczos recurrence, in NumPy or JAX, which reduces a matrix to a tridiagonal one.

    Attributes:
        vector: The newest vector of the basis.
        previous: The one before it.
        norm: The off-diagonal entry between the two.
    """

    vector: Any
    previous: Any
    norm: Any

    @classmethod
    def at(cls, start: Any) -> "Lanczos":
        norm = (start @ start) ** 0.5
        return cls(start / norm, 0 * start, 0 * norm)

    def step(self, times: Callable[[Any], Any]) -> tuple["Lanczos", Any]:
        """The next state and diagonal entry, from one product with the matrix."""
        rest = times(self.vector) - self.norm * self.previous
        diagonal = rest @ self.vector
        rest = rest - diagonal * self.vector
        norm = (rest @ rest) ** 0.5
        # With nothing left, start again from this vector: zeros would add an eigenvalue of 0.
        is_spent = norm == 0
        following = (rest + is_spent * self.vector) / (norm + is_spent)
        return Lanczos(following, self.vector, norm), diagonal


def noise_batch_size(problem: Problem) -> int:
    """The size of the batches whose gradients are compared: 1, unless the model needs more."""
    return min(MODEL_BATCH_SIZE, max(problem.n // 2, 1)) if problem.needs_batches else 1


def to_one_example(n: int, size: int) -> float:
    """One example's variance, over that of a mean of `size` drawn without replacement from `n`."""
    return size * (n - 1) / (n - size) if size < n else 1.0


def _all_rows(problem: Problem) -> jax.Array:
    """Shuffled if the model takes batch statistics, since the data may be sorted."""
    rows = jnp.arange(problem.n, dtype=jnp.int32)
    return jax.random.permutation(key_of(0), rows) if problem.mixes_examples else rows
