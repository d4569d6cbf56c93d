"""Runs checked sweeps as one study."""

import contextlib
import dataclasses
import functools
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import quote

import jax
import numpy as np
import xarray as xr

from sgdjax._traces.fingerprints import fingerprint
from sgdjax.engine import dispatch
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job, JobResults
from sgdjax.engine.metrics import Metrics
from sgdjax.problems import Problem
from sgdjax.problems.identity import data_fingerprint
from sgdjax.results import as_tree
from sgdjax.sweeping import precision, problem_factories, provenance
from sgdjax.sweeping.checkpoints import Checkpoint
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.labelling import Runs, labelled
from sgdjax.sweeping.measuring import Optimum
from sgdjax.sweeping.store import METHODS, write_if_changed
from sgdjax.sweeping.stored_runs import CheckpointError
from sgdjax.sweeping.study import Study, to_the_end

Progress: TypeAlias = bool | Callable[[float], None] | None

# Long enough that the jitter in a call's own cost hardly counts.
_SHORTEST_TIMING = 0.05
_LONGEST_FOLDER_NAME = 255


def run(
    sweeps: Mapping[str, Sweep],
    report: Callable[[float], None],
    on_start: Callable[[], None] = lambda: None,
) -> Any:
    """The `joined` results of sweeps. A lone sweep has an empty name.

    If a setting of the problem's factory is a list, each of its problems is a study of its own.
    `on_start` is called once the checkpoints have accepted their sweeps.
    """
    first = next(iter(sweeps.values())).given
    axes = problem_factories.problem_axes(first.problem, first.hyperparameters)
    if not any(axis.is_dimension for axis in axes):
        return joined(_run_on_one_problem(sweeps, report, on_start))

    def at(sweep: Sweep, label: str, settings: dict[str, Any]) -> Sweep:
        folder = sweep.given.checkpoint and subfolder(sweep.given.checkpoint, label)
        return sweep.changed(
            hyperparameters={**sweep.given.hyperparameters, **settings}, checkpoint=folder
        )

    choices, parts = problem_factories.choices(axes), list[dict[str, xr.Dataset]]()
    with Study() as study:
        folders = {name: one.given.checkpoint for name, one in sweeps.items()}
        stores = {name: study.store(x) for name, x in folders.items() if x is not None}

        def report_share(fraction: float) -> None:
            report((len(parts) + fraction) / len(choices))

        def start() -> None:
            on_start()
            for store in stores.values():
                # Until all have finished, the folder opens as a comparison of its problems.
                listed = {x: subfolder(store.folder, x).name for x in choices}
                write_if_changed(store.folder / METHODS, json.dumps(listed).encode())

        for choice in choices.items():
            own = {name: at(sweep, *choice) for name, sweep in sweeps.items()}
            parts.append(_run_on_one_problem(own, report_share, start))
        results = {x: problem_factories.stacked([part[x] for part in parts], axes) for x in sweeps}
        for name, store in stores.items():
            store.keep_result(results[name])
    return joined(results)


def subfolder(root: Any, name: str) -> Path:
    """The checkpoint of a method or a problem. A name that no folder can have becomes its hash."""
    quoted = quote(name, safe=" ")
    is_usable = len(quoted) <= _LONGEST_FOLDER_NAME and name.strip(". ")
    return Path(root, quoted if is_usable else fingerprint(name))


def _run_on_one_problem(
    sweeps: Mapping[str, Sweep], report: Callable[[float], None], on_start: Callable[[], None]
) -> dict[str, xr.Dataset]:
    sweeps = {name: precision.as_stored(sweep) for name, sweep in sweeps.items()}
    problem = next(iter(sweeps.values())).problem
    with Study() as study, ThreadPoolExecutor(1) as pool:
        # Hashing large data takes as long as compiling, so they go side by side.
        pool.submit(data_fingerprint, problem)
        is_coarse = any(map(precision.has_moved_to_float64, sweeps.values()))
        run_each = functools.partial(_run_each, study, report, on_start)
        finished = study.in_enough_precision(sweeps, run_each, is_coarse)
        results = {name: result_of(runs) for name, runs in finished.items()}
        for name, runs in finished.items():
            if (folder := runs.sweep.given.checkpoint) is not None:
                study.stores[Path(folder)].keep_result(results[name])
    report(1.0)
    return results


