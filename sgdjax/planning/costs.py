"""What a plan minimises."""

from typing import Any, NamedTuple

from sgdjax import samplers, sweeping
from sgdjax.problems import Problem

_LARGEST_TIMED = 512


class StepCost(NamedTuple):
    """The cost of a step with b examples: `per_step + per_example * b`."""

    per_step: float
    per_example: float

    def of(self, batch_size: float, steps: float) -> float:
        """The cost of a run."""
        return steps * (self.per_step + self.per_example * batch_size)


GRADIENT_EVALUATIONS = StepCost(0.0, 1.0)


def step_cost(problem: Problem, sampler: Any = samplers.nice) -> StepCost:
    """Measures the seconds that one compiled run of SGD takes on this device.

    Args:
        problem: What to minimise.
        sampler: A factory, which is timed with one example and with up to 512.
    """
    sizes = sorted({1, min(problem.n, _LARGEST_TIMED)})
    given = {"sampler": sampler, "learning_rate": 1e-20, "metrics": ["loss"]}
    seconds = sweeping.seconds_per_step(problem, batch_size=sizes, **given).values.tolist()
    per_example = max(seconds[-1] - seconds[0], 0) / max(sizes[-1] - 1, 1)
    return StepCost(max(seconds[0] - per_example, 0), per_example)
