"""A gradient over many rows, in the memory of one batch."""

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree
from sgdjax.estimators.base import BatchObjective
from sgdjax.problems import Problem
from sgdjax.samplers import Batch


def mean_gradient(
    problem: Problem,
    params: PyTree,
    model_state: PyTree,
    key: jax.Array,
    rows: jax.Array,
    batch_size: int,
) -> PyTree:
    """The gradient of the mean training loss over `rows`, plus the regulariser.

    The last batch is filled with rows from the first, at weight 0, so that a model's batch
    statistics see only distinct, real examples.
    """
    count, size = len(rows), min(batch_size, len(rows))

    def add(total: PyTree, first: jax.Array) -> tuple[PyTree, None]:
        places = first + jnp.arange(size, dtype=jnp.int32)
        is_new = places < count
        indices = rows[jnp.where(is_new, places, places - count)]
        batch, batch_key = (
            Batch(indices, is_new.astype(float) / count),
            jax.random.fold_in(key, first),
        )
        objective = BatchObjective(problem, batch, problem.take(indices), model_state, batch_key)
        grad, _ = jax.grad(objective, has_aux=True)(params)
        return jax.tree.map(jnp.add, total, grad), None

    firsts = jnp.arange(0, count, size, dtype=jnp.int32)
    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), firsts)[0]
