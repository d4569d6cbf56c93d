"""Binomial counts, drawn by comparing 64 random bits with a table that the host makes."""

import bisect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.samplers.choosing import WORD

#: A batch overflows its capacity with a probability below this.
OVERFLOW = 1e-12


def capacity(trials: Any, chances: Any) -> int:
    """A length that a binomial count, or a sum of several, all but never exceeds."""
    trials, chances = np.atleast_1d(trials, chances)
    certain = int(trials[chances == 1].sum())
    trials, chances = trials[chances < 1], chances[chances < 1]
    total = int(trials.sum())
    # Hoeffding (1956): of all coins with a given mean, equal ones have the heaviest tail.
    chance = trials @ chances / max(total, 1)
    spare = bisect.bisect(range(total), -OVERFLOW, key=lambda k: -float(_tail(k, total, chance)))
    return max(1, certain + spare)


def tails(trials: Any, chances: Any, length: int) -> np.ndarray:
    """P(count > k) for k in range(length), as its upper and lower words along a first axis."""
    tail = _tail(np.arange(length), np.asarray(trials)[..., None], np.asarray(chances)[..., None])
    upper, fraction = np.divmod(tail * WORD, 1)
    words = np.where(tail < 1, np.stack([upper, fraction * WORD]), WORD - 1)
    return words.astype(np.uint32)


def filled(upper: jax.Array, lower: jax.Array, tails: Any) -> jax.Array:
    """True in as many leading places as the count that two random words stand for."""
    return (upper < tails[0]) | ((upper == tails[0]) & (lower < tails[1]))


def count(upper: jax.Array, lower: jax.Array, tails: Any) -> jax.Array:
    """The counts, as uint32, of several binomials."""
    return jnp.sum(filled(upper[:, None], lower[:, None], tails), axis=1, dtype=jnp.uint32)


def _tail(k: Any, trials: Any, chance: Any) -> np.ndarray:
    import scipy.special

    return np.where(k < trials, scipy.special.betainc(k + 1, np.maximum(trials - k, 1), chance), 0)
