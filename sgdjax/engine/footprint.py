"""How many numbers a run keeps and touches, found by tracing and without compiling."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree
from sgdjax.engine.loop import Carry
from sgdjax.engine.recipe import Recipe
from sgdjax.problems import Problem


class Footprint(NamedTuple):
    """Counts of numbers.

    Attributes:
        example: In one example.
        activations: Computed by one run for one example.
        snapshot: In one run's parameters and model state.
        updated: In those and the optimizer's state, which every step rewrites.
        table: In the estimator's state.
    """

    example: int
    activations: int
    snapshot: int
    updated: int
    table: int

    def step(self, capacity: int, points: int) -> int:
        """Touched by one step of one seed."""
        return capacity * self.example + points * (self.updated + capacity * self.activations)


def carry_shapes(problem: Problem, recipe: Recipe, point: dict[str, Any]) -> Carry:
    """The shapes and types of one run's state."""
    return _initial_carry.eval_shape(problem, recipe, point)


def footprint(problem: Problem, state: Carry) -> Footprint:
    """The footprint of runs whose state has these shapes."""
    example = _size(_first_example.eval_shape(problem))
    one, two = (_computed(problem, rows) for rows in (1, 2))
    snapshot = _size((state.params, state.model_state))
    # Gathering and casting the example is shared by the points, so it is counted apart.
    activations = max(1, two - one - 2 * example)
    updated = snapshot + _size(state.optimizer_state)
    return Footprint(example, activations, snapshot, updated, _size(state.estimator_state))


@jax.jit
def _initial_carry(problem: Problem, recipe: Recipe, point: dict[str, Any]) -> Carry:
    return Carry.of(recipe.method(problem, point).init(jax.random.key(0)))


@jax.jit
def _first_example(problem: Problem) -> PyTree:
    return problem.take(jnp.zeros(1, jnp.int32))


@functools.partial(jax.jit, static_argnums=1)
def _losses(problem: Problem, rows: int) -> jax.Array:
    key = jax.random.key(0)
    examples = problem.take(jnp.zeros(rows, jnp.int32))
    return problem.losses(*problem.initial(key), examples, key, False)[0]


def _computed(problem: Problem, rows: int) -> int:
    equations = _losses.trace(problem, rows).jaxpr.eqns
    return sum(_size([result.aval for result in equation.outvars]) for equation in equations)


def _size(tree: PyTree) -> int:
    return sum(math.prod(getattr(leaf, "shape", ())) for leaf in jax.tree.leaves(tree))
