"""The one form of a user's model, to which every kind of loss and module is adapted.

`initial` splits the model into parameters and state, `_in_mode` merges them for a call of the
user's code, and `_state_after` reads the next state off the model.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree
from sgdjax.problems import inputs, starts
from sgdjax.problems.base import Problem
from sgdjax.problems.parts import (
    IsFrozen,
    Parts,
    copied,
    in_inference_mode,
    is_random_state,
    name_of,
)

Regularizer = Callable[[PyTree], jax.Array]


class _WithBuffers(NamedTuple):
    """The user's own state, and the model's buffers: its arrays that are not trained."""

    state: PyTree
    buffers: list[Any]


class UserProblem(Problem):
    """A problem around the user's own model.

    Attributes:
        init: What `starts.stored` returns.
        has_fixed_parts: Whether the model holds anything but parameters.
        has_modes: Whether training differs from inference, and so may change the buffers.
        is_frozen: Says from its name whether a float array is held fixed; None if none is.
        penalty: The user's regulariser, or None.
    """

    init: Any
    has_fixed_parts: bool
    has_modes = False
    is_frozen: IsFrozen = None
    penalty: Regularizer | None = None

    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        def start(key: jax.Array) -> tuple[PyTree, PyTree]:
            parts, state = self._start(key)
            # Buffers travel in the state only if runs can differ in them.
            may_differ = parts.buffers and (self.has_modes or starts.is_function(self.init))
            return parts.params, _WithBuffers(state, parts.buffers) if may_differ else state

        return starts.with_own_keys(start, key) if self.has_modes else start(key)

    def regularizer(self, params: PyTree) -> jax.Array:
        if self.penalty is None:
            return super().regularizer(params)
        if self.has_fixed_parts:
            # A regulariser sees no state, so its model's buffers are None.
            layout = self._layout()
            params = layout.combine(layout.params_in(params), [None] * len(layout.buffers))
        return self.penalty(params)

    def combine(self, params: PyTree, state: PyTree = None) -> PyTree:
        if state is None and self.has_fixed_parts and (name := self._buffer_that_varies()):
            raise ValueError(
                f"The model's {name} is not a parameter, and differs between runs. Pass the whole "
                "run, as in sj.restore_params(problem, result.sel(seed=0, ...))."
            )
        return self._merge(params, state)

    def _start(self, key: jax.Array) -> tuple[Parts, PyTree]:
        """The model that a run starts from, and the user's own state."""
        return starts.drawn_parts(self.init, key, self.is_frozen), None

    def _layout(self) -> Parts:
        """The model's parts, with shapes in place of arrays."""
        return jax.eval_shape(lambda: self._start(jax.random.key(0))[0])

    def _merge(self, params: PyTree, state: PyTree) -> PyTree:
        """The model as the user's functions take it. `params` may be a whole model already."""
        if not self.has_fixed_parts:
            return params
        layout = self._layout()
        if layout.is_whole(params):
            return copied(params)
        if isinstance(state, _WithBuffers):
            return layout.combine(params, state.buffers)
        first = self._start(jax.random.key(0))[0] if layout.buffers else layout
        return layout.combine(params, first.buffers)

    def _in_mode(self, params: PyTree, state: PyTree, train: bool) -> PyTree:
        """The merged model, with its NNX and Equinox modules in inference mode unless it trains."""
        model = self._merge(params, state)
        return model if train else in_inference_mode(model)

    def _state_after(self, state: PyTree, model: PyTree, own: PyTree = None) -> PyTree:
        """The state that follows `state`, from the model after a call and the user's own state."""
        if isinstance(state, _WithBuffers):
            return _WithBuffers(own, self._layout().buffers_in(model))
        return own

    def _inspected(self) -> Self:
        """The problem with `has_fixed_parts` found out, once its regulariser is checked."""
        layout = self._layout()
        starts.require_parameters(layout.params)
        problem = dataclasses.replace(self, has_fixed_parts=not layout.is_all_trained)  # type: ignore[type-var]
        if self.penalty is not None:
            inputs.require_function("regularizer", self.penalty)
            inputs.require_scalar("regularizer", problem.regularizer, layout.params)
        return problem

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

    def _buffer_that_varies(self) -> str | None:
        """The name of a buffer that changes with the seed or in training. Random state aside."""
        if not isinstance(jax.eval_shape(lambda: self.initial(jax.random.key(0))[1]), _WithBuffers):
            return None
        layout = self._layout()
        watched = [i for i, x in enumerate(layout.buffers) if not is_random_state(x)]

        def changes(problem: UserProblem) -> list[jax.Array]:
            before, _ = problem._start(jax.random.key(0))
            key, rows = jax.random.key(1), jnp.arange(min(problem.n, 2))
            _, after = problem.losses(*problem.initial(key), problem.take(rows), key, True)
            return [jnp.any(before.buffers[i] != after.buffers[i]) for i in watched]

        for index, changed in zip(watched, jax.jit(changes)(self) if watched else (), strict=True):
            if changed:
                return name_of(layout.buffer_paths[index])
        return None


def users_state(state: PyTree) -> PyTree:
    """The user's own state, in new containers, since a call uses up an Equinox `State`."""
    return jax.tree.map(lambda x: x, state.state if isinstance(state, _WithBuffers) else state)
