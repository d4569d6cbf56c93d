"""The optimum of a linear model."""

import numpy as np

from sgdjax.problems import LinearProblem, losses
from sgdjax.solving import nonsmooth, solution
from sgdjax.solving.derivatives import example_losses
from sgdjax.solving.design import DENSE_LIMIT, Design
from sgdjax.solving.newton import Newton
from sgdjax.solving.null_space import Flats
from sgdjax.solving.objective import Objective, Penalty, Point
from sgdjax.solving.progress import Progress
from sgdjax.solving.solution import Solution


def solve_linear(problem: LinearProblem, start: np.ndarray, progress: Progress) -> Solution:
    """The minimiser, and among those that flat directions join, the one nearest to `start`."""
    loss, design = problem.prediction_loss, Design(problem.matrix)
    terms = example_losses(problem, 1 / problem.n)
    flats = Flats.of(problem, design, terms.weights)
    has_flat_stretches = loss.margins is not None and not loss.saturates
    # Dependent columns also make flat stretches, between the kinks of L1.
    needs_damping = has_flat_stretches or problem.l1 is not None
    damping = 1e-12 * nonsmooth.column_squares(flats, start) if needs_damping else 0.0
    objective = Objective(design, terms, Penalty(np.asarray(problem.l2, np.float64)), damping)
    point = objective.at(np.zeros_like(start))
    newton = Newton(flats, point.value, progress)
    if flats.unknown:
        point = objective.at(start)

    if loss.curvature is None or problem.l1 is not None:
        params, converged = nonsmooth.minimise(problem, point, newton, flats)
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
    value = nonsmooth.exact_value(problem, objective, params)
    if not converged:
        return solution.gave_up(params, value)
    unique = not flats.exist
    if unique and not np.any(problem.l2):
        # Without l2, it takes a strictly convex loss and independent columns.
        unique = not has_flat_stretches and design.d <= DENSE_LIMIT
        if unique and problem.l1 is not None:
            unique = not design.null_space(terms.weights, flats.scale).size
    return solution.found(params, value, unique=unique)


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
