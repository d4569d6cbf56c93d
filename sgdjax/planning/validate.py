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

from sgdjax import exact, sweeping
from sgdjax.exact.curves import Curves
from sgdjax.exact.dynamics import Dynamics
from sgdjax.planning.plans import (
    FORECAST_POINTS,
    HARMLESS_SHARE,
    Forecast,
    Plan,
    Status,
    default_float,
)
from sgdjax.planning.schedules import ScheduleParams
from sgdjax.planning.search import Candidate
from sgdjax.planning.surrogate import MAX_STEPS, EigenModel, LocalModel, Surrogate
from sgdjax.problems import LinearProblem, Problem, SparseMatrix, starts
from sgdjax.results.intervals import margin
from sgdjax.theory.base import flatten

# Budgets count operations, not seconds, so that a plan does not depend on how busy the machine is.
_EXACT_BUDGET, _SWEEP_BUDGET = 3e11, 6e10
#: What drawing a row and taking its loss cost, in multiplications.
_ROW_OVERHEAD = 40
_MAX_TRIALS = 10
_RATE_FACTORS = np.array([0.35, 0.6, 1, 1.7])
_TUNING_SEEDS, _MIN_SEEDS, _MAX_SEEDS = 32, 256, 2048
#: Far from the seeds that users count up from 0.
_FIRST_SEED = 2**31
#: The 95% interval of a measured error may end this share above the tolerance. The seeds are chosen
#: to make its relative half-width as small.
_MARGIN = 0.04
_RECORDS = 200


class _OverBudget(Exception):
    """The budget does not cover the next trial."""


class Secant:
    """Corrects a schedule's length and peak by the secant method, when trials miss the tolerance.

    The unknown is the log of the error that the surrogate should be asked for. The surrogate gives
    the slopes of the log length and the log peak in it, and the schedule keeps its shape.
    """

    def __init__(self, surrogate: Surrogate, schedule: ScheduleParams, tolerance: float) -> None:
        self.schedule, change = schedule, 0.5
        tighter = surrogate.shortest(tolerance * math.exp(-change), schedule.shape) or schedule
        self._length_slope = max((tighter.log_steps - schedule.log_steps) / change, 0.02)
        self._peak_slope = float(np.clip((tighter.log_peak - schedule.log_peak) / change, -1, 0))
        self._max_log_peak = math.log(surrogate.largest_rate)
        self._last_move = self._last_log_ratio = 0.0

    def correct(self, ratio: float) -> None:
        """Changes the schedule so as to divide its error by `ratio`."""
        log_ratio, slope = math.log(np.clip(ratio, 1e-30, 1e30)), 1.0
        if abs(self._last_move) > 0.15:
            slope = float(np.clip((self._last_log_ratio - log_ratio) / self._last_move, 0.3, 4))
        # Moves towards a shorter run are smaller, since the surrogate is worst for short runs.
        move = float(np.clip(log_ratio / slope, -1, 2))
        self._last_move, self._last_log_ratio = move, log_ratio
        old = self.schedule
        log_steps = old.log_steps + move * self._length_slope
        if ratio > 1:
            log_steps = max(log_steps, math.log(old.steps + 1))
        log_peak = old.log_peak + move * self._peak_slope
        self.schedule = old._replace(
            log_steps=float(np.clip(log_steps, 0, math.log(MAX_STEPS))),
            log_peak=min(log_peak, max(old.log_peak, self._max_log_peak)),
        )

    def scale_rates(self, factor: float) -> None:
        self.schedule = self.schedule._replace(log_peak=self.schedule.log_peak + math.log(factor))

    def restart(self) -> None:
        """Forgets the last trial, when the next cannot be compared with it."""
        self._last_move = 0.0


