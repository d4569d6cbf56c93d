"""From the model's favourite to a plan that is known to work, exactly or by measurement."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sgdjax.exact import expansion
from sgdjax.exact.api import rates_of
from sgdjax.exact.curves import Curves
from sgdjax.exact.dynamics import Dynamics
from sgdjax.planning.aiming import Aim
from sgdjax.planning.local import Expanded, LocalModel
from sgdjax.planning.plans import FORECAST_POINTS, Forecast, Plan, Status
from sgdjax.planning.rounding import HARMLESS_SHARE
from sgdjax.planning.search import Candidate
from sgdjax.planning.trials import TooLong, Trials
from sgdjax.results.intervals import margin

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

    def _tune(self, trials: Trials) -> int:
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

    def _measured_trial(self, trials: Trials, seeds: int) -> _Outcome:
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
