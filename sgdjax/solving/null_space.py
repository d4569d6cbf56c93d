"""Directions along which a linear model's objective is constant."""

import dataclasses
from typing import Self

import numpy as np

from sgdjax.problems import LinearProblem, losses
from sgdjax.solving.design import DENSE_LIMIT, Design
from sgdjax.solving.objective import Operator


@dataclasses.dataclass(frozen=True)
class Flats:
    """The flat directions. A solve keeps out of them, and SGD never moves along them.

    Attributes:
        scale: The weighted norm of each column of X, or 1 for a column of zeros.
        null: Dependencies among unpenalised columns, orthonormal once multiplied by `scale`.
        centred: The rows of the parameters whose mean over the classes is zero at the optimum
            that lies nearest to zero. Softmax ignores that mean.
        free: The rows of the parameters that no penalty touches.
        unknown: Whether X is too wide for its dependencies to be found.
    """

    scale: np.ndarray
    null: np.ndarray
    centred: np.ndarray
    free: np.ndarray
    unknown: bool

    @classmethod
    def of(cls, problem: LinearProblem, design: Design, weights: np.ndarray) -> Self:
        """Finds the flat directions, given the examples' weights."""

        def is_zero(weight: np.ndarray | None) -> np.ndarray:
            return np.broadcast_to(weight is None or np.ravel(weight) == 0, design.d)

        free = is_zero(problem.l2) & is_zero(problem.l1)
        norms = np.sqrt(design.diagonal(weights))
        scale = np.where(norms > 0, norms, 1)
        unknown = bool(free.all()) and design.d > DENSE_LIMIT
        null = np.zeros((design.d, 0))
        if free.all() and not unknown:
            null = design.null_space(weights, scale) / scale[:, None]
        centred = is_zero(problem.l1) & (problem.prediction_loss == losses.SOFTMAX)
        return cls(scale, null, centred, free, unknown)

    @property
    def exist(self) -> bool:
        """Whether any is known."""
        return bool(self.null.size or (self.centred & self.free).any())

    def avoided_by(self, precondition: Operator) -> Operator:
        """`precondition`, changed so that its steps have no flat part."""
        dual = self.null * self.scale[:, None] ** 2

        def project(x: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
            x = x - left @ (right.T @ x) if self.null.size else x
            return x - _class_means(x, self.centred) if self.centred.any() else x

        return lambda x: project(precondition(project(x, dual, self.null)), self.null, dual)

    def nearest(self, minimiser: np.ndarray, start: np.ndarray) -> np.ndarray:
        """The point nearest to `start` that differs from `minimiser` by flat directions."""
        if self.null.size:
            basis = np.linalg.qr(self.null).Q
            minimiser = minimiser + basis @ (basis.T @ (start - minimiser))
        if self.centred.any():
            minimiser = minimiser + _class_means(start - minimiser, self.centred & self.free)
        return minimiser


def _class_means(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (rows * (x @ np.full(x.shape[1], 1 / x.shape[1])))[:, None]
