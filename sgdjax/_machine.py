"""What this process may use of the computer: under Slurm or Docker, less than all of it."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@functools.cache
def core_count() -> int:
    """The cores that this process may use."""
    import joblib

    return joblib.cpu_count()


def host_memory() -> int:
    """The bytes of main memory that this process may use."""
    return min(psutil.virtual_memory().total, *_cgroup_limits(), *_address_space_left(), 2**63)


def readable_bytes(count: float) -> str:
    """A size for a message, such as "1.5 GB"."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.2g} MB"


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's Linux control group, and of those that contain it."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        # Version 2 of control groups names no controller.
        if file := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            for folder in (Path(group.lstrip("/")) / file).parents:
                with contextlib.suppress(OSError, ValueError):  # No file, or "max".
                    yield int((_CGROUPS / controller / folder / file).read_text())


def _address_space_left() -> Iterator[int]:
    """What `ulimit -v` leaves. JAX reserves gigabytes of addresses that it never fills."""
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            yield max(limit - process.memory_info().vms, 1)
