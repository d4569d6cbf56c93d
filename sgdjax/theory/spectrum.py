"""The extreme eigenvalues of a linear model's Hessian."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh, lsmr

#: With more columns than this, no d-by-d matrix is formed.
MAX_DENSE_COLUMNS = 1000
_MAX_DENSE_ENTRIES = 10**7
_ROWS_AT_ONCE = 4096
_LANCZOS_TOLERANCE = 1e-10
_LANCZOS_RESTARTS = 300


def dense(matrix: Any) -> np.ndarray:
    """A dense or sparse matrix as a NumPy array."""
    return matrix.toarray() if scipy.sparse.issparse(matrix) else np.asarray(matrix)


def scale_rows(factors: np.ndarray, matrix: Any) -> Any:
    """`diag(factors) @ matrix`, which stays sparse if it was."""
    if scipy.sparse.issparse(matrix):
        return scipy.sparse.diags_array(factors) @ matrix
    return factors[:, None] * matrix


def squared_row_norms(matrix: Any) -> np.ndarray:
    """The squared norm of each row of a dense or sparse matrix."""
    if scipy.sparse.issparse(matrix):
        return matrix.power(2).sum(axis=1)
    return np.einsum("ij,ij->i", matrix, matrix)


@dataclasses.dataclass(frozen=True)
class Hessian:
    """The matrix `rows.T @ diag(weights) @ rows + diag(ridge)`. `rows` may be sparse."""

    rows: Any
    weights: np.ndarray
    ridge: np.ndarray

    @property
    def is_small(self) -> bool:
        """Whether dense factorisations are affordable."""
        n, d = self.rows.shape
        return d <= MAX_DENSE_COLUMNS or (n * d <= _MAX_DENSE_ENTRIES and not np.any(self.ridge))

    @property
    def is_singular(self) -> bool:
        """Whether there is a zero eigenvalue that `smallest` passes over."""
        n, d = self.rows.shape
        return len(self.range[0]) < d if self.is_small else n < d and not np.any(self.ridge)

    @cached_property
    def largest(self) -> float:
        """The largest eigenvalue."""
        n, d = self.rows.shape
        if n < d and n <= MAX_DENSE_COLUMNS and np.ptp(self.ridge) == 0:
            scaled = scale_rows(np.sqrt(self.weights), self.rows)
            return largest_eigenvalue(dense(scaled @ scaled.T)) + float(self.ridge[0])
        if d > MAX_DENSE_COLUMNS:
            return _lanczos(self._times, d)
        gram = sum(part.T @ part for part in self._scaled_parts())
        return largest_eigenvalue(gram + np.diag(self.ridge))

    @cached_property
    def smallest(self) -> float:
        """The smallest eigenvalue that is not zero; for a large matrix, a lower bound or 0."""
        n, d = self.rows.shape
        floor = float(np.min(self.ridge))
        if not np.any(self.weights) or (n < d and floor > 0 and np.ptp(self.ridge) == 0):
            return floor
        if self.is_small:
            roots, _ = self.range
            return max(floor, float(roots[-1]) ** 2) if len(roots) == d or floor == 0 else floor
        if n < d and not np.any(self.ridge):  # The transpose has the same non-zero eigenvalues.
            scaled = scale_rows(np.sqrt(self.weights), self.rows)[self.weights > 0]
            return Hessian(scaled.T, np.ones(d), np.zeros(scaled.shape[0])).smallest
        try:
            gap = _lanczos(lambda vector: self.largest * vector - self._times(vector), d)
        except ArpackNoConvergence:
            return floor
        return max(floor, self.largest * (1 - 10 * _LANCZOS_TOLERANCE) - gap)

    @cached_property
    def range(self) -> tuple[np.ndarray, np.ndarray]:
        """The square roots of the non-zero eigenvalues, falling, and their eigenvectors as rows."""
        # Factoring the rows keeps the small eigenvalues, which their Gram matrix rounds away.
        penalised = np.flatnonzero(self.ridge)
        factor = np.zeros((len(penalised), len(self.ridge)))
        factor[np.arange(len(penalised)), penalised] = np.sqrt(self.ridge[penalised])
        for part in self._scaled_parts():
            factor = np.asarray(np.linalg.qr(np.vstack([factor, part]), mode="r"))
        _, roots, vectors = np.linalg.svd(factor, full_matrices=False)
        is_kept = roots > roots[0] * len(self.ridge) * 10 * np.finfo(float).eps
        return roots[is_kept], vectors[is_kept]

    def null_part(self, vector: np.ndarray) -> np.ndarray:
        """The part of a vector that lies in the null space."""
        if self.is_small:
            _, basis = self.range
            is_regular = len(basis) == len(vector)
            return np.zeros_like(vector) if is_regular else vector - basis.T @ (basis @ vector)
        null, is_free = np.zeros_like(vector), self.ridge == 0
        rows = scale_rows(np.sqrt(self.weights), self.rows[:, is_free])
        seen = lsmr(rows, rows @ vector[is_free], atol=1e-14, btol=1e-14, maxiter=10_000)[0]
        null[is_free] = vector[is_free] - seen
        return null

    def _times(self, vector: np.ndarray) -> np.ndarray:
        return self.rows.T @ (self.weights * (self.rows @ vector)) + self.ridge * vector

    def _scaled_parts(self) -> Any:
        for start in range(0, len(self.weights), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            yield np.sqrt(self.weights[part])[:, None] * dense(self.rows[part])


def largest_eigenvalue(matrix: np.ndarray) -> float:
    """The largest eigenvalue of a dense, symmetric matrix."""
    return float(np.linalg.eigvalsh(matrix)[-1])


def _lanczos(times: Any, d: int) -> float:
    start = np.random.default_rng(0).standard_normal(d)
    if not np.any(times(start)):  # ARPACK fails on a matrix of zeros.
        return 0.0
    operator = LinearOperator((d, d), matvec=times, dtype=np.float64)
    options = {"v0": start, "tol": _LANCZOS_TOLERANCE, "maxiter": _LANCZOS_RESTARTS}
    return float(eigsh(operator, k=1, which="LA", return_eigenvectors=False, **options)[0])
