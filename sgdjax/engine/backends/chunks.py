"""Sums of a linear model's losses and gradients over dense rows on a CPU, a chunk at a time.

Rows are padded with zeros to whole SIMD vectors. Parameters are *packed* to match: by seed, point,
class (if there are many) and padded feature. A *column* is one run's weights for one class.
Barriers keep XLA from fusing two loops that vectorise along different axes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

from sgdjax._indexing import entry, lookup
from sgdjax._pytree import PyTree
from sgdjax.engine.backends.base import FUSES_LOOPS
from sgdjax.engine.backends.linear import targets_and_weights
from sgdjax.engine.workload import even_part
from sgdjax.problems import Loss
from sgdjax.samplers import Batch

# XLA's loops are fast on whole SIMD vectors, and its small matrix products on whole groups of rows.
_VECTOR, _ROW_GROUP = 16, 8
#: It multiplies matrices without a library up to this many features and columns.
SMALL_WIDTH, SMALL_COLUMNS = 128, 32
#: A library's matrix product pays for its call from this many rows.
LIBRARY_ROWS = 64
#: Maps (slopes, chunk, state) to other slopes and a new state. Slopes are by seed, column and row.
Correction = Callable[[jax.Array, "Chunk", PyTree], tuple[jax.Array, PyTree]]


class Chunk(NamedTuple):
    """A few examples of each seed's batch, by seed and example.

    Their `places` among the rows at hand are their `indices`, unless those rows were gathered.
    """

    indices: jax.Array
    places: jax.Array
    targets: jax.Array
    weights: jax.Array


@dataclasses.dataclass(frozen=True)
class Chunking:
    """How a batch is summed.

    Attributes:
        length: The rows that are summed together.
        by_matrices: Whether a chunk takes two matrix products, or a dot product for each row and
            column.
        copies_rows: Whether those dot products read a copy of the chunk's rows.
    """

    length: int
    by_matrices: bool
    copies_rows: bool = False

    @classmethod
    def choose(cls, capacity: int, width: int, columns: int, float_bytes: int) -> Self:
        # Small products need whole vectors of rows, and enough columns to pay for a transpose.
        fitting = (x for x in (64, 32, 16) if x * width * float_bytes <= 2**14)
        lengths = [x for x in fitting if -capacity % x <= capacity / 6]
        is_small = width <= SMALL_WIDTH and (4 if width <= 32 else 7) <= columns <= SMALL_COLUMNS
        if FUSES_LOOPS and is_small and lengths:
            return cls(lengths[0], True)
        if columns >= 16 and capacity >= LIBRARY_ROWS:
            return cls(even_part(capacity, 256), True)
        return cls(even_part(capacity, 8), False)

    def cut(self, problem: Any, batches: Batch) -> Chunk:
        """The chunks of batches by (step, seed). They lead with (step, chunk)."""
        steps, seeds, capacity = batches.indices.shape
        indices = jnp.pad(batches.indices, ((0, 0), (0, 0), (0, -capacity % self.length)), "edge")
        weights = padded(jnp.broadcast_to(batches.weights, batches.indices.shape), self.length)
        indices, weights = (
            x.reshape(steps, seeds, -1, self.length).swapaxes(1, 2) for x in (indices, weights)
        )
        return Chunk(indices, indices, *targets_and_weights(problem, Batch(indices, weights)))

    def sums(
        self,
        loss: Loss,
        rows: jax.Array,
        chunks: Chunk,
        params: jax.Array,
        span: tuple[Any, Any] | None = None,
        corrected: Correction = lambda slopes, _, state: (slopes, state),
        state: PyTree = None,
    ) -> tuple[jax.Array, jax.Array, PyTree]:
        """For each run, the sum of one batch's weighted losses and its gradient; and a new state.

        Args:
            loss: Of one prediction.
            rows: The padded features.
            chunks: Hold the batch.
            params: Packed.
            span: The batch's first chunk and the one after its last, unless it has them all.
            corrected: Changes the slopes before they multiply the rows. It may drop points.
            state: What it starts from.
        """
        products = self._by_matrices if self.by_matrices else self._by_vectors

        def of_chunk(index: Any, state: PyTree) -> tuple[jax.Array, jax.Array, PyTree]:
            chunk = entry(chunks, index)
            losses, slopes, transposed = products(loss, rows, params, chunk)
            slopes, state = corrected(slopes, chunk, state)
            return losses, transposed(slopes).reshape(len(params), -1, *params.shape[2:]), state

        if len(chunks.indices) == 1 and not span:
            return of_chunk(0, state)

        def add(index: jax.Array, sums: Any) -> Any:
            losses, gradient, state = of_chunk(index, sums[2])
            return sums[0] + losses, sums[1] + gradient, state

        slopes = jnp.zeros((len(params), math.prod(params.shape[1:-1]), self.length))
        columns = jax.eval_shape(corrected, slopes, entry(chunks, 0), state)[0].shape[1]
        gradient = jnp.zeros((len(params), columns, params.shape[-1]))
        start = (
            jnp.zeros(params.shape[:2]),
            gradient.reshape(len(params), -1, *params.shape[2:]),
            state,
        )
        first, end = span or (0, len(chunks.indices))
        return jax.lax.fori_loop(first, end, add, start)

    def _by_vectors(self, loss: Loss, rows: jax.Array, params: jax.Array, chunk: Chunk) -> Any:
        """The losses, their slopes, and the map from slopes to gradients, by dot products."""
        seeds, length = chunk.indices.shape
        columns = params.reshape(seeds, -1, params.shape[-1])
        if self.copies_rows:
            examples = _copied(rows, chunk.places)[None]
        else:
            # XLA reads rows in place, with no copy, only if it cannot tell that one is read twice.
            indices = barrier(jnp.broadcast_to(chunk.places, (columns.shape[1], seeds, length)))
            examples, indices = lookup(rows, indices).astype(float), barrier(indices).swapaxes(0, 1)
        predictions = jnp.sum(columns.swapaxes(0, 1)[:, :, None] * examples, -1)
        # One seed's rows may be too few for a SIMD vector, so all seeds' are taken together.
        together = predictions.reshape(*params.shape[1:-1], seeds * length)
        losses, slopes = _losses_and_slopes(loss, together, chunk.targets, chunk.weights)

        def transposed(slopes: jax.Array) -> jax.Array:
            def row(place: int) -> jax.Array:
                if self.copies_rows:
                    return examples[0, :, None, place]
                return lookup(rows, indices[:, : slopes.shape[1], place]).astype(float)

            terms = (slopes[..., place, None] * row(place) for place in range(length))
            return functools.reduce(jnp.add, terms)

        losses = losses.reshape(-1, seeds, length).sum(-1).T
        return losses, slopes.reshape(predictions.shape).swapaxes(0, 1), transposed

    def _by_matrices(self, loss: Loss, rows: jax.Array, params: jax.Array, chunk: Chunk) -> Any:
        """`_by_vectors`, by two matrix products for each seed."""

        def product(left: jax.Array, right: jax.Array) -> jax.Array:
            return (padded(left, _ROW_GROUP, axis=1) @ right)[:, : left.shape[1]]

        examples, columns = (
            _copied(rows, chunk.places),
            params.reshape(len(params), -1, params.shape[-1]),
        )
        predictions = product(columns, examples.swapaxes(1, 2))
        by_seed = jax.vmap(functools.partial(_losses_and_slopes, loss))
        losses, slopes = by_seed(
            predictions.reshape(*params.shape[:-1], -1), chunk.targets, chunk.weights
        )
        return losses.sum(-1), slopes.reshape(predictions.shape), lambda x: product(x, examples)


def padded(array: jax.Array, multiple: int, axis: int = -1) -> jax.Array:
    """`array` with zeros at the end of `axis`, up to a multiple of `multiple`."""
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % multiple, 0
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths) if widths[axis][1] else array


def in_use(chunks: Chunk) -> jax.Array:
    """How many of a batch's chunks there are, up to the last with a weight."""
    count = len(chunks.weights)
    is_used = (chunks.weights != 0).reshape(count, -1).any(1)
    return jnp.max(jnp.arange(1, count + 1, dtype=jnp.int32), where=is_used, initial=0)


def _copied(rows: jax.Array, indices: jax.Array) -> jax.Array:
    examples = lookup(rows, indices).astype(float)
    # XLA unrolls a short loop that only copies, and loses SIMD. One that multiplies keeps it.
    return barrier(examples * barrier(jnp.ones(())) if rows.shape[1] <= 32 else examples)


def _losses_and_slopes(
    loss: Loss, predictions: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The weighted losses and their gradients in `predictions`, by point, class and example."""

    def weighted(prediction: jax.Array, target: jax.Array, weight: jax.Array) -> Any:
        both = jax.value_and_grad(lambda x: weight * loss.value(x, target))(prediction)
        # Padding may have an infinite slope, which its weight of 0 would not cancel.
        return [jnp.where(weight == 0, 0, x) for x in both]

    # Padding one or two values to a SIMD vector costs more than it saves.
    count, vector = targets.size, _VECTOR if predictions.size > 2 else 1
    inputs = [padded(x, vector) for x in (barrier(predictions), targets.ravel(), weights.ravel())]
    over_examples = jax.vmap(weighted, (-1, 0, 0), -1)
    losses, slopes = jax.vmap(over_examples, (0, None, None))(*barrier(inputs))
    return losses[..., :count], barrier(slopes)[..., :count]