def joined(results: Mapping[str, xr.Dataset]) -> Any:
    """A tree of the methods' results, or the result of the lone one that has no name."""
    return results[""] if "" in results else as_tree(results)


@contextlib.contextmanager
def naming_the_method(name: str) -> Iterator[None]:
    """Puts a method's name before the message of a `ValueError`."""
    try:
        yield
    except ValueError as error:
        if name == "":
            raise
        kind = type(error) if isinstance(error, CheckpointError) else ValueError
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
    ends = np.array([0, job.stops[-1]])
    # As a template that repeats, it gets a tile without padding, and a loop for its batch size.
    shape: Any = {"template": None, "repeats": 2, "has_other_sizes": False}
    alone = dataclasses.replace(job, points=points, seeds=job.seeds[:1], stops=ends, **shape)

    def seconds(steps: int) -> float:
        one = dataclasses.replace(alone, stops=np.array([0, steps]), template=alone)
        runs, began = {JobResults.blank(one, 1): nothing}, time.perf_counter()
        for _ in dispatch.run(problem, runs, Devices.current()):
            pass
        return time.perf_counter() - began

    nothing, steps = Metrics(None, None, ()), 4
    # The first call compiles. The others show what a call costs beside its further steps.
    overhead = min(seconds(1) for _ in range(3))
    enough = max(_SHORTEST_TIMING, 2 * overhead)
    while True:
        taken = seconds(steps) - overhead
        # A busy machine can make any one timing long.
        if taken >= enough and (taken := min(taken, seconds(steps) - overhead)) >= enough:
            return taken / (steps - 1)
        steps = math.ceil(steps * 1.5 * enough / max(taken, enough / 16))


def _run_each(
    study: Study,
    report: Callable[[float], None],
    on_start: Callable[[], None],
    sweeps: Mapping[str, Sweep],
) -> dict[str, Runs]:
    # Whatever can refuse a sweep does so before the first one runs.
    all_runs, claimed = {}, []
    for name, sweep in sweeps.items():
        with naming_the_method(name), sweep.in_its_float():
            if sweep.given.checkpoint is None:
                all_runs[name] = _new_runs(sweep, study.optimum(sweep))
            else:
                claimed.append(Checkpoint(study.store(sweep.given.checkpoint)))
                all_runs[name] = claimed[-1].claim(sweep, study.optimum)
            _ = all_runs[name].bound
    for checkpoint in claimed:
        checkpoint.begin()
    on_start()
    for done, runs in enumerate(all_runs.values()):
        sweep = runs.sweep
        with sweep.in_its_float():
            metrics = runs.request.for_engine(sweep.problem, runs.optimum)
        clients = [to_the_end(sweep, results, metrics) for results in runs.results]
        with contextlib.closing(study.advance(clients, sweep)) as fractions:
            for fraction in fractions:
                if sweep.is_metered:
                    fraction = np.mean([np.minimum(x.work / sweep.budget, 1) for x in runs.results])
                if (whole := (done + fraction) / len(sweeps)) < 1:
                    report(float(whole))
    # The methods of a comparison finish together or not at all.
    for checkpoint in claimed:
        checkpoint.finish()
    return all_runs


def _new_runs(sweep: Sweep, optimum: Optimum) -> Runs:
    request = sweep.request.given(optimum)
    count = len(request.for_engine(sweep.problem, optimum).all_names)
    kept: Any = {"keep_params": sweep.keeps_params, "keep_carry": sweep.keeps_carry}
    results = [JobResults.blank(job, count, **kept) for job in sweep.jobs]
    return Runs(sweep, request, optimum, sweep.stops(), results)


def result_of(runs: Runs) -> xr.Dataset:
    """The labelled result of finished runs, with its provenance."""
    with runs.sweep.in_its_float():
        result = labelled(runs)
        notes = result.attrs["notes"].splitlines()
        return result.assign_attrs(provenance.attributes(runs.sweep, notes))
