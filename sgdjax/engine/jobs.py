"""One sampler's runs, and how far they have come, on the host."""

import dataclasses
import threading
from typing import Any

import jax
import numpy as np

from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.step import Carry, is_key

NOT_STARTED = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """Every seed at every point, under one factory.

    Attributes:
        factory: Builds the method at a point.
        points: For each numeric setting, its value at each point.
        seeds: Unsigned 32-bit seeds.
        stops: The step of each record, from 0 and never decreasing.
    """

    factory: MethodFactory
    points: dict[str, np.ndarray]
    seeds: np.ndarray
    stops: np.ndarray

    @property
    def point_count(self) -> int:
        return max(map(len, self.points.values()), default=1)

    def point(self, index: int) -> dict[str, float]:
        return {name: float(values[index]) for name, values in self.points.items()}


@dataclasses.dataclass(eq=False)
class JobResults:
    """A job's results so far. Every array leads with the seed axis.

    Attributes:
        job: What is being run.
        shapes: The shapes and types of one run's carry.
        step: The step that each seed's `carry` and `work` stand at; records up to it are final.
        values: The metrics and, last, the work, by seed, point and record.
        work: The work done, by seed and point.
        carry: The first leaves of the runs' `Carry`, as many as are kept, by seed and point.
        lock: Held while `step`, `work` and `carry` are read or written together.
    """

    job: Job
    shapes: Carry
    step: np.ndarray
    values: np.ndarray
    work: np.ndarray
    carry: list[np.ndarray]
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    @classmethod
    def blank(cls, job: Job, shapes: Carry, metric_count: int, kept_leaves: int) -> "JobResults":
        runs = len(job.seeds), job.point_count
        kept = map(_plain_shape, jax.tree.leaves(shapes)[:kept_leaves])
        return cls(
            job,
            shapes,
            np.full(len(job.seeds), NOT_STARTED, np.int64),
            np.zeros((*runs, len(job.stops), metric_count + 1)),
            np.zeros(runs),
            [np.zeros((*runs, *leaf.shape), leaf.dtype) for leaf in kept],
        )

    @property
    def arrays(self) -> list[np.ndarray]:
        """All that changes as the job runs."""
        return [self.step, self.values, self.work, *self.carry]

    def record(self, rows: np.ndarray, steps: np.ndarray, values: np.ndarray) -> None:
        """Fills the records at `steps` from `values`, whose axes are (step, seed, point, value)."""
        records = np.flatnonzero(np.isin(self.job.stops, steps))
        chosen = values[np.searchsorted(steps, self.job.stops[records])]
        self.values[rows, :, records[0] : records[-1] + 1] = np.moveaxis(chosen, 0, 2)

    def save(self, rows: np.ndarray, step: Any, work: np.ndarray, carry: list[np.ndarray]) -> None:
        """Notes where these seeds stand."""
        with self.lock:
            self.step[rows], self.work[rows] = step, work
            for kept, leaf in zip(self.carry, carry, strict=True):
                kept[rows] = leaf

    def absorb(self, seeds: np.ndarray, step: np.ndarray, *stored: np.ndarray) -> None:
        """Takes over the seeds that are further on in the `arrays` of a shorter or equal ledger."""
        _, rows, places = np.intersect1d(self.job.seeds, seeds, return_indices=True)
        is_further = step[places] > self.step[rows]
        rows, places = rows[is_further], places[is_further]
        values, work, *carry = (array[places] for array in stored)
        known = values.shape[2]
        self.values[rows, :, :known] = values
        # A longer horizon can repeat the last record, where a batch size has no step to add.
        repeats = np.count_nonzero(self.job.stops[known:] == self.job.stops[known - 1])
        self.values[rows, :, known : known + repeats] = values[:, :, -1:]
        # NumPy's files hold types that it does not know, such as bfloat16, as bare bytes.
        carry = [
            leaf.view(kept.dtype) if leaf.dtype.kind == "V" else leaf
            for leaf, kept in zip(carry, self.carry, strict=True)
        ]
        self.save(rows, step[places], work, carry)


def _plain_shape(leaf: Any) -> Any:
    return jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
