"""The backend for dense linear models on a CPU, in the shapes that XLA vectorises best.

The loss and the update are traced from the usual code; this file adds only the chain rule. Rows are
padded with zeros to whole SIMD vectors, and a batch is summed a chunk of rows at a time. Parameters
are *packed* to match: by seed, point, class (if there are many) and padded feature. Barriers keep
XLA from fusing two loops that vectorise along different axes.

The tile rules were measured with 16 floats to a SIMD vector and 48 KB of L1 cache.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

from sgdjax._fingerprint import remembered
from sgdjax._indexing import entry, lookup
from sgdjax._pytree import PyTree
from sgdjax.engine.backends import linear
from sgdjax.engine.backends.base import FUSES_LOOPS, Backend, Tile, Tiling, small_loop_options
from sgdjax.engine.backends.linear import Sums, targets_and_weights
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job
from sgdjax.engine.step import Carry, State
from sgdjax.engine.workload import Workload, clip, even_part, power_of_two
from sgdjax.problems import Loss
from sgdjax.samplers import Batch
from sgdjax.samplers.base import FixedSize
from sgdjax.samplers.uniform import takes_all

# XLA's loops are fast on whole SIMD vectors, and its small matrix products on whole groups of rows.
_VECTOR, _ROW_GROUP = 16, 8
# It multiplies matrices without a library up to this many features and columns.
_SMALL_WIDTH, _SMALL_COLUMNS = 128, 32
# A library's matrix product pays for its call from this many rows.
_LIBRARY_ROWS = 64
#: For each run, the sum of a chunk's weighted losses, and its gradient.
_ChunkSums = tuple[jax.Array, jax.Array]


class _Chunk(NamedTuple):
    """A few examples of each seed's batch, by seed and example."""

    indices: jax.Array
    targets: jax.Array
    weights: jax.Array


