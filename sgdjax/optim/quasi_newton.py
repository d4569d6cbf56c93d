"""Rules that learn the curvature from how the gradient changes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sgdjax._arguments import whole_number
from sgdjax._pytree import PyTree
from sgdjax.optim._rules import Objective, Rule, check_rate, flatten, rate_at, searching_rule

#: The most parameters that `bfgs` accepts: its matrix then takes 100 MB in float32.
BFGS_LIMIT = 5000


class BFGSState(NamedTuple):
    """The steps taken, the inverse Hessian, whether it has had an update, and the line search."""

    steps: jax.Array
    inverse_hessian: jax.Array
    has_learned: jax.Array
    search: optax.ScaleByZoomLinesearchState


def bfgs(learning_rate: optax.ScalarOrSchedule = 1.0) -> Rule:
    """BFGS (Nocedal and Wright, 2006, section 6.1), with Optax's strong Wolfe line search.

    It searches along `-learning_rate * B g`, and needs the extra arguments `value` and `value_fn`.
    After a step `s` that changed the gradient by `y`, the inverse Hessian `B` becomes

        B = (I - r s y') B (I - r y s') + r s s',    r = 1 / (s . y)

    `B` starts as `(s . y) / (y . y)` times the identity. Both gradients in `y` come from one batch,
    and a pair without positive curvature is skipped, so `B` stays positive definite on minibatches.

    Example:
        >>> optimizer, w = bfgs(), jnp.array([3.0, 4.0])
        >>> loss = lambda w: w @ w
        >>> updates, _ = optimizer.update(2 * w, optimizer.init(w), w, value=loss(w), value_fn=loss)
        >>> bool(loss(w + updates) < loss(w))
        True
    """
    check_rate(learning_rate)
    line_search = optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one")

    def init(params: PyTree) -> BFGSState:
        point, _ = flatten(params)
        if point.size > BFGS_LIMIT:
            raise ValueError(
                f"bfgs keeps a dense matrix, so it takes up to {BFGS_LIMIT:,} parameters, "
                f"but got {point.size:,}. Use lbfgs."
            )
        identity = jnp.eye(point.size, dtype=point.dtype)
        return BFGSState(jnp.int32(0), identity, jnp.bool_(False), line_search.init(point))

    def update(
        gradient: PyTree,
        state: BFGSState,
        params: PyTree,
        *,
        value: jax.Array,
        grad: PyTree,
        value_fn: Objective,
    ) -> tuple[PyTree, BFGSState]:
        point, restore = flatten(params)
        before = flatten(grad)[0]
        direction = state.inverse_hessian @ flatten(gradient)[0]
        # Until the curvature is known, the gradient's length says nothing about the distance.
        direction /= jnp.where(state.has_learned, 1, jnp.maximum(jnp.linalg.norm(direction), 1))
        step, search = line_search.update(
            -jnp.asarray(rate_at(learning_rate, state.steps), point.dtype) * direction,
            state.search,
            point,
            value=jnp.asarray(value, point.dtype),
            grad=before,
            value_fn=lambda vector: value_fn(restore(vector)).astype(point.dtype),
        )
        learned = _learn(state, step, search.grad - before)
        return restore(step), BFGSState(optax.safe_increment(state.steps), *learned, search)

    return searching_rule("bfgs", Rule(init, update))


def _learn(state: BFGSState, s: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The inverse Hessian after a step, and whether it has had an update by now."""
    curvature = s @ y
    old = state.inverse_hessian * jnp.where(state.has_learned, 1, curvature / (y @ y))
    u, mapped = s / curvature, old @ y
    half = jnp.outer(u, (curvature + y @ mapped) / 2 * u - mapped)
    new = old + (half + half.T)
    is_curved = curvature > jnp.finfo(s.dtype).eps * (jnp.abs(s) @ jnp.abs(y))
    is_sound = is_curved & jnp.all(jnp.isfinite(new))
    return jnp.where(is_sound, new, state.inverse_hessian), state.has_learned | is_sound


def lbfgs(learning_rate: optax.ScalarOrSchedule = 1.0, memory_size: int | None = None) -> Rule:
    """L-BFGS (Liu and Nocedal, 1989): `optax.lbfgs`, but it ignores unknown extra arguments.

    It needs the extra arguments `value` and `value_fn`. It compares the gradients of successive
    steps, so it is meant for the full batch.

    Args:
        learning_rate: Scales the first step that the line search tries.
        memory_size: How many past steps it learns from. None means 10: a number as the default
            would be traced by `optax.inject_hyperparams`, and this sets a shape.

    Example:
        >>> optimizer, w = lbfgs(), jnp.array([3.0, 4.0])
        >>> loss = lambda w: w @ w
        >>> updates, _ = optimizer.update(2 * w, optimizer.init(w), w, value=loss(w), value_fn=loss)
        >>> bool(loss(w + updates) < loss(w))
        True
    """
    check_rate(learning_rate)
    memory_size = 10 if memory_size is None else whole_number("memory_size", memory_size)
    return searching_rule("lbfgs", optax.lbfgs(learning_rate, memory_size))
