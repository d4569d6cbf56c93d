"""Labels: which loss suits them, and the targets that stand for them."""

import dataclasses
import math
import reprlib
from typing import Any, NamedTuple

import jax
import numpy as np

from sgdjax._arrays import frozen, label_vector, one_for_each_row
from sgdjax.problems import inputs, losses
from sgdjax.problems.losses import Loss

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


def fit_to_output(
    y: Any, n: int, output: Any, loss: Any
) -> tuple[Loss, Classes | None, np.ndarray]:
    """The loss, classes and targets for a network with this `output` for one example.

    Args:
        y: The user's labels or targets.
        n: The number of examples.
        output: The shape and dtype of the output, or a pytree of them.
        loss: The name of a loss, the user's function of an output and a target, or None.
    """
    if np.shape(y)[:1] != (n,):
        raise ValueError(f"y must have a row for each of the {n} rows of X, but has {np.shape(y)}.")
    if callable(loss):
        return _with_users_loss(y, n, output, loss)
    if not isinstance(output, jax.ShapeDtypeStruct):
        raise ValueError(
            f"The module must give one array, but gives {inputs.shapes(output)} for an example. "
            "For other outputs, pass loss=, a function of one example's output and target."
        )
    if loss in (None, "softmax") and _are_tokens(y, output.shape):
        return _fit_tokens(y, output.shape)
    size = math.prod(output.shape)
    loss = loss_name(y, loss, has_many_outputs=size > 1)
    if loss == "ridge":
        targets, classes = inputs.real_array("y", y), None
        fits = output.shape == targets.shape[1:] or size == targets[0].size == 1
        needed = f"the shape of a target, {targets.shape[1:]}"
    else:
        labels = _class_labels(y, n)
        classes = find_classes(labels, None)
        if loss == "logistic":
            fits, needed = size == 1 and len(classes) == 2, "one output and two classes"
        else:
            # Numbered classes keep their numbers, so the data need not hold every one.
            is_numbered = labels.dtype.kind != "b" and set(classes) <= set(range(size))
            classes = tuple(range(size)) if is_numbered else classes
            fits, needed = output.shape == (len(classes),), "one output for each class"
        needed += f", and y has {len(classes)} classes: {reprlib.repr(classes)}"
        targets = encode(labels, classes, as_signs=loss == "logistic")
    if not fits:
        raise ValueError(
            f"The module gives an output of shape {output.shape} for an example, but the {loss} "
            f"loss needs {needed}. Change the last layer, or choose another loss with loss=."
        )
    return _NETWORK_LOSSES[loss], classes, targets


def loss_name(y: Any, loss: str | None, *, has_many_outputs: bool = False) -> str:
    """The name of a network's loss: `loss` if it is given, or else the one that suits `y`."""
    if loss is not None:
        if loss not in _NETWORK_LOSSES:
            raise ValueError(
                f"loss must be 'softmax', 'logistic', 'ridge' or, in from_module, a function, but "
                f"got {loss!r}."
            )
        return loss
    if _is_one_hot(y):
        return "softmax"
    if math.prod(np.shape(y)[1:]) > 1:
        if np.isin(y, (0, 1)).all():
            raise ValueError(
                "y holds zeros and ones, but not a single 1 in each row. For several labels an "
                "example, pass loss= a function; to fit the numbers, pass loss='ridge'."
            )
        return "ridge"
    choice = loss_for(y)
    if has_many_outputs and (choice.name == "logistic" or choice.alternative == "softmax"):
        return "softmax"
    return choice.name


def output_shape(y: Any, loss: str) -> tuple[int, ...]:
    """The shape of the output for one example that the named loss needs."""
    if loss == "softmax" and not _is_one_hot(y):
        return (len(find_classes(_class_labels(y, len(y)), None)),)
    return () if loss == "logistic" else np.shape(y)[1:]


def like_training_targets(
    y: Any, n: int, training: np.ndarray, classes: Classes | None, loss: Loss
) -> np.ndarray:
    """Held-out labels or targets, in the form of the `training` targets."""
    if classes is not None and training.ndim > 1:
        tokens = _tokens(y, (*training.shape[1:], len(classes)), n)
        return encode(tokens, classes, as_signs=False).reshape(n, *training.shape[1:])
    if classes is not None:
        return encode(_class_labels(y, n), classes, as_signs=not loss.multiclass)
    targets = inputs.example_array("y", y)
    if training[0].size == 1:
        targets = one_for_each_row("y", targets, n).reshape(n, *training.shape[1:])
    if targets.shape != (n, *training.shape[1:]):
        raise ValueError(f"y must have shape {(n, *training.shape[1:])}, but has {targets.shape}.")
    return targets


