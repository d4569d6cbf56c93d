"""Independent (Poisson) sampling, at a cost that follows the batch size and not the number of rows.

Among rows that share a probability, a draw is a binomial number of distinct, uniform rows. Unequal
probabilities are first rounded up, so that the rows fall into a few buckets of equal probability.
The rows drawn from the buckets are candidates, and rejection sampling thins them to the true law.
"""

import bisect
import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._arguments import is_traced, number, whole_number
from sgdjax._indexing import lookup
from sgdjax._pytree import pytree, static
from sgdjax.samplers.base import (
    Batch,
    Importance,
    Sampler,
    SecondMoments,
    capped_probabilities,
    checked_rows,
    checked_sizes,
    normalized_importance,
)
from sgdjax.samplers.hashing import WORD, Stream, below, mix, permute, stream

_BUCKETS = 8
# A grid of 8 by 8 or more is well shuffled in four rounds.
_SMALLEST_BUCKET = 64
_FEISTEL_ROUNDS = 4
#: A batch overflows its capacity with a probability below this.
_OVERFLOW = 1e-12


class _Buckets(NamedTuple):
    """Bucket j holds `heights[j] << bits[j]` ranks, which follow those of bucket j - 1.

    A row's rank is its position in order of falling probability. A bucket is shuffled as a grid,
    hence its size. The last one in use can reach past the last row.
    """

    heights: Any
    bits: Any

    def sizes(self) -> np.ndarray:
        """The number of ranks in each bucket, on the host."""
        return self.heights.astype(np.int64) << self.bits


class _Bernoulli(Sampler):
    """What the uniform and the weighted independent samplers share."""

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
class Independent(_Bernoulli):
    """See `independent`. `tails` is the `_binomial_tails` of the number of rows drawn."""

    batch_size: Any
    tails: Any
    n: int = static()
    capacity: int = static()

    def draw(self, key: jax.Array, step: ArrayLike) -> Batch:
        random = stream(key, step)
        is_used = _binomial_mask(random.word(0), random.word(1), self.tails)
        indices = permute(random, jnp.arange(self.capacity, dtype=jnp.int32) % self.n, self.n)
        # About half of a batch is padding, which is cheapest to read if it is all one row.
        weights = is_used.astype(float) / jnp.asarray(self.batch_size, float)
        return Batch(jnp.where(is_used, indices, 0), weights)

    def second_moments(self) -> SecondMoments:
        return self._moments(np.full(self.n, float(self.batch_size) / self.n))


@pytree
class WeightedIndependent(_Bernoulli):
    """See `independent`. The tables over rows end with a row n of weight 0, for padding.

    Attributes:
        batch_size: The sum of the probabilities.
        tails: For each bucket, the `_binomial_tails` of its number of candidates.
        buckets: Where the buckets lie in `rows`.
        rows: The rows, in order of falling probability.
        thresholds: A candidate is kept if a random word is at most this.
        row_weights: 1 / (n p_i).
    """

    batch_size: Any
    tails: Any
    buckets: _Buckets
    rows: Any
    thresholds: Any
    row_weights: Any
    n: int = static()
    capacity: int = static()

    def draw(self, key: jax.Array, step: ArrayLike) -> Batch:
        random = stream(key, step)
        counters = 2 * jnp.arange(_BUCKETS, dtype=jnp.uint32)
        counts = _binomial_count(random.word(counters), random.word(counters + 1), self.tails)
        ranks, is_candidate = _distinct_ranks(random, self.buckets, counts, self.capacity)
        ranks = jnp.where(is_candidate, jnp.minimum(ranks, self.n), self.n)
        # Without the barrier XLA repeats the shuffle inside each lookup, at twice the cost.
        rows = lookup(self.rows, jax.lax.optimization_barrier(ranks))
        is_kept = random.word(rows + 2 * _BUCKETS) <= lookup(self.thresholds, rows)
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
    size turns out to be. This is also known as Poisson sampling. A draw costs O(capacity)
    whatever `n` is.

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
    probabilities = capped_probabilities(
        normalized_importance(importance, batch_size, n), batch_size
    )
    sampler = _weighted(n, batch_size, probabilities)
    return sampler if capacity is None else sampler.padded(capacity)


def _weighted(n: int, batch_size: float, probabilities: np.ndarray) -> WeightedIndependent:
    rows = np.argsort(-probabilities, kind="stable")
    buckets, bucket_p = _bucketed(probabilities[rows])
    sizes = buckets.sizes()
    capacity = _binomial_capacity(sizes, bucket_p)
    thresholds = np.zeros(n + 1, np.uint32)
    thresholds[rows] = np.ceil(probabilities[rows] / np.repeat(bucket_p, sizes)[:n] * WORD) - 1
    return WeightedIndependent(
        batch_size,
        _binomial_tails(sizes, bucket_p, capacity),
        buckets,
        np.append(rows, n).astype(np.int32),
        thresholds,
        np.append(1 / (n * probabilities), 0),
        n,
        capacity,
    )


def _uniform(n: int, batch_size: Any, capacity: int | None) -> Independent:
    batch_size = _checked_mean(n, batch_size)
    needed = _binomial_capacity(n, batch_size / n)
    sampler = Independent(batch_size, _binomial_tails(n, batch_size / n, needed), n, needed)
    return sampler if capacity is None else sampler.padded(capacity)


