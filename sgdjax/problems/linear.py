"""The problem of fitting a linear model."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._arrays import label_vector
from sgdjax._pytree import PyTree, pytree, static
from sgdjax.problems import inputs, labels, starts, storage
from sgdjax.problems.base import Problem
from sgdjax.problems.losses import Loss
from sgdjax.problems.sparse import SparseMatrix


@pytree
class LinearProblem(Problem):
    """`mean_i sample_weight[i] * loss(X[i] @ w, y[i]) + l2/2 |w|^2 + l1 |w|_1 + penalty(w)`.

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
        # Made class by class, the scores vectorise over the examples, of which there are more.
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
        if self.penalty is not None:
            total += self.penalty(params[:-1] if self.intercept else params)
        return total

    def hits(self, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        if self.prediction_loss.margins is None:
            return super().hits(params, state, examples)
        rows, y, sample_weight = examples
        right = y if self.prediction_loss.multiclass else (y > 0).astype(int)
        hits = (self._chosen(self.predictions(rows, params)) == right).astype(float)
        return hits if sample_weight is None else sample_weight * hits

    def predict(self, params: Any, X: Any) -> np.ndarray:
        """The predictions for the rows of `X`: the original labels, or numbers for regression.

        `X` has the columns of the training data, without one for the intercept.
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
            return predictions
        return np.asarray(self.classes)[self._chosen(predictions)]

    def held_out(self, X: Any, y: Any, *, sample_weight: Any = None) -> Self:
        """The problem on other data, with the same classes and settings: a sweep's `test`."""
        X = self._like_training_features(X)
        n = X.shape[0]
        if self.classes is None:
            y = inputs.one_for_each_row("y", inputs.real_array("y", y), n)
        else:
            as_signs = not self.prediction_loss.multiclass
            y = labels.encode(label_vector("y", y, n), self.classes, as_signs=as_signs)
        sample_weight, _ = inputs.sample_weights(sample_weight, n)
        return dataclasses.replace(self, X=as_field(X), y=y, sample_weight=sample_weight)

    def _like_training_features(self, X: Any) -> Any:
        names, X = inputs.column_names(X), inputs.features(X)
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
        return with_ones(X) if self.intercept else X

    def _chosen(self, predictions: Any) -> Any:
        """The position of the predicted class. A tie goes to the first."""
        multiclass = self.prediction_loss.multiclass
        return predictions.argmax(-1) if multiclass else (predictions > 0).astype(int)

    def _for_runs(self) -> Self:
        if isinstance(jax.tree.leaves(self.X)[0], jax.Array):
            return self
        # Without the user's names, data sets of one shape share their compiled programs.
        X = storage.fastest_form(self.X)
        return dataclasses.replace(self, X=X, classes=None, feature_names=None)


def with_ones(X: Any) -> Any:
    """`X` with a last column of ones."""
    import scipy.sparse

    ones = np.ones((X.shape[0], 1))
    if isinstance(X, np.ndarray):
        return np.hstack([X, ones])
    return scipy.sparse.hstack([X, scipy.sparse.csr_array(ones)], format="csr")


def as_field(X: Any) -> np.ndarray | SparseMatrix:
    """A checked matrix as `LinearProblem` holds it."""
    return inputs.frozen(X) if isinstance(X, np.ndarray) else SparseMatrix.from_scipy(X)
