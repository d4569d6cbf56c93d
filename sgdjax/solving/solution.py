"""What a solve reports: its progress while it runs, and its result."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from sgdjax._arrays import frozen
from sgdjax._pytree import PyTree

_SECONDS_BEFORE_SHOWING = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """The outcome of `solve`.

    Attributes:
        params: The minimiser, in read-only float64 arrays; without convergence, the last point.
            For an Equinox or Flax NNX model, it is the whole module.
        loss: The objective at `params`.
        converged: Whether `params` passed a test of optimality.
        message: What was found, in a sentence or two.
        unique: False without convergence, or if other minimisers may lie next to this one.
    """

    params: PyTree
    loss: float
    converged: bool
    message: str
    unique: bool = True

    def __post_init__(self) -> None:
        # Every caller gets the same solution, so none may change it.
        if isinstance(self.params, np.ndarray):
            object.__setattr__(self, "params", read_only(self.params))
        object.__setattr__(self, "unique", bool(self.converged and self.unique))


def read_only(params: PyTree) -> PyTree:
    """A copy in read-only float64 arrays."""
    return jax.tree.map(lambda leaf: frozen(np.array(leaf, np.float64)), params)


def found(params: PyTree, loss: float, *, unique: bool = True) -> Solution:
    """The solution of a solve that converged."""
    message = "Converged." if unique else "Converged, but the minimiser may not be unique."
    return Solution(params, loss, True, message, unique)


def gave_up(params: PyTree, loss: float) -> Solution:
    """The solution of a solve that ran out of steps or of precision."""
    message = (
        "The solve for the optimum did not converge. Standardising the features or a larger l2 "
        "makes it easier."
    )
    return Solution(params, loss, False, message)


class Progress:
    """Counts passes over the data. It stays silent off a terminal, and at first."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._is_wanted = sys.stderr is not None and sys.stderr.isatty()
        self._began = time.monotonic()
        self._passes = 0
        self._error = ""
        self._status: Any = None

    def show(self, relative_error: float) -> None:
        """Notes an estimate of how far the objective is above its minimum."""
        self._error = f", relative error about {abs(relative_error):.0e}"
        self.tick()

    def tick(self) -> None:
        """Notes one pass over the data."""
        self._passes += 1
        seconds = time.monotonic() - self._began
        if not self._is_wanted or seconds < _SECONDS_BEFORE_SHOWING:
            return
        text = f"Solving for the optimum: {seconds:.0f} s, {self._passes} passes{self._error}"
        if self._status is None:
            from rich.console import Console

            self._status = self._cleanup.enter_context(Console(stderr=True).status(text))
        self._status.update(text)


@contextlib.contextmanager
def shown_progress() -> Iterator[Progress]:
    """A `Progress` whose line is cleared afterwards."""
    with contextlib.ExitStack() as cleanup:
        yield Progress(cleanup)
