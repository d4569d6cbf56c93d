"""Starting points: a pytree of parameters, or a function that makes one from a key."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from sgdjax._pytree import PyTree
from sgdjax.problems import inputs


def is_function(init: Any) -> bool:
    """Whether `init` makes parameters. A model that is a callable pytree holds them instead."""
    return isinstance(init, Partial) or (callable(init) and jax.tree_util.all_leaves([init]))


def is_list_of_numbers(node: Any) -> bool:
    """Whether `node` is better read as one vector than as a pytree of scalars."""
    is_sequence = type(node) in (list, tuple) and len(node) > 0
    return is_sequence and all(isinstance(item, numbers.Number) for item in node)


def stored(init: Any) -> PyTree:
    """`init` as a problem's field: float64 arrays, or a function that is a pytree."""
    if is_function(init):
        return init if isinstance(init, Partial) else Partial(init)
    return jax.tree.map_with_path(
        lambda path, leaf: inputs.real_array(f"init{jax.tree_util.keystr(path)}", leaf),
        init,
        is_leaf=lambda node: node is init and is_list_of_numbers(node),
    )


def stored_array(init: Any, shape: tuple[int, ...], hint: str = "") -> PyTree:
    """Like `stored`, for parameters that are one array of a known shape; zero by default."""
    if init is None:
        return inputs.frozen(np.zeros(shape))
    init = stored(init) if is_function(init) else inputs.real_array("init", init)
    made = shapes(init)
    if getattr(made, "shape", None) != shape:
        raise ValueError(
            f"init must give an array of shape {shape}{hint}, but gives {inputs.shapes(made)}."
        )
    return init


def drawn(init: PyTree, key: jax.Array) -> PyTree:
    """The parameters that a stored `init` gives for `key`, in JAX's default float."""
    params = init(key) if is_function(init) else init
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), params)


def shapes(init: PyTree) -> PyTree:
    """The shapes of the parameters, found without computing them."""
    made = jax.eval_shape(lambda: drawn(init, jax.random.key(0)))
    if not any(leaf.size for leaf in jax.tree.leaves(made)):
        raise ValueError(
            "init gives no parameters. Pass a pytree of arrays, or a function of a key that "
            "returns one."
        )
    return made
