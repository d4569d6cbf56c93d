"""The step sizes that `learning_rate=` and `schedule=` stand for."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import sgdjax
from sgdjax._arguments import number
from sgdjax._traces.freshness import afresh, remembered
from sgdjax.engine.jobs import Job
from sgdjax.estimators import Estimator, Minibatch
from sgdjax.optim import momentum, rate_argument, sgd, subgradient
from sgdjax.optim.averaging import Averaged
from sgdjax.problems import LinearProblem, Problem
from sgdjax.samplers import Sampler
from sgdjax.sweeping.axes import Axis, name_of

_FROM_THEORY = ("theory", "switching")


@dataclasses.dataclass(frozen=True)
class StepSizes:
    """The step sizes at one batch size.

    Attributes:
        rates: The swept numbers, if there are any.
        schedule: None, or a callable pytree of the step. It multiplies `rates`, if any.
    """

    rates: tuple[float, ...] = ()
    schedule: Any = None

    @property
    def first(self) -> float:
        """The first of the rates, or else where the switching schedule begins."""
        return self.rates[0] if self.rates else float(self.schedule.initial)


@dataclasses.dataclass(frozen=True)
class StepSizeRule:
    """How step sizes are chosen.

    Attributes:
        name: "constant", "theory", "switching", "schedule" or "built in".
        axis: The numbers that the user gave, if any.
        given_schedule: The schedule that the user gave as the learning rate, if any.
        shape: Maps a run's number of steps to a schedule that multiplies the rates.
        is_averaged: Whether "theory" is asked of averaged SGD.
    """

    name: str
    axis: Axis | None = None
    given_schedule: Any = None
    shape: Callable[[int], optax.Schedule] | None = None
    is_averaged: bool = False

    @classmethod
    def of(
        cls, learning_rate: Any, schedule: Any, optimizer: Any, axes: list[Axis]
    ) -> "StepSizeRule":
        """For the arguments of `sj.sweep`. `axes` are its hyperparameters."""
        if isinstance(optimizer, optax.GradientTransformation):
            if learning_rate is not None or schedule is not None:
                raise ValueError(
                    "This optimizer is already built, so learning_rate and schedule cannot reach "
                    "it. Leave them out, or pass the factory, such as optimizer=optax.adam."
                )
            return cls("built in")
        if schedule is not None and not callable(schedule):
            raise ValueError(f"schedule must be a function of the steps, but got {schedule!r}.")
        argument = rate_argument(optimizer)
        if learning_rate is None:
            learning_rate = "theory" if argument.is_required else argument.default
            if learning_rate is None:
                return cls("schedule" if schedule else "built in", shape=schedule)
        if not argument.is_accepted:
            settings = ", ".join(inspect.signature(optimizer).parameters) or "none"
            raise ValueError(
                "This optimizer has no learning_rate, so leave it out. Its settings, which can be "
                f"given as hyperparameters, are: {settings}."
            )
        is_named = isinstance(learning_rate, str) and learning_rate in _FROM_THEORY
        is_schedule = callable(learning_rate) or (is_named and learning_rate == "switching")
        if schedule is not None and is_schedule:
            raise ValueError("learning_rate is itself a schedule, so leave schedule= out.")
        if callable(learning_rate):
            return cls("schedule", given_schedule=_as_pytree(learning_rate))
        is_averaged = is_averaged_sgd(optimizer, axes)
        if is_named and not (is_averaged or is_plain_sgd(optimizer, axes)):
            raise ValueError(
                f"{name_of(optimizer)} needs learning_rate=, as a number or a list. sj.tune can "
                "find one. The theory's are for plain SGD only, averaged or not, with no other "
                "hyperparameters."
            )
        if is_named:
            return cls(learning_rate, shape=schedule, is_averaged=is_averaged)
        return cls("schedule" if schedule else "constant", _numbers(learning_rate), shape=schedule)

    @property
    def is_from_theory(self) -> bool:
        return self.name in _FROM_THEORY

    def at(
        self,
        constants: Callable[[], Any],
        sampler: Sampler,
        estimator: Estimator,
        steps: int,
        tolerance: float | None,
    ) -> StepSizes:
        """The step sizes for runs of this sampler and length."""
        shape = None if self.shape is None else _shape_for(self.shape, steps)
        if not self.is_from_theory:
            return StepSizes(self.axis.values if self.axis else (), shape or self.given_schedule)
        try:
            if self.name == "theory" and self.is_averaged and isinstance(estimator, Minibatch):
                if tolerance is not None:
                    raise ValueError(
                        "A tolerance is for SGD's last iterate, not its average. For the best step "
                        "size for a run's length, use sj.theory.averaged_step_size."
                    )
                return StepSizes((sgdjax.theory.averaged_step_size(constants(), sampler),), shape)
            if self.name == "theory":
                return StepSizes((estimator.step_size(constants(), sampler, tolerance),), shape)
            if not isinstance(estimator, Minibatch):
                raise ValueError("The switching rule is for the minibatch estimator.")
            return StepSizes(schedule=sgdjax.theory.switching_schedule(constants(), sampler))
        except ValueError as error:
            raise ValueError(
                f"learning_rate={self.name!r} does not apply, so give a number or a list. {error}"
            ) from error


def default_learning_rates(problem: Problem, optimizer: Any = sgd) -> list[float]:
    """A first grid of step sizes for an optimizer's factory.

    It is nine half-decades, from 1e-4 to 1. For SGD and momentum on a linear model they start
    near `0.003 / L` instead, where `L` is the mean smoothness of an example's loss. A factory with
    a default of its own gets only that, and one with no `learning_rate` gets none.

    Example:
        >>> import sgdjax as sj
        >>> default_learning_rates(sj.problems.ridge([[10.0]], [1.0], l2=0))[:3]
        [3e-05, 0.0001, 0.0003]
    """
    argument = rate_argument(optimizer)
    if not argument.is_accepted:
        return []
    if argument.default is not None:
        return [argument.default]
    lowest = -8
    inner = optimizer.factory if isinstance(optimizer, Averaged) else optimizer
    problem = problem.smooth_part()
    if inner in (sgd, subgradient, momentum, optax.sgd) and isinstance(problem, LinearProblem):
        squared_norm = (problem.matrix**2).sum() / problem.n
        _, steepest = problem.prediction_loss.curvature or (0, 1)
        if steepest == np.inf:  # Poisson's curvature is its rate, which ends near the mean count.
            steepest = np.mean(problem.y)
        smoothness = steepest * squared_norm + np.max(problem.l2)
        lowest = round(2 * math.log10(0.003 / (smoothness or 1)))
    return [float(f"{3 if half % 2 else 1}e{half // 2}") for half in range(lowest, lowest + 9)]


def is_plain_sgd(optimizer: Any, hyperparameters: list[Axis]) -> bool:
    """Whether the theorems speak of this optimizer."""
    return (optimizer is sgd or optimizer is optax.sgd) and not hyperparameters


def is_averaged_sgd(optimizer: Any, hyperparameters: list[Axis]) -> bool:
    """Whether this is plain SGD, under any kind of average."""
    inner = [axis for axis in hyperparameters if not axis.name.startswith("average_")]
    return isinstance(optimizer, Averaged) and is_plain_sgd(optimizer.factory, inner)


def step_kinds(problem: Problem, jobs: list[Job]) -> list[str]:
    """The jobs' `Method.step_kind`. They differ only if a hyperparameter changes the rule."""
    if not problem.has_prox:
        return ["gradient"]

    def kind_of(job: Job) -> str:
        # Traced as in the job's program, where two settings that happen to be equal are not alike.
        kinds = []
        with afresh((problem, job.factory)):
            jax.eval_shape(
                lambda point: kinds.append(job.factory.method(problem, point).step_kind),
                job.any_point,
            )
        return kinds[0]

    return sorted({remembered((step_kinds, x.fingerprint), partial(kind_of, x)) for x in jobs})


def _numbers(learning_rate: Any) -> Axis:
    axis = Axis.of("learning_rate", learning_rate)
    if any(isinstance(rate, str) or callable(rate) for rate in axis.values):
        raise ValueError(
            "learning_rate must be numbers, one schedule, 'theory' or 'switching', but got "
            f"{learning_rate!r}. sj.compare sets several of these side by side."
        )
    return dataclasses.replace(axis, values=tuple(number(axis.name, x) for x in axis.values))


def _shape_for(shape: Callable[[int], optax.Schedule], steps: int) -> Any:
    schedule = shape(steps)
    if not callable(schedule):
        raise ValueError(
            "schedule must map the number of steps to a schedule, such as "
            "lambda steps: optax.cosine_decay_schedule(1.0, steps). "
            "Pass a ready schedule as learning_rate."
        )
    return _as_pytree(schedule)


def _as_pytree(schedule: Callable[..., Any]) -> Any:
    return jax.tree_util.Partial(schedule) if jax.tree_util.all_leaves([schedule]) else schedule
