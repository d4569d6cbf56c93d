"""Counter-based random words, the same on every device and with x64 on or off.

A draw at batch size 1 must cost about a nanosecond, and one Threefry call costs several.
Everything here is elementwise uint32 arithmetic, so a block of draws fuses into one loop.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_GOLDEN = np.uint32(0x9E3779B9)


def mix(word: jax.Array) -> jax.Array:
    """A bijection of uint32 in which every input bit flips every output bit half of the time."""
    # The multipliers are those of the lowbias32 hash, found by C. Wellons.
    word = (word ^ (word >> 16)) * np.uint32(0x7FEB352D)
    word = (word ^ (word >> 15)) * np.uint32(0x846CA68B)
    return word ^ (word >> 16)


class Stream(NamedTuple):
    """64 bits that stand for an endless row of random words."""

    low: jax.Array
    high: jax.Array

    def word(self, counter: ArrayLike) -> jax.Array:
        """The words at these places of the row."""
        return mix(mix(self.low + jnp.asarray(counter, jnp.uint32) * _GOLDEN) ^ self.high)


def stream(key: jax.Array, step: ArrayLike) -> Stream:
    """The stream of one step of one run."""
    *_, high, low = jax.random.key_data(key)
    # Seeds are small neighbouring numbers: spread them before the step meets them.
    low = mix(low + _GOLDEN)
    high = mix(high ^ low)
    low = mix(low + mix(jnp.asarray(step, jnp.uint32) ^ high))
    return Stream(low, mix(high + low))


def below(word: jax.Array, bound: ArrayLike) -> jax.Array:
    """Scales a word to range(bound), for bounds up to 2**16."""
    return ((word >> 16) * jnp.asarray(bound, jnp.uint32)) >> 16
