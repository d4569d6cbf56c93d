"""Class labels, and the targets that stand for them."""

import reprlib
from typing import Any, NamedTuple

import numpy as np

from sgdjax._arrays import frozen, label_vector

Classes = tuple[Any, ...]

#: Whole numbers with more distinct values than this are more often measurements than classes.
_MAX_NUMBERED_CLASSES = 20


class LossChoice(NamedTuple):
    """What `loss_for` chose.

    Attributes:
        name: "logistic", "softmax" or "ridge", each a function in `sj.problems`.
        reason: Words that follow "because".
        alternative: The loss for the other reading of ambiguous labels, or None.
        alternative_reason: Words that follow "if": when that reading is the right one.
    """

    name: str
    reason: str
    alternative: str | None = None
    alternative_reason: str | None = None


def loss_for(y: Any) -> LossChoice:
    """The loss that suits the labels `y`, and why.

    Two labels give logistic regression, text gives softmax, and fractions give least squares.
    Whole numbers are ambiguous: they may be classes, such as digits, or quantities, such as scores
    from 1 to 10. Up to 20 values that repeat are read as classes and others as quantities, and the
    result names the other reading.

    Example:
        >>> loss_for(["cat", "dog", "cat"]).name
        'logistic'
        >>> choice = loss_for([5, 6, 7, 5, 6, 6])
        >>> choice.name, choice.alternative
        ('softmax', 'ridge')
    """
    if np.ndim(y) == 0 or len(y) == 0:
        raise ValueError(f"y must have a label for each example, but is {reprlib.repr(y)}.")
    labels = label_vector("y", y, len(y))
    distinct = np.asarray(_distinct(labels)[0].tolist())
    count = len(distinct)
    if count == 1:
        raise ValueError(
            f"y has only one class: every label is {distinct.tolist()[0]!r}. Check that y is the "
            "right column."
        )
    if count == 2:
        return LossChoice("logistic", "there are two classes")
    if distinct.dtype.kind not in "iuf":
        return LossChoice("softmax", f"there are {count:,} classes")
    numbers = f"the labels are numbers with {count:,} distinct values"
    if (distinct % 1).any() or count > len(labels) / 2:
        return LossChoice("ridge", numbers)
    if count > _MAX_NUMBERED_CLASSES:
        return LossChoice("ridge", numbers, "softmax", "they stand for unordered classes")
    span = f"{count} whole numbers from {int(distinct[0])} to {int(distinct[-1])}"
    reason = f"the labels are {span}, read as unordered classes"
    return LossChoice("softmax", reason, "ridge", "they are scores or counts")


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
    return frozen(2.0 * positions - 1 if as_signs else positions)


def _distinct(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError:
        kinds = " and ".join(sorted({type(label).__name__ for label in labels}))
        raise ValueError(f"y mixes labels of types {kinds}. Convert them to one type.") from None
