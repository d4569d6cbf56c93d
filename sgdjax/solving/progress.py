"""A line on the terminal while a slow solve runs."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

_SECONDS_BEFORE_SHOWING = 1.0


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
def shown() -> Iterator[Progress]:
    """A `Progress` whose line is cleared afterwards."""
    with contextlib.ExitStack() as cleanup:
        yield Progress(cleanup)
