"""`constants`, and their formulas for linear models and quadratics."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy.linalg

from sgdjax import solving
from sgdjax._arguments import number, whole_number
from sgdjax._pytree import PyTree
from sgdjax._traces.fingerprints import fingerprint
from sgdjax.problems import CompositeProblem, LinearProblem, Problem, starts
from sgdjax.problems.base import cached
from sgdjax.samplers import SecondMoments
from sgdjax.solving.design import blas_on_one_thread
from sgdjax.theory.base import Constants, flatten
from sgdjax.theory.spectrum import (
    MAX_DENSE_COLUMNS,
    Hessian,
    dense,
    largest_eigenvalue,
    scale_rows,
    squared_row_norms,
)

#: For how many partitions of one problem the eigenvalues are kept, since each sweep asks anew.
_PARTITIONS_KEPT = 64
_ROUNDING = 1e-13


def constants(
    problem: Problem | None = None,
    *,
    n: int | None = None,
    convex: bool | None = None,
    strong_convexity: float | None = None,
    smoothness: float | None = None,
    example_smoothness: Any = None,
    single_smoothness: float | None = None,
    optimum: PyTree = None,
    gradients: Any = None,
    initial_squared_distance: float | None = None,
) -> Constants:
    """The constants of `f = mean_i f_i`, where each f_i includes the regulariser.

    `l1`, or a convex penalty or constraint with a proximal map, stays outside f. The theory is then
    that of proximal steps.

    The constants are worked out for quadratics and for linear models with a smooth loss. For any
    other problem, pass those that you know. A value that you pass always wins.

    Args:
        problem: It can be left out if you pass all that is needed.
        n: The number of examples, if neither `problem` nor an array below shows it.
        convex: Whether every f_i is convex. If not, larger constants are used.
        strong_convexity: mu. Strong quasi-convexity of f is enough.
        smoothness: L. It defaults to the mean of `example_smoothness`, which bounds it.
        example_smoothness: Each L_i, or one bound on them all.
        single_smoothness: For f_i that are not convex, an expected smoothness of one uniform
            row. It gives far smaller constants than the L_i do.
        optimum: The minimiser. It defaults to that of `sj.solve`.
        gradients: Each f_i's gradient at the optimum, as a row. JAX finds them from `problem`.
        initial_squared_distance: |x0 - x*|^2. It defaults to that of the problem's start.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1, 0], [0, 2], [1, 1], [3, -1]], [1, -1, 2, 0], l2=0.1)
        >>> sj.theory.constants(problem)
        Constants(n=4, smoothness=3.02539, max_smoothness=10.1, mean_smoothness=4.35,
                  strong_convexity=1.42461)
    """
    if not (problem is None or isinstance(problem, Problem)):
        raise ValueError(
            f"constants takes a problem from sj.problems, but got a {type(problem).__name__}."
        )
    n = _number_of_examples(problem, n, example_smoothness, gradients)
    known: dict[str, Any] = (
        {} if optimum is None else {"optimum": _checked_optimum(optimum, problem)}
    )
    if convex is not None:
        known["convex"] = bool(convex)
    if strong_convexity is not None:
        known["strong_convexity"] = number("strong_convexity (mu)", strong_convexity)
    if smoothness is not None:
        known["smoothness"] = number("smoothness", smoothness)
    if single_smoothness is not None:
        known["single_smoothness"] = number("single_smoothness", single_smoothness)
    if initial_squared_distance is not None:
        distance = number("initial_squared_distance", initial_squared_distance, allow_zero=True)
        known["initial_squared_distance"] = distance
    if example_smoothness is not None:
        known["example_smoothness"] = _checked_smoothness(example_smoothness, n)
    if gradients is not None:
        known["gradients"] = _checked_gradients(gradients, n)
    if known.get("strong_convexity", 0) > known.get("smoothness", np.inf):
        raise ValueError(
            f"strong_convexity {strong_convexity} cannot exceed smoothness {smoothness}. "
            "Check whether they are swapped."
        )
    return _class_for(problem, known)(problem, n, known)


def _class_for(problem: Problem | None, known: dict[str, Any]) -> type[Constants]:
    smooth, obstacle = problem and problem.smooth_part(), "its curvature is unknown"
    if isinstance(problem, CompositeProblem) and not problem.seems_convex():
        obstacle = "its penalty or constraint is not convex"
    elif solving.is_quadratic(smooth):
        return QuadraticConstants
    elif isinstance(smooth, LinearProblem):
        if smooth.prediction_loss.curvature is None or smooth.l1 is not None:
            obstacle = "its loss is not smooth"
        elif smooth.prediction_loss.curvature[1] == np.inf:
            obstacle = "its curvature grows without bound, so it has no smoothness constant"
        elif solving.is_linear_model(smooth):
            return LinearConstants
        elif solving.is_linear_model(dataclasses.replace(smooth, nonconvex=None)):
            return NonconvexLinearConstants
    if problem is not None and not known:
        raise ValueError(
            f"The theory has no constants for this {problem.name} problem: {obstacle}. "
            "Use a numeric learning_rate, or pass what you know to sj.theory.constants."
        )
    return Constants


def _number_of_examples(problem: Problem | None, n: int | None, *arrays: Any) -> int:
    if problem is not None and n not in (None, problem.n):
        raise ValueError(f"n is {n}, but the problem has {problem.n} examples. Leave n out.")
    if problem is not None:
        return problem.n
    lengths = [len(array) for array in arrays if np.ndim(array) > 0]
    if n is None and not lengths:
        raise ValueError("constants needs a problem, or else n=, the number of examples.")
    return whole_number("n", lengths[0] if n is None else n)


def _checked_optimum(optimum: PyTree, problem: Problem | None) -> PyTree:
    optimum = np.asarray(optimum, np.float64) if starts.is_list_of_numbers(optimum) else optimum
    optimum = starts.trained(optimum)
    if not np.all(np.isfinite(flatten(optimum))):
        raise ValueError("optimum must be finite, but holds a NaN or an infinity.")
    if problem is not None:
        params, _ = jax.eval_shape(lambda: problem.initial(jax.random.key(0)))
        got, expected = jax.tree.map(np.shape, optimum), jax.tree.map(np.shape, params)
        if got != expected:
            raise ValueError(f"optimum must have the parameters' shape {expected}, but has {got}.")
    return optimum


def _checked_smoothness(values: Any, n: int) -> np.ndarray:
    values = np.asarray(values, np.float64)
    if values.shape not in ((), (n,)):
        raise ValueError(
            f"example_smoothness must be one number or {n}, one for each example, but has shape "
            f"{values.shape}."
        )
    number("example_smoothness", np.min(values), allow_zero=True)
    number("example_smoothness", np.max(values))
    return np.broadcast_to(values, n)


def _checked_gradients(gradients: Any, n: int) -> np.ndarray:
    gradients = np.asarray(gradients, np.float64)
    if gradients.shape[:1] != (n,):
        raise ValueError(f"gradients must have {n} rows, but has shape {gradients.shape}.")
    if not np.all(np.isfinite(gradients)):
        raise ValueError("gradients must be finite, but holds a NaN or an infinity.")
    return gradients.reshape(n, -1)


class LinearConstants(Constants):
    """The curvature of f_i is at most `weight_i * a_i a_i' + diag(l2)`, in every output."""

    convex = True

    @cached_property
    def strong_convexity(self) -> float:
        mu = np.min(self._l2)
        # Gradient steps never enter the Hessian's null space, but a proximal map does.
        if self._is_quadratic and not (self.has_prox and mu == 0 and self._hessian.is_singular):
            mu = self._hessian.smallest
        if mu <= 0:
            raise ValueError(
                f"The theory needs strong convexity, but mu is 0 for this {self.problem.name} "
                "problem. Use l2 > 0, and for an intercept a column of ones in X, which l2 "
                "then covers too. sj.optim.averaged(sj.optim.sgd) has a bound that needs no mu."
            )
        return float(mu)

    @cached_property
    def smoothness(self) -> float:
        return self._hessian.largest

    @cached_property
    def example_smoothness(self) -> np.ndarray:
        # The top eigenvector lies in the plane of a row's penalised part and its intercept.
        free = self._row_weights * np.square(self._rows @ self._intercept)
        rest = self._row_weights * squared_row_norms(self._rows) - free
        penalised = rest + np.max(self._l2)
        return (penalised + free) / 2 + np.hypot((penalised - free) / 2, np.sqrt(rest * free))

    @cached_property
    def initial_squared_distance(self) -> float:
        gaps = self._starts - np.ravel(self.optimum)
        if len(gaps) > 1 and self._is_quadratic and not (self.has_prox or np.all(self._l2 > 0)):
            # Each start leads to the minimiser that is nearest to it.
            gaps = gaps - [self._hessian.null_part(gap) for gap in gaps]
        return float(np.mean(squared_row_norms(gaps)))

    @cached_property
    def gradients(self) -> np.ndarray:
        outer = dense(self._rows)[:, :, None] * self._slopes[:, None, :]
        return (outer + self._penalty_gradient).reshape(self.n, -1)

    @cached_property
    def squared_gradient_norms(self) -> np.ndarray:
        if "gradients" in vars(self):  # The user's own, or already paid for.
            return super().squared_gradient_norms
        own = squared_row_norms(self._rows) * squared_row_norms(self._slopes)
        cross = np.sum(self._slopes * (self._rows @ self._penalty_gradient), axis=1)
        return np.maximum(own + 2 * cross + np.sum(np.square(self._penalty_gradient)), 0)

    @cached_property
    def squared_mean_gradient(self) -> float:
        if "gradients" in vars(self) or not self.has_prox:
            return super().squared_mean_gradient
        mean = self._rows.T @ self._slopes / self.n + self._penalty_gradient
        return float(np.sum(np.square(mean)))

    def group_smoothness(self, groups: Any) -> np.ndarray:
        known: dict[Any, np.ndarray] = cached(self.problem, "group_eigenvalues", dict)
        key = fingerprint([groups.indptr, groups.indices, groups.data])
        if key not in known:
            if len(known) >= _PARTITIONS_KEPT:
                known.clear()
            known[key] = self._group_eigenvalues(groups)
        return np.minimum(super().group_smoothness(groups), known[key])

    def group_gradient_norms(self, groups: Any) -> np.ndarray:
        if "gradients" in vars(self):
            return super().group_gradient_norms(groups)
        sizes = groups.sum(axis=1)
        norms = np.square(sizes) * np.sum(np.square(self._penalty_gradient))
        for slopes, penalty_gradient in zip(self._slopes.T, self._penalty_gradient.T, strict=True):
            sums = groups.multiply(slopes).tocsr() @ self._rows
            norms += squared_row_norms(sums) + 2 * sizes * (sums @ penalty_gradient)
        return np.maximum(norms, 0)

    def exact_smoothness(self, moments: SecondMoments) -> float:
        if not self._is_quadratic:
            return super().exact_smoothness(moments)
        if not self._hessian.is_small:
            raise ValueError(
                f"exact_smoothness takes at most {MAX_DENSE_COLUMNS} features, but got "
                f"{len(self._l2)}. Use expected_smoothness, which bounds it."
            )
        # With W = H^(-1/2), sum the Gram matrices of H_i W = a_i whitened[i]' + ridge.
        roots, basis = self._hessian.range
        whitened = scale_rows(self._row_weights, self._rows @ (basis.T / roots))
        ridge = self._l2[:, None] * (basis.T / roots)
        total = np.diag(moments.mean_weight * np.square(roots))
        if moments.groups is None:
            weighted = scale_rows(moments.weights, whitened)
            cross = weighted.T @ (self._rows @ ridge)
            total += weighted.T @ scale_rows(squared_row_norms(self._rows), whitened)
            return largest_eigenvalue(
                total + cross + cross.T + moments.weights.sum() * ridge.T @ ridge
            )
        for group, members, factors in _members(moments.groups, min_size=1):
            product = self._rows[members].T @ scale_rows(factors, whitened[members])
            product += factors.sum() * ridge
            total += moments.weights[group] * product.T @ product
        return largest_eigenvalue(total)

    def _group_eigenvalues(self, groups: Any) -> np.ndarray:
        """Each group's largest eigenvalue. It is infinite for one row, whose L_i is exact."""
        largest = np.full(groups.shape[0], np.inf)
        ridge = np.full_like(self._l2, np.max(self._l2))  # A constant one needs no d-by-d matrix.
        with blas_on_one_thread():
            for group, members, factors in _members(groups, min_size=2):
                weights = factors * self._row_weights[members]
                part = Hessian(self._rows[members], weights, factors.sum() * ridge)
                largest[group] = part.largest
        return largest

    @cached_property
    def _rows(self) -> Any:
        return self.problem.matrix.astype(np.float64, copy=False)

    @cached_property
    def _l2(self) -> np.ndarray:
        """The penalty on each feature."""
        return np.broadcast_to(np.ravel(self.problem.l2).astype(float), self._rows.shape[1])

    @property
    def _intercept(self) -> np.ndarray:
        """1 in the intercept's place, if there is one, and 0 elsewhere."""
        return np.append(np.zeros(len(self._l2) - 1), self.problem.intercept)

    @cached_property
    def _row_weights(self) -> np.ndarray:
        weights = self.problem.sample_weight
        greatest = self.problem.prediction_loss.curvature[1]
        return greatest * (np.ones(self.n) if weights is None else np.asarray(weights, float))

    @property
    def _is_quadratic(self) -> bool:
        least, greatest = self.problem.prediction_loss.curvature
        return least == greatest

    @cached_property
    def _hessian(self) -> Hessian:
        return Hessian(self._rows, self._row_weights / self.n, self._l2)

    @cached_property
    def _penalty_gradient(self) -> np.ndarray:
        """The penalty's gradient at the optimum, with a column for each output."""
        return self._l2[:, None] * np.reshape(self.optimum, (len(self._l2), -1))

    @cached_property
    def _slopes(self) -> np.ndarray:
        """Each loss's gradient in its prediction at the optimum, with a column for each output."""
        return solving.loss_slopes(self.problem, self.optimum).reshape(self.n, -1)


