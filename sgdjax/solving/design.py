"""Linear algebra on a feature matrix, dense or sparse, on the host."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import scipy.linalg
import threadpoolctl

from sgdjax._machine import core_count
from sgdjax.problems.storage import compressed

#: The most unknowns for which a dense matrix is formed and factored.
DENSE_LIMIT = 2048
#: The fewest entries that are worth a thread.
_ENTRIES_A_THREAD = 2**17


class Design:
    """A feature matrix in the form whose products are fastest.

    It is cut into a slice of rows for each core, since SciPy's sparse products use only one.
    """

    def __init__(self, matrix: Any) -> None:
        X = _compressed_if_faster(matrix) if isinstance(matrix, np.ndarray) else matrix
        self.n, self.d = X.shape
        self.entries = X.size
        self._parts = _row_slices(X)
        self._pool = ThreadPoolExecutor(len(self._parts))
        # Dense arithmetic does more work for a Gram matrix, but is blocked and vectorised.
        dense_cost = self.d * (2 + self.d / 40)
        sparse_cost = 4 * np.mean(np.diff(X.indptr) ** 2.0) if _is_sparse(X) else np.inf
        self._gram_is_sparse = sparse_cost < dense_cost
        self._cost_of_gram_row = min(dense_cost, sparse_cost)

    def times(self, params: np.ndarray) -> np.ndarray:
        """`X @ params`."""
        return np.concatenate(self._map(lambda _, X: X @ params))

    def transposed_times(self, slopes: np.ndarray) -> np.ndarray:
        """`X.T @ slopes`."""
        return _total(self._map(lambda rows, X: X.T @ slopes[rows]))

    def gram_times(self, weights: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """`gram(weights) @ vector`, without the matrix."""
        return _total(self._map(lambda rows, X: X.T @ (weights[rows] * (X @ vector))))

    def diagonal(self, weights: np.ndarray) -> np.ndarray:
        """The diagonal of `gram`, for each column of `weights`."""

        def of_part(rows: slice, X: Any) -> np.ndarray:
            if _is_sparse(X):
                return type(X)((X.data**2, X.indices, X.indptr), X.shape).T @ weights[rows]
            blocks = self._blocks(len(X))
            return _total((X[block] ** 2).T @ weights[rows][block] for block in blocks)

        return _total(self._map(of_part))

    def gram(self, weights: np.ndarray) -> np.ndarray:
        """`X.T @ diag(weights) @ X` as a dense matrix, for weights that all have one sign."""
        if isinstance(self._parts[0][1], np.ndarray) and np.ptp(weights) == 0:
            return weights[0] * _total(self._map(lambda _, X: X.T @ X))  # This copies no rows.
        sign = -1 if weights.sum() < 0 else 1

        def of_part(rows: slice, X: Any) -> np.ndarray:
            blocks = self._scaled_rows(X, np.maximum(sign * weights[rows], 0), self._gram_is_sparse)
            return sum((_dense(block.T @ block) for block in blocks), np.zeros((self.d, self.d)))

        return sign * _total(self._map(of_part))

    def gram_cost(self, rows: int) -> float:
        """The cost of `gram` with this many weights other than zero, in entries of a product."""
        return rows * self._cost_of_gram_row

    def null_space(self, weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """An orthonormal basis of the vectors v for which `X @ (v / scale)` is zero.

        Rows of weight zero are left out. `scale` holds the columns' weighted norms.
        """
        if np.linalg.eigvalsh(self.gram(weights) / np.outer(scale, scale))[0] > 1e-10:
            return np.zeros((self.d, 0))
        # The Gram matrix squares the condition number, so it cannot tell small from zero.
        triangle = np.zeros((1, self.d))
        for rows, X in self._parts:
            for block in self._scaled_rows(X, weights[rows], sparse=False):
                triangle = np.asarray(np.linalg.qr(np.vstack([triangle, block / scale]), mode="r"))
        basis = scipy.linalg.null_space(triangle, rcond=1e-13)
        return np.where(np.abs(basis) < 1e-14, 0, basis)

    def _map(self, fn: Callable[[slice, Any], np.ndarray]) -> list[Any]:
        first, *rest = self._parts
        pending = [self._pool.submit(fn, *part) for part in rest]
        return [fn(*first), *(future.result() for future in pending)]

    def _scaled_rows(self, X: Any, weights: np.ndarray, sparse: bool) -> Iterator[Any]:
        """Blocks of the rows of positive weight, each row times the root of its weight."""
        used = np.flatnonzero(weights)
        for rows in [slice(None)] if sparse else self._blocks(len(used)):
            block, roots = X[used[rows]], np.sqrt(weights[used[rows]])
            if _is_sparse(block):
                block.data *= np.repeat(roots, np.diff(block.indptr))
                yield block if sparse else block.toarray()
            else:
                block *= roots[:, None]
                yield block

    def _blocks(self, count: int) -> list[slice]:
        """Slices of rows that fit in the CPU cache when dense, unless the rows are very wide."""
        size = max(2**19 // self.d, min(2 * self.d, 2**23 // self.d), 1)
        return [slice(start, start + size) for start in range(0, count, size)]


def blas_on_one_thread() -> contextlib.AbstractContextManager[Any]:
    """Leaves the cores to `Design`, since idle BLAS threads spin and would halve its speed."""
    return _native_pools().limit(limits=1, user_api="blas")


@functools.cache
def _native_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


def _is_sparse(matrix: Any) -> bool:
    return not isinstance(matrix, np.ndarray)


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if _is_sparse(matrix) else matrix


def _total(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """The sum, built in the first array."""
    return functools.reduce(np.ndarray.__iadd__, arrays)


def _row_slices(X: Any) -> list[tuple[slice, Any]]:
    count = min(core_count(), 8, X.size // _ENTRIES_A_THREAD)
    if count <= 1:
        return [(slice(None), X)]
    starts = X.indptr if _is_sparse(X) else X.shape[1] * np.arange(len(X))
    cuts = np.searchsorted(starts, X.size * np.arange(count) / count)
    slices = (slice(*ends) for ends in itertools.pairwise(np.unique([*cuts, X.shape[0]])))
    return [(rows, X[rows]) for rows in slices]


def _compressed_if_faster(X: np.ndarray) -> Any:
    X = X.astype(np.float64, copy=False)
    sample = X[:: 1 + len(X) // 256]
    if X.size < 2**17 or np.count_nonzero(sample) > sample.size / 4:
        return X
    return compressed(X)
