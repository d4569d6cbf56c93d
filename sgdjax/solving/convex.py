"""The global minimum of a quadratic or of a linear model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import lapack

from sgdjax.problems import LinearProblem, QuadraticProblem, losses
from sgdjax.solving.derivatives import example_losses, loss_curvatures, programs_for
from sgdjax.solving.design import DENSE_LIMIT, Design
from sgdjax.solving.newton import Newton
from sgdjax.solving.objective import NullSpace, Objective, Penalty, Point
from sgdjax.solving.solution import Progress, Solution, found, gave_up

#: The least reciprocal condition number at which one refinement gives full accuracy.
_MIN_RCOND = 1e-7
#: The duality gap that counts as converged, as a share of the objective.
_TOLERANCE, _TOLERANCE_WHEN_SLOW = 1e-12, 1e-6
_MAX_ROUNDS = 100
#: A stiffer smoothing would magnify the rounding of the margins beyond the tolerance.
_MAX_STIFFNESS = 1e6
#: In units of a weight's own curvature. Each round then gains about three digits.
_MAX_L1_STIFFNESS = 1e3


def solve_quadratic(problem: QuadraticProblem, start: np.ndarray) -> Solution:
    """The minimiser nearest to `start`, from the eigenvalues of the scaled mean Hessian."""
    hessians, linears = (np.asarray(array, np.float64) for array in problem.examples)
    hessian, linear = hessians.mean(0), linears.mean(0)

    def value(x: np.ndarray) -> float:
        return float(x @ (hessian @ x / 2 + linear))

    def unbounded(cause: str) -> Solution:
        message = f"No finite minimiser exists: {cause}, so the objective falls without end."
        return Solution(start, value(start), False, message)

    # Scaled by the terms' diagonals, so that what their cancelling leaves counts as zero.
    diagonal = np.abs(np.diagonal(hessians, axis1=1, axis2=2)).mean(0)
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    eigenvalues, vectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    is_null = np.abs(eigenvalues) <= 1e-15 * len(scale) * max(1, eigenvalues[-1])
    if (eigenvalues[~is_null] < 0).any():
        return unbounded("the mean Hessian has a negative eigenvalue")
    null, curved = (vectors[:, chosen] / scale[:, None] for chosen in (is_null, ~is_null))
    minimiser = -curved @ (linear @ curved / eigenvalues[~is_null])
    rounding = 1e-13 * np.linalg.norm(np.abs(linears).mean(0) / scale + scale * np.abs(minimiser))
    if np.linalg.norm(linear @ null) > len(scale) * rounding:
        return unbounded("the linear term slopes along a direction without curvature")
    basis = np.linalg.qr(null).Q
    minimiser += basis @ (basis.T @ (start - minimiser))
    return found(minimiser, value(minimiser), unique=not is_null.any())


def solve_linear(problem: LinearProblem, start: np.ndarray, progress: Progress) -> Solution:
    """The minimiser, and of those that differ within the null space, the one nearest to `start`."""
    loss, design = problem.prediction_loss, Design(problem.matrix)
    terms = example_losses(problem, 1 / problem.n)
    is_ridge = loss == losses.SQUARED and problem.l1 is None
    if is_ridge and (solution := _by_cholesky(problem, design, terms.weights)):
        return solution
    null_space = NullSpace.of(problem, design, terms.weights)
    # A hinge or a Huber loss has no curvature in places. Nor has L1, along dependent columns.
    needs_damping = not _is_strictly_convex(loss) or problem.l1 is not None
    damping = 1e-12 * _column_squares(null_space, start) if needs_damping else 0.0
    objective = Objective(design, terms, Penalty(np.asarray(problem.l2, np.float64)), damping)
    point = objective.at(np.zeros_like(start))
    newton = Newton(null_space, point.value, progress)
    if null_space.unknown:
        point = objective.at(start)

    if loss.curvature is None or problem.l1 is not None:
        params, converged = _minimise_nonsmooth(problem, point, newton, null_space)
    elif (loss.saturates or loss == losses.POISSON) and null_space.free.all():
        minimise = _minimise_unless_separable if loss.saturates else _minimise_unless_rates_vanish
        outcome = minimise(problem, point, newton)
        if isinstance(outcome, Solution):
            return outcome
        params, converged = outcome
    else:
        for step in newton.steps(point, exact=loss == losses.SQUARED):
            if step.converged:
                break
        params, converged = step.point.params, step.converged

    params = null_space.nearest(params, start)
    value = _exact_value(problem, objective, params)
    if not converged:
        return gave_up(params, value)
    unique = not null_space.is_nontrivial and _is_unique(problem, objective, params, null_space)
    return found(params, value, unique=unique)


def _by_cholesky(problem: LinearProblem, design: Design, weights: np.ndarray) -> Solution | None:
    """Ridge regression by the normal equations, if they are small and well conditioned."""
    if design.d > DENSE_LIMIT:
        return None
    y, l2 = np.asarray(problem.y, np.float64), np.broadcast_to(problem.l2, design.d)
    hessian = design.gram(weights) + np.diag(l2)
    scale = np.sqrt(np.maximum(np.diag(hessian), np.finfo(float).tiny))
    hessian /= np.outer(scale, scale)
    factor, failed = lapack.dpotrf(hessian.T)
    if failed or not lapack.dpocon(factor, np.linalg.norm(hessian, 1))[0] > _MIN_RCOND:
        return None
    params = lapack.dpotrs(factor, design.transposed_times(weights * y) / scale)[0] / scale
    # One step of iterative refinement wins back the digits that forming the Hessian lost.
    residuals = design.times(params) - y
    gradient = design.transposed_times(weights * residuals) + l2 * params
    step = lapack.dpotrs(factor, -gradient / scale)[0] / scale
    value = (weights @ residuals**2 + l2 @ params**2 + gradient @ step) / 2
    return found(params + step, max(float(value), 0.0)) if np.isfinite(value) else None


def _is_strictly_convex(loss: losses.Loss) -> bool:
    is_curved = loss.curvature is not None and loss.curvature[0] > 0
    return is_curved or loss.saturates or loss == losses.POISSON


def _is_unique(
    problem: LinearProblem, objective: Objective, params: np.ndarray, null_space: NullSpace
) -> bool:
    """Whether a minimiser is sure to be the only one, in an objective with no null space."""
    loss, design, weights = problem.prediction_loss, objective.design, objective.losses.weights
    if np.any(problem.l2):
        if loss.curvature is None and problem.intercept and loss.margins is not None:
            # The hinge is piecewise linear in the intercept, and one piece can be level.
            predictions, y = design.times(params), np.asarray(problem.y)
            totals = [
                weights @ np.maximum(1 - np.asarray(loss.margins(predictions + shift, y)), 0)
                for shift in (-1e-4, 0, 1e-4)
            ]
            return bool(np.all(np.minimum(totals[0], totals[2]) - totals[1] > 1e-7 / design.n))
        if problem.intercept and loss.margins is None and not loss.multiclass:
            # So is a Huber loss, if every residual lies in a linear part.
            return bool(loss_curvatures(problem, params).any())
        return True
    # Without l2, the columns must be independent on the rows where the loss curves.
    if design.d > DENSE_LIMIT:
        return False
    if not _is_strictly_convex(loss):
        if loss.margins is not None or loss.multiclass:
            return False
        weights = weights * (loss_curvatures(problem, params) > 1e-12)
    elif problem.l1 is None:
        return True
    return not design.null_space(weights, null_space.scale).size


def _minimise_unless_separable(
    problem: LinearProblem, point: Point, newton: Newton
) -> Solution | tuple[np.ndarray, bool]:
    """Minimises a loss that no penalty keeps from falling for ever.

    It does fall for ever if some direction raises a margin and lowers none. Newton's steps tend
    to such a direction and keep their length; otherwise they shrink to nothing.
    """
    used = point.objective.losses.weights > 0
    to_margins, y = problem.prediction_loss.margins, np.asarray(problem.y)
    assert to_margins is not None
    count = np.count_nonzero(np.asarray(to_margins(_right_class_scores(point, y), y))[used])

    def margins(predictions: np.ndarray) -> np.ndarray:
        return np.asarray(to_margins(predictions, y))[used]

    loss_at_start, is_proven, is_exhausted = point.value, False, False
    for step in newton.steps(point, exact=True):
        point, reached, gains = step.point, margins(step.point.predictions), margins(step.change)
        if np.count_nonzero(reached > 0) == count:
            # Every example is classified correctly, so scaling up takes the loss to zero.
            point = point.objective.at(point.params * 50 / reached[reached > 0].min())
            is_proven = True
            break
        is_moving = np.abs(gains).max() > 0.1
        if step.converged and not is_moving:
            return point.params, True
        is_proven |= is_moving and gains.min() >= -1e-9 * gains.max()
        is_exhausted = is_moving and step.decrement <= 1e-14 * loss_at_start
        if is_exhausted:
            break
    if not (is_proven or is_exhausted):
        return point.params, False
    message = (
        f"No finite minimiser {'exists' if is_proven else 'seems to exist'}: a hyperplane "
        "separates the classes, wholly or in part, so the loss keeps falling as the weights grow. "
        "Set l2 above zero."
    )
    return Solution(point.params, point.value, False, message)


def _minimise_unless_rates_vanish(
    problem: LinearProblem, point: Point, newton: Newton
) -> Solution | tuple[np.ndarray, bool]:
    """Minimises a Poisson loss with no penalty.

    It falls for ever if some direction lowers the rates of zero counts and changes no others.
    Newton's steps then keep their length, while what they gain shrinks to nothing.
    """
    is_zero = (point.objective.losses.weights > 0) & (np.asarray(problem.y) == 0)
    loss_at_start = point.value
    for step in newton.steps(point, exact=True):
        point, is_falling = step.point, step.change[is_zero].min(initial=0) < -0.1
        if step.converged and not is_falling:
            return point.params, True
        if is_falling and step.decrement <= 1e-14 * (point.value + 1e-6 * loss_at_start):
            message = (
                "No finite minimiser seems to exist: the features single out rows whose counts are "
                "all 0, so the loss keeps falling as the weights grow. Set l2 above zero."
            )
            return Solution(point.params, point.value, False, message)
    return point.params, False


def _right_class_scores(point: Point, y: np.ndarray) -> np.ndarray:
    """Predictions that make positive every margin that can be."""
    return y if point.params.ndim == 1 else 1.0 * (y[:, None] == np.arange(point.params.shape[1]))


def _minimise_nonsmooth(
    problem: LinearProblem, start: Point, newton: Newton, null_space: NullSpace
) -> tuple[np.ndarray, bool]:
    """The minimiser with a hinge or an L1 term, and whether the duality gap confirms it.

    This is the augmented Lagrangian method. Each nonsmooth term is a maximum of linear functions:
    `max(0, t)` is the largest `a * t` for `a` in [0, 1], and `l1 |w|` the largest `u * w` for `u`
    in [-l1, l1]. Each round minimises the objective smoothed about the multipliers `a` and `u`, and
    takes the slopes there as the next multipliers. They converge to the slopes at the optimum,
    where the smoothing has no effect.

    `start` belongs to the objective with the problem's exact loss and without its L1 term.
    """
    exact, params, y = start.objective, start.params, np.asarray(problem.y)
    margins = problem.prediction_loss.margins if problem.prediction_loss.curvature is None else None
    losses, penalty = exact.losses, exact.penalty
    if margins is not None:
        hinge_slopes = np.zeros(margins(start.predictions, y).shape)
        smoothed_hinge = programs_for(problem.prediction_loss, _smoothed_hinge)
    if problem.l1 is not None:
        penalty = dataclasses.replace(penalty, l1=np.asarray(problem.l1, np.float64))

    stiffness, gap, units = 0.5, 1.0, _column_squares(null_space, params) + penalty.l2
    for _ in range(_MAX_ROUNDS):
        if margins is not None:
            arguments = (y, hinge_slopes, stiffness)
            losses = dataclasses.replace(losses, programs=smoothed_hinge, arguments=arguments)
        penalty = dataclasses.replace(penalty, stiffness=min(stiffness, _MAX_L1_STIFFNESS) * units)
        smoothed = dataclasses.replace(exact, losses=losses, penalty=penalty)
        tolerance = _TOLERANCE_WHEN_SLOW if newton.is_slow else _TOLERANCE
        is_final = gap <= 1e3 * tolerance
        goal = 1e-6 * tolerance if is_final else 1e-5 * gap
        for step in newton.steps(smoothed.at(params), tolerance=goal):
            # A step can be short merely because it meets a corner, so the gradient is asked too.
            steepness = np.sum(step.point.gradient**2 / units)
            is_solved = step.converged and steepness <= 100 * goal * start.value
            if is_solved:
                break
        params = candidate = step.point.params

        # With each nonsmooth term replaced by its tangent of the new slope, the objective lies
        # below the true one everywhere, and has its minimum at `params`.
        lower = exact.at(params).value
        if margins is not None:
            shortfalls = 1 - np.asarray(margins(step.point.predictions, y))
            hinge_slopes = np.clip(hinge_slopes + stiffness * shortfalls, 0, 1)
            slack = np.maximum(shortfalls, 0) - hinge_slopes * shortfalls
            lower -= losses.weights @ slack.sum(-1)
        if penalty.l1 is not None:
            unclipped = penalty.unclipped(params)
            multipliers = np.clip(unclipped, -penalty.l1, penalty.l1)
            penalty = dataclasses.replace(penalty, multipliers=multipliers)
            lower += np.vdot(multipliers, params)
            candidate = np.where(np.abs(unclipped) < penalty.l1, 0, params)
        upper = max(_exact_value(problem, exact, each) for each in (params, candidate))
        gap = max(upper - lower, 0) / (upper + 1e-3 * start.value or 1)
        if is_solved and is_final and gap <= tolerance:
            return candidate, True
        if newton.is_exhausted:
            break
        stiffness = min(4 * stiffness, _MAX_STIFFNESS) if is_solved else stiffness
    return candidate, False


def _exact_value(problem: LinearProblem, without_l1: Objective, params: np.ndarray) -> float:
    """The problem's objective, with nothing smoothed."""
    l1_term = 0 if problem.l1 is None else np.sum(np.asarray(problem.l1) * np.abs(params))
    return without_l1.at(params).value + float(l1_term)


def _column_squares(null_space: NullSpace, params: np.ndarray) -> np.ndarray:
    """The mean square of each column, the unit of curvature, to broadcast against `params`."""
    return np.square(null_space.scale if params.ndim == 1 else null_space.scale[:, None])


def _smoothed_hinge(hinge: losses.Loss) -> Callable[..., jax.Array]:
    """The hinge, smoothed so that its slope is `slopes` at the corner."""
    margins: Any = hinge.margins

    def loss(predictions: jax.Array, y: jax.Array, slopes: Any, stiffness: Any) -> jax.Array:
        unclipped = slopes + stiffness * (1 - margins(predictions, y))
        clipped = jnp.clip(unclipped, 0, 1)
        return jnp.sum(clipped * (unclipped - clipped / 2), -1) / stiffness

    return loss