@dataclasses.dataclass(frozen=True)
class DenseCpu(Backend):
    """See the module. A *column* is one run's weights for one class.

    Attributes:
        width: The number of features that rows are padded to.
        chunk: Rows of a batch that are summed together.
        by_matrices: Whether a chunk takes two matrix products, or a dot product for each row and
            column.
        copies_rows: Whether those dot products read a copy of the chunk's rows.
        gathers_block: Whether the rows of a whole block are gathered before its first step.
        stays_packed: Whether the update, too, works on packed parameters.
        clears_padding: Whether the padding is then set to 0 again, as the rule may make NaN of it.
    """

    width: int
    chunk: int
    by_matrices: bool
    copies_rows: bool
    gathers_block: bool
    stays_packed: bool
    clears_padding: bool

    @classmethod
    def choose(cls, problem: Any, job: Job, workload: Workload, devices: Devices) -> Self | None:
        if not (devices.is_cpu and linear.is_dense_linear(problem, job, workload)):
            return None
        if takes_all(job.factory.sampler):
            return None  # The full batch gathers no rows, so there is nothing to gain.
        features, capacity = problem.X.shape[1], workload.capacity
        classes, width = workload.model // features, _padded_width(problem, devices)
        # A library's products win only on many rows that are not short.
        is_small = capacity < _LIBRARY_ROWS or features <= 48
        tiling = Tiling.largest(workload, devices, _SMALL_COLUMNS // classes if is_small else 64)
        columns = tiling.points * classes
        by_matrices, chunk, seeds = _chunking(workload, devices, width, columns)
        # Casting int8 rows is worth doing once for several columns. It also slows a gather that
        # waits for memory, so that is done first, for a whole block.
        is_int8 = problem.X.dtype == jnp.int8
        gathers_block = is_int8 and seeds * capacity * width <= 2**17
        tiling = tiling.for_cpu(workload, devices, seeds, 2**17 / width if gathers_block else 2048)
        key = cls, job.fingerprint, width
        stays_packed, clears = remembered(key, lambda: _packed_update(problem, job, width))
        return cls(
            dataclasses.replace(tiling, is_serial=True),
            width,
            chunk,
            by_matrices,
            copies_rows=is_int8 and columns > 1,
            gathers_block=gathers_block,
            stays_packed=stays_packed,
            clears_padding=clears,
        )

    def prepare(self, problem: Any) -> jax.Array:
        return linear.padded_rows(problem, self.width, problem.X.dtype)

    def pack(self, problem: Any, carry: Carry) -> Carry:
        return _packed(carry, self.width, axis=2) if self.stays_packed else carry

    def unpack(self, problem: Any, carry: Carry) -> Carry:
        return _unpacked(carry, problem.X.shape[1], axis=2) if self.stays_packed else carry

    def compiler_options(self, devices: Devices) -> dict[str, Any]:
        return small_loop_options(devices)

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
        # Without the barrier, whatever reads the indices would draw them again.
        rows, batches, keys, features = prepared, barrier(batches), tile.keys, problem.X.shape[1]
        chunks, totals = _in_chunks(problem, batches, self.chunk), batches.weights.sum(-1)
        if self.gathers_block:
            places = jnp.arange(chunks.indices.size, dtype=jnp.int32).reshape(chunks.indices.shape)
            rows, chunks = lookup(rows, chunks.indices.ravel()), chunks._replace(indices=places)
        if self.stays_packed:
            problem = _for_packed(problem, (features, *carry.params.shape[2:-1]), self.width)
        batch_sums = functools.partial(self._batch_sums, problem.prediction_loss, rows, tile)

        def one_step(offset: jax.Array, carry: Carry) -> Carry:
            def one_run(key: Any, point: Any, carry: Carry, sums: Sums, batch: Batch) -> Carry:
                method, state = (
                    tile.factory.method(problem, point),
                    State(*carry, key, step + offset),
                )
                objective = None if self.stays_packed else method.objective(state, batch)
                return Carry.of(method.apply(state, sums.estimate(method, state, objective)))

            batch, parts, total = entry((batches, chunks, totals), offset)
            if self.stays_packed:
                loss, gradient = batch_sums(carry.params, parts)
                # Each array in the rule's state would otherwise compute the gradient again.
                if len(jax.tree.leaves(carry.optimizer_state)) > 1:
                    gradient = barrier(gradient)
            else:
                loss, gradient = batch_sums(barrier(_packed(carry.params, self.width, 2)), parts)
                gradient = _unpacked(barrier(gradient), features, 2)
            over_points = jax.vmap(one_run, (None, 0, 0, Sums(0, 0, None), None))
            over_runs = jax.vmap(over_points, (0, None, 0, 0, 0))
            carry = over_runs(keys, tile.points, carry, Sums(loss, gradient, total), batch)
            if self.clears_padding:
                is_feature = jnp.broadcast_to(jnp.arange(self.width) < features, gradient.shape)
                carry = carry._replace(params=jnp.where(is_feature, carry.params, 0))
            return carry

        carry = jax.lax.fori_loop(jnp.int32(0), count, one_step, carry)
        return carry, linear.work_in(tile, batches, count)

    def _batch_sums(
        self, loss: Loss, rows: jax.Array, tile: Tile, params: jax.Array, chunks: _Chunk
    ) -> _ChunkSums:
        products = _by_matrices if self.by_matrices else _by_vectors
        if len(chunks.indices) == 1:
            return products(loss, rows, self, params, entry(chunks, 0))

        def add(index: jax.Array, sums: _ChunkSums) -> _ChunkSums:
            return jax.tree.map(
                jnp.add, sums, products(loss, rows, self, params, entry(chunks, index))
            )

        # A batch of random size mostly ends in chunks of nothing but padding.
        is_fixed = isinstance(tile.factory.sampler, FixedSize)
        end = len(chunks.indices) if is_fixed else _chunks_in_use(chunks)
        return jax.lax.fori_loop(0, end, add, (jnp.zeros(params.shape[:2]), jnp.zeros_like(params)))


# The tile rules.


def _padded_width(problem: Any, devices: Devices) -> int:
    rows, features = problem.X.shape
    # LLVM takes a row two or four vectors at a time, and is slow on what is left over.
    group = 16 if features <= 48 else 32 if features <= 128 else 64
    width = max(32, group * math.ceil(features / group))
    # The padded rows are a second copy of the data.
    return width if rows * width * devices.float_bytes <= devices.memory / 64 else features


def _chunking(
    workload: Workload, devices: Devices, width: int, columns: int
) -> tuple[bool, int, int]:
    """Whether to use matrix products, the rows in a chunk, and the seeds in a tile."""
    capacity, row_bytes = workload.capacity, width * devices.float_bytes
    # Small matrix products need whole vectors of rows, and enough columns to pay for a transpose.
    lengths = [x for x in (64, 32, 16) if x * row_bytes <= 2**14 and -capacity % x <= capacity / 6]
    is_small = width <= _SMALL_WIDTH and (4 if width <= 32 else 7) <= columns <= _SMALL_COLUMNS
    if FUSES_LOOPS and is_small and lengths:
        return True, lengths[0], math.ceil(32 / lengths[0])
    if columns >= 16 and capacity >= _LIBRARY_ROWS:
        return True, even_part(capacity, 256), 1
    # A chunk's rows are read once for each column, so they and the runs should stay in the L1
    # cache. Yet several rows must be on their way from memory at once.
    chunk = even_part(capacity, 8)
    arrays = workload.updated // workload.model + (capacity > chunk)
    cache_bytes, rows = (48e3, 4) if FUSES_LOOPS else (96e3, 16)
    fitting = cache_bytes / (row_bytes * (chunk + arrays * columns))
    seeds = power_of_two(clip(fitting, math.ceil(rows / chunk), min(32, 64 / chunk)))
    if (seeds == 1 or workload.seeds <= devices.threads) and row_bytes <= 1536:
        chunk = even_part(capacity, 16)
    return False, chunk, seeds


# Packing.


def _packed_update(problem: Any, job: Job, width: int) -> tuple[bool, bool]:
    """Whether the update does the same to packed parameters, and may make NaN of their padding."""

    def packed(problem: Any, carry: Carry) -> tuple[Any, Carry]:
        return _for_packed(problem, carry.params.shape, width), _packed(carry, width, axis=0)

    usual = linear.elementwise_update(problem, job, job.shapes)
    if usual is None:
        return False, False
    # A rule can treat each coordinate on its own and still read the shape, as a mean does.
    packed_problem, shapes = jax.eval_shape(packed, problem, job.shapes)
    update = linear.elementwise_update(packed_problem, job, shapes)
    if update is None or update.fingerprint != usual.fingerprint:
        return False, False
    return True, width > problem.X.shape[1] and not update.is_finite_at_zero


def _for_packed(problem: Any, shape: tuple[int, ...], width: int) -> Any:
    """The problem with its regulariser on packed parameters, which had `shape` before."""

    def spread(weight: jax.Array) -> jax.Array:
        return _packed(jnp.broadcast_to(weight, shape), width, 0) if jnp.ndim(weight) else weight

    weights = {"l2": problem.l2, "l1": problem.l1, "nonconvex": problem.nonconvex}
    return dataclasses.replace(problem, **jax.tree.map(spread, weights))


def _packed(runs: PyTree, width: int, axis: int) -> PyTree:
    """Moves the features from `axis` to the end of every array that has them, and pads them."""

    def pack(leaf: jax.Array) -> jax.Array:
        return _padded(jnp.moveaxis(leaf, axis, -1), width) if leaf.ndim > axis else leaf

    return jax.tree.map(pack, runs)


def _unpacked(runs: PyTree, features: int, axis: int) -> PyTree:
    def unpack(leaf: jax.Array) -> jax.Array:
        return jnp.moveaxis(leaf[..., :features], -1, axis) if leaf.ndim > axis else leaf

    return jax.tree.map(unpack, runs)


def _padded(array: jax.Array, multiple: int, axis: int = -1) -> jax.Array:
    """`array` with zeros at the end of `axis`, up to a multiple of `multiple`."""
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % multiple, 0
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths) if widths[axis][1] else array


