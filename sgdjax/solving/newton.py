"""Newton's method for a linear model, with conjugate gradients for its steps."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from sgdjax.solving.objective import NullSpace, Operator, Point
from sgdjax.solving.solution import Progress

#: A solve ends once the Newton decrement is below this share of the objective.
_TOLERANCE = 1e-18
#: It also ends below this share when rounding stops the decrement from falling,
_TOLERANCE_AT_STALL = 1e-12
#: and below this one once it has been slow. The last step then gains about three more digits.
_TOLERANCE_WHEN_SLOW = 1e-9
#: Work is counted and not timed, so that results repeat. A billion entries take about a second.
_SLOW_WORK, _MAX_WORK = 2e10, 2e11
_MAX_STEPS = 200
_MAX_PRODUCTS_A_STEP = 2000
_MAX_PRODUCTS = 50_000


class NewtonStep(NamedTuple):
    """One step of Newton's method.

    Attributes:
        point: Where it ended.
        change: What the full step does to the predictions.
        decrement: The squared Newton decrement: twice the fall that the quadratic model predicts.
        converged: Whether that was too little to matter.
    """

    point: Point
    change: np.ndarray
    decrement: float
    converged: bool


class Newton:
    """Takes Newton steps, on one objective or on a series of similar ones.

    The Hessian's diagonal preconditions the steps until their products have cost as much as
    factoring the Hessian. That factor then serves until they have cost as much again.
    """

    def __init__(self, null_space: NullSpace, loss_at_zero: float, progress: Progress) -> None:
        self._null_space = null_space
        self._progress = progress
        self._loss_at_zero = loss_at_zero
        self._inverse: Operator | None = None
        self._work = 0.0
        self._products = 0
        self._products_since_factoring = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether all the work allowed for one solve is done."""
        is_long = self._work > _MAX_WORK and self._products > _MAX_PRODUCTS_A_STEP
        return is_long or self._products > _MAX_PRODUCTS

    @property
    def is_slow(self) -> bool:
        """Whether so much work is done that the last digits are not worth waiting for."""
        return self._work > _SLOW_WORK

    def steps(
        self, point: Point, *, tolerance: float = _TOLERANCE, exact: bool = False
    ) -> Iterator[NewtonStep]:
        """The steps from `point`, until the work allowed is used up or none lowers the objective.

        With `exact`, even the early steps are solved accurately, which calls for a factor at once.
        """
        previous = np.inf
        for _ in range(_MAX_STEPS):
            tolerance = max(tolerance, _TOLERANCE_WHEN_SLOW if self.is_slow else 0)
            # Residuals of a perfect fit still carry the rounding of the targets.
            scale = point.value + 1e-11 * self._loss_at_zero
            step, solved = self._direction(point, scale, tolerance, exact)
            change = point.objective.design.times(step)
            decrement = -point.slope_along(step, change)
            stalled = previous / 2 <= decrement <= _TOLERANCE_AT_STALL * scale
            converged = solved and (decrement <= tolerance * scale or stalled)
            self._progress.show(decrement / (scale or 1))
            moved = _line_search(point, step, change, decrement)
            yield NewtonStep(moved, change, decrement, converged)
            if (moved is point and decrement == previous) or self.is_exhausted:
                return
            point, previous = moved, decrement

    def _direction(
        self, point: Point, scale: float, tolerance: float, exact: bool
    ) -> tuple[np.ndarray, bool]:
        cost = np.inf if self._null_space.unknown else point.factoring_cost()
        if np.isfinite(cost):
            allowance = int(cost - self._products_since_factoring)
            if allowance > 2 and (self._inverse or not exact):
                step, solved = self._solve(point, scale, tolerance, exact, allowance)
                if solved:
                    return step, True
            self._inverse, self._products_since_factoring = point.inverse_hessian(), 0
        return self._solve(point, scale, tolerance, exact, _MAX_PRODUCTS_A_STEP)

    def _solve(
        self, point: Point, scale: float, tolerance: float, exact: bool, max_products: int
    ) -> tuple[np.ndarray, bool]:
        precondition = self._null_space.projected(self._inverse or self._inverse_diagonal(point))
        # What the decrement would be if the preconditioner were the inverse Hessian.
        estimate = np.vdot(point.gradient, precondition(point.gradient))
        if estimate <= 0:
            return np.zeros_like(point.params), True
        # Rough far from the optimum, and at the end no finer than the tolerance needs.
        share = estimate / scale
        accuracy = min(0.1, max(1e-6 if exact else share**0.25, (1e-3 * tolerance / share) ** 0.5))
        step, solved, products = conjugate_gradients(
            point.hessian_times,
            -point.gradient,
            precondition,
            accuracy,
            max_products,
            self._progress.tick,
            truncate=share > 1e-2 and not exact,
        )
        self._work += products * point.product_cost
        self._products += products
        self._products_since_factoring += products
        return step, solved

    def _inverse_diagonal(self, point: Point) -> Operator:
        diagonal = point.preconditioner()
        if self._null_space.unknown:
            # Scaling the columns apart would lead the steps into the null space.
            diagonal = diagonal.min(initial=diagonal.max(), where=diagonal > 0)
        inverse = 1 / np.where(diagonal > 0, diagonal, 1)
        return lambda residual: inverse * residual


