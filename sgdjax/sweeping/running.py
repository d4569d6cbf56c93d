"""Runs checked sweeps on the engine, in the precision that they need."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

import jax
import numpy as np
import xarray as xr

from sgdjax.engine import dispatch
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job, JobResults
from sgdjax.engine.metrics import Metrics
from sgdjax.problems import Problem
from sgdjax.problems.identity import data_fingerprint
from sgdjax.sweeping import checkpoints, provenance
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.labelling import Runs, labelled, measure_from_best_known
from sgdjax.sweeping.measuring import Optimum, solve_for
from sgdjax.sweeping.precision import needs_float64

Progress: TypeAlias = bool | Callable[[float], None] | None

# A metered run would overspend if its steps suddenly cost this many times their mean so far.
_COST_MARGIN = 16
# Long enough that a call's own cost, a few milliseconds, hardly counts.
_SHORTEST_TIMING = 0.08


def run(sweeps: Mapping[str, Sweep], report: Callable[[float], None]) -> dict[str, xr.Dataset]:
    """The results of sweeps on one problem. A lone sweep has the name "".

    If float32 turns out too coarse for one of them, all run again in float64, so that they stay
    comparable.
    """
    sweeps = {name: _as_stored(sweep) for name, sweep in sweeps.items()}
    finished: dict[str, Runs] = {}
    is_coarse = any(map(_has_moved_to_float64, sweeps.values()))
    if not is_coarse:
        finished = _run_each(sweeps, report)
        is_coarse = any(map(needs_float64, finished.values()))
    if is_coarse:
        wider = {name: in_float64(sweep) for name, sweep in sweeps.items()}
        left = {name: one or sweeps[name] for name, one in wider.items() if one or not finished}
        finished |= _run_each(left, report)
        for name, runs in finished.items():
            runs.notes += notes_on_precision(runs, sweeps[name])
    report(1.0)
    measure_from_best_known(list(finished.values()))
    return {name: result_of(runs) for name, runs in finished.items()}


@contextlib.contextmanager
def opened(sweep: Sweep) -> Iterator[tuple[Runs, checkpoints.Checkpoint | None]]:
    """The sweep's runs, new or as stored, and its checkpoint, which is locked but not begun."""
    problem, folder = sweep.problem, sweep.given.checkpoint
    with contextlib.ExitStack() as stack:
        # Hashing large data takes as long as compiling, so they go side by side.
        stack.enter_context(ThreadPoolExecutor(1)).submit(data_fingerprint, problem)
        store = None if folder is None else stack.enter_context(checkpoints.opened(folder))
        with sweep.in_its_float():
            runs = _stored_runs(sweep, store) if store else _new_runs(sweep)
        yield runs, store


def _new_runs(sweep: Sweep) -> Runs:
    optimum = solve_for(sweep.problem) if sweep.request.needs_optimum else Optimum()
    request = sweep.request.given(optimum)
    metrics = request.for_engine(sweep.problem, optimum)
    kept = {"keep_params": sweep.keeps_params, "keep_carry": sweep.keeps_carry}
    results = [JobResults.blank(job, len(metrics.all_names), **kept) for job in sweep.jobs]

    def advance() -> Generator[float, None, None]:
        yield from dispatch.run(sweep.problem, metrics, results, sweep.devices)

    return Runs(sweep, request, optimum, sweep.stops(), results, advance)


def _stored_runs(sweep: Sweep, store: checkpoints.Checkpoint) -> Runs:
    store.claim(sweep)
    request = sweep.request.given(store.optimum)
    return Runs(sweep, request, store.optimum, store.stops, store.results, store.run, store.notes)


@contextlib.contextmanager
def naming_the_method(name: str) -> Iterator[None]:
    """Puts a method's name before the message of a `ValueError`."""
    try:
        yield
    except ValueError as error:
        if name == "":
            raise
        kind = type(error) if isinstance(error, checkpoints.CheckpointError) else ValueError
        raise kind(f"Method {name!r}: {error}") from error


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


def time_one_run(problem: Problem, job: Job) -> float:
    """The seconds that a step takes in the job's first run, when it runs alone."""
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


