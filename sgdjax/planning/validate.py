"""Checks that a plan reaches its tolerance, by the exact dynamics or by sweeps."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from sgdjax import sweeping, theory
from sgdjax.exact import expansion
from sgdjax.exact.api import rates_of
from sgdjax.exact.curves import Curves
from sgdjax.exact.dynamics import Dynamics
from sgdjax.planning.plans import FORECAST_POINTS, HARMLESS_SHARE, Forecast, Plan, Status
from sgdjax.planning.schedules import Course
from sgdjax.planning.search import Candidate
from sgdjax.planning.surrogate import MOST_STEPS, Expanded, LocalModel, Modes
from sgdjax.problems import LinearProblem, Problem, SparseMatrix, starts
from sgdjax.results.intervals import margin
from sgdjax.samplers import Sampler
from sgdjax.theory.base import flatten

# Budgets count operations, not seconds, so that a plan does not depend on how busy the machine is.
_EXACT_BUDGET = 3e11
_SWEEP_BUDGET = 6e10
_MOST_TRIALS = 10
_RATE_FACTORS = np.array([0.35, 0.6, 1, 1.7])
_TUNING_SEEDS, _FEWEST_SEEDS, _MOST_SEEDS = 32, 256, 2048
#: The 95% interval of a measured error must end below this many tolerances.
_MEASURED_SLACK = 1.04
#: The half-width of that interval, over its middle, that the seeds are chosen for.
_WANTED_MARGIN = 0.04
_PROBE = 0.5
#: Moves towards a shorter run are smaller, since that is where the model fails.
_MOVES = -1.0, 2.0
#: What drawing a row and taking its loss cost, in multiplications.
_ROW_OVERHEAD = 40
#: Tuning and confirming take at least this many runs.
_FEWEST_RUNS = 32
#: Far from the seeds that users count up from 0.
_FIRST_SEED = 2**31
_GROWTH = 4
_RECORDS = 200
#: Long enough that what a sweep costs beside its steps hardly counts.
_SHORTEST_TIMING = 0.25


class _Outcome(NamedTuple):
    share: float  # The error, over the most that would pass.
    plan: Plan


class Confirmation:
    """Tries a candidate, and corrects it until it passes. `report` gets the fraction done."""

    def __init__(
        self,
        model: LocalModel,
        candidate: Candidate,
        tolerance: float,
        report: Callable[[float], None],
    ) -> None:
        self._model, self._candidate, self._tolerance = model, candidate, tolerance
        self._sampler = candidate.sampling.build(model.constants, candidate.batch_size)
        self._aim = Aim(candidate.modes, candidate.course, tolerance)
        self._report, self._finished = report, 0

    def plan(self, effort: float) -> Plan | None:
        """The shortest plan that passed, or the model's if trials cost too much, or else None."""
        if curves := self._exact_curves(effort):
            self._aim.correct(1.02)  # A slight excess costs nothing, and saves a second trial.
            if plan := self._shortest(functools.partial(self._exact_trial, curves), 0.92):
                return plan
        trials = Trials(self._model.constants, self._sampler, effort * _SWEEP_BUDGET, self._advance)
        try:
            seeds = self._tune(trials)
            return self._shortest(functools.partial(self._measured_trial, trials, seeds), 0.85)
        except TooLong:
            return self._modelled("too long to confirm", self._tolerance)

    def _shortest(self, trial: Callable[[], _Outcome], close_enough: float) -> Plan | None:
        passed: list[Plan] = []
        for count in range(_MOST_TRIALS):
            try:
                share, plan = trial()
            except TooLong:
                if not passed:
                    raise
                break
            if share <= 1:
                passed.append(plan)
            if close_enough <= share <= 1 or (passed and count >= 2):
                break
            self._aim.correct(share / math.sqrt(close_enough))
        return min(passed, key=lambda plan: plan.steps, default=None)

    def _exact_curves(self, effort: float) -> Curves | None:
        """None unless the exact dynamics are those of the runs, and affordable."""
        model, course = self._model, self._aim.course
        if not (isinstance(model, Expanded) and expansion.is_quadratic(model.constants.problem)):
            return None
        curves = Curves(Dynamics.of(model.expansion, self._sampler))
        operations = curves.operations(course.steps, is_constant=course.is_constant)
        is_faithful = self._candidate.rounding <= HARMLESS_SHARE
        return curves if is_faithful and operations <= effort * _EXACT_BUDGET else None

    def _exact_trial(self, curves: Curves) -> _Outcome:
        rate, steps = self._aim.course.learning_rate, self._aim.course.steps
        at = _spread(steps, 100 * FORECAST_POINTS)
        errors = curves.at(at, rates_of(rate, steps) if callable(rate) else rate)
        errors /= errors[0]
        self._advance(1.0)
        last = int(np.argmax(errors <= self._tolerance)) or len(at) - 1
        kept = _spread(last, FORECAST_POINTS)
        plan = self._plan("exact", int(at[last]), errors[last], Forecast(at[kept], errors[kept]))
        return _Outcome(float(errors.min()) / self._tolerance, plan)

    def _tune(self, trials: "Trials") -> int:
        """Scales the step sizes, since the curvature far from the optimum can be quite another.

        Returns the number of seeds that confirming will need.
        """
        seeds = trials.seeds(self._aim.course, 1 / (6 * len(_RATE_FACTORS)), _TUNING_SEEDS)
        wanted = _MOST_SEEDS
        for _ in range(_MOST_TRIALS):
            errors = trials.errors(self._aim.course, _RATE_FACTORS, seeds)
            means = errors.mean(axis=-1)
            best = int(np.argmin(means))
            if means[best] >= 1:
                self._aim.scale_rates(_RATE_FACTORS[0] ** 2)
                self._aim.forget()
                continue
            self._aim.scale_rates(_RATE_FACTORS[best])
            self._aim.correct(means[best] / (0.93 * self._tolerance))
            is_at_edge = best in (0, len(means) - 1) and means[best] < 0.85 * np.sort(means)[1]
            if is_at_edge:
                self._aim.forget()
            elif 0.6 < means[best] / self._tolerance < 1.6 or self._aim.course.steps == 1:
                spread = errors[best].std() / (means[best] or 1)
                wanted = np.clip((2 * spread / _WANTED_MARGIN) ** 2, _FEWEST_SEEDS, _MOST_SEEDS)
                break
        self._aim.forget()
        return trials.seeds(self._aim.course, 1 / 2, wanted)

    def _measured_trial(self, trials: "Trials", seeds: int) -> _Outcome:
        (errors,) = trials.errors(self._aim.course, np.ones(1), seeds)
        mean = float(errors.mean())
        upper = mean + float(margin(errors)) if seeds > 1 and mean < np.inf else mean
        share = max(mean, upper / _MEASURED_SLACK) / self._tolerance
        return _Outcome(share, self._modelled("measured", mean))

    def _modelled(self, status: Status, error: float) -> Plan:
        """The model has nothing to say of step sizes above its largest, so they count as that."""
        modes, course = self._candidate.modes, self._aim.course
        log_peak = min(course.log_peak, math.log(modes.largest_rate))
        course = course._replace(log_steps=math.log(course.steps), log_peak=log_peak)
        ends = np.append(0, np.cumsum(course.stages()[0]))
        at = np.unique(ends.round().astype(np.int64))
        errors = np.exp(np.interp(at, ends, np.append(0, np.log(modes.errors(course)))))
        return self._plan(status, course.steps, error, Forecast(at, errors))

    def _plan(self, status: Status, steps: int, error: float, forecast: Forecast) -> Plan:
        rate, sampling = self._aim.course.learning_rate, self._candidate.sampling
        return Plan(
            self._sampler, rate, steps, self._tolerance, status, float(error), forecast, sampling
        )

    def _advance(self, done: float) -> None:
        """How many trials there will be is not known, so each covers a share of what is left."""
        self._report(1 - 0.7 ** (self._finished + min(done, 0.999)))
        self._finished += done >= 1


