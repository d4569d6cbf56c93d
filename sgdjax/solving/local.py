"""A local minimum of any smooth problem."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree

from sgdjax._pytree import PyTree, with_new_views
from sgdjax.problems import Problem
from sgdjax.solving.derivatives import bound_to
from sgdjax.solving.newton import conjugate_gradients
from sgdjax.solving.solution import Progress, Solution, read_only

_MAX_LBFGS_STEPS = 2000
_MAX_NEWTON_STEPS = 30
_MAX_PRODUCTS = 500
#: Curvature below this, with the Hessian scaled to about 1, counts as none.
_DAMPING = 1e-10
#: How many random directions without curvature are searched for lower values.
_NULL_DIRECTIONS = 8


def solve_locally(problem: Problem, start: PyTree, progress: Progress) -> Solution:
    """Descends from `start` with L-BFGS, then finishes with Newton steps and tests the result."""
    flat, unravel = ravel_pytree(start)
    origin, random = np.asarray(flat), np.random.default_rng(0)
    function = _Function(problem, start, progress)
    options = {"maxiter": _MAX_LBFGS_STEPS, "ftol": 1e-14, "gtol": 0}
    x = scipy.optimize.minimize(function, origin, jac=True, method="L-BFGS-B", options=options).x
    x, is_stationary = _newton(function, x if np.isfinite(x).all() else origin, origin, random)
    is_minimum, is_isolated = (
        _classify(function, x, origin, random) if is_stationary else (False,) * 2
    )
    message = "Converged to a local minimum."
    if not is_minimum:
        message = (
            "The solve for the optimum did not converge. The objective may be nonsmooth or have no "
            "finite minimiser, or the start may lead to a plateau or a saddle: try another init."
        )
    params = problem.combine(
        read_only(unravel(jnp.asarray(x))), problem.initial(jax.random.key(0))[1]
    )
    return Solution(params, function(x)[0], is_minimum, message, is_isolated)


class _Function:
    """A problem's objective as a function of a NumPy vector."""

    def __init__(self, problem: Problem, like: PyTree, progress: Progress) -> None:
        fixed = jax.device_put((with_new_views(problem), like))
        self._value_and_gradient = bound_to(fixed, _value_and_gradient)
        self._hessian_times = bound_to(fixed, _hessian_times)
        self.progress = progress

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        self.progress.tick()
        value, gradient = self._value_and_gradient(x)
        return float(value), np.array(gradient)

    def hessian_times(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return np.asarray(self._hessian_times(x, direction))


def _newton(
    function: _Function, x: np.ndarray, origin: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, bool]:
    """Takes Newton steps, and says whether they came to rest."""
    previous = np.inf
    for _ in range(_MAX_NEWTON_STEPS):
        value, gradient = function(x)
        scale = _scale(function, x, random)
        if not np.isfinite(value + gradient @ scale):
            break
        step, solved = _newton_solve(function, x, scale, -gradient)
        if not solved:
            break
        size, travelled, *norms = np.linalg.norm(scale * [step, x - origin, x, origin], axis=1)
        noise = 1e-13 * abs(value) + _rounding_noise(function, x, random)
        # Rounding can stop the steps from shrinking: far from zero, or along a valley of minima.
        is_tiny = size <= (1e-6 if -gradient @ step <= noise else 1e-9) * sum(norms)
        if size <= 1e-9 * travelled or (is_tiny and size >= previous / 2):
            return x + step, True
        lengths = (0.5**halvings for halvings in range(20))
        length = next((t for t in lengths if function(x + t * step)[0] <= value + noise), None)
        if length is None:
            return x, bool(is_tiny)
        x, previous = x + length * step, size
    return x, False


def _classify(
    function: _Function, x: np.ndarray, origin: np.ndarray, random: np.random.Generator
) -> tuple[bool, bool]:
    """Whether a stationary point is a local minimum, and whether it is an isolated one."""
    value = function(x)[0]
    noise = 1e-13 * (abs(value) + abs(function(origin)[0])) + _rounding_noise(function, x, random)
    scale = np.maximum(_scale(function, x, random), _scale(function, origin, random))
    is_uncoupled = function.hessian_times(x, random.standard_normal(len(x))) == 0

    def null_part(direction: np.ndarray) -> tuple[np.ndarray, bool]:
        """The part in the Hessian's null space. Finding it fails on any negative curvature."""
        return _newton_solve(function, x, scale, _DAMPING * scale**2 * direction)

    def rise(step: np.ndarray) -> float:
        return function(x + step)[0] - value

    def first_change(direction: np.ndarray) -> tuple[float, float]:
        """The sign of the objective's first change along a ray, and how far out it comes."""
        unit = (np.linalg.norm(x - origin) or 1) * direction / np.linalg.norm(direction)
        for length in 2.0 ** np.arange(-10, 12):
            there, gradient = function(x + length * unit)
            if not abs(there - value) <= noise:
                return (-1 if there < value else 1), length
            # Where a function saturates, its slope shows a fall long before its value does.
            if gradient[is_uncoupled] @ unit[is_uncoupled] < 0:
                return -1, length
        return 0, np.inf

    # A loss that falls for ever turns flat along the way that it came.
    onward, _ = null_part(x - origin)
    if rise(onward) <= noise and rise(-onward) > 1e6 * noise:
        return False, False
    for _ in range(_NULL_DIRECTIONS):
        direction = random.standard_normal(len(x)) / scale
        null, is_semidefinite = null_part(direction)
        if not is_semidefinite:
            return False, False
        if np.linalg.norm(scale * null) <= 1e-6 * np.linalg.norm(scale * direction):
            return True, True
        for sign, length in map(first_change, (null, -null)):
            is_locally_constant = is_uncoupled.all() and length > 1 / 16
            if sign < 0 or is_locally_constant:
                return False, False
    return True, False


def _rounding_noise(function: _Function, x: np.ndarray, random: np.random.Generator) -> float:
    """A bound on the rounding of the objective, from changing the last digits of `x`."""
    values = [function(x * (1 + 1e-15 * random.standard_normal(len(x))))[0] for _ in range(4)]
    return 10 * float(np.ptp(values))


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
        return function.hessian_times(x, direction) + _DAMPING * scale**2 * direction

    return conjugate_gradients(
        times, target, lambda r: r / scale**2, 1e-6, _MAX_PRODUCTS, function.progress.tick
    )[:2]


def _value_and_gradient(fixed: tuple[Problem, PyTree], x: jax.Array) -> Any:
    problem, like = fixed
    return jax.value_and_grad(lambda at: problem.loss(ravel_pytree(like)[1](at)))(x)


def _hessian_times(fixed: tuple[Problem, PyTree], x: jax.Array, direction: jax.Array) -> Any:
    return jax.jvp(lambda at: _value_and_gradient(fixed, at)[1], (x,), (direction,))[1]
