"""The backend for dense linear models on a CPU, in the shapes that XLA vectorises best.

The loss and the update are traced from the usual code; `chunks.py` adds only the chain rule. The
tile rules were measured with 16 floats to a SIMD vector and 48 KB of L1 cache.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

from sgdjax import _xla
from sgdjax._indexing import entry, lookup
from sgdjax._pytree import PyTree
from sgdjax._traces.freshness import is_library_code, remembered
from sgdjax.engine.backends import linear
from sgdjax.engine.backends.base import (
    FUSES_LOOPS,
    SMALL_LOOP_PASSES,
    Backend,
    Tile,
    Tiling,
    small_loop_options,
)
from sgdjax.engine.backends.chunks import LIBRARY_ROWS, SMALL_COLUMNS, Chunking, in_use, padded
from sgdjax.engine.backends.linear import Sums
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job
from sgdjax.engine.step import Carry, Method, State
from sgdjax.engine.workload import Workload, clip, even_part, power_of_two
from sgdjax.estimators import Estimate, Minibatch
from sgdjax.samplers import Batch, Sampler
from sgdjax.samplers.base import FixedSize
from sgdjax.samplers.uniform import Uniform, takes_all

# Padding multiplies the work on rows of up to this many features.
_NARROW = 6
# The rows in a chunk and in a block of the loop that serves all batch sizes.
_SHARED_CHUNK, _SHARED_BLOCK = 8, (1024, 8192)
# A loop for one batch size repays its compiling once it saves this many multiplications.
_WORTH_A_LOOP = 2e9
# Drawing a row takes about as long as this many multiplications.
_DRAW = 16
#: `Chunking.sums`, from its argument `params` on.
SumsAt = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class DenseCpu(Backend):
    """See the module. Its subclasses serve other estimators than the minibatch.

    Attributes:
        width: The number of features that rows are padded to.
        chunking: How a batch is summed.
        gathers_block: Whether the rows of a whole block are gathered before its first step.
        stays_packed: Whether the update, too, works on packed parameters.
        skips_padding: Whether a batch may end in whole chunks of padding, which are skipped.
        takes_any_size: Whether the number of chunks in a batch is known only at run time, so that
            one loop serves all batch sizes. `tiling.block` then counts chunks, and not steps.
    """

    width: int
    chunking: Chunking
    gathers_block: bool
    stays_packed: bool
    skips_padding: bool
    takes_any_size: bool

    estimators: ClassVar[tuple[type, ...]] = (Minibatch,)
    #: At how many sets of parameters a run predicts its batch.
    predictions: ClassVar[int] = 1
    #: The axis of the points in the estimator's packed state, as `vmap` takes it.
    state_axes: ClassVar[Any] = 0

    @classmethod
    def choose(cls, problem: Any, job: Job, workload: Workload, devices: Devices) -> Self | None:
        if not (devices.is_cpu and linear.is_dense_linear(problem, job, workload, cls.estimators)):
            return None
        if takes_all(sampler := job.factory.sampler):
            return None  # The full batch gathers no rows, so there is nothing to gain.
        features, width = problem.X.shape[1], _padded_width(problem, devices)
        key = cls, job.fingerprint, width
        stays_packed = remembered(key, lambda: _can_stay_packed(problem, job, width))
        if workload.table and not stays_packed:
            return None  # An estimator's state is only ever packed.
        for_a_run = cls.predictions * workload.model // features
        shared_rows = power_of_two(clip(problem.n / 2, *_SHARED_BLOCK))
        takes_any_size = stays_packed and _can_share_a_loop(
            job, workload, width * for_a_run, shared_rows
        )
        if takes_any_size:
            workload = workload._replace(capacity=_SHARED_CHUNK, steps=0)
        capacity = workload.capacity
        # Narrow rows gain only in the shapes that the general step is slow on.
        is_fast_anyway = capacity * workload.points <= 8 or (capacity >= 32 and workload.points > 4)
        if features <= _NARROW and is_fast_anyway and not (workload.table or takes_any_size):
            return None
        # A library's products win only on many rows that are not short.
        is_small = capacity < LIBRARY_ROWS or features <= 48
        tiling = Tiling.largest(workload, devices, SMALL_COLUMNS // for_a_run if is_small else 64)
        columns = tiling.points * for_a_run
        chunking, seeds = _chunking(workload, devices, width, columns)
        # Casting int8 rows is worth doing once for several columns. It also slows a gather that
        # waits for memory, so that is done first, for a whole block.
        is_int8 = problem.X.dtype == jnp.int8
        gathers_block = is_int8 and seeds * capacity * width <= 2**17 and not takes_any_size
        tiling = tiling.for_cpu(workload, devices, seeds, 2**17 / width if gathers_block else 2048)
        if takes_any_size:
            tiling = dataclasses.replace(tiling, block=shared_rows // capacity)
        is_fixed_size = isinstance(sampler, FixedSize) and not sampler.is_padded
        return cls(
            dataclasses.replace(tiling, is_serial=True),
            width,
            dataclasses.replace(chunking, copies_rows=is_int8 and columns > 1),
            gathers_block=gathers_block,
            stays_packed=stays_packed,
            skips_padding=not is_fixed_size and capacity > chunking.length,
            takes_any_size=takes_any_size,
        )

    def padded_capacity(self, capacity: int) -> int:
        return self.tiling.block * self.chunking.length if self.takes_any_size else capacity

    def draw(self, sampler: Any, keys: jax.Array, step: jax.Array) -> tuple[Batch, Any]:
        if not self.takes_any_size:
            return super().draw(sampler, keys, step)
        length, chunks = self.chunking.length, self._chunks_in_a_batch(sampler)
        places = jnp.arange(self.tiling.block, dtype=jnp.int32)
        offsets, parts = jax.lax.div(places, chunks), jax.lax.rem(places, chunks)
        slots = length * parts[:, None] + jnp.arange(length, dtype=jnp.int32)
        over_seeds = jax.vmap(sampler.draw_part, (0, None, None))
        batches = jax.vmap(over_seeds, (None, 0, 0))(keys, step + offsets, slots)
        return self._laid_out(batches), jax.lax.div(jnp.int32(self.tiling.block), chunks)

    def _chunks_in_a_batch(self, sampler: Sampler) -> jax.Array:
        length = jnp.int32(self.chunking.length)
        return jax.lax.div(jnp.int32(sampler.batch_size) + length - 1, length)

    def prepare(self, problem: Any) -> jax.Array:
        return linear.padded_rows(problem, self.width, problem.X.dtype)

    def pack(self, problem: Any, carry: Carry) -> Carry:
        return _packed(carry, self.width, axis=2) if self.stays_packed else carry

    def unpack(self, problem: Any, carry: Carry) -> Carry:
        return _unpacked(carry, problem.X.shape[1], axis=2) if self.stays_packed else carry

    def compiler_options(self, devices: Devices) -> dict[str, Any]:
        hoisting = (_xla.HOISTING,) if self.takes_any_size else ()
        return small_loop_options(devices, SMALL_LOOP_PASSES + hoisting)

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
        carry = jax.lax.fori_loop(jnp.int32(0), count, one_step, carry)
        return carry, linear.work_in(tile, batches, count)

    def _stepper(
        self,
        problem: Any,
        rows: jax.Array,
        tile: Tile,
        carry: Carry,
        step: jax.Array,
        batches: Batch,
    ) -> Callable[[jax.Array, Carry], Carry]:
        """A function that takes the block's step at an offset."""
        # Without the barrier, whatever reads the indices would draw them again.
        batches, keys, features = barrier(batches), tile.keys, problem.X.shape[1]
        chunks, totals = self.chunking.cut(problem, batches), batches.weights.sum(-1)
        if self.gathers_block:
            places = jnp.arange(chunks.indices.size, dtype=jnp.int32).reshape(chunks.indices.shape)
            rows, chunks = lookup(rows, chunks.indices.ravel()), chunks._replace(places=places)
        problem, sampler = self._regularized_for(problem, carry), tile.factory.sampler

        def batch_at(offset: jax.Array) -> Any:
            """The batch, its total weight, some chunks, and the span of those that it fills."""
            if self.takes_any_size:
                count = self._chunks_in_a_batch(sampler)
                span = offset * count, (offset + 1) * count
                return None, jnp.ones(len(keys)), jax.tree.map(lambda x: x[:, 0], chunks), span
            batch, total, own = entry((batches, totals, chunks), offset)
            return batch, total, own, (0, in_use(own)) if self.skips_padding else None

        def one_step(offset: jax.Array, carry: Carry) -> Carry:
            def one_run(key: Any, point: Any, carry: Carry, sums: Sums, batch: Batch) -> Carry:
                method = tile.factory.method(problem, point)
                state = State(*carry, key, step + offset)
                return Carry.of(method.apply(state, self._estimate(method, state, sums, batch)))

            batch, total, parts, span = batch_at(offset)
            sums_at = functools.partial(self.chunking.sums, problem.prediction_loss, rows, parts)
            if self.stays_packed:
                loss, gradient, carry = self._sums(sums_at, span, carry, sampler, step + offset)
                # Each array in the state would otherwise compute the gradient again.
                if len(jax.tree.leaves(carry[2:])) > 1:
                    gradient = barrier(gradient)
            else:
                loss, gradient, _ = sums_at(barrier(_packed(carry.params, self.width, 2)), span)
                gradient = _unpacked(barrier(gradient), features, 2)
            axes = Carry(0, 0, 0, self.state_axes)
            over_points = jax.vmap(one_run, (None, 0, axes, Sums(0, 0, None), None), axes)
            over_runs = jax.vmap(over_points, (0, None, 0, 0, 0))
            carry = over_runs(keys, tile.points, carry, Sums(loss, gradient, total), batch)
            if self.stays_packed and self.width > features:
                # The padding can turn to NaN, as in 0 / 0 or 0 * inf, and would spoil the products.
                is_feature = jnp.broadcast_to(jnp.arange(self.width) < features, carry.params.shape)
                carry = carry._replace(params=jnp.where(is_feature, carry.params, 0))
            return carry

        return one_step

    def _regularized_for(self, problem: Any, carry: Carry) -> Any:
        """The problem whose regulariser takes the parameters in `carry`."""
        shape = problem.X.shape[1], *carry.params.shape[2:-1]
        return _for_packed(problem, shape, self.width) if self.stays_packed else problem

    def _sums(self, sums_at: SumsAt, span: Any, carry: Carry, sampler: Any, step: Any) -> Any:
        """Every run's losses and gradient from the rest of `Chunking.sums`, and the new carry."""
        return *sums_at(carry.params, span)[:2], carry

    def _estimate(self, method: Method, state: State, sums: Sums, batch: Batch) -> Estimate:
        """One run's estimate, from its part of `_sums`."""
        objective = None if self.stays_packed else method.objective(state, batch)
        return sums.estimate(method, state, objective)


