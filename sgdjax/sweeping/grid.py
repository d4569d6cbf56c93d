"""A sweep's settings, checked and laid out as the engine's jobs."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import optax

import sgdjax
from sgdjax._arguments import number
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.jobs import Job, jobs_for
from sgdjax.engine.step import as_transform, built_estimator
from sgdjax.estimators import Estimator
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler
from sgdjax.sweeping.axes import Axis, hyperparameter_axes, seed_list
from sgdjax.sweeping.horizon import Horizon
from sgdjax.sweeping.sampling import samplers_for
from sgdjax.sweeping.step_sizes import StepSizeRule, StepSizes, is_plain_sgd


@dataclasses.dataclass(frozen=True)
class Grid:
    """Everything that defines a sweep's runs. The lists follow `batch_sizes`."""

    problem: Problem
    optimizer: Any
    estimator: Estimator
    batch_sizes: Axis
    samplers: list[Sampler]
    rule: StepSizeRule
    step_sizes: list[StepSizes]
    hyperparameters: list[Axis]
    seeds: np.ndarray
    horizon: Horizon
    tolerance: float | None
    constants: Callable[[], Any]

    @classmethod
    def of(cls, problem: Problem, given: SimpleNamespace) -> "Grid":
        """Checks the arguments of `sj.sweep`, the cheapest first."""
        tolerance = None if given.tolerance is None else number("tolerance", given.tolerance)
        horizon = Horizon.of(given.epochs, given.steps, given.records, given.spacing)
        seeds = seed_list(given.seeds)
        optimizer, estimator = as_transform(given.optimizer), built_estimator(given.estimator)
        axes = hyperparameter_axes(given.hyperparameters)
        _check_optimizer(optimizer, axes)
        is_sgd = is_plain_sgd(optimizer, axes)
        rule = StepSizeRule.of(given.learning_rate, given.schedule, optimizer, is_sgd)
        # Lazy and shared, since they can cost a solve and an eigenvalue problem.
        constants = functools.cache(lambda: given.constants or sgdjax.theory.constants(problem))
        optimal = functools.partial(_optimal_batch_size, constants, estimator, tolerance)
        sizes, samplers = samplers_for(problem, given.sampler, given.batch_size, optimal)
        rates = [
            rule.at(constants, sampler, estimator, horizon.steps(problem.n, size), tolerance)
            for sampler, size in zip(samplers, sizes.values, strict=True)
        ]
        return cls(
            problem=problem,
            optimizer=optimizer,
            estimator=estimator,
            batch_sizes=sizes,
            samplers=samplers,
            rule=rule,
            step_sizes=rates,
            hyperparameters=axes,
            seeds=seeds,
            horizon=horizon,
            tolerance=tolerance,
            constants=constants,
        )

    @property
    def axes(self) -> list[Axis]:
        """In the order of the result's dimensions."""
        return [self.batch_sizes, *self._rate_axes, *self.hyperparameters]

    @property
    def looped(self) -> list[Axis]:
        """The axes along which there is a job for each value, slowest first."""
        return [self.batch_sizes, *(axis for axis in self.hyperparameters if not axis.is_float)]

    @property
    def vmapped(self) -> list[Axis]:
        """The axes whose product is a job's points, slowest first."""
        return [*self._rate_axes, *(axis for axis in self.hyperparameters if axis.is_float)]

    @property
    def run_count(self) -> int:
        return len(self.seeds) * math.prod(map(len, self.axes))

    def stops(self) -> np.ndarray:
        """The step of each record, for each batch size."""
        return np.stack([self.horizon.stops(self.problem.n, b) for b in self.batch_sizes.values])

    def jobs(self, stops: np.ndarray) -> list[Job]:
        """The engine's jobs, once the optimizer has accepted every value."""
        floats = {axis.name: axis.values for axis in self.hyperparameters if axis.is_float}
        others = [[(axis.name, value) for value in axis.values] for axis in self.looped[1:]]
        parts = []
        for sampler, sizes, job_stops in zip(self.samplers, self.step_sizes, stops, strict=True):
            axes = {"learning_rate": sizes.rates, **floats} if sizes.rates else floats
            mesh = np.meshgrid(*axes.values(), indexing="ij")
            points = {name: x.ravel().astype(float) for name, x in zip(axes, mesh, strict=True)}
            for fixed in itertools.product(*others):
                factory = MethodFactory(
                    sampler, self.estimator, sizes.schedule, self.optimizer, fixed
                )
                _check_values(factory, points)
                parts.append((factory, points, job_stops))
        try:
            return jobs_for(self.problem, self.seeds, parts)
        except jax.errors.ConcretizationTypeError as error:
            raise ValueError(
                f"The sweep traces {', '.join(points) or 'its settings'}, but the optimizer or the "
                "problem needs a concrete value. Fix that setting with functools.partial."
            ) from error

    @property
    def _rate_axes(self) -> list[Axis]:
        return [self.rule.axis] if self.rule.axis else []


def _optimal_batch_size(
    constants: Callable[[], Any], estimator: Estimator, tolerance: float | None, factory: Any
) -> int:
    if tolerance is None:
        raise ValueError("batch_size='optimal' needs a tolerance, such as tolerance=1e-3.")
    return estimator.optimal_batch_size(constants(), factory, tolerance)


def _check_optimizer(optimizer: Any, hyperparameters: list[Axis]) -> None:
    if isinstance(optimizer, optax.GradientTransformation):
        if hyperparameters:
            raise ValueError(
                "This optimizer is already built, so hyperparameters cannot reach it. "
                "Pass the factory, such as optimizer=optax.adam."
            )
    elif not callable(optimizer):
        raise ValueError(
            f"optimizer must be an Optax transform or a factory such as sj.optim.adam, "
            f"but got {optimizer!r}."
        )


def _check_values(factory: MethodFactory, points: dict[str, np.ndarray]) -> None:
    firsts = (np.unique(values, return_index=True)[1] for values in points.values())
    for index in sorted({0, *itertools.chain(*firsts)}):
        # Inside the program the factory sees tracers, whose values it cannot check.
        try:
            transform = factory.transform({name: float(x[index]) for name, x in points.items()})
        except TypeError as error:
            raise ValueError(f"The optimizer does not take these settings: {error}") from error
        if not isinstance(transform, optax.GradientTransformation):
            raise ValueError(f"The optimizer gave {transform!r}, not an Optax transform.")
