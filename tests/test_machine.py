import subprocess
import sys

import pytest

from sgdjax import _machine


@pytest.mark.parametrize(
    "groups, files",
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": 5000, "slurm/job/step/memory.max": "max"}),
        ("0::/", {"memory.max": 5000}),
        ("3:cpu:/\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 5000}),
    ],
)
def test_memory_follows_the_tightest_control_group(groups, files, tmp_path, monkeypatch):
    for name, text in {**files, "own": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(_machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_machine, "_OWN_CGROUPS", tmp_path / "own")
    assert _machine.host_memory() == 5000


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's limits")
def test_memory_and_cores_follow_the_limits_of_the_process():
    script = """
import os, resource
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
from sgdjax._machine import core_count, host_memory
assert core_count() == 1 and 2**29 < host_memory() < 2**31
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
