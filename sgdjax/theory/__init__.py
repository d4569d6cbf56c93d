"""What can be proved of SGD, as plain functions of a problem's constants and a sampler.

The analysis is that of Gower et al., "SGD: General Analysis and Improved Rates", ICML 2019
(https://arxiv.org/abs/1901.09401), whose theorems and lemmas are cited by number. A sampler enters
it through two constants: the expected smoothness ES, which is the smoothness of a batch's
objective in the mean, and the gradient noise sigma^2 at the optimum.
"""

from sgdjax.theory.base import Constants
from sgdjax.theory.batching import (
    balanced_mix,
    importance,
    optimal_batch_size,
    smoothest_importance,
    work,
)
from sgdjax.theory.convergence import (
    SwitchingSchedule,
    averaged_bound,
    averaged_step_size,
    bound,
    iterations,
    step_size,
    switching_schedule,
)
from sgdjax.theory.models import constants
from sgdjax.theory.sampling import (
    exact_smoothness,
    expected_smoothness,
    gradient_bound,
    gradient_noise,
    weak_growth,
)

__all__ = [
    "Constants",
    "SwitchingSchedule",
    "averaged_bound",
    "averaged_step_size",
    "balanced_mix",
    "bound",
    "constants",
    "exact_smoothness",
    "expected_smoothness",
    "gradient_bound",
    "gradient_noise",
    "importance",
    "iterations",
    "optimal_batch_size",
    "smoothest_importance",
    "step_size",
    "switching_schedule",
    "weak_growth",
    "work",
]
