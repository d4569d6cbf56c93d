"""The predictions of many linear models on rows that are mostly zeros, for records on a CPU."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._indexing import entry, lookup
from sgdjax.problems import LinearProblem, Problem, SparseMatrix
from sgdjax.problems.base import cached
from sgdjax.problems.storage import compressed

#: Rows are taken so many at a time, and so many entries of each. With fewer, LLVM uses no SIMD.
ROWS, _STRIP = 32, 16
# An entry then costs about as much as this many columns of a dense product.
_COST_OF_AN_ENTRY = 6


def is_sparse(problem: Any) -> bool:
    """Whether it is a linear model on data that `products` multiplies faster than a library."""
    if type(problem) is not LinearProblem:
        return False
    if isinstance(problem.X, SparseMatrix):
        return True
    sample = np.asarray(problem.X)[:: 1 + problem.n // 256]
    entries = np.count_nonzero(sample) / len(sample)
    return sample.shape[1] >= _COST_OF_AN_ENTRY * max(_STRIP, entries)


def by_length(problem: Any) -> Problem:
    """The problem with sparse rows, the shortest first, so that neighbours end together."""

    def ordered() -> Problem:
        X = problem.X
        X = X if isinstance(X, SparseMatrix) else SparseMatrix.from_scipy(compressed(np.asarray(X)))
        extents = np.asarray(X.extents)
        order = np.argsort(extents[:, 1] - extents[:, 0], kind="stable")
        examples = extents, problem.y, problem.sample_weight
        extents, y, weights = jax.tree.map(lambda leaf: np.asarray(leaf)[order], examples)
        X = dataclasses.replace(X, extents=extents)
        return jax.device_put(dataclasses.replace(problem, X=X, y=y, sample_weight=weights))

    return cached(problem, by_length, ordered)


def side_by_side(models: jax.Array, columns: int) -> jax.Array:
    """Weights by (model, feature, class) as a row for each feature, with zeros up to `columns`."""
    if models.ndim == 2:
        return jnp.pad(models.T, ((0, 0), (0, columns - len(models))))

    # XLA copies blocks several times as fast as it transposes and pads them in one loop.
    def place(index: jax.Array, rows: jax.Array) -> jax.Array:
        first = index * models.shape[2]
        return jax.lax.dynamic_update_slice_in_dim(rows, entry(models, index), first, axis=1)

    blank = jnp.zeros((models.shape[1], columns), models.dtype)
    return jax.lax.fori_loop(0, len(models), place, blank)


def products(X: SparseMatrix, extents: jax.Array, columns: jax.Array) -> jax.Array:
    """`X[rows] @ columns`, for the rows with these `extents`. It takes the longest row's time."""
    starts, stops = extents.T

    def add(strip: jax.Array, total: jax.Array) -> jax.Array:
        places = starts + strip * _STRIP + jnp.arange(_STRIP, dtype=starts.dtype)[:, None]
        is_entry = places < stops
        values, features = (
            lookup(x, jnp.where(is_entry, places, 0)) for x in (X.values, X.columns)
        )
        values, features = jax.lax.optimization_barrier((jnp.where(is_entry, values, 0), features))
        terms = (x[:, None] * lookup(columns, at) for x, at in zip(values, features, strict=True))
        return functools.reduce(jnp.add, terms, total)

    strips = -(jnp.min(starts - stops) // _STRIP)
    return jax.lax.fori_loop(jnp.int32(0), strips, add, jnp.zeros((len(starts), columns.shape[1])))
