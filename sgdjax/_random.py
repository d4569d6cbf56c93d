"""Random keys inside pytrees of state."""

from typing import Any

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree


def is_key(leaf: Any) -> bool:
    """Whether an array, or the shape of one, holds typed keys, as from `jax.random.key`."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_raw_key(leaf: Any) -> bool:
    """Whether JAX reads an array as keys from `jax.random.PRNGKey`: rows of uint32 words."""
    if is_key(leaf) or getattr(leaf, "dtype", None) != jnp.uint32:
        return False
    return leaf.shape[-1:] == jax.eval_shape(jax.random.PRNGKey, 0).shape


def reseeded(state: PyTree, key: jax.Array) -> PyTree:
    """`state` with `key` folded into each of its keys, typed or raw, so that runs differ."""

    def reseed(leaf: Any) -> Any:
        if is_raw_key(leaf):
            return jax.random.key_data(reseed(jax.random.wrap_key_data(leaf)))
        if not is_key(leaf):
            return leaf
        word = jax.random.bits(key, dtype=jnp.uint32)
        return jax.vmap(jax.random.fold_in, (0, None))(leaf.ravel(), word).reshape(leaf.shape)

    return jax.tree.map(reseed, state)
