"""The engine's entry: chooses each job's backend, cuts the jobs into tasks, and runs those."""

import dataclasses
import functools
import itertools
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from sgdjax._machine import readable_bytes
from sgdjax._traces.freshness import afresh, types_of
from sgdjax.engine import programs
from sgdjax.engine.backends import BACKENDS, Backend
from sgdjax.engine.devices import (
    Devices,
    seeds_of_this_host,
    share_between_hosts,
    wait_for_other_hosts,
)
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.jobs import NOT_STARTED, Job, JobResults, is_deterministic
from sgdjax.engine.metric_tiling import MetricTiling
from sgdjax.engine.metrics import Metrics
from sgdjax.engine.phases import in_phases
from sgdjax.engine.task import BackendError, Stack, Task, blamed_on
from sgdjax.engine.workload import Workload
from sgdjax.problems import Problem

_SECONDS_BETWEEN_REPORTS = 0.1
_fingerprints: weakref.WeakKeyDictionary[Metrics, dict[Any, str]] = weakref.WeakKeyDictionary()


def run(
    problem: Problem, runs: Mapping[JobResults, Metrics], devices: Devices
) -> Generator[float, None, None]:
    """Takes every run from its `step` to its `end`, and yields the fraction done meanwhile.

    `runs` says what to record of each job. Closing the generator stops the work. If a fast backend
    fails to compile, the next takes over.
    """
    # Hosts connect at their first exchange, which times out if one of them comes much later.
    wait_for_other_hosts()
    problem = problem.on_device()
    needed = {one: one.first_seed if _has_equal_seeds(problem, one) else one for one in runs}
    distinct = {needed[one]: metrics for one, metrics in runs.items()}
    yield from in_phases(problem, distinct, lambda part: _run_jobs(problem, part, devices))
    for one in (one for one in runs if needed[one] is not one):
        for array in one.arrays:
            array[1:] = array[0]
    share_between_hosts([array for one in runs for array in one.arrays])


def _has_equal_seeds(problem: Problem, results: JobResults) -> bool:
    """Whether the first seed's runs can stand for all, as those of gradient descent do."""
    end, step = results.end, results.step
    are_in_step = (end == end[0]).all() and (step <= step[0]).all()
    can_copy = len(end) > 1 and are_in_step and jax.process_count() == 1
    if not (can_copy and is_deterministic(problem, results.job)):
        return False
    # The caller may have changed some carries, as a replay does.
    return all((leaf == leaf[0])[step == step[0]].all() for leaf in results.carry)


def _run_jobs(
    problem: Problem, runs: Mapping[JobResults, Metrics], devices: Devices
) -> Generator[float, None, None]:
    backends = list(BACKENDS)
    while True:
        try:
            yield from _run_tasks(stacks_for(problem, runs, devices, backends), devices)
            break
        except BackendError as error:
            failed, cause = error.args[0], error.__cause__
            if failed is backends[-1] and cause:
                raise cause from None
            backends.remove(failed)
            warnings.warn(
                f"The {failed.__name__} backend failed to compile, so a slower one takes its "
                f"place. The results are the same. The cause: {cause}",
                stacklevel=2,
            )


def check_fits(problem: Problem, job: Job, devices: Devices) -> None:
    """Refuses a job that is too large for the devices."""
    problem = problem.on_device()
    with afresh(problem):
        workload = Workload.of(problem, job, seeds=1).within(devices.budget)
    if (share := workload.needed(points=1, snapshots=1) / devices.budget) > 1:
        raise ValueError(
            f"One run needs about {readable_bytes(share * devices.memory)} at a batch of "
            f"{workload.capacity}, but the sweep may use {readable_bytes(devices.memory)}. Use a "
            "smaller batch or model, or pass a larger memory= if the device has it."
        )


class _Choice(NamedTuple):
    """Jobs for one loop, and the backend that takes them."""

    results: list[JobResults]
    workload: Workload
    backend: Backend


def stacks_for(
    problem: Problem,
    runs: Mapping[JobResults, Metrics],
    devices: Devices,
    backends: Sequence[type[Backend]],
) -> list[Stack]:
    """The jobs with their backends and programs. Nothing is compiled yet."""
    everywhere = functools.cache(devices.everywhere)
    with afresh((problem, [one.job.factory for one in runs])):
        choices = _choices(problem, runs, devices, backends)
    stacks = []
    for stacked, workload, backend in choices:
        factories = _padded([one.job.factory for one in stacked], backend.padded_capacity)
        factory = jax.tree.map(lambda *leaves: np.stack(leaves), *factories)
        job = dataclasses.replace(stacked[-1].job, factory=factories[-1])
        metrics = runs[stacked[0]]
        fingerprint = functools.partial(_metrics_fingerprint, problem, metrics, job)
        metric_tiling = MetricTiling.choose(problem, metrics, workload, backend, devices)
        with blamed_on(type(backend)):
            prepared = backend.prepare(problem)
        stacks.append(
            Stack(
                stacked,
                workload,
                backend,
                metric_tiling,
                devices,
                problem=everywhere(problem),
                prepared=devices.everywhere(prepared),
                factory=devices.everywhere(factory),
                measured=(*map(everywhere, metric_tiling.data(problem, metrics)),),
                start=programs.start_program(job, backend, devices),
                advance=programs.advance_program(job, backend, devices),
                measure=programs.measure_program(job, fingerprint, metric_tiling, devices),
            )
        )
    return stacks


