"""Factories: functions such as `optax.adam` that build an optimizer from its settings."""

import contextlib
import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from sgdjax._arguments import is_traced
from sgdjax._pytree import PyTree
from sgdjax.optim import protocols
from sgdjax.optim._rules import Rule
from sgdjax.optim._rules import as_transform as as_transform
from sgdjax.optim.averaging import averaged
from sgdjax.optim.first_order import adagrad, adam, momentum, polyak, rmsprop, sgd
from sgdjax.optim.gradient_free import random_search
from sgdjax.optim.proximal import subgradient
from sgdjax.optim.quasi_newton import bfgs, lbfgs
from sgdjax.optim.second_order import newton

Factory: TypeAlias = Callable[..., optax.GradientTransformation]

_OWN = (
    *(sgd, subgradient, momentum, adagrad, rmsprop, adam, polyak),
    *(random_search, newton, bfgs, lbfgs),
)
#: An export with a step size is an optimizer, unless its name begins with one of these.
_SKIPPED = "scale_by_", "_"
_HOMES = {"optax": optax, "optax.contrib": optax.contrib}


class RateArgument(NamedTuple):
    """What a factory does with `learning_rate`.

    Attributes:
        is_accepted: Whether it has that argument. `optax.polyak_sgd` does not.
        is_required: Whether it fails without it, as `optax.adam` does.
        default: Its own default, if that is a number. That of `optax.lbfgs` is None.
    """

    is_accepted: bool
    is_required: bool
    default: float | None = None


def rate_argument(factory: Factory) -> RateArgument:
    """Reads from a factory's signature what it does with `learning_rate`.

    Example:
        >>> rate_argument(optax.adadelta)
        RateArgument(is_accepted=True, is_required=False, default=None)
    """
    parameters = inspect.signature(factory).parameters
    if "learning_rate" not in parameters:
        is_open = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return RateArgument(is_open, is_open)
    default = parameters["learning_rate"].default
    is_number = isinstance(default, int | float)
    return RateArgument(True, default is inspect.Parameter.empty, default if is_number else None)


def build(factory: Factory, settings: Mapping[str, Any]) -> Rule:
    """The optimizer with these settings."""
    optimizer = as_transform(factory(**settings))
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"The optimizer gave {optimizer!r}, not an Optax transform.")
    return optax.with_extra_args_support(optimizer)


class RescaledState(NamedTuple):
    """The state of an optimizer that takes no schedule, and of the schedule on its updates."""

    inner_state: optax.OptState


def scheduled(
    factory: Factory, settings: Mapping[str, Any], schedule: optax.Schedule, ends_with_run: bool
) -> Rule:
    """The optimizer with these settings, whose learning rate is multiplied by `schedule(step)`.

    A few of Optax's take only a number, such as `rprop` and `sm3`, or no rate at all. Their updates
    are multiplied instead. Nothing but trying tells which these are.

    Inside `optax.MultiSteps` or SAM, a rule counts only some of the run's steps. If the schedule
    `ends_with_run`, it is then read at the run's step, or it would be left unfinished.
    """
    rate = settings.get("learning_rate", 1.0)

    def direct(run_step: Any = None) -> Rule:
        def learning_rate(count: Any) -> Any:
            if run_step is not None and is_traced(count):
                # A rule may well ask for the last step's rate, or count from 1.
                count = jnp.where(count < run_step - 1, run_step, count)
            return rate * schedule(count)

        return build(factory, {**settings, "learning_rate": learning_rate})

    def rescaled() -> Rule:
        own = {"learning_rate": rate} if rate_argument(factory).is_accepted else {}
        return optax.chain(build(factory, {**settings, **own}), optax.scale_by_schedule(schedule))

    def init(params: PyTree) -> optax.OptState:
        with contextlib.suppress(TypeError):
            if takes_schedule and (_can_step(direct, params) or not _can_step(rescaled, params)):
                return direct().init(params)
        state = rescaled().init(params)
        if protocols.tracks_params(state):
            raise ValueError("This optimizer takes no schedule. Give it a constant learning rate.")
        return RescaledState(state)

    def update(
        gradient: PyTree, state: optax.OptState, params: PyTree = None, **extras: Any
    ) -> Any:
        run_step = extras.pop("run_step", None)
        if not isinstance(state, RescaledState):
            return direct(run_step).update(gradient, state, params, **extras)
        updates, state = rescaled().update(gradient, state.inner_state, params, **extras)
        return updates, RescaledState(state)

    try:
        takes_schedule = bool(direct())
    except (TypeError, ValueError):
        takes_schedule = False
        rescaled()  # If the cause was a bad setting, this raises too.
    return protocols.FollowsRun(init, update) if ends_with_run else Rule(init, update)


