"""Problems given by a formula: a single function, or a mean of quadratics."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from sgdjax._arguments import number
from sgdjax._arrays import frozen
from sgdjax._pytree import PyTree, pytree, static
from sgdjax.problems import inputs, starts
from sgdjax.problems.base import Problem
from sgdjax.problems.models import UserProblem


@pytree
class FunctionProblem(UserProblem):
    """`fn(params)`, as a problem with one example. See `from_function`."""

    init: Any
    noise: Any
    fn: Callable[[PyTree], jax.Array] = static()
    has_fixed_parts: bool = static(default=False, kw_only=True)

    @property
    def name(self) -> str:
        return getattr(self.fn, "__name__", "function").strip("<>_")

    @property
    def examples(self) -> PyTree:
        return np.zeros(1, np.float32)

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        value = self.fn(self._merge(params, state))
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

    Example:
        >>> problem = from_function(lambda x: x @ x, [1.0, 2.0], noise=0.1)
        >>> problem.n, float(problem.loss(problem.init))
        (1, 5.0)
    """
    noise = number("noise", noise, allow_zero=True)
    problem = FunctionProblem(starts.stored(init), noise, fn)._inspected()
    problem._require_scalar("fn", fn)
    return problem


@pytree
class QuadraticProblem(Problem):
    """`mean_i x @ hessians[i] @ x / 2 + linear[i] @ x`.

    Attributes:
        hessians: Symmetric matrices, of shape (n, d, d), in float64.
        linear: Of shape (n, d), in float64.
        init: The starting point, or a `jax.tree_util.Partial` that makes it from a key.
    """

    hessians: Any
    linear: Any
    init: Any

    @property
    def name(self) -> str:
        return "quadratic"

    @property
    def examples(self) -> PyTree:
        return self.hessians, self.linear

    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        return starts.drawn(self.init, key), None

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        hessians, linear = examples
        return (jnp.matmul(hessians, params) / 2 + linear) @ params, state


def quadratic(hessians: Any, linear: Any, *, init: Any = None) -> QuadraticProblem:
    """The mean of `x @ hessians[i] @ x / 2 + linear[i] @ x`.

    Args:
        hessians: Of shape (n, d, d), or (d, d) for one term. They may be indefinite. Only a
            matrix's symmetric part affects the function, so that part is kept.
        linear: Of shape (n, d), or (d,) for one term.
        init: The starting point, or a function that makes it from a key. Zero by default.

    Example:
        >>> problem = quadratic([[[3.0]], [[-1.0]]], [[1.0], [0.0]])
        >>> float(problem.loss(jnp.array([2.0])))
        3.0
    """
    hessians, linear = inputs.real_array("hessians", hessians), inputs.real_array("linear", linear)
    is_square = hessians.shape == linear.shape + linear.shape[-1:]
    if not (is_square and linear.ndim in (1, 2) and linear.size):
        raise ValueError(
            "hessians and linear must have shapes (n, d, d) and (n, d), with n and d at least 1, "
            f"but have shapes {hessians.shape} and {linear.shape}."
        )
    d = linear.shape[-1]
    symmetric = frozen((hessians + hessians.mT) / 2)
    return QuadraticProblem(
        symmetric.reshape(-1, d, d), linear.reshape(-1, d), starts.stored_array(init, (d,))
    )
