"""Loopless SVRG: batches are corrected by the full gradient at an earlier point, the anchor."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._arguments import number, whole_number
from sgdjax._pytree import PyTree, pytree
from sgdjax._vmap import largest_under_vmap
from sgdjax.estimators import rates
from sgdjax.estimators.base import BatchObjective, Estimate, mean_gradient
from sgdjax.estimators.rates import VarianceReduced
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler
from sgdjax.samplers.hashing import Stream, mix

#: Enough rows to hide the loop's overhead in a refresh, and few enough to stay in cache.
_ROWS_AT_ONCE = 256
#: Any fixed word: it keeps the coins apart from the samplers' streams.
_COINS = np.uint32(0x53565247)


class SvrgState(NamedTuple):
    """The anchor, the full gradient there, and the chance of a refresh times 2**31."""

    anchor: PyTree
    full_grad: PyTree
    threshold: jax.Array


@pytree
class Svrg(VarianceReduced):
    """See `svrg`."""

    refresh_probability: Any = None
    seed: Any = 0

    def init(self, problem: Problem, sampler: Sampler, params: PyTree, key: jax.Array) -> SvrgState:
        self._require_fixed_losses(problem)
        # From float32 in either case, so that x64 does not move the refreshes.
        if self.refresh_probability is None:
            threshold = jnp.asarray(sampler.batch_size, jnp.float32) * np.float32(2**31 / sampler.n)
        else:
            threshold = jnp.asarray(self.refresh_probability, jnp.float32) * np.float32(2**31)
        zeros = jax.tree.map(jnp.zeros_like, params)
        return SvrgState(zeros, zeros, threshold.astype(jnp.uint32))

    def estimate(
        self, objective: BatchObjective, params: PyTree, state: SvrgState, step: jax.Array
    ) -> Estimate:
        problem, weights = objective.problem, objective.batch.weights
        coin = Stream(mix(jnp.asarray(self.seed, jnp.uint32)), jnp.asarray(_COINS)).word(step) >> 1
        is_due = (step == 0) | (coin < state.threshold)

        def refreshed() -> SvrgState:
            rows, size = jnp.arange(problem.n, dtype=jnp.int32), max(len(weights), _ROWS_AT_ONCE)
            full = mean_gradient(problem, params, objective.model_state, objective.key, rows, size)
            fresh = SvrgState(params, full, state.threshold)
            return jax.tree.map(lambda new, old: jnp.where(is_due, new, old), fresh, state)

        state = jax.lax.cond(largest_under_vmap(is_due), refreshed, lambda: state)
        (value, model_state), here = jax.value_and_grad(objective, has_aux=True)(params)
        there, _ = jax.grad(objective, has_aux=True)(state.anchor)
        grad = jax.tree.map(lambda new, old, full: new - old + full, here, there, state.full_grad)
        extra = jnp.count_nonzero(weights) + jnp.where(is_due, problem.n, 0)
        return Estimate(value, grad, model_state, state, extra)

    def step_costs(self, sampler: Sampler) -> tuple[float, float]:
        batches = 2 * float(sampler.batch_size)
        return batches + sampler.n, batches + sampler.n * self._chance(sampler)

    def step_size(self, constants: Any, sampler: Sampler, tolerance: float | None = None) -> float:
        """`1 / (2 ES + 4 max_i n w_i L_i)`, whatever the tolerance."""
        return rates.svrg_step_size(constants, sampler)

    def contraction(self, constants: Any, sampler: Sampler) -> rates.Contraction:
        return rates.svrg_contraction(constants, sampler, self._chance(sampler))

    def work(self, constants: Any, sampler: Sampler, tolerance: float) -> float:
        steps = self._unrounded_iterations(constants, sampler, tolerance)
        refreshes = min(steps, 1) + max(steps - 1, 0) * self._chance(sampler)
        return 2 * float(sampler.batch_size) * steps + sampler.n * refreshes

    def _chance(self, sampler: Sampler) -> float:
        return float(self.refresh_probability or sampler.batch_size / sampler.n)


def svrg(refresh_probability: float | None = None, *, seed: int = 0) -> Svrg:
    """Loopless SVRG (Kovalev, Horvath and Richtarik, 2020), under any sampling.

        estimate = batch gradient at x - batch gradient at the anchor + full gradient at the anchor

    The first step, and each later one with `refresh_probability`, begins by moving the anchor to
    x, which costs a pass over the data. Every step also costs two gradients for each row drawn.

    All runs refresh at the same steps, whatever their seeds: vmapped runs would otherwise each
    pay for the others' passes. Intervals over seeds therefore leave out the luck of those steps.

    Args:
        refresh_probability: By default `batch_size / n`, which is once an epoch on average.
        seed: Chooses the steps at which the runs refresh.

    Example:
        >>> import sgdjax as sj
        >>> constants = sj.theory.constants(example_smoothness=[1, 2, 5], convex=True)
        >>> round(1 / sj.estimators.svrg().step_size(constants, sj.samplers.single(3)))
        30
    """
    if refresh_probability is not None:
        refresh_probability = number("refresh_probability", refresh_probability)
        if not 2**-31 <= refresh_probability <= 1:
            raise ValueError(
                f"refresh_probability must lie between 2**-31 and 1, but got "
                f"{refresh_probability:g}. For a refresh every m steps on average, pass 1 / m."
            )
    if whole_number("seed", seed, minimum=0) >= 2**32:
        raise ValueError(f"seed must be below 2**32, but got {seed}.")
    return Svrg(refresh_probability, np.uint32(seed))
