"""What tells one problem from another: its data, and what it computes from them."""

from typing import Any

import jax
import jax.numpy as jnp

from sgdjax._traces.fingerprints import fingerprint, trace_fingerprint
from sgdjax.problems.base import Problem, cached
from sgdjax.problems.inputs import GROUPABLE_SIZE


def problem_fingerprint(problem: Problem) -> str:
    """A hash of the data and of the objective's trace, which follows any variable that it reads."""
    return f"{data_fingerprint(problem)}-{trace_fingerprint(_start_and_gradient, problem)}"


def data_fingerprint(problem: Problem) -> str:
    """A hash of the problem's arrays alone. It is the same under every version of JAX."""
    return cached(problem, "fingerprint", lambda: fingerprint(jax.tree.leaves(problem)))


def _start_and_gradient(problem: Problem) -> Any:
    key = jax.random.key(0)
    params, state = problem.initial(key)
    examples = problem.take(jnp.zeros(GROUPABLE_SIZE, jnp.int32))

    def objective(params: Any, train: bool) -> jax.Array:
        losses, _ = problem.losses(params, state, examples, key, train)
        return losses.sum() + problem.regularizer(params)

    values = jax.value_and_grad(objective)(params, False), objective(params, True)
    return params, state, *values, problem.prox(params, 1.0)
