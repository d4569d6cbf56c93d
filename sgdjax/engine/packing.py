"""A dense linear model as a CPU reads it best: rows in whole vectors, and weights along rows."""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdjax import optim
from sgdjax._pytree import PyTree
from sgdjax.engine.factory import MethodFactory
from sgdjax.problems import Problem
from sgdjax.problems.storage import widened

# These treat each weight on its own, and leave one with no gradient at zero.
_UNAFFECTED = optim.sgd, optim.momentum, optim.adagrad, optim.rmsprop, optim.adam, optax.sgd
_widened: weakref.WeakKeyDictionary[Problem, dict[int, jax.Array]] = weakref.WeakKeyDictionary()


def can_stay_packed(problem: Any, factory: MethodFactory, points: Mapping[str, np.ndarray]) -> bool:
    """Whether updating the packed parameters changes no result."""
    # An `eps` that rounds to zero would turn a weight with no gradient into 0 / 0.
    is_safe = np.all(points.get("eps", 1) >= jnp.finfo(jnp.result_type(float)).tiny)
    is_known = any(factory.optimizer is rule for rule in _UNAFFECTED)
    return bool(is_safe) and is_known and problem.penalty is None


def for_packed(problem: Any, shape: tuple[int, ...], width: int) -> Problem:
    """The problem with its regulariser on packed parameters, which had `shape` before."""

    def spread(weight: jax.Array) -> jax.Array:
        return packed(jnp.broadcast_to(weight, shape), width, 0) if jnp.ndim(weight) else weight

    l2, l1 = jax.tree.map(spread, (problem.l2, problem.l1))
    return dataclasses.replace(problem, l2=l2, l1=l1)


def widened_rows(problem: Any, width: int) -> jax.Array:
    """The features, with zeros up to `width`."""
    if width == problem.X.shape[1]:
        return problem.X
    known = _widened.setdefault(problem, {})
    if width not in known:
        known[width] = jax.device_put(widened(problem.X, width, problem.X.dtype))
    return known[width]


def packed(runs: PyTree, width: int, axis: int) -> PyTree:
    """Moves the features from `axis` to the end of every array that has them, and widens them."""
    return jax.tree.map(
        lambda leaf: padded(jnp.moveaxis(leaf, axis, -1), width) if leaf.ndim > axis else leaf, runs
    )


def unpacked(runs: PyTree, features: int, axis: int) -> PyTree:
    """Undoes `packed`."""
    return jax.tree.map(
        lambda leaf: jnp.moveaxis(leaf[..., :features], -1, axis) if leaf.ndim > axis else leaf,
        runs,
    )


def padded(array: jax.Array, multiple: int, axis: int = -1) -> jax.Array:
    """`array` with zeros at the end of `axis`, up to a multiple of `multiple`."""
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % multiple, 0
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths) if widths[axis][1] else array