class Validation:
    """Tries a candidate, and corrects it until it passes. `report` gets the fraction done.

    A trial returns a plan, and its error over the most that would pass. Each sweep gets seeds of
    its own, and all of them together take at most twice the budget.
    """

    def __init__(
        self,
        model: LocalModel,
        candidate: Candidate,
        tolerance: float,
        effort: float,
        report: Callable[[float], None],
    ) -> None:
        self._model, self._candidate, self._tolerance = model, candidate, tolerance
        self._constants, self._problem = model.constants, model.constants.problem
        self._sampler = candidate.sampling.build(model.constants, candidate.batch_size)
        self._secant = Secant(candidate.surrogate, candidate.schedule, tolerance)
        self._effort, self._spent, self._next_seed = effort, 0.0, _FIRST_SEED
        self._report, self._finished = report, 0

    def plan(self) -> Plan | None:
        """The shortest plan that passed, the surrogate's if trials cost too much, or else None."""
        if curves := self._exact_curves():
            self._secant.correct(1.02)  # A slight excess costs nothing, and saves a second trial.
            if plan := self._shortest(functools.partial(self._exact_trial, curves), 0.92):
                return plan
        try:
            return self._shortest(functools.partial(self._measured_trial, self._tune()), 0.85)
        except _OverBudget:
            return self._plan_with_surrogate_forecast("too long to confirm", self._tolerance)

    def _shortest(
        self, trial: Callable[[], tuple[Plan, float]], close_enough: float
    ) -> Plan | None:
        passed: list[Plan] = []
        for count in range(_MAX_TRIALS):
            try:
                plan, ratio = trial()
            except _OverBudget:
                if not passed:
                    raise
                break
            if ratio <= 1:
                passed.append(plan)
            if close_enough <= ratio <= 1 or (passed and count >= 2):
                break
            self._secant.correct(ratio / math.sqrt(close_enough))
        return min(passed, key=lambda plan: plan.steps, default=None)

    def _exact_curves(self) -> Curves | None:
        """None unless the exact dynamics are those of the runs, and affordable."""
        model, schedule = self._model, self._secant.schedule
        if not (isinstance(model, EigenModel) and exact.applies_to(self._problem)):
            return None
        curves = Curves(Dynamics.of(model.expansion, self._sampler))
        operations = curves.operations(schedule.steps, is_constant=schedule.is_constant)
        is_faithful = self._candidate.rounding <= HARMLESS_SHARE
        return curves if is_faithful and operations <= self._effort * _EXACT_BUDGET else None

    def _exact_trial(self, curves: Curves) -> tuple[Plan, float]:
        rate, steps = self._secant.schedule.learning_rate, self._secant.schedule.steps
        at = _evenly_spaced(steps, 100 * FORECAST_POINTS)
        errors = curves.at(at, exact.rates_of(rate, steps) if callable(rate) else rate)
        errors /= errors[0]
        self._advance(1.0)
        last = int(np.argmax(errors <= self._tolerance)) or len(at) - 1
        kept = _evenly_spaced(last, FORECAST_POINTS)
        plan = self._plan("exact", int(at[last]), errors[last], Forecast(at[kept], errors[kept]))
        return plan, float(errors.min()) / self._tolerance

    def _tune(self) -> int:
        """Scales the step sizes, since the curvature far from the optimum can be very different.

        Returns the number of seeds that the measured trials will need.
        """
        secant, wanted = self._secant, _MAX_SEEDS
        seeds = self._affordable_seeds(_TUNING_SEEDS, share=1 / (6 * len(_RATE_FACTORS)))
        for _ in range(_MAX_TRIALS):
            errors = self._sweep(_RATE_FACTORS, seeds)
            means = errors.mean(axis=-1)
            best = int(np.argmin(means))
            if means[best] >= 1:
                secant.scale_rates(_RATE_FACTORS[0] ** 2)
                secant.restart()
                continue
            secant.scale_rates(_RATE_FACTORS[best])
            secant.correct(means[best] / (0.93 * self._tolerance))
            is_at_edge = best in (0, len(means) - 1) and means[best] < 0.85 * np.sort(means)[1]
            if is_at_edge:
                secant.restart()
            elif 0.6 < means[best] / self._tolerance < 1.6 or secant.schedule.steps == 1:
                spread = errors[best].std() / (means[best] or 1)
                wanted = np.clip((2 * spread / _MARGIN) ** 2, _MIN_SEEDS, _MAX_SEEDS)
                break
        secant.restart()
        return self._affordable_seeds(wanted, share=1 / 2)

    def _measured_trial(self, seeds: int) -> tuple[Plan, float]:
        (errors,) = self._sweep(np.ones(1), seeds)
        mean = float(errors.mean())
        upper = mean + float(margin(errors)) if seeds > 1 and mean < np.inf else mean
        ratio = max(mean, upper / (1 + _MARGIN)) / self._tolerance
        return self._plan_with_surrogate_forecast("measured", mean), ratio

    def _sweep(self, factors: np.ndarray, seeds: int) -> np.ndarray:
        """The final relative errors, by factor of the step sizes and by seed."""
        per_run, budget = self._operations(), self._effort * _SWEEP_BUDGET
        self._spent += len(factors) * seeds * per_run
        fewest_runs = _TUNING_SEEDS if seeds > 1 else len(factors)
        if fewest_runs * per_run > budget or self._spent > 2 * budget:
            raise _OverBudget
        rate = self._secant.schedule.learning_rate
        self._next_seed += seeds
        result = sweeping.sweep(
            self._problem,
            sampler=self._sampler,
            learning_rate=(factors if callable(rate) else factors * rate).tolist(),
            schedule=(lambda steps: rate) if callable(rate) else None,
            steps=self._secant.schedule.steps,
            seeds=range(self._next_seed - seeds, self._next_seed),
            records=1,
            metrics=["squared_distance"],
            keep_params=False,
            progress=self._advance,
            dtype=default_float(),
        )
        return result["squared_distance"].values[..., -1] / self._constants.initial_squared_distance

    def _affordable_seeds(self, wanted: float, share: float) -> int:
        """As many as are wanted and fit in a share of the budget. Powers of 2 reuse programs."""
        is_full = self._sampler.batch_size == self._problem.n
        if is_full and not starts.is_function(self._problem.init):
            return 1
        affordable = share * self._effort * _SWEEP_BUDGET / self._operations()
        return 2 ** int(math.log2(max(min(affordable, wanted), 2)))

    def _operations(self) -> float:
        """Roughly the multiplications in one run."""
        problem, size = self._problem, flatten(self._constants.optimum).size
        per_row = max(size, sum(x.size for x in jax.tree.leaves(problem.examples)) / problem.n)
        if isinstance(problem, LinearProblem) and isinstance(problem.X, SparseMatrix):
            per_row = size * min(4 * problem.X.values.size / math.prod(problem.X.shape), 1)
        per_step = self._sampler.capacity * (per_row + _ROW_OVERHEAD) + size
        return self._secant.schedule.steps * per_step

    def _plan_with_surrogate_forecast(self, status: Status, error: float) -> Plan:
        surrogate, schedule = self._candidate.surrogate, self._secant.schedule
        # The surrogate does not hold above its largest step size, so larger ones count as that.
        log_peak = min(schedule.log_peak, math.log(surrogate.largest_rate))
        schedule = schedule._replace(log_steps=math.log(schedule.steps), log_peak=log_peak)
        ends = np.append(0, np.cumsum(schedule.stages()[0]))
        at = np.unique(ends.round().astype(np.int64))
        errors = np.exp(np.interp(at, ends, np.append(0, np.log(surrogate.errors(schedule)))))
        return self._plan(status, schedule.steps, error, Forecast(at, errors))

    def _plan(self, status: Status, steps: int, error: float, forecast: Forecast) -> Plan:
        rate, sampling = self._secant.schedule.learning_rate, self._candidate.sampling
        return Plan(
            self._sampler, rate, steps, self._tolerance, status, float(error), forecast, sampling
        )

    def _advance(self, done: float) -> None:
        """The number of trials is not known, so each covers a share of what is left of the bar."""
        self._report(1 - 0.7 ** (self._finished + min(done, 0.999)))
        self._finished += done >= 1


