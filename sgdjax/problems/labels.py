"""Class labels, and the targets that stand for them."""

import reprlib
from typing import Any

import numpy as np

from sgdjax.problems import inputs

Classes = tuple[Any, ...]


def read(y: Any, n: int) -> np.ndarray:
    """Requires one label of any kind for each of `n` rows."""
    labels = inputs.one_for_each_row("y", np.asarray(y), n)
    if labels.dtype.kind == "f":
        inputs.real_array("y", y)
    elif labels.dtype.kind not in "iub" or np.ma.is_masked(y):
        import pandas as pd

        # As objects, because NumPy turns a NaN among strings into the text "nan".
        missing = pd.isna(np.ma.filled(np.ma.asarray(y, object), np.nan)).reshape(n)
        if missing.any():
            raise ValueError(
                f"y has no label in row {missing.argmax()} (counting from 0). Drop such rows."
            )
    return labels


def find_classes(labels: np.ndarray, sample_weight: np.ndarray | None) -> Classes:
    """The distinct labels in increasing order. There must be two or more."""
    distinct, codes = _distinct(labels)
    classes = tuple(distinct.tolist())
    if len(classes) == 1:
        raise ValueError(
            f"y has only one class, {classes[0]!r}, but a classifier needs at least two. "
            "Check that y is the right column and that the rows include every class."
        )
    if labels.dtype.kind == "f" and len(classes) > max(2, len(labels) / 2) and (labels % 1).any():
        raise ValueError(
            f"y has {len(classes)} distinct values in {len(labels)} rows, such as "
            f"{reprlib.repr(classes)}, which look like measurements and not classes. Use ridge."
        )
    totals = np.bincount(codes, sample_weight)
    if not totals.all():
        raise ValueError(
            f"sample_weight is zero for every row of class {classes[totals.argmin()]!r}. "
            "Give that class some weight, or drop its rows."
        )
    return classes


def encode(labels: np.ndarray, classes: Classes, *, as_signs: bool) -> np.ndarray:
    """Each label's position among `classes`, or -1 and +1 for the first and the second."""
    distinct, codes = _distinct(labels)
    position = {label: index for index, label in enumerate(classes)}
    if unknown := [label for label in distinct.tolist() if label not in position]:
        raise ValueError(
            f"y has the label {unknown[0]!r}, which is not among the training classes "
            f"{reprlib.repr(classes)}. Drop those rows, or train on that class too."
        )
    positions = np.array([position[label] for label in distinct.tolist()], np.int32)[codes]
    return inputs.frozen(2.0 * positions - 1 if as_signs else positions)


def _distinct(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError:
        kinds = " and ".join(sorted({type(label).__name__ for label in labels}))
        raise ValueError(f"y mixes labels of types {kinds}. Convert them to one type.") from None
