"""Uniform batches without replacement."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._pytree import pytree, static
from sgdjax.samplers.base import (
    Batch,
    FixedSize,
    Sampler,
    SecondMoments,
    checked_sizes,
    uniform_weights,
)
from sgdjax.samplers.hashing import Stream, permute, stream


@pytree
class Uniform(FixedSize):
    """A sampler of rows of equal weight, which can draw any part of a batch on its own."""

    batch_size: Any
    n: int = static()
    capacity: int = static()

    def draw(self, key: jax.Array, step: ArrayLike) -> Batch:
        return self.draw_part(key, step, jnp.arange(self.capacity, dtype=jnp.int32))

    def draw_part(self, key: jax.Array, step: ArrayLike, slots: jax.Array) -> Batch:
        """What a step's batch holds in these slots. Those past its end are padding."""
        # Padding repeats the last row. Another could have an infinite slope, which 0 won't cancel.
        used = jnp.minimum(slots, jnp.asarray(self.batch_size, jnp.int32) - 1)
        return Batch(self._indices(key, step, used), uniform_weights(self.batch_size, slots))

    @abc.abstractmethod
    def _indices(self, key: jax.Array, step: ArrayLike, slots: jax.Array) -> jax.Array: ...


@pytree
class Nice(Uniform):
    """See `nice`."""

    def _indices(self, key: jax.Array, step: ArrayLike, slots: jax.Array) -> jax.Array:
        return permute(stream(key, step), slots, self.n)

    def second_moments(self) -> SecondMoments:
        n, size = self.n, int(self.batch_size)
        left_out = (n - size) / (size * max(n - 1, 1))
        return SecondMoments(1 - left_out, np.full(n, left_out / n), np.full(n, size / n))


@pytree
class Full(Nice):
    """See `full`."""

    def _indices(self, key: jax.Array, step: ArrayLike, slots: jax.Array) -> jax.Array:
        return slots


