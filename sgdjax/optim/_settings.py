"""Checks on a rule's settings. Tracers pass, since sweeps and `inject_hyperparams` send them."""

from typing import Any

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from sgdjax._arguments import is_traced, number, whole_number


def check_rate(learning_rate: optax.ScalarOrSchedule) -> None:
    """Requires a schedule or a number. Zero is allowed, because warm-up schedules inject it."""
    if not (callable(learning_rate) or is_traced(learning_rate)):
        number("learning_rate", _widened(learning_rate), allow_zero=True)


def check_positive(**settings: Any) -> None:
    """Requires finite numbers above zero."""
    for name, value in _known(settings).items():
        number(name, value)


def check_count(**settings: Any) -> None:
    """Requires whole numbers above zero."""
    for name, value in _known(settings).items():
        whole_number(name, value)


def check_decay(**settings: Any) -> None:
    """Requires the weight of the past in a running average, which lies in [0, 1)."""
    for name, value in _known(settings).items():
        if not (_is_real(value) and 0 <= value < 1):
            raise ValueError(
                f"{name} must be at least 0 and below 1, such as 0.9, but got {value}."
            )


def check_finite(**settings: Any) -> None:
    """Requires finite numbers of either sign."""
    for name, value in _known(settings).items():
        if not (_is_real(value) and np.isfinite(value)):
            raise ValueError(f"{name} must be a finite number, but got {value}.")


def rate_at(learning_rate: optax.ScalarOrSchedule, count: jax.Array) -> ArrayLike:
    """The learning rate after `count` steps."""
    return learning_rate(count) if callable(learning_rate) else learning_rate


def _known(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: _widened(value) for name, value in settings.items() if not is_traced(value)}


def _widened(value: Any) -> Any:
    """Arrays as Python values: NumPy does not take bfloat16 for a number, and `jit` would trace."""
    return np.asarray(value).tolist() if isinstance(value, jax.Array) else value


def _is_real(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)
