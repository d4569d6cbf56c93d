"""Linear models: least squares, Huber, Poisson, logistic and softmax regression, and SVMs."""

import dataclasses
import reprlib
from collections.abc import Callable
from typing import Any, Self, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._arguments import number
from sgdjax._arrays import column_names, frozen, label_vector, one_for_each_row
from sgdjax._pytree import PyTree, pytree, static
from sgdjax.problems import inputs, labels, losses, starts, storage
from sgdjax.problems.base import Problem
from sgdjax.problems.losses import Loss
from sgdjax.problems.storage import SparseMatrix


@pytree
class LinearProblem(Problem):
    """`mean_i sample_weight[i] * loss(X[i] @ w, y[i])`, plus a regulariser.

    The regulariser is `l2/2 |w|^2 + l1 |w|_1 + nonconvex * sum(w^2 / (1 + w^2)) + penalty(w)`.
    The parameters are one array with a row for each column of `X` and, for a multi-class loss,
    a column for each class.

    Attributes:
        X: The features in float64, an array or a `SparseMatrix`. With an intercept, the last
            column is ones.
        y: The targets; -1 and +1 for two classes, or the classes' positions for many.
        sample_weight: Scaled to a mean of 1, or None.
        l2: The weight of the squared norm. With an intercept it is an array that broadcasts
            against the parameters, whose last row is 0.
        init: The starting parameters, or a `jax.tree_util.Partial` that makes them from a key.
        prediction_loss: The loss of one prediction.
        l1: The weight of the absolute values, shaped like `l2`, or None.
        penalty: The user's function of the parameters other than the intercept, or None.
        intercept: Whether the last row of the parameters is an intercept.
        classes: The user's labels in increasing order, or None for regression.
        feature_names: The columns of the user's DataFrame, or None.
        nonconvex: The weight of the nonconvex term, shaped like `l2`, or None.
    """

    X: Any
    y: Any
    sample_weight: Any
    l2: Any
    init: Any
    prediction_loss: Loss = static()
    l1: Any = None
    penalty: Callable[[jax.Array], jax.Array] | None = static(default=None)
    intercept: bool = static(default=False)
    classes: labels.Classes | None = static(default=None)
    feature_names: tuple[Any, ...] | None = static(default=None)
    nonconvex: Any = None

    @property
    def name(self) -> str:
        return self.prediction_loss.name

    @property
    def examples(self) -> PyTree:
        rows = self.X.extents if isinstance(self.X, SparseMatrix) else self.X
        return rows, self.y, self.sample_weight

    @property
    def matrix(self) -> Any:
        """`X` as a NumPy array or a SciPy CSR array, for work on the host."""
        return self.X.to_scipy() if isinstance(self.X, SparseMatrix) else np.asarray(self.X)

    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        return starts.drawn(self.init, key), None

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        rows, y, sample_weight = examples
        return self.weighted_losses(self.predictions(rows, params), y, sample_weight), state

    def predictions(self, rows: Any, params: jax.Array) -> jax.Array:
        """`X @ params` for some rows: the first part of what `take` returns."""
        if isinstance(self.X, SparseMatrix):
            return self.X.multiply(rows, params)
        if params.ndim == 1:
            return rows.astype(float) @ params
        # With the classes first, SIMD runs along the examples, which is the longer axis.
        return jnp.moveaxis(jnp.inner(params.T, rows.astype(float)), 0, -1)

    def weighted_losses(self, predictions: jax.Array, y: Any, sample_weight: Any) -> jax.Array:
        """The examples' losses, given their predictions."""
        losses = self.prediction_loss.value(predictions, y)
        return losses if sample_weight is None else sample_weight * losses

    def regularizer(self, params: PyTree) -> jax.Array:
        total = jnp.sum(self.l2 / 2 * jnp.square(params))
        if self.l1 is not None:
            # Unlike `abs`, this has slope 0 at 0, so an unused weight stays there.
            total += jnp.sum(self.l1 * (jnp.sign(params) * params))
        if self.nonconvex is not None:
            total += jnp.sum(self.nonconvex * _bounded_square(params))
        if self.penalty is not None:
            total += self.penalty(params[:-1] if self.intercept else params)
        return total

    @property
    def has_prox(self) -> bool:
        # A subclass's own regulariser may mean something else by `l1`.
        return self.l1 is not None and type(self).regularizer is LinearProblem.regularizer

    def smooth_part(self) -> Self:
        return dataclasses.replace(self, l1=None) if self.has_prox else self

    def prox(self, params: PyTree, step_size: ArrayLike) -> PyTree:
        """Soft thresholding: moves each weight towards 0 by `step_size * l1`, or as far as 0."""
        if not self.has_prox:
            return params
        threshold = step_size * self.l1
        return params - jnp.minimum(jnp.maximum(params, -threshold), threshold)

    def hits(self, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        if self.prediction_loss.margins is None:
            return super().hits(params, state, examples)
        rows, y, sample_weight = examples
        return self.weighted_hits(self.predictions(rows, params), y, sample_weight)

    def weighted_hits(self, predictions: jax.Array, y: Any, sample_weight: Any) -> jax.Array:
        """`hits`, given the examples' predictions."""
        hits = self.prediction_loss.is_right(predictions, y).astype(float)
        return hits if sample_weight is None else sample_weight * hits

    def predict(self, params: Any, X: Any) -> np.ndarray:
        """The predictions for the rows of `X`: the original labels, or numbers for regression.

        `X` has the columns of the training data, without one for the intercept. Poisson
        regression predicts the mean count.
        """
        X, params = self._like_training_features(X), np.asarray(params, np.float64)
        outputs = (len(self.classes or ()),) if self.prediction_loss.multiclass else ()
        if params.shape != (X.shape[1], *outputs):
            raise ValueError(
                f"params must have shape {(X.shape[1], *outputs)}, but has shape {params.shape}. "
                "Pass the parameters of one run."
            )
        if not np.isfinite(params).all():
            raise ValueError("params is not finite. Pass those of a run that did not diverge.")
        predictions = X @ params
        if self.classes is None:
            return np.exp(predictions) if self.prediction_loss == losses.POISSON else predictions
        return np.asarray(self.classes)[self.prediction_loss.predicted(predictions)]

    def held_out(self, X: Any, y: Any, *, sample_weight: Any = None) -> Self:
        """The problem on other data, with the same classes and settings: a sweep's `test`."""
        X = self._like_training_features(X)
        n = X.shape[0]
        if self.classes is None:
            y = _regression_targets(self.prediction_loss, y, n)
        else:
            as_signs = not self.prediction_loss.multiclass
            y = labels.encode(label_vector("y", y, n), self.classes, as_signs=as_signs)
        sample_weight, _ = inputs.sample_weights(sample_weight, n)
        return dataclasses.replace(self, X=_as_field(X), y=y, sample_weight=sample_weight)

    def _like_training_features(self, X: Any) -> Any:
        names, X = column_names(X), inputs.features(X)
        width = self.X.shape[1] - self.intercept
        if X.shape[1] != width:
            raise ValueError(
                f"X has {X.shape[1]} columns, but the training data has {width}. Give both the "
                f"same features; sj.datasets.load takes n_features={width}."
            )
        for name, expected in zip(names or (), self.feature_names or (), strict=False):
            if name != expected:
                raise ValueError(
                    f"X has the column {name!r} where the training data has {expected!r}. "
                    "Select X[list(problem.feature_names)]."
                )
        return _with_ones(X) if self.intercept else X

    def _for_runs(self) -> Self:
        if isinstance(jax.tree.leaves(self.X)[0], jax.Array):
            return self
        # Without the user's names, data sets of one shape share their compiled programs.
        X = storage.fastest_form(self.X)
        return dataclasses.replace(self, X=X, classes=None, feature_names=None)


@jax.custom_jvp
def _bounded_square(w: jax.Array) -> jax.Array:
    return w**2 / (1 + w**2)


# The quotient rule takes two divisions, and its terms cancel for a large weight.
_bounded_square.defjvps(lambda tangent, _, w: tangent * (2 * w / (1 + w**2) ** 2))


def _regression_targets(loss: Loss, y: Any, n: int) -> np.ndarray:
    y = one_for_each_row("y", inputs.real_array("y", y), n)
    if loss == losses.POISSON and y.min() < 0:
        raise ValueError(
            f"Poisson regression needs counts, which cannot be negative, but y is {y.min():g} in "
            f"row {y.argmin()}. Use ridge or huber for numbers of either sign."
        )
    return y


def _with_ones(X: Any) -> Any:
    """`X` with a last column of ones."""
    import scipy.sparse

    ones = np.ones((X.shape[0], 1))
    if isinstance(X, np.ndarray):
        return np.hstack([X, ones])
    return scipy.sparse.hstack([X, scipy.sparse.csr_array(ones)], format="csr")


def _as_field(X: Any) -> np.ndarray | SparseMatrix:
    """A checked matrix as `LinearProblem` holds it."""
    return frozen(X) if isinstance(X, np.ndarray) else SparseMatrix.from_scipy(X)


class Options(TypedDict, total=False):
    """The keywords that every linear model takes. `ridge` describes them."""

    l2: float | None
    l1: float
    nonconvex: float
    regularizer: Callable[[jax.Array], jax.Array] | None
    intercept: bool
    sample_weight: Any
    init: Any


def ridge(X: Any, y: Any, **options: Unpack[Options]) -> LinearProblem:
    """Least squares: the loss is `(x @ w - y)^2 / 2`.

    Args:
        X: A row for each example: an array, a DataFrame or a SciPy sparse matrix. It is copied.
        y: A target for each row.

    Keyword Args:
        l2: Adds `l2/2 |w|^2`. The default is 1/n, or 1/sum(sample_weight).
        l1: Adds `l1 |w|_1`. For the lasso, also set `l2=0`.
        nonconvex: Adds this weight times `sum(w^2 / (1 + w^2))`, which is smooth but not convex.
        regularizer: Adds this function of the weights.
        intercept: Whether to add an unpenalised intercept, as the last row of the parameters.
        sample_weight: A weight for each row. A weight of 3 equals three copies of the row.
        init: The starting parameters, or a function that makes them from a key. Zero by default.

    Example:
        >>> problem = ridge([[1.0], [2.0]], [2.0, 4.0], l2=0)
        >>> float(problem.loss(np.array([1.0])))
        1.25
    """
    return _linear(lambda classes: losses.SQUARED, X, y, classify=False, **options)


def huber(X: Any, y: Any, *, delta: float = 1.0, **options: Unpack[Options]) -> LinearProblem:
    """Robust regression (Huber, 1964), in which an outlier's pull is at most `delta`.

    With the residual `r = x @ w - y`, the loss is `r^2 / 2` for `|r| <= delta`, and
    `delta (|r| - delta / 2)` beyond. `delta` is in the units of `y`. The other keywords are those
    of `ridge`.

    Example:
        >>> problem = huber([[1.0], [1.0]], [0.5, 10.0], l2=0)
        >>> float(problem.loss(np.array([0.0])))
        4.8125
    """
    loss = losses.huber(number("delta", delta))
    return _linear(lambda classes: loss, X, y, classify=False, **options)


def poisson(X: Any, y: Any, **options: Unpack[Options]) -> LinearProblem:
    """Poisson regression, for counts whose mean is `exp(s)`, with `s = x @ w`.

    The loss is half the deviance, `exp(s) - y s + y log(y) - y`: the negative log-likelihood,
    shifted to be 0 at a perfect fit. `y` may hold fractions, such as rates. The curvature has no
    bound, so the theory gives no step size. The keywords are those of `ridge`.

    Example:
        >>> problem = poisson([[0.0], [1.0]], [1, 3])
        >>> problem.predict([np.log(3)], [[2.0]]).round(6)
        array([9.])
    """
    problem = _linear(lambda classes: losses.POISSON, X, y, classify=False, **options)
    if not np.any(problem.y * (1 if problem.sample_weight is None else problem.sample_weight)):
        raise ValueError("Poisson regression needs a count above zero, but every count in y is 0.")
    return problem


def logistic(X: Any, y: Any, **options: Unpack[Options]) -> LinearProblem:
    """Logistic regression: the loss is `log(1 + exp(-y x @ w))`.

    The two labels may be of any kind, and the larger is +1. The keywords are those of `ridge`:
    `l2`, `l1`, `nonconvex`, `regularizer`, `intercept`, `sample_weight` and `init`.

    Example:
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
    loss_of: Callable[[labels.Classes], losses.Loss],
    X: Any,
    y: Any,
    *,
    classify: bool,
    l2: float | None = None,
    l1: float = 0,
    nonconvex: float = 0,
    regularizer: Callable[[jax.Array], jax.Array] | None = None,
    intercept: bool = False,
    sample_weight: Any = None,
    init: Any = None,
) -> LinearProblem:
    _require_flag("intercept", intercept)
    feature_names, X = column_names(X), inputs.features(X)
    n, d = X.shape
    sample_weight, total_weight = inputs.sample_weights(sample_weight, n)
    l2 = number("l2", 1 / total_weight if l2 is None else l2, allow_zero=True)
    l1 = number("l1", l1, allow_zero=True)
    nonconvex = number("nonconvex", nonconvex, allow_zero=True)

    if classify:
        y = label_vector("y", y, n)
        classes = labels.find_classes(y, sample_weight)
        loss = loss_of(classes)
        y = labels.encode(y, classes, as_signs=not loss.multiclass)
    else:
        classes, loss = (), loss_of(())
        y = _regression_targets(loss, y, n)
    outputs = (len(classes),) if loss.multiclass else ()
    inputs.require_room(d, *outputs)
    if regularizer is not None:
        weights = jax.ShapeDtypeStruct((d, *outputs), jax.dtypes.canonicalize_dtype(float))
        inputs.require_scalar("regularizer", regularizer, weights)

    def sparing_intercept(weight: float) -> Any:
        if not intercept:
            return weight
        by_row = np.append(np.full(d, weight), 0)
        return frozen(by_row[:, None] if outputs else by_row)

    hint = ", with the intercept last" if intercept else ""
    return LinearProblem(
        X=_as_field(_with_ones(X) if intercept else X),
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
        nonconvex=sparing_intercept(nonconvex) if nonconvex else None,
    )


def _require_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, but got {value!r}.")
