"""Importance scores: which rows to draw more often."""

from collections.abc import Callable

import numpy as np
import scipy.optimize

from sgdjax._arguments import number
from sgdjax.theory.base import Constants
from sgdjax.theory.convergence import noise_scale
from sgdjax.theory.sampling import require_constants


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
