"""Indexing without the checks that indices known to be in range do not need."""

from typing import Any

import jax
import jax.numpy as jnp

IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def lookup(table: Any, places: jax.Array) -> jax.Array:
    """`table[places]`, for places that are known to be in range."""
    return jnp.asarray(table).at[places].get(**IN_BOUNDS)


def entry(arrays: Any, index: Any) -> Any:
    """`array[index]` for each of a pytree's arrays, at an index that is known to be in range."""

    def of(array: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(
            array, index, keepdims=False, allow_negative_indices=False
        )

    return jax.tree.map(of, arrays)


def with_entry(array: jax.Array, index: Any, value: Any) -> jax.Array:
    """`array.at[index].set(value)`, at an index that is known to be in range."""
    return jax.lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)