def _metrics_fingerprint(problem: Problem, metrics: Metrics, job: Job) -> str:
    """Each call of the user's makes new `metrics`, so its many rounds can share one trace."""
    known = _fingerprints.setdefault(metrics, {})
    types = types_of((job.shapes.params, job.shapes.model_state))
    if types not in known:
        known[types] = metrics.fingerprint(problem, job.shapes)
    return known[types]


def _choices(
    problem: Problem,
    runs: Mapping[JobResults, Metrics],
    devices: Devices,
    backends: Sequence[type[Backend]],
) -> list[_Choice]:
    """A backend for each job, with those jobs stacked that are faster in one loop."""
    choices: list[_Choice] = []
    for one in sorted(runs, key=lambda one: one.job.factory.sampler.capacity):
        job = one.job.template or one.job
        seeds = math.ceil(len(job.seeds) / (jax.process_count() * devices.count))
        workload = Workload.of(problem, job, seeds).within(devices.budget)
        backend = _first_offer(backends, problem, job, workload, devices)
        # With too few seeds to go round, the cores share the points. A template's shape is fixed.
        shares = devices.threads // (seeds * len(runs))
        if backend.tiling.is_serial and shares > 1 and not one.job.template:
            workload = workload._replace(points=math.ceil(workload.points / shares))
            backend = _first_offer(backends, problem, job, workload, devices)
        for index, other in enumerate(choices):
            steps = max(workload.steps, other.workload.steps)
            joined = workload._replace(jobs=len(other.results) + 1, steps=steps)
            if (
                type(other.backend) is type(backend)
                and backend.can_stack(problem, joined, devices)
                and runs[other.results[0]] is runs[one]
                and _are_alike(other.results[0], one)
                and (shared := backend.choose(problem, one.job, joined, devices))
            ):
                choices[index] = _Choice([*other.results, one], joined, shared)
                break
        else:
            choices.append(_Choice([one], workload, backend))
    return choices


def _first_offer(backends: Sequence[type[Backend]], *arguments: Any) -> Backend:
    def offer(kind: type[Backend]) -> Backend | None:
        with blamed_on(kind):
            return kind.choose(*arguments)

    return next(filter(None, map(offer, backends)))


def _are_alike(first: JobResults, second: JobResults) -> bool:
    """Whether two jobs differ only in the values of their arrays, once their batches are padded."""
    factories = [first.job.factory, second.job.factory]
    # A stack has its own shape, which is what a template is there to avoid.
    if first.job.template or second.job.template:
        return False
    if not all(factory.sampler.can_pad for factory in factories):
        return False
    one, other = (
        (jax.tree.structure(factory), [np.shape(leaf) for leaf in jax.tree.leaves(factory)])
        for factory in _padded(factories)
    )
    unstarted = [np.array([each.step, each.end]) == NOT_STARTED for each in (first, second)]
    is_same_grid = first.job.points.keys() == second.job.points.keys()
    return one == other and is_same_grid and np.array_equal(unstarted[0], unstarted[1])


def _padded(
    factories: list[MethodFactory], length: Callable[[int], int] = int
) -> list[MethodFactory]:
    """The factories with batches of one capacity: the `length` for that of the longest."""
    capacity = length(max(factory.sampler.capacity for factory in factories))
    return [
        factory
        if factory.sampler.capacity == capacity
        else dataclasses.replace(factory, sampler=factory.sampler.padded(capacity))
        for factory in factories
    ]


def _run_tasks(stacks: list[Stack], devices: Devices) -> Generator[float, None, None]:
    cancelled = threading.Event()
    # One task of each stack comes first, so that on a card their programs compile side by side.
    in_turn = itertools.zip_longest(*(_tasks(stack, cancelled) for stack in stacks))
    tasks = [task for turn in in_turn for task in turn if task]
    total, calls = sum(task.remaining for task in tasks), [task.run for task in tasks]
    if tasks and devices.shares_host_memory:
        # Compiling comes first, so that no task holds a core while it waits for a program.
        busy = dict.fromkeys(task.stack for task in tasks)
        calls = [*(x.compile_loop for x in busy), *(x.compile_metrics for x in busy), *calls]
    with ThreadPoolExecutor(devices.threads, "sgdjax") as pool:
        pending = {pool.submit(devices.in_thread, call) for call in calls}
        try:
            while pending:
                done, pending = wait(pending, _SECONDS_BETWEEN_REPORTS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if pending:
                    yield 1 - sum(task.remaining for task in tasks) / total
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)


def _tasks(stack: Stack, cancelled: threading.Event) -> Iterator[Task]:
    """This host's unfinished runs, in rectangles of seeds by points that stand and end together."""
    own = seeds_of_this_host(len(stack.results[0].step))
    spans = np.stack([np.stack([one.step[own], one.end[own]], -1) for one in stack.results], 2)
    most = stack.backend.tiling.seeds_per_task * stack.devices.count
    for seeds in _equal_rows(spans):
        for points in _equal_rows(spans[seeds[0]]):
            for some_seeds, some_points in itertools.product(
                _parts(own[seeds], most), _parts(points, stack.workload.points)
            ):
                task = Task(stack, some_seeds, some_points, cancelled)
                if task.remaining:
                    yield task


def _parts(array: np.ndarray, length: int) -> list[np.ndarray]:
    return [array[first : first + length] for first in range(0, len(array), length)]


def _equal_rows(array: np.ndarray) -> list[np.ndarray]:
    """The positions along the first axis, grouped by the values there."""
    groups: dict[bytes, list[int]] = {}
    for position, row in enumerate(array):
        groups.setdefault(row.tobytes(), []).append(position)
    return [np.array(positions) for positions in groups.values()]
