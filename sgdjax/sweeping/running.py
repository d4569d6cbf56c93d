"""A checked sweep, from its settings to its result."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import jax
import xarray as xr

from sgdjax._arguments import number
from sgdjax._machine import host_memory, readable_bytes
from sgdjax.engine import dispatch
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job, JobResults
from sgdjax.engine.step import Carry
from sgdjax.problems import Problem
from sgdjax.sweeping import checkpoints, provenance
from sgdjax.sweeping.bounds import bound_for, notes_on
from sgdjax.sweeping.grid import Grid
from sgdjax.sweeping.labelling import labelled, without_lone_values
from sgdjax.sweeping.measuring import Optimum, Request, solve_for

# The ledgers, the labelled result and a temporary each hold about one copy.
_COPIES_OF_RESULT = 3


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A sweep whose arguments have been checked. Nothing of its loop is compiled yet.

    Attributes:
        grid: The runs.
        request: What to record.
        jobs: The runs as the engine takes them.
        given: The arguments of `sj.sweep`.
    """

    grid: Grid
    request: Request
    jobs: list[Job]
    given: SimpleNamespace

    @classmethod
    def of(cls, problem: Problem, **arguments: Any) -> "Sweep":
        given = SimpleNamespace(**arguments)
        _check_options(problem, given)
        request = Request.of(problem, given.metrics, given.test)
        grid = Grid.of(problem, given)
        for name in {*request.names, *request.functions} & {axis.name for axis in grid.axes}:
            raise ValueError(f"{name!r} names both a metric and a hyperparameter. Rename one.")
        # Once before the grid is laid out, which could itself exhaust the memory.
        _check_results_fit(grid, request, kept=[])
        jobs = grid.jobs(grid.stops())
        request.check(problem, jobs[0].shapes)
        checked = cls(grid, request, jobs, given)
        for job in jobs:
            _check_results_fit(grid, request, checked._kept(job.shapes))
            dispatch.check_fits(problem, job, Devices.current(given.layout, given.memory))
        return checked

    def run(self, report: Callable[[float], None]) -> xr.Dataset:
        grid, given = self.grid, self.given
        with contextlib.ExitStack() as stack:
            # Hashing large data takes as long as compiling, so they go side by side.
            settings = stack.enter_context(ThreadPoolExecutor(1)).submit(
                provenance.settings_of,
                grid,
                self.jobs,
                self.request,
                jax.dtypes.canonicalize_dtype(float),
            )
            store = None
            if given.checkpoint is not None:
                store = stack.enter_context(checkpoints.opened(given.checkpoint))
            stops = store.claim(grid, settings.result()) if store else grid.stops()

            optimum = Optimum()
            if self.request.needs_optimum:
                optimum = (store and store.optimum(grid)) or solve_for(grid.problem)
            request = self.request.given(optimum)
            has_distance = "squared_distance" in request.names
            bound = bound_for(grid, stops, given.bounds if has_distance else bool(given.bounds))
            metrics = request.for_engine(grid.problem, optimum)

            kept = {"keep_params": given.keep_params, "keep_carry": store is not None}
            by_job = stops.repeat(len(self.jobs) // len(stops), axis=0)
            ledgers = [
                JobResults.blank(
                    dataclasses.replace(job, stops=own), len(metrics.all_names), **kept
                )
                for job, own in zip(self.jobs, by_job, strict=True)
            ]
            if store:
                store.begin(ledgers, optimum)
                stack.callback(store.save, ledgers)
            fractions = dispatch.run(
                grid.problem, metrics, ledgers, Devices.current(given.layout, given.memory)
            )
            for fraction in stack.enter_context(contextlib.closing(fractions)):
                report(fraction)
                if store:
                    store.save_when_due(ledgers)
        report(1.0)

        result = labelled(grid, stops, ledgers, request, metrics, optimum, given.keep_params)
        if bound is not None:
            result["bound"] = bound
        notes = notes_on(grid, stops, bound)
        if optimum.note:
            notes.append(optimum.note)
        result.attrs.update(provenance.attributes(grid, settings.result(), notes))
        return without_lone_values(result, grid)

    def _kept(self, shapes: Carry) -> list[Any]:
        """The leaves of a run that the host keeps: all that resuming needs, or only the result."""
        if self.given.checkpoint is not None:
            return jax.tree.leaves(shapes)
        return jax.tree.leaves(shapes.params) if self.given.keep_params else []


def _check_results_fit(grid: Grid, request: Request, kept: list[Any]) -> None:
    recorded = 8 * grid.horizon.record_count * (len(request.names) + len(request.functions) + 2)
    held = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in kept)
    needed = _COPIES_OF_RESULT * grid.run_count * (recorded + held)
    if needed > host_memory():
        raise ValueError(
            f"The results of {grid.run_count:,} runs need {readable_bytes(needed)}, but this "
            f"machine has {readable_bytes(host_memory())}. Use fewer seeds, grid points or "
            "records, or keep_params=False and no checkpoint."
        )


def _check_options(problem: Problem, given: SimpleNamespace) -> None:
    if not isinstance(problem, Problem):
        raise ValueError(
            "The first argument must be a problem, such as sj.problems.logistic(X, y), "
            f"but got a {type(problem).__name__}."
        )
    if given.layout not in (None, "cpu", "accelerator"):
        raise ValueError(f"layout must be 'cpu' or 'accelerator', but got {given.layout!r}.")
    if given.memory is not None:
        number("memory", given.memory)
