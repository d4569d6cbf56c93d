"""Checks on the arrays that users pass. An error names the array, the row and the column.

`finite_in` is the float that the values must fit. The default, `float`, means JAX's default float.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def real_array(name: str, value: Any, *, finite_in: Any = float) -> np.ndarray:
    """Requires finite real numbers, and returns a copy in float64."""
    columns = column_names(value)
    if columns is not None:
        array = np.empty(value.shape)
        for index, column in enumerate(columns):
            array[:, index] = _floats(f"Column {column!r} of {name}", value.iloc[:, index])
    else:
        array = _floats(name, value)
    if (position := _first_not_finite(array, finite_in)) is not None:
        place = np.unravel_index(position, array.shape)
        raise _not_finite(name, array.flat[position], place, columns)
    return array


def feature_matrix(name: str, value: Any, *, finite_in: Any = float) -> Any:
    """Requires a matrix of finite numbers, and returns a copy in float64.

    A sparse matrix becomes a CSR array with sorted entries, none of them repeated or zero.
    """
    import scipy.sparse

    is_sparse = scipy.sparse.issparse(value)
    X = value if is_sparse else real_array(name, value, finite_in=finite_in)
    if X.ndim != 2 or 0 in X.shape:
        fix = " For a single feature, pass X.reshape(-1, 1)." if X.ndim == 1 and X.size else ""
        raise ValueError(
            f"{name} must have a row for each example and a column for each feature, at least one "
            f"of each, but has shape {X.shape}.{fix}"
        )
    if not is_sparse:
        return X
    X = scipy.sparse.csr_array(X)
    X = scipy.sparse.csr_array((_floats(name, X.data), X.indices.copy(), X.indptr.copy()), X.shape)
    X.sum_duplicates()
    X.eliminate_zeros()
    if (position := _first_not_finite(X.data, finite_in)) is not None:
        row = np.searchsorted(X.indptr, position, side="right") - 1
        raise _not_finite(name, X.data[position], (row, X.indices[position]))
    return X


def label_vector(name: str, value: Any, n: int) -> np.ndarray:
    """Requires a label for each of `n` rows: all numbers or all text, and none missing."""
    labels = one_for_each_row(name, np.asarray(value), n)
    if labels.dtype.kind in "fc":
        real_array(name, value, finite_in=np.float64)
    elif labels.dtype.kind not in "iub" or np.ma.is_masked(value):
        import pandas as pd

        # As objects, because NumPy turns a NaN or a number among strings into text.
        objects: np.ndarray = np.ma.filled(np.ma.asarray(value, object), np.nan).reshape(n)
        if (missing := pd.isna(objects)).any():
            raise ValueError(
                f"{name} has no label in row {missing.argmax()} (counting from 0). Drop such rows."
            )
        types = set(map(type, objects))
        if len({issubclass(each, str) for each in types}) > 1:
            names = " and ".join(sorted(each.__name__ for each in types))
            raise ValueError(f"{name} mixes labels of types {names}. Convert them to one type.")
    return labels


def one_for_each_row(name: str, array: np.ndarray, n: int) -> np.ndarray:
    """Requires a vector of length `n`, or a single column."""
    if array.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"{name} must have one value for each of the {n} rows of X, but has shape "
            f"{array.shape}."
        )
    return array.reshape(n)


def column_names(table: Any) -> tuple[Any, ...] | None:
    """The columns of a pandas DataFrame; None for anything else."""
    return tuple(table.columns) if hasattr(table, "iloc") and table.ndim == 2 else None


def frozen(array: np.ndarray) -> np.ndarray:
    """Makes `array` and the array it views read-only, so that no cached result can go stale."""
    if isinstance(array.base, np.ndarray):
        frozen(array.base)
    array.flags.writeable = False
    return array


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


def _first_not_finite(array: np.ndarray, dtype: Any) -> int | None:
    """The flat position of the first value that is not finite in `dtype`."""
    largest = float(np.finfo(jax.dtypes.canonicalize_dtype(float) if dtype is float else dtype).max)
    if array.size == 0 or -largest <= array.min() <= array.max() <= largest:
        return None
    return int(np.argmin(np.abs(array) <= largest))


def _not_finite(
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


def best_so_far(scores: np.ndarray) -> np.ndarray:
    """For each record along the last axis, the first with the least score up to there.

    The start is left out once there is another record, since it is no result of training.
    """
    scores = np.where(np.isfinite(scores), scores, np.inf)
    least = np.minimum.accumulate(scores[..., 1:], axis=-1)
    is_new_best = np.ones(scores.shape, bool)
    is_new_best[..., 2:] = least[..., 1:] < least[..., :-1]
    return np.maximum.accumulate(is_new_best * np.arange(scores.shape[-1]), axis=-1)
