"""The problem of fitting a linear model."""

from typing import Any

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree, pytree, static
from sgdjax.problems.base import Problem
from sgdjax.problems.losses import Loss


@pytree
class LinearProblem(Problem):
    """`mean_i sample_weight[i] * loss(X[i] @ w, y[i]) + l2/2 |w|^2`.

    Attributes:
        X: The features, in float64.
        y: The targets; -1 and +1 for two classes.
        sample_weight: Scaled to a mean of 1, or None.
        l2: The weight of the squared norm.
        init: The starting parameters, or a `jax.tree_util.Partial` that makes them from a key.
        prediction_loss: The loss of one prediction.
    """

    X: Any
    y: Any
    sample_weight: Any
    l2: Any
    init: Any
    prediction_loss: Loss = static()

    @property
    def examples(self) -> PyTree:
        return self.X, self.y, self.sample_weight

    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        return jnp.asarray(self.init(key) if callable(self.init) else self.init, float), None

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        X, y, sample_weight = examples
        return self.weighted_losses(X.astype(float) @ params, y, sample_weight), state

    def weighted_losses(self, predictions: jax.Array, y: Any, sample_weight: Any) -> jax.Array:
        """The examples' losses, given their predictions."""
        losses = self.prediction_loss.value(predictions, y)
        return losses if sample_weight is None else sample_weight * losses

    def regularizer(self, params: PyTree) -> jax.Array:
        return jnp.sum(self.l2 / 2 * jnp.square(params))
