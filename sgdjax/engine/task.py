"""The host's loop, which takes some runs to their end in short segments.

Between segments the host measures snapshots, saves the runs and hears Ctrl-C.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from sgdjax._pytree import PyTree
from sgdjax.engine.backends import Backend, Tile
from sgdjax.engine.devices import Devices
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.jobs import NOT_STARTED, JobResults, stacked_shapes
from sgdjax.engine.metric_tiling import MetricTiling
from sgdjax.engine.metrics import Metrics
from sgdjax.engine.programs import Program
from sgdjax.engine.workload import Workload, clip
from sgdjax.problems import Problem
from sgdjax.problems.storage import aligned_zeros

#: A segment is short enough for Ctrl-C and progress, and long enough to hide the cost of a call.
SECONDS_PER_SEGMENT = 0.7
#: Copying the runs to the host is only worth it as often as a checkpoint could use it.
SECONDS_BETWEEN_SAVES = 2.0

#: The leaves of one tile's carry or snapshots.
_Leaves = list[Any]


class BackendError(Exception):
    """A backend could not be set up or compiled. Its one argument is the backend's class."""


@contextlib.contextmanager
def blamed_on(kind: type[Backend]) -> Iterator[None]:
    """Turns any error into a `BackendError`, upon which the next backend takes over."""
    try:
        yield
    except Exception as error:
        raise BackendError(kind) from error


@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    """The jobs that one compiled loop advances, with all that it needs, on the devices.

    It holds one job, except where an accelerator runs several small ones side by side.
    """

    results: Sequence[JobResults]
    workload: Workload
    backend: Backend
    metric_tiling: MetricTiling
    devices: Devices
    problem: Problem
    prepared: PyTree
    factory: MethodFactory
    measured: tuple[Problem, Metrics]
    start: Program
    advance: Program
    measure: Program

    def tile(self, seeds: np.ndarray, points: np.ndarray) -> Tile:
        """The tile of the seeds and points at these positions."""
        jobs = [results.job for results in self.results]
        values = {
            name: np.stack([job.points[name][points] for job in jobs]) for name in jobs[0].points
        }
        return Tile(self.factory, values, np.stack([job.seeds[seeds] for job in jobs]))

    def loop_arguments(self, carry: _Leaves | None = None) -> tuple[Any, ...]:
        """Arguments of the shapes that `advance` takes. Only several devices need a real carry."""
        jobs, tiling = len(self.results), self.backend.tiling
        seeds, points = tiling.seeds * self.devices.count, tiling.points
        tile = self.tile(np.zeros(seeds, int), np.zeros(points, int))
        carry = carry or stacked_shapes(self.results[0].job.shapes, jobs, seeds, points)
        step, stops = np.zeros(jobs, np.int32), np.zeros((jobs, tiling.snapshots), np.int32)
        return (self.problem, self.prepared), tile, carry, step, stops

    def compile_loop(self, carry: _Leaves | None = None) -> None:
        """Compiles `advance`, or raises a `BackendError`. Only a task with its `carry` waits."""
        with blamed_on(type(self.backend)):
            self.advance.compile(*self.loop_arguments(carry), waits=carry is not None)

    def compile_metrics(self) -> None:
        """Compiles `measure` before there are any snapshots, if the host will gather them."""
        if self.metric_tiling.group:
            with blamed_on(type(self.backend)):
                self.measure.compile(*self.measured, self.group_shapes, waits=False)

    @property
    def group_shapes(self) -> list[Any]:
        """The leaves of a group of snapshots that the host has gathered."""
        shapes = self.results[0].job.shapes
        return stacked_shapes((shapes.params, shapes.model_state), self.metric_tiling.group or 0)


