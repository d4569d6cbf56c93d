"""What a plan is, and the plan that the theorems give."""

import dataclasses
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from sgdjax import samplers, theory
from sgdjax._arguments import number
from sgdjax._text import counted
from sgdjax.planning import snippets
from sgdjax.planning.sampling import Sampling
from sgdjax.planning.schedules import DecaySchedule
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler

Status: TypeAlias = Literal["proved", "exact", "measured", "too long to confirm"]
FORECAST_POINTS = 100


class Forecast(NamedTuple):
    """The mean squared distance over the start's that is expected at some steps."""

    steps: np.ndarray
    errors: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Settings with which plain SGD reaches `E|x - x*|^2 <= tolerance * |x0 - x*|^2`.

    Attributes:
        sampler: A built sampler.
        learning_rate: A number or a schedule.
        steps: The length of the run.
        tolerance: What was asked for.
        status: How that is known. "proved": by Theorem 3.1. "exact": by the exact dynamics of a
            quadratic. "measured": by runs on seeds that had no part in the tuning. "too long to
            confirm": by an approximate model alone.
        error: The mean squared distance at the end over the start's, known in the same way.
        forecast: The same along the run: the bound, the exact curve, or else the model's.
        sampling: How the sampler was built.
        seconds: The expected time of one run, if time was minimised.
    """

    sampler: Sampler
    learning_rate: float | DecaySchedule
    steps: int
    tolerance: float
    status: Status
    error: float
    forecast: Forecast
    sampling: Sampling
    seconds: float | None = None

    @property
    def batch_size(self) -> int:
        return self.sampler.batch_size

    @property
    def work(self) -> int:
        """The expected number of gradient evaluations."""
        return self.batch_size * self.steps

    @property
    def arguments(self) -> dict[str, Any]:
        """For `sj.sweep(problem, **plan.arguments, seeds=...)`."""
        names = "sampler", "batch_size", "learning_rate", "steps"
        return {name: getattr(self, name) for name in names}

    @property
    def code(self) -> str:
        """Python that runs the plan with Optax, given `problem`."""
        return snippets.optax_loop(self.sampling, self.batch_size, self.learning_rate, self.steps)

    def __repr__(self) -> str:
        return (
            f"<Plan: {counted(self.steps, 'step')} at batch size {self.batch_size:,}, "
            f"{self.sampling}, step size {snippets.in_brief(self.learning_rate, self.steps)}; "
            f"error {self.error:.3g}, {self.status}>"
        )


def recipe(problem: Problem | theory.Constants, tolerance: float = 1e-3) -> Plan:
    """The plan of Gower et al.: uniform batches of the optimal size, and Theorem 3.1's step size.

    Its steps are those of the bound, and runs tend to reach the tolerance well before their end.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1, 0], [0, 2], [1, 1], [3, -1]], [1, -1, 2, 0], l2=0.1)
        >>> sj.planning.recipe(problem, 1e-3).work
        132
    """
    tolerance = checked_tolerance(tolerance)
    constants = problem if isinstance(problem, theory.Constants) else theory.constants(problem)
    size = theory.optimal_batch_size(constants, samplers.nice, tolerance)
    sampler = samplers.nice(constants.n, size)
    rate = theory.step_size(constants, sampler, tolerance)
    steps = theory.iterations(constants, sampler, tolerance)
    at = np.unique(np.linspace(0, float(steps), FORECAST_POINTS + 1).round())
    errors = theory.bound(constants, sampler, rate, at) / constants.initial_squared_distance
    forecast = Forecast(at, errors)
    return Plan(sampler, rate, steps, tolerance, "proved", float(errors[-1]), forecast, Sampling())


def checked_tolerance(tolerance: float) -> float:
    tolerance = number("tolerance", tolerance)
    if tolerance >= 1:
        raise ValueError(
            f"tolerance is a share of the starting error, so {tolerance:g} is met before the first "
            "step. Use one below 1, such as 1e-3."
        )
    return tolerance
