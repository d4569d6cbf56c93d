"""What a plan is, the float that it needs, and the plan that the theorems give."""

import contextlib
import dataclasses
import math
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from sgdjax import estimators, samplers, theory
from sgdjax._arguments import number
from sgdjax._text import counted
from sgdjax.planning.schedules import DecaySchedule
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler
from sgdjax.theory.base import flatten

Status: TypeAlias = Literal["proved", "exact", "measured", "too long to confirm"]
FORECAST_POINTS = 100
#: The share of the tolerance that rounding can take unnoticed.
HARMLESS_SHARE = 0.02

_IMPORTS = "import jax\nimport jax.numpy as jnp\nimport optax\nimport sgdjax as sj\n\n"
_FLOAT64 = 'jax.config.update("jax_enable_x64", True)\n\n'
_DECAY = """\
def learning_rate(count):
    t = jnp.maximum(count - {0.hold}, 0)
    return {0.peak} * (1 - {0.taper} * jnp.minimum(t / {0.span}, 1)) / (1 + {0.slope} * t)
"""
_LOOP = """
optimizer = optax.sgd(learning_rate)
{sampler}
steps = {steps:_}

@jax.jit
def train(problem, sampler, key):
    def objective(params, batch):
        losses, _ = problem.losses(params, None, problem.take(batch.indices), key, True)
        return batch.weights @ losses + batch.weights.sum() * problem.regularizer(params)

    def step(count, carry):
        params, state = carry
        grad = jax.grad(objective)(params, sampler.draw(key, count))
        updates, state = optimizer.update(grad, state)
        return optax.apply_updates(params, updates), state

    params, _ = problem.initial(key)
    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))[0]

params = train(problem.on_device(), sampler, jax.random.key(0))
"""


class Sampling(NamedTuple):
    """The name of a factory in `sj.samplers`, and any arguments of `sj.theory.importance`."""

    factory: str = "nice"
    by: str | None = None
    mix: float = 0.5

    def build(self, constants: theory.Constants, batch_size: int) -> Sampler:
        factory = getattr(samplers, self.factory)
        if self.by is None:
            return factory(constants.n, batch_size)
        scores = theory.importance(constants, by=self.by, mix=self.mix)
        return factory(constants.n, batch_size, importance=scores)

    def code(self, batch_size: int) -> str:
        """Python that does what `build` does."""
        call = f"sampler = sj.samplers.{self.factory}(problem.n, {batch_size}"
        if self.by is None:
            return f"{call})"
        chosen = f'sj.theory.constants(problem), by="{self.by}", mix={self.mix}'
        return f"scores = sj.theory.importance({chosen})\n{call}, importance=scores)"

    def __str__(self) -> str:
        by = "smoothness and noise" if self.by == "both" else self.by
        return f"{self.factory} by {by}" if by else self.factory


class Forecast(NamedTuple):
    """The relative error, `E|x - x*|^2 / |x0 - x*|^2`, that is expected at some steps."""

    steps: np.ndarray
    errors: np.ndarray


def default_float() -> str:
    """JAX's present default: "float32" or "float64"."""
    return jax.dtypes.canonicalize_dtype(float).name


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Settings with which SGD reaches `E|x - x*|^2 <= tolerance * |x0 - x*|^2`.

    Attributes:
        sampler: A built sampler.
        learning_rate: A number or a schedule.
        steps: The length of the run.
        tolerance: What was asked for.
        status: How that is known. "proved": by a convergence theorem. "exact": by the exact
            dynamics of a quadratic. "measured": by runs on seeds that had no part in the tuning.
            "too long to confirm": by an approximate model alone.
        error: `E|x - x*|^2 / |x0 - x*|^2` at the end, known in the same way.
        forecast: The same along the run: the bound, the exact curve, or else the model's.
        sampling: How the sampler was built.
        seconds: The expected time of one run, if time was minimised.
        dtype: The float to run in: JAX's default, or "float64" if float32 steps would round away.
        estimator: The gradient estimator, if `recipe` was given one.
        estimator_work: That estimator's own count of its gradient evaluations.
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
    dtype: str = dataclasses.field(default_factory=default_float)
    estimator: estimators.Estimator | None = None
    estimator_work: int | None = None

    @property
    def batch_size(self) -> int:
        """The expected number of rows in a batch."""
        return self.sampler.batch_size

    @property
    def work(self) -> int:
        """The expected number of gradient evaluations."""
        return self.estimator_work or self.batch_size * self.steps

    @property
    def arguments(self) -> dict[str, Any]:
        """For `sj.sweep(problem, **plan.arguments, seeds=...)`."""
        names = "sampler", "batch_size", "learning_rate", "steps", "estimator"
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        return given | ({"dtype": self.dtype} if self.dtype == "float64" else {})

    @property
    def code(self) -> str:
        """Python that runs the plan with Optax, given `problem`."""
        if self.estimator is not None:
            raise ValueError("Only plain SGD has Optax code. Pass plan.arguments to sj.sweep.")
        header = _IMPORTS + _FLOAT64 * (self.dtype == "float64")
        rate = _DECAY if callable(self.learning_rate) else "learning_rate = {0}\n"
        loop = _LOOP.format(sampler=self.sampling.code(self.batch_size), steps=self.steps)
        return header + rate.format(self.learning_rate) + loop

    @property
    def step_size_text(self) -> str:
        """The step size, or a schedule's first and last, to three digits."""
        rate = self.learning_rate
        if callable(rate):
            return f"{rate.peak:.3g} to {float(rate(float(self.steps - 1))):.3g}"
        return f"{rate:.3g}"

    def __repr__(self) -> str:
        return (
            f"<Plan: {counted(self.steps, 'step')} at batch size {self.batch_size:,}, "
            f"{self.sampling}, step size {self.step_size_text}; "
            f"error {self.error:.3g}, {self.status}>"
        )


