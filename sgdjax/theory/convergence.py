"""Step sizes, and the bounds that hold for them: on the last iterate, and on the average."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._arguments import number, whole_number
from sgdjax._pytree import pytree
from sgdjax.samplers import Sampler
from sgdjax.theory.base import Constants
from sgdjax.theory.sampling import expected_smoothness, gradient_noise, require_constants

# A step size that has been through float32 still counts as itself.
_ROUNDING = 1 + 1e-6


def step_size(constants: Constants, sampler: Sampler, tolerance: float | None = None) -> float:
    """The largest step size that the theory allows: `1 / (2 ES)`, with ES the expected smoothness.

    This is Theorem 3.1 of Gower et al., "SGD: General Analysis and Improved Rates" (2019).
    With a `tolerance`, it is also small enough that SGD settles within
    `E|x - x*|^2 <= tolerance * |x0 - x*|^2`, which it reaches after `iterations` steps.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1, 0], [0, 2], [1, 1], [3, -1]], [1, -1, 2, 0], l2=0.1)
        >>> round(sj.theory.step_size(sj.theory.constants(problem), sj.samplers.nice(4, 2)), 4)
        0.0929
    """
    tolerance = None if tolerance is None else number("tolerance", tolerance)
    smoothness = expected_smoothness(constants, sampler)
    if smoothness == 0:
        raise ValueError("The objective has no curvature, as when X is all zeros. Use l2 > 0.")
    if tolerance is None:
        return 1 / (2 * smoothness)
    scale = noise_scale(constants, tolerance)
    return 1 / (2 * max(smoothness, scale * gradient_noise(constants, sampler)))


def iterations(constants: Constants, sampler: Sampler, tolerance: float) -> int:
    """The steps after which `step_size(constants, sampler, tolerance)` is sure to meet it."""
    return math.ceil(unrounded_iterations(constants, sampler, tolerance))


def unrounded_iterations(constants: Constants, sampler: Sampler, tolerance: float) -> float:
    """`iterations` as a smooth function of the constants."""
    tolerance = number("tolerance", tolerance)
    rate = step_size(constants, sampler, tolerance) * constants.strong_convexity
    # Half of the tolerance goes to the noise, if there is any.
    return max(0.0, math.log((1 if constants.is_noiseless else 2) / tolerance) / rate)


def noise_scale(constants: Constants, tolerance: float) -> float:
    """2 / (eps mu): a gradient noise times this limits the step size as a smoothness would."""
    tolerance = number("tolerance", tolerance)
    mu, distance = constants.strong_convexity, constants.initial_squared_distance
    if distance == 0:
        raise ValueError(
            "A tolerance is relative to the distance from the start to the optimum, which is 0 "
            "here. Start elsewhere, with init=."
        )
    return 2 / (tolerance * distance * mu)


@pytree
class SwitchingSchedule:
    """An Optax schedule: `initial` for `k <= switch_step`, then `(2k + 1) / ((k + 1)^2 mu)`."""

    initial: Any
    switch_step: Any  # A float, since it can exceed the range of int32.
    strong_convexity: Any

    def __call__(self, count: ArrayLike) -> jax.Array:
        k = jnp.asarray(count, float)
        decayed = (2 - 1 / (k + 1)) / ((k + 1) * self.strong_convexity)
        return jnp.where(k <= self.switch_step, self.initial, decayed)


def switching_schedule(constants: Constants, sampler: Sampler) -> SwitchingSchedule:
    """Theorem 3.2's step sizes: 1 / (2 ES) until step `4 ceil(ES / mu)`, then falling as 1 / k.

    ES is the expected smoothness, and mu the strong convexity. Unlike a constant step size, these
    converge to the optimum itself.
    """
    initial, mu = step_size(constants, sampler), constants.strong_convexity
    # Rounding in a ratio that is a whole number must not push it to the next one.
    return SwitchingSchedule(initial, 4.0 * math.ceil((1 - 1e-14) / (2 * initial * mu)), mu)


def bound(
    constants: Constants, sampler: Sampler, learning_rate: float | SwitchingSchedule, steps: Any
) -> Any:
    """The proved bound on `E|x_k - x*|^2` of plain SGD, with or without proximal steps.

    At a constant step size g it is `(1 - g mu)^k |x0 - x*|^2 + 2 g sigma^2 / mu`. The theorems are
    those of Gower et al., "SGD: General Analysis and Improved Rates" (2019).

    Args:
        constants: The problem's constants.
        sampler: The sampler that SGD uses.
        learning_rate: A number up to `step_size(constants, sampler)`, for Theorem 3.1, or
            `switching_schedule(constants, sampler)`, for Theorem 3.2.
        steps: A number of steps k, or an array of them.

    Returns:
        A float64 with the shape of `steps`.
    """
    k = _checked_steps(steps)
    if callable(learning_rate):
        _require_own_schedule(constants, sampler, learning_rate)
        return _switching_bound(constants, sampler, learning_rate, k.astype(float))[()]
    rate = _checked_rate(learning_rate, step_size(constants, sampler), "1/(2 ES)")
    return _constant_bound(constants, sampler, rate, k)[()]


def averaged_step_size(constants: Constants, sampler: Sampler, steps: int | None = None) -> float:
    """The largest step size that the theory allows for `averaged(sgd)`: `1 / (4 ES)`.

    It needs convex losses, but no strong convexity. With `steps`, it is the one up to that limit
    whose `averaged_bound` is least after so many. That bound then falls as `1 / sqrt(steps)`.

    Example:
        >>> import sgdjax as sj
        >>> constants = sj.theory.constants(example_smoothness=[1, 2, 5], convex=True)
        >>> sj.theory.averaged_step_size(constants, sj.samplers.single(3))
        0.05
    """
    require_constants(constants)
    if not constants.convex:
        raise ValueError("The theory of averaging needs every example's loss to be convex.")
    limit = step_size(constants, sampler) / 2
    if steps is None:
        return limit
    from_start, from_noise = _averaged_terms(constants, sampler, whole_number("steps", steps))
    return min(limit, math.sqrt(from_start / from_noise)) if from_start * from_noise else limit


def averaged_bound(constants: Constants, sampler: Sampler, learning_rate: Any, steps: Any) -> Any:
    """The proved bound on the mean suboptimality of `averaged(sgd)`, which holds even if mu is 0.

    With `r0 = |x0 - x*|^2` for any minimiser x*, and a step size g, after k steps it is

        r0 / (g k) + 2 g sigma^2 (1 + 1 / k),   or with proximal steps,
        7 r0 / (4 g k) + 4 g sigma^2

    Args:
        constants: The problem's constants.
        sampler: The sampler that SGD uses.
        learning_rate: A number up to `averaged_step_size(constants, sampler)`.
        steps: A number of steps k, or an array of them. At 0 the bound is infinite.
    """
    k = _checked_steps(steps)
    rate = _checked_rate(learning_rate, averaged_step_size(constants, sampler), "1/(4 ES)")
    from_start, from_noise = _averaged_terms(constants, sampler, np.maximum(k, 1))
    return np.where(k > 0, from_start / rate + from_noise * rate, np.inf)[()]


def _averaged_terms(constants: Constants, sampler: Sampler, k: Any) -> tuple[Any, Any]:
    """The factors of 1 / g and of g in `averaged_bound`. docs/theory.md derives them."""
    start, noise = constants.initial_squared_distance / k, gradient_noise(constants, sampler)
    return (7 / 4 * start, 4 * noise) if constants.has_prox else (start, 2 * noise * (1 + 1 / k))


def _checked_steps(steps: Any) -> np.ndarray:
    k = np.asarray(steps)
    if k.dtype.kind not in "iuf" or not np.all((k >= 0) & (k < np.inf) & (k == np.floor(k))):
        raise ValueError(f"steps must be whole numbers, none negative, but got {steps}.")
    return k


def _checked_rate(learning_rate: Any, limit: float, formula: str) -> float:
    rate = number("learning_rate", learning_rate)
    if rate > limit * _ROUNDING:
        raise ValueError(
            f"The bound holds for a learning_rate of at most {formula} = {limit:.6g}, but got "
            f"{rate:g}. ES is the expected smoothness. Use a smaller rate, or a larger batch."
        )
    return rate


def _constant_bound(constants: Constants, sampler: Sampler, rate: float, k: Any) -> np.ndarray:
    mu, noise = constants.strong_convexity, gradient_noise(constants, sampler)
    return _decay(rate * mu, k) * constants.initial_squared_distance + 2 * rate * noise / mu


def _switching_bound(
    constants: Constants, sampler: Sampler, schedule: SwitchingSchedule, k: np.ndarray
) -> np.ndarray:
    mu, start = constants.strong_convexity, constants.initial_squared_distance
    noise = gradient_noise(constants, sampler)
    rate, switch = float(schedule.initial), float(schedule.switch_step)
    late = np.maximum(k, switch)
    stated = 8 * noise / (mu**2 * late) + start * np.square(switch / (math.e * late))
    # For ES / mu just above 1, what the one-step inequality proves is a little weaker than that.
    last = np.minimum(late, switch + 1)
    decay = _decay(rate * mu, last)
    at_last = decay * start + (1 - decay) * 2 * rate * noise / mu
    proved = (last**2 * at_last + 8 * noise * (late - last) / mu**2) / late**2
    early = _constant_bound(constants, sampler, rate, k)
    return np.where(k < switch, early, np.maximum(stated, proved))


def _decay(rate: float, k: Any) -> np.ndarray:
    return np.exp(k * np.log1p(-rate))  # 1 - rate itself can round to 1.


def _require_own_schedule(constants: Constants, sampler: Sampler, schedule: Any) -> None:
    own = jax.tree.leaves(switching_schedule(constants, sampler))
    if not (
        isinstance(schedule, SwitchingSchedule)
        and np.allclose(jax.tree.leaves(schedule), own, rtol=_ROUNDING - 1, atol=0)
    ):
        raise ValueError(
            "The theorems do not cover this schedule. Use a number, or the switching_schedule of "
            "the same constants and sampler."
        )
