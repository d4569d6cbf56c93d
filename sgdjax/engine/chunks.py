"""A large batch's gradient, summed over chunks of rows that stay in a CPU's cache."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree, pytree, static
from sgdjax.estimators import BatchObjective, Estimate, Estimator, Minibatch
from sgdjax.problems import LinearProblem, Problem, SparseMatrix
from sgdjax.samplers import Batch


def is_plain_linear(problem: Problem, estimator: Estimator) -> bool:
    """Whether the gradient is a bare sum over dense rows, which can be taken in any grouping."""
    return (
        type(problem) is LinearProblem
        and not isinstance(problem.X, SparseMatrix)
        and type(estimator) is Minibatch
    )


@pytree
class Chunked(Minibatch):
    """Stands in for `Minibatch` where `is_plain_linear`."""

    rows: int = static()

    def estimate(
        self, objective: BatchObjective, params: PyTree, state: PyTree, step: jax.Array
    ) -> Estimate:
        def add(total: Any, batch: Batch) -> tuple[Any, None]:
            examples = objective.problem.take(batch.indices)
            part = dataclasses.replace(objective, batch=batch, examples=examples)
            value, grad, *_ = Minibatch.estimate(self, part, params, state, step)
            return (total[0] + value, total[1] + grad), None

        padding = 0, -len(objective.batch.indices) % self.rows
        chunks = Batch(*(jnp.pad(x, padding).reshape(-1, self.rows) for x in objective.batch))
        (value, grad), _ = jax.lax.scan(add, (jnp.zeros(()), jnp.zeros_like(params)), chunks)
        return Estimate(value, grad, objective.model_state, state)
