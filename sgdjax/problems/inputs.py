"""Checks on what a problem is built from. Arrays come back as private, read-only copies."""

import reprlib
from typing import Any

import jax
import numpy as np

from sgdjax import _arrays
from sgdjax._arrays import frozen, one_for_each_row

#: Sparse entries are addressed in int32, with room to read a block past the end.
MAX_ENTRIES = 2**30
#: One copy of this many parameters takes 1 GB in float64, and a solve needs about ten.
MAX_PARAMETERS = 2**27
#: The batch that a model is tried on: unlike most layers' widths, so that mixed-up axes show.
TRIAL_SIZE = 7
#: The batch that a model is run on in inference, where the size might matter.
SCORED_SIZE = 32
#: For a model that may cut its batch into equal groups, as ghost batch normalisation does.
GROUPABLE_SIZE = 160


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


def real_array(name: str, value: Any) -> np.ndarray:
    """Requires finite numbers, and returns them in float64."""
    return frozen(_arrays.real_array(name, value))


def features(X: Any) -> Any:
    """Requires a matrix of finite numbers: a float64 array, or a CSR array if it was sparse."""
    if hasattr(X, "tocsr"):
        require_room(X.shape[-1])
        if X.nnz > MAX_ENTRIES:
            raise ValueError(
                f"X has {X.nnz:,} entries, but the limit is {MAX_ENTRIES:,}. Use fewer rows."
            )
    return _arrays.feature_matrix("X", X)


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


def batch_shapes(data: Any, *size: int) -> Any:
    """The shapes and types in a batch of `size` rows of `data`, or with no size, in one example."""

    def shape(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return jax.ShapeDtypeStruct((*size, *leaf.shape[1:]), dtype)

    return jax.tree.map(shape, data)


def shapes(tree: Any) -> str:
    """The shapes in `tree`, for a message."""
    return "None" if tree is None else f"shape {jax.tree.map(lambda leaf: leaf.shape, tree)}"
