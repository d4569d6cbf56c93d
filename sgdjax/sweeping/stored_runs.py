"""One file of a checkpoint, and the rule by which a sweep takes runs from it."""

import contextlib
import dataclasses
import io
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from sgdjax.engine.jobs import NOT_STARTED, Job, JobResults
from sgdjax.results.storage import write_atomically


class CheckpointError(ValueError):
    """A checkpoint is damaged, or holds a different sweep. Nothing in it was changed."""


@dataclasses.dataclass(frozen=True, eq=False)
class StoredRuns:
    """Runs of one job, as far as one call took them. The fields are those of `JobResults`.

    Attributes:
        points: A row for each point, of its swept numbers in the order of their names.
    """

    seeds: np.ndarray
    points: np.ndarray
    stops: np.ndarray
    step: np.ndarray
    values: np.ndarray
    work: np.ndarray
    params: list[np.ndarray]
    carry: list[np.ndarray]

    @classmethod
    def of(cls, results: JobResults, points: np.ndarray) -> Self:
        """A copy of the seeds that have started."""
        with results.lock:
            rows = (results.step != NOT_STARTED).any(axis=1)
            return cls(
                results.job.seeds[rows],
                points,
                results.job.stops,
                results.step[rows],
                results.values[rows],
                results.work[rows],
                params=[leaf[rows] for leaf in results.params],
                carry=[leaf[rows] for leaf in results.carry],
            )

    @classmethod
    def read(cls, path: Path) -> Self:
        with reading(path) as file:
            fields: dict[str, Any] = {"params": [], "carry": []}
            for key, array in file.items():
                name, _, index = key.partition("_")
                fields[name] = [*fields[name], array] if index else array
            return cls(**fields)

    def write(self, path: Path) -> None:
        fields = dict(vars(self))
        arrays: dict[str, np.ndarray] = {}
        for name in ("carry", "params"):
            arrays |= {f"{name}_{index}": leaf for index, leaf in enumerate(fields.pop(name))}
        # Damage can cut a zip file's directory short. What is lost first must be sure to be missed.
        write_arrays(path, arrays | fields)

    def leaves_like(self, results: JobResults) -> list[np.ndarray] | None:
        """`params` and then `carry`, or None if `results` has other types or shapes."""
        # Format 1 has no `params`: it scored each run at the first leaves of its carry.
        params = self.params or self.carry[: len(results.params)]
        stored = [self.values[:, :, 0], *params, *self.carry]
        wanted = [results.values[:, :, 0], *results.params, *results.carry]
        if [(x.shape[2:], x.itemsize) for x in stored] != [
            (x.shape[2:], x.itemsize) for x in wanted
        ]:
            return None
        # NumPy's files hold types that it does not know, such as bfloat16, as bare bytes.
        return [leaf.view(like.dtype) for leaf, like in zip(stored[1:], wanted[1:], strict=True)]

    def hand_over(self, results: JobResults, points: np.ndarray, budget: float) -> bool:
        """Gives `results` every stored run that is on the way to one of its own, if further on.

        A run is on the way if it has the same seed and point, has not passed the wanted end, and
        has taken every wanted record so far. With a `budget` of work, its end is the first record
        at which that is spent. Without its carry, a run is of use only if it is at the wanted end,
        and no carry is wanted.

        Returns:
            Whether `results`, once finished, will hold all that is stored here.
        """
        stops = results.job.stops
        _, rows, own_rows = np.intersect1d(results.job.seeds, self.seeds, return_indices=True)
        columns, own_columns = np.nonzero((points[:, None] == self.points).all(axis=2))
        step = self.step[np.ix_(own_rows, own_columns)]
        first_missed = np.setdiff1d(stops, self.stops).min(initial=stops[-1] + 1)
        is_spent = (self.values[..., -1] >= budget) & (self.stops < self.step[..., None])
        is_usable = (step < first_missed) & ~is_spent[np.ix_(own_rows, own_columns)].any(axis=2)

        is_whole = bool(self.carry) or (not results.carry) & (step == stops[-1])
        i, j = np.nonzero(is_usable & is_whole & (step > results.step[np.ix_(rows, columns)]))
        runs, own = (rows[i], columns[j]), (own_rows[i], own_columns[j])
        records = self.stops.searchsorted(stops)
        results.values[runs] = self.values[own].take(records, axis=1, mode="clip")
        leaves = [leaf[own] for leaf in self.leaves_like(results) or ()]
        if len(i):
            results.save(runs, self.step[own], self.work[own], leaves)

        taken = self.stops[self.stops <= self.step.max(initial=0)]
        return bool(is_usable.sum() == self.step.size and np.isin(taken, stops).all())


def points_of(job: Job, names: Iterable[str] | None = None) -> np.ndarray:
    """A row for each of a job's points, with these or all of its numbers in the order of names."""
    columns = [job.points[name] for name in sorted(job.points if names is None else names)]
    return np.reshape(columns, (len(columns), job.point_count)).T


@contextlib.contextmanager
def reading(path: Path) -> Iterator[dict[str, np.ndarray]]:
    """The arrays in an .npz file. A wrong checksum or a missing array is reported as damage."""
    content = io.BytesIO(path.read_bytes())
    try:
        # NumPy can stop before the end of an array's bytes, and only there is the checksum read.
        if name := zipfile.ZipFile(content).testzip():
            raise ValueError(f"{name} has a wrong checksum")
        content.seek(0)
        with np.load(content, allow_pickle=False) as archive:
            yield dict(archive)
    except (
        zipfile.BadZipFile,
        ValueError,
        LookupError,
        EOFError,
        TypeError,
        RuntimeError,
    ) as error:
        raise damaged(path, error) from error


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_atomically(path, content.getbuffer())


def damaged(path: Path, cause: object) -> CheckpointError:
    advice = "Restore it, or use another folder."
    if path.suffix == ".npz":
        advice = "Restore it, or move it away so that its part is done again."
    return CheckpointError(f"{path} is damaged ({cause}). Nothing there was changed. {advice}")
