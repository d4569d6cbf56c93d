"""The constants of a linear model with a smooth loss and an l2 penalty."""

import hashlib
import weakref
from functools import cached_property
from typing import Any

import numpy as np

from sgdjax import solving
from sgdjax.problems import Problem
from sgdjax.samplers import SecondMoments
from sgdjax.solving.design import blas_on_one_thread
from sgdjax.theory.base import Constants
from sgdjax.theory.spectrum import (
    MOST_DENSE_COLUMNS,
    Curvature,
    dense,
    largest_eigenvalue,
    scale_rows,
    squared_row_norms,
)

# By problem rather than by constants, which each sweep makes anew.
_GROUP_EIGENVALUES: weakref.WeakKeyDictionary[Problem, dict] = weakref.WeakKeyDictionary()


class LinearConstants(Constants):
    """The curvature of f_i is at most `weight_i * a_i a_i' + diag(l2)`, in every output."""

    convex = True

    @cached_property
    def strong_convexity(self) -> float:
        mu = self._curvature.smallest if self._is_quadratic else np.min(self._l2)
        if mu <= 0:
            raise ValueError(
                f"The theory needs strong convexity, but mu is 0 for this {self.problem.name} "
                "problem. Use l2 > 0, and for an intercept a column of ones in X, which l2 "
                "then covers too."
            )
        return float(mu)

    @cached_property
    def smoothness(self) -> float:
        return self._curvature.largest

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
        if len(gaps) > 1 and self._is_quadratic and not np.all(self._l2 > 0):
            # Each start leads to the minimiser that is nearest to it.
            gaps = gaps - [self._curvature.flat_part(gap) for gap in gaps]
        return float(np.mean(squared_row_norms(gaps)))

    @cached_property
    def gradients(self) -> np.ndarray:
        outer = dense(self._rows)[:, :, None] * self._slopes[:, None, :]
        return (outer + self._pull).reshape(self.n, -1)

    @cached_property
    def squared_gradient_norms(self) -> np.ndarray:
        if "gradients" in vars(self):  # The user's own, or already paid for.
            return super().squared_gradient_norms
        own = squared_row_norms(self._rows) * squared_row_norms(self._slopes)
        cross = np.sum(self._slopes * (self._rows @ self._pull), axis=1)
        return np.maximum(own + 2 * cross + np.sum(np.square(self._pull)), 0)

    def group_smoothness(self, groups: Any) -> np.ndarray:
        known = _GROUP_EIGENVALUES.setdefault(self.problem, {})
        arrays = (groups.indptr, groups.indices, groups.data)
        key = tuple(hashlib.sha256(array.tobytes()).digest() for array in arrays)
        if key not in known:
            known[key] = self._group_eigenvalues(groups)
        return np.minimum(super().group_smoothness(groups), known[key])

    def group_gradient_norms(self, groups: Any) -> np.ndarray:
        if "gradients" in vars(self):
            return super().group_gradient_norms(groups)
        sizes = groups.sum(axis=1)
        norms = np.square(sizes) * np.sum(np.square(self._pull))
        for slopes, pull in zip(self._slopes.T, self._pull.T, strict=True):
            sums = groups.multiply(slopes).tocsr() @ self._rows
            norms += squared_row_norms(sums) + 2 * sizes * (sums @ pull)
        return np.maximum(norms, 0)

    def exact_smoothness(self, moments: SecondMoments) -> float:
        if not self._is_quadratic:
            return super().exact_smoothness(moments)
        if not self._curvature.is_small:
            raise ValueError(
                f"exact_smoothness takes at most {MOST_DENSE_COLUMNS} features, but got "
                f"{len(self._l2)}. Use expected_smoothness, which bounds it."
            )
        # With W = H^(-1/2), sum the Gram matrices of H_i W = a_i whitened[i]' + ridge.
        roots, basis = self._curvature.range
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
        for group, members, factors in _groups_of_several(moments.groups, least=1):
            product = self._rows[members].T @ scale_rows(factors, whitened[members])
            product += factors.sum() * ridge
            total += moments.weights[group] * product.T @ product
        return largest_eigenvalue(total)

    def _group_eigenvalues(self, groups: Any) -> np.ndarray:
        """The largest of each group's curvature; infinite for one row, whose L_i is exact."""
        largest = np.full(groups.shape[0], np.inf)
        ridge = np.full_like(self._l2, np.max(self._l2))  # An even one needs no d-by-d matrix.
        with blas_on_one_thread():
            for group, members, factors in _groups_of_several(groups):
                weights = factors * self._row_weights[members]
                part = Curvature(self._rows[members], weights, factors.sum() * ridge)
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
    def _curvature(self) -> Curvature:
        return Curvature(self._rows, self._row_weights / self.n, self._l2)

    @cached_property
    def _pull(self) -> np.ndarray:
        """The penalty's gradient at the optimum, with a column for each output."""
        return self._l2[:, None] * np.reshape(self.optimum, (len(self._l2), -1))

    @cached_property
    def _slopes(self) -> np.ndarray:
        """Each loss's gradient in its prediction at the optimum, with a column for each output."""
        return solving.loss_slopes(self.problem, self.optimum).reshape(self.n, -1)


def _groups_of_several(groups: Any, least: int = 2) -> Any:
    for group in np.flatnonzero(np.diff(groups.indptr) >= least):
        part = slice(*groups.indptr[group : group + 2])
        yield group, groups.indices[part], groups.data[part]
