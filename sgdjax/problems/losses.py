"""Losses of a linear model's prediction."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss of predictions and targets, with the range of its second derivative.

    Attributes:
        name: The problem's name in results and in the command.
        value: Maps predictions and targets, with any leading axes, to one loss for each.
        curvature: The least and the greatest curvature in the prediction; None if not smooth.
    """

    name: str
    value: Callable[[jax.Array, jax.Array], jax.Array]
    curvature: tuple[float, float] | None


@jax.custom_jvp
def _softplus(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


# Differentiating the stable form gives a wrong slope at 0, where runs start, and costs a log.
_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))

SQUARED = Loss("ridge", lambda prediction, y: (prediction - y) ** 2 / 2, (1.0, 1.0))
LOGISTIC = Loss("logistic", lambda prediction, y: _softplus(-y * prediction), (0.0, 0.25))
