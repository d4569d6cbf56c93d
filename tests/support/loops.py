"""What plain training loops need, to be compared with sweeps."""

import importlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj


def keys_of_run(seed, steps):
    """The key of a seed's initialisation, and the key of each of its steps."""

    def remember(params, state, batch, key, train):
        return params * batch, jax.random.key_data(key).astype(jnp.int32)

    def init(key):
        return 0.0, jax.random.key_data(key).astype(jnp.int32)

    problem = sj.problems.from_model(remember, [1.0], init)
    method = sj.method(problem, optax.sgd(0.0), sj.samplers.full(1))

    def step(state, _):
        return method.step(state)[0], state.model_state

    _, bits = jax.lax.scan(step, method.init(jax.random.key(seed)), length=steps + 1)
    keys = jax.random.wrap_key_data(bits.astype(jnp.uint32))
    return keys[0], keys[1:]


def batches(seed, steps, size, *arrays):
    """The batches that the default sampler gives a seed."""
    sampler = sj.samplers.nice(len(arrays[0]), size)
    draws = jax.jit(jax.vmap(sampler.draw, (None, 0)))(jax.random.key(seed), np.arange(steps))
    return [tuple(array[rows] for array in arrays) for rows in np.asarray(draws.indices)]


def flax_nnx():
    """`flax.nnx`. It lags behind the newest JAX, so its tests are skipped unless required."""
    if os.environ.get("SGDJAX_REQUIRE_NNX"):
        return importlib.import_module("flax.nnx")
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