def _line_search(start: Point, step: np.ndarray, change: np.ndarray, decrement: float) -> Point:
    """The full step if it does not overshoot, else a point near the least value along it.

    It goes by slopes, which stay accurate after differences of values are lost to rounding.
    """
    best, low, high, length = start, 0.0, 1.0, 1.0
    for _ in range(60 if decrement > 0 else 0):
        point = start.objective.at(
            start.params + length * step, start.predictions + length * change
        )
        slope = point.slope_along(step, change) / decrement
        if slope <= 0:
            best, low = point, length
            if length == 1 or slope >= -0.1:
                break
        elif slope <= 0.1 and point.value <= start.value * (1 + 1e-14):
            best = point
            break
        else:
            high = length
        length = (low + high) / 2 if low else high / (2 if high == 1 else 8)
    # Fresh predictions, because updated ones drift.
    return best if best is start else start.objective.at(best.params)


class CgResult(NamedTuple):
    """An approximate solution, whether it met the tolerance, and the products that it took."""

    solution: np.ndarray
    solved: bool
    products: int


def conjugate_gradients(
    times: Operator,
    target: np.ndarray,
    precondition: Operator,
    tolerance: float,
    max_products: int,
    on_product: Callable[[], None],
    *,
    truncate: bool = False,
) -> CgResult:
    """Solves `times(x) = target` until the residual has shrunk by the factor `tolerance`.

    Unlike SciPy's version, it measures the residual in the preconditioner's norm, which does not
    depend on units, and it stops unsolved on meeting a curvature that is not positive. With
    `truncate`, it also stops once a product gains less than half of the average so far, which is
    Nash and Sofer's rule for truncated Newton methods.
    """
    solution, residual = np.zeros_like(target), target.copy()
    direction = precondition(residual).copy()
    size = np.vdot(residual, direction)
    goal, total_gain = tolerance**2 * size, 0.0
    if size <= 0:
        return CgResult(solution, True, 0)
    for products in range(1, max_products + 1):
        on_product()
        image = times(direction)
        curvature = np.vdot(direction, image)
        if not curvature > 0:
            return CgResult(solution, False, products)
        gain = size**2 / curvature
        total_gain += gain
        solution = _added(solution, size / curvature, direction)
        residual = _added(residual, -size / curvature, image)
        preconditioned = precondition(residual)
        size, previous = np.vdot(residual, preconditioned), size
        if size <= goal or (truncate and gain <= total_gain / products / 2):
            return CgResult(solution, True, products)
        direction *= size / previous
        direction += preconditioned
    return CgResult(solution, False, max_products)


def _added(total: np.ndarray, factor: float, terms: np.ndarray) -> np.ndarray:
    """`total + factor * terms`, in one pass and where possible in the memory of `total`."""
    return blas.daxpy(terms.ravel(), total.ravel(), a=factor).reshape(total.shape)
