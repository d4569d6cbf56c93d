"""What the backends for dense linear models share: they sum a batch their own way, then update."""

import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdjax._traces.elementwise import Elementwise
from sgdjax.engine.backends.base import Tile
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.jobs import Job
from sgdjax.engine.step import Carry, Method, State
from sgdjax.engine.workload import Workload
from sgdjax.estimators import BatchObjective, Estimate, Minibatch
from sgdjax.problems import CompositeProblem, LinearProblem, Problem, SparseMatrix
from sgdjax.problems.storage import widened
from sgdjax.samplers import Batch

_padded_rows: weakref.WeakKeyDictionary[Problem, dict[Any, jax.Array]] = weakref.WeakKeyDictionary()


class Sums(NamedTuple):
    """Sums over one batch.

    Attributes:
        loss: The sum of the weighted losses.
        gradient: The gradient of that sum.
        weight: The sum of the weights, which multiplies the regulariser.
    """

    loss: Any
    gradient: Any
    weight: Any

    def estimate(self, method: Method, state: State, objective: BatchObjective | None) -> Estimate:
        """What `Method.gradient` gives for this batch."""
        penalty, slope = jax.value_and_grad(method.differentiated.regularizer)(state.params)
        value, gradient = self.loss + self.weight * penalty, self.gradient + self.weight * slope
        return Estimate(value, gradient, None, state.estimator_state, objective=objective)


class UpdateInputs(NamedTuple):
    """All that one run's update can depend on, in the order of an `Elementwise`'s arguments."""

    carry: Carry
    gradient: Any
    weight: Any
    step: Any
    point: dict[str, Any]
    problem: Problem
    factory: MethodFactory

    def traced(self) -> Elementwise:
        """The update, as a function from these leaves to those of the new carry."""
        leaves, structure = jax.tree.flatten(self)

        def update(*leaves: Any) -> list[jax.Array]:
            given = jax.tree.unflatten(structure, leaves)
            method = given.factory.method(given.problem, given.point)
            state = State(**given.carry._asdict(), key=None, step=given.step)
            # The loss depends on every coordinate, and so does this stand-in for it.
            sums = Sums(jnp.vdot(given.gradient, given.gradient), given.gradient, given.weight)
            state = method.apply(state, sums.estimate(method, state, None))
            return jax.tree.leaves(Carry.of(state))

        return Elementwise(update, *leaves)


def is_dense_linear(
    problem: Problem, job: Job, workload: Workload, estimators: tuple[type, ...] = (Minibatch,)
) -> bool:
    """Whether a step takes one of these estimators, on a plain sum over dense rows."""
    problem = problem.problem if type(problem) is CompositeProblem else problem
    return (
        type(problem) is LinearProblem
        and not isinstance(problem.X, SparseMatrix)
        and problem.y.ndim == 1
        and type(job.factory.estimator) in estimators
        and workload.is_predictable
    )


def elementwise_update(problem: Problem, job: Job, shapes: Carry) -> Elementwise | None:
    """The update of runs of these shapes, if it treats each coordinate on its own."""
    if isinstance(problem, CompositeProblem):
        return None  # The user's map is written for the parameters' own shape.
    if any(leaf.shape not in ((), shapes.params.shape) for leaf in jax.tree.leaves(shapes)):
        return None
    step = jax.ShapeDtypeStruct((), jnp.int32)
    inputs = UpdateInputs(shapes, shapes.params, 1.0, step, job.any_point, problem, job.factory)
    try:
        return inputs.traced()
    except Exception:
        # It mixes coordinates, or needs the objective or a key. A fault of the rule's own has
        # already been raised, when the job was traced.
        return None


def padded_rows(problem: Any, width: int, dtype: Any) -> jax.Array:
    """The features in `dtype`, with zeros up to `width`. The copy lasts as long as the problem."""
    X, known = problem.X, _padded_rows.setdefault(problem, {})
    if (width, dtype) == (X.shape[1], X.dtype):
        return X
    if (width, dtype) not in known:
        if X.device.platform == "cpu":  # NumPy is done before XLA has compiled.
            known[width, dtype] = jax.device_put(widened(X, width, dtype))
        else:
            known[width, dtype] = jnp.pad(X.astype(dtype), ((0, 0), (0, width - X.shape[1])))
    return known[width, dtype]


def targets_and_weights(problem: Problem, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """What each example's loss needs beside its prediction, and its weight in the sums."""
    _, targets, sample_weight = problem.take(batch.indices)
    return targets, batch.weights if sample_weight is None else batch.weights * sample_weight


def work_in(tile: Tile, batches: Batch, count: jax.Array) -> jax.Array:
    """The rows in the first `count` of each seed's batches, as a column."""
    sizes = jnp.asarray(jax.vmap(jax.vmap(tile.factory.sampler.count))(batches), float)
    is_taken = jnp.arange(len(batches.indices))[:, None] < count
    return jnp.sum(sizes, axis=0, where=is_taken)[:, None]
