"""Iterate averaging: a rule takes its own steps, and is scored at the mean of where they led."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sgdjax._arguments import is_traced, number
from sgdjax._pytree import PyTree
from sgdjax.optim import protocols
from sgdjax.optim._rules import Rule, as_transform, cast_like, widened
from sgdjax.optim.protocols import AveragedState


@dataclasses.dataclass(frozen=True)
class Averaged:
    """The factory that `averaged` returns. Its settings are the inner factory's, and two more."""

    factory: Callable[..., optax.GradientTransformation]
    start: Any
    decay: Any

    def __call__(self, *arguments: Any, **settings: Any) -> Rule:
        start = settings.pop("average_start", self.start)
        decay = settings.pop("average_decay", self.decay)
        return _with_average(self.factory(*arguments, **settings), start, decay)

    @property
    def __name__(self) -> str:
        name = getattr(getattr(self.factory, "func", self.factory), "__name__", "")
        return f"averaged_{name}" if name.isidentifier() else "averaged"

    @property
    def __signature__(self) -> inspect.Signature:
        own = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in (("average_start", self.start), ("average_decay", self.decay))
        ]
        inner = inspect.signature(self.factory).parameters.values()
        return inspect.Signature(sorted([*inner, *own], key=lambda parameter: parameter.kind))


def averaged(factory: Any, *, start: ArrayLike = 0, decay: ArrayLike = 1.0) -> Any:
    """Any rule, scored at the mean of its iterates (Polyak and Juditsky, 1992).

    The steps are unchanged. With `x_j` the iterate after step j, the run is scored after k steps at

        sum_j decay**(k - j) * x_j / sum_j decay**(k - j),   over start < j <= k

    Sweeps measure and return that mean. In a loop of your own it is `method.eval_params(state)`,
    or `sj.optim.eval_params(optimizer_state, params)`.

    Args:
        factory: Such as `sj.optim.sgd` or `optax.adam`. A built optimizer gives a built one.
        start: The steps that are left out, for an average over the tail. Until they are over, the
            run is scored at its last iterate.
        decay: Below 1, the average is exponential, over about `1 / (1 - decay)` steps.

    Returns:
        A factory with the same settings, and with `average_start` and `average_decay`, through
        which a sweep can vary these two.

    Example:
        >>> import sgdjax as sj
        >>> optimizer, w = averaged(sj.optim.sgd)(1.0), jnp.array(0.0)
        >>> state = optimizer.init(w)
        >>> for _ in range(3):
        ...     updates, state = optimizer.update(jnp.array(-1.0), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> float(w), float(sj.optim.eval_params(state, w))
        (3.0, 2.0)
    """
    if isinstance(as_transform(factory), optax.GradientTransformation):
        return _with_average(factory, start, decay)
    if not callable(factory):
        raise ValueError(f"averaged takes a factory such as sj.optim.sgd, but got {factory!r}.")
    _check(start, decay)
    return Averaged(factory, start, decay)


def _with_average(optimizer: Any, start: Any, decay: Any) -> Rule:
    _check(start, decay)
    inner = optax.with_extra_args_support(as_transform(optimizer))

    def init(params: PyTree) -> AveragedState:
        state = inner.init(params)
        one = params.slow if isinstance(params, optax.LookaheadParams) else params
        mean = optax.tree.zeros_like(widened(one))
        return AveragedState(state, mean, jnp.ones((), float), jnp.zeros((), jnp.int32))

    def update(
        gradient: PyTree, state: AveragedState, params: PyTree = None, **extras: Any
    ) -> tuple[PyTree, AveragedState]:
        if params is None:
            raise ValueError("averaged needs the parameters. Call update(grad, state, params).")
        updates, inner_state = inner.update(gradient, state.inner_state, params, **extras)
        # An iterate enters the mean a step late, since a proximal map may follow this update.
        mean = state.including(protocols.eval_params(state.inner_state, params))
        is_kept = (state.steps.astype(float) > start).astype(float)
        total = is_kept * decay * state.total + 1
        mean, total = cast_like((optax.tree.scale(is_kept, mean), total), state[1:3])
        return updates, AveragedState(inner_state, mean, total, optax.safe_increment(state.steps))

    return Rule(init, update)


def _check(start: Any, decay: Any) -> None:
    if not is_traced(start) and 0 < number("The average's start", start, allow_zero=True) < 1:
        raise ValueError(
            f"The average's start counts steps, but got {start}. For the last half of 1,000 steps, "
            "pass 500."
        )
    if not is_traced(decay) and number("The average's decay", decay, allow_zero=True) > 1:
        raise ValueError(f"The average's decay must be at most 1, such as 0.99, but got {decay}.")
