"""Losses of a linear model's predictions."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

OfPredictions = Callable[[Any, Any], jax.Array]


@dataclasses.dataclass(frozen=True)
class Loss:
    """A convex loss of predictions and targets, with the range of its second derivative.

    Attributes:
        name: The problem's name in results and in the command.
        value: Maps predictions and targets, with any leading axes, to one loss for each.
        curvature: The least and the greatest curvature in the prediction. It is None for a loss
            with a corner, and the greatest is infinite if there is no bound.
        margins: For a classifier, maps predictions and targets to margins, along a last axis.
            They are linear in the prediction, and the loss falls as they grow.
        multiclass: Whether a prediction is one score a class, and a target the class's position.
            Otherwise both are numbers, and two classes are -1 and +1.
        saturates: Whether the loss never reaches its infimum, so that separable data leave no
            finite minimiser.
    """

    name: str
    value: OfPredictions
    curvature: tuple[float, float] | None
    margins: OfPredictions | None = None
    multiclass: bool = False
    saturates: bool = False

    def predicted(self, predictions: Any) -> Any:
        """The position of the class that a classifier predicts. A tie goes to the first."""
        return predictions.argmax(-1) if self.multiclass else (predictions > 0).astype(int)

    def is_right(self, predictions: jax.Array, y: jax.Array) -> jax.Array:
        """Whether a classifier predicts the class that the target `y` stands for."""
        return self.predicted(predictions) == (y if self.multiclass else (y > 0).astype(int))


def binary_margin(prediction: jax.Array, y: jax.Array) -> jax.Array:
    """The margin `y * prediction` of a binary classifier."""
    return (y * prediction)[..., None]


def one_vs_rest(scores: jax.Array, y: jax.Array) -> jax.Array:
    """The right class's score, and the negated scores of the others."""
    return jnp.where(_is_right(scores, y), scores, -scores)


def score_gaps(scores: jax.Array, y: jax.Array) -> jax.Array:
    """How far the right class's score lies above each class's score."""
    return jnp.sum(jnp.where(_is_right(scores, y), scores, 0), -1, keepdims=True) - scores


def _is_right(scores: jax.Array, y: jax.Array) -> jax.Array:
    return jax.nn.one_hot(y, scores.shape[-1], dtype=bool)


def _log1p_up_to_one(x: jax.Array) -> jax.Array:
    """log(1 + x) = 2 atanh(x / (2 + x)) by its series: good to two ulps, and twice as fast."""
    ratio = x / (2 + x)
    # The ratio is at most 1/3, so each term adds more than three bits.
    terms = jnp.finfo(ratio.dtype).nmant // 3
    square, total = ratio * ratio, jnp.zeros_like(ratio)
    for power in range(2 * terms - 1, 0, -2):
        total = total * square + 2 / power
    return ratio * total


@jax.custom_jvp
def _softplus(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0) + _log1p_up_to_one(jnp.exp(-jnp.abs(x)))


# Differentiating the stable form gives a wrong slope at 0, where runs start, and costs a log.
_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


def _hinge(margins: OfPredictions, squared: bool) -> Loss:
    def value(predictions: jax.Array, y: jax.Array) -> jax.Array:
        violations = jax.nn.relu(1 - margins(predictions, y))
        return jnp.sum(jnp.square(violations) if squared else violations, -1)

    name, curvature = ("squared_hinge", (0.0, 2.0)) if squared else ("svm", None)
    return Loss(name, value, curvature, margins, multiclass=margins is not binary_margin)


@functools.lru_cache(maxsize=64)  # Problems with the same loss share their compiled programs.
def huber(delta: float) -> Loss:
    """The squared loss for residuals up to `delta`, continued by its tangents."""

    def value(prediction: jax.Array, y: jax.Array) -> jax.Array:
        slope = jnp.clip(prediction - y, -delta, delta)
        return slope * (prediction - y - slope / 2)

    return Loss("huber", value, (0.0, 1.0))


def _log_count(y: jax.Array) -> jax.Array:
    return jnp.log(jnp.where(y > 0, y, 1))


@jax.custom_jvp
def _half_deviance(log_rate: jax.Array, y: jax.Array) -> jax.Array:
    """`exp(s) - y s` less its least value, in a form that keeps its digits for large counts."""
    excess = log_rate - _log_count(y)
    return jnp.where(y > 0, y * (jnp.expm1(excess) - excess), jnp.exp(log_rate))


# The slope that a step needs takes no logarithm.
_half_deviance.defjvps(
    lambda tangent, _, log_rate, y: tangent * (jnp.exp(log_rate) - y),
    lambda tangent, _, log_rate, y: tangent * (_log_count(y) - log_rate),
)

POISSON = Loss("poisson", lambda log_rate, y: _half_deviance(log_rate, y), (0.0, math.inf))
SQUARED = Loss("ridge", lambda prediction, y: (prediction - y) ** 2 / 2, (1.0, 1.0))
LOGISTIC = Loss(
    "logistic",
    lambda prediction, y: _softplus(-y * prediction),
    (0.0, 0.25),
    binary_margin,
    saturates=True,
)
SOFTMAX = Loss(
    "softmax",
    lambda scores, y: jax.nn.logsumexp(-score_gaps(scores, y), -1),
    (0.0, 0.5),
    score_gaps,
    multiclass=True,
    saturates=True,
)
#: By whether the hinge is squared, and whether there are more than two classes.
HINGES = {
    (squared, many): _hinge(one_vs_rest if many else binary_margin, squared)
    for squared in (False, True)
    for many in (False, True)
}
