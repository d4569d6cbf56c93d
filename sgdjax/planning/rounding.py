"""What the float that a run uses can cost it."""

import jax
import numpy as np

from sgdjax import theory
from sgdjax.theory.base import flatten

#: The share of the tolerance that rounding can take unnoticed.
HARMLESS_SHARE = 0.02
#: The usual rounding error of a number, over the number times the float's epsilon.
_USUAL_ERROR = 0.25


def default_float() -> np.finfo:
    return np.finfo(jax.dtypes.canonicalize_dtype(float))


def rounding_share(constants: theory.Constants, tolerance: float, memory: float) -> float:
    """The share of the tolerance that may go to rounding, if a push lasts for `memory` steps.

    What rounds away in one step tends to do so in the next, so it adds up as a steady push does.
    """
    push = _USUAL_ERROR * float(default_float().eps) * np.linalg.norm(flatten(constants.optimum))
    return float((push * memory) ** 2 / (tolerance * constants.initial_squared_distance))