def is_uniform(sampler: Sampler) -> bool:
    """Whether it is one of sgdjax's own samplers whose rows have equal weight."""
    return isinstance(sampler, Uniform) and is_library_code(sampler)


# The tile rules.


def _can_share_a_loop(job: Job, workload: Workload, numbers: int, rows: int) -> bool:
    """Whether a loop for its batch size alone would not repay.

    A run has `numbers` for each row, and a block of the shared loop has so many `rows`.
    """
    sampler = job.factory.sampler
    if not (job.has_other_sizes and is_uniform(sampler) and sampler.capacity <= rows):
        return False
    # Such a loop has no padding, and may be a little faster through its tile's shape.
    in_a_step = (-sampler.capacity % _SHARED_CHUNK + sampler.capacity / 8) * numbers
    # A record ends a block early, and the rest of its draws are lost.
    saved = in_a_step * workload.points * workload.steps + workload.records * rows * _DRAW
    return saved * workload.repeats * workload.seeds < _WORTH_A_LOOP


def _padded_width(problem: Any, devices: Devices) -> int:
    rows, features = problem.X.shape
    # LLVM takes a row two or four vectors at a time, and is slow on what is left over.
    group = 16 if features <= 48 else 32 if features <= 128 else 64
    width = max(32, group * math.ceil(features / group))
    # The padded rows are a second copy of the data.
    return width if rows * width * devices.float_bytes <= devices.memory / 64 else features


