"""A problem to second order about its optimum, in the eigenbasis of its Hessian there.

With `e = x - x*`, example i's gradient is `J_i @ [e, 1]`: J_i is its Hessian, with its gradient at
the optimum as one more column. For ridge and quadratic problems nothing is left out.
"""

import abc
import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from sgdjax import solving, theory
from sgdjax.problems import LinearProblem, Problem, losses, starts
from sgdjax.samplers import SecondMoments
from sgdjax.theory.spectrum import Hessian

MAX_FEATURES = 500
MAX_ENTRIES = 5 * 10**7
_STARTS_AVERAGED = 2**14
_ROWS_IN_CACHE = 2048


class TermBlock(NamedTuple):
    """Terms of one rank: `left` and `right` run over (term, rank, coordinate)."""

    left: np.ndarray
    right: np.ndarray
    sizes: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class Terms:
    """The matrices `J_i = left_i.T @ right_i + sizes_i * shared`, each with a weight w_i.

    Kept as factors, a linear model's terms take n d numbers in place of n d^2.
    """

    blocks: list[TermBlock]
    shared: np.ndarray

    @cached_property
    def transposed(self) -> Self:
        """The same for every `J_i.T`."""
        blocks = [block._replace(left=block.right, right=block.left) for block in self.blocks]
        return dataclasses.replace(self, blocks=blocks, shared=self.shared.T)

    @property
    def operations(self) -> float:
        """The arithmetic in one `sandwich`."""
        width = max(self.shared.shape)
        return 4.0 * sum(block.left.size * (width + block.left.shape[1]) for block in self.blocks)

    def sandwich(self, matrix: np.ndarray) -> np.ndarray:
        """`sum_i w_i J_i @ matrix @ J_i.T` for a symmetric matrix, in one pass over the terms."""
        half = self._cross_factor @ matrix @ self.shared.T
        total = half + half.T
        for left, right, _, weights in self.blocks:
            carried = (_stacked(right) @ matrix).reshape(right.shape)
            if left.shape[1] == 1:  # Products of 1-by-1 matrices would be far slower.
                scaled = (weights * np.einsum("isk,isk->i", carried, right))[:, None, None] * left
            else:
                scaled = (weights[:, None, None] * (carried @ right.mT)) @ left
            total += _stacked(left).T @ _stacked(scaled)
        return total

    def squares(self) -> np.ndarray:
        """`sum_i w_i J_i**2`, entry by entry."""
        total = 2 * self._cross_factor * self.shared
        for left, right, _, weights in self.blocks:
            if left.shape[1] == 1:
                total += (weights * np.square(left[:, 0].T)) @ np.square(right[:, 0])
            else:
                total += np.tensordot(weights, np.square(left.mT @ right), 1)
        return total

    @cached_property
    def _cross_factor(self) -> np.ndarray:
        """The B for which `shared` adds `B M shared.T`, and its transpose, to a sandwich of M."""
        total = np.zeros_like(self.shared)
        for left, right, sizes, weights in self.blocks:
            total += _stacked((weights * sizes)[:, None, None] * left).T @ _stacked(right)
            total += weights @ np.square(sizes) / 2 * self.shared
        return total


def _stacked(factors: np.ndarray) -> np.ndarray:
    return factors.reshape(-1, factors.shape[-1])


class Expansion(abc.ABC):
    """A problem's terms in the eigenbasis. The null space is left out, since SGD never moves in it.

    Attributes:
        constants: The problem's constants.
        curvatures: The Hessian's eigenvalues.
        basis: Its eigenvectors, as columns.
    """

    constants: theory.Constants
    curvatures: np.ndarray
    basis: np.ndarray

    @abc.abstractmethod
    def terms(self, moments: SecondMoments) -> Terms:
        """The J_i, or their sums over the sampler's groups, with the sampler's weights."""

    @cached_property
    def start(self) -> np.ndarray:
        """The mean outer product of `[e, 1]` at step 0."""
        gaps = (start_points(self.constants.problem) - self.constants.optimum) @ self.basis
        extended = np.column_stack([gaps, np.ones(len(gaps))])
        return extended.T @ extended / len(gaps)


