"""A block of steps of a dense linear model, in the shapes that XLA compiles best for a CPU.

The loss's slope and the update are traced from the usual code; this adds only the chain rule.
Parameters are packed: by seed, point, class (if there are many) and feature. A barrier keeps XLA
from merging two loops that vectorise along different axes.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

from sgdjax._indexing import entry, lookup
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.layout import LinearLayout
from sgdjax.engine.packing import packed, padded, unpacked
from sgdjax.engine.step import Carry
from sgdjax.engine.summed import Summed, targets_and_weights
from sgdjax.problems.losses import Loss
from sgdjax.samplers import Batch
from sgdjax.samplers.base import FixedSize

# XLA's loops are fast on whole vectors, and its small matrix products on whole groups of rows.
_VECTOR, _ROW_GROUP = 16, 8
#: For each run, the sum of some weighted losses, and its gradient.
_Sums = tuple[jax.Array, jax.Array]


class _Chunk(NamedTuple):
    """A few examples of each seed's batch, by seed and example."""

    indices: jax.Array
    targets: jax.Array
    weights: jax.Array


def run_block(
    problem: Any,
    rows: jax.Array,
    factory: MethodFactory,
    points: dict[str, jax.Array],
    carry: Carry,
    batches: Batch,
    count: jax.Array,
    layout: LinearLayout,
) -> Carry:
    """Takes `count` steps. `carry` leads with (seed, point), and `batches` with (step, seed)."""
    chunks, totals = _in_chunks(problem, batches, layout.chunk), batches.weights.sum(-1)
    if layout.gathers_block:
        places = jnp.arange(chunks.indices.size, dtype=jnp.int32).reshape(chunks.indices.shape)
        rows, chunks = lookup(rows, chunks.indices.ravel()), chunks._replace(indices=places)
    products = _by_matrices if layout.by_matrices else _by_vectors
    sums_of = functools.partial(products, problem.prediction_loss, rows, layout)

    def batch_sums(params: jax.Array, chunks: _Chunk) -> _Sums:
        if len(chunks.indices) == 1:
            return sums_of(params, entry(chunks, 0))

        def add(index: jax.Array, sums: _Sums) -> _Sums:
            return jax.tree.map(jnp.add, sums, sums_of(params, entry(chunks, index)))

        # A batch of random size mostly ends in chunks of nothing but padding.
        end = len(chunks.indices) if isinstance(factory.sampler, FixedSize) else _end_of_use(chunks)
        return jax.lax.fori_loop(0, end, add, (jnp.zeros(params.shape[:2]), jnp.zeros_like(params)))

    def one_run(sums: Summed, point: dict[str, Any], carry: Carry, batch: Batch) -> Carry:
        return sums.step(problem, factory, point, carry, batch)

    def one_step(offset: jax.Array, carry: Carry) -> Carry:
        batch, parts, total = entry((batches, chunks, totals), offset)
        if layout.stays_packed:
            loss, gradient = batch_sums(carry.params, parts)
            # Each array in the rule's state would otherwise work the gradient out again.
            if len(jax.tree.leaves(carry.optimizer_state)) > 1:
                gradient = barrier(gradient)
        else:
            loss, gradient = batch_sums(barrier(packed(carry.params, layout.width, 2)), parts)
            gradient = unpacked(barrier(gradient), carry.params.shape[2], 2)
        over_points = jax.vmap(one_run, (Summed(0, 0, None), 0, 0, None))
        over_runs = jax.vmap(over_points, (0, None, 0, 0))
        return over_runs(Summed(loss, gradient, total), points, carry, batch)

    return jax.lax.fori_loop(jnp.int32(0), count, one_step, carry)


def _in_chunks(problem: Any, batches: Batch, length: int) -> _Chunk:
    """A block's chunks, which lead with (step, chunk)."""
    steps, seeds, capacity = batches.indices.shape
    # A row from outside the batch could have an infinite slope, which no weight would cancel.
    indices = jnp.pad(batches.indices, ((0, 0), (0, 0), (0, -capacity % length)), "edge")
    weights = padded(jnp.broadcast_to(batches.weights, batches.indices.shape), length)
    indices, weights = (
        array.reshape(steps, seeds, -1, length).swapaxes(1, 2) for array in (indices, weights)
    )
    return _Chunk(indices, *targets_and_weights(problem, Batch(indices, weights)))


