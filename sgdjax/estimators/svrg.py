"""Loopless SVRG: each batch is corrected by the full gradient at a reference point."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree, pytree
from sgdjax.estimators import rates
from sgdjax.estimators.rates import VarianceReduced
from sgdjax.estimators.refreshes import Refreshing
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler


class SvrgState(NamedTuple):
    """The reference point, the full gradient there, and the refresh probability times 2**31."""

    reference: PyTree
    full_grad: PyTree
    threshold: jax.Array


@pytree
class Svrg(Refreshing, VarianceReduced):
    """See `svrg`."""

    def init(self, problem: Problem, sampler: Sampler, params: PyTree, key: jax.Array) -> SvrgState:
        self._require_fixed_losses(problem)
        zeros = jax.tree.map(jnp.zeros_like, params)
        return SvrgState(zeros, zeros, self._threshold(sampler))

    def extra_gradients(self, is_due: jax.Array, rows: jax.Array, n: int) -> jax.Array:
        return rows + jnp.where(is_due, n, 0)

    def step_costs(self, sampler: Sampler) -> tuple[float, float]:
        batches = 2 * float(sampler.batch_size)
        return batches + sampler.n, batches + sampler.n * self._probability(sampler)

    def step_size(self, constants: Any, sampler: Sampler, tolerance: float | None = None) -> float:
        """`1 / (2 ES + 4 max_i n w_i L_i)`, whatever the tolerance."""
        return rates.svrg_step_size(constants, sampler)

    def contraction(self, constants: Any, sampler: Sampler) -> rates.Contraction:
        return rates.svrg_contraction(constants, sampler, self._probability(sampler))

    def _rows_between_refreshes(self, sampler: Sampler) -> int:
        return sampler.n


def svrg(refresh_probability: float | None = None, *, seed: int | None = None) -> Svrg:
    """Loopless SVRG (Kovalev, Horvath and Richtarik, 2020), under any sampling.

        estimate = batch gradient at x - batch gradient at r + full gradient at r

    The first step, and each later one with `refresh_probability`, begins with a refresh: it moves
    the reference point r to x, which costs a pass over the data. Every step also costs two
    gradients for each row drawn.

    Args:
        refresh_probability: By default `batch_size / n`, which is once an epoch on average.
        seed: Fixes the refresh steps, for all runs alike. Intervals over seeds then describe that
            one sequence of refreshes. By default each run draws its own.

    Example:
        >>> import sgdjax as sj
        >>> constants = sj.theory.constants(example_smoothness=[1, 2, 5], convex=True)
        >>> round(1 / sj.estimators.svrg().step_size(constants, sj.samplers.single(3)))
        30
    """
    return Svrg.of(refresh_probability, seed)
