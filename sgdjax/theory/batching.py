"""What to put in a batch: how many rows, and which rows to draw more often."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import scipy  # It loads scipy.optimize on first use.

from sgdjax import samplers
from sgdjax._arguments import number
from sgdjax.samplers import Sampler
from sgdjax.theory.base import Constants
from sgdjax.theory.convergence import noise_scale, unrounded_iterations
from sgdjax.theory.sampling import require_constants

_MAX_EXHAUSTIVE = 64
_TRIED_AT_ONCE = 9


def work(constants: Constants, sampler: Sampler, tolerance: float) -> float:
    """The gradient evaluations that Theorem 3.1 needs: the batch size times `iterations`."""
    return unrounded_iterations(constants, sampler, tolerance) * float(sampler.batch_size)


def optimal_batch_size(
    constants: Constants, sampler: Callable[[int, int], Sampler], tolerance: float
) -> int:
    """The batch size with the least `work`, and the smallest if several tie.

    Up to it the step size grows at least in proportion to the batch size, and beyond it more
    slowly. It minimises a bound, which the measured work need not follow.

    Args:
        constants: The problem's constants.
        sampler: A factory, called as `sampler(n, batch_size)`. For `nice` (uniform, without
            replacement) and `independent` on convex losses there is a formula.
            Otherwise a search narrows down on the best size,
            which it finds if the work falls and then rises, or if n is at most 64.
        tolerance: The target for `E|x - x*|^2 / |x0 - x*|^2`.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1, 0], [0, 2], [1, 1], [3, -1]], [1, -1, 2, 0], l2=0.1)
        >>> sj.theory.optimal_batch_size(sj.theory.constants(problem), sj.samplers.nice, 1e-3)
        4
    """
    require_constants(constants)
    if not callable(sampler):
        raise ValueError(
            "optimal_batch_size needs a sampler's factory, such as sj.samplers.nice, but got a "
            f"{type(sampler).__name__}."
        )
    if sampler in (samplers.single, samplers.full):
        raise ValueError(
            f"{sampler.__name__} has no batch size to choose. Use nice or independent."
        )
    n = constants.n

    def cost(batch_size: int) -> float:
        return work(constants, sampler(n, batch_size), tolerance)

    if sampler in (samplers.nice, samplers.independent) and constants.convex:
        # The work is the larger of two straight lines, so it is least where they cross or end.
        crossing = _crossing(constants, tolerance, is_nice=sampler is samplers.nice)
        return _cheapest_of(cost, [1, math.floor(crossing), math.ceil(crossing), n])
    return cheapest_size(cost, n)


def cheapest_size(cost: Callable[[int], float], n: int) -> int:
    """The first size from 1 to n of least cost, if n is at most 64 or the cost falls then rises."""
    cost = functools.cache(cost)
    low, high = 1, n
    while n > _MAX_EXHAUSTIVE and high - low >= _TRIED_AT_ONCE:
        sizes = sorted({round(size) for size in np.geomspace(low, high, _TRIED_AT_ONCE)})
        best = sizes.index(_cheapest_of(cost, sizes))
        low, high = sizes[max(best - 1, 0)], sizes[min(best + 1, len(sizes) - 1)]
    return _cheapest_of(cost, range(low, high + 1))


def _cheapest_of(cost: Callable[[int], float], sizes: Sequence[int]) -> int:
    costs = np.array([cost(size) for size in sizes])
    return sizes[int(np.argmax(costs <= costs.min() * (1 + 1e-12)))]


def _crossing(constants: Constants, tolerance: float, *, is_nice: bool) -> float:
    """The batch size at which smoothness and noise limit the step size equally."""
    n, smoothness = constants.n, constants.smoothness
    noise = noise_scale(constants, tolerance) * float(
        np.mean(constants.squared_gradient_norms) - is_nice * constants.squared_mean_gradient
    )
    excess = noise - constants.max_smoothness
    if excess <= 0:
        return 1.0
    crossing = n * (excess + is_nice * smoothness) / (excess + n * smoothness)
    return min(max(crossing, 1.0), n)


def importance(constants: Constants, *, by: str = "smoothness", mix: float = 0.5) -> np.ndarray:
    """Scores that sum to 1, for a sampler's `importance=`.

    Args:
        constants: The problem's constants.
        by: "smoothness" favours rows by L_i, which makes the expected smoothness depend on the
            mean L_i and not on the largest. "noise" favours them by the norm of their gradient
            at the optimum, which lowers the noise. "both" mixes those two.
        mix: The share of the scores that follows `by`, the rest being uniform; for "both", the
            share that follows smoothness. The default is partially biased sampling, whose bound
            on the work is at most twice the uniform one. At 1 the other constant can blow up.

    Example:
        >>> import sgdjax as sj
        >>> sj.theory.importance(sj.theory.constants(example_smoothness=[1, 1, 1, 7]))
        array([0.175, 0.175, 0.175, 0.475])
    """
    require_constants(constants)
    if by not in ("smoothness", "noise", "both"):
        raise ValueError(f"by must be 'smoothness', 'noise' or 'both', but got {by!r}.")
    mix = number("mix", mix, allow_zero=True)
    if mix > 1:
        raise ValueError(f"mix must be between 0 and 1, but got {mix:g}.")
    favoured = _by_noise(constants) if by == "noise" else _shares(constants.example_smoothness)
    rest = _by_noise(constants) if by == "both" else 1 / constants.n
    scores = mix * favoured + (1 - mix) * rest
    if not np.all(scores > 0):
        raise ValueError(
            f"With by={by!r} and mix={mix:g}, row {np.argmin(scores)} has a score of 0 and would "
            "never be drawn. Use by='smoothness' or by='noise' with a mix below 1."
        )
    return scores


def balanced_mix(constants: Constants, tolerance: float) -> float:
    """The `mix` for `importance(by="both")` that gives single rows the best bound on the work."""
    require_constants(constants)
    least_noise = float(np.mean(np.sqrt(constants.squared_gradient_norms))) ** 2
    smoothness = constants.mean_smoothness
    return smoothness / (smoothness + noise_scale(constants, tolerance) * least_noise)


def smoothest_importance(constants: Constants) -> Callable[[float], np.ndarray]:
    """The `importance` that gives `independent` its least expected smoothness, on convex losses.

    It is a function of the batch size, since row i gets the probability `L_i / (L_i + b)`, with
    b set so that they sum to the batch size.
    """
    shares = importance(constants, mix=1)

    def scores(batch_size: float) -> np.ndarray:
        if batch_size >= constants.n:
            return np.ones(constants.n)
        offset = scipy.optimize.brentq(
            lambda offset: np.sum(shares / (shares + offset)) - batch_size,
            0,
            1 / batch_size,
            xtol=np.finfo(float).tiny,
        )
        return shares / (shares + offset)

    return scores


def _by_noise(constants: Constants) -> np.ndarray:
    return _shares(np.sqrt(constants.squared_gradient_norms))


def _shares(values: np.ndarray) -> np.ndarray:
    return values / values.sum() if values.any() else np.full(len(values), 1 / len(values))
