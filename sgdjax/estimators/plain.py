"""The gradient of the batch's objective."""

from typing import Any

import jax

import sgdjax
from sgdjax._pytree import PyTree, pytree
from sgdjax.estimators.base import BatchObjective, Estimate, Estimator
from sgdjax.samplers import Sampler


@pytree
class Minibatch(Estimator):
    """See `minibatch`."""

    def estimate(
        self, objective: BatchObjective, params: PyTree, state: PyTree, step: jax.Array
    ) -> Estimate:
        (value, model_state), grad = jax.value_and_grad(objective, has_aux=True)(params)
        return Estimate(value, grad, model_state, state)

    def step_size(self, constants: Any, sampler: Sampler, tolerance: float | None = None) -> float:
        return sgdjax.theory.step_size(constants, sampler, tolerance)


def minibatch() -> Minibatch:
    """Estimates the gradient by `jax.grad` of the batch's objective. It keeps no state."""
    return Minibatch()