def _members(groups: Any, min_size: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The index, the rows and their factors, for each group of at least this size."""
    for group in np.flatnonzero(np.diff(groups.indptr) >= min_size):
        part = slice(*groups.indptr[group : group + 2])
        yield int(group), groups.indices[part], groups.data[part]


class NonconvexLinearConstants(Constants):
    """A linear model with the term `nonconvex * w^2 / (1 + w^2)`, which is only known to be smooth.

    That term's curvature lies between `-nonconvex / 2` and `2 nonconvex`, so it is as smooth as
    an l2 of the latter.
    """

    convex = False

    @cached_property
    def strong_convexity(self) -> float:
        raise ValueError(
            "The theory needs strong convexity, which a problem with nonconvex= lacks. "
            "Use a numeric learning_rate."
        )

    @cached_property
    def smoothness(self) -> float:
        return self._upper_bound.smoothness

    @cached_property
    def example_smoothness(self) -> np.ndarray:
        return self._upper_bound.example_smoothness

    @cached_property
    def _upper_bound(self) -> LinearConstants:
        smooth = self.problem.smooth_part()
        l2 = smooth.l2 + 2 * smooth.nonconvex
        return LinearConstants(dataclasses.replace(smooth, l2=l2, nonconvex=None), self.n, {})


class QuadraticConstants(Constants):
    """The gradient of f_i is `hessians[i] @ x + linear[i]`."""

    @cached_property
    def convex(self) -> bool:
        return bool(np.all(self._spectra[:, 0] >= -_ROUNDING * self._spectra[:, -1]))

    @cached_property
    def strong_convexity(self) -> float:
        self._require_definite()
        return float(self._mean_spectrum[0])

    @cached_property
    def smoothness(self) -> float:
        return float(np.max(np.abs(self._mean_spectrum)))

    @cached_property
    def example_smoothness(self) -> np.ndarray:
        return np.max(np.abs(self._spectra), axis=1)

    @cached_property
    def gradients(self) -> np.ndarray:
        return self._hessians @ np.asarray(self.optimum) + np.asarray(self.problem.linear)

    def group_smoothness(self, groups: Any) -> np.ndarray:
        return np.max(np.abs(np.linalg.eigvalsh(self._summed(groups))), axis=1)

    def exact_smoothness(self, moments: SecondMoments) -> float:
        self._require_definite()
        terms = self._hessians if moments.groups is None else self._summed(moments.groups)
        stacked = np.concatenate(np.sqrt(moments.weights)[:, None, None] * terms)
        square = moments.mean_weight * self._mean @ self._mean + stacked.T @ stacked
        return float(scipy.linalg.eigvalsh(square, self._mean)[-1])

    def nonconvex_smoothness(self, moments: SecondMoments) -> float:
        return self.exact_smoothness(moments)

    @cached_property
    def _hessians(self) -> np.ndarray:
        return np.asarray(self.problem.hessians, np.float64)

    @cached_property
    def _spectra(self) -> np.ndarray:
        return np.linalg.eigvalsh(self._hessians)

    @cached_property
    def _mean(self) -> np.ndarray:
        return self._hessians.mean(axis=0)

    @cached_property
    def _mean_spectrum(self) -> np.ndarray:
        return np.linalg.eigvalsh(self._mean)

    def _summed(self, groups: Any) -> np.ndarray:
        return (groups @ self._hessians.reshape(self.n, -1)).reshape(-1, *self._mean.shape)

    def _require_definite(self) -> None:
        least, greatest = self._mean_spectrum[[0, -1]]
        if least <= len(self._mean) * np.finfo(float).eps * abs(greatest):
            raise ValueError(
                "The theory needs strong convexity, but mu is 0: the least eigenvalue of the mean "
                f"Hessian is {least:.3g}. Add a multiple of the identity to the Hessians."
            )