@dataclasses.dataclass(eq=False)
class Task:
    """One thread's share of a stack: some seeds at some points, which stand and end together.

    Attributes:
        stack: The jobs and their programs.
        seeds: The positions of its seeds.
        points: The positions of its points.
        cancelled: Set when the sweep is to stop.
        steps: Where the runs of each job stand.
        ends: Where they are to stop.
    """

    stack: Stack
    seeds: np.ndarray
    points: np.ndarray
    cancelled: threading.Event
    steps: np.ndarray = dataclasses.field(init=False)
    ends: np.ndarray = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        first = self.seeds[0], self.points[0]
        self.steps = np.array([results.step[first] for results in self.stack.results])
        self.ends = np.maximum(self.steps, [results.end[first] for results in self.stack.results])

    @property
    def remaining(self) -> float:
        """The time that is left, in arbitrary units."""
        costs = [_step_cost(results.job.factory.sampler.capacity) for results in self.stack.results]
        return len(self.seeds) * len(self.points) * float((self.ends - self.steps) @ costs)

    def run(self) -> None:
        stack, positions = self.stack, self._tile_positions()
        tiles = [stack.tile(*position) for position in positions]
        carries = [self._carry(tile, *at) for tile, at in zip(tiles, positions, strict=True)]
        stack.compile_loop(carries[0])
        work = np.stack([results.work[self._runs] for results in stack.results])
        length, saved_at = first_length(stack), time.monotonic()
        while self.remaining:
            began, before = time.monotonic(), np.maximum(self.steps, 0)
            carries, snapshots, work = self._segment(tiles, carries, work, length)
            now = time.monotonic()
            # Without its carry, a run that was saved halfway could not go on.
            is_due = stack.results[0].carry and now - saved_at > SECONDS_BETWEEN_SAVES
            if is_due or not self.remaining:
                self._save(carries, snapshots, work)
                saved_at = now
            # A segment also ends at its last snapshot, so go by the steps really taken.
            if taken := int((self.steps - before).max()):
                length = next_length(stack, taken, now - began)
        for name in ("_group", "_best"):
            vars(self).pop(name, None)

    def _segment(
        self, tiles: list[Tile], carries: list[_Leaves], work: np.ndarray, length: int
    ) -> tuple[list[_Leaves], list[_Leaves], np.ndarray]:
        """Advances every tile by at most `length` steps, and fills the records that they pass."""
        stack, steps = self.stack, np.maximum(self.steps, 0).astype(np.int32)
        stops, recorded = self._stops(np.minimum(steps.astype(np.int64) + length, self.ends))
        outputs = [
            self._call(stack.advance, (stack.problem, stack.prepared), tile, carry, steps, stops)
            for tile, carry in zip(tiles, carries, strict=True)
        ]
        carries, snapshots, new_work = map(list, zip(*outputs, strict=True))
        work = work[:, None] + self._joined(new_work, seed_axis=2)
        if count := max(map(len, recorded)):
            values = np.concatenate(
                [self._measured(snapshots, count), work[:, :count, ..., None]], -1
            )
            for results, at, own_values in zip(stack.results, recorded, values, strict=True):
                if len(at):
                    results.record(self._runs, at, own_values)
            if stack.results[0].best_by:
                self._keep_best(snapshots, recorded)
        self.steps = stops[:, -1].astype(np.int64)
        return carries, snapshots, work[:, -1]

    def _keep_best(self, snapshots: list[_Leaves], recorded: list[np.ndarray]) -> None:
        """Copies the snapshot of each run whose best record is among those just `recorded`."""
        for kept, *parts in zip(self._best, *snapshots, strict=True):
            taken = self._joined(parts, seed_axis=2)
            for job, (results, steps) in enumerate(zip(self.stack.results, recorded, strict=True)):
                if len(steps):
                    best = results.job.stops[results.best_records(self._runs, steps[-1])]
                    stops, seeds, points = np.nonzero(best == steps[:, None, None])
                    kept[job, seeds, points] = taken[job, stops, seeds, points]

    @functools.cached_property
    def _best(self) -> list[np.ndarray]:
        """The leaves of the best snapshots. The results get them only together with their step."""
        by_job = [[leaf[self._runs] for leaf in one.params] for one in self.stack.results]
        return [np.stack(parts) for parts in zip(*by_job, strict=True)]

    def _stops(self, limits: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each job's next stops, cut off at its limit, and those of them that are records."""
        count, stops, recorded = self.stack.backend.tiling.snapshots, [], []
        for results, step, limit in zip(self.stack.results, self.steps, limits, strict=True):
            records = results.job.distinct_stops
            ahead = records[records.searchsorted(step, "right") :][:count]
            recorded.append(ahead[ahead <= limit])
            planned = np.minimum(ahead, limit) if len(ahead) else np.array([step])
            stops.append(planned[_padded_range(0, count, len(planned))])
        return np.array(stops, np.int32), recorded

    def _measured(self, snapshots: list[_Leaves], count: int) -> np.ndarray:
        """The metrics at the first `count` stops, by job, stop, seed and point."""

        def measure(*arguments: Any) -> Any:
            return self._call(self.stack.measure, *self.stack.measured, *arguments)

        group = self.stack.metric_tiling.group
        if group is None:
            parts = [measure(leaves, np.int32(count)) for leaves in snapshots]
            return self._joined(parts, seed_axis=2)[:, :count]
        shape = *snapshots[0][0].shape[:1], count, *snapshots[0][0].shape[2:4]
        places = np.arange(len(snapshots) * math.prod(shape)).reshape(-1, *shape)
        wanted = self._joined(list(places), seed_axis=2)

        def one_by_one(leaf: Any) -> np.ndarray:
            return np.asarray(leaf)[0, :count].reshape(math.prod(shape), *leaf.shape[4:])

        # A view of each snapshot, by leaf, so that a large one is copied only into its group.
        views = [[*itertools.chain(*map(one_by_one, x))] for x in zip(*snapshots, strict=True)]
        # Runs that start from the same parameters need one measurement between them.
        is_new, flat = np.ones(wanted.size, bool), wanted.ravel()
        for at in range(1, wanted[0, 0].size if self.steps[0] == NOT_STARTED else 0):
            is_new[at] = not all(np.array_equal(x[flat[at]], x[flat[at - 1]]) for x in views)
        distinct, values = flat[is_new], []
        for first in range(0, len(distinct), group):
            rows = distinct[_padded_range(first, group, len(distinct))]
            for leaf, buffer in zip(views, self._group, strict=True):
                np.stack([leaf[row] for row in rows], out=buffer)
            values.append(measure(self._group))
        return np.concatenate(values)[np.cumsum(is_new) - 1].reshape(*wanted.shape, -1)

    @functools.cached_property
    def _group(self) -> list[np.ndarray]:
        """Memory for the snapshots that are measured together, which the device reads in place."""
        return [aligned_zeros(leaf.shape, leaf.dtype) for leaf in self.stack.group_shapes]

    def _save(self, carries: list[_Leaves], snapshots: list[_Leaves], work: np.ndarray) -> None:
        kept = self.stack.results[0]
        by_tile = [
            [
                *(np.asarray(leaf)[:, -1] for leaf in taken[: len(kept.params)]),
                *carry[: len(kept.carry)],
            ]
            for carry, taken in zip(carries, snapshots, strict=True)
        ]
        leaves = [self._joined(parts, seed_axis=1) for parts in zip(*by_tile, strict=True)]
        if kept.best_by:
            leaves[: len(kept.params)] = self._best
        for job, results in enumerate(self.stack.results):
            results.save(self._runs, self.steps[job], work[job], [leaf[job] for leaf in leaves])

    def _carry(self, tile: Tile, seeds: np.ndarray, points: np.ndarray) -> _Leaves:
        """A tile's runs: new, or as they were saved."""
        stack = self.stack
        if self.steps[0] == NOT_STARTED:
            return self._call(stack.start, stack.problem, tile)
        by_job = [[leaf[np.ix_(seeds, points)] for leaf in one.carry] for one in stack.results]
        return stack.devices.by_seed([np.stack(parts) for parts in zip(*by_job, strict=True)])

    def _call(self, program: Program, *arguments: Any) -> Any:
        if self.cancelled.is_set():
            raise CancelledError
        return program(*arguments)

    @property
    def _runs(self) -> tuple[np.ndarray, ...]:
        return np.ix_(self.seeds, self.points)

    def _tile_positions(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The seeds and points of each tile. The last ones repeat to fill their tile."""
        tiling = self.stack.backend.tiling
        seeds, points = tiling.seeds * self.stack.devices.count, tiling.points
        return [
            (
                self.seeds[_padded_range(seed, seeds, len(self.seeds))],
                self.points[_padded_range(point, points, len(self.points))],
            )
            for seed in range(0, len(self.seeds), seeds)
            for point in range(0, len(self.points), points)
        ]

    def _joined(self, parts: Sequence[Any], seed_axis: int) -> np.ndarray:
        """Joins the tiles' arrays along seeds and points, and cuts off the padding."""
        across = math.ceil(len(self.points) / self.stack.backend.tiling.points)
        arrays = [np.asarray(part) for part in parts]
        strips = [
            _concatenated(arrays[first : first + across], seed_axis + 1)
            for first in range(0, len(arrays), across)
        ]
        before = (slice(None),) * seed_axis
        return _concatenated(strips, seed_axis)[*before, : len(self.seeds), : len(self.points)]


def first_length(stack: Stack) -> int:
    """The steps in a task's first segment, whose speed is not yet known."""
    workload, tiling = stack.workload, stack.backend.tiling
    if not workload.is_predictable:
        # An accelerator's block costs the same however few of its steps are wanted.
        return 1 if stack.devices.is_cpu else tiling.block
    runs = tiling.seeds_per_task * workload.jobs * workload.points
    examples = runs * _step_cost(workload.capacity)
    # A core gets through a few billion numbers in a second, and a card far more.
    if stack.devices.is_cpu:
        return _limited(stack, min(3e9 / (examples * (workload.updated + 32)), 2**17))
    return _limited(stack, min(1e11 / (examples * workload.updated), 4096))


def next_length(stack: Stack, length: int, seconds: float) -> int:
    """The steps in the next segment, given how long the last one took."""
    return _limited(stack, length * min(SECONDS_PER_SEGMENT / max(seconds, 1e-6), 32))


def _limited(stack: Stack, length: float) -> int:
    # A segment's work is summed in float32, which counts exactly up to 2**24. An estimator may
    # spend a few gradients on each row.
    return clip(length, 1, 2**22 // stack.workload.capacity)


def _step_cost(capacity: int) -> int:
    """A step's time, in examples: its overhead is about that of two."""
    return capacity + 2


def _concatenated(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _padded_range(first: int, length: int, end: int) -> np.ndarray:
    return np.minimum(np.arange(first, first + length), end - 1)