class _Linear(Expansion):
    def __init__(self, constants: theory.Constants) -> None:
        self.constants = constants
        problem, optimum = constants.problem, constants.optimum
        rows, curvatures = problem.matrix, solving.loss_curvatures(problem, optimum)
        l2 = np.broadcast_to(problem.l2, optimum.shape).astype(float)
        roots, vectors = Hessian(rows, curvatures / problem.n, l2).range
        if not len(roots):
            raise ValueError("The objective has no curvature, as when X is all zeros. Use l2 > 0.")
        self.curvatures, self.basis = np.square(roots), vectors.T
        self._left = rows @ self.basis
        slopes = solving.loss_slopes(problem, optimum)
        self._right = np.column_stack([curvatures[:, None] * self._left, slopes])
        self._penalty = (vectors * l2) @ np.column_stack([self.basis, optimum])

    def terms(self, moments: SecondMoments) -> Terms:
        if moments.groups is not None:
            return Terms(list(self._grouped(moments.groups, moments.weights)), self._penalty)
        ones = np.ones(len(self._left))
        whole = TermBlock(self._left[:, None], self._right[:, None], ones, moments.weights)
        return Terms(list(_chunks(whole)), self._penalty)

    def _grouped(self, groups: Any, weights: np.ndarray) -> Iterator[TermBlock]:
        lengths = np.diff(groups.indptr)
        for length in np.unique(lengths[lengths > 0]):
            chosen = np.flatnonzero(lengths == length)
            places = groups.indptr[chosen, None] + np.arange(length)
            members, factors = groups.indices[places], groups.data[places]
            left, right = factors[..., None] * self._left[members], self._right[members]
            if length > len(self.curvatures):
                left, right = _as_factors(left.mT @ right)
            yield from _chunks(TermBlock(left, right, factors.sum(axis=1), weights[chosen]))


class _Quadratic(Expansion):
    def __init__(self, constants: theory.Constants) -> None:
        self.constants = constants
        least = constants.strong_convexity  # Refuses a mean Hessian that is not definite.
        hessians = np.asarray(constants.problem.hessians, np.float64)
        curvatures, self.basis = np.linalg.eigh(hessians.mean(axis=0))
        self.curvatures = np.maximum(curvatures, least)
        columns = [hessians @ self.basis, constants.gradients[..., None]]
        self._matrices = self.basis.T @ np.concatenate(columns, axis=2)

    def terms(self, moments: SecondMoments) -> Terms:
        matrices, shape = self._matrices, self._matrices.shape[1:]
        if moments.groups is not None:
            matrices = (moments.groups @ matrices.reshape(len(matrices), -1)).reshape(-1, *shape)
        whole = TermBlock(*_as_factors(matrices), np.zeros(len(matrices)), moments.weights)
        return Terms(list(_chunks(whole)), np.zeros(shape))


def expand(constants: theory.Constants) -> Expansion:
    """The expansion of a problem for which `can_expand` holds."""
    is_linear = isinstance(constants.problem, LinearProblem)
    return _Linear(constants) if is_linear else _Quadratic(constants)


def can_expand(problem: Problem) -> bool:
    """Whether the problem is small enough, and a quadratic or a smooth model of one output."""
    if solving.is_quadratic(problem):
        return problem.linear.shape[1] <= MAX_FEATURES
    if not solving.is_linear_model(problem):
        return False
    (n, d), loss = problem.X.shape, problem.prediction_loss
    is_smooth = loss.curvature is not None and problem.l1 is None
    return is_smooth and not loss.multiclass and d <= MAX_FEATURES and n * d <= MAX_ENTRIES


def is_quadratic(problem: Problem) -> bool:
    """Whether the problem equals its expansion."""
    if solving.is_linear_model(problem):
        return problem.prediction_loss == losses.SQUARED and problem.l1 is None
    return solving.is_quadratic(problem)


def start_points(problem: Any) -> np.ndarray:
    """The start as a row, or many draws of a random one."""
    if not starts.is_function(problem.init):
        return solving.start_of(problem)[None]
    keys = jax.random.split(jax.random.key(0), _STARTS_AVERAGED)
    return np.asarray(jax.vmap(lambda key: problem.initial(key)[0])(keys), np.float64)


def _as_factors(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, d, _ = matrices.shape
    return np.tile(np.eye(d), (count, 1, 1)), matrices


def _chunks(block: TermBlock) -> Iterator[TermBlock]:
    count, rank, _ = block.left.shape
    length = max(_ROWS_IN_CACHE // rank, 1)
    for first in range(0, count, length):
        yield TermBlock(*(array[first : first + length] for array in block))
