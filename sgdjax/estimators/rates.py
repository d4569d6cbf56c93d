"""The step sizes and rates that are proved of SAGA, SVRG and SARAH.

The notation is that of docs/estimators.md. L_i is the smoothness of example i, mu the strong
convexity, and ES the expected smoothness of a batch. A sampler enters through its second moments:
the weights w_i, and the probability pi_i that row i is drawn.

Each proof shows that a Lyapunov function falls. For SAGA and SVRG, which need convex f_i, it is
`|x - x*|^2` plus a weighted sum of `|J_i - h_i|^2`, where h_i is the gradient of f_i at the optimum
and J_i is the remembered one. All hold with proximal steps too.
"""

import abc
import math
from typing import Any, NamedTuple

import numpy as np

import sgdjax
from sgdjax._arguments import number
from sgdjax.estimators.base import Estimator
from sgdjax.problems import LinearProblem
from sgdjax.samplers import Sampler, SecondMoments


class Contraction(NamedTuple):
    """The guarantee `E|x_k - x*|^2 <= factor * (1 - rate)^k * |x0 - x*|^2`."""

    rate: float
    factor: float


def svrg_step_size(constants: Any, sampler: Sampler) -> float:
    """`1 / (2 ES + 4 max_i n w_i L_i)`. For one uniform row, `1 / (6 max_i L_i)`."""
    residual = np.max(_residuals(constants, _convex_moments(constants, sampler)))
    return float(1 / (2 * sgdjax.theory.expected_smoothness(constants, sampler) + 4 * residual))


def svrg_contraction(constants: Any, sampler: Sampler, probability: float) -> Contraction:
    """The Lyapunov weights are `4 step^2 w_i / probability`. The reference starts at x0."""
    step = svrg_step_size(constants, sampler)
    residual = np.max(_residuals(constants, _convex_moments(constants, sampler)))
    factor = 1 + 4 * step**2 / probability * residual * constants.smoothness
    return Contraction(min(step * constants.strong_convexity, probability / 2), float(factor))


def sarah_step_size(constants: Any, sampler: Sampler, probability: float) -> float:
    """`1 / (L + sqrt((1 - q) V / q))`, with `V = sum_i w_i L_i^2` and q the probability.

    The Lyapunov function is `f(x) + step / (2 q) * |estimate - grad f(x)|^2`.
    """
    _, weights, _, groups = _covered_moments(constants, sampler)
    each = constants.example_smoothness if groups is None else constants.group_smoothness(groups)
    variance = weights @ np.square(each)
    return 1 / (constants.smoothness + math.sqrt((1 - probability) * variance / probability))


def saga_step_size(constants: Any, sampler: Sampler) -> float:
    """`1 / max(4 ES, max_i 4 n w_i L_i + mu / pi_i)`."""
    moments = _convex_moments(constants, sampler)
    try:
        mu = constants.strong_convexity
    except ValueError:
        mu = 0.0  # The Lyapunov function then never grows, though no linear rate follows.
    staleness = 4 * _residuals(constants, _separate(constants, moments)) + mu / moments.inclusion
    return float(1 / max(4 * _saga_smoothness(constants, sampler, moments), np.max(staleness)))


def saga_contraction(constants: Any, sampler: Sampler) -> Contraction:
    """The Lyapunov weights are `2 step^2 w_i / (pi_i - step mu)`, and the table starts at 0."""
    step = saga_step_size(constants, sampler)
    rate = step * constants.strong_convexity
    _, weights, inclusion, groups = _separate(constants, _convex_moments(constants, sampler))
    if groups is None:
        sizes, norms = 1, constants.squared_gradient_norms
    else:
        sizes, norms = groups.sum(axis=1), constants.group_gradient_norms(groups)
        inclusion = groups @ inclusion / np.maximum(sizes, 1)
    l2 = _l2_outside(constants)
    # The table leaves out the regulariser, so add the norm of its gradient at the optimum.
    pull = np.linalg.norm(l2 * constants.optimum) if l2.any() else 0.0
    errors = weights * np.square(np.sqrt(norms) + sizes * pull)
    # `inclusion - rate` can round to 0 for a row with no curvature.
    table_error = 2 * step**2 * np.sum(errors / np.maximum(inclusion - rate, 1e-12 * rate))
    if constants.initial_squared_distance == 0:
        raise ValueError("The start is the optimum, so no tolerance applies. Use another init=.")
    return Contraction(rate, float(1 + table_error / constants.initial_squared_distance))


