"""The constants of any problem: those that the user gives, and those that JAX can find."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from sgdjax import solving
from sgdjax._pytree import PyTree
from sgdjax.problems import FunctionProblem, starts
from sgdjax.samplers import SecondMoments

#: A random start is drawn often enough for its mean squared distance to be good to about 1%.
_MIN_STARTS, _MIN_START_ENTRIES = 256, 2**14


class Constants:
    """What the theory needs to know of `f = mean_i f_i`, in float64. Made by `constants`.

    If the problem has `l1`, another penalty with a proximal map, or a constraint, then f is its
    smooth part, and x* minimises the whole.

    Each is worked out when it is first read, so a step size that needs only smoothness neither
    pays for the optimum nor fails for the lack of one. Reading one that is unknown raises a
    `ValueError`.
    """

    #: A valid expected smoothness of one uniform row, if the user knows one.
    single_smoothness: float | None = None

    def __init__(self, problem: Any, n: int, known: dict[str, Any]) -> None:
        self.problem = problem
        self.n = n
        self.has_prox = problem is not None and problem.has_prox
        vars(self).update(known)  # A cached property returns a value that is already there.

    @cached_property
    def convex(self) -> bool:
        """Whether every f_i is convex."""
        raise _unknown("whether every example's loss is convex", "convex=True or convex=False")

    @cached_property
    def strong_convexity(self) -> float:
        """mu, the constant of strong quasi-convexity of f."""
        raise _unknown("the strong convexity mu", "strong_convexity=")

    @cached_property
    def smoothness(self) -> float:
        """L, the Lipschitz constant of the gradient of f."""
        return self.mean_smoothness

    @cached_property
    def example_smoothness(self) -> np.ndarray:
        """L_i, the Lipschitz constant of the gradient of each f_i."""
        raise _unknown("the smoothness of each example's loss", "example_smoothness=")

    @property
    def max_smoothness(self) -> float:
        """The largest L_i."""
        return float(np.max(self.example_smoothness))

    @property
    def mean_smoothness(self) -> float:
        """The mean L_i."""
        return float(np.mean(self.example_smoothness))

    @cached_property
    def optimum(self) -> PyTree:
        """x*, the minimiser of f; of several, the nearest to the start."""
        solution = solving.solve(self._require_problem("the optimum", "optimum="))
        if not solution.converged:
            raise ValueError(f"The theory needs the optimum, and has none. {solution.message}")
        return starts.trained(solution.params)

    @cached_property
    def gradients(self) -> np.ndarray:
        """The gradient of each f_i at the optimum, flattened to one row."""
        problem = self._require_problem("the gradients at the optimum", "gradients=")
        problem = problem.smooth_part()
        if problem.mixes_examples:
            raise _unknown("each example's own gradient at the optimum", "gradients=")
        with solving.float64_on_cpu():
            optimum = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), self.optimum)
            gradients = solving.bound_to(problem, _example_gradients)(optimum)
            return np.asarray(gradients, np.float64)

    @cached_property
    def squared_gradient_norms(self) -> np.ndarray:
        """The squared norm of each row of `gradients`."""
        return np.sum(np.square(self.gradients), axis=1)

    @cached_property
    def squared_mean_gradient(self) -> float:
        """The squared norm of the gradient of f at the optimum, which is 0 unless `has_prox`."""
        return float(np.sum(np.square(self.gradients.mean(axis=0)))) if self.has_prox else 0.0

    @property
    def added_noise(self) -> float:
        """The mean squared norm of the noise that `from_function` adds to every gradient."""
        if self.problem is None or not isinstance(self.problem.smooth_part(), FunctionProblem):
            return 0.0
        return float(self.problem.noise) ** 2 * self._starts.shape[1]

    @cached_property
    def initial_squared_distance(self) -> float:
        """|x0 - x*|^2. For a random start, its mean over many draws."""
        self._require_problem("the distance from the start", "initial_squared_distance=")
        return float(np.mean(np.sum(np.square(self._starts - flatten(self.optimum)), axis=1)))

    @property
    def is_noiseless(self) -> bool:
        """Whether the optimum minimises every f_i, to rounding, as when a model interpolates."""
        noise = np.mean(self.squared_gradient_norms) + self.added_noise
        floor = noise / (self.max_smoothness * self.strong_convexity)
        return bool(floor <= np.finfo(float).eps * self.initial_squared_distance)

    def group_smoothness(self, groups: Any) -> np.ndarray:
        """The smoothness of `sum_i groups[g, i] * f_i`, for each row of a sparse matrix."""
        return groups @ self.example_smoothness

    def group_gradient_norms(self, groups: Any) -> np.ndarray:
        """The squared norms of the gradients of the same sums, at the optimum."""
        return np.sum(np.square(groups @ self.gradients), axis=1)

    def exact_smoothness(self, moments: SecondMoments) -> float:
        """The smallest valid expected smoothness."""
        raise ValueError(
            "The smallest valid constant is known only for ridge and quadratic problems. "
            "Use expected_smoothness, which bounds it."
        )

    def nonconvex_smoothness(self, moments: SecondMoments) -> float:
        """An expected smoothness that holds whether or not the f_i are convex."""
        weights, groups = moments.weights, moments.groups
        if self.single_smoothness is None:
            each = self.example_smoothness if groups is None else self.group_smoothness(groups)
            spread = weights @ np.square(each) / self.strong_convexity
        else:
            shares = weights if groups is None else (weights * groups.sum(axis=1)) @ groups
            spread = self.n * np.max(shares) * self.single_smoothness
        return moments.mean_weight * self.smoothness + spread

    def __repr__(self) -> str:
        names = "smoothness", "max_smoothness", "mean_smoothness", "strong_convexity"
        shown = ", ".join(f"{name}={self._describe(name)}" for name in names)
        return f"Constants(n={self.n}, {shown})"

    def _describe(self, name: str) -> str:
        try:
            return f"{getattr(self, name):.6g}"
        except ValueError:
            return "none"

    @cached_property
    def _starts(self) -> np.ndarray:
        """Flat starting points: one, unless the start is random."""
        if not starts.is_function(getattr(self.problem, "init", None)):
            return flatten(solving.start_of(self.problem))[None]
        size = flatten(solving.start_of(self.problem)).size
        keys = jax.vmap(jax.random.key)(np.arange(max(_MIN_STARTS, _MIN_START_ENTRIES // size)))
        drawn = jax.vmap(lambda key: ravel_pytree(self.problem.initial(key)[0])[0])(keys)
        return np.asarray(drawn, np.float64)

    def _require_problem(self, what: str, keyword: str) -> Any:
        if self.problem is None:
            raise _unknown(what, keyword)
        return self.problem


def flatten(params: PyTree) -> np.ndarray:
    """The leaves as one float64 vector, whatever JAX's default float is."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)], dtype=np.float64)


def _unknown(what: str, keyword: str) -> ValueError:
    return ValueError(
        f"The theory needs {what}, which it cannot work out for this problem. "
        f"Pass {keyword} to sj.theory.constants, or use a numeric learning_rate."
    )


def _example_gradients(problem: Any, params: PyTree) -> jax.Array:
    key = jax.random.key(0)
    state = problem.initial(key)[1]

    def objective(params: PyTree, index: jax.Array) -> jax.Array:
        losses, _ = problem.losses(params, state, problem.take(index[None]), key, False)
        return losses[0] + problem.regularizer(params)

    def gradient(index: jax.Array) -> jax.Array:
        return ravel_pytree(jax.grad(objective)(params, index))[0]

    return jax.vmap(gradient)(jnp.arange(problem.n))