def _spread(last: int, most: int) -> np.ndarray:
    """Whole numbers from 0 to `last`: all of them, or `most` more than the first."""
    return np.linspace(0, last, min(last, most) + 1).round().astype(np.int64)


class Aim:
    """Keeps a course's shape, and moves its length and peak as the model would for a new error."""

    def __init__(self, modes: Modes, course: Course, tolerance: float) -> None:
        self.course = course
        tighter = modes.fastest(tolerance * math.exp(-_PROBE), course.shape) or course
        self._longer = max((tighter.log_steps - course.log_steps) / _PROBE, 0.02)
        self._higher = float(np.clip((tighter.log_peak - course.log_peak) / _PROBE, -1, 0))
        self._highest = math.log(modes.largest_rate)
        self._last: tuple[float, float] | None = None

    def correct(self, miss: float) -> None:
        """Aims for an error that is `miss` times smaller, by the secant of the last two trials."""
        log_miss, response = math.log(np.clip(miss, 1e-30, 1e30)), 1.0
        if self._last and abs(self._last[0]) > 0.15:
            response = float(np.clip((self._last[1] - log_miss) / self._last[0], 0.3, 4))
        move = float(np.clip(log_miss / response, *_MOVES))
        self._last = move, log_miss
        log_steps, log_peak = self.course.log_steps + move * self._longer, self.course.log_peak
        if miss > 1:
            log_steps = max(log_steps, math.log(self.course.steps + 1))
        self.course = self.course._replace(
            log_steps=float(np.clip(log_steps, 0, math.log(MOST_STEPS))),
            log_peak=min(log_peak + move * self._higher, max(log_peak, self._highest)),
        )

    def scale_rates(self, factor: float) -> None:
        self.course = self.course._replace(log_peak=self.course.log_peak + math.log(factor))

    def forget(self) -> None:
        """The next trial is of another kind, or repeats the last one's length."""
        self._last = None


