"""Arrays and SciPy matrices, in memory or in an .npz or .mat file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from sgdjax.datasets.dataset import Dataset
from sgdjax.datasets.files import open_binary, reading
from sgdjax.datasets.messages import listed, option, quoted

_FEATURE_NAMES = ("X", "features", "data", "inputs", "X_train", "arr_0")
_TARGET_NAMES = ("y", "target", "targets", "label", "labels", "y_train", "arr_1")
_SPARSE_PARTS = ("data", "indices", "indptr", "format", "shape", "_is_array")


def from_pair(
    X: Any, y: Any, path: Path | None = None, names: Sequence[str] = "Xy", *, flatten: bool = True
) -> Dataset:
    """Checks and converts features and targets, which may have these `names` in the file `path`."""
    from sgdjax._arrays import feature_matrix, label_vector, real_array

    x_name, y_name = (f"{name} in {path}" if path else name for name in names)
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
    """Reads features, which may be a matrix saved by SciPy, and targets. Never unpickles."""
    with reading(path, ".npz"), open_binary(path) as stream, np.lib.npyio.NpzFile(stream) as file:
        names = list(file)
    if is_sparse := "indptr" in names:
        names = ["X", *(name for name in names if name not in _SPARSE_PARTS)]

    @cache  # Only the arrays that are needed are read, each once.
    def array(name: str) -> Any:
        with reading(path, ".npz"), open_binary(path) as stream:
            if not (is_sparse and name == "X"):
                return np.load(stream)[name]
            matrix = sparse.load_npz(stream)
            matrix.check_format()
            return matrix

    return _from_file(path, names, array, target, flatten)


def read_mat(path: Path, target: Any = None, *, flatten: bool = True) -> Dataset:
    """Reads features and targets from a MATLAB file of version 7 or below."""
    from scipy.io import loadmat

    with reading(path, "a MATLAB file (save it with -v7)"), open_binary(path) as stream:
        variables = loadmat(stream, spmatrix=False)
    arrays = {name: _from_matlab(x) for name, x in variables.items() if not name.startswith("__")}
    return _from_file(path, list(arrays), arrays.__getitem__, target, flatten)


def _from_matlab(array: Any) -> Any:
    """Unwraps the cells of a cell array, and strips the spaces that pad a matrix of characters."""
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype == object:
        cells = [np.asarray(cell).item() if np.size(cell) == 1 else None for cell in array.flat]
        return np.fromiter(cells, object).reshape(array.shape)
    return np.char.rstrip(array) if array.dtype.kind == "U" else array


def _from_file(
    path: Path, names: list[str], array: Callable[[str], Any], target: Any, flatten: bool
) -> Dataset:
    x_name, y_name = _pick(path, names, array, target)
    X, y = array(x_name), array(y_name)
    notes = []
    if len(names) > 2 or (x_name, y_name) != ("X", "y"):
        notes.append(f"The features are {quoted(x_name)}, and the targets {quoted(y_name)}.")
    if (length := _vector_length(y)) is not None:
        y = np.ravel(y.toarray() if sparse.issparse(y) else y)
        # MATLAB's toolboxes give each example a column. But if another vector fits the rows, that
        # one may be the targets, and `y` the features' names.
        is_turned = np.ndim(X) == 2 and X.shape[0] != length == X.shape[1]
        if is_turned and not any(_fit(X, array(name)) for name in names):
            X = X.T
            notes.append(f"Took each column of {quoted(x_name)} as an example.")
    return from_pair(X, y, path, (x_name, y_name), flatten=flatten).noting(*notes)


def _pick(
    path: Path, names: list[str], array: Callable[[str], Any], target: Any
) -> tuple[str, str]:
    """The names of the features and targets: the usual ones, or else the only pair that fits."""
    named_y = _first_named(names, _TARGET_NAMES if target is None else [str(target)])
    if target is not None and not named_y:
        raise ValueError(f"{option('target', target)} is not in {path}, which has {listed(names)}.")
    pairs = []
    for y in [named_y] if named_y else names:
        others = [name for name in names if name != y]
        others = [name for name in others if _part(name) == _part(y)] or others
        named_x = _first_named(others, _FEATURE_NAMES)
        if named_x and named_y:
            return named_x, named_y
        pairs += [(x, y) for x in ([named_x] if named_x else others) if _fit(array(x), array(y))]
    # Training rows come before held-out ones, and a matrix before a single column.
    pairs = [(x, y) for x, y in pairs if not _part(y)] or pairs
    pairs = [(x, y) for x, y in pairs if _vector_length(array(x)) is None] or pairs
    if len(pairs) == 1:
        return pairs[0]
    fix = "Save the features as X and the targets as y, with a row for each example"
    if len({y for _, y in pairs}) > 1:
        fix = f"Name the targets' array with {option('target')}"
    raise ValueError(f"{path} holds {listed(names) or 'nothing'}. {fix}.")


def _first_named(names: list[str], wanted: Sequence[str]) -> str | None:
    """The first wanted name that is there, as it is spelt or else in another letter case."""
    for word in wanted:
        if matches := [name for name in names if name.lower() == word.lower()]:
            return word if word in matches else matches[0]
    return None


def _part(name: str) -> str:
    """The word that marks held-out rows in a name such as Xtest or y_val, if there is one."""
    match = re.search("test|val(?!u)", name.lower())
    return match[0] if match else ""


def _fit(X: Any, y: Any) -> bool:
    """Whether `X` is a matrix or a stack of images, and `y` a vector with a value for each row."""
    return np.ndim(X) > 1 and X.shape[0] == _vector_length(y) != 1


def _vector_length(array: Any) -> int | None:
    """The length of a vector, which in MATLAB is a matrix with one row or one column."""
    shape = np.shape(array)
    return max(shape) if shape and np.prod(shape) == max(shape) else None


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
