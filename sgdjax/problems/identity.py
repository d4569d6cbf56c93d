"""What tells one problem from another: its data, and what it computes from them."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp

from sgdjax._fingerprint import fingerprint, trace_fingerprint
from sgdjax.problems.base import Problem

_data_fingerprints: weakref.WeakKeyDictionary[Problem, str] = weakref.WeakKeyDictionary()


def problem_fingerprint(problem: Problem) -> str:
    """A hash of the data and of the objective's trace, which follows any variable that it reads."""
    return f"{data_fingerprint(problem)}-{trace_fingerprint(_start_and_gradient, problem)}"


def data_fingerprint(problem: Problem) -> str:
    """A hash of the problem's arrays alone. It is the same under every version of JAX."""
    if problem not in _data_fingerprints:
        _data_fingerprints[problem] = fingerprint(jax.tree.leaves(problem))
    return _data_fingerprints[problem]


def _start_and_gradient(problem: Problem) -> Any:
    key = jax.random.key(0)
    params, state = problem.initial(key)
    examples = problem.take(jnp.zeros(7, jnp.int32))

    def objective(params: Any) -> jax.Array:
        losses, _ = problem.losses(params, state, examples, key, False)
        return losses.sum() + problem.regularizer(params)

    return params, jax.value_and_grad(objective)(params)