@pytree
class Shuffle(Uniform):
    """See `shuffle`."""

    def spans_epochs(self, step: ArrayLike) -> jax.Array:
        """Whether a step's batch ends one epoch and starts the next."""
        _, start = self._place(jnp.asarray(step, jnp.uint32))
        return start + jnp.asarray(self.batch_size, jnp.uint32) > np.uint32(self.n)

    def _indices(self, key: jax.Array, step: ArrayLike, slots: jax.Array) -> jax.Array:
        epoch, start = self._place(jnp.asarray(step, jnp.uint32))
        return self._rows_from(key, epoch, start + slots.astype(jnp.uint32))

    def _rows_from(self, key: jax.Array, epoch: Any, positions: jax.Array) -> jax.Array:
        """The rows at these positions, counted from the start of `epoch` into the next."""
        n = np.uint32(self.n)
        is_next = positions >= n
        return self._rows(key, epoch, is_next, jnp.where(is_next, positions - n, positions))

    def second_moments(self) -> SecondMoments:
        raise ValueError(
            f"The theorems do not cover {self.name}, whose batches are biased within an epoch. "
            "Use the nice sampler, or a numeric learning_rate."
        )

    def _rows(self, key: jax.Array, epoch: Any, is_next: Any, positions: jax.Array) -> jax.Array:
        """The rows at these positions in the order of `epoch` or, where `is_next`, the next."""
        words = zip(stream(key, epoch + 1), stream(key, epoch), strict=True)
        random = Stream(*(jnp.where(is_next, later, now) for later, now in words))
        return permute(random, positions, self.n)

    def _place(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`divmod(step * batch_size, n)`, a few bits at a time so that uint32 never overflows."""
        n, size = np.uint32(self.n), jnp.asarray(self.batch_size, jnp.uint32)
        cycles, rest = step // n, step % n
        width = max(31 - self.n.bit_length(), 1)
        epoch = start = jnp.zeros_like(step)
        for shift in reversed(range(0, self.capacity.bit_length(), width)):
            shifted = start << width
            total = shifted % n + rest * ((size >> shift) & np.uint32(2**width - 1))
            epoch, start = (epoch << width) + shifted // n + total // n, total % n
        return cycles * size + epoch, start


@pytree
class ShuffleOnce(Shuffle):
    """See `shuffle_once`."""

    @property
    def name(self) -> str:
        return "shuffle_once"

    def _rows(self, key: jax.Array, epoch: Any, is_next: Any, positions: jax.Array) -> jax.Array:
        return permute(stream(key, 0), positions, self.n)


@pytree
class Cyclic(Shuffle):
    """See `cyclic`."""

    def _rows(self, key: jax.Array, epoch: Any, is_next: Any, positions: jax.Array) -> jax.Array:
        return positions.astype(jnp.int32)


def takes_all(sampler: Sampler) -> bool:
    """Whether every batch is the data itself, in order."""
    return type(sampler) is Full and sampler.capacity == sampler.n


def nice(n: int, batch_size: Any, *, capacity: int | None = None) -> Nice:
    """Draws `batch_size` distinct rows, every subset being equally likely, afresh at each step.

    This is the "tau-nice" sampling of Gower et al. (2019), "SGD: General Analysis and Improved
    Rates". Each row has the weight `1 / batch_size`. A draw costs O(batch_size) whatever `n` is.

    Args:
        n: The number of rows.
        batch_size: Rows in a batch. It may be traced if `capacity` is given.
        capacity: The length to pad batches to. Samplers of one capacity stack and vmap.

    Example:
        >>> import jax, sgdjax as sj
        >>> batch = sj.samplers.nice(100, 4).draw(jax.random.key(0), step=0)
        >>> len(set(batch.indices.tolist())), batch.weights.tolist()
        (4, [0.25, 0.25, 0.25, 0.25])
    """
    n, batch_size, capacity = checked_sizes(n, batch_size, capacity)
    return Nice(batch_size, n, capacity)


def shuffle(n: int, batch_size: Any, *, capacity: int | None = None) -> Shuffle:
    """Random reshuffling: each epoch visits every row once, in a new random order.

    Every batch is full. A batch that spans two epochs ends the first and starts the second, so
    it can hold a row twice. The arguments are those of `nice`.

    Example:
        >>> import jax, sgdjax as sj
        >>> sampler, key = sj.samplers.shuffle(6, 3), jax.random.key(0)
        >>> sorted(row for step in (0, 1) for row in sampler.draw(key, step).indices.tolist())
        [0, 1, 2, 3, 4, 5]
    """
    n, batch_size, capacity = checked_sizes(n, batch_size, capacity)
    return Shuffle(batch_size, n, capacity)


def shuffle_once(n: int, batch_size: Any, *, capacity: int | None = None) -> ShuffleOnce:
    """Each run shuffles the rows once, and every epoch visits them in that order.

    Every batch is full, and wraps around at the end of the order. The arguments are those of
    `nice`.

    Example:
        >>> import jax, sgdjax as sj
        >>> sampler, key = sj.samplers.shuffle_once(6, 3), jax.random.key(0)
        >>> sampler.draw(key, 0).indices.tolist() == sampler.draw(key, 2).indices.tolist()
        True
    """
    n, batch_size, capacity = checked_sizes(n, batch_size, capacity)
    return ShuffleOnce(batch_size, n, capacity)


def cyclic(n: int, batch_size: Any, *, capacity: int | None = None) -> Cyclic:
    """Visits the rows in the data's own order, which makes SGD the incremental gradient method.

    Every batch is full, and wraps around at the end of the data. All seeds draw the same batches.
    The arguments are those of `nice`.

    Example:
        >>> import jax, sgdjax as sj
        >>> sj.samplers.cyclic(5, 3).draw(jax.random.key(0), step=1).indices.tolist()
        [3, 4, 0]
    """
    n, batch_size, capacity = checked_sizes(n, batch_size, capacity)
    return Cyclic(batch_size, n, capacity)


def full(n: int, *, capacity: int | None = None) -> Full:
    """Takes every row, in order, at every step, which makes SGD gradient descent."""
    n, batch_size, capacity = checked_sizes(n, n, capacity)
    return Full(batch_size, n, capacity)
