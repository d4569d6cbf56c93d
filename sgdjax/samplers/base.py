"""The interface of a sampler, and checks on the sizes and importance scores that samplers take."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._arguments import is_traced, whole_number
from sgdjax.samplers.hashing import WORD

#: Positive scores, or a function of the batch size that gives them.
Importance: TypeAlias = Any | Callable[[Any], Any]


class Batch(NamedTuple):
    """Rows of the data, weighted so that `sum(weights * losses)` estimates the mean loss.

    Padding has weight 0 and a valid index.
    """

    indices: jax.Array
    weights: jax.Array


class SecondMoments(NamedTuple):
    """What the theory needs to know of a sampling, in float64.

    For any vectors `u_i`, the batch's estimate of their mean has

        E|estimate|^2 = mean_weight * |mean(u)|^2 + sum_i weights[i] * |u_i|^2.

    Attributes:
        mean_weight: The factor of the squared mean.
        weights: One for each row, or for each group if there are `groups`.
        inclusion: For each row, the probability that a batch holds it.
        groups: For rows that are drawn together, a matrix, dense or sparse, with a column for
            each row of the data. The sum above then runs over the rows of `groups @ u`.
            A partition has a row of zeros and ones for each block.
    """

    mean_weight: float
    weights: np.ndarray
    inclusion: np.ndarray
    groups: Any = None


class Sampler(abc.ABC):
    """A pytree that draws batches of one fixed shape.

    Attributes:
        n: The number of rows. Static.
        batch_size: The mean number of rows in a batch, or in the first if they grow. A leaf, so it
            can be vmapped over.
        capacity: The length of a batch's arrays, padding included. Static.
    """

    n: int
    batch_size: Any
    capacity: int

    #: Whether `padded` keeps the batches the same, so that batch sizes can share a program.
    can_pad: ClassVar[bool] = False

    @abc.abstractmethod
    def draw(self, key: jax.Array, step: ArrayLike) -> Batch:
        """The batch of a step. One key serves all steps of a run."""

    def second_moments(self) -> SecondMoments:
        """The moments that the theory needs."""
        raise ValueError(
            f"The theory does not cover the sampler {type(self).__name__}, which gives no "
            "second_moments(). Use a numeric learning_rate."
        )

    def count(self, batch: Batch) -> ArrayLike:
        """How many gradients the batch costs."""
        return jnp.count_nonzero(batch.weights)

    def rows_in(self, steps: Any) -> np.ndarray:
        """The mean number of rows in a run's first `steps` batches. This is not for tracing."""
        return np.asarray(steps) * np.asarray(self.batch_size).item()

    def padded(self, capacity: int) -> Self:
        """A sampler that draws the same batches into longer arrays."""
        capacity = whole_number("capacity", capacity, minimum=self.capacity)
        return dataclasses.replace(self, capacity=capacity)  # type: ignore[type-var]

    @property
    def name(self) -> str:
        """What results call the sampler."""
        return type(self).__name__.lower()

    @property
    def is_padded(self) -> bool:
        """Whether a batch can hold padding, which would spoil a model's batch statistics."""
        return self.capacity != self.batch_size


class FixedSize(Sampler):
    """A sampler whose every batch costs `batch_size` gradients."""

    can_pad = True

    def count(self, batch: Batch) -> ArrayLike:
        return self.batch_size


def require_rows(sampler: Sampler, n: int) -> None:
    """Refuses a sampler that was built for data of another length."""
    if sampler.n != n:
        raise ValueError(
            f"The sampler draws from {sampler.n} rows, but the problem has {n}. "
            f"Build it with n={n}."
        )


def checked_rows(n: int) -> int:
    """Checks that int32 can index the rows."""
    n = whole_number("n", n)
    if n >= 2**31:
        raise ValueError(f"n must be below 2**31, but got {n}.")
    return n


def checked_sizes(n: int, batch_size: Any, capacity: int | None) -> tuple[int, Any, int]:
    """Checks the sizes of a sampler whose batches hold exactly `batch_size` rows."""
    n = checked_rows(n)
    if is_traced(batch_size):
        if capacity is None:
            raise ValueError("A traced batch_size needs capacity=, the largest that it can be.")
        return n, batch_size, whole_number("capacity", capacity)
    batch_size = whole_number("batch_size", batch_size)
    if batch_size > n:
        raise ValueError(
            f"batch_size {batch_size} is larger than the data, which has {n} rows. Use at most {n}."
        )
    capacity = batch_size if capacity is None else capacity
    return n, batch_size, whole_number("capacity", capacity, minimum=batch_size)


def uniform_weights(batch_size: ArrayLike, slots: jax.Array) -> jax.Array:
    """1 / batch_size in a batch's first `batch_size` slots, and 0 in the padding."""
    return (slots < batch_size).astype(float) / jnp.asarray(batch_size, float)


def normalized_importance(importance: Importance, batch_size: Any, *lengths: int) -> np.ndarray:
    """The scores, which must have one of these lengths, scaled to sum to 1."""
    require_concrete(batch_size, "importance")
    scores = importance(batch_size) if callable(importance) else importance
    scores = positive_array("importance", scores, *lengths)
    scores = scores / scores.max()
    # 32 random bits cannot tell a smaller probability from 0, and its weight would overflow.
    scores = np.maximum(scores, 2 * scores.mean() / WORD)
    return scores / scores.sum()


def capped_probabilities(shares: np.ndarray, total: float) -> np.ndarray:
    """`min(1, scale * shares)`, with the scale that makes them sum to `total`."""
    if total == len(shares):
        return np.ones_like(shares)
    descending = np.sort(shares)[::-1]
    scales = (total - np.arange(len(shares))) / np.cumsum(descending[::-1])[::-1]
    return np.minimum(1, scales[np.argmax(scales * descending <= 1)] * shares)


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
