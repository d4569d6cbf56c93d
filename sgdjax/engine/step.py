"""A problem, a sampler, an estimator and an optimizer, joined in one pure step."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree, pytree, static
from sgdjax._random import is_key, reseeded
from sgdjax.engine import statistics
from sgdjax.estimators import BatchObjective, Estimate, Estimator, Minibatch, minibatch
from sgdjax.optim import batch_passes, protocols, proximal
from sgdjax.optim.factories import as_transform
from sgdjax.optim.linear_form import linear_form
from sgdjax.problems import CompositeProblem, Problem
from sgdjax.samplers import Batch, Sampler
from sgdjax.samplers.base import require_rows
from sgdjax.samplers.uniform import takes_all


class State(NamedTuple):
    """Everything that a run carries from one step to the next.

    Attributes:
        params: Where the next gradient is taken. Score a run at `Method.eval_params`.
        model_state: What the model updates by itself, such as batch statistics. It goes with
            `Method.eval_params`.
        optimizer_state: The optimizer's.
        estimator_state: The estimator's, such as SAGA's table.
        key: The run's random key. It never changes: each step derives its own from it.
        step: The number of steps taken.
    """

    params: PyTree
    model_state: PyTree
    optimizer_state: PyTree
    estimator_state: PyTree
    key: Any
    step: Any


class Carry(NamedTuple):
    """The part of a `State` that differs between the runs of a seed in a sweep."""

    params: PyTree
    model_state: PyTree
    optimizer_state: PyTree
    estimator_state: PyTree

    @classmethod
    def of(cls, state: State) -> "Carry":
        return cls(state.params, state.model_state, state.optimizer_state, state.estimator_state)


class Info(NamedTuple):
    """What one step saw and cost.

    Attributes:
        value: The batch's objective before the update.
        grad: The gradient estimate. In a proximal step, the penalty has no part in it.
        batch: The rows drawn.
        gradient_evaluations: The step's work, in per-example gradients.
    """

    value: jax.Array
    grad: PyTree
    batch: Batch
    gradient_evaluations: jax.Array


class _KeyUse(enum.Enum):
    """The uses of a run's key, besides drawing batches.

    The values exceed every step number, so their keys differ from a sampler's `fold_in(key, step)`.
    """

    INITIALISATION = 2**32 - 1
    MODEL = 2**32 - 2
    ESTIMATOR = 2**32 - 3
    OPTIMIZER = 2**32 - 4

    def of(self, key: jax.Array) -> jax.Array:
        return jax.random.fold_in(key, np.uint32(self.value))


@pytree
class Method:
    """A stochastic gradient method, as pure functions of a `State`. `sj.method` builds one.

    Attributes:
        problem: What is minimised.
        sampler: Draws the batches.
        estimator: Turns them into gradients.
        optimizer: Turns those into updates.
        step_kind: How a step treats the problem's penalty or constraint: "gradient" if there is
            none, "proximal", "subgradient", or for a constraint "projected".
    """

    problem: Problem
    sampler: Sampler
    estimator: Estimator
    optimizer: optax.GradientTransformationExtraArgs = static()
    step_kind: str = static(default="gradient")

    @classmethod
    def of(
        cls,
        problem: Problem,
        sampler: Sampler,
        estimator: Estimator,
        optimizer: optax.GradientTransformationExtraArgs,
    ) -> Self:
        """The method with the kind of step that suits its problem and optimizer."""
        if not problem.has_prox:
            kind = "gradient"
        elif isinstance(problem, CompositeProblem) and problem.penalty_fn is None:
            kind = "projected"
        elif proximal.can_take_proximal_steps(optimizer, lambda: problem.initial(key_of(0))[0]):
            kind = "proximal"
        else:
            kind = "subgradient"
        return cls(problem, sampler, estimator, optimizer, kind)

    @property
    def differentiated(self) -> Problem:
        """The problem whose gradient is estimated. It lacks what the proximal map takes care of."""
        is_split = self.step_kind in ("proximal", "projected")
        return self.problem.smooth_part() if is_split else self.problem

    def init(self, key: jax.Array) -> State:
        """The state of a new run. `jax.random.key(s)` gives a sweep's seed `s`."""
        params, model_state = self.problem.initial(_KeyUse.INITIALISATION.of(key))
        problem, optimizer_state = self.differentiated, protocols.init(self.optimizer, params)
        if (
            protocols.is_schedule_free(optimizer_state)
            and self.problem.project(params) is not params
        ):
            raise ValueError(
                "A schedule-free rule steps on its own copy of the parameters, which a constraint "
                "or a proximal map cannot reach. Use another optimizer, such as sj.optim.averaged."
            )
        optimizer_key = _KeyUse.OPTIMIZER.of(key)
        first = self.estimator.init(problem, self.sampler, params, _KeyUse.ESTIMATOR.of(key))
        state = State(params, model_state, optimizer_state, first, key, jnp.zeros((), jnp.int32))

        def one_step(optimizer_state: PyTree) -> State:
            batch = Batch(jnp.arange(2) % problem.n, jnp.ones(2))
            before = state._replace(optimizer_state=optimizer_state)
            return self.apply(before, self.gradient(before, batch))

        optimizer_state = reseeded(optimizer_state, optimizer_key, one_step)
        state = state._replace(optimizer_state=optimizer_state)
        return statistics.with_second_set(self.problem, state)

    def step(self, state: State) -> tuple[State, Info]:
        """Draws a batch, estimates the gradient and updates the parameters."""
        batch = self.sampler.draw(state.key, state.step)
        return self.step_on(state, batch, examples_of(self, batch))

    def step_on(self, state: State, batch: Batch, examples: PyTree = None) -> tuple[State, Info]:
        """`step` on a batch that is already drawn, so that runs can share it.

        Args:
            state: Of the run.
            batch: The rows and their weights.
            examples: The data at those rows, if it is already gathered.
        """
        estimate = self.gradient(state, batch, examples)
        after, value = self.apply(state, estimate), estimate.value
        if self.step_kind == "proximal":
            whole, part = (x.regularizer(state.params) for x in (self.problem, self.differentiated))
            value += jnp.sum(batch.weights) * (whole - part)
        rows = jnp.asarray(self.sampler.count(batch), float)
        passes = jnp.asarray(batch_passes(after.optimizer_state), float)
        work = rows * passes + jnp.asarray(estimate.extra_gradients, float)
        return after, Info(value, estimate.grad, batch, work)

    def gradient(self, state: State, batch: Batch, examples: PyTree = None) -> Estimate:
        """The first half of a step: the gradient estimate. A backend may have a faster way."""
        state = statistics.in_training(state)
        objective = self.objective(state, batch, examples)
        with full_precision():
            estimate = self.estimator.estimate(
                objective, state.params, state.estimator_state, state.step
            )
        return estimate._replace(objective=objective)

    def apply(self, state: State, estimate: Estimate) -> State:
        """The second half of a step: the update, then any proximal map. All backends call it."""
        objective: Any = estimate.objective
        with full_precision():
            updates, optimizer_state = protocols.update(
                self.optimizer,
                estimate.grad,
                state.optimizer_state,
                state.params,
                step=state.step,
                value=estimate.value,
                value_fn=lambda params: objective(params)[0],
                example_gradients=lambda: _weighted_gradients(objective, state.params),
            )
            params = optax.apply_updates(state.params, updates)
            if self.step_kind == "proximal":
                form = linear_form(self.optimizer, state.optimizer_state, state.params, state.step)
                params = self.problem.prox(params, form.step_size)
            else:
                params = self.problem.project(params)
        after = State(
            params, estimate.model_state, optimizer_state, estimate.state, state.key, state.step + 1
        )

        def scored_statistics() -> PyTree:
            # One more pass over the batch, without gradients.
            scored = dataclasses.replace(objective, model_state=state.model_state)
            with full_precision():
                return scored(self.eval_params(after))[1]

        return statistics.after_step(state, after, scored_statistics)

    def eval_params(self, state: State) -> PyTree:
        """The parameters that a run is scored at, and that a sweep returns.

        They are `state.params`, but for averaged and schedule-free rules, lookahead and SAM.
        """
        params = protocols.eval_params(state.optimizer_state, state.params)
        # A rule's own copy of the parameters has not been kept within the constraint.
        return params if params is state.params else self.problem.project(params)

    def objective(self, state: State, batch: Batch, examples: PyTree = None) -> BatchObjective:
        """The batch's objective, as a function of the parameters."""
        examples = self.problem.take(batch.indices) if examples is None else examples
        model_key = jax.random.fold_in(_KeyUse.MODEL.of(state.key), state.step)
        model_state = statistics.in_training(state).model_state
        return BatchObjective(
            self.differentiated, batch, examples, model_state, model_key, state.key
        )


