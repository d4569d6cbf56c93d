"""Problems: data, a per-example loss, a regulariser and a starting point."""

from sgdjax.problems.base import Problem
from sgdjax.problems.linear import LinearProblem
from sgdjax.problems.models import logistic, ridge

__all__ = ["LinearProblem", "Problem", "logistic", "ridge"]
