import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgdjax._random import reseeded


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_every_key_differs_by_seed_and_keeps_its_type(make):
    state = {"one": make(0), "many": jax.random.split(make(1), 3)}
    runs = [jax.jit(reseeded)(state, jax.random.key(seed)) for seed in (0, 1)]
    keys = [key for run in (state, *runs) for key in (run["one"], *run["many"])]
    assert len({float(jax.random.uniform(key)) for key in keys}) == 12
    assert jax.tree.map(jax.typeof, runs[0]) == jax.tree.map(jax.typeof, state)


def test_other_leaves_are_left_alone():
    state = [jnp.uint32(3), np.ones(3, np.uint32), np.ones(2, np.int32), jnp.ones(2), 0.5]
    after = reseeded(state, jax.random.key(0))
    assert all(new is old for new, old in zip(after, state, strict=True))