def _can_step(make: Callable[[], Rule], params: PyTree) -> bool:
    """A rule cannot if it needs the loss, or does arithmetic on a rate that is a schedule."""
    try:
        rule = make()
        jax.eval_shape(lambda params: rule.update(params, rule.init(params), params), params)
    except Exception:
        return False
    return True


def by_name(name: str) -> Factory:
    """The factory of an optimizer in `sj.optim`, `optax` or `optax.contrib`.

    Optax's wrappers `lookahead`, `sam`, `mechanize` and `schedule_free` come wrapped around SGD.
    With "averaged_" before its name, any optimizer comes wrapped in `averaged`.

    Args:
        name: Such as "adam", "optax.nadam", "optax.contrib.muon" or "averaged_sgd".

    Example:
        >>> by_name("optax.nadam") is optax.nadam
        True
    """
    known = _optimizers()
    if name in known:
        return known[name]
    if (inner := name.removeprefix("averaged_")) in known:
        return averaged(known[inner])
    home, _, last = name.rpartition(".")
    if home in _HOMES and hasattr(_HOMES[home], last):
        raise ValueError(
            f"{name} is not a whole optimizer, such as optax.adamw. To use it as a part of one, "
            "build that optimizer in Python and pass it to sj.sweep."
        )
    close = [each for each in known if each.endswith(f".{last}")]
    close = close or difflib.get_close_matches(name, known, 1, cutoff=0.8)
    own = ", ".join(factory.__name__ for factory in _OWN)
    raise ValueError(
        f"There is no optimizer {name!r}. Choose from {own}, or name one of Optax's, such as "
        "optax.adamw or optax.contrib.muon. Any can be averaged, as in averaged_sgd."
        + (f" Did you mean {close[0]}?" if close else "")
    )


@functools.cache
def _optimizers() -> dict[str, Factory]:
    known: dict[str, Any] = {factory.__name__: factory for factory in _OWN}
    for home, module in _HOMES.items():
        for name, value in vars(module).items():
            if inspect.isfunction(getattr(value, "func", value)) and not name.startswith(_SKIPPED):
                settings = inspect.signature(value).parameters.keys()
                if settings & {"learning_rate", "max_learning_rate"}:
                    known[f"{home}.{name}"] = value
    return known | {
        "optax.lookahead": _lookahead,
        "optax.contrib.sam": _sam,
        "optax.contrib.mechanize": _mechanize,
        "optax.contrib.schedule_free": optax.contrib.schedule_free_sgd,
        # Optax warns unless these get a key. Each run mixes its own seed into it.
        "optax.noisy_sgd": functools.partial(optax.noisy_sgd, key=0),
        "optax.contrib.dpsgd": functools.partial(optax.contrib.dpsgd, key=0),
    }


# The defaults below are those of the examples in Optax's documentation.


def _lookahead(
    learning_rate: optax.ScalarOrSchedule, sync_period: int = 5, slow_step_size: float = 0.5
) -> optax.GradientTransformation:
    return optax.lookahead(optax.sgd(learning_rate), sync_period, slow_step_size)


def _sam(
    learning_rate: optax.ScalarOrSchedule,
    rho: float = 0.1,
    sync_period: int = 2,
    opaque_mode: bool = False,
) -> optax.GradientTransformation:
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(rho))
    return optax.contrib.sam(optax.sgd(learning_rate), ascent, sync_period, opaque_mode=opaque_mode)


def _mechanize(
    learning_rate: optax.ScalarOrSchedule = 1.0, weight_decay: float = 0.01, s_init: float = 1e-6
) -> optax.GradientTransformation:
    return optax.contrib.mechanize(optax.sgd(learning_rate), weight_decay, s_init=s_init)
