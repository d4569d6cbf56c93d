"""One smooth curve through the races of a tuning, which each ran on seeds of their own."""

import numpy as np
from scipy import interpolate, optimize

#: The candidates of a race share their luck, but for about this share of a seed's noise.
_UNSHARED_NOISE = 0.5
#: How much the curve is expected to bend, as a multiple of its height for each unit of x squared.
_TYPICAL_BEND = 0.5


def fit_response(
    x: np.ndarray, y: np.ndarray, races: np.ndarray, seeds: np.ndarray, noise: float
) -> interpolate.PchipInterpolator:
    """The curve with one minimum that best fits `y = curve(x) + the race's luck`.

    This is a smoothing spline with a random effect for each race, held to fall and then rise.

    Args:
        x: Each trial's position. At least two must differ.
        y: Its mean over seeds.
        races: A label that the trials on the same seeds share.
        seeds: The number of those seeds.
        noise: The standard deviation of one seed's value.
    """
    knots, knot_of = np.unique(x, return_inverse=True)
    _, first_trial, race_of = np.unique(races, return_index=True, return_inverse=True)
    count, gaps = len(knots), np.diff(knots)
    # The unknowns are the first value, the slope up to each further knot, and each race's luck.
    unknowns = np.eye(count + len(first_trial))
    slopes, luck = unknowns[1:count], unknowns[count:]
    values = np.cumsum([unknowns[0], *(gaps[:, None] * slopes)], axis=0)
    bends = np.diff(slopes, axis=0) / np.sqrt(gaps[1:] + gaps[:-1])[:, None]

    # Each row is divided by its expected size, in units of `noise`.
    weights = np.sqrt(seeds) / _UNSHARED_NOISE
    rows = np.vstack(
        [
            weights[:, None] * (values[knot_of] + luck[race_of]),
            np.sqrt(seeds[first_trial])[:, None] * luck,
            noise / (_TYPICAL_BEND * np.ptp(y) or 1) * bends,
        ]
    )
    wanted = np.pad(weights * y, (0, len(rows) - len(y)))

    def fit_with_minimum_at(knot: int) -> optimize.OptimizeResult:
        low, high = np.full((2, len(unknowns)), [[-np.inf], [np.inf]])
        high[1 : knot + 1], low[knot + 1 : count] = 0, 0
        return optimize.lsq_linear(rows, wanted, (low, high), method="bvls")

    best = min(map(fit_with_minimum_at, range(count)), key=lambda fit: fit.cost)
    return interpolate.PchipInterpolator(knots, values @ best.x)