def _evenly_spaced(last: int, most: int) -> np.ndarray:
    """Whole numbers from 0 to `last`: all of them, or 0 and `most` others."""
    return np.linspace(0, last, min(last, most) + 1).round().astype(np.int64)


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
class Measurer:
    """One method on one problem. `arguments` are those of `sj.sweep`."""

    problem: Problem
    arguments: dict[str, Any]
    tolerance: float

    def measure(self, steps: int, **settings: Any) -> Measured:
        """A sweep of this length."""
        fixed = {"metrics": ["squared_distance"], "keep_params": False, "spacing": "log"}
        given = {**self.arguments, "steps": steps, "records": _RECORDS, **fixed, **settings}
        return Measured(sweeping.sweep(self.problem, **given), self.tolerance)

    def until_crossing(self, first: int, most: int, **settings: Any) -> Measured:
        """Ever longer runs from `first` steps on, until one reaches the tolerance or `most`."""
        most = min(most, MAX_STEPS)
        while True:
            measured = self.measure(min(first, most), **settings)
            if first >= most or measured.crossing or measured.result["diverged"].any():
                return measured
            first *= 4

    def seconds_per_step(self, most: int) -> float:
        """The time of a compiled step of all the seeds, from runs of at most `most` steps."""
        steps = min(_RECORDS, most)
        self.measure(steps, progress=False)
        while True:
            began = time.perf_counter()
            self.measure(steps, progress=False)
            seconds = time.perf_counter() - began
            if seconds >= 0.25 or steps >= most:  # Long enough to dwarf a sweep's overhead.
                return seconds / steps
            steps = min(4 * steps, most)