def _checked_mean(n: int, batch_size: Any) -> float:
    size = number("batch_size", batch_size)
    if size > n:
        raise ValueError(
            f"batch_size {size:.10g} is larger than the data, which has {n} rows. Use at most {n}."
        )
    return int(size) if size.is_integer() else size


def _bucketed(descending: np.ndarray) -> tuple[_Buckets, np.ndarray]:
    """Buckets that add little probability by rounding up, and the probability of each."""
    n, sums = len(descending), np.append(0, np.cumsum(descending))
    waste = sums[-1] / 1024
    while (found := _buckets_within(descending, sums, waste)) is None:
        waste *= 1.25
    if _binomial_capacity(found[0].sizes(), found[1]) < n:
        return found
    # Making every row a candidate then costs no more: one bucket, with probability 1.
    first = np.arange(_BUCKETS) == 0
    return _Buckets(np.uint32(n) * first, np.zeros(_BUCKETS, np.uint32)), first.astype(float)


def _distinct_ranks(
    random: Stream, buckets: _Buckets, counts: jax.Array, capacity: int
) -> tuple[jax.Array, jax.Array]:
    """`counts[j]` distinct, uniform ranks of each bucket j, and which slots hold one."""
    slots = jnp.arange(capacity, dtype=jnp.uint32)
    position, first, height, bits = slots, 0 * slots, buckets.heights[0], buckets.bits[0]
    taken, passed = counts[0], np.uint32(0)
    for bucket in range(1, _BUCKETS):
        passed = passed + (buckets.heights[bucket - 1] << buckets.bits[bucket - 1])
        is_reached = slots >= taken
        position = jnp.where(is_reached, slots - taken, position)
        first = jnp.where(is_reached, passed, first)
        height = jnp.where(is_reached, buckets.heights[bucket], height)
        bits = jnp.where(is_reached, buckets.bits[bucket], bits)
        taken = taken + counts[bucket]
    round_key = mix(random.low + first)
    return first + _shuffled(position, height, bits, round_key, random.high), slots < taken


def _shuffled(
    position: jax.Array, height: Any, bits: Any, round_key: jax.Array, key: jax.Array
) -> jax.Array:
    """A Feistel network on a grid. `hashing.permute` needs its size at compile time."""
    mask = (np.uint32(1) << bits) - 1
    row, column = position >> bits, position & mask
    for _ in range(_FEISTEL_ROUNDS):
        row += below(mix((column + round_key) ^ key), height)
        row = jnp.minimum(row, row - height)
        round_key += key | 1
        column = (column ^ mix((row + round_key) ^ key)) & mask
        round_key += key | 1
    return (row << bits) | column


def _buckets_within(
    descending: np.ndarray, sums: np.ndarray, waste: float
) -> tuple[_Buckets, np.ndarray] | None:
    """The longest buckets that each round up by `waste` in all, or None if rows are left over."""
    heights, bits = np.zeros((2, _BUCKETS), np.uint32)
    bucket_p = np.zeros(_BUCKETS)
    n, start = len(descending), 0

    def wasted(stop: int) -> float:
        return descending[start] * (stop - start) - (sums[stop] - sums[start])

    for bucket in range(_BUCKETS):
        size = max(bisect.bisect(range(start + 1, n + 1), waste, key=wasted), _SMALLEST_BUCKET)
        shift = size.bit_length() // 2
        height = -(-size >> shift)
        heights[bucket], bits[bucket], bucket_p[bucket] = height, shift, descending[start]
        start += height << shift
        if start >= n:
            return _Buckets(heights, bits), bucket_p
    return None


def _binomial_capacity(trials: Any, p: Any) -> int:
    """What a binomial count, or a sum of several, exceeds with probability under `_OVERFLOW`."""
    trials, p = np.atleast_1d(trials, p)
    certain = int(trials[p == 1].sum())
    trials, p = trials[p < 1], p[p < 1]
    total = int(trials.sum())
    # Hoeffding (1956): for a given mean, trials of equal probability have the heaviest tail.
    mean_p = trials @ p / max(total, 1)
    spare = bisect.bisect(range(total), -_OVERFLOW, key=lambda k: -float(_tail(k, total, mean_p)))
    return max(1, certain + spare)


def _binomial_tails(trials: Any, p: Any, length: int) -> np.ndarray:
    """P(count > k) for k in range(length), as its upper and lower words along a first axis."""
    tail = _tail(np.arange(length), np.asarray(trials)[..., None], np.asarray(p)[..., None])
    upper, fraction = np.divmod(tail * WORD, 1)
    words = np.where(tail < 1, np.stack([upper, fraction * WORD]), WORD - 1)
    return words.astype(np.uint32)


def _binomial_mask(upper: jax.Array, lower: jax.Array, tails: Any) -> jax.Array:
    """A binomial count by inversion of 64 random bits, as True in that many leading slots."""
    return (upper < tails[0]) | ((upper == tails[0]) & (lower < tails[1]))


def _binomial_count(upper: jax.Array, lower: jax.Array, tails: Any) -> jax.Array:
    """The counts, as uint32, of several binomials."""
    return jnp.sum(_binomial_mask(upper[:, None], lower[:, None], tails), axis=1, dtype=jnp.uint32)


def _tail(k: Any, trials: Any, p: Any) -> np.ndarray:
    import scipy.special

    return np.where(k < trials, scipy.special.betainc(k + 1, np.maximum(trials - k, 1), p), 0)
