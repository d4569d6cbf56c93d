"""A surrogate for SGD that is cheap enough to search, and two ways to fit it to a problem.

Near the optimum, the error splits into modes, one for each eigenvector of the Hessian. The
surrogate follows each mode's mean square and drops their correlations: it is the diagonal of the
recursion in `exact.dynamics`. The gradient variance that the errors cause is summed over the modes,
and then shared out among them in fixed proportions.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize
from jax.flatten_util import ravel_pytree

from sgdjax import solving, theory
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree
from sgdjax.exact import expansion
from sgdjax.exact.dynamics import Dynamics
from sgdjax.planning.schedules import ScheduleParams
from sgdjax.samplers import Sampler
from sgdjax.theory.base import flatten
from sgdjax.theory.spectrum import largest_eigenvalue

MAX_STEPS = 2 * 10**9
_MAX_MODES = 48
#: Gradient descent diverges from 2 / L on.
_NEARLY_TWO = 1.98
#: Bounds on a schedule's hold, fall and taper, and the values that its search starts from.
_SHAPE_BOUNDS = ((0, 0.95), (0, 16), (0, 0.98))
_FIRST_SHAPES = ((0.1, 0.3, 0.9), (0.02, 3, 0.5))
_FINITE_DIFFERENCE = 1e-5
#: The largest n d^2 for `EigenModel`, which pays that for each sampling that is searched.
_MAX_PASS_OPERATIONS = 5e9
_LANCZOS_STEPS = 64
#: With few parameters, one random vector says too little of the noise.
_PROBES, _FEW_PARAMETERS = 6, 5000


@dataclasses.dataclass(frozen=True)
class Surrogate:
    """Each array has an entry for each mode. Errors and noise are relative to the starting error.

    Attributes:
        curvatures: Eigenvalues of the Hessian.
        start: The squared error at step 0.
        noise: The variance of a batch's gradient at the optimum.
        variance_caused: The gradient's total variance that a unit of squared error here causes.
        variance_share: The share of that variance that lies along this mode.
        smoothness: The largest curvature.
        excess_smoothness: By how much sampling raises the expected smoothness.
    """

    curvatures: np.ndarray
    start: np.ndarray
    noise: np.ndarray
    variance_caused: np.ndarray
    variance_share: np.ndarray
    smoothness: float
    excess_smoothness: float

    def pooled(self) -> Self:
        """With modes of nearly the same curvature joined."""
        logs = np.log(self.curvatures)
        _, pools = np.unique(
            np.round((logs - logs.min()) * (_MAX_MODES - 1) / max(np.ptp(logs), 1)),
            return_inverse=True,
        )
        total: Any = functools.partial(np.bincount, pools)
        means = {
            name: total(getattr(self, name)) / total() for name in ("curvatures", "variance_caused")
        }
        sums = {name: total(getattr(self, name)) for name in ("start", "noise", "variance_share")}
        return dataclasses.replace(self, **means, **sums)

    def scaled(self, variance: float) -> Self:
        """For a batch whose gradient has this many times the variance."""
        names = "noise", "variance_caused", "excess_smoothness"
        return dataclasses.replace(self, **{name: variance * getattr(self, name) for name in names})

    @property
    def largest_rate(self) -> float:
        """A step size that is stable even at twice the variance, so that no rare run blows up."""
        return 1 / (self.smoothness / _NEARLY_TWO + self.excess_smoothness)

    def errors(self, schedule: ScheduleParams) -> np.ndarray:
        """The error after each of the schedule's stages."""
        lengths, rates, contraction, decay, memory = self._stages(schedule, self.curvatures)
        noise_gain = rates**2 * memory
        # The added variance follows the stage's mean error, which it raises in turn.
        feedback = self.variance_caused * rates**2 * (1 - memory / lengths) / contraction
        damping = 1 - feedback @ self.variance_share
        from_start, from_noise = self.variance_caused * memory / lengths, feedback @ self.noise
        state, states = self.start, np.empty_like(decay)
        for stage in range(len(states)):
            added = (np.vecdot(from_start[stage], state) + from_noise[stage]) / damping[stage]
            state = decay[stage] * state
            state += noise_gain[stage] * (self.noise + added[..., None] * self.variance_share)
            states[stage] = state
        return np.maximum(states.sum(axis=-1), np.finfo(float).tiny)

    def time_constant(self, schedule: ScheduleParams) -> float:
        """For how many steps a constant bias in the updates adds up, along the slowest mode."""
        *_, decay, memory = self._stages(schedule, self.curvatures.min(keepdims=True) / 2)
        total = 0.0
        for kept, added in zip(decay.ravel(), memory.ravel(), strict=True):
            total = kept * total + added
        return total

    def shortest(
        self, target: float, shape: tuple[float, ...] | None = None
    ) -> ScheduleParams | None:
        """The shortest schedule that ends at the target, if any does, of one shape or any."""
        top, longest = math.log(self.largest_rate), math.log(MAX_STEPS)
        # A coarse grid of lengths, peaks and shapes, short lengths first, gives a start to refine.
        shapes = _FIRST_SHAPES if shape is None else [shape]
        peaks = top - np.arange(0, 18, 1.2)
        for log_steps in np.array_split(np.linspace(0, longest, 16), 4):
            grid = np.array([(k, p, *s) for k, p, s in itertools.product(log_steps, peaks, shapes)])
            errors = self.errors(ScheduleParams(*grid.T))[-1]
            if np.any(errors <= target):
                # Of those at the target, the shortest; and of those, the one of least error.
                first = grid[np.lexsort((errors, grid[:, 0], errors > target))[0]]
                bounds = [(0, longest), (top - 30, top), *(() if shape else _SHAPE_BOUNDS)]
                return self._refined(first, bounds, target)
        return None

    def _refined(self, first: np.ndarray, bounds: list, target: float) -> ScheduleParams:
        """Shortens the schedule by SLSQP. Only the leading values, which have bounds, vary."""
        free = len(bounds)
        best, fixed = first[:free], first[free:].tolist()

        @functools.lru_cache(maxsize=1)
        def slack(*point: float) -> tuple[float, np.ndarray]:
            nonlocal best
            nearby = point + _FINITE_DIFFERENCE * np.eye(free + 1, free, -1)
            here, *there = np.log(target / self.errors(ScheduleParams(*nearby.T, *fixed))[-1])
            if here > -1e-3 and point[0] <= best[0]:
                best = np.array(point)
            return here, (np.array(there) - here) / _FINITE_DIFFERENCE

        scipy.optimize.minimize(
            lambda point: (point[0], np.eye(free)[0]),
            best,
            jac=True,
            method="SLSQP",
            bounds=bounds,
            constraints={
                "type": "ineq",
                "fun": lambda point: slack(*point)[0],
                "jac": lambda point: slack(*point)[1],
            },
            options={"ftol": 1e-4, "maxiter": 60},
        )
        return ScheduleParams(*best.tolist(), *fixed)

    @staticmethod
    def _stages(schedule: ScheduleParams, curvatures: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each stage's length and step size, and three factors for each stage and mode.

        They are the share of the squared error that one step removes, the share that the whole
        stage leaves, and the sum of the shares that are left after 0, 1, 2, ... of its steps.
        """
        lengths, rates = (array[..., None] for array in schedule.stages())
        lengths = np.maximum(lengths, 1e-9)
        contraction = np.clip(rates * curvatures * (2 - rates * curvatures), 1e-30, 1 - 1e-12)
        logs = lengths * np.log1p(-contraction)
        return lengths, rates, contraction, np.exp(logs), -np.expm1(logs) / contraction


class LocalModel(abc.ABC):
    """The quadratic that a problem resembles at its optimum."""

    def __init__(self, constants: theory.Constants) -> None:
        self.constants = constants

    @abc.abstractmethod
    def surrogate(self, sampler: Sampler) -> Surrogate:
        """The surrogate of SGD with a sampler that draws rows, not groups of them."""


class EigenModel(LocalModel):
    """Fitted from all the eigenvectors of the Hessian."""

    @cached_property
    def expansion(self) -> expansion.Expansion:
        return expansion.expand(self.constants)

    def surrogate(self, sampler: Sampler) -> Surrogate:
        dynamics, curvatures = Dynamics.of(self.expansion, sampler), self.expansion.curvatures
        start, squares = np.diag(self.expansion.start)[:-1], dynamics.terms.squares()
        of_mean = np.diag(np.square(curvatures))
        coupling = squares[:, :-1] + (dynamics.mean_weight - 1) * of_mean
        variance_caused = np.maximum(coupling.sum(axis=0), 0)
        variance = dynamics.adjoint_second_order(np.eye(dynamics.size))[:-1, :-1] - of_mean
        excess = largest_eigenvalue(variance / np.sqrt(np.outer(curvatures, curvatures)))
        return Surrogate(
            curvatures,
            start=start / start.sum(),
            noise=np.maximum(squares[:, -1], 0) / start.sum(),
            variance_caused=variance_caused,
            variance_share=variance_caused / (variance_caused.sum() or 1),
            smoothness=curvatures.max(),
            excess_smoothness=max(excess, 0),
        ).pooled()


class LanczosModel(LocalModel):
    """Fitted from Hessian-vector products, by the spectra of the first error and of the noise."""

    def surrogate(self, sampler: Sampler) -> Surrogate:
        moments, random = sampler.second_moments(), np.random.default_rng(0)
        count = _PROBES if len(self._error) <= _FEW_PARAMETERS else 1
        # With these as the rows' weights, a gradient has the covariance of a batch's.
        signs = random.choice([-1.0, 1.0], (count, sampler.n)) * np.sqrt(moments.weights)
        draws = [self._products(weights, self._error) for weights in signs]
        mean = self._curvature_times(self._error)
        added = np.mean([product @ product for _, product in draws])
        excess = max(added + (moments.mean_weight - 1) * mean @ mean, 0) / (self._error @ mean)

        spectra = [self._error_spectrum, *(_spectrum(self._curvature_times, g) for g, _ in draws)]
        curvatures, masses = map(np.concatenate, zip(*spectra, strict=True))
        curvatures = np.maximum(curvatures, 1e-7 * curvatures.max())
        is_start = np.arange(len(masses)) < len(self._error_spectrum[0])
        noise = ~is_start * masses / (count * self.constants.initial_squared_distance)
        variance_share = noise if noise.any() else curvatures
        return Surrogate(
            curvatures,
            start=is_start * masses / masses[is_start].sum(),
            noise=noise,
            variance_caused=excess * curvatures,
            variance_share=variance_share / variance_share.sum(),
            smoothness=curvatures.max(),
            excess_smoothness=excess,
        ).pooled()

    @cached_property
    def _error(self) -> np.ndarray:
        return flatten(solving.start_of(self.constants.problem)) - flatten(self.constants.optimum)

    @cached_property
    def _error_spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        return _spectrum(self._curvature_times, self._error)

    def _curvature_times(self, vector: np.ndarray) -> np.ndarray:
        return self._products(np.full(self.constants.n, 1 / self.constants.n), vector)[1]

    def _products(self, weights: np.ndarray, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gradient, product = self._program(self.constants.optimum, weights, vector)
        return np.asarray(gradient, np.float64), np.asarray(product, np.float64)

    @cached_property
    def _program(self) -> Callable[..., Any]:
        return solving.bound_to(self.constants.problem.on_device(), _gradient_and_hvp)


def local_model(constants: theory.Constants) -> LocalModel:
    """The better model of those that the problem's kind and size allow."""
    operations = constants.n * flatten(constants.optimum).size ** 2
    is_small = expansion.can_expand(constants.problem) and operations <= _MAX_PASS_OPERATIONS
    return EigenModel(constants) if is_small else LanczosModel(constants)


def _gradient_and_hvp(problem: Any, params: PyTree, weights: Any, vector: Any) -> Any:
    """The gradient and a Hessian-vector product of a weighted sum of the examples' objectives."""
    flat, unflatten = ravel_pytree(params)
    key = jax.random.key(0)
    _, state = problem.initial(key)

    def objective(flat: jax.Array) -> jax.Array:
        at = unflatten(flat)
        losses, _ = problem.losses(at, state, problem.examples, key, False)
        return weights @ losses + jnp.sum(weights) * problem.regularizer(at)

    with full_precision():
        return jax.jvp(jax.grad(objective), (flat,), (vector,))


def _spectrum(
    times: Callable[[np.ndarray], np.ndarray], vector: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues, and the part of the vector's squared norm near each: Lanczos quadrature."""
    norm = np.linalg.norm(vector)
    if norm == 0:
        return np.zeros(0), np.zeros(0)
    diagonal, off_diagonal, last, now = [], [0.0], np.zeros_like(vector), vector / norm
    for _ in range(_LANCZOS_STEPS):
        following = times(now) - off_diagonal[-1] * last
        diagonal.append(following @ now)
        following -= diagonal[-1] * now
        off_diagonal.append(float(np.linalg.norm(following)))
        if off_diagonal[-1] <= 1e-6 * np.max(np.abs(diagonal)):
            break
        last, now = now, following / off_diagonal[-1]
    values, vectors = scipy.linalg.eigh_tridiagonal(diagonal, off_diagonal[1:-1])
    return values, np.square(norm * vectors[0])
