"""The gradient of the batch's objective."""

from collections.abc import Callable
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

    def iterations(self, constants: Any, sampler: Sampler, tolerance: float) -> int:
        return sgdjax.theory.iterations(constants, sampler, tolerance)

    def work(self, constants: Any, sampler: Sampler, tolerance: float) -> float:
        return sgdjax.theory.work(constants, sampler, tolerance)

    def optimal_batch_size(
        self, constants: Any, sampler_factory: Callable[[int, int], Sampler], tolerance: float
    ) -> int:
        return sgdjax.theory.optimal_batch_size(constants, sampler_factory, tolerance)


def minibatch() -> Minibatch:
    """The gradient of the batch's objective, which is the default. It keeps no state.

        estimate = sum over the batch of weight_i * gradient_i

    Its step sizes are those of Gower et al. (2019), "SGD: General Analysis and Improved Rates".

    Example:
        >>> import sgdjax as sj
        >>> sj.estimators.minibatch().step_costs(sj.samplers.nice(100, 8))
        (8.0, 8.0)
    """
    return Minibatch()
