"""Tells the user how far a sweep has come."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax

Progress: TypeAlias = bool | Callable[[float], None] | None


@contextlib.contextmanager
def reporter(progress: Progress, label: str) -> Iterator[Callable[[float], None]]:
    """A function of the fraction done: the user's own, one that draws a bar, or one that idles."""
    if callable(progress):
        yield progress
        return
    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty() and jax.process_index() == 0
    if not progress:
        yield lambda fraction: None
        return
    import rich.console
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True)) as bar:
        task = bar.add_task(label, total=1)
        yield lambda fraction: bar.update(task, completed=fraction)
