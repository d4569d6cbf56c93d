"""What SVRG and SARAH share: at random steps, a run takes the gradient over all the data."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdjax._arguments import is_traced, number, whole_number
from sgdjax._pytree import PyTree, pytree
from sgdjax._vmap import largest_under_vmap
from sgdjax.estimators.base import BatchObjective, Estimate, Estimator, mean_gradient
from sgdjax.problems import LinearProblem, Problem, SparseMatrix
from sgdjax.samplers import Batch, Sampler
from sgdjax.samplers.hashing import Stream, mix, stream

#: Enough rows to hide the loop's overhead in a refresh, and few enough to stay in cache.
_ROWS_AT_ONCE = 256
#: Beyond every step number, so that the refresh draws are independent of the samplers' draws.
_RUN_TAG = np.uint32(2**32 - 5)
#: The same for `svrg(seed=...)`. Stored checkpoints depend on this value.
_SEED_TAG = np.uint32(0x53565247)


@pytree
class Refreshing(Estimator):
    """An estimator that *refreshes* at its first step, and at each later one by the toss of a coin.

    Attributes:
        refresh_probability: The coin's, or None for the subclass's default.
        seed: Fixes the tosses for all runs alike. With None, each run has its own.
    """

    refresh_probability: Any = None
    seed: Any = None

    @classmethod
    def of(cls, probability: Any, seed: int | None) -> Self:
        """The estimator, once its settings are checked."""
        if not (probability is None or is_traced(probability)):
            probability = number("refresh_probability", probability)
            if not 2**-31 <= probability <= 1:
                raise ValueError(
                    f"refresh_probability must lie between 2**-31 and 1, but got "
                    f"{probability:g}. For a refresh every m steps on average, pass 1 / m."
                )
        if seed is not None and whole_number("seed", seed, minimum=0) >= 2**32:
            raise ValueError(f"seed must be below 2**32, but got {seed}.")
        return cls(probability, None if seed is None else np.uint32(seed))

    def estimate(
        self, objective: BatchObjective, params: PyTree, state: Any, step: jax.Array
    ) -> Estimate:
        # The state holds a reference point, the gradient known there, and the coin's threshold.
        is_due, (reference, known) = self._refreshed(objective, params, step, state[2], state[:2])
        (value, model_state), here = jax.value_and_grad(objective, has_aux=True)(params)
        there, _ = jax.grad(objective, has_aux=True)(reference)
        grad = jax.tree.map(lambda new, old, rest: new - old + rest, here, there, known)
        rows = jnp.count_nonzero(objective.batch.weights)
        extra = self.extra_gradients(is_due, rows, objective.problem.n)
        state = self.next_state(type(state)(reference, known, state.threshold), params, grad)
        return Estimate(value, grad, model_state, state, extra)

    def is_due(self, run_key: jax.Array, step: jax.Array, threshold: jax.Array) -> jax.Array:
        """Whether a run refreshes at this step."""
        if self.seed is None:
            random = stream(run_key, _RUN_TAG)
        else:
            random = Stream(mix(jnp.asarray(self.seed, jnp.uint32)), jnp.asarray(_SEED_TAG))
        return (step == 0) | (random.word(step) >> 1 < threshold)

    def next_state(self, state: Any, params: PyTree, grad: PyTree) -> Any:
        """The state after a step from `params`, where the estimate was `grad`."""
        return state

    @abc.abstractmethod
    def extra_gradients(self, is_due: jax.Array, rows: jax.Array, n: int) -> jax.Array:
        """What a step on so many rows costs, beyond one pass over them."""

    @abc.abstractmethod
    def _rows_between_refreshes(self, sampler: Sampler) -> Any:
        """The mean number of rows drawn from one refresh to the next, by default."""

    def _probability(self, sampler: Sampler) -> float:
        rows = self._rows_between_refreshes(sampler)
        return float(self.refresh_probability or sampler.batch_size / rows)

    def _threshold(self, sampler: Sampler) -> jax.Array:
        """The probability times 2**31. It is found in float32, so that x64 moves no refresh."""
        share, whole = self.refresh_probability, 1
        if share is None:
            share, whole = sampler.batch_size, self._rows_between_refreshes(sampler)
        scale = jnp.asarray(2.0**31 / whole, jnp.float32)
        return (jnp.asarray(share, jnp.float32) * scale).astype(jnp.uint32)

    def _refreshed(
        self,
        objective: BatchObjective,
        params: PyTree,
        step: jax.Array,
        threshold: jax.Array,
        old: tuple[PyTree, PyTree],
    ) -> tuple[jax.Array, tuple[PyTree, PyTree]]:
        """Whether this step refreshes; and `params` and the full gradient if so, or else `old`."""
        problem, capacity = objective.problem, len(objective.batch.weights)
        run_key = objective.key if objective.run_key is None else objective.run_key
        is_due = self.is_due(run_key, step, threshold)
        # A sweep maps the state over step sizes too. Without the state in it, this test shows
        # `vmap` that a seed's runs refresh together, so that they share their pass over the data.
        may_be_due = self.is_due(run_key, step, largest_under_vmap(threshold))

        def refresh(is_due: jax.Array, old: PyTree, params: PyTree, *rest: Any) -> PyTree:
            new = params, self._full_gradient(capacity, params, *rest)
            return optax.tree.where(is_due, new, old)

        inputs = is_due, old, params, problem, objective.model_state, objective.key
        return is_due, _if_due(refresh, capacity / problem.n, may_be_due, inputs, old)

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
