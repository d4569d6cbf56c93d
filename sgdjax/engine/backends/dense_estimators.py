"""`DenseCpu` for SAGA, SVRG and SARAH.

Each subtracts an old gradient of the batch from the new one. For a linear model that is a
difference of slopes, so the rows are multiplied only once.
"""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

from sgdjax._indexing import IN_BOUNDS, entry, with_entry
from sgdjax.engine.backends import linear
from sgdjax.engine.backends.base import Tile
from sgdjax.engine.backends.chunks import Chunk, Chunking
from sgdjax.engine.backends.dense_cpu import DenseCpu, SumsAt, is_uniform
from sgdjax.engine.backends.linear import Sums
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job
from sgdjax.engine.step import Carry, Method, State
from sgdjax.engine.workload import Workload
from sgdjax.estimators import Estimate
from sgdjax.estimators.saga import Saga, SagaState
from sgdjax.estimators.sarah import Sarah
from sgdjax.estimators.svrg import Svrg
from sgdjax.samplers import Batch
from sgdjax.samplers.uniform import Shuffle


@dataclasses.dataclass(frozen=True)
class DenseSaga(DenseCpu):
    """For rows of equal weight. The packed table is by seed, row and column."""

    estimators: ClassVar[tuple[type, ...]] = (Saga,)
    state_axes: ClassVar[Any] = SagaState(None, 0)  # type: ignore[arg-type]

    @classmethod
    def choose(cls, problem: Any, job: Job, workload: Workload, devices: Devices) -> Self | None:
        is_served = is_uniform(job.factory.sampler)
        return super().choose(problem, job, workload, devices) if is_served else None

    def pack(self, problem: Any, carry: Carry) -> Carry:
        table = carry.estimator_state.table.swapaxes(1, 2)
        packed = super().pack(problem, _with_table(carry, None))
        return _with_table(packed, table.reshape(*table.shape[:2], -1))

    def unpack(self, problem: Any, carry: Carry) -> Carry:
        table = carry.estimator_state.table
        table = table.reshape(*table.shape[:2], self.tiling.points, -1).swapaxes(1, 2)
        return _with_table(super().unpack(problem, _with_table(carry, None)), table)

    def _sums(self, sums_at: SumsAt, span: Any, carry: Carry, sampler: Any, step: Any) -> Any:
        """The gradient is a pair of sums of changes: over all draws, and over distinct rows."""
        may_repeat = type(sampler) is Shuffle and sampler.capacity > 1

        def one_pass(table: jax.Array, stores: Any = True) -> Any:
            def less_stored(slopes: jax.Array, chunk: Chunk, table: jax.Array) -> Any:
                rows = jnp.arange(len(table), dtype=jnp.int32)[:, None], chunk.indices
                stored, counts = table.at[rows].get(**IN_BOUNDS).swapaxes(1, 2), chunk.weights != 0
                if may_repeat:
                    # A row that an earlier chunk has stored changes by 0, and so needs no mask.
                    is_equal = chunk.indices[..., None] == chunk.indices[:, None]
                    counts &= ~(stores & jnp.tril(is_equal, -1).any(-1))
                # Each slope comes with the weight 1 / batch_size.
                changes = jnp.asarray(sampler.batch_size, float) * slopes - stored
                changes = barrier(jnp.where(counts[:, None], changes, 0))
                added = jnp.where(stores, changes.swapaxes(1, 2), 0)
                return changes, table.at[rows].add(added, **IN_BOUNDS)

            return sums_at(carry.params, span, less_stored, table)

        if not may_repeat:
            loss, change, table = one_pass(carry.estimator_state.table)
            return loss, (change, change), _with_table(carry, table)

        # A batch that spans two epochs can hold a row twice. A pass that stores nothing goes first.
        first = jnp.where(sampler.spans_epochs(step), jnp.int32(0), jnp.int32(1))

        def next_pass(number: jax.Array, before: Any) -> Any:
            loss, change, table = one_pass(before[2], stores=number == 1)
            return loss, (jnp.where(number == first, change, before[1][0]), change), table

        zeros = jnp.zeros_like(carry.params)
        start = jnp.zeros(zeros.shape[:2]), (zeros, zeros), carry.estimator_state.table
        loss, changes, table = jax.lax.fori_loop(first, jnp.int32(2), next_pass, start)
        return loss, changes, _with_table(carry, table)

    def _estimate(self, method: Method, state: State, sums: Sums, batch: Batch) -> Estimate:
        (table, mean), (drawn, distinct) = state.estimator_state, sums.gradient
        gradient = mean + drawn / jnp.asarray(method.sampler.batch_size, float)
        estimate = Sums(sums.loss, gradient, 1).estimate(method, state, None)
        return estimate._replace(state=SagaState(table, mean + distinct / method.problem.n))