def mean_over_tokens(values: jax.Array) -> jax.Array:
    """One value for each example, from one for each of its tokens if it has several."""
    return values.reshape(len(values), -1).mean(axis=1) if values.ndim > 1 else values


def _are_tokens(y: Any, scores: tuple[int, ...]) -> bool:
    """Whether `y` has a class at each place where the output has a row of `scores`."""
    if len(scores) < 2 or scores[-1] < 2:
        return False
    shape = np.shape(y)[1:]
    return shape == scores[:-1] or (shape == scores and _is_one_hot(np.reshape(y, (-1, shape[-1]))))


def _tokens(y: Any, scores: tuple[int, ...], n: int) -> np.ndarray:
    """The labels of all `n` examples' tokens, in one vector."""
    if not _are_tokens(y, scores) or len(y) != n:
        raise ValueError(f"y must have shape {(n, *scores[:-1])}, but has {np.shape(y)}.")
    tokens = np.ravel(np.argmax(y, axis=-1) if np.ndim(y) > len(scores) else y)
    return label_vector("y", tokens, len(tokens))


def _fit_tokens(y: Any, scores: tuple[int, ...]) -> tuple[Loss, Classes, np.ndarray]:
    """`fit_to_output` for a row of scores for each token, as in language models or segmentation."""
    tokens, size = _tokens(y, scores, len(y)), scores[-1]
    classes = find_classes(tokens, None)
    if tokens.dtype.kind in "iuf":
        # Numbers are never renumbered, since one that is out of range may stand for padding.
        if outside := sorted(set(classes) - set(range(size))):
            raise ValueError(
                f"The module gives {size} scores for each token, so tokens must be whole numbers "
                f"from 0 to {size - 1}, but y has {outside[0]}. To leave out padding, pass loss=, "
                "a function of one example's output and target."
            )
        classes = tuple(range(size))
    elif len(classes) != size:
        raise ValueError(
            f"The module gives {size} scores for each token, but y has {len(classes)} classes: "
            f"{reprlib.repr(classes)}. Change the last layer."
        )
    targets = encode(tokens, classes, as_signs=False).reshape(len(y), *scores[:-1])
    return _TOKEN_LOSS, classes, targets


def _with_users_loss(
    y: Any, n: int, output: Any, loss: Any
) -> tuple[Loss, Classes | None, np.ndarray]:
    """Numbers reach the user's loss as they are, and text as the positions of its classes."""
    shape: tuple[int, ...] = getattr(output, "shape", ())
    classes = None
    if np.asarray(y).dtype.kind in "OSU":
        labels = label_vector("y", y, n)
        classes = find_classes(labels, None)
        targets = encode(labels, classes, as_signs=False)
    else:
        targets = inputs.example_array("y", y)
    target = jax.ShapeDtypeStruct(targets.shape[1:], jax.dtypes.canonicalize_dtype(targets.dtype))
    inputs.require_scalar("loss", loss, output, target)
    is_position = targets.ndim == len(shape) == 1 and targets.dtype.kind in "iu"
    if is_position and shape[0] > 1 and 0 <= targets.min() <= targets.max() < shape[0]:
        scored = Loss("custom", jax.vmap(loss), None, losses.score_gaps, multiclass=True)
        return scored, classes or tuple(range(shape[0])), targets
    if classes is not None:
        raise ValueError(
            f"y holds text, so the module must give an output for each of its {len(classes)} "
            f"classes, but gives {inputs.shapes(output)}. Or pass the numbers that loss expects."
        )
    return Loss("custom", jax.vmap(loss), None), None, targets


def _is_one_hot(y: Any) -> bool:
    y = np.asarray(y)
    is_table = y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf"
    return bool(is_table and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all())


def _class_labels(y: Any, n: int) -> np.ndarray:
    return label_vector("y", np.argmax(y, axis=1) if _is_one_hot(y) else y, n)


def _summed_over_outputs(loss: Loss) -> Loss:
    def value(outputs: jax.Array, y: jax.Array) -> jax.Array:
        return loss.value(outputs.reshape(len(y), -1), y.reshape(len(y), -1)).sum(axis=1)

    return dataclasses.replace(loss, value=value)


_NETWORK_LOSSES = {
    "ridge": _summed_over_outputs(losses.SQUARED),
    "logistic": _summed_over_outputs(losses.LOGISTIC),
    "softmax": losses.SOFTMAX,
}
_TOKEN_LOSS = dataclasses.replace(
    losses.SOFTMAX, value=lambda scores, y: mean_over_tokens(losses.SOFTMAX.value(scores, y))
)


def _distinct(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError:
        kinds = " and ".join(sorted({type(label).__name__ for label in labels}))
        raise ValueError(f"y mixes labels of types {kinds}. Convert them to one type.") from None
