"""Arrays and SciPy matrices, in memory or in an .npz or .mat file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from sgdjax.datasets.dataset import Dataset
from sgdjax.datasets.files import reading
from sgdjax.datasets.messages import listed, option, quoted

_FEATURE_KEYS = ("x", "features", "data", "x_train", "arr_0")
_TARGET_KEYS = ("y", "target", "targets", "label", "labels", "y_train", "arr_1")


def from_pair(X: Any, y: Any, path: Path | None = None, *, flatten: bool = True) -> Dataset:
    """Checks and converts features and targets, which may have come from the file `path`."""
    from sgdjax._arrays import feature_matrix, label_vector, real_array

    x_name, y_name = (f"{name} in {path}" if path else name for name in "Xy")
    notes = []
    has_images = not sparse.issparse(X) and np.ndim(X) > 2
    if has_images and flatten:
        notes.append(f"Flattened each example of shape {np.shape(X)[1:]}.")
        X = np.reshape(X, (len(X), -1))
    if has_images and not flatten:
        X = _images(x_name, np.asarray(X))
    else:
        X = feature_matrix(x_name, X, finite_in=np.float64)
    y, classes = label_vector(y_name, y, X.shape[0]), None
    if isinstance(y[0], str | bytes):
        labels, y = np.unique(y.astype(str), return_inverse=True)
        classes = tuple(labels.tolist())
    y = real_array(y_name, y, finite_in=np.float64)
    return Dataset(X, y, path.name if path else "(X, y)", classes=classes, notes=tuple(notes))


def _images(name: str, X: np.ndarray) -> np.ndarray:
    """A checked copy in float32, made without one in float64."""
    from sgdjax._arrays import real_array

    if X.size == 0:
        raise ValueError(f"{name} is empty: it has shape {X.shape}.")
    largest = float(np.finfo(np.float32).max)
    if X.dtype.kind not in "biuf" or not -largest <= float(X.min()) <= float(X.max()) <= largest:
        X = real_array(name, X, finite_in=np.float32)  # Names the value that is wrong.
    return X.astype(np.float32, order="C")


def read_npz(path: Path, target: Any = None, *, flatten: bool = True) -> Dataset:
    """Reads `X` and `y`, or a matrix saved by SciPy with `y` beside it. Never unpickles."""
    with reading(path, ".npz"), path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
        names, (X, y) = list(file), _pick(file, target)
        if "indptr" in names:
            X = sparse.load_npz(path)
            X.check_format()
    return _from_file(X, y, path, names, flatten)


def read_mat(path: Path, target: Any = None, *, flatten: bool = True) -> Dataset:
    """Reads `X` and `y` from a MATLAB file of version 7 or below."""
    from scipy.io import loadmat

    with reading(path, "a MATLAB file (save it with -v7)"):
        variables = loadmat(path)
    X, y = _pick(variables, target)
    if y is not None:  # MATLAB has no vectors, only matrices with one row or one column.
        y = np.squeeze(y.toarray() if sparse.issparse(y) else y)
    names = [name for name in variables if not name.startswith("__")]
    return _from_file(X, y, path, names, flatten)


def _pick(arrays: Mapping[str, Any], target: Any) -> tuple[Any, Any]:
    """The features and the targets among named arrays, each None if it is not there."""
    names = {name.lower(): name for name in arrays}

    def first(keys: Sequence[str]) -> Any:
        return next((arrays[names[key]] for key in keys if key in names), None)

    return first(_FEATURE_KEYS), first(_TARGET_KEYS if target is None else [str(target).lower()])


def _from_file(X: Any, y: Any, path: Path, names: list[str], flatten: bool) -> Dataset:
    if X is None or y is None:
        fix = "Save the features as X and the targets as y"
        if X is not None:
            fix = f"Name the targets' array with {option('target')}"
        raise ValueError(f"{path} holds {listed(names) or 'nothing'}. {fix}.")
    return from_pair(X, y, path, flatten=flatten)


def with_held_out(parts: Sequence[Dataset]) -> Dataset:
    """The first data set, with the second, if any, as `.test` under the same labels."""
    if len(parts) == 1:
        return parts[0]
    train, test = parts
    if train.X.shape[1:] != test.X.shape[1:]:
        raise ValueError(
            f"The held-out data has {test.feature_count}, but the training data has "
            f"{train.feature_count}."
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
