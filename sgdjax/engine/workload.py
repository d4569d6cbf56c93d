"""How large a job is, found by tracing. Backends choose their tiles from these sizes."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree
from sgdjax._traces.convolutions import patch_size
from sgdjax._traces.freshness import remembered
from sgdjax._traces.jaxprs import operations_in, result_types
from sgdjax.engine.jobs import Job
from sgdjax.engine.step import Carry, key_of
from sgdjax.optim import batch_passes
from sgdjax.problems import LinearProblem, Problem

# An unlikely length, so that an array with an axis this long has a part for each example.
_PROBE_ROWS = 1031
# The backward pass and the update each hold about another copy of what a step touches.
_COPIES_IN_A_STEP = 3


class Workload(NamedTuple):
    """The runs that one compiled loop is to advance. Sizes count numbers, not bytes.

    Attributes:
        example: The size of one example.
        activations: What one run computes for one example.
        model: The size of one run's parameters and model state.
        updated: Those and the optimizer's state, which every step rewrites.
        table: The size of the estimator's state.
        has_matrices: Whether any parameter has more than one axis.
        is_linear: Whether the problem is a linear model.
        is_predictable: Whether a step's time follows from these sizes. That of a user's model or
            of a line search may not.
        patches: What unfolding its convolutions adds to `activations`.
        is_separable: Whether a batch gives the same losses when it is cut into pieces.
        capacity: The length of a batch, padding included.
        seeds: How many there are on each device.
        points: How many there are in a job, or in each of its tasks if not all fit at once.
        steps: The length of the longest job.
        records: How many there are in a job, the start included.
        repeats: About how many such jobs the loop will serve.
        jobs: How many are stacked, to advance side by side.
        piece: If a whole batch does not fit, the rows whose activations are held at once.
    """

    example: int
    activations: int
    model: int
    updated: int
    table: int
    has_matrices: bool
    is_linear: bool
    is_predictable: bool
    patches: int
    is_separable: bool
    capacity: int
    seeds: int
    points: int
    steps: int
    records: int
    repeats: int
    jobs: int = 1
    piece: int | None = None

    @classmethod
    def of(cls, problem: Problem, job: Job, seeds: int) -> "Workload":
        sizes = remembered((cls, job.fingerprint), lambda: _sizes(problem, job.shapes))
        capacity, steps = job.factory.sampler.capacity, int(job.stops[-1])
        runs = seeds, job.point_count, steps, len(job.stops), job.repeats
        return cls._make((*sizes, capacity, *runs, 1, None))

    @property
    def is_network(self) -> bool:
        return self.has_matrices and not self.is_linear

    def within(self, budget: float) -> "Workload":
        """The workload with few enough points and rows at a time for one seed to fit, if any is."""
        fitted = self
        while fitted.needed(points=1, snapshots=1) > budget:
            rows, held = fitted.piece or fitted.capacity, fitted.held(snapshots=1)
            can_cut = self.is_separable and rows > 1
            if fitted.points > 1 and (held > budget / 2 or not can_cut):
                fitted = fitted._replace(points=math.ceil(fitted.points / 2))
            elif can_cut:
                fitted = fitted._replace(piece=math.ceil(rows / 2))
            else:
                break
        return fitted

    def touched(self, points: int) -> int:
        """What one step of one seed reads or writes, at so many points."""
        run = self.updated + (self.piece or self.capacity) * (self.activations + self.patches)
        return self.jobs * (self.capacity * self.example + points * run)

    def held(self, snapshots: int) -> int:
        """What one seed holds between calls: its runs and their snapshots, old and new."""
        return 2 * self.jobs * self.points * (self.updated + self.table + snapshots * self.model)

    def needed(self, points: int, snapshots: int) -> int:
        """The memory that one seed needs while a tile of so many points takes a step."""
        return self.held(snapshots) + _COPIES_IN_A_STEP * self.touched(points)


def even_part(total: int, most: float) -> int:
    """The size of the fewest equal parts that cover `total`, none above `most` or below 1."""
    return math.ceil(total / math.ceil(total / clip(most, 1, total)))


def power_of_two(limit: int) -> int:
    """The largest that is at most `limit`."""
    return 1 << (limit.bit_length() - 1)


def clip(value: float, low: float, high: float = math.inf) -> int:
    """The whole part of `value`, kept between the bounds. If they cross, `low` wins."""
    return int(max(low, min(value, high)))


def _sizes(problem: Problem, shapes: Carry) -> tuple[Any, ...]:
    """The fields of a `Workload` that describe one run."""

    def losses(problem: Problem, shapes: Carry, examples: PyTree, train: bool) -> jax.Array:
        return problem.losses(shapes.params, shapes.model_state, examples, key_of(0), train)[0]

    rows = jax.ShapeDtypeStruct((_PROBE_ROWS,), jnp.int32)
    examples = jax.eval_shape(lambda problem, rows: problem.take(rows), problem, rows)
    jaxpr = jax.make_jaxpr(losses, static_argnums=3)(problem, shapes, examples, False)
    computed = _size([x for x in result_types(jaxpr) if _PROBE_ROWS in getattr(x, "shape", ())])
    example = _size(examples) // _PROBE_ROWS
    # The points share one cast of an int8 example, so it is not counted for each.
    is_cast = any(leaf.dtype == jnp.int8 for leaf in jax.tree.leaves(examples))
    activations = max(1, computed // _PROBE_ROWS - is_cast * example)
    model = _size((shapes.params, shapes.model_state))
    updated, table = model + _size(shapes.optimizer_state), _size(shapes.estimator_state)
    has_matrices = any(leaf.ndim > 1 for leaf in jax.tree.leaves(shapes.params))
    is_linear = isinstance(problem.smooth_part(), LinearProblem)
    # A rule that never evaluates the objective counts its passes as a Python number.
    passes = jax.eval_shape(lambda state: batch_passes(state), shapes.optimizer_state)
    is_predictable = is_linear and passes.weak_type
    # A linear model's activations are smaller than its rows, so pieces would save nothing.
    is_separable = not (is_linear or problem.mixes_examples or _size(shapes.model_state))
    if is_separable:
        training = jax.make_jaxpr(losses, static_argnums=3)(problem, shapes, examples, True)
        is_separable = "random_bits" not in operations_in(training)
    sizes = example, activations, model, updated, table
    return *sizes, has_matrices, is_linear, is_predictable, patch_size(jaxpr), is_separable


def _size(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))