class TooLong(Exception):
    """The budget does not cover the next trial."""


class Trials:
    """Each sweep gets seeds of its own. All of them together take at most twice the budget."""

    def __init__(
        self,
        constants: theory.Constants,
        sampler: Sampler,
        budget: float,
        report: Callable[[float], None],
    ) -> None:
        self._constants, self._problem, self._sampler = constants, constants.problem, sampler
        self._budget, self._report = budget, report
        self._spent, self._next_seed = 0.0, _FIRST_SEED

    def seeds(self, course: Course, share: float, wanted: float) -> int:
        """As many as are wanted and fit in a share of the budget. Powers of 2 reuse programs."""
        is_full = self._sampler.batch_size == self._problem.n
        if is_full and not starts.is_function(self._problem.init):
            return 1
        affordable = share * self._budget / self._operations(course)
        return 2 ** int(math.log2(max(min(affordable, wanted), 2)))

    def errors(self, course: Course, factors: np.ndarray, seeds: int) -> np.ndarray:
        """The final errors over the start's, by factor of the step sizes and by seed."""
        self._spent += len(factors) * seeds * self._operations(course)
        fewest = _FEWEST_RUNS if seeds > 1 else len(factors)
        if fewest * self._operations(course) > self._budget or self._spent > 2 * self._budget:
            raise TooLong
        rate = course.learning_rate
        self._next_seed += seeds
        result = sweeping.sweep(
            self._problem,
            sampler=self._sampler,
            learning_rate=(factors if callable(rate) else factors * rate).tolist(),
            schedule=(lambda steps: rate) if callable(rate) else None,
            steps=course.steps,
            seeds=range(self._next_seed - seeds, self._next_seed),
            records=1,
            metrics=["squared_distance"],
            keep_params=False,
            progress=self._report,
        )
        distances = result["squared_distance"].values
        return distances[..., -1] / self._constants.initial_squared_distance

    def _operations(self, course: Course) -> float:
        """Roughly the multiplications in one run."""
        problem, size = self._problem, flatten(self._constants.optimum).size
        per_row = max(size, sum(x.size for x in jax.tree.leaves(problem.examples)) / problem.n)
        if isinstance(problem, LinearProblem) and isinstance(problem.X, SparseMatrix):
            per_row = size * min(4 * problem.X.values.size / math.prod(problem.X.shape), 1)
        return course.steps * (self._sampler.capacity * (per_row + _ROW_OVERHEAD) + size)


class Measured(NamedTuple):
    """A sweep of the squared distance, read against a tolerance."""

    result: xr.Dataset
    tolerance: float

    @property
    def errors(self) -> np.ndarray:
        """By record, the mean over seeds relative to the start's."""
        means = self.result["squared_distance"].values.mean(axis=0)
        return means / means[0]

    @property
    def work(self) -> np.ndarray:
        """By record, the mean number of gradient evaluations."""
        return self.result["gradient_evaluations"].values.mean(axis=0)

    @property
    def crossing(self) -> float | None:
        """The work at which the mean first reaches the tolerance, between the records around it."""
        after = int(np.argmax(self.errors <= self.tolerance))
        if not after:
            return None
        around = [after, after - 1]
        if np.ptp(self.result["step"].values[around]) == 1:
            return float(self.work[after])
        logs = np.log(np.maximum(self.errors[around], np.finfo(float).tiny))
        return float(np.interp(math.log(self.tolerance), logs, self.work[around]))


@dataclasses.dataclass(frozen=True)
class Runs:
    """One method on one problem. `arguments` are those of `sj.sweep`, less the length."""

    problem: Problem
    arguments: dict[str, Any]
    tolerance: float

    def measure(self, steps: int, **settings: Any) -> Measured:
        fixed = {"metrics": ["squared_distance"], "keep_params": False, "spacing": "log"}
        given = {**self.arguments, "steps": steps, "records": _RECORDS, **fixed, **settings}
        return Measured(sweeping.sweep(self.problem, **given), self.tolerance)

    def until_crossing(self, first: int, most: int, **settings: Any) -> Measured:
        """Ever longer runs from `first` steps on, until one reaches the tolerance or `most`."""
        most = min(most, MOST_STEPS)
        while True:
            measured = self.measure(min(first, most), **settings)
            if first >= most or measured.crossing or measured.result["diverged"].any():
                return measured
            first *= _GROWTH

    def seconds_per_step(self, most: int) -> float:
        """Of all the seeds together, compilation aside, from runs of at most this many steps."""
        steps = min(_RECORDS, most)
        self.measure(steps, progress=False)
        while True:
            began = time.perf_counter()
            self.measure(steps, progress=False)
            seconds = time.perf_counter() - began
            if seconds >= _SHORTEST_TIMING or steps >= most:
                return seconds / steps
            steps = min(_GROWTH * steps, most)
