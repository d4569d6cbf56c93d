"""Problems with a constraint or a nonsmooth penalty, which a proximal map takes care of."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from sgdjax._pytree import PyTree, pytree, static
from sgdjax.problems import inputs
from sgdjax.problems.base import Problem

# As its step size tends to 0, a proximal map tends to the projection on the penalty's domain. At 0
# itself many formulas divide 0 by 0.
_NEARLY_ZERO = 1e-20


@pytree
class Wrapped(Problem):
    """A problem that is another one, in all that a subclass does not override."""

    problem: Problem

    @property
    def mixes_examples(self) -> bool:  # type: ignore[override]
        return self.problem.mixes_examples

    @property
    def needs_batches(self) -> bool:
        return self.problem.needs_batches

    @property
    def has_prox(self) -> bool:
        return self.problem.has_prox

    @property
    def examples(self) -> PyTree:
        return self.problem.examples

    def take(self, indices: jax.Array) -> PyTree:
        return self.problem.take(indices)

    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        return self.problem.initial(key)

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        return self.problem.losses(params, state, examples, key, train)

    def regularizer(self, params: PyTree) -> jax.Array:
        return self.problem.regularizer(params)

    def hits(self, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        return self.problem.hits(params, state, examples)

    def combine(self, params: PyTree, state: PyTree = None) -> PyTree:
        return self.problem.combine(params, state)

    def smooth_part(self) -> Problem:
        return dataclasses.replace(self, problem=self.problem.smooth_part())

    def prox(self, params: PyTree, step_size: ArrayLike) -> PyTree:
        return self.problem.prox(params, step_size)

    def project(self, params: PyTree) -> PyTree:
        return self.problem.project(params)

    def _for_runs(self) -> Self:
        return dataclasses.replace(self, problem=self.problem._for_runs())


@pytree
class CompositeProblem(Wrapped):
    """A problem plus a term with a proximal map. See `constrained` and `penalized`.

    It also has the inner problem's other attributes, such as `predict` and `held_out`.

    Attributes:
        problem: The smooth part.
        prox_fn: The term's proximal map, or with no `penalty_fn`, the projection.
        penalty_fn: The term, or None for a constraint.
    """

    prox_fn: Callable[..., PyTree] = static()
    penalty_fn: Callable[[PyTree], jax.Array] | None = static()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "problem":
            raise AttributeError(name)
        return getattr(self.problem, name)

    @property
    def name(self) -> str:
        return f"{'penalised' if self.penalty_fn else 'constrained'} {self.problem.name}"

    @property
    def has_prox(self) -> bool:
        return True

    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        params, state = self.problem.initial(key)
        return self.project(params), state

    def regularizer(self, params: PyTree) -> jax.Array:
        return self.problem.regularizer(params) + self._penalty(params)

    def smooth_part(self) -> Problem:
        return self.problem

    def prox(self, params: PyTree, step_size: ArrayLike) -> PyTree:
        weights = self._weights(params)
        moved = self.prox_fn(weights, step_size) if self.penalty_fn else self.prox_fn(weights)
        if jax.tree.map(jnp.shape, moved) != jax.tree.map(jnp.shape, weights):
            raise ValueError(
                f"The {'proximal map' if self.penalty_fn else 'projection'} must return parameters "
                f"like those it gets, of {inputs.shapes(weights)}, but returns "
                f"{inputs.shapes(moved)}."
            )
        moved = optax.tree.cast_like(moved, weights)
        return jnp.concatenate([moved, params[-1:]]) if self._has_intercept else moved

    def project(self, params: PyTree) -> PyTree:
        return self.prox(params, _NEARLY_ZERO)

    def seems_convex(self) -> bool:
        """Whether the map is firmly nonexpansive, as a convex term's is, at some random points."""
        size, at = _probe(self)
        random = np.random.default_rng(0)
        for scale in np.geomspace(1e-4, 1e4, 256):
            x, gap = scale * random.standard_normal((2, size)) * [[1], [0.5]]
            moved = at(x + gap, 1.0)[0] - at(x, 1.0)[0]
            if moved @ (moved - gap) > 1e-6 * gap @ gap:
                return False
        return True

    @property
    def _has_intercept(self) -> bool:
        return getattr(self.problem, "intercept", False) is True

    def _weights(self, params: PyTree) -> PyTree:
        return params[:-1] if self._has_intercept else params

    def _penalty(self, params: PyTree) -> jax.Array:
        if self.penalty_fn is None:
            return jnp.zeros(())
        return _flat_at_kinks(self.penalty_fn, self._weights(params))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _flat_at_kinks(penalty: Callable[[PyTree], jax.Array], weights: PyTree) -> jax.Array:
    """The penalty, with a slope of 0 where JAX gives NaN, as it does for a norm at 0."""
    return jnp.asarray(penalty(weights), float)


@_flat_at_kinks.defjvp
def _(penalty: Callable[[PyTree], jax.Array], primals: Any, tangents: Any) -> Any:
    value, slopes = jax.value_and_grad(penalty)(*primals)
    slopes = jax.tree.map(lambda slope: jnp.where(jnp.isnan(slope), 0, slope), slopes)
    return jnp.asarray(value, float), jnp.asarray(optax.tree.vdot(slopes, *tangents), float)


