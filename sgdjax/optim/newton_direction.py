"""Ways to solve `H d = g` that give a direction of descent, `-d`, whatever the Hessian."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# Curvature below this many roundings of the greatest curvature cannot be told from none.
_FLAT = 8
_BALANCING_ROUNDS = 8


def saddle_free_solve(hessian: jax.Array, gradient: jax.Array) -> jax.Array:
    """Solves with the eigenvalues' magnitudes, so that saddles and maxima repel.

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
    """Brings each row's largest entry near 1, so that a parameter's units do not make it flat.

    For a positive definite matrix this tends to scaling by the diagonal. Unlike that, it stays
    sound when an indefinite matrix has a diagonal near zero.
    """

    def balance(_: int, scale: jax.Array) -> jax.Array:
        largest = scale * jnp.max(jnp.abs(hessian) * scale, axis=1)
        return scale * jax.lax.rsqrt(jnp.where(largest > 0, largest, 1))

    return jax.lax.fori_loop(0, _BALANCING_ROUNDS, balance, jnp.ones_like(hessian[0]))


class _Iterate(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    greatest_curvature: jax.Array
    products: jax.Array
    blocked: jax.Array


def conjugate_gradient_solve(
    times_hessian: Callable[[jax.Array], jax.Array],
    gradient: jax.Array,
    *,
    tolerance: ArrayLike,
    max_products: ArrayLike,
    safeguard: bool,
) -> tuple[jax.Array, jax.Array]:
    """Solves by Hessian-vector products, and returns how many it took as well.

    With the safeguard it stops at the first direction that is flat or curves down, after a last
    step along it that is sized as in `saddle_free_solve`.
    """
    # A gradient of unit size keeps the squares below from overflowing or vanishing.
    size = jnp.max(jnp.abs(gradient))
    target = gradient / jnp.where(size > 0, size, 1)

    def is_unfinished(it: _Iterate) -> jax.Array:
        is_far = it.residual @ it.residual > tolerance**2 * (target @ target)
        return is_far & (it.products < max_products) & ~it.blocked

    def improve(it: _Iterate) -> _Iterate:
        product = times_hessian(it.direction)
        length, error = it.direction @ it.direction, it.residual @ it.residual
        curvature = it.direction @ product / length
        greatest = jnp.maximum(it.greatest_curvature, jnp.abs(curvature))
        blocked = it.blocked
        if safeguard:
            floor = _FLAT * jnp.finfo(gradient.dtype).eps * greatest
            blocked = curvature <= floor
            if_flat = jnp.where(greatest > 0, greatest, 1)
            curvature = jnp.where(jnp.abs(curvature) > floor, jnp.abs(curvature), if_flat)
        step = error / (curvature * length)
        residual = it.residual - step * product
        direction = residual + (residual @ residual) / error * it.direction
        solution = it.solution + step * it.direction
        return _Iterate(solution, residual, direction, greatest, it.products + 1, blocked)

    start = _Iterate(0 * target, target, target, 0 * size, jnp.int32(0), jnp.bool_(False))
    end = jax.lax.while_loop(is_unfinished, improve, start)
    return size * end.solution, end.products
