"""A linear model's objective in float64, with what Newton's method needs of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import numpy as np
import scipy.linalg

from sgdjax.problems import LinearProblem, losses
from sgdjax.solving.derivatives import ExampleLosses
from sgdjax.solving.design import DENSE_LIMIT, Design

Operator = Callable[[np.ndarray], np.ndarray]
_DIAGONAL_PROBES = 10


@dataclasses.dataclass(frozen=True)
class Penalty:
    """`l2/2 w^2`, plus `l1 |w|` smoothed at zero, summed over the parameters.

    The smoothed part has the slope `multipliers + stiffness * w`, clipped to [-l1, l1].
    """

    l2: np.ndarray
    l1: np.ndarray | None = None
    multipliers: np.ndarray | float = 0.0
    stiffness: np.ndarray | float = 1.0

    def value_and_slopes(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        """The penalty, and its gradient."""
        slopes = self.l2 * params
        value = np.vdot(slopes, params) / 2
        if self.l1 is not None:
            unclipped = self.unclipped(params)
            clipped = np.clip(unclipped, -self.l1, self.l1)
            value += np.sum(clipped * (unclipped - clipped / 2) / self.stiffness)
            slopes += clipped
        return float(value), slopes

    def curvature(self, params: np.ndarray) -> np.ndarray:
        """The diagonal of the Hessian, which has no other entries."""
        if self.l1 is None:
            return self.l2
        return self.l2 + self.stiffness * (np.abs(self.unclipped(params)) < self.l1)

    def unclipped(self, params: np.ndarray) -> np.ndarray:
        """The slope of the smoothed part before it is clipped."""
        return self.multipliers + self.stiffness * params


@dataclasses.dataclass(frozen=True)
class Objective:
    """`losses(X @ params) + penalty(params)`, which is convex and has a gradient everywhere.

    Attributes:
        damping: Added to the Hessian's diagonal, for losses whose curvature is zero in places.
    """

    design: Design
    losses: ExampleLosses
    penalty: Penalty
    damping: np.ndarray | float = 0.0

    def at(self, params: np.ndarray, predictions: np.ndarray | None = None) -> "Point":
        """The objective at `params`. Known predictions save a product."""
        predictions = self.design.times(params) if predictions is None else predictions
        loss, slopes = self.losses.value_and_slopes(predictions)
        penalty, penalty_slopes = self.penalty.value_and_slopes(params)
        return Point(self, params, predictions, loss + penalty, slopes, penalty_slopes)


@dataclasses.dataclass(frozen=True)
class Point:
    """An objective's value at some parameters. Its derivatives are computed on demand."""

    objective: Objective
    params: np.ndarray
    predictions: np.ndarray
    value: float
    slopes: np.ndarray
    penalty_slopes: np.ndarray

    @functools.cached_property
    def gradient(self) -> np.ndarray:
        """The gradient, shaped like the parameters."""
        return self._design.transposed_times(self.slopes) + self.penalty_slopes

    def slope_along(self, step: np.ndarray, change: np.ndarray) -> float:
        """The derivative along `step`, which moves the predictions by `change`."""
        return float(np.vdot(self.slopes, change) + np.vdot(self.penalty_slopes, step))

    def hessian_times(self, direction: np.ndarray) -> np.ndarray:
        """A Hessian-vector product."""
        if direction.ndim == 1:
            product = self._design.gram_times(self._curvatures, direction)
        else:
            curved = self.objective.losses.hessian_times(
                self.predictions, self._design.times(direction)
            )
            product = self._design.transposed_times(curved)
        product += self._added_diagonal * direction
        return product

    def preconditioner(self) -> np.ndarray:
        """The Hessian's diagonal with the data's part scaled down, as a preconditioner.

        The true diagonal would spread out the many eigenvalues that equal l2 on wide data. So would
        a diagonal for each class, so the classes share one.
        """
        curvatures = self._curvatures.mean(axis=(*range(1, self.params.ndim),), keepdims=True)
        return self._design.diagonal(curvatures / 100) + self._added_diagonal

    @property
    def product_cost(self) -> float:
        """The cost of `hessian_times`, in entries read, with an allowance for the calls."""
        return 2 * self._design.entries * self.params[0].size + 2 * self.params.size + 4e4

    def factoring_cost(self) -> float:
        """The cost of `inverse_hessian`, in Hessian-vector products."""
        size, outputs = self.params.size, self.params[0].size
        if size > DENSE_LIMIT:
            return np.inf
        rows = np.count_nonzero(self._curvatures) // outputs
        grams = outputs * (outputs + 1) / 2 * (self._design.gram_cost(rows) + 2e4)
        return (grams + size**3 / 60) / self.product_cost

    def inverse_hessian(self) -> Operator:
        """Factors the Hessian, scaled by its diagonal so that units do not matter."""
        hessian = self._lower_hessian()
        diagonal = np.diag(hessian)
        scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
        hessian /= np.outer(scale, scale)
        shift = 1e-14
        while True:
            try:
                factor = np.linalg.cholesky(hessian + shift * np.eye(len(scale)))
                break
            except np.linalg.LinAlgError:
                shift *= 30

        def apply(residual: np.ndarray) -> np.ndarray:
            scaled = residual.T.ravel() / scale
            solved = scipy.linalg.cho_solve((factor.T, False), scaled, check_finite=False) / scale
            return solved.reshape(residual.T.shape).T

        return apply

    def _lower_hessian(self) -> np.ndarray:
        """The blocks on and below the diagonal, with the parameters ordered class by class."""
        d, size = len(self.params), self.params.size
        if self.params.ndim == 1:
            hessian = self._design.gram(self._curvatures)
        else:
            hessian = np.zeros((size // d, d, size // d, d))
            for row in range(size // d):
                couplings = self._loss_hessian_row(row)
                for column in range(row + 1):
                    hessian[row, :, column] = self._design.gram(couplings[:, column])
        added = np.broadcast_to(self._added_diagonal, self.params.shape)
        return hessian.reshape(size, size) + np.diag(added.T.ravel())

    def _loss_hessian_row(self, outputs: int | slice) -> np.ndarray:
        """One row of each example's Hessian in its predictions, or the sum of several rows."""
        direction = np.zeros_like(self.predictions)
        direction[:, outputs] = 1
        return self.objective.losses.hessian_times(self.predictions, direction)

    @functools.cached_property
    def _curvatures(self) -> np.ndarray:
        """The second derivative in each prediction.

        With many classes it is an estimate, which is enough for a preconditioner: classes share a
        product, since one for each would take time quadratic in their number.
        """
        if self.params.ndim == 1:
            ones = np.ones_like(self.predictions)
            return self.objective.losses.hessian_times(self.predictions, ones)
        curvatures = np.empty_like(self.predictions)
        for first in range(min(self.params.shape[1], _DIAGONAL_PROBES)):
            outputs = slice(first, None, _DIAGONAL_PROBES)
            curvatures[:, outputs] = self._loss_hessian_row(outputs)[:, outputs]
        return np.maximum(curvatures, 0)

    @functools.cached_property
    def _added_diagonal(self) -> np.ndarray:
        return self.objective.penalty.curvature(self.params) + self.objective.damping

    @property
    def _design(self) -> Design:
        return self.objective.design


@dataclasses.dataclass(frozen=True)
class NullSpace:
    """The directions along which the objective is constant. SGD never moves along them.

    Attributes:
        scale: The weighted norm of each column of X, or 1 for a column of zeros.
        basis: Dependencies among unpenalised columns, orthonormal once multiplied by `scale`.
        centred: The rows of the parameters whose mean over the classes is zero at the optimum
            that lies nearest to zero. Softmax ignores that mean.
        free: The rows of the parameters that no penalty touches.
        unknown: Whether X is too wide for its dependencies to be found.
    """

    scale: np.ndarray
    basis: np.ndarray
    centred: np.ndarray
    free: np.ndarray
    unknown: bool

    @classmethod
    def of(cls, problem: LinearProblem, design: Design, weights: np.ndarray) -> Self:
        """Finds the basis space, given the examples' weights."""

        def is_zero(weight: np.ndarray | None) -> np.ndarray:
            return np.broadcast_to(weight is None or np.ravel(weight) == 0, design.d)

        free = is_zero(problem.l2) & is_zero(problem.l1)
        norms = np.sqrt(design.diagonal(weights))
        scale = np.where(norms > 0, norms, 1)
        unknown = bool(free.all()) and design.d > DENSE_LIMIT
        basis = np.zeros((design.d, 0))
        if free.all() and not unknown:
            basis = design.null_space(weights, scale) / scale[:, None]
        centred = is_zero(problem.l1) & (problem.prediction_loss == losses.SOFTMAX)
        return cls(scale, basis, centred, free, unknown)

    @property
    def is_nontrivial(self) -> bool:
        """Whether any such direction is known."""
        return bool(self.basis.size or (self.centred & self.free).any())

    def projected(self, precondition: Operator) -> Operator:
        """`precondition`, between projections that keep its steps out of the basis space."""
        dual, level = self.basis * self.scale[:, None] ** 2, self.centred & self.free

        def project(x: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
            x = x - left @ (right.T @ x) if self.basis.size else x
            return x - _class_means(x, level) if level.any() else x

        return lambda x: project(precondition(project(x, dual, self.basis)), self.basis, dual)

    def nearest(self, minimiser: np.ndarray, start: np.ndarray) -> np.ndarray:
        """The point nearest to `start` that differs from `minimiser` within the basis space."""
        if self.basis.size:
            orthonormal = np.linalg.qr(self.basis).Q
            minimiser = minimiser + orthonormal @ (orthonormal.T @ (start - minimiser))
        if self.centred.any():
            minimiser = minimiser + _class_means(start - minimiser, self.centred & self.free)
        return minimiser


def _class_means(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (rows * (x @ np.full(x.shape[1], 1 / x.shape[1])))[:, None]
