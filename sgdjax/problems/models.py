"""Linear models, built from the user's arrays."""

from typing import Any

import numpy as np

from sgdjax.problems.linear import LinearProblem
from sgdjax.problems.losses import LOGISTIC, SQUARED


def ridge(X: Any, y: Any, *, l2: float | None = None) -> LinearProblem:
    """Least squares."""
    X = np.asarray(X, np.float64)
    l2 = 1 / len(X) if l2 is None else float(l2)
    return LinearProblem(X, np.asarray(y, np.float64), None, l2, np.zeros(X.shape[1]), SQUARED)


def logistic(X: Any, y: Any, *, l2: float | None = None) -> LinearProblem:
    """Logistic regression. Of the two labels, the larger is +1."""
    X = np.asarray(X, np.float64)
    l2 = 1 / len(X) if l2 is None else float(l2)
    signs = np.where(y == np.max(y), 1.0, -1.0)
    return LinearProblem(X, signs, None, l2, np.zeros(X.shape[1]), LOGISTIC)
