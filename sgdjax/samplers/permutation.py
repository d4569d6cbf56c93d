"""A random permutation of range(n) that can be read at any position in constant time.

Lay range(n) out in rows of a power-of-two width, the last row being short. Each round rotates
every column by its own random amount, then every row. Rotations are bijections of the ragged
grid itself, so unlike a plain Feistel network this needs no rejection loop.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.samplers.hashing import Stream, below, mix

_MOST_UNROLLED_ROUNDS = 5


def permute(random: Stream, positions: jax.Array, n: int) -> jax.Array:
    """The values, as int32, at `positions` of the permutation that `random` picks."""
    if n == 1:
        return jnp.zeros_like(positions, jnp.int32)
    bits = n.bit_length() // 2
    width = np.uint32(1 << bits)
    full_rows, last_width = (np.uint32(part) for part in divmod(n, 1 << bits))

    def one_round(_: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        row, column, salt = carry
        height = full_rows + (column < last_width).astype(jnp.uint32)
        row = _rotate(row, _amount(column, salt, random.high, height), height)
        salt += random.high | 1
        length = jnp.where(row < full_rows, width, last_width)
        column = _rotate(column, _amount(row, salt, random.high, length), length)
        return row, column, salt + (random.high | 1)

    # The offsets make each position's value uniform, whatever the short row does.
    index = _rotate(positions.astype(jnp.uint32), _offset(random.low, n), np.uint32(n))
    carry = (index >> bits, index & (width - 1), random.low)
    count = rounds(n)
    row, column, _ = jax.lax.fori_loop(
        0, count, one_round, carry, unroll=count <= _MOST_UNROLLED_ROUNDS
    )
    return _rotate((row << bits) | column, _offset(random.high, n), np.uint32(n)).astype(jnp.int32)


def rounds(n: int) -> int:
    """Enough rounds that no pair of positions is measurably more likely than another.

    Two positions move as one through a round with probability about 1/n, and small grids need
    more rounds for the same safety.
    """
    return max(3, math.ceil(30 / math.log2(n)) + (8 if n < 32 else 0))


def _amount(line: jax.Array, salt: jax.Array, pepper: jax.Array, length: jax.Array) -> jax.Array:
    return below(mix((line + salt) ^ pepper), length)


def _rotate(place: jax.Array, amount: jax.Array, length: jax.Array | np.uint32) -> jax.Array:
    # Below `length` the unsigned difference wraps round to a huge number.
    return jnp.minimum(place + amount, place + amount - length)


def _offset(word: jax.Array, n: int) -> jax.Array:
    return word % np.uint32(n)
