"""The optimum of a problem, in float64, for measuring runs against."""

from sgdjax.solving.api import has_optimum, solve
from sgdjax.solving.api import is_linear_model as is_linear_model
from sgdjax.solving.api import is_quadratic as is_quadratic
from sgdjax.solving.api import start_of as start_of
from sgdjax.solving.derivatives import bound_to as bound_to
from sgdjax.solving.derivatives import float64_on_cpu, loss_curvatures, loss_slopes
from sgdjax.solving.solution import Solution

__all__ = ["Solution", "float64_on_cpu", "has_optimum", "loss_curvatures", "loss_slopes", "solve"]
