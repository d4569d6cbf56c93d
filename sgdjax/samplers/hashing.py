"""Counter-based random numbers: words, choices and permutations, each read in constant time.

A draw at batch size 1 must cost about a nanosecond, and one call to JAX's Threefry generator costs
several. Everything here is elementwise uint32 arithmetic, so a block of draws fuses into one loop
and is the same on every device, with x64 on or off.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._indexing import lookup

#: 2**32 over the golden ratio: its multiples are spread evenly over the words.
_GOLDEN = np.uint32(0x9E3779B9)
#: The number of values that a word, a uint32, can take.
WORD = 2**32
_MAX_UNROLLED_ROUNDS = 5


def mix(word: jax.Array) -> jax.Array:
    """A bijection of uint32 in which every input bit flips every output bit half of the time."""
    # The multipliers are those of the lowbias32 hash, found by C. Wellons.
    word = (word ^ (word >> 16)) * np.uint32(0x7FEB352D)
    word = (word ^ (word >> 15)) * np.uint32(0x846CA68B)
    return word ^ (word >> 16)


class Stream(NamedTuple):
    """A sequence of random words, any of which can be computed directly from 64 bits of key."""

    low: jax.Array
    high: jax.Array

    def word(self, counter: ArrayLike) -> jax.Array:
        """The words at these positions of the sequence."""
        return mix(mix(self.low + jnp.asarray(counter, jnp.uint32) * _GOLDEN) ^ self.high)


def stream(key: jax.Array, step: ArrayLike) -> Stream:
    """The stream of one step of one run."""
    *_, high, low = jax.random.key_data(key)
    # Seeds and steps are both small numbers, so the seed is hashed before they are combined.
    low = mix(low + _GOLDEN)
    high = mix(high ^ low)
    low = mix(low + mix(jnp.asarray(step, jnp.uint32) ^ high))
    return Stream(low, mix(high + low))


def below(word: jax.Array, bound: ArrayLike) -> jax.Array:
    """Scales a word to range(bound), for bounds up to 2**16."""
    return ((word >> 16) * jnp.asarray(bound, jnp.uint32)) >> 16


def choose(random: Stream, slots: ArrayLike, count: ArrayLike) -> jax.Array:
    """A uniform int32 from range(count) for each slot, from words `3 * slot` and the next."""
    # With one word, some of ten million outcomes would be 0.2% more likely than others.
    counter, count = 3 * jnp.asarray(slots, jnp.uint32), jnp.asarray(count, jnp.uint32)
    coarse, fine = random.word(counter), random.word(counter + 1)
    carry = coarse * count + _high_product(fine, count) < coarse * count
    return (_high_product(coarse, count) + carry.astype(jnp.uint32)).astype(jnp.int32)


class AliasTable(NamedTuple):
    """Walker's alias method: choose a column uniformly, then either it or its alias.

    Attributes:
        count: The number of columns in use.
        threshold: A column is the outcome if a random word is below this.
        alias: The outcome otherwise.
    """

    count: Any
    threshold: Any
    alias: Any

    @classmethod
    def build(cls, probabilities: np.ndarray, length: int | None = None) -> Self:
        """A table padded to `length`. Each probability is exact to 2**-32 of their mean.

        This is Walker's alias method, with running sums in place of its loop over outcomes.
        """
        count = len(probabilities)
        masses = _whole_masses(probabilities)
        light, heavy = np.flatnonzero(masses < WORD), np.flatnonzero(masses >= WORD)
        # Outcomes above the mean fill the other columns in order. One that gives away more than
        # its surplus has its own column filled by the next.
        needed = np.append(0, np.cumsum(WORD - masses[light]))
        spare = np.cumsum(masses[heavy] - WORD)
        overdrawn = needed[np.searchsorted(needed, spare)] - spare
        threshold, alias = np.zeros(length or count, np.uint32), np.zeros(length or count, np.int32)
        threshold[light] = masses[light]
        alias[light] = heavy[np.searchsorted(spare, needed[:-1], side="right")]
        threshold[heavy] = -overdrawn % WORD
        alias[heavy] = np.where(overdrawn > 0, np.roll(heavy, -1), heavy)
        return cls(count, threshold, alias)

    def choose(self, random: Stream, slots: ArrayLike) -> jax.Array:
        """An outcome for each slot."""
        column = choose(random, slots, self.count)
        word = random.word(3 * jnp.asarray(slots, jnp.uint32) + 2)
        return jnp.where(word < lookup(self.threshold, column), column, lookup(self.alias, column))


def _whole_masses(probabilities: np.ndarray) -> np.ndarray:
    """Integers in proportion to the probabilities, with a mean of exactly `WORD`."""
    total = len(probabilities) * WORD
    masses = (probabilities * float(total)).astype(np.int64)
    masses[: max(total - int(masses.sum()), 0)] += 1
    masses[np.argmax(masses)] += total - int(masses.sum())
    return masses


def _high_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """The upper half of a product of two uint32."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def permute(random: Stream, positions: jax.Array, n: int) -> jax.Array:
    """The values, as int32, at `positions` of a random permutation of range(n).

    Lay range(n) out in rows of a power-of-two width, the last row being short. Each round rotates
    every column by its own random amount, then every row. Rotations map this grid onto itself, so
    unlike a plain Feistel network they need no rejection loop.
    """
    if n == 1:
        return jnp.zeros_like(positions, jnp.int32)
    bits = n.bit_length() // 2
    width = np.uint32(1 << bits)
    full_rows, last_width = (np.uint32(part) for part in divmod(n, 1 << bits))

    def one_round(_: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        row, column, round_key = carry
        height = full_rows + (column < last_width).astype(jnp.uint32)
        row = _rotate(row, _amount(column, round_key, random.high, height), height)
        round_key += random.high | 1
        length = jnp.where(row < full_rows, width, last_width)
        column = _rotate(column, _amount(row, round_key, random.high, length), length)
        return row, column, round_key + (random.high | 1)

    # The offsets make each position's value uniform, whatever the short row does.
    index = _rotate(positions.astype(jnp.uint32), _offset(random.low, n), np.uint32(n))
    carry = (index >> bits, index & (width - 1), random.low)
    count = _round_count(n)
    row, column, _ = jax.lax.fori_loop(
        0, count, one_round, carry, unroll=count <= _MAX_UNROLLED_ROUNDS
    )
    return _rotate((row << bits) | column, _offset(random.high, n), np.uint32(n)).astype(jnp.int32)


def _round_count(n: int) -> int:
    """Enough rounds that no pair of positions is measurably more likely than another.

    Two positions are rotated alike throughout a round with probability about 1/n, so a small n
    needs more rounds.
    """
    return max(3, math.ceil(30 / math.log2(n)) + (8 if n < 32 else 0))


def _amount(line: jax.Array, round_key: jax.Array, key: jax.Array, length: jax.Array) -> jax.Array:
    return below(mix((line + round_key) ^ key), length)


def _rotate(place: jax.Array, amount: jax.Array, length: jax.Array | np.uint32) -> jax.Array:
    # The sum modulo `length`: if it is below `length`, the unsigned difference wraps and is huge.
    return jnp.minimum(place + amount, place + amount - length)


def _offset(word: jax.Array, n: int) -> jax.Array:
    return word % np.uint32(n)
