"""The optimum of a sum of quadratics."""

import numpy as np

from sgdjax.problems import QuadraticProblem
from sgdjax.solving import solution
from sgdjax.solving.solution import Solution


def solve_quadratic(problem: QuadraticProblem, start: np.ndarray) -> Solution:
    """The minimiser nearest to `start`, from the eigenvalues of the scaled mean Hessian."""
    hessians, linears = (np.asarray(array, np.float64) for array in problem.examples)
    hessian, linear = hessians.mean(0), linears.mean(0)

    def value(x: np.ndarray) -> float:
        return float(x @ (hessian @ x / 2 + linear))

    def unbounded(cause: str) -> Solution:
        message = f"No finite minimiser exists: {cause}, so the objective falls without end."
        return Solution(start, value(start), False, message)

    # Scaled by the terms' diagonals, so that what their cancelling leaves counts as zero.
    diagonal = np.abs(np.diagonal(hessians, axis1=1, axis2=2)).mean(0)
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    eigenvalues, vectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    is_flat = np.abs(eigenvalues) <= 1e-15 * len(scale) * max(1, eigenvalues[-1])
    if (eigenvalues[~is_flat] < 0).any():
        return unbounded("the mean Hessian has a negative eigenvalue")
    flat, curved = (vectors[:, chosen] / scale[:, None] for chosen in (is_flat, ~is_flat))
    minimiser = -curved @ (linear @ curved / eigenvalues[~is_flat])
    rounding = 1e-13 * np.linalg.norm(np.abs(linears).mean(0) / scale + scale * np.abs(minimiser))
    if np.linalg.norm(linear @ flat) > len(scale) * rounding:
        return unbounded("the linear term slopes along a direction without curvature")
    basis = np.linalg.qr(flat).Q
    minimiser += basis @ (basis.T @ (start - minimiser))
    return solution.found(minimiser, value(minimiser), unique=not is_flat.any())