def _run_each(sweeps: Mapping[str, Sweep], report: Callable[[float], None]) -> dict[str, Runs]:
    with contextlib.ExitStack() as stack:
        # Whatever can refuse a sweep does so before the first one runs.
        all_runs, stores = {}, {}
        for name, sweep in sweeps.items():
            with naming_the_method(name):
                all_runs[name], stores[name] = stack.enter_context(opened(sweep))
                _ = all_runs[name].bound
        for store in filter(None, stores.values()):
            store.begin()
        for done, runs in enumerate(all_runs.values()):
            fractions = _spend_budget(runs) if runs.sweep.is_metered else runs.advance()
            with runs.sweep.in_its_float(), contextlib.closing(fractions):
                for fraction in fractions:
                    report((done + fraction) / len(sweeps))
    return all_runs


def _spend_budget(runs: Runs) -> Generator[float, None, None]:
    """Advances in rounds, until each run stands at its first stop past the budget."""
    budget = runs.sweep.horizon.length * runs.sweep.problem.n
    while True:
        for results in runs.results:
            results.end[:] = next_ends(results, budget)
        if all((results.end == results.step).all() for results in runs.results):
            return
        spent = float(np.mean([np.minimum(results.work / budget, 1) for results in runs.results]))
        yield spent
        with contextlib.closing(runs.advance()) as fractions:
            yield from (spent for _ in fractions)


def next_ends(results: JobResults, budget: float) -> np.ndarray:
    """For each run with budget left, a later stop that it is unlikely to overspend by reaching."""
    stops, step, work = results.job.distinct_stops, results.step, results.work
    is_going = (step < stops[-1]) & ((work < budget) | ~np.isin(step, stops))
    # In rows drawn and not in steps, since batches can grow.
    drawn, at_stops = map(results.job.factory.sampler.rows_in, (step, stops))
    affordable = drawn + (budget - work) * drawn / (_COST_MARGIN * np.maximum(work, 1))
    # Runs that end together share a tile, so all go only as far as the costliest can.
    shared = at_stops.searchsorted(affordable[is_going].min(initial=at_stops[-1]), "right") - 1
    following = stops.searchsorted(step, "right").clip(max=len(stops) - 1)
    return np.where(is_going, stops[np.maximum(shared, following)], step)


def result_of(runs: Runs) -> xr.Dataset:
    """The labelled result of finished runs, with its provenance."""
    with runs.sweep.in_its_float():
        result = labelled(runs)
        notes = result.attrs["notes"].splitlines()
        return result.assign_attrs(provenance.attributes(runs.sweep, notes))


def _as_stored(sweep: Sweep) -> Sweep:
    """The sweep in the float and the folder in which its checkpoint continues."""
    if sweep.dtype == "float64" and _has_moved_to_float64(sweep):
        return sweep.changed(checkpoint=_float64_folder(sweep))
    stored = checkpoints.fixed_dtype(sweep.given.checkpoint)
    if sweep.given.dtype is None and stored not in (None, sweep.dtype):
        return sweep.changed(dtype=stored)
    return sweep


def _float64_folder(sweep: Sweep) -> Path | None:
    """Runs in float64 are kept beside the float32 ones that showed the need for them."""
    return None if sweep.given.checkpoint is None else Path(sweep.given.checkpoint, "float64")


def _has_moved_to_float64(sweep: Sweep) -> bool:
    folder = _float64_folder(sweep)
    return folder is not None and folder.is_dir()


def in_float64(sweep: Sweep) -> Sweep | None:
    """The sweep in float64, or None if its float cannot be changed."""
    if (
        sweep.dtype == "float64"
        or sweep.given.dtype is not None
        or checkpoints.fixed_dtype(sweep.given.checkpoint)
    ):
        return None
    try:
        return sweep.changed(dtype="float64", checkpoint=_float64_folder(sweep))
    except (TypeError, ValueError):
        # It needs too much memory, or the user's code insists on float32.
        return None


def notes_on_precision(runs: Runs, asked: Sweep) -> list[str]:
    """What to tell a user who `asked` for a sweep whose float may have been too coarse."""
    if runs.sweep.dtype != asked.dtype:
        return ["These runs are in float64, since rounding in float32 could change the answer."]
    if not needs_float64(runs):
        return []
    if checkpoints.fixed_dtype(asked.given.checkpoint):
        cause = "their checkpoint continues in float32. A new folder would get float64"
    elif asked.given.dtype is None:
        cause = "they do not run in float64. dtype='float64' shows why"
    else:
        cause = "float32 was asked for"
    return [f"Rounding may have changed the answer of these runs, but {cause}."]
