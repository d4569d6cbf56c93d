"""Runs that show what a method really needs to reach a tolerance."""

import dataclasses
import math
import time
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from sgdjax import sweeping
from sgdjax.planning.modes import MOST_STEPS
from sgdjax.problems import Problem

_GROWTH = 4
_RECORDS = 200
#: Long enough that what a sweep costs beside its steps hardly counts.
_SHORTEST_TIMING = 0.25


class Measured(NamedTuple):
    """A sweep of the squared distance, read against a tolerance."""

    result: xr.Dataset
    tolerance: float

    @property
    def errors(self) -> np.ndarray:
        """By record, the mean over seeds relative to the start's."""
        means = self.result["squared_distance"].values.mean(axis=0)
        return means / means[0]

    @property
    def work(self) -> np.ndarray:
        """By record, the mean number of gradient evaluations."""
        return self.result["gradient_evaluations"].values.mean(axis=0)

    @property
    def crossing(self) -> float | None:
        """The work at which the mean first reaches the tolerance, between the records around it."""
        after = int(np.argmax(self.errors <= self.tolerance))
        if not after:
            return None
        around = [after, after - 1]
        if np.ptp(self.result["step"].values[around]) == 1:
            return float(self.work[after])
        logs = np.log(np.maximum(self.errors[around], np.finfo(float).tiny))
        return float(np.interp(math.log(self.tolerance), logs, self.work[around]))


@dataclasses.dataclass(frozen=True)
class Runs:
    """One method on one problem. `arguments` are those of `sj.sweep`, less the length."""

    problem: Problem
    arguments: dict[str, Any]
    tolerance: float

    def measure(self, steps: int, **settings: Any) -> Measured:
        fixed = {"metrics": ["squared_distance"], "keep_params": False, "spacing": "log"}
        given = {**self.arguments, "steps": steps, "records": _RECORDS, **fixed, **settings}
        return Measured(sweeping.sweep(self.problem, **given), self.tolerance)

    def until_crossing(self, first: int, most: int, **settings: Any) -> Measured:
        """Ever longer runs from `first` steps on, until one reaches the tolerance or `most`."""
        most = min(most, MOST_STEPS)
        while True:
            measured = self.measure(min(first, most), **settings)
            if first >= most or measured.crossing or measured.result["diverged"].any():
                return measured
            first *= _GROWTH

    def seconds_per_step(self, most: int) -> float:
        """Of all the seeds together, compilation aside, from runs of at most this many steps."""
        steps = min(_RECORDS, most)
        self.measure(steps, progress=False)
        while True:
            began = time.perf_counter()
            self.measure(steps, progress=False)
            seconds = time.perf_counter() - began
            if seconds >= _SHORTEST_TIMING or steps >= most:
                return seconds / steps
            steps = min(_GROWTH * steps, most)
