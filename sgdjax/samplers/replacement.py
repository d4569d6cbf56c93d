"""Rows drawn one at a time, so that a batch can repeat them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._indexing import lookup
from sgdjax._pytree import pytree, static
from sgdjax.samplers.base import (
    Batch,
    FixedSize,
    Importance,
    SecondMoments,
    checked_sizes,
    normalized_importance,
    uniform_weights,
)
from sgdjax.samplers.hashing import AliasTable, choose, stream


@pytree
class Replacement(FixedSize):
    """See `replacement`. Without importance, `table` and `row_weights` are None."""

    batch_size: Any
    table: AliasTable | None
    row_weights: Any  # 1 / (n p_i)
    n: int = static()
    capacity: int = static()

    def draw(self, key: jax.Array, step: ArrayLike) -> Batch:
        random, slots = stream(key, step), jnp.arange(self.capacity, dtype=jnp.int32)
        # Stored races are found by a hash of this trace, which `slots` here would change.
        weights = uniform_weights(self.batch_size, jnp.arange(self.capacity, dtype=jnp.int32))
        if self.table is None:
            return Batch(choose(random, slots, self.n), weights)
        indices = self.table.choose(random, slots)
        return Batch(indices, weights * lookup(self.row_weights, indices))

    def second_moments(self) -> SecondMoments:
        n, size = self.n, int(self.batch_size)
        weights = np.ones(n) if self.table is None else np.asarray(self.row_weights, np.float64)
        inclusion = 1 - (1 - 1 / (n * weights)) ** size
        return SecondMoments(1 - 1 / size, weights / (n * size), inclusion)


def replacement(
    n: int, batch_size: Any, *, importance: Importance = None, capacity: int | None = None
) -> Replacement:
    """Draws `batch_size` rows independently of each other, so a row can come up twice.

    Row i has a probability p_i in proportion to its `importance`, and the weight
    `1 / (n p_i batch_size)`.

    Args:
        n: The number of rows.
        batch_size: Rows in a batch. Without `importance`, it may be traced if `capacity` is given.
        importance: A positive score for each row, or a function of the batch size that gives them.
        capacity: The length to pad batches to. Samplers of one capacity stack and vmap.

    Example:
        >>> import jax, sgdjax as sj
        >>> sampler = sj.samplers.replacement(3, 2, importance=[1, 1, 4])
        >>> batch = sampler.draw(jax.random.key(0), step=0)
        >>> batch.weights.tolist() == [[1, 1, 0.25][row] for row in batch.indices]
        True
    """
    n, batch_size, capacity = checked_sizes(n, batch_size, capacity)
    if importance is None:
        return Replacement(batch_size, None, None, n, capacity)
    probabilities = normalized_importance(importance, batch_size, n)
    table = AliasTable.build(probabilities)
    return Replacement(batch_size, table, 1 / (n * probabilities), n, capacity)


def single(n: int, *, importance: Importance = None, capacity: int | None = None) -> Replacement:
    """Draws one row a step: `replacement` with a batch size of 1."""
    return replacement(n, 1, importance=importance, capacity=capacity)
