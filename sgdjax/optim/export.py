"""An optimizer as Python source, so that a result can say how to build it again."""

import functools
import inspect
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

import sgdjax
from sgdjax.optim import protocols

#: Our rules that Optax also has, at a constant step size: Optax's name, the arguments that it
#: calls otherwise, and those that it needs besides.
_IN_OPTAX: dict[str, tuple[str, dict[str, str], dict[str, Any]]] = {
    "sj.optim.sgd": ("optax.sgd", {}, {}),
    "sj.optim.momentum": ("optax.sgd", {"rho": "momentum"}, {}),
    "sj.optim.rmsprop": ("optax.rmsprop", {}, {"eps_in_sqrt": False}),
    "sj.optim.adam": ("optax.adam", {}, {}),
}
#: The sets of extra arguments that public rules take, fewest first, and their values in `_STEP`.
_EXTRAS: tuple[dict[str, str], ...] = (
    {},
    {"value": "value"},
    {"value": "value", "grad": "grad", "value_fn": "loss"},
    {"obj_fn": "loss"},
)
_STEP = """\
def step(params, state, loss):  # loss(params) is that of one batch.
    value, grad = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(grad, state, params{})
    return optax.apply_updates(params, updates), state"""
_SCHEDULE_FREE = """\
def eval_params(params, state):  # Score and keep these, not the parameters that take the steps.
    return optax.contrib.schedule_free_eval_params(state, params)"""


def described(factory: Any) -> str:
    """A factory's public name and the settings bound to it, as JSON. Empty if it has none."""
    bound: dict[str, Any] = {}
    while not (names := [name for name, one in _public().items() if one is factory]):
        if not isinstance(factory, functools.partial) or factory.args:
            return ""
        factory, bound = factory.func, factory.keywords | bound
    is_plain = all(isinstance(value, int | float | str | None) for value in bound.values())
    return json.dumps([names[0], bound]) if is_plain else ""


def source(description: str, settings: Mapping[str, Any]) -> tuple[str, str]:
    """The import and the call that build a `described` factory, with Optax alone if it can.

    Example:
        >>> source(described(sgdjax.optim.momentum), {"learning_rate": 0.1})
        ('import optax', 'optax.sgd(learning_rate=0.1, momentum=0.9)')
    """
    name, bound = json.loads(description)
    arguments = {**bound, **settings}
    if name in _IN_OPTAX and arguments.get("bias_correction", True):
        arguments.pop("bias_correction", None)
        # Our defaults are spelled out, since Optax's differ.
        arguments = _numeric_defaults(name) | arguments
        name, renamed, needed = _IN_OPTAX[name]
        arguments = {renamed.get(key, key): value for key, value in arguments.items()} | needed
    order = sorted(arguments, key=lambda key: key != "learning_rate")
    call = f"{name}({', '.join(f'{key}={_literal(arguments[key])}' for key in order)})"
    return "import optax" if name.startswith("optax") else "import sgdjax as sj", call


def training_step(description: str, settings: Mapping[str, Any]) -> str | None:
    """Functions that run the `optimizer` of `source`, if the usual Optax loop would not.

    Empty if that loop does. None if these cannot either, as for DP-SGD, which needs the gradient of
    each example.
    """
    name, bound = json.loads(description)
    try:
        optimizer = optax.with_extra_args_support(_public()[name](**{**bound, **settings}))
    except (KeyError, TypeError):  # A stored result can come from another version of Optax.
        return None
    params = jax.ShapeDtypeStruct((2, 2), jnp.result_type(float))
    state = jax.eval_shape(optimizer.init, params)
    extras = next((one for one in _EXTRAS if _can_update(optimizer, params, state, one)), None)
    if extras is None or protocols.needs_example_gradients(state):
        return None
    step = _STEP.format("".join(f", {key}={value}" for key, value in extras.items()))
    if protocols.is_schedule_free(state):
        return f"{step}\n\n{_SCHEDULE_FREE}"
    return step if extras else ""


def _can_update(optimizer: Any, params: Any, state: Any, extras: dict[str, str]) -> bool:
    def update(params: jax.Array, state: optax.OptState) -> Any:
        values = {"value": params.sum(), "grad": params, "loss": jnp.sum}
        return optimizer.update(params, state, params, **{k: values[v] for k, v in extras.items()})

    try:
        jax.eval_shape(update, params, state)
    except (TypeError, ValueError):
        return False
    return True


def _numeric_defaults(name: str) -> dict[str, Any]:
    parameters = inspect.signature(_public()[name]).parameters.values()
    return {one.name: one.default for one in parameters if isinstance(one.default, float)}


def _literal(value: Any) -> str:
    return f"float('{value}')" if repr(value) in ("inf", "-inf", "nan") else repr(value)


@functools.cache
def _public() -> dict[str, Any]:
    homes = {"sj.optim": sgdjax.optim, "optax": optax, "optax.contrib": optax.contrib}
    return {
        f"{home}.{name}": value
        for home, module in homes.items()
        for name, value in vars(module).items()
        if callable(value) and not name.startswith("_")
    }
