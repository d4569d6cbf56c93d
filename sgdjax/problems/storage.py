"""How a feature matrix is stored: sparse or dense, whichever runs read faster."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._arrays import frozen
from sgdjax._indexing import IN_BOUNDS
from sgdjax._pytree import pytree, static
from sgdjax._vmap import largest_under_vmap

#: Entries read in one iteration: enough to hide the loop's overhead, few enough to stay in cache.
_BLOCK = 2048
#: A sparse entry costs about as much to read as this many dense ones.
_COST_OF_SPARSE_ENTRY = 32
#: Rows with fewer columns than this are faster dense, however few entries they have.
_NARROW = 512
#: Sparse data is never expanded to more entries than this, 512 MB in float32.
_MAX_EXPANDED = 2**27
#: More entries than this, 2 MB in float32, no longer fit in the L2 cache.
_CACHED = 2**19


@pytree
class SparseMatrix:
    """A matrix in compressed sparse row (CSR) form, as a pytree.

    A row is read in strips: `width` consecutive entries at a time. A batch reads only the strips of
    its own rows, so a few long rows cost neither memory nor time for the others.

    Attributes:
        values: The entries, row after row, then zeros.
        columns: The column of each entry.
        extents: For each row, where its entries start and stop.
        n_columns: The width of the matrix.
        width: The entries in a strip.
        ragged: Whether some row is longer than a strip.
    """

    values: Any
    columns: Any
    extents: Any
    n_columns: int = static()
    width: int = static()
    ragged: bool = static()

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """Copies a CSR array. Sizes are rounded up, so that similar data share a program."""
        lengths = np.diff(matrix.indptr)
        longest = _rounded_up(lengths.max())
        ragged = bool(longest > max(16, 2 * lengths.mean()))
        width = 2 ** round(math.log2(np.clip(lengths.mean() / 4, 8, 64))) if ragged else longest
        padding = (0, _rounded_up(matrix.nnz + width) - matrix.nnz)
        extents = np.stack([matrix.indptr[:-1], matrix.indptr[1:]], axis=1)
        return cls(
            frozen(np.pad(matrix.data, padding)),
            frozen(np.pad(matrix.indices.astype(np.int32), padding)),
            frozen(extents.astype(np.int32)),
            matrix.shape[1],
            width,
            ragged,
        )

    def to_scipy(self) -> Any:
        """The matrix as a CSR array in float64."""
        import scipy.sparse

        starts = np.append(self.extents[:, 0], self.extents[-1, 1])
        values, columns = np.asarray(self.values, np.float64), np.asarray(self.columns)
        count = starts[-1]
        return scipy.sparse.csr_array((values[:count], columns[:count], starts), self.shape)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return len(self.extents), self.n_columns

    def multiply(self, extents: jax.Array, params: jax.Array) -> jax.Array:
        """`X[rows] @ params`, for the rows with these `extents` along any leading axes."""
        starts, stops = extents.reshape(-1, 2).T
        if self.ragged:
            products = self._multiply_ragged(starts, stops, jnp.asarray(params))
        else:
            products = _dot(*self._strips(starts, stops), jnp.asarray(params))
        return products.reshape(extents.shape[:-1] + params.shape[1:])

    def _strips(self, starts: jax.Array, stops: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The values and columns of a strip from each start, with values of zero past its stop."""

        def read(array: Any) -> jax.Array:
            def strip(start: jax.Array) -> jax.Array:
                return jax.lax.dynamic_slice_in_dim(
                    array, start, self.width, allow_negative_indices=False
                )

            return jax.vmap(strip)(starts)

        inside = jnp.arange(self.width, dtype=starts.dtype) < (stops - starts)[:, None]
        return jnp.where(inside, read(self.values).astype(float), 0), read(self.columns)

    def _multiply_ragged(self, starts: jax.Array, stops: jax.Array, params: jax.Array) -> jax.Array:
        counts = -((starts - stops) // self.width)
        ends = jnp.cumsum(counts, dtype=counts.dtype)
        per_block = min(4 * len(starts), _BLOCK // self.width)
        block_count = largest_under_vmap(-(-ends[-1] // per_block))

        def block(index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            strips = index * per_block + jnp.arange(per_block, dtype=ends.dtype)
            # Spare strips fall past the stop of the last row, and so read as zeros.
            rows = jnp.searchsorted(ends[:-1], strips, side="right", method="scan_unrolled")
            offsets = (strips - (ends - counts)[rows]) * self.width
            return rows, *self._strips(starts[rows] + offsets, stops[rows])

        def forward(params: jax.Array) -> jax.Array:
            def add(index: jax.Array, total: jax.Array) -> jax.Array:
                rows, values, columns = block(index)
                return total.at[rows].add(_dot(values, columns, params), **IN_BOUNDS)

            return jax.lax.fori_loop(jnp.zeros_like(block_count), block_count, add, zero_products)

        def backward(slopes: jax.Array) -> jax.Array:
            def add(index: jax.Array, total: jax.Array) -> jax.Array:
                rows, values, columns = block(index)
                terms = jnp.einsum("sw,s...->sw...", values, slopes[rows])
                return total.at[columns].add(terms, **IN_BOUNDS)

            return jax.lax.fori_loop(jnp.zeros_like(block_count), block_count, add, zero_params)

        params = params.astype(float)
        zero_params = jnp.zeros(params.shape)
        zero_products = jnp.zeros(starts.shape + params.shape[1:])
        return _linear_map(forward, backward, params, zero_products)


def _dot(values: jax.Array, columns: jax.Array, params: jax.Array) -> jax.Array:
    picked = params.at[columns].get(**IN_BOUNDS)
    return jnp.sum(jnp.expand_dims(values, range(2, picked.ndim)) * picked, axis=1)


def _rounded_up(size: int) -> int:
    """The next of 1, 2, ..., 8, 10, 12, 14, 16, 20, ...: at most a quarter more."""
    step = 1 << max(0, int(size).bit_length() - 3)
    return max(1, -(-int(size) // step) * step)


def _linear_map(
    forward: Callable[[jax.Array], jax.Array],
    transpose: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    zero_output: jax.Array,
) -> jax.Array:
    """`forward(x)`, differentiable in both modes although JAX cannot transpose its loop.

    `custom_vjp` would rule out forward mode, and `linear_call` would rule out `vmap`. A linear
    solve takes a transpose and allows both; it must be square, so it acts on (input, output).
    """
    # JAX 0.10 needs a tangent for each half of the pair, also in the transposed solve. Mixing the
    # halves, on the way in and on the way out, gives them one and changes no value.
    zeros, output = jax.lax.custom_linear_solve(
        lambda pair: pair,
        (x, zero_output * x.ravel()[0]),
        solve=lambda _, pair: (jnp.zeros_like(x), forward(pair[0])),
        transpose_solve=lambda _, pair: (transpose(pair[1]), jnp.zeros_like(zero_output)),
    )
    return output + zeros.ravel()[0]


def fastest_form(X: np.ndarray | SparseMatrix) -> np.ndarray | SparseMatrix:
    """`X` as a sparse matrix, a float array or an int8 array, with exactly the same values."""
    n, d = X.shape
    if isinstance(X, SparseMatrix):
        matrix = X.to_scipy()
        if n * d > _MAX_EXPANDED or _is_faster_sparse(matrix.nnz, n, d):
            return X
        dtype = _narrowest_type(matrix.data, n * d)
        return matrix.astype(dtype).toarray(out=aligned_zeros((n, d), dtype))
    if d > _NARROW and _is_faster_sparse(np.count_nonzero(X), n, d):
        return SparseMatrix.from_scipy(compressed(X))
    dtype = _narrowest_type(X.ravel(), n * d)
    return X if dtype == X.dtype else widened(X, d, dtype)


def compressed(X: np.ndarray) -> Any:
    """`X` as a CSR array. This is several times faster than SciPy's own conversion."""
    import scipy.sparse

    n, d = X.shape
    positions = np.flatnonzero(X != 0)
    starts = np.searchsorted(positions, d * np.arange(n + 1))
    values = X.ravel()[positions].astype(np.float64, copy=False)
    return scipy.sparse.csr_array((values, positions % d, starts), X.shape)


def widened(X: Any, width: int, dtype: Any) -> np.ndarray:
    """A copy of `X` in `dtype`, with columns of zeros up to `width`."""
    copy = aligned_zeros((len(X), width), dtype)
    copy[:, : X.shape[1]] = X
    return copy


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a multiple of 64 bytes, which a CPU device takes without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def _is_faster_sparse(entries: Any, n: int, d: int) -> bool:
    return d > _NARROW + _COST_OF_SPARSE_ENTRY * entries / n


def _narrowest_type(values: np.ndarray, size: int) -> np.dtype:
    # In pieces, so that ordinary floats fail at the first and no large temporary is made.
    pieces = (values[start : start + 2**16] for start in range(0, len(values), 2**16))
    with np.errstate(invalid="ignore"):
        if size > _CACHED and all((piece.astype(np.int8) == piece).all() for piece in pieces):
            return np.dtype(np.int8)
    return jax.dtypes.canonicalize_dtype(float)
