"""Arrays and SciPy matrices, in memory or in an .npz file."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from sgdjax._text import counted
from sgdjax.datasets.dataset import Dataset
from sgdjax.datasets.messages import listed, option, quoted

_FEATURE_KEYS = ("x", "features", "data", "x_train", "arr_0")
_TARGET_KEYS = ("y", "target", "targets", "label", "labels", "y_train", "arr_1")


def from_pair(X: Any, y: Any, name: str = "(X, y)") -> Dataset:
    """Checks and converts features and targets."""
    X = sparse.csr_array(X) if sparse.issparse(X) else np.asarray(X)
    # NumPy would turn a NaN among text into the label "nan".
    y = np.asarray(
        y, object if isinstance(y, list) and any(isinstance(v, str) for v in y) else None
    )
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if X.ndim < 2 or 0 in X.shape or y.shape != X.shape[:1]:
        raise ValueError(
            f"{name}: X must have a row of features for each value of y, but their shapes are "
            f"{X.shape} and {y.shape}."
        )
    if X.dtype.kind not in "biuf":
        raise ValueError(f"{name}: X holds {X.dtype}, not real numbers. Put text in a DataFrame.")
    notes = (f"Flattened each example of shape {X.shape[1:]}.",) if X.ndim > 2 else ()
    X = X.reshape(len(y), -1).astype(float, copy=False)
    if sparse.issparse(X) and not X.has_canonical_format:
        X = X.tocoo().tocsr()  # Sorts the entries and adds up repeated ones, in a copy.

    classes = None
    if y.dtype.kind in "SU" or (y.dtype == object and all(isinstance(v, str) for v in y)):
        labels, y = np.unique(y.astype(str), return_inverse=True)
        classes = tuple(labels.tolist())
    elif y.dtype.kind not in "biuf":
        raise ValueError(f"{name}: y must be all numbers or all text, with no missing values.")
    for part, values in ("X", X), ("y", y):
        if not np.isfinite(values.data if sparse.issparse(values) else values).all():
            entries = sparse.coo_array(values.reshape(len(y), -1))
            row = entries.row[~np.isfinite(entries.data)][0]
            raise ValueError(
                f"{name}, row {row}: a value of {part} is NaN or infinite. "
                "Correct it or remove the row."
            )
    return Dataset(X, y.astype(float), Path(name).name, classes=classes, notes=notes)


def read_npz(path: Path, target: Any = None) -> Dataset:
    """Reads `X` and `y`, or a matrix saved by SciPy with `y` beside it. Never unpickles."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            keys = {key.lower(): key for key in file}
            wanted = _TARGET_KEYS if target is None else [str(target).lower()]
            y = next((file[keys[key]] for key in wanted if key in keys), None)
            if "indptr" in keys:
                X = sparse.load_npz(path)
                X.check_format()
            else:
                X = next((file[keys[key]] for key in _FEATURE_KEYS if key in keys), None)
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        cause = error
        if "allow_pickle" in str(error):
            cause = ValueError("it holds Python objects, which could run code; save plain arrays")
        raise ValueError(f"Cannot read {path} as .npz: {cause}.") from None
    if X is None or y is None:
        raise ValueError(
            f"{path} holds {listed(keys.values()) or 'nothing'}. Save it with "
            f"numpy.savez(path, X=..., y=...), or name the targets' array with {option('target')}."
        )
    return from_pair(X, y, str(path))


def aligned(parts: Sequence[Dataset]) -> Dataset:
    """The first data set, with the second, if any, as `.test` under the same labels."""
    if len(parts) == 1:
        return parts[0]
    train, test = parts
    if train.X.shape[1] != test.X.shape[1]:
        raise ValueError(
            f"The held-out data has {counted(test.X.shape[1], 'feature')}, but the training data "
            f"has {train.X.shape[1]}."
        )
    if (train.classes is None) != (test.classes is None):
        raise ValueError("Training and held-out labels must both be numbers or both be text.")
    if train.classes and test.classes:
        if new := sorted(set(test.classes) - set(train.classes)):
            raise ValueError(
                f"The held-out label {quoted(new[0])} does not occur in the training rows."
            )
        codes = np.searchsorted(train.classes, test.classes).astype(float)
        test = replace(test, y=codes[test.y.astype(int)], classes=train.classes)
    return replace(train, test=test)
