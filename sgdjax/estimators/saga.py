"""SAGA: batches are corrected by a table of the last gradient seen of each example."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from sgdjax._indexing import IN_BOUNDS
from sgdjax._pytree import PyTree, pytree
from sgdjax.estimators import rates
from sgdjax.estimators.base import BatchObjective, Estimate
from sgdjax.estimators.rates import VarianceReduced
from sgdjax.problems import LinearProblem, Problem
from sgdjax.samplers import Batch, Sampler

_DROPPING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


class SagaState(NamedTuple):
    """What SAGA remembers.

    Attributes:
        table: A row for each example: its flat gradient or, for a linear model, the slopes of
            its loss in its predictions.
        mean: The mean of the gradients that the table stands for, shaped like the parameters.
    """

    table: jax.Array
    mean: PyTree


@pytree
class Saga(VarianceReduced):
    """See `saga`."""

    def init(self, problem: Problem, sampler: Sampler, params: PyTree, key: jax.Array) -> SagaState:
        self._require_fixed_losses(problem)
        if isinstance(problem, LinearProblem):
            width = math.prod(params.shape[1:])
        else:
            width = sum(leaf.size for leaf in jax.tree.leaves(params))
        return SagaState(jnp.zeros((problem.n, width)), jax.tree.map(jnp.zeros_like, params))

    def estimate(
        self, objective: BatchObjective, params: PyTree, state: SagaState, step: jax.Array
    ) -> Estimate:
        problem, batch = objective.problem, objective.batch
        if isinstance(problem, LinearProblem):
            gradients = _as_slopes(problem, objective.examples, params)
        else:
            gradients = _in_full(objective, params)
        table, changes, is_stored = _store(state.table, batch, gradients.entries)
        share = is_stored.astype(float) / problem.n
        mean = _sum(state.mean, gradients.total(share[:, None] * changes))
        # Starting from the new mean, rather than the old, lets it be updated in place.
        correction = gradients.total((batch.weights - share)[:, None] * changes)
        value, model_state = objective(params)
        grad = _sum(mean, correction, gradients.outside)
        return Estimate(value, grad, model_state, SagaState(table, mean))

    def step_size(self, constants: Any, sampler: Sampler, tolerance: float | None = None) -> float:
        """`1 / max(4 ES, max_i 4 n w_i L_i + mu / P(i is drawn))`, whatever the tolerance."""
        return rates.saga_step_size(constants, sampler)

    def contraction(self, constants: Any, sampler: Sampler) -> rates.Contraction:
        return rates.saga_contraction(constants, sampler)


def saga() -> Saga:
    """SAGA (Defazio, Bach and Lacoste-Julien, 2014), under any sampling.

        estimate = sum over the batch of weight_i * (gradient_i - table_i) + mean of the table

    Each row drawn then replaces its entry in the table. The table starts at zero, so there is no
    first pass, and a step costs one gradient for each row drawn.

    A linear model keeps one number for each example and output, and its regulariser's gradient is
    added exactly. Any other problem keeps a whole gradient for each example.

    Example:
        >>> import sgdjax as sj
        >>> constants = sj.theory.constants(
        ...     example_smoothness=[1, 2, 5], strong_convexity=1, convex=True
        ... )
        >>> round(1 / sj.estimators.saga().step_size(constants, sj.samplers.single(3)))
        23
    """
    return Saga()


class _Gradients(NamedTuple):
    """A batch's gradients, in the form that the table keeps.

    Attributes:
        entries: A row for each example in the batch.
        total: The linear map from such rows to the sum of the gradients that they stand for.
        outside: The part of the objective's gradient that the table leaves out.
    """

    entries: jax.Array
    total: Callable[[jax.Array], PyTree]
    outside: PyTree


def _as_slopes(problem: LinearProblem, examples: PyTree, params: jax.Array) -> _Gradients:
    rows, y, sample_weight = examples
    predictions, transpose = jax.vjp(lambda w: problem.predictions(rows, w), params)
    slopes = jax.grad(lambda z: problem.weighted_losses(z, y, sample_weight).sum())(predictions)
    return _Gradients(
        slopes.reshape(len(y), -1),
        lambda entries: transpose(entries.reshape(slopes.shape))[0],
        jax.grad(problem.regularizer)(params),
    )


def _in_full(objective: BatchObjective, params: PyTree) -> _Gradients:
    _, unravel = ravel_pytree(params)
    return _Gradients(
        jax.vmap(lambda tree: ravel_pytree(tree)[0])(objective.example_gradients(params)),
        lambda entries: unravel(entries.sum(axis=0)),
        jax.tree.map(jnp.zeros_like, params),
    )


def _store(
    table: jax.Array, batch: Batch, entries: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Stores a batch's entries in the table.

    Returns:
        The new table; each entry less the old one; and which entries were stored, which is one for
        each distinct row drawn.
    """
    indices, is_drawn = batch.indices, batch.weights != 0
    changes = jnp.where(is_drawn[:, None], entries - table.at[indices].get(**IN_BOUNDS), 0)
    # XLA compiles a small CPU loop as one function, but not if it gathers from two large arrays in
    # parallel. This barrier puts the table's gather after the data's: steps are three times faster.
    changes = jax.lax.optimization_barrier(changes)
    if len(indices) == 1:
        return table.at[indices].add(changes, **IN_BOUNDS), changes, is_drawn
    # A row can be drawn twice, and must be stored once. Each draw writes its position into the row
    # that it is about to replace. The position that survives wins, with no sort or second table.
    places = jnp.arange(len(indices), dtype=table.dtype)
    targets = jnp.where(is_drawn, indices, len(table))
    # A dependence on the gather above stops XLA from copying the table. Only diverged runs see NaN.
    claims = jnp.where(jnp.isnan(changes[:, 0]), changes[:, 0], places)
    table = table.at[targets, 0].set(claims, **_DROPPING)
    is_stored = is_drawn & (table.at[indices, 0].get(**IN_BOUNDS) == places)
    targets = jnp.where(is_stored, indices, len(table))
    return table.at[targets].set(entries, **_DROPPING), changes, is_stored


def _sum(*trees: PyTree) -> PyTree:
    return jax.tree.map(lambda first, *rest: sum(rest, first), *trees)
