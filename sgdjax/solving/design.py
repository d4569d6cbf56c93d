"""Linear algebra on a feature matrix, dense or sparse, on the host."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

#: The most unknowns for which a dense matrix is formed and factored.
DENSE_LIMIT = 2048


class Design:
    """A feature matrix in the form whose products are fastest."""

    def __init__(self, matrix: Any) -> None:
        self.X = _compressed_if_faster(matrix) if isinstance(matrix, np.ndarray) else matrix
        self.is_sparse = not isinstance(self.X, np.ndarray)
        self.transposed = self.X.T
        self.n, self.d = self.X.shape

    def diagonal(self, weights: np.ndarray) -> np.ndarray:
        """The diagonal of `X.T @ diag(weights) @ X`, for each column of `weights`."""
        if self.is_sparse:
            return self._squares @ weights
        return sum(np.square(self.X[rows]).T @ weights[rows] for rows in self._blocks(self.n))

    def gram(self, weights: np.ndarray) -> np.ndarray:
        """`X.T @ diag(weights) @ X` as a dense matrix, for weights that all have one sign."""
        sign = -1 if weights.sum() < 0 else 1
        return sign * sum(
            (_dense(block.T @ block) for block in self._scaled_rows(np.maximum(sign * weights, 0))),
            np.zeros((self.d, self.d)),
        )

    def gram_cost(self, rows: int) -> float:
        """The cost of `gram` with this many weights other than zero, in entries of a product."""
        return rows * min(self._costs_of_gram_row)

    def null_space(self, weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """An orthonormal basis of the vectors v for which `X @ (v / scale)` is zero.

        Rows of weight zero are left out. `scale` holds the columns' weighted norms.
        """
        if np.linalg.eigvalsh(self.gram(weights) / np.outer(scale, scale))[0] > 1e-10:
            return np.zeros((self.d, 0))
        # The Gram matrix squares the condition number, so it cannot tell small from zero.
        triangle = np.zeros((1, self.d))
        for block in self._scaled_rows(weights):
            triangle = np.linalg.qr(np.vstack([triangle, _dense(block) / scale]), mode="r")
        basis = scipy.linalg.null_space(triangle, rcond=1e-13)
        return np.where(np.abs(basis) < 1e-14, 0, basis)

    @functools.cached_property
    def _squares(self) -> Any:
        return self.transposed.power(2)

    @functools.cached_property
    def _costs_of_gram_row(self) -> tuple[float, float]:
        """With dense arithmetic, which is blocked and vectorised, and with sparse."""
        sparse = 5 * np.mean(np.diff(self.X.indptr) ** 2.0) if self.is_sparse else np.inf
        return self.d * (2 + self.d / 40), sparse

    def _scaled_rows(self, weights: np.ndarray) -> Iterator[Any]:
        """Blocks of the rows of positive weight, each row times the root of its weight."""
        used = np.flatnonzero(weights)
        dense_cost, sparse_cost = self._costs_of_gram_row
        for rows in self._blocks(len(used)):
            block, roots = self.X[used[rows]], np.sqrt(weights[used[rows]])
            if self.is_sparse:
                block.data *= np.repeat(roots, np.diff(block.indptr))
                yield block if sparse_cost < dense_cost else block.toarray()
            else:
                block *= roots[:, None]
                yield block

    def _blocks(self, count: int) -> list[slice]:
        size = max(2**19 // self.d, min(2 * self.d, 2**23 // self.d), 1)
        return [slice(start, start + size) for start in range(0, count, size)]


def _dense(matrix: Any) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _compressed_if_faster(X: np.ndarray) -> Any:
    X = X.astype(np.float64, copy=False)
    sample = X[:: 1 + len(X) // 256]
    if X.size < 2**17 or np.count_nonzero(sample) > sample.size / 4:
        return X
    # Several times faster than SciPy's own conversion.
    n, d = X.shape
    positions = np.flatnonzero(X != 0)
    starts = np.searchsorted(positions, d * np.arange(n + 1))
    return scipy.sparse.csr_array((X.ravel()[positions], positions % d, starts), X.shape)
