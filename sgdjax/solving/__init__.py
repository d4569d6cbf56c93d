"""The optimum of a problem, in float64, for measuring runs against."""

from sgdjax.solving.api import has_optimum, solve
from sgdjax.solving.derivatives import float64_on_cpu, loss_curvatures, loss_slopes
from sgdjax.solving.solution import Solution

__all__ = ["Solution", "float64_on_cpu", "has_optimum", "loss_curvatures", "loss_slopes", "solve"]
