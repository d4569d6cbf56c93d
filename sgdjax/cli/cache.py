"""Keeps compiled programs between commands, in JAX's persistent compilation cache."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

_MAX_BYTES = 2**28


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """Turns the cache on, unless the user has their own. Enter this before JAX is imported.

    A full disk or a crash leaves entries cut short, which JAX warns of on every later use and
    never replaces. So its warning empties the cache, and the programs are compiled again.
    """
    folder = platformdirs.user_cache_path("sgdjax", appauthor=False) / "programs"
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not _is_writable(folder):
        yield
        return
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    show = warnings.showwarning

    def empty_or_show(message: Warning | str, *details: Any) -> None:
        if "persistent compilation cache entry" not in str(message):
            return show(message, *details)
        for entry in folder.glob("[!.]*"):
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.showwarning = empty_or_show  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)
