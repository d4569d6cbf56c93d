"""A step size that is read off the loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sgdjax._pytree import PyTree
from sgdjax.optim._assembly import Rule, rule
from sgdjax.optim._settings import check_finite, check_positive, check_rate, rate_at


class PolyakState(NamedTuple):
    """The steps taken, which a schedule needs."""

    steps: jax.Array


def polyak(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    c: ArrayLike = 0.5,
    lower_bound: ArrayLike | None = None,
) -> Rule:
    """The stochastic Polyak step (Loizou et al., 2021). It needs the extra argument `value`.

        w -= min(max(value - lower_bound, 0) / (c * |g|^2), learning_rate) * g

    Args:
        learning_rate: The cap on the step size.
        c: At least 1/2 for the guarantees on convex problems.
        lower_bound: A number that no batch's loss falls below. None uses 0 wherever the loss is
            positive. Elsewhere 0 is plainly no bound, and the step size is the cap.

    >>> optimizer, w = polyak(10.0), jnp.array(3.0)
    >>> updates, _ = optimizer.update(2 * w, optimizer.init(w), value=w**2)
    >>> float(w + updates)
    0.0
    """
    check_rate(learning_rate)
    check_positive(c=c)
    if lower_bound is not None:
        check_finite(lower_bound=lower_bound)

    def init(params: PyTree) -> PolyakState:
        return PolyakState(jnp.zeros((), jnp.int32))

    def update(
        gradient: PyTree, state: PolyakState, params: PyTree = None, **extras: Any
    ) -> tuple[PyTree, PolyakState]:
        if "value" not in extras:
            raise ValueError("polyak needs the loss. Call update(grad, state, params, value=loss).")
        value = extras["value"]
        if lower_bound is None:
            gap = jnp.where(value > 0, value, jnp.inf)
        else:
            gap = jnp.maximum(value - lower_bound, 0)
        slope = c * optax.tree.norm(gradient, squared=True)
        step_size = jnp.minimum(
            gap / jnp.where(slope > 0, slope, 1), rate_at(learning_rate, state.steps)
        )
        updates = optax.tree.scale(-step_size, gradient)
        return updates, PolyakState(optax.safe_increment(state.steps))

    return rule(Rule(init, update))
