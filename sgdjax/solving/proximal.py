"""A local minimum of a smooth problem plus a term with a proximal map."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from sgdjax._pytree import PyTree, with_new_views
from sgdjax.problems import Problem
from sgdjax.solving.derivatives import bound_to
from sgdjax.solving.solution import Progress, Solution, gave_up, read_only

_MAX_STEPS = 10_000
_LONGEST_STEP = 1e20
#: A subgradient counts as zero below this share of the largest gradient seen in each coordinate.
_TOLERANCE = 1e-9
_EPSILON = np.finfo(float).eps


def solve_proximally(problem: Problem, start: PyTree, progress: Progress) -> Solution:
    """Descends from `start`, and again from near the answer, which exposes a saddle or a valley."""
    flat, unravel = ravel_pytree(start)
    program = bound_to(jax.device_put((with_new_views(problem), start)), _proximal_step)

    def step(x: np.ndarray, step_size: float) -> Any:
        progress.tick()
        return jax.device_get(program(x, step_size))

    def params_at(x: np.ndarray) -> PyTree:
        return unravel(jnp.asarray(x))

    def near(x: np.ndarray) -> np.ndarray:
        noise = np.random.default_rng(0).standard_normal(len(x))
        moved = params_at(x + 1e-2 * noise * (np.abs(x) + (np.abs(x).mean() or 1)))
        return np.asarray(ravel_pytree(problem.project(moved))[0])

    origin = np.asarray(flat)
    scale = np.abs(step(near(origin), 1.0)[1][1])
    x, converged = _fista(step, origin, scale)
    loss, unique = float(problem.loss(params_at(x))), False
    if converged:
        other, is_stationary = _fista(step, near(x), scale)
        unique = bool(np.linalg.norm(other - x) <= 1e-6 * np.linalg.norm([x, origin]))
        other_loss = float(problem.loss(params_at(other)))
        if not unique and other_loss < loss - 1e-12 * (abs(loss) + scale @ np.abs(other - x)):
            x, loss, converged = other, other_loss, is_stationary
    params = problem.combine(read_only(params_at(x)), problem.initial(jax.random.key(0))[1])
    if not converged:
        return gave_up(params, loss)
    return Solution(params, loss, True, "Converged to a local minimum.", unique)


def _fista(step: Callable[..., Any], x: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, bool]:
    """Accelerated proximal gradient descent, with restarts and an adaptive step size.

    Returns:
        The last point, and whether the objective has a subgradient of about zero there.
    """
    ahead, step_size, longest, age, radius = x, 1.0, 0.0, 0, np.linalg.norm(x)
    for _ in range(_MAX_STEPS):
        new, (value, gradient), (new_value, new_gradient) = step(ahead, step_size)
        move, change = new - ahead, new_gradient - gradient
        promised = value + gradient @ move + move @ move / (2 * step_size) + 1e-13 * abs(value)
        # Near the minimum the values differ by rounding alone, but the gradients still tell.
        is_safe = new_value <= promised and step_size * (change @ move) <= move @ move
        if not is_safe:
            step_size /= 2
            if not np.isfinite(value):
                ahead, age = x, 0
            if step_size < max(1e-12 * longest, 1e-100):
                break  # The smooth part has a kink here, or is not finite.
            continue
        scale = np.maximum(scale, np.abs(gradient))
        subgradient = np.abs(change - move / step_size) + _EPSILON * np.abs(new) / step_size
        is_flat = np.all(subgradient <= _TOLERANCE * np.where(scale > 0, scale, scale.max() or 1))
        if is_flat and np.linalg.norm(move) <= 1e-12 * (np.linalg.norm(new) + radius):
            return new, True
        if step_size > _LONGEST_STEP:
            break  # A loss that falls for ever turns flat too, but its steps grow without end.
        age = 0 if move @ (new - x) < 0 else age + 1
        x, ahead = new, new + age / (age + 3) * (new - x)
        longest, step_size = max(longest, step_size), 1.1 * step_size
    return x, False


def _proximal_step(fixed: tuple[Problem, PyTree], x: jax.Array, step_size: jax.Array) -> Any:
    """The next point; and the smooth part's value and gradient before the step, and after it."""
    problem, like = fixed
    _, unravel = ravel_pytree(like)
    smooth = jax.value_and_grad(lambda at: problem.smooth_part().loss(unravel(at)))
    before = smooth(x)
    new, _ = ravel_pytree(problem.prox(unravel(x - step_size * before[1]), step_size))
    return new, before, smooth(new)
