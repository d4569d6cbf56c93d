"""Starting points: the user's `init` is a model, or a function that makes one from a key."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from sgdjax._arrays import frozen
from sgdjax._pytree import PyTree
from sgdjax._random import is_key, is_raw_key, reseeded
from sgdjax.problems import inputs
from sgdjax.problems.parts import IsFrozen, Parts, is_nnx_module, split


def is_function(init: Any) -> bool:
    """Whether `init` makes a model. A module is callable too, but is a model itself."""
    if isinstance(init, Partial):
        return True
    return callable(init) and not is_nnx_module(init) and jax.tree_util.all_leaves([init])


def is_list_of_numbers(node: Any) -> bool:
    """Whether `node` is better read as one vector than as a pytree of scalars."""
    is_sequence = type(node) in (list, tuple) and len(node) > 0
    return is_sequence and all(isinstance(item, numbers.Number) for item in node)


def stored(init: Any, is_frozen: IsFrozen = None) -> PyTree:
    """`init` as a problem's field: a function that is a pytree, float64 arrays, or `Parts`."""
    if is_function(init):
        return init if isinstance(init, Partial) else Partial(init)
    if is_list_of_numbers(init) or hasattr(init, "iloc"):
        return inputs.real_array("init", init)
    parts = split(init, is_frozen)
    params = jax.tree.map_with_path(
        lambda path, leaf: inputs.real_array(f"init{jax.tree_util.keystr(path)}", leaf),
        parts.params,
    )
    if parts.is_all_trained:
        return params
    return dataclasses.replace(parts, params=params, buffers=stored_state(parts.buffers))


def stored_array(init: Any, shape: tuple[int, ...], hint: str = "") -> PyTree:
    """Like `stored`, for parameters that are one array of a known shape; zero by default."""
    if init is None:
        return frozen(np.zeros(shape))
    init = stored(init) if is_function(init) else inputs.real_array("init", init)
    made = shapes(init)
    if getattr(made, "shape", None) != shape:
        raise ValueError(
            f"init must give an array of shape {shape}{hint}, but gives {inputs.shapes(made)}."
        )
    return init


def stored_state(state: PyTree) -> PyTree:
    """`state` with read-only copies of its NumPy arrays."""
    return jax.tree.map(lambda x: frozen(x.copy()) if isinstance(x, np.ndarray) else x, state)


def trained(model: PyTree) -> PyTree:
    """The parameters of a model that the user gave. A pytree of floats is its own parameters."""
    return split(model).params


def drawn_parts(init: PyTree, key: jax.Array, is_frozen: IsFrozen = None) -> Parts:
    """The model that a stored `init` gives for `key`."""
    return split(init(key) if is_function(init) else init, is_frozen).on_device()


def drawn(init: PyTree, key: jax.Array) -> PyTree:
    """The parameters that a stored `init` gives for `key`, in JAX's default float."""
    return drawn_parts(init, key).params


def shapes(init: PyTree) -> PyTree:
    """The shapes of the parameters, found without computing them."""
    return require_parameters(jax.eval_shape(lambda: drawn(init, jax.random.key(0))))


def with_own_keys(make: Callable[[jax.Array], PyTree], key: jax.Array) -> PyTree:
    """`make(key)`, in which any random key that does not depend on `key` is made to."""
    leaves, structure = jax.tree.flatten(make(key))
    if any(is_key(leaf) or is_raw_key(leaf) for leaf in leaves):
        others = jax.tree.leaves(make(jax.random.fold_in(key, 1)))
        leaves = [
            leaf if new is leaf else jnp.where(jnp.all(leaf == other), new, leaf)
            for leaf, other, new in zip(leaves, others, reseeded(leaves, key), strict=True)
        ]
    return jax.tree.unflatten(structure, leaves)


def require_parameters(params: PyTree) -> PyTree:
    """Refuses a model with nothing to train."""
    if not any(leaf.size for leaf in jax.tree.leaves(params)):
        raise ValueError(
            "init gives no parameters. Pass a pytree of float arrays, or a function of a key that "
            "returns one."
        )
    return params
