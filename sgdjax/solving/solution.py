"""What a solve returns."""

import dataclasses

import jax
import numpy as np

from sgdjax._pytree import PyTree
from sgdjax.problems.inputs import frozen


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """The outcome of `solve`.

    Attributes:
        params: The minimiser, in read-only float64 arrays; without convergence, the last point.
        loss: The objective at `params`.
        converged: Whether `params` passed a test of optimality.
        message: What was found, in a sentence or two.
        unique: False if there are, or may be, other global minimisers of a convex problem.
    """

    params: PyTree
    loss: float
    converged: bool
    message: str
    unique: bool = True

    def __post_init__(self) -> None:
        # Every caller gets the same solution, so none may change it.
        params = jax.tree.map(lambda leaf: frozen(np.array(leaf, np.float64)), self.params)
        object.__setattr__(self, "params", params)


def found(params: PyTree, loss: float, *, unique: bool = True) -> Solution:
    """The solution of a solve that converged."""
    message = "Converged." if unique else "Converged, but the minimiser may not be unique."
    return Solution(params, loss, True, message, unique)


def gave_up(params: PyTree, loss: float) -> Solution:
    """The solution of a solve that ran out of steps or of precision."""
    message = (
        "The solve for the optimum did not converge. Standardising the features or a larger l2 "
        "makes it easier."
    )
    return Solution(params, loss, False, message)
