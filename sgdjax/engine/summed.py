"""A step from sums over the batch, which the paths for dense linear models take their own way."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree, pytree
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.step import Carry, State
from sgdjax.estimators import BatchObjective, Estimate, Estimator, Minibatch
from sgdjax.problems import LinearProblem, Problem, SparseMatrix
from sgdjax.samplers import Batch


def is_plain_linear(problem: Problem, estimator: Estimator) -> bool:
    """Whether the gradient is a bare sum over dense rows, which can be taken in any grouping."""
    return (
        type(problem) is LinearProblem
        and not isinstance(problem.X, SparseMatrix)
        and problem.y.ndim == 1
        and type(estimator) is Minibatch
    )


def targets_and_weights(problem: Problem, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """What each example's loss needs beside its prediction, and what it counts for in the sums."""
    _, targets, sample_weight = problem.take(batch.indices)
    return targets, batch.weights if sample_weight is None else batch.weights * sample_weight


@pytree
class Summed(Estimator):
    """Stands in for `Minibatch` where `is_plain_linear`.

    Attributes:
        loss: The sum of the batch's weighted losses.
        gradient: Of that sum.
        weight: The sum of the batch's weights, which multiplies the regulariser.
    """

    loss: Any
    gradient: Any
    weight: Any

    def estimate(
        self, objective: BatchObjective, params: PyTree, state: PyTree, step: jax.Array
    ) -> Estimate:
        penalty, slope = jax.value_and_grad(objective.problem.regularizer)(params)
        value, gradient = self.loss + self.weight * penalty, self.gradient + self.weight * slope
        return Estimate(value, gradient, None, state)

    def step(
        self,
        problem: Problem,
        factory: MethodFactory,
        point: dict[str, Any],
        carry: Carry,
        batch: Batch,
    ) -> Carry:
        """One run after a step on the batch that was summed."""
        method = dataclasses.replace(factory, estimator=self).method(problem, point)
        # A linear model has no randomness of its own, so it needs no key and no step number.
        state = State(*carry, jax.random.key(0), jnp.int32(0))
        return Carry.of(method.step_on(state, batch)[0])
