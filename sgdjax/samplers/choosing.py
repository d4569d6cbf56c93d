"""One of many outcomes, uniformly or by weight, in constant time and with integers alone."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._indexing import lookup
from sgdjax.samplers.hashing import Stream

WORD = 2**32


def choose(random: Stream, slots: ArrayLike, count: ArrayLike) -> jax.Array:
    """An int32 from range(count) for each slot. It spends words 3 slot and 3 slot + 1."""
    # With one word, some of ten million outcomes would be 0.2% more likely than others.
    counter, count = 3 * jnp.asarray(slots, jnp.uint32), jnp.asarray(count, jnp.uint32)
    coarse, fine = random.word(counter), random.word(counter + 1)
    carry = coarse * count + _high_product(fine, count) < coarse * count
    return (_high_product(coarse, count) + carry.astype(jnp.uint32)).astype(jnp.int32)


class AliasTable(NamedTuple):
    """Walker's alias method: choose a column, then toss a coin between it and its alias.

    Attributes:
        count: The number of columns in use.
        threshold: A column stands for itself if a random word is below this.
        alias: What it stands for otherwise.
    """

    count: Any
    threshold: Any
    alias: Any

    @classmethod
    def build(cls, probabilities: np.ndarray, length: int | None = None) -> Self:
        """A table, padded to `length`, for probabilities that it keeps to 2**-32 of their mean."""
        count = len(probabilities)
        masses = _whole_masses(probabilities)
        light, heavy = np.flatnonzero(masses < WORD), np.flatnonzero(masses >= WORD)
        # Heavy outcomes take turns to top up the light columns. One that gives away more than
        # its surplus is topped up by the next.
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
        coin = random.word(3 * jnp.asarray(slots, jnp.uint32) + 2)
        return jnp.where(coin < lookup(self.threshold, column), column, lookup(self.alias, column))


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
