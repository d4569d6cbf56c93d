"""Derivatives from JAX, in float64, as NumPy arrays."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax import _xla
from sgdjax._pytree import with_new_views
from sgdjax._traces.freshness import is_library_code
from sgdjax.problems import LinearProblem, losses

_VALUE = operator.attrgetter("value")


@contextlib.contextmanager
def float64_on_cpu() -> Iterator[None]:
    """Turns on float64 for this thread, on the CPU, since accelerators may lack it."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        device = jax.local_devices()[0]
    with jax.enable_x64(True), jax.default_device(device):
        yield


def bound_to(problem: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiled `function(problem, ...)`, as a function of its other arguments."""
    return functools.partial(_xla.jit_for(problem, function), with_new_views(problem))


class Programs(NamedTuple):
    """The compiled derivatives of `sum(weights * loss(predictions, *arguments))`."""

    value_and_slopes: Callable[..., Any]
    hessian_times: Callable[..., Any]


def programs_for(loss: losses.Loss, function_of: Callable[[losses.Loss], Any]) -> Programs:
    """The programs of `function_of(loss)`. A user's loss may have changed, so gets new ones."""
    return (_built_in_programs if is_library_code(loss) else _programs)(loss, function_of)


def _programs(loss: losses.Loss, function_of: Callable[[losses.Loss], Any]) -> Programs:
    def total(predictions: jax.Array, arguments: Any, weights: Any) -> jax.Array:
        return jnp.sum(weights * function_of(loss)(predictions, *arguments))

    def hessian_times(predictions: jax.Array, direction: jax.Array, *rest: Any) -> jax.Array:
        return jax.jvp(lambda at: jax.grad(total)(at, *rest), (predictions,), (direction,))[1]

    return Programs(*(_xla.jit_for(loss, x) for x in (jax.value_and_grad(total), hessian_times)))


_built_in_programs = functools.lru_cache(maxsize=32)(_programs)


@dataclasses.dataclass(frozen=True)
class ExampleLosses:
    """The weighted sum of a linear model's losses, as a function of its predictions."""

    programs: Programs
    arguments: tuple[Any, ...]
    weights: np.ndarray

    def value_and_slopes(self, predictions: np.ndarray) -> tuple[float, np.ndarray]:
        """The sum, and its gradient."""
        value, slopes = self.programs.value_and_slopes(predictions, self.arguments, self.weights)
        return float(value), np.asarray(slopes)

    def hessian_times(self, predictions: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The product of the sum's Hessian with `direction`."""
        given = predictions, direction, self.arguments, self.weights
        return np.asarray(self.programs.hessian_times(*given))


def example_losses(problem: LinearProblem, scale: float = 1.0) -> ExampleLosses:
    """The problem's weighted losses, times `scale`."""
    weights = np.ones(problem.n) if problem.sample_weight is None else problem.sample_weight
    programs = programs_for(problem.prediction_loss, _VALUE)
    return ExampleLosses(
        programs, with_new_views((np.asarray(problem.y),)), scale * np.asarray(weights, np.float64)
    )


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
        return example_losses(problem).hessian_times(predictions, np.ones(problem.n))