def _end_of_use(chunks: _Chunk) -> jax.Array:
    """How many of a batch's chunks there are, up to the last with a weight."""
    count = len(chunks.weights)
    is_used = (chunks.weights != 0).reshape(count, -1).any(1)
    return jnp.max(jnp.arange(1, count + 1, dtype=jnp.int32), where=is_used, initial=0)


def _by_vectors(
    loss: Loss, rows: jax.Array, layout: LinearLayout, params: jax.Array, chunk: _Chunk
) -> _Sums:
    """The sums over a chunk, from one vector product for each row and column of parameters."""
    seeds, length = chunk.indices.shape
    columns = params.reshape(seeds, -1, layout.width)
    if layout.copies_rows:
        examples = _copied(rows, chunk.indices)[None]
        again = [examples[0, :, None, place] for place in range(length)]
    else:
        # XLA reads rows where they lie only if it cannot tell that any is read twice.
        indices = barrier(jnp.broadcast_to(chunk.indices, (columns.shape[1], seeds, length)))
        examples, indices = lookup(rows, indices).astype(float), barrier(indices).swapaxes(0, 1)
        again = [lookup(rows, indices[..., place]).astype(float) for place in range(length)]
    predictions = jnp.sum(columns.swapaxes(0, 1)[:, :, None] * examples, -1)
    # One seed's rows may be too few for a vector, so all seeds' are taken together.
    together = predictions.reshape(*params.shape[1:-1], seeds * length)
    losses, slopes = _losses_and_slopes(loss, together, chunk.targets, chunk.weights)
    slopes = slopes.reshape(predictions.shape).swapaxes(0, 1)
    terms = (slopes[..., place, None] * row for place, row in enumerate(again))
    gradients = functools.reduce(jnp.add, terms).reshape(params.shape)
    return losses.reshape(-1, seeds, length).sum(-1).T, gradients


def _by_matrices(
    loss: Loss, rows: jax.Array, layout: LinearLayout, params: jax.Array, chunk: _Chunk
) -> _Sums:
    """The sums over a chunk, from two matrix products for each seed."""
    seeds, *columns, _ = params.shape

    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        left = left.reshape(seeds, -1, left.shape[-1])
        whole = padded(left, _ROW_GROUP, axis=1) @ right
        return whole[:, : left.shape[1]].reshape(seeds, *columns, -1)

    examples = _copied(rows, chunk.indices)
    predictions = product(params, examples.swapaxes(1, 2))
    by_seed = jax.vmap(functools.partial(_losses_and_slopes, loss))
    losses, slopes = by_seed(predictions, chunk.targets, chunk.weights)
    return losses.sum(-1), product(slopes, examples)


def _copied(rows: jax.Array, indices: jax.Array) -> jax.Array:
    examples = lookup(rows, indices).astype(float)
    # A short loop that only copies is unrolled into single numbers; one that multiplies is not.
    return barrier(examples * barrier(jnp.ones(())) if rows.shape[1] <= 32 else examples)


def _losses_and_slopes(
    loss: Loss, predictions: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The weighted losses and their gradients in `predictions`, by point, class and example."""

    def weighted(prediction: jax.Array, target: jax.Array, weight: jax.Array) -> jax.Array:
        return weight * loss.value(prediction, target)

    # A number or two are sooner done than padded.
    count, vector = targets.size, _VECTOR if predictions.size > 2 else 1
    inputs = [padded(x, vector) for x in (barrier(predictions), targets.ravel(), weights.ravel())]
    over_examples = jax.vmap(jax.value_and_grad(weighted), (-1, 0, 0), -1)
    losses, slopes = jax.vmap(over_examples, (0, None, None))(*barrier(inputs))
    return losses[..., :count], barrier(slopes)[..., :count]
