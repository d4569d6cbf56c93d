"""What the rules share: checks on their settings, and chaining their parts in one transform.

Tracers pass every check, since sweeps and `optax.inject_hyperparams` send them.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from sgdjax._arguments import is_traced, number, whole_number
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree

Rule: TypeAlias = optax.GradientTransformationExtraArgs
Objective: TypeAlias = Callable[[PyTree], jax.Array]


def rule(*parts: optax.GradientTransformation) -> Rule:
    """Chains `parts`, and keeps the dtypes of the updates and the state, whatever the settings'."""
    chained = optax.chain(*parts)

    def init(params: PyTree) -> PyTree:
        # Optax's line searches start with weak types, so a jitted step would compile twice.
        state = chained.init(params)
        return cast_like(state, state)

    def update(
        gradient: PyTree, state: PyTree, params: PyTree = None, **extras: Any
    ) -> tuple[PyTree, PyTree]:
        return cast_like(chained.update(gradient, state, params, **extras), (gradient, state))

    return Rule(init, update)


def as_transform(optimizer: Any) -> Any:
    """`optax.MultiSteps` only acts like a transform, so this makes it one. The rest pass as is."""
    if isinstance(optimizer, optax.MultiSteps):
        return Rule(optimizer.init, optimizer.update)
    return optimizer


def searching_rule(name: str, *parts: optax.GradientTransformation) -> Rule:
    """Chains parts that evaluate the objective, and hands them `value`, `grad` and `value_fn`.

    As in Optax, other extra arguments go to `value_fn` if it names them. The rest are dropped,
    where Optax's line searches would raise.
    """
    chained = rule(*parts)

    def update(
        gradient: PyTree, state: PyTree, params: PyTree = None, **extras: Any
    ) -> tuple[PyTree, PyTree]:
        if params is None or "value" not in extras or "value_fn" not in extras:
            raise ValueError(
                f"{name} evaluates the objective, so it needs the parameters, value and value_fn. "
                "Call update(grad, state, params, value=value, grad=grad, value_fn=loss)."
            )
        value, value_fn = extras.pop("value"), extras.pop("value_fn")
        grad = extras.pop("grad", gradient)
        named = extras.keys() & inspect.signature(value_fn).parameters.keys() if extras else ()
        value_fn = functools.partial(value_fn, **{key: extras[key] for key in named})
        with full_precision():
            return chained.update(
                gradient, state, params, value=value, grad=grad, value_fn=value_fn
            )

    return Rule(chained.init, update)


def in_float32(part: optax.GradientTransformation) -> Rule:
    """`part`, with half-precision gradients widened, and so its state.

    In float16 the square of 1e-4 is 0, and in bfloat16 a sum stops growing after 256 equal terms.
    """
    inner = optax.with_extra_args_support(part)

    def update(gradient: PyTree, state: PyTree, params: PyTree = None, **extras: Any) -> Any:
        return inner.update(widened(gradient), state, params, **extras)

    return Rule(lambda params: inner.init(widened(params)), update)


def widened(tree: PyTree) -> PyTree:
    """`tree` with its half-precision leaves in float32."""
    return jax.tree.map(_at_least_float32, tree)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` in the dtypes of `like`, none weak. Leaves that match add nothing to the program."""

    def cast(leaf: jax.Array, other: Any) -> jax.Array:
        kind, dtype = jax.typeof(leaf), jax.typeof(other).dtype
        return leaf if kind.dtype == dtype and not kind.weak_type else jnp.asarray(leaf, dtype)

    return jax.tree.map(cast, tree, like)


def flatten(tree: PyTree) -> tuple[jax.Array, Callable[[jax.Array], PyTree]]:
    """One vector, at least as wide as the float32 that linear algebra needs, and the way back."""
    flat, restore = ravel_pytree(tree)
    return _at_least_float32(flat), lambda vector: restore(vector.astype(flat.dtype))


def _at_least_float32(leaf: Any) -> Any:
    return leaf if jax.typeof(leaf).dtype.itemsize >= 4 else jnp.asarray(leaf, jnp.float32)


def check_rate(learning_rate: optax.ScalarOrSchedule) -> None:
    """Requires a schedule or a number. Zero is allowed, because warm-up schedules inject it."""
    if not (callable(learning_rate) or is_traced(learning_rate)):
        number("learning_rate", _as_python(learning_rate), allow_zero=True)


def check_positive(**settings: Any) -> None:
    """Requires finite numbers above zero."""
    for name, value in _untraced(settings).items():
        number(name, value)


def check_count(**settings: Any) -> None:
    """Requires whole numbers above zero."""
    for name, value in _untraced(settings).items():
        whole_number(name, value)


def check_decay(**settings: Any) -> None:
    """Requires the weight of the past in a running average, which lies in [0, 1)."""
    for name, value in _untraced(settings).items():
        if not (_is_real(value) and 0 <= value < 1):
            raise ValueError(
                f"{name} must be at least 0 and below 1, such as 0.9, but got {value}."
            )


def check_finite(**settings: Any) -> None:
    """Requires finite numbers of either sign."""
    for name, value in _untraced(settings).items():
        if not (_is_real(value) and np.isfinite(value)):
            raise ValueError(f"{name} must be a finite number, but got {value}.")


def rate_at(learning_rate: optax.ScalarOrSchedule, count: jax.Array) -> ArrayLike:
    """The learning rate after `count` steps."""
    return learning_rate(count) if callable(learning_rate) else learning_rate


def _untraced(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: _as_python(value) for name, value in settings.items() if not is_traced(value)}


def _as_python(value: Any) -> Any:
    """Arrays as Python values: NumPy does not take bfloat16 for a number, and `jit` would trace."""
    return np.asarray(value).tolist() if isinstance(value, jax.Array) else value


def _is_real(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)
