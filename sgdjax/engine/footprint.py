"""How many numbers a run keeps and touches, found by tracing and without compiling."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._pytree import PyTree
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.step import Carry, key_of
from sgdjax.optim import batch_passes
from sgdjax.problems import LinearProblem, Problem

_Result = TypeVar("_Result")
# An unlikely length, so that an array with an axis of this length has a part for each example.
_PROBE_ROWS = 1031


class Matrix(NamedTuple):
    """Dense features.

    Attributes:
        rows: How many examples there are.
        features: In each.
        outputs: Predictions for each.
        is_compact: Whether the features are stored as int8.
        is_taken_whole: Whether every batch is all of them, so that none is gathered.
        can_stay_packed: See `packing.can_stay_packed`.
    """

    rows: int
    features: int
    outputs: int
    is_compact: bool
    is_taken_whole: bool
    can_stay_packed: bool


class Footprint(NamedTuple):
    """Counts of numbers.

    Attributes:
        example: In one example.
        activations: Computed by one run for one example.
        snapshot: In one run's parameters and model state.
        updated: In those and the optimizer's state, which every step rewrites.
        table: In the estimator's state.
        has_matrices: Whether any parameter has more than one axis.
        matrix: The features, if the steps are plain sums over dense rows.
        kernel_leaves: The arrays in a run's state if the GPU kernel can run it, else 0.
        is_opaque: Whether a step can take far longer than these counts suggest.
        is_linear: Whether the problem is a linear model.
    """

    example: int
    activations: int
    snapshot: int
    updated: int
    table: int
    has_matrices: bool = False
    matrix: Matrix | None = None
    kernel_leaves: int = 0
    is_opaque: bool = False
    is_linear: bool = False

    def step(self, capacity: int, points: int) -> int:
        """Touched by one step of one seed."""
        return capacity * self.example + points * (self.updated + capacity * self.activations)


def cached_by_shape(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Calls `function` with the shapes of its pytrees, once for each structure and shapes."""

    @functools.lru_cache(maxsize=256)
    def on_shapes(structure: Any, types: tuple[Any, ...], *_settings: Any) -> _Result:
        return function(*structure.unflatten(jax.ShapeDtypeStruct(*pair) for pair in types))

    @functools.wraps(function)
    def cached(*arguments: PyTree) -> _Result:
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple((np.shape(leaf), jax.dtypes.result_type(leaf)) for leaf in leaves)
        return on_shapes(structure, types, jax.enable_x64.value, jax.default_prng_impl.value)

    return cached


@cached_by_shape
def carry_shapes(problem: Problem, factory: MethodFactory, point: dict[str, Any]) -> Carry:
    """The shapes and types of one run."""

    def start(problem: Problem, factory: MethodFactory, point: dict[str, Any]) -> Carry:
        return Carry.of(factory.method(problem, point).init(key_of(0)))

    return jax.eval_shape(start, problem, factory, point)


@cached_by_shape
def footprint(problem: Problem, shapes: Carry) -> Footprint:
    """The footprint of runs of these shapes."""

    def losses(problem: Problem, shapes: Carry, key: jax.Array, examples: PyTree) -> jax.Array:
        return problem.losses(shapes.params, shapes.model_state, examples, key, False)[0]

    rows = jax.ShapeDtypeStruct((_PROBE_ROWS,), jnp.int32)
    examples = jax.eval_shape(type(problem).take, problem, rows)
    traced = jax.make_jaxpr(losses)(problem, shapes, jax.eval_shape(jax.random.key, 0), examples)
    results = [result.aval for equation in traced.eqns for result in equation.outvars]
    computed = _size([result for result in results if _PROBE_ROWS in getattr(result, "shape", ())])
    example = _size(examples) // _PROBE_ROWS
    # Casting the example is shared by the points, so it is not counted for each.
    is_cast = any(leaf.dtype == jnp.int8 for leaf in jax.tree.leaves(examples))
    activations = max(1, computed // _PROBE_ROWS - is_cast * example)
    snapshot = _size((shapes.params, shapes.model_state))
    updated = snapshot + _size(shapes.optimizer_state)
    has_matrices = any(leaf.ndim > 1 for leaf in jax.tree.leaves(shapes.params))
    table = _size(shapes.estimator_state)
    is_linear = isinstance(problem, LinearProblem)
    is_opaque = not is_linear or _makes_passes(shapes.optimizer_state)
    size = Footprint(example, activations, snapshot, updated, table, has_matrices)
    return size._replace(is_opaque=is_opaque, is_linear=is_linear)


def _makes_passes(optimizer_state: PyTree) -> bool:
    """Whether the rule evaluates the objective itself. If not, its count is a Python number."""
    return not jax.eval_shape(batch_passes, optimizer_state).weak_type


def _size(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))