def _chunking(
    workload: Workload, devices: Devices, width: int, columns: int
) -> tuple[Chunking, int]:
    """How to sum a batch, and the seeds in a tile."""
    capacity, row_bytes = workload.capacity, width * devices.float_bytes
    chunking = Chunking.choose(capacity, width, columns, devices.float_bytes)
    if chunking.by_matrices:
        return chunking, math.ceil(32 / chunking.length)
    # A chunk's rows are read once for each column, so they and the runs should stay in the L1
    # cache. Yet several rows must be on their way from memory at once.
    chunk = chunking.length
    arrays = workload.updated // workload.model + (capacity > chunk)
    cache_bytes, rows = (48e3, 4) if FUSES_LOOPS else (96e3, 16)
    fitting = cache_bytes / (row_bytes * (chunk + arrays * columns))
    seeds = power_of_two(clip(fitting, math.ceil(rows / chunk), min(32, 64 / chunk)))
    if (seeds == 1 or workload.seeds <= devices.threads) and row_bytes <= 1536:
        chunking = Chunking(even_part(capacity, 16), False)
    return chunking, seeds


# Packing.


def _can_stay_packed(problem: Any, job: Job, width: int) -> bool:
    """Whether the update does the same to packed parameters."""

    def packed(problem: Any, carry: Carry) -> tuple[Any, Carry]:
        return _for_packed(problem, carry.params.shape, width), _packed(carry, width, axis=0)

    shapes = job.shapes._replace(estimator_state=None)
    usual = linear.elementwise_update(problem, job, shapes)
    if usual is None:
        return False
    # A rule can treat each coordinate on its own and still read the shape, as a mean does.
    packed_problem, shapes = jax.eval_shape(packed, problem, shapes)
    update = linear.elementwise_update(packed_problem, job, shapes)
    return update is not None and update.fingerprint == usual.fingerprint


def _for_packed(problem: Any, shape: tuple[int, ...], width: int) -> Any:
    """The problem with its regulariser on packed parameters, which had `shape` before."""

    def spread(weight: jax.Array) -> jax.Array:
        return _packed(jnp.broadcast_to(weight, shape), width, 0) if jnp.ndim(weight) else weight

    weights = {"l2": problem.l2, "l1": problem.l1, "nonconvex": problem.nonconvex}
    return dataclasses.replace(problem, **jax.tree.map(spread, weights))


def _packed(runs: PyTree, width: int, axis: int) -> PyTree:
    """Moves the features from `axis` to the end of every array that has them, and pads them."""

    def pack(leaf: jax.Array) -> jax.Array:
        return padded(jnp.moveaxis(leaf, axis, -1), width) if leaf.ndim > axis else leaf

    return jax.tree.map(pack, runs)


def _unpacked(runs: PyTree, features: int, axis: int) -> PyTree:
    def unpack(leaf: jax.Array) -> jax.Array:
        return jnp.moveaxis(leaf[..., :features], -1, axis) if leaf.ndim > axis else leaf

    return jax.tree.map(unpack, runs)
