"""Takes a group of seeds from where they stand to their last record, in short legs."""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Any

import jax
import numpy as np

from sgdjax._pytree import PyTree
from sgdjax.engine import programs, tuning
from sgdjax.engine.devices import Devices
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.jobs import NOT_STARTED, JobResults
from sgdjax.engine.layout import Layout, MetricLayout
from sgdjax.engine.loop import Data, Snapshot, Tile
from sgdjax.engine.metrics import Metrics
from sgdjax.engine.step import Carry, plain, typed_like
from sgdjax.engine.turns import Turns
from sgdjax.problems import Problem


@dataclasses.dataclass(frozen=True, eq=False)
class Shared:
    """What all tasks of a sweep have in common. `problem` and `metrics` are on the devices."""

    problem: Problem
    metrics: Metrics
    placement: Devices
    turns: Turns
    cancelled: threading.Event = dataclasses.field(default_factory=threading.Event)

    def call(self, program: Any, *arguments: Any) -> Any:
        """Runs a program to its end, so that a cancelled sweep leaves no queue behind."""
        if self.cancelled.is_set():
            raise CancelledError
        with self.turns.of(program, *arguments):
            return jax.block_until_ready(program(*arguments))


@dataclasses.dataclass(eq=False)
class Task:
    """Seeds that stand at the same step, in each of some lanes.

    Attributes:
        shared: The sweep's data and devices.
        ledgers: One for each lane.
        data: What the steps read.
        factory: The lanes' factories, stacked.
        layout: The shape of a tile.
        metric_layout: The shape in which its snapshots are measured.
        rows: The seeds' places in the ledgers.
        stride: The most steps in the next leg.
        steps: Where each lane stands.
    """

    shared: Shared
    ledgers: Sequence[JobResults]
    data: Data
    factory: MethodFactory
    layout: Layout
    metric_layout: MetricLayout
    rows: np.ndarray
    stride: int
    steps: np.ndarray = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.steps = np.array([ledger.step[self.rows[0]] for ledger in self.ledgers])

    @property
    def remaining(self) -> float:
        """The time that is left, in arbitrary units."""
        return len(self.rows) * sum(
            (ledger.job.stops[-1] - step) * tuning.step_cost(ledger.job.factory.sampler.capacity)
            for ledger, step in zip(self.ledgers, self.steps, strict=True)
        )

    def lowered_loop(self) -> Any:
        """The loop as `run` calls it on one device, ready to compile before any run has started."""
        lanes, layout = len(self.ledgers), self.layout
        tile = self._tile(*self._tile_places()[0])
        carry = _stacked_shapes(self.ledgers[0].shapes, lanes, layout.seeds, layout.points)
        step, stops = np.zeros(lanes, np.int32), np.zeros((lanes, layout.stops), np.int32)
        return self._advancer.lower(self.data, tile, carry, step, stops)

    def compile_metrics(self) -> None:
        """Compiles what measures the host's packs of snapshots, before there are any."""
        assert self.metric_layout.runs
        pack = _stacked_shapes(self._snapshot_shapes, self.metric_layout.runs)
        self._measurer.lower(self.shared.problem, self.shared.metrics, pack).compile()

    @property
    def _advancer(self) -> Any:
        return programs.advancer(self.layout, self.shared.placement.mesh)

    @property
    def _snapshot_shapes(self) -> Snapshot:
        return Snapshot(self.ledgers[0].shapes.params, self.ledgers[0].shapes.model_state)

    @property
    def _measurer(self) -> Any:
        return programs.measurer(self.metric_layout, self.shared.placement.mesh)

    def run(self) -> None:
        places = self._tile_places()
        tiles = [self._tile(rows, points) for rows, points in places]
        carries = [self._carry(tile, *place) for tile, place in zip(tiles, places, strict=True)]
        work = np.stack([ledger.work[self.rows] for ledger in self.ledgers])
        saved_at = time.monotonic()
        while self.remaining:
            began, begin = time.monotonic(), np.maximum(self.steps, 0)
            carries, work = self._leg(tiles, carries, work)
            now = time.monotonic()
            if not self.remaining or now - saved_at > tuning.SECONDS_BETWEEN_SAVES:
                self._save(carries, work)
                saved_at = now
            # A leg also ends at its last stop, so its time is that of the steps really taken.
            if taken := int((self.steps - begin).max()):
                self.stride = tuning.next_stride(taken, now - began, self.factory.sampler.capacity)

    def _leg(
        self, tiles: list[Tile], carries: list[Carry], work: np.ndarray
    ) -> tuple[list[Carry], np.ndarray]:
        """Advances every tile by at most `stride` steps, and records what they pass."""
        begin = np.maximum(self.steps, 0)
        stops, reached = self._itinerary(begin + self.stride)
        outputs = [
            self.shared.call(self._advancer, self.data, tile, carry, begin.astype(np.int32), stops)
            for tile, carry in zip(tiles, carries, strict=True)
        ]
        carries, snapshots, leg_work = map(list, zip(*outputs, strict=True))
        work = work[:, None] + self._stitched(leg_work, seed_axis=2)
        most = max(map(len, reached))
        if most:
            values = np.concatenate(
                [self._measured(snapshots, most), work[:, :most, ..., None]], -1
            )
            for ledger, steps, lane_values in zip(self.ledgers, reached, values, strict=True):
                if len(steps):
                    ledger.record(self.rows, steps, lane_values)
        self.steps = stops[:, -1].astype(np.int64)
        return carries, work[:, -1]

    def _itinerary(self, limits: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each lane's next stops, cut off at its limit, and those of them that are records."""
        stops, reached = [], []
        for ledger, step, limit in zip(self.ledgers, self.steps, limits, strict=True):
            ahead = np.unique(ledger.job.stops[ledger.job.stops > step])[: self.layout.stops]
            reached.append(ahead[ahead <= limit])
            planned = np.minimum(ahead, limit) if len(ahead) else np.array([step])
            stops.append(planned[_padded_range(0, self.layout.stops, len(planned))])
        return np.array(stops, np.int32), reached

    def _measured(self, snapshots: list[Snapshot], stops: int) -> np.ndarray:
        """The metrics at the first `stops` stops, by lane, stop, seed and point."""
        measure = functools.partial(
            self.shared.call, self._measurer, self.shared.problem, self.shared.metrics
        )
        width = self.metric_layout.runs
        if width is None:
            parts = [measure(part, np.int32(stops)) for part in snapshots]
            return self._stitched(parts, seed_axis=2)[:, :stops]
        joined = jax.tree.map(
            lambda *parts: self._stitched([np.asarray(plain(x))[:, :stops] for x in parts], 2),
            *snapshots,
        )
        leading = jax.tree.leaves(joined)[0].shape[:4]
        flat = jax.tree.map(lambda leaf: leaf.reshape(math.prod(leading), *leaf.shape[4:]), joined)
        # Runs that start from one point need one measurement between them.
        is_new = _differs_from_previous(flat)
        distinct = np.flatnonzero(is_new)
        packs = (
            _rows_of(flat, distinct[_padded_range(first, width, len(distinct))])
            for first in range(0, len(distinct), width)
        )
        typed = (jax.tree.map(typed_like, self._snapshot_shapes, pack) for pack in packs)
        values = np.concatenate([measure(pack) for pack in typed])
        return values[np.cumsum(is_new) - 1].reshape(*leading, -1)

    def _save(self, carries: list[Carry], work: np.ndarray) -> None:
        by_leaf = [*zip(*map(jax.tree.leaves, carries), strict=True)][: len(self.ledgers[0].carry)]
        leaves = [self._stitched([*map(plain, parts)], seed_axis=1) for parts in by_leaf]
        for lane, ledger in enumerate(self.ledgers):
            ledger.save(self.rows, self.steps[lane], work[lane], [leaf[lane] for leaf in leaves])

    def _tile_places(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each tile's rows and points in the ledgers. The last ones repeat to fill their tile."""
        seeds, points = self.layout.seeds * self.shared.placement.mesh.size, self.layout.points
        point_count = self.ledgers[0].job.point_count
        return [
            (
                self.rows[_padded_range(row, seeds, len(self.rows))],
                _padded_range(point, points, point_count),
            )
            for row in range(0, len(self.rows), seeds)
            for point in range(0, point_count, points)
        ]

    def _tile(self, rows: np.ndarray, points: np.ndarray) -> Tile:
        jobs = [ledger.job for ledger in self.ledgers]
        values = {
            name: np.stack([job.points[name][points] for job in jobs]) for name in jobs[0].points
        }
        return Tile(self.factory, values, np.stack([job.seeds[rows] for job in jobs]))

    def _carry(self, tile: Tile, rows: np.ndarray, points: np.ndarray) -> Carry:
        if self.steps[0] == NOT_STARTED:
            start = programs.starter(self.layout, self.shared.placement.mesh)
            return self.shared.call(start, self.shared.problem, tile)
        shapes, structure = jax.tree.flatten(self.ledgers[0].shapes)
        leaves = []
        for index, shape in enumerate(shapes):
            leaf = np.stack([ledger.carry[index][np.ix_(rows, points)] for ledger in self.ledgers])
            leaves.append(typed_like(shape, leaf))
        return self.shared.placement.by_seed(jax.tree.unflatten(structure, leaves))

    def _stitched(self, parts: Sequence[Any], seed_axis: int) -> np.ndarray:
        """Joins the tiles' arrays along seeds and points, and cuts off the padding."""
        point_count = self.ledgers[0].job.point_count
        across = -(-point_count // self.layout.points)
        arrays = [np.asarray(part) for part in parts]
        strips = [
            _joined(arrays[first : first + across], seed_axis + 1)
            for first in range(0, len(arrays), across)
        ]
        before = (slice(None),) * seed_axis
        return _joined(strips, seed_axis)[*before, : len(self.rows), :point_count]


def _stacked_shapes(shapes: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), shapes)


def _joined(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _padded_range(first: int, length: int, end: int) -> np.ndarray:
    return np.minimum(np.arange(first, first + length), end - 1)


def _rows_of(tree: PyTree, rows: np.ndarray) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _differs_from_previous(tree: PyTree) -> np.ndarray:
    flat = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)]
    return np.append(True, np.any([(leaf[1:] != leaf[:-1]).any(1) for leaf in flat], axis=0))
