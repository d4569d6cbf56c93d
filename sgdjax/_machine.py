"""What this computer offers."""

import os

import psutil


def core_count() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def host_memory() -> int:
    """The main memory, in bytes."""
    return psutil.virtual_memory().total


def readable_bytes(count: float) -> str:
    """A size for a message, such as "1.5 GB"."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.2g} MB"
