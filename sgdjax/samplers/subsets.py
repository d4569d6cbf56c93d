"""Uniform batches without replacement."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._pytree import pytree, static
from sgdjax.samplers.base import Batch, Sampler, SecondMoments, checked_sizes, uniform_weights
from sgdjax.samplers.hashing import stream
from sgdjax.samplers.permutation import permute


@pytree
class Nice(Sampler):
    """See `nice`."""

    batch_size: Any
    n: int = static()
    capacity: int = static()

    def draw(self, key: jax.Array, step: ArrayLike) -> Batch:
        positions = jnp.arange(self.capacity, dtype=jnp.int32) % self.n
        indices = permute(stream(key, step), positions, self.n)
        return Batch(indices, uniform_weights(self.batch_size, self.capacity))

    def second_moments(self) -> SecondMoments:
        n, size = self.n, int(self.batch_size)
        left_out = (n - size) / (size * max(n - 1, 1))
        return SecondMoments(1 - left_out, np.full(n, left_out / n), np.full(n, size / n))

    def count(self, batch: Batch) -> ArrayLike:
        return self.batch_size


def nice(n: int, batch_size: Any, *, capacity: int | None = None) -> Nice:
    """Draws `batch_size` distinct rows, every subset being equally likely, afresh at each step.

    A draw costs O(batch_size) whatever `n` is.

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
