"""Falling probabilities, rounded up to a few levels, and distinct rows within each level."""

import bisect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.samplers import binomial
from sgdjax.samplers.hashing import Stream, below, mix

COUNT = 8
# A grid of 8 by 8 or more is well shuffled in four rounds.
_SMALLEST = 64
_ROUNDS = 4


class Grids(NamedTuple):
    """Level j is a grid of `heights[j] << bits[j]` ranks, which follow those of level j - 1.

    The last grid in use can reach past the last row.
    """

    heights: Any
    bits: Any

    def sizes(self) -> np.ndarray:
        """The number of ranks in each level, on the host."""
        return self.heights.astype(np.int64) << self.bits


def split(falling: np.ndarray) -> tuple[Grids, np.ndarray]:
    """Levels that waste little probability by rounding up, and the probability of each."""
    n, sums = len(falling), np.append(0, np.cumsum(falling))
    waste = sums[-1] / 1024
    while (found := _split_within(falling, sums, waste)) is None:
        waste *= 1.25
    if binomial.capacity(found[0].sizes(), found[1]) < n:
        return found
    # Then a coin for every row is no dearer, and any order of a single column will do.
    first = np.arange(COUNT) == 0
    return Grids(np.uint32(n) * first, np.zeros(COUNT, np.uint32)), first.astype(float)


def distinct_ranks(
    random: Stream, grids: Grids, counts: jax.Array, capacity: int
) -> tuple[jax.Array, jax.Array]:
    """`counts[j]` distinct, uniform ranks of each level j, and which slots hold one."""
    slots = jnp.arange(capacity, dtype=jnp.uint32)
    position, first, height, bits = slots, 0 * slots, grids.heights[0], grids.bits[0]
    taken, passed = counts[0], np.uint32(0)
    for level in range(1, COUNT):
        passed = passed + (grids.heights[level - 1] << grids.bits[level - 1])
        is_reached = slots >= taken
        position = jnp.where(is_reached, slots - taken, position)
        first = jnp.where(is_reached, passed, first)
        height = jnp.where(is_reached, grids.heights[level], height)
        bits = jnp.where(is_reached, grids.bits[level], bits)
        taken = taken + counts[level]
    salt = mix(random.low + first)
    return first + _shuffled(position, height, bits, salt, random.high), slots < taken


def _shuffled(
    position: jax.Array, height: Any, bits: Any, salt: jax.Array, pepper: jax.Array
) -> jax.Array:
    """A Feistel network on a grid. `permutation.permute` needs its size at compile time."""
    mask = (np.uint32(1) << bits) - 1
    row, column = position >> bits, position & mask
    for _ in range(_ROUNDS):
        row += below(mix((column + salt) ^ pepper), height)
        row = jnp.minimum(row, row - height)
        salt += pepper | 1
        column = (column ^ mix((row + salt) ^ pepper)) & mask
        salt += pepper | 1
    return (row << bits) | column


def _split_within(
    falling: np.ndarray, sums: np.ndarray, waste: float
) -> tuple[Grids, np.ndarray] | None:
    """Levels that are as long as this waste in each allows, or None if they leave rows out."""
    heights, bits = np.zeros((2, COUNT), np.uint32)
    chances = np.zeros(COUNT)
    n, start = len(falling), 0

    def wasted(stop: int) -> float:
        return falling[start] * (stop - start) - (sums[stop] - sums[start])

    for level in range(COUNT):
        size = max(bisect.bisect(range(start + 1, n + 1), waste, key=wasted), _SMALLEST)
        shift = size.bit_length() // 2
        height = -(-size >> shift)
        heights[level], bits[level], chances[level] = height, shift, falling[start]
        start += height << shift
        if start >= n:
            return Grids(heights, bits), chances
    return None
