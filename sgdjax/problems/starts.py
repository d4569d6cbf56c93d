"""Starting points: the user's `init` is a model, or a function that makes one from a key."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from sgdjax._arrays import frozen
from sgdjax._pytree import PyTree
from sgdjax._random import is_key, is_raw_key, reseeded
from sgdjax.problems import inputs
from sgdjax.problems.base import Problem
from sgdjax.problems.parts import (
    IsFrozen,
    Parts,
    copied,
    is_nnx_module,
    is_random_state,
    name_of,
    split,
)


class UserProblem(Problem):
    """A problem around the user's own model.

    The model's buffers, its arrays that are not trained, travel in the state if runs can differ in
    them.

    Attributes:
        init: What `stored` returns.
        has_fixed_parts: Whether the model holds anything but parameters.
    """

    init: Any
    has_fixed_parts: bool

    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        start = self._parts(key)
        return start.params, start.buffers if start.buffers and is_function(self.init) else None

    def combine(self, params: PyTree, state: PyTree = None) -> PyTree:
        if state is None and self.has_fixed_parts and (name := self._buffer_that_varies()):
            raise ValueError(
                f"The model's {name} is not a parameter, and differs between runs. Pass the whole "
                "run, as in sj.restore_params(problem, result.sel(seed=0, ...))."
            )
        return self._model(params, self._buffers(state))

    def _parts(self, key: jax.Array) -> Parts:
        """The model that a run starts from."""
        return drawn_parts(self.init, key)

    def _buffers(self, state: PyTree) -> list[Any] | None:
        """The buffers that `state` holds, if any."""
        return state

    def _layout(self) -> Parts:
        """`_parts` with shapes in place of arrays."""
        return jax.eval_shape(lambda: self._parts(jax.random.key(0)))

    def _inspected(self) -> Self:
        """The problem with `has_fixed_parts` found out."""
        layout = self._layout()
        require_parameters(layout.params)
        return dataclasses.replace(self, has_fixed_parts=not layout.is_all_trained)  # type: ignore[type-var]

    def _model(self, params: PyTree, buffers: list[Any] | None) -> PyTree:
        """The model as the user's functions take it. `params` may be a whole model already."""
        if not self.has_fixed_parts:
            return params
        layout = self._layout()
        if layout.is_whole(params):
            return copied(params)
        if buffers is None and layout.buffers:
            buffers = self._parts(jax.random.key(0)).buffers
        return layout.combine(params, buffers or [])

    def _model_without_buffers(self, params: PyTree) -> PyTree:
        """The model for a regulariser, which sees no state: its buffers are None."""
        if not self.has_fixed_parts:
            return params
        layout = self._layout()
        return layout.combine(layout.params_in(params), [None] * len(layout.buffers))

    def _require_scalar(self, name: str, fn: Any, *arguments: Any) -> None:
        """Requires that `fn(model, *arguments)` gives one number, and leaves the model as it is."""
        layout = self._layout()

        def call(params: PyTree, buffers: list[Any], *arguments: Any) -> Any:
            model = layout.combine(params, buffers)
            value = fn(model, *arguments)
            after = layout.buffers_in(model)
            for path, old, new in zip(layout.buffer_paths, buffers, after, strict=True):
                if new is not old:
                    raise ValueError(
                        f"{name} updates the model's {name_of(path)}, but this problem keeps no "
                        "state between steps. For dropout or batch statistics, use "
                        "sj.problems.from_module or from_model. To turn them off, call .eval() "
                        "on the module."
                    )
            return value

        inputs.require_function(name, fn)
        inputs.require_scalar(name, call, layout.params, layout.buffers, *arguments)

    def _check_regularizer(self, regularizer: Any) -> None:
        if regularizer is not None:
            inputs.require_function("regularizer", regularizer)
            inputs.require_scalar("regularizer", self.regularizer, self._layout().params)

    def _buffer_that_varies(self) -> str | None:
        """The name of a buffer that changes with the seed or in training. Random state aside."""
        if not self._buffers(jax.eval_shape(lambda: self.initial(jax.random.key(0))[1])):
            return None
        layout = self._layout()
        watched = [i for i, x in enumerate(layout.buffers) if not is_random_state(x)]

        def changes(problem: UserProblem) -> list[jax.Array]:
            before = problem._parts(jax.random.key(0)).buffers
            key, rows = jax.random.key(1), jnp.arange(min(problem.n, 2))
            _, state = problem.losses(*problem.initial(key), problem.take(rows), key, True)
            after = problem._buffers(state) or []
            return [jnp.any(before[i] != after[i]) for i in watched]

        for index, changed in zip(watched, jax.jit(changes)(self) if watched else (), strict=True):
            if changed:
                return name_of(layout.buffer_paths[index])
        return None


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
