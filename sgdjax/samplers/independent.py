"""Independent sampling: as if each row tossed its own coin, at the cost of the heads alone.

Among rows that share a probability, the heads are a binomial number of distinct, uniform rows.
Unequal probabilities are rounded up to a few levels, and a second coin undoes the rounding.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._arguments import is_traced, number, whole_number
from sgdjax._indexing import lookup
from sgdjax._pytree import pytree, static
from sgdjax.samplers import binomial, levels
from sgdjax.samplers.base import Batch, Sampler, SecondMoments, checked_rows, checked_sizes
from sgdjax.samplers.choosing import WORD
from sgdjax.samplers.hashing import stream
from sgdjax.samplers.importance import Importance, capped, shares
from sgdjax.samplers.permutation import permute


class _Coins(Sampler):
    tails: Any
    can_pad = True
    name = "independent"

    def padded(self, capacity: int) -> Self:
        spare = whole_number("capacity", capacity, minimum=self.capacity) - self.capacity
        pad = jnp.pad if is_traced(self.tails) else np.pad
        tails = pad(self.tails, [(0, 0)] * (self.tails.ndim - 1) + [(0, spare)])
        return dataclasses.replace(self, tails=tails, capacity=capacity)  # type: ignore[type-var]

    @property
    def is_padded(self) -> bool:
        return not (self.batch_size == self.n == self.capacity)

    def _moments(self, inclusion: np.ndarray) -> SecondMoments:
        return SecondMoments(1.0, (1 - inclusion) / (self.n**2 * inclusion), inclusion)


@pytree
class Independent(_Coins):
    """See `independent`. `tails` is the `binomial.tails` of the number of rows drawn."""

    batch_size: Any
    tails: Any
    n: int = static()
    capacity: int = static()

    def draw(self, key: jax.Array, step: ArrayLike) -> Batch:
        random = stream(key, step)
        is_used = binomial.filled(random.word(0), random.word(1), self.tails)
        indices = permute(random, jnp.arange(self.capacity, dtype=jnp.int32) % self.n, self.n)
        # About half of a batch is padding, which is cheapest to read if it is all one row.
        weights = is_used.astype(float) / jnp.asarray(self.batch_size, float)
        return Batch(jnp.where(is_used, indices, 0), weights)

    def second_moments(self) -> SecondMoments:
        return self._moments(np.full(self.n, float(self.batch_size) / self.n))


@pytree
class WeightedIndependent(_Coins):
    """See `independent`. The tables over rows end with a row n of weight 0, for padding.

    Attributes:
        batch_size: The sum of the probabilities.
        tails: For each level, the `binomial.tails` of its number of candidates.
        grids: Where the levels lie in `rows`.
        rows: The rows, in order of falling probability.
        thresholds: A candidate is kept if a random word is at most this.
        row_weights: 1 / (n p_i).
    """

    batch_size: Any
    tails: Any
    grids: levels.Grids
    rows: Any
    thresholds: Any
    row_weights: Any
    n: int = static()
    capacity: int = static()

    def draw(self, key: jax.Array, step: ArrayLike) -> Batch:
        random = stream(key, step)
        counters = 2 * jnp.arange(levels.COUNT, dtype=jnp.uint32)
        counts = binomial.count(random.word(counters), random.word(counters + 1), self.tails)
        ranks, is_candidate = levels.distinct_ranks(random, self.grids, counts, self.capacity)
        ranks = jnp.where(is_candidate, jnp.minimum(ranks, self.n), self.n)
        # Without the barrier XLA repeats the shuffle inside each lookup, at twice the cost.
        rows = lookup(self.rows, jax.lax.optimization_barrier(ranks))
        is_kept = random.word(rows + 2 * levels.COUNT) <= lookup(self.thresholds, rows)
        weights = jnp.where(is_kept, lookup(self.row_weights, rows), 0)
        return Batch(jnp.minimum(rows, self.n - 1), weights)

    def second_moments(self) -> SecondMoments:
        inclusion = 1 / (self.n * np.asarray(self.row_weights, np.float64)[:-1])
        return self._moments(np.minimum(inclusion, 1))


def independent(
    n: int, batch_size: Any, *, importance: Importance = None, capacity: int | None = None
) -> Sampler:
    """Takes each row i with its own probability p_i, independently of the others.

    A batch has a random size, and can be empty. A row's weight is `1 / (n p_i)`, whatever the
    size turns out to be. A draw costs O(capacity) whatever `n` is.

    Args:
        n: The number of rows.
        batch_size: The mean size of a batch, which need not be whole. Without `importance`, it
            may be traced if `capacity` is given.
        importance: A positive score for each row, or a function of the batch size that gives
            them. The p_i are in proportion to the scores, but capped at 1.
        capacity: The length of a batch's arrays. It defaults to, and cannot be below, the least
            that a draw overflows with a probability under 1e-12.

    Example:
        >>> import sgdjax as sj
        >>> sj.samplers.independent(10_000, 64).capacity
        128
        >>> sj.samplers.independent(3, 2, importance=[1, 3, 100]).second_moments().inclusion
        array([0.25, 0.75, 1.  ])
    """
    n = checked_rows(n)
    if is_traced(batch_size) and importance is None:
        _, _, capacity = checked_sizes(n, batch_size, capacity)
        # Tables need float64, so the host makes them: once for the sampler, not for each draw.
        tails = jax.pure_callback(
            lambda size: _uniform(n, size, capacity).tails,
            jax.ShapeDtypeStruct((2, capacity), jnp.uint32),
            batch_size,
            vmap_method="sequential",
        )
        return Independent(batch_size, tails, n, capacity)
    if importance is None:
        return _uniform(n, batch_size, capacity)
    batch_size = batch_size if is_traced(batch_size) else _checked_mean(n, batch_size)
    probabilities = capped(shares(importance, batch_size, n), batch_size)
    sampler = _weighted(n, batch_size, probabilities)
    return sampler if capacity is None else sampler.padded(capacity)


def _weighted(n: int, batch_size: float, probabilities: np.ndarray) -> WeightedIndependent:
    rows = np.argsort(-probabilities, kind="stable")
    grids, chances = levels.split(probabilities[rows])
    sizes = grids.sizes()
    capacity = binomial.capacity(sizes, chances)
    thresholds = np.zeros(n + 1, np.uint32)
    thresholds[rows] = np.ceil(probabilities[rows] / np.repeat(chances, sizes)[:n] * WORD) - 1
    return WeightedIndependent(
        batch_size,
        binomial.tails(sizes, chances, capacity),
        grids,
        np.append(rows, n).astype(np.int32),
        thresholds,
        np.append(1 / (n * probabilities), 0),
        n,
        capacity,
    )


def _uniform(n: int, batch_size: Any, capacity: int | None) -> Independent:
    batch_size = _checked_mean(n, batch_size)
    needed = binomial.capacity(n, batch_size / n)
    sampler = Independent(batch_size, binomial.tails(n, batch_size / n, needed), n, needed)
    return sampler if capacity is None else sampler.padded(capacity)


def _checked_mean(n: int, batch_size: Any) -> float:
    size = number("batch_size", batch_size)
    if size > n:
        raise ValueError(
            f"batch_size {size:.10g} is larger than the data, which has {n} rows. Use at most {n}."
        )
    return int(size) if size.is_integer() else size
