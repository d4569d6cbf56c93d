"""Cuts a sweep's jobs into tasks and runs them on a pool of threads."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from sgdjax.engine import kernel, tuning
from sgdjax.engine.devices import Devices, rows_of_this_host, share_between_hosts
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.footprint import Footprint, Matrix, footprint
from sgdjax.engine.jobs import NOT_STARTED, Job, JobResults
from sgdjax.engine.loop import Data
from sgdjax.engine.metrics import Metrics
from sgdjax.engine.packing import can_stay_packed, widened_rows
from sgdjax.engine.step import Carry
from sgdjax.engine.summed import is_plain_linear
from sgdjax.engine.task import Shared, Task
from sgdjax.engine.turns import Turns
from sgdjax.problems import Problem
from sgdjax.samplers.uniform import takes_all

_SECONDS_BETWEEN_REPORTS = 0.1


def run(
    problem: Problem,
    metrics: Metrics,
    ledgers: Sequence[JobResults],
    layout: str | None = None,
    memory: float | None = None,
) -> Generator[float, None, None]:
    """Fills the ledgers, yielding the fraction done. Closing the iterator stops the work.

    Args:
        problem: What the jobs minimise.
        metrics: What to record.
        ledgers: The jobs, blank or partly done.
        layout: "cpu" or "accelerator", to override the device's own.
        memory: Bytes of working memory on each device; by default half of what it has.
    """
    placement = Devices.current()
    problem, turns = problem.on_device(), Turns(placement.platform, placement.mesh.size)
    shared = Shared(placement.everywhere(problem), placement.everywhere(metrics), placement, turns)
    machine = _machine(placement, layout, memory)
    tasks = _tasks(problem, shared, ledgers, machine)
    total = sum(task.remaining for task in tasks)
    calls = [task.run for task in tasks]
    if tasks and machine.packs_snapshots:
        # The loop takes longest to compile, so it goes first, and the rest is done meanwhile.
        loop = placement.in_thread(tasks[0].lowered_loop)
        calls = [loop.compile, tasks[0].compile_metrics, *calls]
    with ThreadPoolExecutor(machine.threads, "sgdjax") as pool:
        pending = {pool.submit(placement.in_thread, call) for call in calls}
        try:
            while pending:
                done, pending = wait(pending, _SECONDS_BETWEEN_REPORTS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if pending:
                    yield 1 - sum(task.remaining for task in tasks) / total
        finally:
            shared.cancelled.set()
            pool.shutdown(cancel_futures=True)
    share_between_hosts([array for ledger in ledgers for array in ledger.arrays])


def check_fits(
    problem: Problem, job: Job, shapes: Carry, layout: str | None, memory: float | None
) -> None:
    """Refuses a job that `run` would refuse, without first waiting for a solve or other jobs."""
    size, capacity = footprint(problem.on_device(), shapes), job.factory.sampler.capacity
    load = tuning.Load(size, capacity, 1, 1, job.point_count, int(job.stops[-1]), len(job.stops))
    tuning.layout(_machine(Devices.current(), layout, memory), load)


def _machine(placement: Devices, layout: str | None, memory: float | None) -> tuning.Machine:
    is_cpu = placement.platform == "cpu" if layout is None else layout == "cpu"
    return tuning.Machine(
        is_cpu,
        placement.mesh.size,
        memory or placement.memory() / 2,
        jax.dtypes.canonicalize_dtype(float).itemsize,
        not is_cpu and tuning.is_hopper(placement.mesh.devices[0]),
    )


def _tasks(
    problem: Problem, shared: Shared, ledgers: Sequence[JobResults], machine: tuning.Machine
) -> list[Task]:
    """Tasks in an order that starts with one of each program, so that they compile side by side."""
    rows = rows_of_this_host(len(ledgers[0].job.seeds))
    if not len(rows):
        return []
    queues = []
    for lanes, load in _lanes(problem, ledgers, machine, math.ceil(len(rows) / machine.devices)):
        layout, seeds = tuning.layout(machine, load)
        metric_layout = tuning.metric_layout(machine, load, layout, seeds, problem.n)
        stride = tuning.first_stride(machine, load, layout, seeds)
        wide = widened_rows(problem, layout.linear.width) if layout.linear else None
        data = Data(shared.problem, shared.placement.everywhere(wide))
        factory = shared.placement.everywhere(_stacked([ledger.job.factory for ledger in lanes]))
        task = functools.partial(Task, shared, lanes, data, factory, layout, metric_layout)
        most = seeds * machine.devices
        queues.append(
            [
                task(group[at : at + most], stride)
                for group in _unfinished_groups(lanes, rows)
                for at in range(0, len(group), most)
            ]
        )
    return [task for turn in itertools.zip_longest(*queues) for task in turn if task]


def _lanes(
    problem: Problem, ledgers: Sequence[JobResults], machine: tuning.Machine, seeds: int
) -> list[tuple[list[JobResults], tuning.Load]]:
    """Groups the ledgers that one program should advance together."""
    groups: list[tuple[list[JobResults], tuning.Load]] = []
    for ledger in sorted(ledgers, key=lambda ledger: ledger.job.factory.sampler.capacity):
        job, size = ledger.job, footprint(problem, ledger.shapes)
        if is_plain_linear(problem, job.factory.estimator) and not size.is_opaque:
            size = size._replace(matrix=_matrix(problem, job, size))
        if machine.is_hopper and kernel.applies(problem, job.factory, job.point(0), ledger.shapes):
            size = size._replace(kernel_leaves=len(jax.tree.leaves(ledger.shapes)))
        capacity, steps = job.factory.sampler.capacity, int(job.stops[-1])
        load = tuning.Load(size, capacity, 1, seeds, job.point_count, steps, len(job.stops))
        for index, (lanes, before) in enumerate(groups):
            joined = load._replace(lanes=len(lanes) + 1, steps=max(steps, before.steps))
            if (
                tuning.is_faster_joined(machine, joined)
                and not (problem.mixes_examples or before.size.kernel_leaves)
                and _can_stack(lanes[0], ledger)
            ):
                groups[index] = [*lanes, ledger], joined
                break
        else:
            groups.append(([ledger], load))
    return groups


def _matrix(problem: Any, job: Job, size: Footprint) -> Matrix:
    rows, features = problem.X.shape
    return Matrix(
        rows,
        features,
        outputs=size.snapshot // features,
        is_compact=problem.X.dtype == np.int8,
        is_taken_whole=takes_all(job.factory.sampler),
        can_stay_packed=can_stay_packed(problem, job.factory, job.points),
    )


def _can_stack(first: JobResults, second: JobResults) -> bool:
    factories = [first.job.factory, second.job.factory]
    if not all(factory.sampler.can_pad for factory in factories):
        return False
    one, other = (
        (jax.tree.structure(factory), [np.shape(leaf) for leaf in jax.tree.leaves(factory)])
        for factory in _padded(factories)
    )
    same_start = np.array_equal(first.step == NOT_STARTED, second.step == NOT_STARTED)
    return one == other and same_start


def _padded(factories: list[MethodFactory]) -> list[MethodFactory]:
    capacity = max(factory.sampler.capacity for factory in factories)
    return [
        factory
        if factory.sampler.capacity == capacity
        else dataclasses.replace(factory, sampler=factory.sampler.padded(capacity))
        for factory in factories
    ]


def _stacked(factories: list[MethodFactory]) -> MethodFactory:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *_padded(factories))


def _unfinished_groups(lanes: list[JobResults], rows: np.ndarray) -> list[np.ndarray]:
    """Splits `rows` into groups that stand at the same steps, and drops the finished."""
    steps = np.stack([ledger.step[rows] for ledger in lanes], axis=1)
    ends = [ledger.job.stops[-1] for ledger in lanes]
    distinct, group = np.unique(steps, axis=0, return_inverse=True)
    return [rows[group == index] for index, at in enumerate(distinct) if (at < ends).any()]
