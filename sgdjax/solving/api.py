"""Picks the solver for a problem, and remembers its answer."""

import contextlib
from typing import TypeGuard

import jax
import numpy as np

from sgdjax._pytree import PyTree
from sgdjax._traces.freshness import is_library_code
from sgdjax.problems import LinearProblem, Problem, QuadraticProblem, losses, starts
from sgdjax.problems.base import cached
from sgdjax.problems.identity import problem_fingerprint
from sgdjax.solving.derivatives import float64_on_cpu
from sgdjax.solving.solution import Solution, shown_progress

#: A solve holds several float64 arrays with a score for each example and class; 2 GB each here.
_MAX_SCORES = 2**28
#: What a subclass can override to change the objective.
_OBJECTIVE = "examples", "take", "losses", "predictions", "weighted_losses", "regularizer"


def solve(problem: Problem) -> Solution:
    """Finds the optimum in float64. The answer is kept for as long as the problem is unchanged.

    Convex linear models and quadratics get their global minimum. Where dependent features leave
    many minimisers, the result is the one nearest to the start, which SGD converges to. Other
    problems get the local minimum that their start leads to. A random start is drawn with key 0.

    Returns:
        A `Solution`. Check `.converged`: if no finite minimiser exists, or none was reached, it is
        False and `.message` says why.

    Example:
        >>> import sgdjax as sj
        >>> solution = sj.solve(sj.problems.ridge([[1.0], [2.0]], [2.0, 4.0], l2=0))
        >>> solution.converged, solution.params.round(12)
        (True, array([2.]))
    """
    if not isinstance(problem, Problem):
        raise ValueError(
            f"solve takes a problem, such as sj.problems.logistic(X, y), but got a "
            f"{type(problem).__name__}."
        )
    # A user's function can read a variable that has changed since the last solve.
    with float64_on_cpu():
        key = None if is_library_code(problem) else problem_fingerprint(problem)
    latest: dict[str | None, Solution] = cached(problem, "solution", dict)
    if (solution := latest.get(key)) is None:
        latest.clear()
        solution = latest[key] = _solve(problem)
    return solution


def has_optimum(problem: Problem) -> bool:
    """Whether `solve` looks for a global minimum, so that a sweep can measure runs against it."""
    return is_quadratic(problem) or (is_linear_model(problem) and _scores(problem) <= _MAX_SCORES)


def is_linear_model(problem: object) -> TypeGuard[LinearProblem]:
    """Whether the objective is a smooth or hinge loss of linear predictions, plus l2 and l1."""
    if not isinstance(problem, LinearProblem):
        return False
    if problem.penalty is not None or problem.nonconvex is not None:
        return False
    loss = problem.prediction_loss
    is_known = loss.curvature is not None or loss in losses.HINGES.values()
    return is_known and _keeps_objective(type(problem), LinearProblem)


def is_quadratic(problem: object) -> TypeGuard[QuadraticProblem]:
    """Whether the objective is that of `sj.problems.quadratic`."""
    is_instance = isinstance(problem, QuadraticProblem)
    return is_instance and _keeps_objective(type(problem), QuadraticProblem)


def _keeps_objective(subclass: type, base: type) -> bool:
    return all(getattr(subclass, name, None) is getattr(base, name, None) for name in _OBJECTIVE)


def _solve(problem: Problem) -> Solution:
    # SciPy's solvers load here, on first use.
    from sgdjax.solving.convex import solve_linear, solve_quadratic
    from sgdjax.solving.design import blas_on_one_thread

    if isinstance(problem, LinearProblem) and _scores(problem) > _MAX_SCORES:
        raise ValueError(
            f"Solving needs {_scores(problem):,} scores, one for each example and class, but the "
            f"limit is {_MAX_SCORES:,}. Use fewer rows, or record only the loss."
        )
    start = start_of(problem)
    with float64_on_cpu(), shown_progress() as progress:
        if is_quadratic(problem):
            return solve_quadratic(problem, start)
        if is_linear_model(problem):
            with blas_on_one_thread():
                return solve_linear(problem, start, progress)
        from sgdjax.solving.local import solve_locally
        from sgdjax.solving.proximal import solve_proximally

        solver = solve_proximally if problem.has_prox else solve_locally
        with np.errstate(over="ignore", invalid="ignore"):
            return solver(problem, start, progress)


def start_of(problem: Problem) -> PyTree:
    """The start in float64. A random one is drawn with key 0, in the float that runs draw it in."""
    init = getattr(problem, "init", None)
    if type(problem) in (LinearProblem, QuadraticProblem) and isinstance(init, np.ndarray):
        return np.array(init, np.float64)
    with contextlib.nullcontext() if starts.is_function(init) else float64_on_cpu():
        params, _ = problem.initial(jax.random.key(0))
    return jax.tree.map(lambda leaf: np.array(leaf, np.float64), params)


def _scores(problem: LinearProblem) -> int:
    return problem.n * (len(problem.classes or ()) if problem.prediction_loss.multiclass else 1)
