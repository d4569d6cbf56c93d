"""The point at which a problem is probed."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sgdjax._arguments import whole_number
from sgdjax._pytree import PyTree
from sgdjax.problems import Problem, inputs, starts

#: For a model that takes batch statistics, if the user names no batch size.
MODEL_BATCH_SIZE = 64


class Point(NamedTuple):
    """A problem on its device, with parameters and a model state."""

    problem: Problem
    params: PyTree
    model_state: PyTree

    @classmethod
    def of(cls, problem: Problem, params: PyTree, model_state: PyTree, seed: int) -> "Point":
        """Checks what the user gave, and takes the rest from the problem's start."""
        if not isinstance(problem, Problem):
            raise ValueError(
                "The first argument must be a problem from sj.problems, but got a "
                f"{type(problem).__name__}."
            )
        problem, key = problem.on_device(), jax.random.key(whole_number("seed", seed, minimum=0))
        if params is not None:
            params = np.asarray(params) if starts.is_list_of_numbers(params) else params
            _check(params, _initial.eval_shape(problem, key)[0])
        start, start_state = _initial(problem, key)
        return cls(
            problem,
            start if params is None else starts.drawn(jax.tree.map(np.asarray, params), key),
            start_state if model_state is None else model_state,
        )


def require_finite(values: Any, what: str) -> None:
    """Refuses to report on a point where the derivatives overflow."""
    if not np.all(np.isfinite(values)):
        raise ValueError(
            f"The {what} is not finite at these parameters. Check the loss with "
            "sj.checks.gradcheck, or use parameters from earlier in the run."
        )


@jax.jit
def _initial(problem: Problem, key: jax.Array) -> tuple[PyTree, PyTree]:
    return problem.initial(key)


def _check(params: PyTree, expected: PyTree) -> None:
    def form(tree: PyTree) -> Any:
        return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]

    given = jax.tree.map(np.asarray, params)
    if form(given) != form(expected):
        raise ValueError(
            f"params must have {inputs.shapes(expected)}, but has {inputs.shapes(given)}. Pass "
            "those of one run; sj.restore_params rebuilds them from a sweep's result."
        )
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(given)):
        raise ValueError("params is not finite. Pass those of a run that did not diverge.")
