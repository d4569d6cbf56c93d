"""What a sampling does to the gradient: its expected smoothness and its noise."""

from typing import Any

import numpy as np
import scipy.sparse

from sgdjax.samplers import Sampler, SecondMoments
from sgdjax.samplers.base import require_rows
from sgdjax.theory.base import Constants


def expected_smoothness(constants: Constants, sampler: Sampler) -> float:
    """The expected smoothness ES: a constant with `E|g(x) - g(x*)|^2 <= 2 ES (f(x) - f*)`.

    Here g is a batch's gradient. This is the calligraphic L of Gower et al., "SGD: General Analysis
    and Improved Rates" (2019). It falls from the largest L_i, for one uniform row, to L, for
    the full batch.

    Example:
        >>> import sgdjax as sj
        >>> constants = sj.theory.constants(example_smoothness=[1, 2, 9], smoothness=3, convex=True)
        >>> [sj.theory.expected_smoothness(constants, sj.samplers.nice(3, b)) for b in (1, 2, 3)]
        [9.0, 4.5, 3.0]
    """
    moments = checked_moments(constants, sampler)
    if not constants.convex:
        return float(constants.nonconvex_smoothness(moments))
    if moments.groups is None:
        shares = moments.weights * constants.example_smoothness
    else:
        shares = (moments.weights * constants.group_smoothness(moments.groups)) @ moments.groups
    from_mean = moments.mean_weight * constants.smoothness if moments.mean_weight else 0.0
    return float(from_mean + constants.n * np.max(shares))


def exact_smoothness(constants: Constants, sampler: Sampler) -> float:
    """The smallest valid expected smoothness, for a ridge or quadratic problem."""
    return constants.exact_smoothness(checked_moments(constants, sampler))


def gradient_noise(constants: Constants, sampler: Sampler) -> float:
    """sigma^2 = `E|g(x*)|^2`, the mean squared norm of a batch's gradient at the optimum.

    Under a proximal step the mean of `g(x*)` is not 0. Here, in `gradient_bound` and in
    `weak_growth`, g then stands for a batch's gradient less that mean.
    """
    moments = checked_moments(constants, sampler)
    if moments.groups is None:
        norms = constants.squared_gradient_norms
    else:
        norms = constants.group_gradient_norms(moments.groups)
    # Added noise is one draw for the whole batch, scaled by the sum of its weights.
    sizes = np.ones(sampler.n) if moments.groups is None else moments.groups.sum(axis=1)
    scale = moments.mean_weight + moments.weights @ np.square(sizes)
    variance = moments.weights @ norms + (moments.mean_weight - 1) * constants.squared_mean_gradient
    return float(max(variance, 0) + scale * constants.added_noise)


def gradient_bound(constants: Constants, sampler: Sampler, suboptimality: Any) -> Any:
    """Lemma 2.4: `E|g(x)|^2 <= 4 ES (f(x) - f*) + 2 sigma^2`, given one or many `f(x) - f*`."""
    gaps = np.asarray(suboptimality, np.float64)
    if not np.all(gaps >= 0):
        raise ValueError(f"suboptimality must be zero or more, but got {np.min(gaps)}.")
    smoothness = expected_smoothness(constants, sampler)
    return 4 * smoothness * gaps + 2 * gradient_noise(constants, sampler)


def weak_growth(constants: Constants, sampler: Sampler) -> float:
    """The constant c = 2 ES in `E|g(x)|^2 <= c (f(x) - f*)`, which holds if there is no noise."""
    noise = gradient_noise(constants, sampler)
    if noise > 0 and not constants.is_noiseless:
        raise ValueError(
            f"Weak growth needs a gradient noise of 0, but it is {noise:.3g}. Use gradient_bound."
        )
    return 2 * expected_smoothness(constants, sampler)


def checked_moments(constants: Constants, sampler: Sampler) -> SecondMoments:
    """The sampler's second moments, with any groups as a sparse matrix, if they fit the data."""
    require_constants(constants)
    if not isinstance(sampler, Sampler):
        raise ValueError(
            "The theory needs a built sampler, such as sj.samplers.nice(n, batch_size), but got "
            f"{getattr(sampler, '__name__', type(sampler).__name__)}."
        )
    require_rows(sampler, constants.n)
    mean_weight, weights, inclusion, groups = sampler.second_moments()
    weights = np.asarray(weights, np.float64)
    groups = None if groups is None else scipy.sparse.csr_array(groups, dtype=np.float64)
    entries = np.r_[mean_weight, weights.ravel(), [] if groups is None else groups.data]
    shape = (sampler.n, sampler.n) if groups is None else groups.shape
    if (*weights.shape, sampler.n) != shape or not np.all((entries >= 0) & (entries < np.inf)):
        raise ValueError(
            f"{type(sampler).__name__}.second_moments() must give finite numbers, none negative, "
            f"and one weight for each of its {shape[0]} rows or groups."
        )
    return SecondMoments(float(mean_weight), weights, inclusion, groups)


def require_constants(constants: Any) -> None:
    """Catches a problem that is passed in place of its constants."""
    if not isinstance(constants, Constants):
        raise ValueError(
            f"Expected the result of sj.theory.constants(problem), but got a "
            f"{type(constants).__name__}."
        )
