"""Derivatives of losses in their predictions: from JAX, in float64, as NumPy arrays."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from sgdjax.problems import LinearProblem


@contextlib.contextmanager
def float64_on_cpu() -> Iterator[None]:
    """Turns on float64 for this thread, on the CPU, since accelerators may lack it."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        device = jax.local_devices()[0]
    with jax.enable_x64(True), jax.default_device(device):
        yield


@dataclasses.dataclass(frozen=True)
class ExampleLosses:
    """The sum over examples of `weights * loss(predictions, *arguments)`."""

    loss: Callable[..., jax.Array]
    arguments: tuple[Any, ...]
    weights: np.ndarray

    def value_and_slopes(self, predictions: np.ndarray) -> tuple[float, np.ndarray]:
        """The sum, and its gradient."""
        value, slopes = _value_and_slopes(*self._operands, predictions)
        return float(value), np.asarray(slopes)

    def bend(self, predictions: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The product of the sum's Hessian with `direction`."""
        return np.asarray(_bend(*self._operands, predictions, direction))

    @property
    def _operands(self) -> tuple[Partial, tuple[Any, ...], np.ndarray]:
        return Partial(self.loss), self.arguments, self.weights


def example_losses(problem: LinearProblem, scale: float = 1.0) -> ExampleLosses:
    """The problem's weighted losses, times `scale`."""
    weights = np.ones(problem.n) if problem.sample_weight is None else problem.sample_weight
    weights = scale * np.asarray(weights, np.float64)
    return ExampleLosses(problem.prediction_loss.value, (np.asarray(problem.y),), weights)


def loss_slopes(problem: LinearProblem, params: Any) -> np.ndarray:
    """The derivative of each example's weighted loss in its prediction, in float64.

    Example i's gradient is `outer(X[i], slopes[i])` plus that of the regulariser.
    """
    predictions = problem.matrix @ np.asarray(params, np.float64)
    with float64_on_cpu():
        return example_losses(problem).value_and_slopes(predictions)[1]


def loss_curvatures(problem: LinearProblem, params: Any) -> np.ndarray:
    """The second derivatives that go with `loss_slopes`, for a loss of a single prediction."""
    if problem.prediction_loss.multiclass:
        raise ValueError("With many classes, an example's curvature is a matrix, not a number.")
    predictions = problem.matrix @ np.asarray(params, np.float64)
    with float64_on_cpu():
        return example_losses(problem).bend(predictions, np.ones(problem.n))


def _total(predictions: jax.Array, loss: Partial, arguments: Any, weights: Any) -> jax.Array:
    return jnp.sum(weights * loss(predictions, *arguments))


@jax.jit
def _value_and_slopes(loss: Partial, arguments: Any, weights: Any, predictions: Any) -> Any:
    return jax.value_and_grad(_total)(predictions, loss, arguments, weights)


@jax.jit
def _bend(loss: Partial, arguments: Any, weights: Any, predictions: Any, direction: Any) -> Any:
    def slopes(at: jax.Array) -> jax.Array:
        return jax.grad(_total)(at, loss, arguments, weights)

    return jax.jvp(slopes, (predictions,), (direction,))[1]
