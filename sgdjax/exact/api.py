"""The exact curves and limits: their arguments, and which method each case gets."""

import math
from typing import Any

import jax
import numpy as np

from sgdjax import solving, theory
from sgdjax._arguments import number, whole_number
from sgdjax.exact import expansion
from sgdjax.exact.curves import Curves
from sgdjax.exact.dynamics import Dynamics
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler
from sgdjax.solving.design import blas_on_one_thread
from sgdjax.theory.sampling import checked_moments

_MAX_VALUES = 10**8
_MAX_STEPS = 10**12
#: A few minutes of one core.
_MAX_OPERATIONS = 1e13


def squared_distance(
    problem: Problem, sampler: Sampler, learning_rate: Any, steps: Any
) -> np.ndarray:
    """`E|x_k - x*|^2` of plain SGD, in float64. It is `+inf` from where it overflows.

    Args:
        problem: A ridge or quadratic problem. A random start is averaged over 16,384 draws.
        sampler: A built sampler that the theory covers.
        learning_rate: A number, a schedule, or an array with a step size for each step.
        steps: A count, for the `steps + 1` values from the start on; or an array of the steps
            at which the values are wanted.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1, 0], [0, 2], [1, 1], [3, -1]], [1, -1, 2, 0], l2=0.1)
        >>> sj.exact.squared_distance(problem, sj.samplers.nice(4, 2), 0.05, 3).round(4)
        array([0.0851, 0.0679, 0.0552, 0.0459])
    """
    return _curve("squared_distance", problem, sampler, learning_rate, steps)


def suboptimality(problem: Problem, sampler: Sampler, learning_rate: Any, steps: Any) -> np.ndarray:
    """`E f(x_k) - f*` of plain SGD. The arguments are those of `squared_distance`."""
    return _curve("suboptimality", problem, sampler, learning_rate, steps)


def noise_floor(
    problem: Problem, sampler: Sampler, learning_rate: float, *, metric: str = "squared_distance"
) -> float:
    """Where `squared_distance` or `suboptimality` settles; `+inf` from the stability limit on.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1, 0], [0, 2], [1, 1], [3, -1]], [1, -1, 2, 0], l2=0.1)
        >>> round(sj.exact.noise_floor(problem, sj.samplers.nice(4, 2), 0.05), 6)
        0.020347
    """
    rate = number("learning_rate", learning_rate)
    with blas_on_one_thread():
        dynamics = _dynamics(problem, sampler)
        weights = _weights(metric, dynamics)
        if rate >= dynamics.stability_limit:
            return math.inf
        return float(weights @ dynamics.stationary_variances(rate))


def stability_limit(problem: Problem, sampler: Sampler) -> float:
    """The constant step size below which, and only below which, `E|x_k - x*|^2` stays bounded.

    Just above it the mean grows through rare runs, so a few seeds can look stable.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1, 0], [0, 2], [1, 1], [3, -1]], [1, -1, 2, 0], l2=0.1)
        >>> round(sj.exact.stability_limit(problem, sj.samplers.nice(4, 2)), 6)
        0.410612
    """
    with blas_on_one_thread():
        return _dynamics(problem, sampler).stability_limit


def applies_to(problem: Problem) -> bool:
    """Whether the problem is a quadratic or ridge regression, and within the limits on size."""
    return expansion.is_quadratic(problem) and expansion.can_expand(problem)


def rates_of(schedule: Any, steps: int) -> np.ndarray:
    """A schedule's first step sizes, in float64."""
    with solving.float64_on_cpu():
        return np.asarray(jax.vmap(schedule)(np.arange(steps)), np.float64)


def _curve(metric: str, problem: Problem, sampler: Sampler, given: Any, steps: Any) -> np.ndarray:
    listed = _listed_steps(steps) if np.ndim(steps) else None
    last = whole_number("steps", steps, minimum=0) if listed is None else int(listed.max(initial=0))
    is_constant = not callable(given) and np.ndim(given) == 0
    if last > _MAX_VALUES and (listed is None or not is_constant):
        raise ValueError(
            f"A curve of {last:,} steps is past the limit of {_MAX_VALUES:,}. For longer runs, "
            "use a constant step size and give steps as an array of those that you want."
        )
    with blas_on_one_thread():
        dynamics = _dynamics(problem, sampler)
        curves = Curves(dynamics)
        operations = curves.operations(last, is_constant=is_constant)
        if not is_constant and operations > _MAX_OPERATIONS:
            raise ValueError(
                f"{last:,} steps of a schedule would take about {operations:.0e} operations on "
                f"this problem, and the limit is {_MAX_OPERATIONS:.0e}. Use fewer steps or a "
                "constant step size, or measure with sj.sweep."
            )
        rates = number("learning_rate", given) if is_constant else _checked_rates(given, last)
        wanted = np.arange(last + 1) if listed is None else listed
        return curves.at(wanted.ravel(), rates, _weights(metric, dynamics)).reshape(wanted.shape)


def _dynamics(problem: Problem, sampler: Sampler) -> Dynamics:
    if not (isinstance(problem, Problem) and expansion.is_quadratic(problem)):
        kind = f"{problem.name} problem" if isinstance(problem, Problem) else type(problem).__name__
        raise ValueError(
            "Exact results need a quadratic, or ridge with no penalty but l2, and got a "
            f"{kind}. Measure with sj.sweep, or bound with sj.theory.bound."
        )
    if not expansion.can_expand(problem):
        raise ValueError(
            f"Exact results take at most {expansion.MAX_FEATURES} features and "
            f"{expansion.MAX_ENTRIES:,} entries of X, and this problem has more. Measure with "
            "sj.sweep."
        )
    constants = theory.constants(problem)
    checked_moments(constants, sampler)  # Before the solve, which can take a while.
    return Dynamics.of(expansion.expand(constants), sampler)


def _weights(metric: str, dynamics: Dynamics) -> np.ndarray:
    """The metric as a weighted sum of the squared errors along the Hessian's eigenvectors."""
    if metric not in ("squared_distance", "suboptimality"):
        raise ValueError(f"metric must be 'squared_distance' or 'suboptimality', not {metric!r}.")
    curvatures = dynamics.expansion.curvatures
    return curvatures / 2 if metric == "suboptimality" else np.ones_like(curvatures)


def _listed_steps(steps: Any) -> np.ndarray:
    array = np.asarray(steps)
    if array.dtype.kind not in "iuf" or not np.all(array == np.clip(array.round(), 0, _MAX_STEPS)):
        raise ValueError(f"steps must be whole numbers from 0 to {_MAX_STEPS:,}, but got {steps}.")
    return array.astype(np.int64)


def _checked_rates(given: Any, steps: int) -> np.ndarray:
    rates = rates_of(given, steps) if callable(given) else np.asarray(given)
    if rates.dtype.kind not in "iuf" or rates.shape != (steps,):
        raise ValueError(
            f"learning_rate must give one number for each of the {steps} steps, but gives "
            f"{rates.dtype} values of shape {rates.shape}. For several constant step sizes, call "
            "once for each."
        )
    if len(bad := np.flatnonzero(~((rates >= 0) & (rates < np.inf)))):
        raise ValueError(
            f"learning_rate must be finite and not negative, but is {rates[bad[0]]} at step "
            f"{bad[0]}."
        )
    return rates.astype(np.float64)
