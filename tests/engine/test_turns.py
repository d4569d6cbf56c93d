import contextlib

import jax
import jax.numpy as jnp
import pytest

from sgdjax.engine.turns import Turns


def in_a_loop(function):
    return jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: jax.vmap(function)(x), x))


@pytest.mark.parametrize(
    ("function", "platform", "devices", "waits"),
    [
        (jnp.linalg.inv, "cpu", 1, True),
        (lambda x: jnp.linalg.solve(x, x), "cpu", 1, True),
        (lambda x: jnp.linalg.eigh(x)[1], "cpu", 1, True),
        (jnp.linalg.inv, "gpu", 1, False),
        (lambda x: x @ x, "cpu", 1, False),
        (lambda x: x @ x, "cpu", 4, True),
    ],
)
def test_only_programs_that_could_deadlock_take_turns(function, platform, devices, waits):
    turn = Turns(platform, devices).of(in_a_loop(function), jnp.ones((2, 3, 3)))
    assert isinstance(turn, contextlib.nullcontext) != waits
