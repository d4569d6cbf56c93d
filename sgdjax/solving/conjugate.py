"""The conjugate gradient method."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sgdjax.solving.objective import Operator


class Attempt(NamedTuple):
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
    impatient: bool = False,
) -> Attempt:
    """Solves `times(x) = target` until the residual has shrunk by the factor `tolerance`.

    Unlike SciPy's version, it measures the residual in the preconditioner's norm, which does not
    depend on units, and it stops unsolved on meeting a curvature that is not positive. If
    `impatient`, it also stops once a product gains less than half of the average so far.
    """
    solution, residual = np.zeros_like(target), target.copy()
    direction = precondition(residual).copy()
    size = np.vdot(residual, direction)
    goal, total_gain = tolerance**2 * size, 0.0
    if size <= 0:
        return Attempt(solution, True, 0)
    for products in range(1, max_products + 1):
        on_product()
        image = times(direction)
        curvature = np.vdot(direction, image)
        if not curvature > 0:
            return Attempt(solution, False, products)
        gain = size**2 / curvature
        total_gain += gain
        solution += size / curvature * direction
        residual -= size / curvature * image
        preconditioned = precondition(residual)
        size, previous = np.vdot(residual, preconditioned), size
        if size <= goal or (impatient and gain <= total_gain / products / 2):
            return Attempt(solution, True, products)
        direction *= size / previous
        direction += preconditioned
    return Attempt(solution, False, max_products)