def _weighted_gradients(objective: BatchObjective, params: PyTree) -> PyTree:
    """Each example's gradient, scaled so that their plain mean is the batch's gradient."""
    scales = objective.batch.weights * len(objective.batch.weights)
    return jax.vmap(optax.tree.scale)(scales, objective.example_gradients(params))


def method(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    sampler: Sampler,
    estimator: Estimator | Callable[[], Estimator] = minibatch,
) -> Method:
    """Joins the four parts in a pure `init(key)` and `step(state) -> (state, info)`.

    Both can be jitted, scanned and vmapped. The result is a pytree: pass it to a jitted function
    as an argument, since data that a function closes over is compiled into the program.

    Args:
        problem: What to minimise.
        optimizer: A built Optax transform, such as `sj.optim.sgd(0.1)` or `optax.adam(0.01)`.
        sampler: Draws the batches, such as `sj.samplers.nice(n, 8)`.
        estimator: Turns a batch into a gradient estimate.

    Example:
        >>> import jax, numpy as np, sgdjax as sj
        >>> problem = sj.problems.ridge(np.eye(4), np.ones(4))
        >>> method = sj.method(problem, sj.optim.sgd(0.5), sj.samplers.nice(4, 2))
        >>> @jax.jit
        ... def run(method, key):
        ...     return jax.lax.scan(lambda s, _: method.step(s), method.init(key), length=10)
        >>> state, info = run(method, jax.random.key(0))
        >>> int(state.step), float(info.gradient_evaluations.sum())
        (10, 20.0)
    """
    check_sampler(problem, sampler)
    optimizer = as_transform(optimizer)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(
            f"optimizer must be a built Optax transform, such as sj.optim.sgd(0.1), "
            f"but got {optimizer!r}."
        )
    built = built_estimator(estimator)
    state = jax.eval_shape(lambda: protocols.init(optimizer, problem.initial(key_of(0))[0]))
    check_optimizer_state(state, sampler, built)
    return Method.of(problem, sampler, built, optax.with_extra_args_support(optimizer))


