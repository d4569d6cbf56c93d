"""The constants of a sum of quadratics, whose terms need not be convex."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg

from sgdjax.samplers import SecondMoments
from sgdjax.theory.base import Constants

_ROUNDING = 1e-13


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