def constrained(problem: Problem, projection: Callable[[PyTree], PyTree]) -> CompositeProblem:
    """The problem over a set of parameters. Every rule's steps are projected on that set.

    So is the start. A linear model's intercept stays free.

    Args:
        problem: Any problem without `l1`.
        projection: Maps the trained parameters to the nearest point of the set, as those in
            `optax.projections` do. Fix its other arguments with `functools.partial`.

    Example:
        >>> import optax, sgdjax as sj
        >>> free = sj.problems.ridge([[1.0, 0.0], [0.0, 1.0]], [2.0, -3.0], l2=0)
        >>> problem = constrained(free, optax.projections.projection_non_negative)
        >>> sj.solve(problem).params.round(9)
        array([2., 0.])
    """
    inputs.require_function("projection", projection)
    return _checked(CompositeProblem(problem, projection, None))


def penalized(
    problem: Problem,
    penalty: Callable[[PyTree], jax.Array],
    prox: Callable[[PyTree, ArrayLike], PyTree],
) -> CompositeProblem:
    """The problem plus a penalty, for which plain SGD takes proximal steps.

        w = prox(w - learning_rate * g, learning_rate),   where g leaves the penalty out

    Other rules add the penalty's gradient to g. A linear model's intercept is not penalised.

    Args:
        problem: Any problem without `l1`. Do not give it this penalty as its `regularizer` too.
        penalty: Maps the trained parameters to one number.
        prox: `prox(w, t)` is the x that minimises `t * penalty(x) + |x - w|^2 / 2`. It may also
            impose a constraint, which then holds for every rule.

    Example:
        >>> import sgdjax as sj
        >>> free = sj.problems.ridge([[1.0, 0.0], [0.0, 1.0]], [2.0, -3.0], l2=0)
        >>> problem = penalized(  # The non-negative lasso.
        ...     free, lambda w: 0.25 * w.sum(), lambda w, t: jnp.maximum(w - 0.25 * t, 0)
        ... )
        >>> sj.solve(problem).params.round(9)
        array([1.5, 0. ])
    """
    inputs.require_function("penalty", penalty)
    inputs.require_function("prox", prox)
    return _checked(CompositeProblem(problem, prox, penalty))


def _checked(composite: CompositeProblem) -> CompositeProblem:
    problem = composite.problem
    if not isinstance(problem, Problem):
        raise ValueError(f"The first argument must be a problem, but got {type(problem).__name__}.")
    if problem.has_prox:
        raise ValueError(
            "This problem already has l1, a penalty or a constraint, and two proximal maps in turn "
            "are not the map of their sum. Give sj.problems.penalized the problem without it, and "
            "one prox for both."
        )
    if composite.penalty_fn is not None:
        if composite.penalty_fn is getattr(problem, "penalty", None):
            raise ValueError(
                "The problem already has this penalty as its regularizer, so it would count twice. "
                "Build the problem without it."
            )
        params, _ = jax.eval_shape(lambda: problem.initial(jax.random.key(0)))
        inputs.require_scalar("penalty", composite._penalty, params)
    if not np.isfinite(ravel_pytree(composite.initial(jax.random.key(0))[0])[0]).all():
        raise ValueError(
            "The start has no finite projection, as when 0 is projected on a sphere. "
            "Start elsewhere, with init=."
        )
    _require_true_map(composite)
    return composite


def _require_true_map(composite: CompositeProblem) -> None:
    """Refuses a map that is not the term's: runs would minimise another loss than they show."""
    size, at = _probe(composite)
    point = np.random.default_rng(0).standard_normal(size)
    once = at(point, _NEARLY_ZERO)[0]
    if not np.allclose(at(once, _NEARLY_ZERO)[0], once, atol=1e-6):
        raise ValueError(
            "prox(w, t) must scale its penalty by t, but it still moves w as t tends to 0."
            if composite.penalty_fn
            else "This is not a projection: it moves the points that it returns."
        )
    steps = 2.0 ** np.arange(-12, 2)
    answers = (at(point, step) for step in steps)
    distances, penalties = np.array([(np.sum((x - point) ** 2) / 2, y) for x, y in answers]).T
    # The answer for each step size should beat the answers for all the others.
    values = steps[:, None] * penalties + distances
    own = np.diag(values)
    if np.any(own - values.min(axis=1) > 0.1 * distances + 1e-12 * np.abs(own)):
        raise ValueError(
            "prox is not the proximal map of this penalty: prox(w, t) does not minimise "
            "t * penalty(x) + |x - w|^2 / 2. Check that both have the same weight."
        )


def _probe(composite: CompositeProblem) -> tuple[int, Callable[..., tuple[Any, ...]]]:
    """The number of parameters; and a function of a flat point and a step size, in float64.

    It gives the map's answer and the penalty there.
    """
    shapes, _ = jax.eval_shape(lambda: composite.problem.initial(jax.random.key(0)))

    @jax.jit
    def answer(flat: jax.Array, step_size: jax.Array) -> tuple[jax.Array, jax.Array]:
        _, unravel = ravel_pytree(optax.tree.zeros_like(shapes, float))
        params = composite.prox(unravel(flat), step_size)
        return ravel_pytree(params)[0], composite._penalty(params)

    def at(flat: np.ndarray, step_size: float) -> tuple[Any, ...]:
        with jax.enable_x64(True):
            return jax.device_get(answer(flat, np.float64(step_size)))

    return sum(leaf.size for leaf in jax.tree.leaves(shapes)), at
