"""A local minimum of any smooth problem."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree

from sgdjax._pytree import PyTree
from sgdjax.problems import Problem
from sgdjax.solving.newton import conjugate_gradients
from sgdjax.solving.solution import Progress, Solution

_MAX_LBFGS_STEPS = 2000
_MAX_NEWTON_STEPS = 30
_MAX_PRODUCTS = 500
#: Curvature below this, with the Hessian scaled to about 1, counts as none.
_FLAT = 1e-10


def solve_general(problem: Problem, start: PyTree, progress: Progress) -> Solution:
    """Descends from `start` with L-BFGS, then finishes and tests the result with Newton steps."""
    flat, unravel = ravel_pytree(start)
    function, origin = _Function(problem, start, progress), np.asarray(flat)
    options = {"maxiter": _MAX_LBFGS_STEPS, "ftol": 1e-14, "gtol": 0}
    x = scipy.optimize.minimize(function, origin, jac=True, method="L-BFGS-B", options=options).x
    x, is_minimum = _finish(function, x if np.isfinite(x).all() else origin, origin)
    message = "Converged to a local minimum."
    if not is_minimum:
        message = (
            "The solve for the optimum did not converge. The objective may have kinks or no "
            "finite minimiser, or the start may lead to a saddle point: try another init."
        )
    return Solution(unravel(jnp.asarray(x)), function(x)[0], is_minimum, message)


class _Function:
    """A problem's objective as a function of a NumPy vector."""

    def __init__(self, problem: Problem, like: PyTree, progress: Progress) -> None:
        self._operands = jax.device_put((problem, like))
        self.progress = progress

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        self.progress.tick()
        value, gradient = _value_and_gradient(x, *self._operands)
        return float(value), np.array(gradient)

    def hessian_times(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return np.asarray(_hessian_times(x, direction, *self._operands))


def _finish(function: _Function, x: np.ndarray, origin: np.ndarray) -> tuple[np.ndarray, bool]:
    """Takes Newton steps, and says whether they came to rest at a local minimum."""
    random = np.random.default_rng(0)
    for _ in range(_MAX_NEWTON_STEPS):
        value, gradient = function(x)
        scale = _scale(function, x, random)
        if not np.isfinite(value + gradient @ scale):
            break
        step, solved = _newton_solve(function, x, scale, -gradient)
        if not solved:
            break
        distance = np.linalg.norm(scale * x) + np.linalg.norm(scale * origin)
        if np.linalg.norm(scale * step) <= 1e-9 * distance:
            return x + step, _is_minimum(function, x + step, origin, random)
        lengths = (0.5**halvings for halvings in range(20))
        allowed = value + 1e-13 * abs(value)
        length = next((t for t in lengths if function(x + t * step)[0] <= allowed), None)
        if length is None:
            break
        x = x + length * step
    return x, False


def _is_minimum(
    function: _Function, x: np.ndarray, origin: np.ndarray, random: np.random.Generator
) -> bool:
    """Tells a minimum from the other places where the gradient is zero."""
    value = function(x)[0]
    rounding = 1e-13 * (abs(value) + abs(function(origin)[0]))
    scale = np.maximum(_scale(function, x, random), _scale(function, origin, random))

    def flat_part(direction: np.ndarray) -> tuple[np.ndarray, bool]:
        return _newton_solve(function, x, scale, _FLAT * scale**2 * direction)

    def rise(step: np.ndarray) -> float:
        return function(x + step)[0] - value

    # From a random direction, conjugate gradients run into any negative curvature.
    flat, curves_up = flat_part(random.standard_normal(len(x)) / scale)
    nudge = 1e-3 * (np.linalg.norm(x) + np.linalg.norm(origin) or 1) * flat
    is_ledge = min(rise(nudge), rise(-nudge)) < -rounding
    # A loss that falls for ever turns flat along the way it came.
    onward, _ = flat_part(x - origin)
    is_plateau = rise(onward) <= rounding and rise(-onward) > 1e6 * rounding
    return curves_up and not (is_ledge or is_plateau)


def _scale(function: _Function, x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The root of the Hessian's diagonal, or with many parameters an estimate of that scale."""
    if len(x) <= 200:
        diagonal = np.abs([function.hessian_times(x, unit) @ unit for unit in np.eye(len(x))])
    else:
        probes = (function.hessian_times(x, random.standard_normal(len(x))) for _ in range(8))
        diagonal = np.sqrt(sum(np.square(probe) for probe in probes) / 8)
    return np.sqrt(np.where(diagonal == 0, 1, diagonal))


def _newton_solve(
    function: _Function, x: np.ndarray, scale: np.ndarray, target: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The damped Hessian's inverse times `target`, and whether it was found."""

    def times(direction: np.ndarray) -> np.ndarray:
        return function.hessian_times(x, direction) + _FLAT * scale**2 * direction

    return conjugate_gradients(
        times, target, lambda r: r / scale**2, 1e-6, _MAX_PRODUCTS, function.progress.tick
    )[:2]


def _value(x: jax.Array, problem: Problem, like: PyTree) -> jax.Array:
    return problem.loss(ravel_pytree(like)[1](x))


_value_and_gradient = jax.jit(jax.value_and_grad(_value))


@jax.jit
def _hessian_times(x: jax.Array, direction: jax.Array, problem: Problem, like: PyTree) -> Any:
    return jax.jvp(lambda at: jax.grad(_value)(at, problem, like), (x,), (direction,))[1]
