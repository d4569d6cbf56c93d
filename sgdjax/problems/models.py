"""Linear models, built from the user's arrays."""

import reprlib
from collections.abc import Callable
from typing import Any, TypedDict, Unpack

import jax
import numpy as np

from sgdjax._arguments import number
from sgdjax._arrays import label_vector
from sgdjax.problems import inputs, labels, losses, starts
from sgdjax.problems.linear import LinearProblem, as_field, with_ones


class Options(TypedDict, total=False):
    """The keywords that every linear model takes. `ridge` describes them."""

    l2: float | None
    l1: float
    regularizer: Callable[[jax.Array], jax.Array] | None
    intercept: bool
    sample_weight: Any
    init: Any


def ridge(X: Any, y: Any, **options: Unpack[Options]) -> LinearProblem:
    """Least squares: the loss is `(x @ w - y)^2 / 2`.

    Args:
        X: A row for each example: an array, a DataFrame or a SciPy sparse matrix. It is copied.
        y: A target for each row.
        l2: Adds `l2/2 |w|^2`. The default is 1/n, or 1/sum(sample_weight).
        l1: Adds `l1 |w|_1`. For the lasso, also set `l2=0`.
        regularizer: Adds this function of the weights.
        intercept: Whether to add an unpenalised intercept, as the last row of the parameters.
        sample_weight: A weight for each row. A weight of 3 equals three copies of the row.
        init: The starting parameters, or a function that makes them from a key. Zero by default.

    >>> problem = ridge([[1.0], [2.0]], [2.0, 4.0], l2=0)
    >>> float(problem.loss(np.array([1.0])))
    1.25
    """
    return _linear(lambda classes: losses.SQUARED, X, y, classify=False, **options)


def logistic(X: Any, y: Any, **options: Unpack[Options]) -> LinearProblem:
    """Logistic regression: the loss is `log(1 + exp(-y x @ w))`.

    The two labels may be of any kind, and the larger is +1. The keywords are those of `ridge`:
    `l2`, `l1`, `regularizer`, `intercept`, `sample_weight` and `init`.

    >>> problem = logistic([[-1.0], [2.0]], ["no", "yes"])
    >>> problem.predict([1.0], [[3.0], [-3.0]]).tolist()
    ['yes', 'no']
    """

    def loss(classes: labels.Classes) -> losses.Loss:
        if len(classes) > 2:
            raise ValueError(
                f"logistic needs two classes, but y has {len(classes)}: {reprlib.repr(classes)}. "
                "Use softmax for many classes, or ridge for numbers."
            )
        return losses.LOGISTIC

    return _linear(loss, X, y, classify=True, **options)


def softmax(X: Any, y: Any, **options: Unpack[Options]) -> LinearProblem:
    """Multinomial logistic regression: with scores `s = x @ W`, the loss is `logsumexp(s) - s[y]`.

    The parameters have a column for each class. The keywords are those of `ridge`.
    """
    return _linear(lambda classes: losses.SOFTMAX, X, y, classify=True, **options)


def svm(X: Any, y: Any, *, squared: bool = False, **options: Unpack[Options]) -> LinearProblem:
    """A support vector machine: the loss is `max(0, 1 - y x @ w)`, or its square if `squared`.

    With more than two classes, the parameters have a column for each class, and the loss is the
    sum over classes of that class against the rest. The other keywords are those of `ridge`.
    """
    _require_flag("squared", squared)
    return _linear(
        lambda classes: losses.HINGES[squared, len(classes) > 2], X, y, classify=True, **options
    )


def _linear(
    loss_for: Callable[[labels.Classes], losses.Loss],
    X: Any,
    y: Any,
    *,
    classify: bool,
    l2: float | None = None,
    l1: float = 0,
    regularizer: Callable[[jax.Array], jax.Array] | None = None,
    intercept: bool = False,
    sample_weight: Any = None,
    init: Any = None,
) -> LinearProblem:
    _require_flag("intercept", intercept)
    feature_names, X = inputs.column_names(X), inputs.features(X)
    n, d = X.shape
    sample_weight, total_weight = inputs.sample_weights(sample_weight, n)
    l2 = number("l2", 1 / total_weight if l2 is None else l2, allow_zero=True)
    l1 = number("l1", l1, allow_zero=True)

    if classify:
        y = label_vector("y", y, n)
        classes = labels.find_classes(y, sample_weight)
        loss = loss_for(classes)
        y = labels.encode(y, classes, as_signs=not loss.multiclass)
    else:
        classes, loss = (), loss_for(())
        y = inputs.one_for_each_row("y", inputs.real_array("y", y), n)
    outputs = (len(classes),) if loss.multiclass else ()
    inputs.require_room(d, *outputs)
    if regularizer is not None:
        weights = jax.ShapeDtypeStruct((d, *outputs), jax.dtypes.canonicalize_dtype(float))
        inputs.require_scalar("regularizer", regularizer, weights)

    def sparing_intercept(weight: float) -> Any:
        if not intercept:
            return weight
        by_row = np.append(np.full(d, weight), 0)
        return inputs.frozen(by_row[:, None] if outputs else by_row)

    hint = ", with the intercept last" if intercept else ""
    return LinearProblem(
        X=as_field(with_ones(X) if intercept else X),
        y=y,
        sample_weight=sample_weight,
        l2=sparing_intercept(l2),
        init=starts.stored_array(init, (d + int(intercept), *outputs), hint),
        prediction_loss=loss,
        l1=sparing_intercept(l1) if l1 else None,
        penalty=regularizer,
        intercept=bool(intercept),
        classes=classes or None,
        feature_names=feature_names,
    )


def _require_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, but got {value!r}.")