def _saga_smoothness(constants: Any, sampler: Sampler, moments: SecondMoments) -> float:
    """ES, raised where it does not cover a regulariser that is kept outside the batch's weights.

    That form's constant is the ES of the losses alone, plus l2. Under importance sampling it can
    be nearly twice the usual one, in which the rows that are drawn most scale l2 down.
    """
    usual, l2 = sgdjax.theory.expected_smoothness(constants, sampler), _l2_outside(constants)
    if not l2.any():
        return usual
    of_mean = moments.mean_weight * (constants.smoothness - l2.min()) if moments.mean_weight else 0
    return max(usual, of_mean + np.max(_residuals(constants, moments, less=l2.min())) + l2.max())


def _l2_outside(constants: Any) -> np.ndarray:
    """The l2 weights that SAGA keeps out of its table."""
    smooth = constants.problem and constants.problem.smooth_part()
    return np.asarray(smooth.l2 if isinstance(smooth, LinearProblem) else 0.0)


def _residuals(constants: Any, moments: SecondMoments, less: float = 0.0) -> np.ndarray:
    """`n w_i (L_i - less)` for each row, summed over its groups if there are any."""
    if moments.groups is None:
        return constants.n * moments.weights * (constants.example_smoothness - less)
    smoothness = constants.group_smoothness(moments.groups) - less * moments.groups.sum(axis=1)
    return constants.n * (moments.weights * smoothness) @ moments.groups


def _separate(constants: Any, moments: SecondMoments) -> SecondMoments:
    """Moments whose rows or groups are each refreshed as a whole, as SAGA's proof needs.

    Groups that overlap are not, so Cauchy-Schwarz splits them into rows.
    """
    groups = moments.groups
    if groups is None or groups.nnz == constants.n:
        return moments
    smoothness = np.maximum(constants.example_smoothness, 1e-12 * constants.max_smoothness)
    weights = (moments.weights * (groups @ smoothness)) @ groups / smoothness
    return moments._replace(weights=weights, groups=None)


def _convex_moments(constants: Any, sampler: Sampler) -> SecondMoments:
    """The sampler's moments, if the proofs of SAGA and SVRG cover the problem."""
    moments = _covered_moments(constants, sampler)
    if not constants.convex:
        raise ValueError(
            "The step sizes of SAGA and SVRG are proved only where every example's loss is "
            "convex, and here some are not. Use a numeric learning_rate."
        )
    return moments


def _covered_moments(constants: Any, sampler: Sampler) -> SecondMoments:
    """The sampler's moments, if they and the problem meet what all three proofs need."""
    moments = sgdjax.theory.sampling.checked_moments(constants, sampler)
    if moments.mean_weight > 1 + 1e-12:
        raise ValueError(
            "This estimator's step size is proved for a sampler whose mean_weight is at "
            f"most 1, but this one has {moments.mean_weight:g}. Use a numeric learning_rate."
        )
    if constants.max_smoothness == 0:
        raise ValueError("No example's loss has any curvature. Use l2 > 0.")
    return moments


class VarianceReduced(Estimator):
    """An estimator whose noise vanishes at the optimum, so that SGD converges linearly."""

    @abc.abstractmethod
    def contraction(self, constants: Any, sampler: Sampler) -> Contraction:
        """What is proved of SGD with this estimator at `step_size`."""

    def iterations(self, constants: Any, sampler: Sampler, tolerance: float) -> int:
        return math.ceil(self._unrounded_iterations(constants, sampler, tolerance))

    def work(self, constants: Any, sampler: Sampler, tolerance: float) -> float:
        steps = self._unrounded_iterations(constants, sampler, tolerance)
        first, later = self.step_costs(sampler)
        return min(steps, 1) * first + max(steps - 1, 0) * later

    def _unrounded_iterations(self, constants: Any, sampler: Sampler, tolerance: float) -> float:
        tolerance = number("tolerance", tolerance)
        rate, factor = self.contraction(constants, sampler)
        if constants.added_noise:
            raise ValueError(
                f"{self._name} cannot remove noise that is added to the gradient, so it has no "
                "guarantee here. Use noise=0, or the minibatch estimator."
            )
        return max(0.0, math.log(factor / tolerance) / rate)
