"""What a step costs on this device."""

import dataclasses
import time
from typing import Any

import numpy as np
import xarray as xr

from sgdjax.engine import dispatch
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job, JobResults
from sgdjax.engine.metrics import Metrics
from sgdjax.problems import Problem
from sgdjax.sweeping.api import checked_sweep

# Long enough that a call's own cost, a few milliseconds, hardly counts.
_SHORTEST_TIMING = 0.08


def seconds_per_step(problem: Problem, **arguments: Any) -> xr.DataArray:
    """Measures a step of one run on its own at each batch size, compilation aside.

    Args:
        problem: What to minimise.
        **arguments: Those of `sj.sweep`. The seeds and the length may be left out.
    """
    length = {} if arguments.get("epochs") or arguments.get("steps") else {"steps": 1}
    checked = checked_sweep(problem, **{"seeds": 1, **arguments, **length, "checkpoint": None})
    grid = checked.grid
    jobs = checked.jobs
    firsts = range(0, len(jobs), len(jobs) // len(grid.batch_sizes))
    seconds = [_time_one_run(problem, jobs[index]) for index in firsts]
    timed = xr.DataArray(seconds, {"batch_size": grid.batch_sizes.labels}, name="seconds_per_step")
    return timed if grid.batch_sizes.is_dimension else timed.squeeze("batch_size")


def _time_one_run(problem: Problem, job: Job) -> float:
    points = {name: values[:1] for name, values in job.points.items()}

    def seconds(steps: int) -> float:
        one = dataclasses.replace(
            job, points=points, seeds=job.seeds[:1], stops=np.array([0, steps])
        )
        began = time.perf_counter()
        for _ in dispatch.run(
            problem, Metrics(None, None, ()), [JobResults.blank(one, 1)], Devices.current()
        ):
            pass
        return time.perf_counter() - began

    steps = 4
    while (fastest := min(seconds(steps), seconds(steps))) < _SHORTEST_TIMING:
        steps *= 4
    return fastest / steps
