"""Sums of quadratics, whose terms need not be convex."""

from typing import Any

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree, pytree
from sgdjax.problems import inputs, starts
from sgdjax.problems.base import Problem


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
    symmetric = inputs.frozen((hessians + hessians.mT) / 2)
    return QuadraticProblem(
        symmetric.reshape(-1, d, d), linear.reshape(-1, d), starts.stored_array(init, (d,))
    )
