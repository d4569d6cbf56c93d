"""Loopless SVRG: each batch is corrected by the full gradient at a reference point."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdjax._arguments import number, whole_number
from sgdjax._pytree import PyTree, pytree
from sgdjax._vmap import largest_under_vmap
from sgdjax.estimators import rates
from sgdjax.estimators.base import BatchObjective, Estimate, mean_gradient
from sgdjax.estimators.rates import VarianceReduced
from sgdjax.problems import LinearProblem, Problem, SparseMatrix
from sgdjax.samplers import Batch, Sampler
from sgdjax.samplers.hashing import Stream, mix, stream

#: Enough rows to hide the loop's overhead in a refresh, and few enough to stay in cache.
_ROWS_AT_ONCE = 256
#: Beyond every step number, so that the refresh draws are independent of the samplers' draws.
_RUN_TAG = np.uint32(2**32 - 5)
#: The same for `svrg(seed=...)`. Stored checkpoints depend on this value.
_SEED_TAG = np.uint32(0x53565247)


class SvrgState(NamedTuple):
    """The reference point, the full gradient there, and the refresh probability times 2**31."""

    reference: PyTree
    full_grad: PyTree
    threshold: jax.Array


@pytree
class Svrg(VarianceReduced):
    """See `svrg`."""

    refresh_probability: Any = None
    seed: Any = None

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
        draw = self._random_words(objective).word(step) >> 1
        is_due = (step == 0) | (draw < state.threshold)
        # A sweep maps the state over step sizes too. Without the state in it, this test shows
        # `vmap` that a seed's runs refresh together, so that they share their pass over the data.
        may_be_due = (step == 0) | (draw < largest_under_vmap(state.threshold))

        def refresh(is_due: jax.Array, old: PyTree, params: PyTree, *rest: Any) -> PyTree:
            new = params, self._full_gradient(len(weights), params, *rest)
            return optax.tree.where(is_due, new, old)

        inputs = is_due, state[:2], params, problem, objective.model_state, objective.key
        share = len(weights) / problem.n
        reference, full_grad = _if_due(refresh, share, may_be_due, inputs, state[:2])
        (value, model_state), here = jax.value_and_grad(objective, has_aux=True)(params)
        there, _ = jax.grad(objective, has_aux=True)(reference)
        grad = jax.tree.map(lambda new, old, full: new - old + full, here, there, full_grad)
        extra = jnp.count_nonzero(weights) + jnp.where(is_due, problem.n, 0)
        state = SvrgState(reference, full_grad, state.threshold)
        return Estimate(value, grad, model_state, state, extra)

    def step_costs(self, sampler: Sampler) -> tuple[float, float]:
        batches = 2 * float(sampler.batch_size)
        return batches + sampler.n, batches + sampler.n * self._probability(sampler)

    def step_size(self, constants: Any, sampler: Sampler, tolerance: float | None = None) -> float:
        """`1 / (2 ES + 4 max_i n w_i L_i)`, whatever the tolerance."""
        return rates.svrg_step_size(constants, sampler)

    def contraction(self, constants: Any, sampler: Sampler) -> rates.Contraction:
        return rates.svrg_contraction(constants, sampler, self._probability(sampler))

    def _full_gradient(
        self, batch_size: int, params: PyTree, problem: Problem, model_state: PyTree, key: jax.Array
    ) -> PyTree:
        rows = jnp.arange(problem.n, dtype=jnp.int32)
        # Gathering the rows in chunks bounds the memory, but is slow unless all seeds share it.
        if self.seed is None and _is_small_and_dense(problem, params):
            batch = Batch(rows, jnp.full(problem.n, 1 / problem.n))
            whole = BatchObjective(problem, batch, problem.examples, model_state, key)
            return jax.grad(whole, has_aux=True)(params)[0]
        size = max(batch_size, _ROWS_AT_ONCE)
        return mean_gradient(problem, params, model_state, key, rows, size)

    def _probability(self, sampler: Sampler) -> float:
        return float(self.refresh_probability or sampler.batch_size / sampler.n)

    def _random_words(self, objective: BatchObjective) -> Stream:
        """A random integer for each step, which decides whether that step refreshes."""
        if self.seed is not None:
            return Stream(mix(jnp.asarray(self.seed, jnp.uint32)), jnp.asarray(_SEED_TAG))
        return stream(objective.key if objective.run_key is None else objective.run_key, _RUN_TAG)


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
    if refresh_probability is not None:
        refresh_probability = number("refresh_probability", refresh_probability)
        if not 2**-31 <= refresh_probability <= 1:
            raise ValueError(
                f"refresh_probability must lie between 2**-31 and 1, but got "
                f"{refresh_probability:g}. For a refresh every m steps on average, pass 1 / m."
            )
    if seed is not None and whole_number("seed", seed, minimum=0) >= 2**32:
        raise ValueError(f"seed must be below 2**32, but got {seed}.")
    return Svrg(refresh_probability, None if seed is None else np.uint32(seed))


def _is_small_and_dense(problem: Problem, params: PyTree) -> bool:
    """Whether a linear model's features, and a run's predictions, take a few megabytes at most."""
    if type(problem) is not LinearProblem or isinstance(problem.X, SparseMatrix):
        return False
    return problem.X.size <= 2**22 and problem.n * math.prod(params.shape[1:]) <= 2**16


def _if_due(
    function: Callable[..., PyTree], share: float, is_due: jax.Array, inputs: PyTree, old: PyTree
) -> PyTree:
    """`function(*inputs) if is_due else old`, where under `vmap` only the runs that are due pay.

    A vmapped `lax.cond` would call the function for every run at every step. `share` is a guess at
    the share of runs that are due at once. It affects only the speed.
    """

    def branch(is_due: jax.Array, inputs: PyTree, old: PyTree) -> PyTree:
        def chosen() -> PyTree:
            return jax.tree.map(functools.partial(jnp.where, is_due), function(*inputs), old)

        return jax.lax.cond(largest_under_vmap(is_due), chosen, lambda: old)

    def over_runs(size: int, is_mapped: Any, is_due: jax.Array, inputs: PyTree, old: PyTree) -> Any:
        def mapped(flag: bool, leaf: jax.Array) -> jax.Array:
            return leaf if flag else jnp.broadcast_to(leaf, (size, *leaf.shape))

        old = jax.tree.map(mapped, is_mapped[2], old)
        if is_mapped[0]:
            group = math.ceil(size * min(share, 1))
            new = _in_groups(function, group, is_due, inputs, is_mapped[1], old)
        else:
            # These runs are due together, as are a seed's runs at several step sizes.
            new = _if_due(_vmapped(function, is_mapped[1], size), share, is_due, inputs, old)
        return new, jax.tree.map(lambda _: True, new)

    sparing = jax.custom_batching.custom_vmap(branch)
    sparing.def_vmap(over_runs)
    # `custom_vmap` has no reverse-mode derivative, so derivatives go through `branch`, where all
    # runs pay whenever one is due.
    differentiable = jax.custom_jvp(sparing)
    differentiable.defjvp(functools.partial(jax.jvp, branch))
    return differentiable(is_due, inputs, old)


def _in_groups(
    function: Callable[..., PyTree],
    group: int,
    is_due: jax.Array,
    inputs: PyTree,
    is_mapped: PyTree,
    old: PyTree,
) -> PyTree:
    """Replaces the rows of `old` that are due by `function` of their inputs, `group` at a time."""

    def replace_group(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        waiting = carry[0]
        # A short group is filled with an index past the end, and those results are dropped.
        (runs,) = jnp.nonzero(waiting, size=group, fill_value=len(waiting))
        taken = jax.tree.map(
            lambda flag, leaf: leaf.at[runs].get(mode="clip") if flag else leaf, is_mapped, inputs
        )
        new = _vmapped(function, is_mapped, group)(*taken)
        return jax.tree.map(lambda x, rows: x.at[runs].set(rows, mode="drop"), carry, (False, new))

    def replace_all() -> PyTree:
        return jax.lax.while_loop(lambda carry: carry[0].any(), replace_group, (is_due, old))[1]

    # XLA hoists work out of a loop even if it runs zero times. For a lone run that is all of it.
    return jax.lax.cond(largest_under_vmap(is_due.any()), replace_all, lambda: old)


def _vmapped(function: Callable[..., PyTree], is_mapped: PyTree, size: int) -> Any:
    axes = jax.tree.map(lambda flag: 0 if flag else None, is_mapped)
    return jax.vmap(function, axes, axis_size=size)
