"""Checks on the arrays that users pass. Each returns a private, read-only copy."""

import reprlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

#: Sparse entries are addressed in int32, with room to read a block past the end.
MAX_ENTRIES = 2**30
#: One copy of this many parameters takes 1 GB in float64, and a solve needs about ten.
MAX_PARAMETERS = 2**27


def frozen(array: np.ndarray) -> np.ndarray:
    """Makes `array` read-only, so that nothing computed from it can go stale."""
    array.flags.writeable = False
    return array


def real_array(name: str, value: Any) -> np.ndarray:
    """Requires finite numbers, and returns them in float64."""
    columns = column_names(value)
    if columns is not None:
        array = np.empty(value.shape)
        for index, column in enumerate(columns):
            array[:, index] = _floats(f"Column {column!r} of {name}", value.iloc[:, index])
    else:
        array = _floats(name, value)
    if (position := _first_unusable(array)) is not None:
        raise _unusable(
            name, array.flat[position], np.unravel_index(position, array.shape), columns
        )
    return frozen(array)


def example_array(name: str, value: Any) -> np.ndarray:
    """Like `real_array`, but whole numbers, such as labels and tokens, keep their type."""
    if hasattr(value, "tocsr"):
        raise ValueError(
            f"{name} is sparse, which only the linear models take. Pass {name}.toarray()."
        )
    array = np.asarray(value)
    if array.dtype.kind not in "biu" or np.ma.is_masked(value):
        return real_array(name, value)
    narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), order="C")
    if (lost := array[narrowed != array]).size:
        raise ValueError(
            f"{name} has {lost[0]}, which overflows {narrowed.dtype}. Convert it to float."
        )
    return frozen(narrowed)


def features(X: Any) -> Any:
    """Requires a matrix of finite numbers: a float64 array, or a CSR array if it was sparse."""
    import scipy.sparse

    if not scipy.sparse.issparse(X):
        X = real_array("X", X)
    if X.ndim != 2 or 0 in X.shape:
        fix = " For a single feature, pass X.reshape(-1, 1)." if X.ndim == 1 and X.size else ""
        raise ValueError(
            "X must have a row for each example and a column for each feature, at least one of "
            f"each, but has shape {X.shape}.{fix}"
        )
    if isinstance(X, np.ndarray):
        return X
    require_room(X.shape[1])
    if X.nnz > MAX_ENTRIES:
        raise ValueError(
            f"X has {X.nnz:,} entries, but the limit is {MAX_ENTRIES:,}. Use fewer rows."
        )
    X = scipy.sparse.csr_array(X)
    X = scipy.sparse.csr_array((_floats("X", X.data), X.indices.copy(), X.indptr.copy()), X.shape)
    X.sum_duplicates()
    X.eliminate_zeros()
    if (position := _first_unusable(X.data)) is not None:
        row = np.searchsorted(X.indptr, position, side="right") - 1
        raise _unusable("X", X.data[position], (row, X.indices[position]))
    return X


def require_room(n_features: int, n_outputs: int = 1) -> None:
    """Refuses a linear model that is too large to hold."""
    size = n_features * n_outputs
    if size > MAX_PARAMETERS:
        classes = f" and {n_outputs:,} classes" if n_outputs > 1 else ""
        raise ValueError(
            f"{n_features:,} features{classes} make {size:,} parameters ({8 * size / 1e9:.1f} GB "
            f"a copy), but the limit is {MAX_PARAMETERS:,}. Drop the unused columns or hash the "
            "features into fewer."
        )


def column_names(table: Any) -> tuple[Any, ...] | None:
    """The columns of a pandas DataFrame; None for anything else."""
    return tuple(table.columns) if hasattr(table, "iloc") and table.ndim == 2 else None


def one_for_each_row(name: str, array: np.ndarray, n: int) -> np.ndarray:
    """Requires a vector of length `n`, or a single column."""
    if array.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"{name} must have one value for each of the {n} rows of X, but has shape "
            f"{array.shape}."
        )
    return array.reshape(n)


def sample_weights(sample_weight: Any, n: int) -> tuple[np.ndarray | None, float]:
    """The weights scaled to a mean of 1, and the number of examples that they stand for."""
    if sample_weight is None:
        return None, n
    weights = one_for_each_row("sample_weight", real_array("sample_weight", sample_weight), n)
    if weights.min() < 0:
        raise ValueError(
            f"sample_weight must not be negative, but is {weights.min():g} in row "
            f"{weights.argmin()}."
        )
    if not weights.any():
        raise ValueError("sample_weight is zero in every row. Give some row a positive weight.")
    return frozen(weights / weights.mean()), float(weights.sum())


def require_function(name: str, fn: Any) -> None:
    """Requires something to call."""
    if not callable(fn):
        raise ValueError(f"{name} must be a function, but got {reprlib.repr(fn)}.")


def require_scalar(name: str, fn: Any, *arguments: Any) -> None:
    """Requires a function that gives one number for arguments of these shapes."""
    require_function(name, fn)
    returned = jax.eval_shape(lambda *traced: fn(*traced), *arguments)
    if getattr(returned, "shape", None) != ():
        raise ValueError(
            f"{name} must return one number, but returns {shapes(returned)}. Sum or average it."
        )


def shapes(tree: Any) -> str:
    """The shapes in `tree`, for a message."""
    return "None" if tree is None else f"shape {jax.tree.map(lambda leaf: leaf.shape, tree)}"


def _floats(name: str, value: Any) -> np.ndarray:
    try:
        if hasattr(value, "iloc"):
            value = value.where(value.notna(), np.nan) if value.dtype == object else value
        array = np.asarray(value)
        if array.dtype.kind in "USmMc":
            raise TypeError(f"it holds values such as {array.ravel()[:1].tolist()}")
        array = np.array(array, np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be an array of real numbers ({error}). Convert or drop the other "
            "values; sj.datasets.load encodes the text columns of a table."
        ) from None
    if np.ma.isMaskedArray(value):
        array[np.ma.getmaskarray(value)] = np.nan
    return array


def _first_unusable(array: np.ndarray) -> int | None:
    """The flat position of the first value that is not finite in JAX's default float."""
    largest = float(np.finfo(jax.dtypes.canonicalize_dtype(float)).max)
    if array.size == 0 or -largest <= array.min() <= array.max() <= largest:
        return None
    return int(np.argmin(np.abs(array) <= largest))


def _unusable(
    name: str, value: float, index: Sequence[Any], columns: Sequence[Any] | None = None
) -> ValueError:
    if len(index) == 2:
        column = index[1] if columns is None else repr(columns[index[1]])
        place = f" in row {index[0]}, column {column} (counting from 0)"
    elif len(index) == 1:
        place = f" in row {index[0]} (counting from 0)"
    else:
        place = f" at index {tuple(map(int, index))}" if index else ""
    if np.isfinite(value):
        return ValueError(
            f"{name} has {value:g}{place}, which overflows float32. Rescale it, or turn on "
            "float64 with jax.config.update('jax_enable_x64', True)."
        )
    shown = "NaN" if np.isnan(value) else value
    return ValueError(f"{name} has {shown}{place}. Drop or fill in such values.")
