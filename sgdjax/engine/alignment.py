"""Adds features of zeros, so that a CPU works through each row in whole vectors."""

import dataclasses
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdjax import optim
from sgdjax._pytree import PyTree
from sgdjax.engine.chunks import is_plain_linear
from sgdjax.engine.recipe import Recipe
from sgdjax.problems import Problem

# These leave a weight with no gradient at zero, and no step of theirs depends on the width.
_UNAFFECTED = optim.sgd, optim.momentum, optim.adagrad, optim.rmsprop, optim.adam, optax.sgd
_widened: weakref.WeakKeyDictionary[Problem, dict[int, Problem]] = weakref.WeakKeyDictionary()


def can_widen(problem: Any, recipe: Recipe) -> bool:
    """Whether more features of zeros would change no result."""
    return (
        is_plain_linear(problem, recipe.estimator)
        and not problem.prediction_loss.multiclass
        and problem.penalty is None
        and any(recipe.optimizer is rule for rule in _UNAFFECTED)
    )


def widened(problem: Any, zeros: int) -> Problem:
    """The problem with `zeros` more features, for taking steps but not for starting runs."""
    if not zeros:
        return problem
    known = _widened.setdefault(problem, {})
    if zeros not in known:
        fields = {name: getattr(problem, name) for name in ("X", "l2", "l1")}
        wider = {
            name: jax.device_put(np.pad(array, _at_the_end(array, zeros)))
            for name, array in fields.items()
            if np.ndim(array)
        }
        known[zeros] = dataclasses.replace(problem, **wider)
    return known[zeros]


def with_zeros(runs: PyTree, zeros: int, leading_axes: int) -> PyTree:
    """Adds `zeros` features to every array that has them, or takes some off if it is negative."""

    def resized(leaf: jax.Array) -> jax.Array:
        if leaf.ndim == leading_axes or not zeros:
            return leaf
        return jnp.pad(leaf, _at_the_end(leaf, zeros)) if zeros > 0 else leaf[..., :zeros]

    return jax.tree.map(resized, runs)


def _at_the_end(array: Any, count: int) -> list[tuple[int, int]]:
    return [(0, 0)] * (array.ndim - 1) + [(0, count)]
