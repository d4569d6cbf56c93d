"""From a problem, and what the user knows of it, to its constants."""

from typing import Any

import jax
import numpy as np

from sgdjax._arguments import number, whole_number
from sgdjax._pytree import PyTree
from sgdjax.problems import LinearProblem, Problem, QuadraticProblem, starts
from sgdjax.theory.base import Constants, flatten
from sgdjax.theory.linear import LinearConstants
from sgdjax.theory.quadratic import QuadraticConstants


def constants(
    problem: Problem | None = None,
    *,
    n: int | None = None,
    convex: bool | None = None,
    strong_convexity: float | None = None,
    smoothness: float | None = None,
    example_smoothness: Any = None,
    single_smoothness: float | None = None,
    optimum: PyTree = None,
    gradients: Any = None,
    initial_squared_distance: float | None = None,
) -> Constants:
    """The constants of `f = mean_i f_i`, where each f_i includes the regulariser.

    They are worked out for quadratics and for linear models with a smooth loss. For any other
    problem, pass those that you know. A value that you pass always wins.

    Args:
        problem: It can be left out if you pass all that is needed.
        n: The number of examples, if neither `problem` nor an array below shows it.
        convex: Whether every f_i is convex. If not, larger constants are used.
        strong_convexity: mu. Strong quasi-convexity of f is enough.
        smoothness: L. It defaults to the mean of `example_smoothness`, which bounds it.
        example_smoothness: Each L_i, or one bound on them all.
        single_smoothness: For f_i that are not convex, an expected smoothness of one uniform
            row. It gives far smaller constants than the L_i do.
        optimum: The minimiser. It defaults to that of `sj.solve`.
        gradients: Each f_i's gradient at the optimum, as a row. JAX finds them from `problem`.
        initial_squared_distance: |x0 - x*|^2. It defaults to that of the problem's start.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1, 0], [0, 2], [1, 1], [3, -1]], [1, -1, 2, 0], l2=0.1)
        >>> sj.theory.constants(problem)
        Constants(n=4, smoothness=3.02539, max_smoothness=10.1, mean_smoothness=4.35,
                  strong_convexity=1.42461)
    """
    if not (problem is None or isinstance(problem, Problem)):
        raise ValueError(
            f"constants takes a problem from sj.problems, but got a {type(problem).__name__}."
        )
    n = _number_of_examples(problem, n, example_smoothness, gradients)
    known: dict[str, Any] = (
        {} if optimum is None else {"optimum": _checked_optimum(optimum, problem)}
    )
    if convex is not None:
        known["convex"] = bool(convex)
    if strong_convexity is not None:
        known["strong_convexity"] = number("strong_convexity (mu)", strong_convexity)
    if smoothness is not None:
        known["smoothness"] = number("smoothness", smoothness)
    if single_smoothness is not None:
        known["single_smoothness"] = number("single_smoothness", single_smoothness)
    if initial_squared_distance is not None:
        distance = number("initial_squared_distance", initial_squared_distance, allow_zero=True)
        known["initial_squared_distance"] = distance
    if example_smoothness is not None:
        known["example_smoothness"] = _checked_smoothness(example_smoothness, n)
    if gradients is not None:
        known["gradients"] = _checked_gradients(gradients, n)
    if known.get("strong_convexity", 0) > known.get("smoothness", np.inf):
        raise ValueError(
            f"strong_convexity {strong_convexity} cannot exceed smoothness {smoothness}. "
            "Check whether they are swapped."
        )
    return _kind(problem, known)(problem, n, known)


def _kind(problem: Problem | None, known: dict[str, Any]) -> type[Constants]:
    if isinstance(problem, QuadraticProblem):
        return QuadraticConstants
    obstacle = "its curvature is unknown"
    if isinstance(problem, LinearProblem):
        if problem.prediction_loss.curvature is None or problem.l1 is not None:
            obstacle = "its objective is not smooth"
        elif problem.penalty is None:
            return LinearConstants
    if problem is not None and not known:
        raise ValueError(
            f"The theory has no constants for this {problem.name} problem: {obstacle}. "
            "Use a numeric learning_rate, or pass what you know to sj.theory.constants."
        )
    return Constants


def _number_of_examples(problem: Problem | None, n: int | None, *arrays: Any) -> int:
    if problem is not None and n not in (None, problem.n):
        raise ValueError(f"n is {n}, but the problem has {problem.n} examples. Leave n out.")
    if problem is not None:
        return problem.n
    lengths = [len(array) for array in arrays if np.ndim(array) > 0]
    if n is None and not lengths:
        raise ValueError("constants needs a problem, or else n=, the number of examples.")
    return whole_number("n", lengths[0] if n is None else n)


def _checked_optimum(optimum: PyTree, problem: Problem | None) -> PyTree:
    optimum = np.asarray(optimum, np.float64) if starts.is_list_of_numbers(optimum) else optimum
    if not np.all(np.isfinite(flatten(optimum))):
        raise ValueError("optimum must be finite, but holds a NaN or an infinity.")
    if problem is not None:
        params, _ = jax.eval_shape(lambda: problem.initial(jax.random.key(0)))
        got, expected = jax.tree.map(np.shape, optimum), jax.tree.map(np.shape, params)
        if got != expected:
            raise ValueError(f"optimum must have the parameters' shape {expected}, but has {got}.")
    return optimum


def _checked_smoothness(values: Any, n: int) -> np.ndarray:
    values = np.asarray(values, np.float64)
    if values.shape not in ((), (n,)):
        raise ValueError(
            f"example_smoothness must be one number or {n}, one for each example, but has shape "
            f"{values.shape}."
        )
    number("example_smoothness", np.min(values), allow_zero=True)
    number("example_smoothness", np.max(values))
    return np.broadcast_to(values, n)


def _checked_gradients(gradients: Any, n: int) -> np.ndarray:
    gradients = np.asarray(gradients, np.float64)
    if gradients.shape[:1] != (n,):
        raise ValueError(f"gradients must have {n} rows, but has shape {gradients.shape}.")
    if not np.all(np.isfinite(gradients)):
        raise ValueError("gradients must be finite, but holds a NaN or an infinity.")
    return gradients.reshape(n, -1)
