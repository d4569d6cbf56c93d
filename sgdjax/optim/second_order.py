"""Newton's method, with its linear solvers and its line search."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree
from sgdjax.optim._rules import (
    Objective,
    Rule,
    cast_like,
    check_count,
    check_positive,
    check_rate,
    flatten,
    searching_rule,
)
from sgdjax.optim.protocols import ExtraPasses

#: The most parameters for which `newton` forms the Hessian, unless it is told otherwise.
DENSE_BY_DEFAULT = 500
#: The most with `dense=True`.
DENSE_LIMIT = 20_000
#: Curvature below this many machine epsilons of the greatest curvature counts as zero.
_FLAT = 8
_BALANCING_ROUNDS = 8
#: The constant in Armijo's condition.
_SUFFICIENT_DECREASE = 1e-4
_HALVINGS = 10
_MAX_TRIALS = 40
#: A rise in the loss of this many machine epsilons may be rounding error.
_ROUNDING_ERROR = 4


def newton_step(fn: Objective, params: PyTree) -> PyTree:
    """The plain Newton step, `w - H^-1 g`: the stationary point of `fn`'s quadratic model.

    That is a saddle or a maximum if the Hessian is not positive definite, and is not finite if it
    is singular. `newton` guards against both.

    Example:
        >>> float(newton_step(lambda w: (w - 3) ** 2, 10.0))
        3.0
    """
    point, restore = flatten(params)

    def flat_fn(vector: jax.Array) -> jax.Array:
        return fn(restore(vector))

    with full_precision():
        hessian, gradient = jax.hessian(flat_fn)(point), jax.grad(flat_fn)(point)
        return restore(point - jnp.linalg.solve(hessian, gradient))


def newton(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    safeguard: bool = True,
    dense: bool | None = None,
    cg_tolerance: ArrayLike = 1e-6,
    cg_steps: ArrayLike = 250,
) -> Rule:
    """Newton's method: `w -= learning_rate * H^-1 g`, with the Hessian of `value_fn`.

    It needs the extra arguments `value` and `value_fn`.

    Args:
        learning_rate: The share of the Newton step to take, or with the safeguard to try first.
        safeguard: Descend on any Hessian: flip negative curvature, follow the gradient where there
            is none, and shorten the step until the loss falls. If the Hessian is positive definite
            and the full step lowers the loss enough, it changes nothing. The Hessian is rescaled
            first, so that a parameter's units do not make it look flat.
        dense: Whether to form the Hessian, or to run conjugate gradients on Hessian-vector
            products. None forms it for up to 500 parameters, and True for up to 20,000.
        cg_tolerance: Conjugate gradients stop at this residual, relative to the gradient.
        cg_steps: The most products that they take in one step.

    Example:
        >>> optimizer, w = newton(), jnp.array(0.1)   # near the maximum of the cosine
        >>> updates, _ = optimizer.update(
        ...     -jnp.sin(w), optimizer.init(w), w, value=jnp.cos(w), value_fn=jnp.cos
        ... )
        >>> bool(jnp.cos(w + updates) < jnp.cos(w))
        True
    """
    check_rate(learning_rate)
    check_positive(cg_tolerance=cg_tolerance)
    check_count(cg_steps=cg_steps)

    def init(params: PyTree) -> ExtraPasses:
        if dense and (size := optax.tree.size(params)) > DENSE_LIMIT:
            raise ValueError(
                f"A dense Hessian of {size:,} parameters takes {4 * size**2 / 1e9:,.1f} GB, and "
                f"the limit is {DENSE_LIMIT:,} parameters. Use dense=False."
            )
        return ExtraPasses.of(0)

    def precondition(
        gradient: PyTree, state: ExtraPasses, params: PyTree, *, value_fn: Objective, **extras: Any
    ) -> tuple[PyTree, ExtraPasses]:
        point, restore = flatten(params)
        target = flatten(gradient)[0].astype(point.dtype)

        def flat_fn(vector: jax.Array) -> jax.Array:
            return value_fn(restore(vector))

        if point.size <= DENSE_BY_DEFAULT if dense is None else dense:
            solve = _saddle_free_solve if safeguard else jnp.linalg.solve
            return restore(solve(jax.hessian(flat_fn)(point), target)), ExtraPasses.of(point.size)
        _, times_hessian = jax.linearize(jax.grad(flat_fn), point)
        solution, products = _conjugate_gradient_solve(
            times_hessian,
            target,
            tolerance=cg_tolerance,
            max_products=cg_steps,
            safeguard=safeguard,
        )
        return restore(solution), ExtraPasses.of(products)

    return searching_rule(
        "newton",
        Rule(init, precondition),
        optax.scale_by_learning_rate(learning_rate),
        _backtrack() if safeguard else optax.identity(),
    )


def _saddle_free_solve(hessian: jax.Array, gradient: jax.Array) -> jax.Array:
    """Solves with the eigenvalues' magnitudes, so that saddles repel (Dauphin et al., 2014).

    Flat directions get a gradient step: dividing by a tiny floor would blow up rounding errors.
    """
    scale = _balancing_scale(hessian)
    eigenvalues, vectors = jnp.linalg.eigh(scale[:, None] * hessian * scale)
    curvature = jnp.abs(eigenvalues)
    greatest = jnp.maximum(jnp.max(curvature), 1)
    is_curved = curvature > _FLAT * jnp.finfo(hessian.dtype).eps * greatest
    along_vectors = (scale * gradient) @ vectors / jnp.where(is_curved, curvature, greatest)
    return scale * (vectors @ along_vectors)


def _balancing_scale(hessian: jax.Array) -> jax.Array:
    """Ruiz's equilibration, so that a parameter's units do not make its direction look flat.

    It brings each row's largest entry near 1. For a positive definite matrix this tends to scaling
    by the diagonal. Unlike that, it works when an indefinite matrix has a diagonal near zero.
    """

    def balance(_: int, scale: jax.Array) -> jax.Array:
        largest = scale * jnp.max(jnp.abs(hessian) * scale, axis=1)
        return scale * jax.lax.rsqrt(jnp.where(largest > 0, largest, 1))

    return jax.lax.fori_loop(0, _BALANCING_ROUNDS, balance, jnp.ones_like(hessian[0]))


class _CGState(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    greatest_curvature: jax.Array
    products: jax.Array
    hit_flat: jax.Array


def _conjugate_gradient_solve(
    times_hessian: Callable[[jax.Array], jax.Array],
    gradient: jax.Array,
    *,
    tolerance: ArrayLike,
    max_products: ArrayLike,
    safeguard: bool,
) -> tuple[jax.Array, jax.Array]:
    """Solves by Hessian-vector products, and returns how many it took as well.

    With the safeguard it stops at the first direction that is flat or curves down, after a last
    step along it that is sized as in `_saddle_free_solve`.
    """
    # A gradient of unit size keeps the squares below from overflowing or vanishing.
    size = jnp.max(jnp.abs(gradient))
    target = gradient / jnp.where(size > 0, size, 1)

    def is_unfinished(it: _CGState) -> jax.Array:
        is_far = it.residual @ it.residual > tolerance**2 * (target @ target)
        return is_far & (it.products < max_products) & ~it.hit_flat

    def improve(it: _CGState) -> _CGState:
        product = times_hessian(it.direction)
        length, error = it.direction @ it.direction, it.residual @ it.residual
        curvature = it.direction @ product / length
        greatest = jnp.maximum(it.greatest_curvature, jnp.abs(curvature))
        hit_flat = it.hit_flat
        if safeguard:
            floor = _FLAT * jnp.finfo(gradient.dtype).eps * greatest
            hit_flat = curvature <= floor
            if_flat = jnp.where(greatest > 0, greatest, 1)
            curvature = jnp.where(jnp.abs(curvature) > floor, jnp.abs(curvature), if_flat)
        step = error / (curvature * length)
        residual = it.residual - step * product
        direction = residual + (residual @ residual) / error * it.direction
        solution = it.solution + step * it.direction
        return _CGState(solution, residual, direction, greatest, it.products + 1, hit_flat)

    start = _CGState(0 * target, target, target, 0 * size, jnp.int32(0), jnp.bool_(False))
    end = jax.lax.while_loop(is_unfinished, improve, start)
    return size * end.solution, end.products


def _backtrack() -> Rule:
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
        ceiling = value + _ROUNDING_ERROR * jnp.finfo(value.dtype).eps * jnp.abs(value)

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
