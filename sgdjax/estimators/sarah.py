"""Loopless SARAH: the last estimate, moved by the change in a batch's gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree, pytree
from sgdjax.estimators import rates
from sgdjax.estimators.refreshes import Refreshing
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler


class SarahState(NamedTuple):
    """The last step's parameters and estimate, and the refresh probability times 2**31."""

    params: PyTree
    grad: PyTree
    threshold: jax.Array


@pytree
class Sarah(Refreshing):
    """See `sarah`."""

    def init(
        self, problem: Problem, sampler: Sampler, params: PyTree, key: jax.Array
    ) -> SarahState:
        self._require_fixed_losses(problem)
        return SarahState(params, jax.tree.map(jnp.zeros_like, params), self._threshold(sampler))

    def next_state(self, state: SarahState, params: PyTree, grad: PyTree) -> SarahState:
        return SarahState(params, grad, state.threshold)

    def extra_gradients(self, is_due: jax.Array, rows: jax.Array, n: int) -> jax.Array:
        # After a refresh the last point is `params`, so the batch's two gradients cancel.
        return jnp.where(is_due, n - rows, rows)

    def step_costs(self, sampler: Sampler) -> tuple[float, float]:
        chance, batches = self._probability(sampler), 2 * float(sampler.batch_size)
        return float(sampler.n), chance * sampler.n + (1 - chance) * batches

    def step_size(self, constants: Any, sampler: Sampler, tolerance: float | None = None) -> float:
        """`1 / (L + sqrt((1 - q) / q * sum_i w_i L_i^2))`, for the refresh probability q."""
        return rates.sarah_step_size(constants, sampler, self._probability(sampler))

    def _rows_between_refreshes(self, sampler: Sampler) -> Any:
        return sampler.n + sampler.batch_size


def sarah(refresh_probability: float | None = None, *, seed: int | None = None) -> Sarah:
    """Loopless SARAH (Nguyen et al., 2017), also known as PAGE (Li et al., 2021).

        estimate = last estimate + batch gradient at x - batch gradient at the last x

    That costs two gradients for each row drawn. The first step, and each later one with
    `refresh_probability`, takes the full gradient instead, which costs n.

    The estimate is biased, but its step size is safe whether or not the losses are convex.

    Args:
        refresh_probability: By default `batch_size / (n + batch_size)`.
        seed: Fixes the refresh steps, for all runs alike. By default each run draws its own.

    Example:
        >>> import sgdjax as sj
        >>> constants = sj.theory.constants(example_smoothness=[3, 3, 3, 3], smoothness=2)
        >>> round(1 / sj.estimators.sarah().step_size(constants, sj.samplers.single(4)))
        8
    """
    return Sarah.of(refresh_probability, seed)
