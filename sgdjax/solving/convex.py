"""The global minimum of a quadratic or of a linear model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.problems import LinearProblem, QuadraticProblem, losses
from sgdjax.problems.losses import OfPredictions
from sgdjax.solving.derivatives import example_losses
from sgdjax.solving.design import DENSE_LIMIT, Design
from sgdjax.solving.newton import Newton
from sgdjax.solving.objective import Flats, Objective, Penalty, Point
from sgdjax.solving.solution import Progress, Solution, found, gave_up

#: The duality gap that counts as converged, as a share of the objective.
_TOLERANCE, _TOLERANCE_WHEN_SLOW = 1e-12, 1e-6
_MAX_ROUNDS = 100
#: Stiffer kinks would magnify the rounding of the margins beyond the tolerance.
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
    is_flat = np.abs(eigenvalues) <= 1e-15 * len(scale) * max(1, eigenvalues[-1])
    if (eigenvalues[~is_flat] < 0).any():
        return unbounded("the mean Hessian has a negative eigenvalue")
    flat, curved = (vectors[:, chosen] / scale[:, None] for chosen in (is_flat, ~is_flat))
    minimiser = -curved @ (linear @ curved / eigenvalues[~is_flat])
    rounding = 1e-13 * np.linalg.norm(np.abs(linears).mean(0) / scale + scale * np.abs(minimiser))
    if np.linalg.norm(linear @ flat) > len(scale) * rounding:
        return unbounded("the linear term slopes along a direction without curvature")
    basis = np.linalg.qr(flat).Q
    minimiser += basis @ (basis.T @ (start - minimiser))
    return found(minimiser, value(minimiser), unique=not is_flat.any())


def solve_linear(problem: LinearProblem, start: np.ndarray, progress: Progress) -> Solution:
    """The minimiser, and among those that flat directions join, the one nearest to `start`."""
    loss, design = problem.prediction_loss, Design(problem.matrix)
    terms = example_losses(problem, 1 / problem.n)
    flats = Flats.of(problem, design, terms.weights)
    has_flat_stretches = loss.margins is not None and not loss.saturates
    # Dependent columns also make flat stretches, between the kinks of L1.
    needs_damping = has_flat_stretches or problem.l1 is not None
    damping = 1e-12 * column_squares(flats, start) if needs_damping else 0.0
    objective = Objective(design, terms, Penalty(np.asarray(problem.l2, np.float64)), damping)
    point = objective.at(np.zeros_like(start))
    newton = Newton(flats, point.value, progress)
    if flats.unknown:
        point = objective.at(start)

    if loss.curvature is None or problem.l1 is not None:
        params, converged = minimise(problem, point, newton, flats)
    elif loss.saturates and flats.free.all():
        outcome = _minimise_unless_separable(problem, point, newton)
        if isinstance(outcome, Solution):
            return outcome
        params, converged = outcome
    else:
        for step in newton.steps(point, exact=loss == losses.SQUARED):
            if step.converged:
                break
        params, converged = step.point.params, step.converged

    params = flats.nearest(params, start)
    value = exact_value(problem, objective, params)
    if not converged:
        return gave_up(params, value)
    unique = not flats.exist
    if unique and not np.any(problem.l2):
        # Without l2, it takes a strictly convex loss and independent columns.
        unique = not has_flat_stretches and design.d <= DENSE_LIMIT
        if unique and problem.l1 is not None:
            unique = not design.null_space(terms.weights, flats.scale).size
    return found(params, value, unique=unique)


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

    loss_at_start, is_proven, is_spent = point.value, False, False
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
        is_spent = is_moving and step.decrement <= 1e-14 * loss_at_start
        if is_spent:
            break
    if not (is_proven or is_spent):
        return point.params, False
    message = (
        f"No finite minimiser {'exists' if is_proven else 'seems to exist'}: a hyperplane "
        "separates the classes, wholly or in part, so the loss keeps falling as the weights grow. "
        "Set l2 above zero."
    )
    return Solution(point.params, point.value, False, message)


def _right_class_scores(point: Point, y: np.ndarray) -> np.ndarray:
    """Predictions that make positive every margin that can be."""
    return y if point.params.ndim == 1 else 1.0 * (y[:, None] == np.arange(point.params.shape[1]))


def minimise(
    problem: LinearProblem, start: Point, newton: Newton, flats: Flats
) -> tuple[np.ndarray, bool]:
    """The minimiser, and whether the duality gap confirms it.

    `start` belongs to the objective with the problem's exact loss and without its L1 term.
    """
    exact, params, y = start.objective, start.params, np.asarray(problem.y)
    margins = problem.prediction_loss.margins if problem.prediction_loss.curvature is None else None
    losses, penalty = exact.losses, exact.penalty
    hinge_slopes = None if margins is None else np.zeros(margins(start.predictions, y).shape)
    if problem.l1 is not None:
        penalty = dataclasses.replace(penalty, l1=np.asarray(problem.l1, np.float64))

    stiffness, gap, units = 0.5, 1.0, column_squares(flats, params) + penalty.l2
    for _ in range(_MAX_ROUNDS):
        if margins is not None:
            arguments = (y, hinge_slopes, stiffness)
            losses = dataclasses.replace(losses, loss=_rounded(margins), arguments=arguments)
        penalty = dataclasses.replace(penalty, stiffness=min(stiffness, _MAX_L1_STIFFNESS) * units)
        rounded = dataclasses.replace(exact, losses=losses, penalty=penalty)
        tolerance = _TOLERANCE_WHEN_SLOW if newton.is_slow else _TOLERANCE
        is_final = gap <= 1e3 * tolerance
        goal = 1e-6 * tolerance if is_final else 1e-5 * gap
        for step in newton.steps(rounded.at(params), tolerance=goal):
            # A step can be short merely because it meets a kink, so the gradient is asked too.
            steepness = np.sum(step.point.gradient**2 / units)
            is_solved = step.converged and steepness <= 100 * goal * start.value
            if is_solved:
                break
        params = candidate = step.point.params

        # The objective with each kink replaced by its tangent of the new slope lies below the
        # true one everywhere, and has its minimum at `params`.
        lower = exact.at(params).value
        if margins is not None:
            shortfalls = 1 - np.asarray(margins(step.point.predictions, y))
            hinge_slopes = np.clip(hinge_slopes + stiffness * shortfalls, 0, 1)
            slack = np.maximum(shortfalls, 0) - hinge_slopes * shortfalls
            lower -= losses.weights @ slack.sum(-1)
        if penalty.l1 is not None:
            pull = penalty.pull(params)
            multipliers = np.clip(pull, -penalty.l1, penalty.l1)
            penalty = dataclasses.replace(penalty, multipliers=multipliers)
            lower += np.vdot(multipliers, params)
            candidate = np.where(np.abs(pull) < penalty.l1, 0, params)
        upper = max(exact_value(problem, exact, each) for each in (params, candidate))
        gap = max(upper - lower, 0) / (upper + 1e-3 * start.value or 1)
        if is_solved and is_final and gap <= tolerance:
            return candidate, True
        if newton.is_spent:
            break
        stiffness = min(4 * stiffness, _MAX_STIFFNESS) if is_solved else stiffness
    return candidate, False


def exact_value(problem: LinearProblem, without_l1: Objective, params: np.ndarray) -> float:
    """The problem's objective, with no kink rounded."""
    l1_term = 0 if problem.l1 is None else np.sum(np.asarray(problem.l1) * np.abs(params))
    return without_l1.at(params).value + float(l1_term)


def column_squares(flats: Flats, params: np.ndarray) -> np.ndarray:
    """The mean square of each column, the unit of curvature, to broadcast against `params`."""
    return np.square(flats.scale if params.ndim == 1 else flats.scale[:, None])


@functools.cache
def _rounded(margins: OfPredictions) -> Callable[..., jax.Array]:
    """The hinge on `margins`, rounded so that its slope is `slopes` at the kink."""

    def loss(predictions: jax.Array, y: jax.Array, slopes: Any, stiffness: Any) -> jax.Array:
        pull = slopes + stiffness * (1 - margins(predictions, y))
        clipped = jnp.clip(pull, 0, 1)
        return jnp.sum(clipped * (pull - clipped / 2), -1) / stiffness

    return loss
