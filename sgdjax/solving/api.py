"""Picks the solver for a problem, and remembers its answer."""

import weakref

import jax
import numpy as np

from sgdjax._pytree import PyTree
from sgdjax.problems import LinearProblem, Problem, QuadraticProblem
from sgdjax.solving.derivatives import float64_on_cpu
from sgdjax.solving.solution import Solution, shown_progress

#: A solve holds several float64 arrays with a score for each example and class; 2 GB each here.
_MAX_SCORES = 2**28

_SOLUTIONS: weakref.WeakKeyDictionary[Problem, Solution] = weakref.WeakKeyDictionary()


def solve(problem: Problem) -> Solution:
    """Finds the optimum in float64, once for each problem object.

    Linear models and quadratics get their global minimum. Where dependent features leave many
    minimisers, the result is the one nearest to the start, which SGD converges to. Other problems
    get the local minimum that their start leads to. A random start is drawn with key 0.

    Check `.converged`: if no finite minimiser exists, or none was reached, it is False and
    `.message` says why.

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
    if problem not in _SOLUTIONS:
        _SOLUTIONS[problem] = _solve(problem)
    return _SOLUTIONS[problem]


def has_optimum(problem: Problem) -> bool:
    """Whether `solve` looks for a global minimum, so that a sweep can measure runs against it."""
    if isinstance(problem, LinearProblem):
        return problem.penalty is None and _scores(problem) <= _MAX_SCORES
    return isinstance(problem, QuadraticProblem)


def _solve(problem: Problem) -> Solution:
    # SciPy's solvers load here, on first use.
    from sgdjax.solving.convex import solve_linear, solve_quadratic
    from sgdjax.solving.design import blas_on_one_thread

    if isinstance(problem, LinearProblem) and _scores(problem) > _MAX_SCORES:
        raise ValueError(
            f"Solving needs {_scores(problem):,} scores, one for each example and class, but the "
            f"limit is {_MAX_SCORES:,}. Use fewer rows, or sweep with metrics=['loss']."
        )
    start = _start(problem)
    with float64_on_cpu(), shown_progress() as progress:
        if isinstance(problem, QuadraticProblem):
            return solve_quadratic(problem, start)
        if isinstance(problem, LinearProblem) and problem.penalty is None:
            with blas_on_one_thread():
                return solve_linear(problem, start, progress)
        from sgdjax.solving.local import solve_general

        return solve_general(problem, start, progress)


def _start(problem: Problem) -> PyTree:
    """The start in float64, without a trip through the default float where that is possible."""
    if isinstance(problem, LinearProblem | QuadraticProblem) and not callable(problem.init):
        return np.array(problem.init, np.float64)
    params, _ = problem.initial(jax.random.key(0))
    return jax.tree.map(lambda leaf: np.array(leaf, np.float64), params)


def _scores(problem: LinearProblem) -> int:
    return problem.n * (len(problem.classes or ()) if problem.prediction_loss.multiclass else 1)
