"""An optimizer as Python source, so that a result can say how to build it again."""

import functools
import inspect
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import sgdjax
from sgdjax.optim import protocols

#: Our rules that Optax also has: Optax's name, the arguments that it calls otherwise, and those
#: that it needs besides.
_IN_OPTAX: dict[str, tuple[str, dict[str, str], dict[str, Any]]] = {
    "sj.optim.sgd": ("optax.sgd", {}, {}),
    "sj.optim.momentum": ("optax.sgd", {"rho": "momentum"}, {}),
    "sj.optim.rmsprop": ("optax.rmsprop", {}, {"eps_in_sqrt": False}),
    "sj.optim.adam": ("optax.adam", {}, {}),
    "sj.optim.lbfgs": ("optax.lbfgs", {}, {}),
}
#: The sets of extra arguments that public rules take, fewest first, and their values in `_STEP`.
_EXTRAS: tuple[dict[str, str], ...] = (
    {},
    {"value": "value"},
    {"value": "value", "grad": "grad", "value_fn": "loss"},
    {"obj_fn": "loss"},
)
_NAMELESS = "your_function"
_STEP = """\
def step(params, state, loss):  # loss(params) is that of one batch.
    value, grad = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(grad, state, params{})
    return optax.apply_updates(params, updates), state"""
_SCHEDULE_FREE = """\
def eval_params(params, state):  # Score and keep these, not the parameters that take the steps.
    return optax.contrib.schedule_free_eval_params(state, params)"""


class Code(str):
    """An argument that is Python already, such as a variable's name."""

    def __repr__(self) -> str:
        return str(self)


def described(factory: Any) -> str:
    """A factory's name and the settings bound to it, as JSON. Empty if that cannot build it.

    The name has a dot if the factory is public. A user's own function goes by its bare name.
    """
    bound: dict[str, Any] = {}
    while not (names := [name for name, one in _public().items() if one is factory]):
        if inspect.isfunction(factory) and not str(factory.__module__).startswith("sgdjax."):
            names = [factory.__name__ if factory.__name__.isidentifier() else _NAMELESS]
            break
        if not isinstance(factory, functools.partial) or factory.args:
            return ""
        factory, bound = factory.func, factory.keywords | bound
    is_plain = all(isinstance(value, int | float | str | None) for value in bound.values())
    return json.dumps([names[0], bound]) if is_plain else ""


def is_own(description: str) -> bool:
    """Whether a `described` factory is the user's."""
    return "." not in json.loads(description)[0]


def schedule_source(description: str, settings: Mapping[str, Any], steps: int, rate: float) -> str:
    """Python for `rate` times a `described` schedule of so many steps."""
    name, bound = json.loads(description)
    if name.startswith("sj."):
        return _public()[name](steps, **{**bound, **settings}).source(rate)
    # It is called at once, since this code's own variable may take its name.
    shape = _call(name.replace(_NAMELESS, "your_schedule"), {**bound, **settings}, steps)
    return f"lambda step, shape={shape}: {rate!r} * shape(step)"


def source(description: str, settings: Mapping[str, Any]) -> tuple[str, str]:
    """The import and the call that build a `described` factory, with Optax alone if it can.

    Example:
        >>> source(described(sgdjax.optim.momentum), {"learning_rate": 0.1})
        ('import optax', 'optax.sgd(learning_rate=0.1, momentum=0.9)')
    """
    name, bound = json.loads(description)
    arguments = {**bound, **settings}
    if name == "sj.optim.momentum" and isinstance(arguments.get("learning_rate"), Code):
        # Optax's sgd scales the whole velocity by each new step size, where ours scales only g.
        rate, rho = arguments.pop("learning_rate"), arguments.pop("rho", 0.9)
        velocity = _call("optax.trace", arguments, rho)
        return "import optax", f"optax.chain(optax.sgd({rate}), {velocity})"
    if name in _IN_OPTAX and arguments.get("bias_correction", True):
        arguments.pop("bias_correction", None)
        # Our defaults are spelled out, since Optax's differ.
        arguments = _numeric_defaults(name) | arguments
        name, renamed, needed = _IN_OPTAX[name]
        arguments = {renamed.get(key, key): value for key, value in arguments.items()} | needed
    imports = {"optax": "import optax", "sj": "import sgdjax as sj"}
    return "" if is_own(description) else imports[name.split(".")[0]], _call(name, arguments)


def _call(name: str, arguments: Mapping[str, Any], *first: Any) -> str:
    order = sorted(arguments, key=lambda key: key != "learning_rate")
    named = (f"{key}={_literal(arguments[key])}" for key in order)
    return f"{name}({', '.join([*map(_literal, first), *named])})"


class Usage(NamedTuple):
    """What an optimizer needs beyond the usual Optax loop.

    Attributes:
        extras: Further arguments of its `update`, in terms of `value`, `grad` and `loss`.
        is_schedule_free: Whether it is scored at other parameters than it steps on.
    """

    extras: str = ""
    is_schedule_free: bool = False

    @property
    def functions(self) -> str:
        """Python that does what the usual loop would not. Empty if that loop does all."""
        step = _STEP.format(self.extras)
        if self.is_schedule_free:
            return f"{step}\n\n{_SCHEDULE_FREE}"
        return step if self.extras else ""


def usage(description: str, settings: Mapping[str, Any]) -> Usage | None:
    """How to run the optimizer of `source`. None if no plain loop can, as for DP-SGD."""
    name, bound = json.loads(description)
    if is_own(description):
        return Usage()
    if isinstance(settings.get("learning_rate"), Code):  # Not every rule takes a schedule.
        settings = {**settings, "learning_rate": optax.constant_schedule(1.0)}
    params = jax.ShapeDtypeStruct((2, 2), jnp.result_type(float))
    try:
        optimizer = optax.with_extra_args_support(_public()[name](**{**bound, **settings}))
        state = jax.eval_shape(optimizer.init, params)
    except (KeyError, TypeError, ValueError):  # It may also be of another version of Optax.
        return None
    extras = next((one for one in _EXTRAS if _can_update(optimizer, params, state, one)), None)
    if extras is None or protocols.needs_example_gradients(state):
        return None
    listed = "".join(f", {key}={value}" for key, value in extras.items())
    return Usage(listed, protocols.is_schedule_free(state))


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
    homes = {"sj.optim": sgdjax.optim, "sj.schedules": sgdjax.schedules}
    homes |= {"optax": optax, "optax.contrib": optax.contrib}
    return {
        f"{home}.{name}": value
        for home, module in homes.items()
        for name, value in vars(module).items()
        if callable(value) and not name.startswith("_")
    }
