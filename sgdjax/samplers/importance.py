"""From a user's `importance` to probabilities, on the host in float64."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from sgdjax._arguments import is_traced
from sgdjax.samplers.choosing import WORD

#: Positive scores, or a function of the batch size that gives them.
Importance: TypeAlias = Any | Callable[[Any], Any]


def shares(importance: Importance, batch_size: Any, *lengths: int) -> np.ndarray:
    """The scores, which must have one of these lengths, scaled to sum to 1."""
    require_concrete(batch_size, "importance")
    scores = importance(batch_size) if callable(importance) else importance
    scores = positive_array("importance", scores, *lengths)
    scores = scores / scores.max()
    # A draw cannot tell a smaller share from 0, and the row's weight would overflow.
    scores = np.maximum(scores, 2 * scores.mean() / WORD)
    return scores / scores.sum()


def capped(shares: np.ndarray, total: float) -> np.ndarray:
    """`min(1, scale * shares)`, with the scale that makes them sum to `total`."""
    if total == len(shares):
        return np.ones_like(shares)
    falling = np.sort(shares)[::-1]
    scales = (total - np.arange(len(shares))) / np.cumsum(falling[::-1])[::-1]
    return np.minimum(1, scales[np.argmax(scales * falling <= 1)] * shares)


def positive_array(name: str, values: Any, *lengths: int) -> np.ndarray:
    """Requires a vector of positive, finite numbers that has one of these lengths."""
    if is_traced(values):
        raise ValueError(f"{name} cannot be traced. Build the sampler outside jit and pass it in.")
    array = np.asarray(values)
    if array.dtype.kind not in "iuf" or array.ndim != 1 or len(array) not in lengths:
        got = f"shape {array.shape}" if array.dtype.kind in "iuf" else f"{values!r:.60}"
        expected = " or ".join(map(str, dict.fromkeys(lengths)))
        raise ValueError(f"{name} must be {expected} positive numbers, but got {got}.")
    bad = np.flatnonzero(~((array > 0) & (array < np.inf)))
    if len(bad):
        raise ValueError(
            f"{name} must be positive and finite, but {name}[{bad[0]}] is {array[bad[0]]}. "
            "What is never drawn would bias the gradient, so give it a small positive value."
        )
    return array.astype(np.float64)


def require_concrete(batch_size: Any, reason: str) -> None:
    """Refuses a traced batch size where tables must be built from it."""
    if is_traced(batch_size):
        raise ValueError(
            f"A sampler with {reason} cannot take a traced batch_size. Build one for each batch "
            "size, with the same capacity=, and stack them."
        )
