"""Hinge losses and L1 penalties, by the augmented Lagrangian method.

A kink is a maximum of linear functions: `max(0, t)` is the largest `a * t` for `a` in [0, 1], and
`l1 |w|` the largest `u * w` for `u` in [-l1, l1]. Each round minimises the objective with its
kinks rounded off about the current multipliers `a` and `u`, and takes the slopes there as the next
multipliers. These converge to the slopes at the optimum, where the rounding has no effect.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.problems import LinearProblem
from sgdjax.problems.losses import OfPredictions
from sgdjax.solving.newton import Newton
from sgdjax.solving.null_space import Flats
from sgdjax.solving.objective import Objective, Point

#: The duality gap that counts as converged, as a share of the objective.
_TOLERANCE, _TOLERANCE_WHEN_SLOW = 1e-12, 1e-6
_MAX_ROUNDS = 100
#: Stiffer kinks would magnify the rounding of the margins beyond the tolerance.
_MAX_STIFFNESS = 1e6
#: In units of a weight's own curvature. Each round then gains about three digits.
_MAX_L1_STIFFNESS = 1e3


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
