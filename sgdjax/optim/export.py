"""An optimizer as Python source, so that a result can say how to build it again."""

import functools
import inspect
import json
from collections.abc import Mapping
from typing import Any

import optax

import sgdjax

#: Our rules that Optax also has, at a constant step size: Optax's name, the arguments that it
#: calls otherwise, and those that it needs besides.
_IN_OPTAX: dict[str, tuple[str, dict[str, str], dict[str, Any]]] = {
    "sj.optim.sgd": ("optax.sgd", {}, {}),
    "sj.optim.momentum": ("optax.sgd", {"rho": "momentum"}, {}),
    "sj.optim.rmsprop": ("optax.rmsprop", {}, {"eps_in_sqrt": False}),
    "sj.optim.adam": ("optax.adam", {}, {}),
}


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
