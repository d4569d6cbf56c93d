"""Plans and variance-reduced methods in one form, for setting side by side."""

from typing import Any, NamedTuple, Self

import numpy as np

from sgdjax import samplers, theory
from sgdjax.estimators import Estimator
from sgdjax.planning.plans import Plan, Status


class Rival(NamedTuple):
    """A method with its predicted work. `arguments` are those of `sj.sweep`, less the length.

    `forecast` holds gradient evaluations, and the errors that are predicted after them.
    """

    arguments: dict[str, Any]
    steps: int
    work: float
    status: Status
    forecast: tuple[np.ndarray, np.ndarray]

    @classmethod
    def of_plan(cls, plan: Plan) -> Self:
        arguments = {"sampler": plan.sampler, "learning_rate": plan.learning_rate}
        forecast = plan.forecast.steps * plan.batch_size, plan.forecast.errors
        return cls(arguments, plan.steps, plan.work, plan.status, forecast)

    @classmethod
    def of_estimator(
        cls, constants: theory.Constants, tolerance: float, estimator: Estimator
    ) -> Self:
        """At the estimator's own best batch size and safe step size."""
        size = estimator.optimal_batch_size(constants, samplers.nice, tolerance)
        given = constants, samplers.nice(constants.n, size), tolerance
        rate, work = estimator.step_size(*given), estimator.work(*given)
        arguments = {"sampler": given[1], "learning_rate": rate, "estimator": estimator}
        forecast = np.array([work]), np.array([tolerance])
        return cls(arguments, estimator.iterations(*given), work, "proved", forecast)

    @property
    def batch_size(self) -> int:
        return self.arguments["sampler"].batch_size

    @property
    def step_size(self) -> str:
        rate = self.arguments["learning_rate"]
        if callable(rate):
            return f"{rate.peak:.3g} to {float(rate(self.steps - 1)):.3g}"
        return f"{rate:.3g}"