# The sums over a batch.


def _in_chunks(problem: Any, batches: Batch, length: int) -> _Chunk:
    """A block's chunks, which lead with (step, chunk)."""
    steps, seeds, capacity = batches.indices.shape
    # A row from outside the batch could have an infinite slope, which no weight would cancel.
    indices = jnp.pad(batches.indices, ((0, 0), (0, 0), (0, -capacity % length)), "edge")
    weights = _padded(jnp.broadcast_to(batches.weights, batches.indices.shape), length)
    indices, weights = (
        array.reshape(steps, seeds, -1, length).swapaxes(1, 2) for array in (indices, weights)
    )
    return _Chunk(indices, *targets_and_weights(problem, Batch(indices, weights)))


def _chunks_in_use(chunks: _Chunk) -> jax.Array:
    """How many of a batch's chunks there are, up to the last with a weight."""
    count = len(chunks.weights)
    is_used = (chunks.weights != 0).reshape(count, -1).any(1)
    return jnp.max(jnp.arange(1, count + 1, dtype=jnp.int32), where=is_used, initial=0)


def _by_vectors(
    loss: Loss, rows: jax.Array, backend: DenseCpu, params: jax.Array, chunk: _Chunk
) -> _ChunkSums:
    """The sums over a chunk, from one dot product for each row and column of parameters."""
    seeds, length = chunk.indices.shape
    columns = params.reshape(seeds, -1, backend.width)
    if backend.copies_rows:
        examples = _copied(rows, chunk.indices)[None]
        again = [examples[0, :, None, place] for place in range(length)]
    else:
        # XLA reads rows in place, with no copy, only if it cannot tell that one is read twice.
        indices = barrier(jnp.broadcast_to(chunk.indices, (columns.shape[1], seeds, length)))
        examples, indices = lookup(rows, indices).astype(float), barrier(indices).swapaxes(0, 1)
        again = [lookup(rows, indices[..., place]).astype(float) for place in range(length)]
    predictions = jnp.sum(columns.swapaxes(0, 1)[:, :, None] * examples, -1)
    # One seed's rows may be too few for a SIMD vector, so all seeds' are taken together.
    together = predictions.reshape(*params.shape[1:-1], seeds * length)
    losses, slopes = _losses_and_slopes(loss, together, chunk.targets, chunk.weights)
    slopes = slopes.reshape(predictions.shape).swapaxes(0, 1)
    terms = (slopes[..., place, None] * row for place, row in enumerate(again))
    gradients = functools.reduce(jnp.add, terms).reshape(params.shape)
    return losses.reshape(-1, seeds, length).sum(-1).T, gradients


