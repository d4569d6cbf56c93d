"""A problem's modes near its optimum: from its whole Hessian, or from products with it."""

import abc
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.flatten_util import ravel_pytree

from sgdjax import theory
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree
from sgdjax.exact import expansion
from sgdjax.exact.dynamics import Dynamics
from sgdjax.planning.modes import Modes
from sgdjax.samplers import Sampler
from sgdjax.theory.base import flatten
from sgdjax.theory.spectrum import largest_eigenvalue

#: The most n d^2 for which the search reads the whole Hessian, some dozens of times.
_MOST_PASS_OPERATIONS = 5e9
_LANCZOS_STEPS = 64
#: With few parameters, one random vector says too little of the noise.
_PROBES, _FEW_PARAMETERS = 6, 5000


class LocalModel(abc.ABC):
    """The quadratic that a problem resembles at its optimum."""

    def __init__(self, constants: theory.Constants) -> None:
        self.constants = constants

    @abc.abstractmethod
    def modes(self, sampler: Sampler) -> Modes:
        """The modes of SGD with a sampler that draws rows, not groups of them."""


class Expanded(LocalModel):
    """Has every eigenvector of the Hessian."""

    @cached_property
    def expansion(self) -> expansion.Expansion:
        return expansion.expand(self.constants)

    def modes(self, sampler: Sampler) -> Modes:
        dynamics, curvatures = Dynamics.of(self.expansion, sampler), self.expansion.curvatures
        start, squares = np.diag(self.expansion.start)[:-1], dynamics.terms.squares()
        of_mean = np.diag(np.square(curvatures))
        coupling = squares[:, :-1] + (dynamics.mean_weight - 1) * of_mean
        gain = np.maximum(coupling.sum(axis=0), 0)
        variance = dynamics.adjoint_kick(np.eye(dynamics.size))[:-1, :-1] - of_mean
        return Modes(
            curvatures,
            start=start / start.sum(),
            noise=np.maximum(squares[:, -1], 0) / start.sum(),
            gain=gain,
            share=gain / (gain.sum() or 1),
            smoothness=curvatures.max(),
            excess=max(largest_eigenvalue(variance / np.sqrt(np.outer(curvatures, curvatures))), 0),
        ).pooled()


class Probed(LocalModel):
    """Sees how the starting error and random draws of the noise spread over the curvatures."""

    def modes(self, sampler: Sampler) -> Modes:
        moments, random = sampler.second_moments(), np.random.default_rng(0)
        count = _PROBES if len(self._gap) <= _FEW_PARAMETERS else 1
        # With these as the rows' weights, a gradient has the covariance of a batch's.
        signs = random.choice([-1.0, 1.0], (count, sampler.n)) * np.sqrt(moments.weights)
        draws = [self._products(weights, self._gap) for weights in signs]
        mean = self._curvature_times(self._gap)
        added = np.mean([product @ product for _, product in draws])
        excess = max(added + (moments.mean_weight - 1) * mean @ mean, 0) / (self._gap @ mean)

        spectra = [self._gap_spectrum, *(_spectrum(self._curvature_times, g) for g, _ in draws)]
        curvatures, masses = map(np.concatenate, zip(*spectra, strict=True))
        curvatures = np.maximum(curvatures, 1e-7 * curvatures.max())
        is_start = np.arange(len(masses)) < len(self._gap_spectrum[0])
        noise = ~is_start * masses / (count * self.constants.initial_squared_distance)
        share = noise if noise.any() else curvatures
        return Modes(
            curvatures,
            start=is_start * masses / masses[is_start].sum(),
            noise=noise,
            gain=excess * curvatures,
            share=share / share.sum(),
            smoothness=curvatures.max(),
            excess=excess,
        ).pooled()

    @cached_property
    def _gap(self) -> np.ndarray:
        start, _ = self.constants.problem.initial(jax.random.key(0))
        return flatten(start) - flatten(self.constants.optimum)

    @cached_property
    def _gap_spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        return _spectrum(self._curvature_times, self._gap)

    def _curvature_times(self, vector: np.ndarray) -> np.ndarray:
        return self._products(np.full(self.constants.n, 1 / self.constants.n), vector)[1]

    def _products(self, weights: np.ndarray, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        problem, optimum = self.constants.problem.on_device(), self.constants.optimum
        gradient, product = _gradient_and_product(problem, optimum, weights, vector)
        return np.asarray(gradient, np.float64), np.asarray(product, np.float64)


def local_model(constants: theory.Constants) -> LocalModel:
    """The better model of those that the problem's kind and size allow."""
    operations = constants.n * flatten(constants.optimum).size ** 2
    is_small = expansion.can_expand(constants.problem) and operations <= _MOST_PASS_OPERATIONS
    return Expanded(constants) if is_small else Probed(constants)


@jax.jit
def _gradient_and_product(problem: Any, params: PyTree, weights: Any, vector: Any) -> Any:
    """Of the sum of the examples' objectives with these weights; the product is its Hessian's."""
    flat, unflatten = ravel_pytree(params)

    def objective(flat: jax.Array) -> jax.Array:
        at = unflatten(flat)
        losses, _ = problem.losses(at, None, problem.examples, jax.random.key(0), False)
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
    diagonal, beside, last, now = [], [0.0], np.zeros_like(vector), vector / norm
    for _ in range(_LANCZOS_STEPS):
        following = times(now) - beside[-1] * last
        diagonal.append(following @ now)
        following -= diagonal[-1] * now
        beside.append(float(np.linalg.norm(following)))
        if beside[-1] <= 1e-6 * np.max(np.abs(diagonal)):
            break
        last, now = now, following / beside[-1]
    values, vectors = scipy.linalg.eigh_tridiagonal(diagonal, beside[1:-1])
    return values, np.square(norm * vectors[0])
