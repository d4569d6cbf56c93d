"""Random keys inside pytrees of state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree
from sgdjax._traces.jaxprs import arguments_reaching


def is_key(leaf: Any) -> bool:
    """Whether an array, or the shape of one, holds typed keys, as from `jax.random.key`."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_raw_key(leaf: Any) -> bool:
    """Whether JAX reads an array as keys from `jax.random.PRNGKey`: rows of uint32 words."""
    if is_key(leaf) or getattr(leaf, "dtype", None) != jnp.uint32:
        return False
    return leaf.shape[-1:] == jax.eval_shape(jax.random.PRNGKey, 0).shape


def reseeded(state: PyTree, key: jax.Array, use: Callable[[PyTree], Any] | None = None) -> PyTree:
    """`state` with `key` folded into each of its keys, typed or raw, so that runs differ.

    A raw key looks like any pair of counters. Given a function that uses the state, such a pair
    counts as a key only if the function's trace draws from it.
    """
    leaves, structure = jax.tree.flatten(state)
    raw = {at for at, leaf in enumerate(leaves) if is_raw_key(leaf)}
    if raw and use is not None:
        raw &= arguments_reaching(jax.make_jaxpr(use)(state), "random_wrap")

    def reseed(keys: jax.Array) -> jax.Array:
        word = jax.random.bits(key, dtype=jnp.uint32)
        return jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), word).reshape(keys.shape)

    for at, leaf in enumerate(leaves):
        if at in raw:
            leaves[at] = jax.random.key_data(reseed(jax.random.wrap_key_data(leaf)))
        elif is_key(leaf):
            leaves[at] = reseed(leaf)
    return jax.tree.unflatten(structure, leaves)
