"""A sweep's arguments, checked and laid out as the engine's jobs."""

import contextlib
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
from sgdjax._arguments import is_traced, number
from sgdjax._machine import host_memory, readable_bytes
from sgdjax._traces.freshness import is_library_code
from sgdjax.engine import dispatch
from sgdjax.engine.devices import Devices
from sgdjax.engine.factory import Builder, MethodFactory
from sgdjax.engine.jobs import Job, jobs_for
from sgdjax.engine.step import built_estimator, check_optimizer_state
from sgdjax.estimators import Estimator, Minibatch
from sgdjax.optim import batch_passes
from sgdjax.optim.factories import as_transform
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler
from sgdjax.samplers.growing import Growing
from sgdjax.sweeping.axes import (
    MOST_STEPS,
    Axis,
    Horizon,
    hyperparameter_axes,
    owned_axes,
    samplers_for,
    seed_list,
)
from sgdjax.sweeping.measuring import Request
from sgdjax.sweeping.problem_factories import problem_at
from sgdjax.sweeping.step_sizes import StepSizeRule, StepSizes, is_plain_sgd

# The engine's arrays, the labelled result and a temporary each hold about one copy.
_COPIES_OF_RESULT = 3
# Up to this size, the final parameters are fetched for the check of precision even if not wanted.
_SMALL_PARAMS_BYTES = 2**27
# Above this size, a checkpoint of so many seeds keeps only the records of finished runs.
_LARGE_STATE_BYTES, _SEEDS_FOR_EACH_THREAD = 2**30, 4
# A metered run is measured each time that its step has grown by this factor.
_METERED_GROWTH = 1.02


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A sweep whose arguments have been checked. Nothing has been compiled or run.

    Attributes:
        given: The arguments of `sj.sweep`, as they came.
        problem_settings: The `hyperparameters` that built the problem, if a factory was given.
        dtype: The float of the runs, "float32" or "float64".
        request: What to record.
        samplers: One for each of `batch_sizes`.
        step_sizes: One for each of `batch_sizes`, chosen by `rule`.
        owned: The other `hyperparameters`, by the part that takes them.
        constants: Gives the theory's constants, which are worked out on first use.
        jobs: One for each combination of values on the `looped` axes.
        is_metered: Whether the length is a budget of work, and the cost of a step is known only
            once it is taken. Each run then stops at its own step.
    """

    problem: Problem
    given: SimpleNamespace
    problem_settings: dict[str, Any]
    dtype: str
    request: Request
    optimizer: Any
    estimator: Estimator
    batch_sizes: Axis
    samplers: list[Sampler]
    rule: StepSizeRule
    step_sizes: list[StepSizes]
    hyperparameters: list[Axis]
    owned: dict[str, list[Axis]]
    seeds: np.ndarray
    horizon: Horizon
    tolerance: float | None
    constants: Callable[[], Any]
    jobs: list[Job] = dataclasses.field(default_factory=list)
    is_metered: bool = False

    @classmethod
    def of(cls, **arguments: Any) -> "Sweep":
        """Checks the arguments of `sj.sweep`, all of which must be given, the cheapest first.

        A problem's factory must have one value for each of its settings.
        """
        given = SimpleNamespace(**arguments)
        problem = problem_at(given.problem, given.hyperparameters)
        _check_options(given)
        dtype = _float_name(given.dtype)
        with jax.enable_x64(dtype == "float64"):
            sweep = cls._without_jobs(problem, given, dtype)
            # Once before the jobs are laid out, which could itself exhaust the memory.
            sweep._check_results_fit(kept=None)
            sweep = sweep._with_jobs()
            sweep.request.check(problem, sweep.jobs[0].shapes)
            for job in sweep.jobs:
                params = job.shapes.params if given.keep_params else None
                sweep._check_results_fit(job.shapes if sweep.keeps_carry else params)
                dispatch.check_fits(problem, job, sweep.devices)
        return sweep

    def changed(self, **arguments: Any) -> "Sweep":
        """The sweep with some of its arguments replaced."""
        return Sweep.of(**{**vars(self.given), **arguments})

    def in_its_float(self) -> contextlib.AbstractContextManager[Any]:
        """Makes `dtype` JAX's default float in this thread. The jobs must be run inside it."""
        return jax.enable_x64(self.dtype == "float64")

    @property
    def devices(self) -> Devices:
        return Devices.current(self.given.layout, self.given.memory)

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
    def budget(self) -> float:
        """The gradient evaluations that each run of a metered sweep may spend."""
        return self.horizon.length * self.problem.n if self.is_metered else math.inf

    @property
    def run_count(self) -> int:
        return len(self.seeds) * math.prod(map(len, self.axes))

    @property
    def is_plain_sgd(self) -> bool:
        """Whether the method is the one that the theorems cover."""
        is_minibatch = isinstance(self.estimator, Minibatch)
        return is_minibatch and is_plain_sgd(self.optimizer, self.hyperparameters)

    @property
    def keeps_carry(self) -> bool:
        """Whether the host holds each run's whole state, so that the run can stop and go on."""
        # A model's state reaches the host only as a part of the carry.
        wants_state = self.given.keep_params and self.has_model_state
        stores = self.given.checkpoint is not None and not self._is_cheaper_to_run_again
        return wants_state or self.is_metered or self.grows or stores

    @property
    def _is_cheaper_to_run_again(self) -> bool:
        """Whether the runs' states would fill the disk, and only a few are under way at a time."""
        size, devices = self.run_count * _bytes(self.jobs[0].shapes), self.devices
        is_many = len(self.seeds) * len(self.jobs) >= _SEEDS_FOR_EACH_THREAD * devices.threads
        is_large = size > _LARGE_STATE_BYTES and not self.given.keep_params
        return devices.shares_host_memory and is_large and is_many

    @property
    def grows(self) -> bool:
        """Whether the batch size grows during a run."""
        return any(isinstance(sampler, Growing) for sampler in self.samplers)

    @property
    def has_model_state(self) -> bool:
        return bool(jax.tree.leaves(self.jobs[0].shapes.model_state))

    @property
    def keeps_params(self) -> bool:
        """Whether the host holds each run's final parameters."""
        size = self.run_count * _bytes(self.jobs[0].shapes.params)
        return self.given.keep_params or self.keeps_carry or size <= _SMALL_PARAMS_BYTES

    def stops(self, horizon: Horizon | None = None) -> np.ndarray:
        """The steps at which runs are measured, for each batch size.

        These are the records, unless the sweep is metered. Then they are a fine grid that reaches
        as far as the cheapest steps could, from which each run's records are picked afterwards.
        """
        horizon, n, sizes = horizon or self.horizon, self.problem.n, self.batch_sizes.values
        if self.is_metered and horizon.unit == "passes":
            stops = _geometric_stops([horizon.steps(n, size) for size in sizes])
            return np.stack([*map(_at_same_rows, self.samplers, stops)])
        costs = map(self.estimator.step_costs, self.samplers)
        return np.stack([*map(horizon.stops_for, self.samplers, sizes, costs)])

    def jobs_at(self, stops: np.ndarray) -> list[Job]:
        """The jobs, measured at other steps. `stops` has a row for each batch size."""
        by_job = stops.repeat(len(self.jobs) // len(stops), axis=0)
        return [
            dataclasses.replace(job, stops=own) for job, own in zip(self.jobs, by_job, strict=True)
        ]

    @property
    def _rate_axes(self) -> list[Axis]:
        return [self.rule.axis] if self.rule.axis else []

    @classmethod
    def _without_jobs(cls, problem: Problem, given: SimpleNamespace, dtype: str) -> "Sweep":
        request = Request.of(problem, given.metrics, test=given.test, validation=given.validation)
        if problem is given.problem:
            vars(given).update(request.held_out)  # So that `changed` copies no data.
        tolerance = None if given.tolerance is None else number("tolerance", given.tolerance)
        horizon = Horizon.of(
            given.records,
            given.spacing,
            epochs=given.epochs,
            steps=given.steps,
            passes=given.passes,
        )
        seeds = seed_list(given.seeds)
        optimizer, axes = as_transform(given.optimizer), hyperparameter_axes(given.hyperparameters)
        parts = {"estimator": given.estimator, "schedule": given.schedule, "problem": given.problem}
        owned = owned_axes(axes, optimizer, **parts)
        problem_settings = {axis.name: axis.values[0] for axis in owned.pop("problem")}
        axes = [axis for axis in axes if axis.name not in problem_settings]
        estimator = built_estimator(_at_first_values(given.estimator, owned["estimator"]))
        if name := min({*request.names, *request.functions} & {x.name for x in axes}, default=""):
            raise ValueError(f"{name!r} names both a metric and a hyperparameter. Rename one.")
        _check_optimizer(optimizer, owned["optimizer"])
        shape = _at_first_values(given.schedule, owned["schedule"])
        rule = StepSizeRule.of(given.learning_rate, shape, optimizer, axes)
        # Lazy and shared, since they can cost a solve and an eigenvalue problem.
        constants = functools.cache(lambda: given.constants or sgdjax.theory.constants(problem))
        optimal = functools.partial(_optimal_batch_size, constants, estimator, tolerance)
        sizes, samplers = samplers_for(problem, given.sampler, given.batch_size, optimal)
        rates = []
        for sampler, size in zip(samplers, sizes.values, strict=True):
            steps = int(horizon.stops_for(sampler, size, estimator.step_costs(sampler))[-1])
            rates.append(rule.at(constants, sampler, estimator, steps, tolerance))
        return cls(
            problem=problem,
            given=given,
            problem_settings=problem_settings,
            dtype=dtype,
            request=request,
            optimizer=optimizer,
            estimator=estimator,
            batch_sizes=sizes,
            samplers=samplers,
            rule=rule,
            step_sizes=rates,
            hyperparameters=axes,
            owned=owned,
            seeds=seeds,
            horizon=horizon,
            tolerance=tolerance,
            constants=constants,
        )

    def _with_jobs(self) -> "Sweep":
        sweep = dataclasses.replace(self, jobs=self._traced_jobs())
        if self.horizon.unit != "passes":
            return sweep
        if all(map(_has_known_cost, sweep.jobs)):
            costs = [(self.estimator.step_costs(one), one.batch_size) for one in self.samplers]
            if all(first == later == size for (first, later), size in costs):
                # A pass is then an epoch, and a checkpoint of the one continues as the other.
                horizon = dataclasses.replace(self.horizon, unit="epochs")
                return dataclasses.replace(sweep, horizon=horizon)
            # The costs are those of the first batch size, so they do not tell what growth adds.
            if not self.grows:
                return sweep
        if self.rule.shape is not None:
            raise ValueError(
                "A schedule needs the number of steps, but this method's steps cost more than "
                "their batch, by an amount that only running shows. Give epochs or steps in place "
                "of passes."
            )
        sweep = dataclasses.replace(sweep, is_metered=True)
        return dataclasses.replace(sweep, jobs=sweep.jobs_at(sweep.stops()))

    def _traced_jobs(self) -> list[Job]:
        floats = {axis.name: axis.values for axis in self.hyperparameters if axis.is_float}
        others = [[(axis.name, value) for value in axis.values] for axis in self.looped[1:]]
        parts = []
        for sampler, sizes, stops in zip(self.samplers, self.step_sizes, self.stops(), strict=True):
            axes = {"learning_rate": sizes.rates, **floats} if sizes.rates else floats
            mesh = np.meshgrid(*axes.values(), indexing="ij")
            points = {name: x.ravel().astype(float) for name, x in zip(axes, mesh, strict=True)}
            builders = tuple(
                Builder(part, getattr(self.given, part), tuple(axis.name for axis in own), first)
                for part, first in {"estimator": (), "schedule": (int(stops[-1]),)}.items()
                if (own := self.owned[part])
            )
            for fixed in itertools.product(*others):
                own_parts = sampler, self.estimator, sizes.schedule, self.optimizer
                factory = MethodFactory(*own_parts, fixed, builders, self.rule.shape is not None)
                check_values(factory, points)
                parts.append((factory, points, stops))
        try:
            jobs = jobs_for(self.problem, self.seeds, parts)
        except jax.errors.ConcretizationTypeError as error:
            raise ValueError(
                f"The sweep traces {', '.join(points) or 'its settings'}, but the optimizer or the "
                "problem needs a concrete value. Fix that setting with functools.partial."
            ) from error
        for job in jobs:
            check_optimizer_state(job.shapes.optimizer_state, job.factory.sampler, self.estimator)
        return jobs

    def _check_results_fit(self, kept: Any) -> None:
        """`kept` has the shapes of what the host holds of each run, beside its records."""
        records = max([self.horizon.record_count, *(len(job.stops) for job in self.jobs[:1])])
        recorded = 8 * records * (len(self.request.names) + len(self.request.functions) + 2)
        needed = _COPIES_OF_RESULT * self.run_count * (recorded + _bytes(kept))
        if needed > host_memory():
            raise ValueError(
                f"The results of {self.run_count:,} runs need {readable_bytes(needed)}, but this "
                f"machine has {readable_bytes(host_memory())}. Use fewer seeds, grid points or "
                "records, or keep_params=False and no checkpoint."
            )


def _check_options(given: SimpleNamespace) -> None:
    if given.layout not in (None, "cpu", "accelerator"):
        raise ValueError(f"layout must be 'cpu' or 'accelerator', but got {given.layout!r}.")
    if given.memory is not None:
        number("memory", given.memory)


def _at_first_values(function: Any, axes: list[Axis]) -> Any:
    """A part's factory with the first value of each of its own axes."""
    firsts = {axis.name: axis.values[0] for axis in axes}
    return functools.partial(function, **firsts) if firsts else function


def _float_name(dtype: Any) -> str:
    if dtype is None:
        return jax.dtypes.canonicalize_dtype(float).name
    for name in ("float32", "float64"):
        with contextlib.suppress(TypeError):
            if np.dtype(dtype) == name:
                return name
    raise ValueError(f"dtype must be 'float32' or 'float64', but got {dtype!r}.")


def _bytes(shapes: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _has_known_cost(job: Job) -> bool:
    """Whether `Estimator.step_costs` tells all the work that a step does."""
    estimator = job.factory.estimator
    if any(builder.part == "estimator" for builder in job.factory.builders):
        return False
    if type(estimator).step_costs is Estimator.step_costs and not is_library_code(estimator):
        return False

    def count_if_any(state: Any) -> Any:
        passes = batch_passes(state)
        return passes if is_traced(passes) or passes != 1 else None

    return jax.eval_shape(count_if_any, job.shapes.optimizer_state) is None


def _geometric_stops(lengths: list[int]) -> np.ndarray:
    """A row of growing steps for each length, up to the first that reaches it."""
    steps = [0]
    while steps[-1] < max(lengths):
        steps.append(min(max(steps[-1] + 1, int(steps[-1] * _METERED_GROWTH)), MOST_STEPS))
    return np.minimum(steps, np.take(steps, np.searchsorted(steps, lengths))[:, None])


def _at_same_rows(sampler: Sampler, steps: np.ndarray) -> np.ndarray:
    """The steps by which a sampler draws as many rows as its first batch size would in `steps`."""
    return sampler.steps_for(steps * sampler.batch_size) if isinstance(sampler, Growing) else steps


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


def check_values(factory: MethodFactory, points: dict[str, np.ndarray]) -> None:
    """Lets the factory refuse any value of a setting."""
    firsts = (np.unique(values, return_index=True)[1] for values in points.values())
    for index in sorted({0, *itertools.chain(*firsts)}):
        # Inside the program the factory sees tracers, whose values it cannot check.
        try:
            factory.transform({name: float(x[index]) for name, x in points.items()})
        except TypeError as error:
            raise ValueError(f"The optimizer does not take these settings: {error}") from error