def recipe(
    problem: Problem | theory.Constants,
    tolerance: float = 1e-3,
    *,
    estimator: estimators.Estimator | None = None,
) -> Plan:
    """The plan that the theory proves: uniform batches of the optimal size, and a safe step size.

    For plain SGD that is Theorem 3.1 of Gower et al., "SGD: General Analysis and Improved Rates"
    (2019). The steps are those of the bound, and runs tend to reach the tolerance well before.

    Args:
        problem: A problem, or its `sj.theory.constants`.
        tolerance: The target for `E|x - x*|^2 / |x0 - x*|^2`.
        estimator: One with a theorem of its own, such as `sj.estimators.saga()`.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1, 0], [0, 2], [1, 1], [3, -1]], [1, -1, 2, 0], l2=0.1)
        >>> sj.planning.recipe(problem, 1e-3).work
        132
    """
    tolerance = checked_tolerance(tolerance)
    constants = problem if isinstance(problem, theory.Constants) else theory.constants(problem)
    if not (estimator is None or isinstance(estimator, estimators.Estimator)):
        raise ValueError(
            f"estimator must be a built one, such as sj.estimators.saga(), but got {estimator!r}."
        )
    theorem = estimator or estimators.minibatch()
    size = theorem.optimal_batch_size(constants, samplers.nice, tolerance)
    sampler = samplers.nice(constants.n, size)
    given = constants, sampler, tolerance
    rate, steps = theorem.step_size(*given), theorem.iterations(*given)
    if estimator is None:
        at = np.unique(np.linspace(0, float(steps), FORECAST_POINTS + 1).round())
        errors = theory.bound(constants, sampler, rate, at) / constants.initial_squared_distance
    else:
        at, errors = np.array([float(steps)]), np.array([tolerance])
    dtype = default_float()
    with contextlib.suppress(ValueError):  # Constants that the user gave may lack the optimum.
        dtype = needed_float(constants, tolerance, time_constant=steps / math.log(2 / tolerance))
    return Plan(
        *(sampler, rate, steps, tolerance, "proved", float(errors[-1]), Forecast(at, errors)),
        Sampling(),
        dtype=dtype,
        estimator=estimator,
        estimator_work=None if estimator is None else math.ceil(estimator.work(*given)),
    )


def checked_tolerance(tolerance: float) -> float:
    """The tolerance as a number between 0 and 1."""
    tolerance = number("tolerance", tolerance)
    if tolerance >= 1:
        raise ValueError(
            f"tolerance is a share of the starting error, so {tolerance:g} is met before the first "
            "step. Use one below 1, such as 1e-3."
        )
    return tolerance


def rounding_share(
    constants: theory.Constants, tolerance: float, time_constant: float, dtype: str = "float64"
) -> float:
    """The share of the tolerance that the rounding of the parameters may take.

    An update that rounds away in one step tends to do so in the next, so the errors add up as a
    bias. They do so for `time_constant` steps, after which SGD has forgotten the earliest.
    """
    per_step = float(np.finfo(dtype).eps) / 4 * np.linalg.norm(flatten(constants.optimum))
    return float((per_step * time_constant) ** 2 / (tolerance * constants.initial_squared_distance))


def needed_float(constants: theory.Constants, tolerance: float, time_constant: float) -> str:
    """JAX's default float if its rounding is harmless, and otherwise float64."""
    share = rounding_share(constants, tolerance, time_constant, default_float())
    return default_float() if share <= HARMLESS_SHARE else "float64"
