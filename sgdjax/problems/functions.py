"""Problems without data: one function to minimise."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from sgdjax._arguments import number
from sgdjax._pytree import PyTree, pytree, static
from sgdjax.problems import inputs, starts
from sgdjax.problems.base import Problem


@pytree
class FunctionProblem(Problem):
    """`fn(params)`, as a problem with one example. See `from_function`."""

    init: Any
    noise: Any
    fn: Callable[[PyTree], jax.Array] = static()

    @property
    def name(self) -> str:
        return getattr(self.fn, "__name__", "function").strip("<>_")

    @property
    def examples(self) -> PyTree:
        return np.zeros(1, np.float32)

    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        return starts.drawn(self.init, key), None

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        value = self.fn(params)
        if train:
            flat, _ = ravel_pytree(params)
            # Drawn in float32, so that a seed gives the same noise with x64 on or off.
            draw = jax.random.normal(key, flat.shape, jnp.float32).astype(flat.dtype)
            value += self.noise * jnp.sum(draw * (flat - jax.lax.stop_gradient(flat)))
        return jnp.broadcast_to(value, examples.shape), state


def from_function(
    fn: Callable[[PyTree], jax.Array], init: Any, *, noise: float = 0
) -> FunctionProblem:
    """The problem of minimising `fn(params)`.

    Args:
        fn: Maps the parameters to one number.
        init: A pytree or a list of numbers, or a function that makes a pytree from a key.
        noise: The standard deviation of Gaussian noise added to each coordinate of the gradient,
            afresh at every step. Values of the function stay exact.

    >>> problem = from_function(lambda x: x @ x, [1.0, 2.0], noise=0.1)
    >>> problem.n, float(problem.loss(problem.init))
    (1, 5.0)
    """
    init = starts.stored(init)
    inputs.require_scalar("fn", fn, starts.shapes(init))
    return FunctionProblem(init, number("noise", noise, allow_zero=True), fn)