def examples_of(method: Method, batch: Batch) -> PyTree:
    """The data in a batch that the method's own sampler drew. The full batch needs no copy."""
    if takes_all(method.sampler) and type(method.differentiated).take is Problem.take:
        return jax.tree.map(jnp.asarray, method.problem.examples)
    return method.problem.take(batch.indices)


def built_estimator(estimator: Estimator | Callable[[], Estimator]) -> Estimator:
    """The estimator itself, or the one that a factory makes."""
    built = estimator() if callable(estimator) else estimator
    if not isinstance(built, Estimator):
        raise ValueError(f"estimator must be one of sj.estimators, but got {estimator!r}.")
    return built


def check_sampler(problem: Problem, sampler: Sampler) -> None:
    """Refuses a sampler that would give wrong results on this problem."""
    if not isinstance(sampler, Sampler):
        raise ValueError(
            "sampler must be an sj.samplers.Sampler, such as sj.samplers.nice(n, 8), "
            f"but got {sampler!r}."
        )
    require_rows(sampler, problem.n)
    if problem.mixes_examples and sampler.is_padded:
        raise ValueError(
            f"This {type(sampler).__name__} sampler pads its batches, and padding would reach the "
            "model's batch statistics. Use a sampler of fixed size, such as nice or shuffle."
        )


def check_optimizer_state(state: PyTree, sampler: Sampler, estimator: Estimator) -> None:
    """Refuses an optimizer, known by its state's shapes, that does not fit the other parts."""
    if not protocols.needs_example_gradients(state):
        return
    if type(estimator) is not Minibatch:
        raise ValueError(
            "DP-SGD clips each example's own gradient, so it needs the minibatch estimator."
        )
    if sampler.is_padded:
        raise ValueError(
            "Optax's DP-SGD divides by the number of rows in a batch, and this sampler pads its "
            "batches. Use a sampler of fixed size, such as nice or replacement."
        )


def key_of(seed: Any) -> jax.Array:
    """A sweep's key for a seed. Under `vmap`, JAX's other generators mix the runs' streams."""
    return jax.random.key(seed, impl="threefry2x32")


def plain(leaf: Any) -> Any:
    """An array that NumPy can hold: typed random keys become their bits."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def typed_like(shape: Any, leaf: Any) -> Any:
    """Undoes `plain`."""
    return jax.random.wrap_key_data(leaf, dtype=shape.dtype) if is_key(shape) else leaf
