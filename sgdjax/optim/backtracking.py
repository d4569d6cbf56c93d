"""A line search that starts from the full step, and never accepts a rise."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from sgdjax._pytree import PyTree
from sgdjax.optim._assembly import Objective, Rule, cast_like
from sgdjax.optim.work import ExtraPasses

_SUFFICIENT_DECREASE = 1e-4
_HALVINGS = 10
_MAX_TRIALS = 40
_ROUNDINGS = 4


def backtrack() -> Rule:
    """Shortens the update until Armijo's condition holds, and drops it if that never happens.

    Optax's search remembers its last step size and takes its last trial even if that failed, and
    Newton's method can afford neither. After ten halvings this one shrinks tenfold, since a
    nearly flat Hessian can overshoot by thirty orders of magnitude.
    """

    def init(params: PyTree) -> ExtraPasses:
        return ExtraPasses.of(0)

    def update(
        step: PyTree,
        state: ExtraPasses,
        params: PyTree,
        *,
        value: jax.Array,
        grad: PyTree,
        value_fn: Objective,
    ) -> tuple[PyTree, ExtraPasses]:
        value = jnp.asarray(value)
        slope = jnp.minimum(optax.tree.vdot(step, grad), 0).astype(value.dtype)
        # Near a minimum the loss cannot show a decrease, though the gradient still points the way.
        ceiling = value + _ROUNDINGS * jnp.finfo(value.dtype).eps * jnp.abs(value)

        def shortened(share: jax.Array) -> PyTree:
            return cast_like(optax.tree.scale(share, step), params)

        def is_unfinished(search: tuple[Any, ...]) -> jax.Array:
            _, accepted, trials = search
            return ~accepted & (trials < _MAX_TRIALS) & jnp.isfinite(slope)

        def try_shorter(search: tuple[Any, ...]) -> tuple[Any, ...]:
            share, _, trials = search
            share = jnp.where(trials <= _HALVINGS, share / 2, share / 10)
            loss = value_fn(optax.apply_updates(params, shortened(share)))
            return share, loss <= ceiling + _SUFFICIENT_DECREASE * share * slope, trials + 1

        start = jnp.asarray(2, value.dtype), jnp.bool_(False), jnp.int32(0)
        share, accepted, trials = jax.lax.while_loop(is_unfinished, try_shorter, start)
        updates = jax.tree.map(lambda leaf: jnp.where(accepted, leaf, 0), shortened(share))
        return updates, ExtraPasses.of(trials)

    return Rule(init, update)