def _by_matrices(
    loss: Loss, rows: jax.Array, backend: DenseCpu, params: jax.Array, chunk: _Chunk
) -> _ChunkSums:
    """The sums over a chunk, from two matrix products for each seed."""
    seeds, *columns, _ = params.shape

    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        left = left.reshape(seeds, -1, left.shape[-1])
        whole = _padded(left, _ROW_GROUP, axis=1) @ right
        return whole[:, : left.shape[1]].reshape(seeds, *columns, -1)

    examples = _copied(rows, chunk.indices)
    predictions = product(params, examples.swapaxes(1, 2))
    by_seed = jax.vmap(functools.partial(_losses_and_slopes, loss))
    losses, slopes = by_seed(predictions, chunk.targets, chunk.weights)
    return losses.sum(-1), product(slopes, examples)


def _copied(rows: jax.Array, indices: jax.Array) -> jax.Array:
    examples = lookup(rows, indices).astype(float)
    # XLA unrolls a short loop that only copies, and loses SIMD. One that multiplies keeps it.
    return barrier(examples * barrier(jnp.ones(())) if rows.shape[1] <= 32 else examples)


def _losses_and_slopes(
    loss: Loss, predictions: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The weighted losses and their gradients in `predictions`, by point, class and example."""

    def weighted(prediction: jax.Array, target: jax.Array, weight: jax.Array) -> jax.Array:
        return weight * loss.value(prediction, target)

    # Padding one or two values to a SIMD vector costs more than it saves.
    count, vector = targets.size, _VECTOR if predictions.size > 2 else 1
    inputs = [_padded(x, vector) for x in (barrier(predictions), targets.ravel(), weights.ravel())]
    over_examples = jax.vmap(jax.value_and_grad(weighted), (-1, 0, 0), -1)
    losses, slopes = jax.vmap(over_examples, (0, None, None))(*barrier(inputs))
    return losses[..., :count], barrier(slopes)[..., :count]
