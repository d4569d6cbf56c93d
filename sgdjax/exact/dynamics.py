"""How the second moment of SGD's error moves.

The moment is `M = E [e, 1] [e, 1]'`, which holds the mean error in its last column. With H the
Hessian, bordered by zeros, and c and w_i the sampler's second moments, a step of size g gives

    M - g (H M + M H) + g^2 (c H M H + sum_i w_i J_i M J_i').

The J_i are those of `expansion`. The factor of g contracts M. The factor of g^2, here called the
second-order term, holds the sampling's noise.
"""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg, eigsh

from sgdjax.exact.expansion import Expansion, Terms
from sgdjax.samplers import Sampler
from sgdjax.theory.sampling import checked_moments

_ACCURACY = 1e-12


@dataclasses.dataclass(frozen=True)
class Dynamics:
    """SGD on an expansion with one sampler, for any step size."""

    expansion: Expansion
    mean_weight: float
    terms: Terms

    @classmethod
    def of(cls, expansion: Expansion, sampler: Sampler) -> Self:
        moments = checked_moments(expansion.constants, sampler)
        return cls(expansion, moments.mean_weight, expansion.terms(moments))

    @property
    def size(self) -> int:
        """The length of e."""
        return len(self.expansion.curvatures)

    @cached_property
    def sums(self) -> np.ndarray:
        """`H M + M H` is this times M, entry by entry."""
        bordered = np.append(self.expansion.curvatures, 0)
        return np.add.outer(bordered, bordered)

    @cached_property
    def products(self) -> np.ndarray:
        """`c H M H` is this times M, entry by entry."""
        bordered = np.append(self.expansion.curvatures, 0)
        return self.mean_weight * np.outer(bordered, bordered)

    def second_order(self, moment: np.ndarray) -> np.ndarray:
        """The second-order term: the factor of g^2 in a step."""
        image = self.products * moment
        image[:-1, :-1] += self.terms.sandwich(moment)
        return image

    def adjoint_second_order(self, observable: np.ndarray) -> np.ndarray:
        """The K with `<K, M> = <observable, second_order(M)>`, for a d-by-d observable."""
        image = self.terms.transposed.sandwich(observable)
        image[:-1, :-1] += self.products[:-1, :-1] * observable
        return image

    @cached_property
    def stability_limit(self) -> float:
        """The step size at which the second-order term first undoes the contraction."""
        start = np.diag(np.sqrt(self.expansion.curvatures)).ravel()
        if self.size == 1:
            return float(start[0] / self._scaled_second_order(start)[0])
        operator = self._operator(self._scaled_second_order)
        largest = eigsh(operator, 1, which="LA", v0=start, tol=_ACCURACY, return_eigenvectors=False)
        return 1 / float(largest[0])

    def stationary_variances(self, rate: float) -> np.ndarray:
        """The limit of `E e**2` at a constant step size below the stability limit."""
        at_optimum = np.zeros_like(self.sums)
        at_optimum[-1, -1] = 1
        noise = self.terms.sandwich(at_optimum) / self._scale
        operator = self._operator(lambda flat: flat - rate * self._scaled_second_order(flat))
        solution, _ = cg(operator, rate * noise.ravel(), rtol=_ACCURACY)
        return np.maximum(np.diag(solution.reshape(noise.shape) / self._scale), 0)

    @cached_property
    def _scale(self) -> np.ndarray:
        return np.sqrt(self.sums[:-1, :-1])

    def _scaled_second_order(self, flat: np.ndarray) -> np.ndarray:
        """The second-order term on `E e e'`, scaled so that the contraction is the identity."""
        matrix = flat.reshape(self._scale.shape) / self._scale
        return (self.adjoint_second_order((matrix + matrix.T) / 2)[:-1, :-1] / self._scale).ravel()

    def _operator(self, times: Callable[[np.ndarray], np.ndarray]) -> LinearOperator:
        return LinearOperator((self.size**2, self.size**2), matvec=times, dtype=np.float64)
