"""What every estimator is, and what it is given."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import sgdjax
from sgdjax._pytree import PyTree, pytree
from sgdjax.problems import Problem
from sgdjax.samplers import Batch, Sampler


@pytree
class BatchObjective:
    """One batch's objective: `sum(weights * losses) + sum(weights) * regulariser`.

    Attributes:
        problem: Gives the losses and the regulariser.
        batch: The rows and their weights.
        examples: The data at those rows.
        model_state: The model's state before the step.
        key: The model's randomness in this step, such as dropout's.
        run_key: The key of the whole run, which is the same at every step.
    """

    problem: Problem
    batch: Batch
    examples: PyTree
    model_state: PyTree
    key: jax.Array
    run_key: jax.Array | None = None

    def __call__(self, params: PyTree) -> tuple[jax.Array, PyTree]:
        """The value at `params`, and the model's state after the step."""
        losses, model_state = self.problem.losses(
            params, self.model_state, self.examples, self.key, True
        )
        weights = self.batch.weights
        value = jnp.sum(weights * losses) + jnp.sum(weights) * self.problem.regularizer(params)
        return value, model_state

    def example_gradients(self, params: PyTree) -> PyTree:
        """The gradient of each example's loss plus the regulariser, along a new first axis."""

        def gradient(batch: Batch, examples: PyTree) -> PyTree:
            objective = dataclasses.replace(self, batch=batch, examples=examples)
            return jax.grad(objective, has_aux=True)(params)[0]

        indices = self.batch.indices
        if self.problem.mixes_examples:
            # Batch statistics and dropout need the whole batch, so a weight picks each loss.
            return jax.vmap(lambda row: gradient(Batch(indices, row), self.examples))(
                jnp.eye(len(indices))
            )
        alone = Batch(indices, jnp.ones(len(indices))), self.examples
        return jax.vmap(gradient)(*jax.tree.map(lambda leaf: leaf[:, None], alone))


class Estimate(NamedTuple):
    """An estimator's answer for one step.

    Attributes:
        value: The batch's objective.
        grad: The estimate of the whole objective's gradient.
        model_state: The model's new state.
        state: The estimator's new state.
        extra_gradients: Per-example gradients spent beyond one pass over the batch.
        objective: Set by `Method.gradient`, for optimizers that evaluate the batch again.
    """

    value: jax.Array
    grad: PyTree
    model_state: PyTree
    state: PyTree
    extra_gradients: ArrayLike = 0
    objective: BatchObjective | None = None


class Estimator(abc.ABC):
    """A pytree that turns a batch into a gradient estimate."""

    def init(self, problem: Problem, sampler: Sampler, params: PyTree, key: jax.Array) -> PyTree:
        """The state before the first step."""
        return None

    @abc.abstractmethod
    def estimate(
        self, objective: BatchObjective, params: PyTree, state: PyTree, step: jax.Array
    ) -> Estimate:
        """Estimates the gradient at `params`. In a sweep, `step` is not vmapped over runs."""

    def step_costs(self, sampler: Sampler) -> tuple[float, float]:
        """The expected gradient evaluations in the first step, and in each later one."""
        return float(sampler.batch_size), float(sampler.batch_size)

    def step_size(self, constants: Any, sampler: Sampler, tolerance: float | None = None) -> float:
        """The step size that `learning_rate="theory"` stands for."""
        raise self._lacks("step_size", "Use a numeric learning_rate.")

    def iterations(self, constants: Any, sampler: Sampler, tolerance: float) -> int:
        """The steps after which SGD at `step_size` is sure to meet the tolerance."""
        raise self._lacks("iterations", "Measure them with sj.sweep.")

    def work(self, constants: Any, sampler: Sampler, tolerance: float) -> float:
        """The expected gradient evaluations in those steps, before they are rounded up."""
        raise self._lacks("work", "Use a numeric batch_size.")

    def optimal_batch_size(
        self, constants: Any, sampler_factory: Callable[[int, int], Sampler], tolerance: float
    ) -> int:
        """The batch size with the least `work`, which `batch_size="optimal"` stands for."""
        sgdjax.theory.sampling.require_constants(constants)
        if not callable(sampler_factory):
            raise ValueError(
                "The best batch size needs a factory such as sj.samplers.nice, not a built "
                f"{type(sampler_factory).__name__}."
            )

        def work(batch_size: int) -> float:
            return self.work(constants, sampler_factory(constants.n, batch_size), tolerance)

        return sgdjax.theory.batching.cheapest_size(work, constants.n)

    def _require_fixed_losses(self, problem: Problem) -> None:
        if problem.mixes_examples:
            raise ValueError(
                f"{self._name} needs each example's gradient to depend on the parameters alone, "
                "but a from_model problem can keep state, use dropout or take batch statistics. "
                "Use the minibatch estimator, or sj.problems.from_loss if the model does none of "
                "these."
            )

    @property
    def _name(self) -> str:
        return type(self).__name__.upper()

    def _lacks(self, method: str, advice: str) -> ValueError:
        return ValueError(f"The estimator {type(self).__name__} gives no {method}(). {advice}")


def mean_gradient(
    problem: Problem,
    params: PyTree,
    model_state: PyTree,
    key: jax.Array,
    rows: jax.Array,
    batch_size: int,
) -> PyTree:
    """The gradient of the mean training loss over `rows`, plus the regulariser.

    It takes the memory of one batch. The last batch is filled with rows from the first, at weight
    0, so that a model's batch statistics see only distinct, real examples.
    """
    count, size = len(rows), min(batch_size, len(rows))

    def add(total: PyTree, first: jax.Array) -> tuple[PyTree, None]:
        places = first + jnp.arange(size, dtype=jnp.int32)
        is_new = places < count
        indices = rows[jnp.where(is_new, places, places - count)]
        batch = Batch(indices, is_new.astype(float) / count)
        batch_key = jax.random.fold_in(key, first)
        objective = BatchObjective(problem, batch, problem.take(indices), model_state, batch_key)
        grad, _ = jax.grad(objective, has_aux=True)(params)
        return jax.tree.map(jnp.add, total, grad), None

    firsts = jnp.arange(0, count, size, dtype=jnp.int32)
    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), firsts)[0]