@dataclasses.dataclass(frozen=True)
class DenseRefreshing(DenseCpu):
    """For SVRG and SARAH. A block is cut at its refreshes, so that the steps have no branch."""

    estimators: ClassVar[tuple[type, ...]] = (Svrg, Sarah)
    predictions: ClassVar[int] = 2

    @classmethod
    def choose(cls, problem: Any, job: Job, workload: Workload, devices: Devices) -> Self | None:
        # It refreshes seed by seed. Runs that often refresh together had better share the pass.
        is_apart = getattr(job.factory.estimator, "seed", None) is None
        is_rare = 8 * workload.capacity <= problem.n
        return super().choose(problem, job, workload, devices) if is_apart and is_rare else None

    def run_block(
        self,
        problem: Any,
        prepared: jax.Array,
        tile: Tile,
        carry: Carry,
        step: jax.Array,
        batches: Batch,
        count: jax.Array,
    ) -> tuple[Carry, jax.Array]:
        one_step = self._stepper(problem, prepared, tile, carry, step, batches)
        offsets = jnp.arange(len(batches.indices), dtype=jnp.int32)

        def tosses(key: jax.Array, point: dict[str, Any], threshold: jax.Array) -> jax.Array:
            estimator: Any = tile.factory.at(point)[0].estimator
            return estimator.is_due(key, step + offsets, threshold)

        over_runs = jax.vmap(jax.vmap(tosses, (None, 0, 0), 1), (0, None, 0), 1)
        is_due = over_runs(tile.keys, tile.points, carry.estimator_state.threshold)
        is_taken = (offsets < count)[:, None, None]
        has_refresh = barrier((is_due & is_taken).any(2))

        def refresh_and_run(runs: Any) -> Any:
            """Refreshes the first seed that waits, if any, and runs up to the next that does."""
            first, waits, carry = runs
            seed = jnp.argmax(entry(waits, first)).astype(jnp.int32)
            state = jax.lax.cond(
                entry(waits, first).any(),
                lambda: self._refreshed(problem, prepared, tile, carry, seed, is_due[first, seed]),
                lambda: carry.estimator_state,
            )
            waits = waits.at[first, seed].set(False)
            last = jnp.min(offsets, where=waits.any(1), initial=count)
            carry = carry._replace(estimator_state=state)
            return last, waits, jax.lax.fori_loop(first, last, one_step, carry)

        start = jnp.int32(0), has_refresh, carry
        _, _, carry = jax.lax.while_loop(lambda runs: runs[0] < count, refresh_and_run, start)
        rows = jnp.count_nonzero(batches.weights, axis=-1, keepdims=True)
        rows = jnp.full_like(rows, tile.factory.sampler.batch_size) if self.takes_any_size else rows
        estimator: Any = tile.factory.estimator
        extra = estimator.extra_gradients(is_due, rows, problem.n).astype(float)
        return carry, linear.work_in(tile, batches, count) + jnp.sum(extra, 0, where=is_taken)

    def _refreshed(
        self, problem: Any, rows: jax.Array, tile: Tile, carry: Carry, seed: Any, is_due: jax.Array
    ) -> Any:
        """The estimator's state after one seed has refreshed at the points that are due."""
        params, n = entry(carry.params, seed), problem.n
        chunking = Chunking.choose(1024, self.width, params.size // self.width, params.itemsize)
        whole = Batch(jnp.arange(n, dtype=jnp.int32)[None, None], jnp.full((1, 1, n), 1 / n))
        chunks = entry(chunking.cut(problem, whole), 0)
        loss, gradient, _ = chunking.sums(problem.prediction_loss, rows, chunks, params[None])

        def one_run(point: Any, is_due: jax.Array, params: jax.Array, sums: Sums, old: Any) -> Any:
            method = tile.factory.method(self._regularized_for(problem, carry), point)
            new = params, sums.estimate(method, State(params, *[None] * 5), None).grad
            return [jnp.where(is_due, *pair) for pair in zip(new, old, strict=True)]

        *held, threshold = state = carry.estimator_state
        sums = Sums(loss[0], gradient[0], jnp.ones(len(params)))
        new = jax.vmap(one_run)(tile.points, is_due, params, sums, entry(held, seed))
        return type(state)(*map(with_entry, held, (seed, seed), new), threshold)

    def _sums(self, sums_at: SumsAt, span: Any, carry: Carry, sampler: Any, step: Any) -> Any:
        def less_the_references(slopes: jax.Array, chunk: Chunk, _: None) -> Any:
            return barrier(jnp.subtract(*jnp.split(slopes, 2, axis=1))), None

        both = barrier(jnp.concatenate([carry.params, carry.estimator_state[0]], axis=1))
        loss, change, _ = sums_at(both, span, less_the_references)
        return loss[:, : self.tiling.points], change, carry

    def _estimate(self, method: Method, state: State, sums: Sums, batch: Batch) -> Estimate:
        reference, known, _ = state.estimator_state
        there = sums.weight * jax.grad(method.differentiated.regularizer)(reference)
        estimate = sums.estimate(method, state, None)
        estimator: Any = method.estimator
        grad = estimate.grad - there + known
        after = estimator.next_state(state.estimator_state, state.params, grad)
        return estimate._replace(grad=grad, state=after)


def _with_table(carry: Carry, table: Any) -> Carry:
    return carry._replace(estimator_state=carry.estimator_state._replace(table=table))
