"""A folder from which a sweep resumes, or grows in length or along any axis.

`sweep.json` is the manifest, `optimum.npz` keeps the solve, and each `runs-*.npz` holds one job as
far as one call took it. A call never overwrites the runs of a different call, and deletes them
only once it has finished and stored all that they held. Each file is replaced in one step, so a
kill at any moment leaves a whole checkpoint.
"""

import contextlib
import dataclasses
import os
import time
import warnings
from collections.abc import Collection, Generator, Iterator
from pathlib import Path

import filelock
import jax
import numpy as np

from sgdjax._pytree import PyTree
from sgdjax._traces.fingerprints import fingerprint
from sgdjax.engine import dispatch
from sgdjax.engine.devices import wait_for_other_hosts
from sgdjax.engine.jobs import Job, JobResults
from sgdjax.sweeping import manifest, migration, provenance
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.manifest import DifferenceError, Manifest
from sgdjax.sweeping.measuring import Optimum, solve_for
from sgdjax.sweeping.provenance import Identity
from sgdjax.sweeping.replay import is_own_optimum, replay
from sgdjax.sweeping.stored_runs import CheckpointError, StoredRuns, reading, write_arrays

_SECONDS_BETWEEN_WRITES = 5.0
_MOST_TIME_SPENT_WRITING = 0.04
_OPTIMUM = "optimum.npz"
_RUN_FILES = "runs-job*.npz"
# What `write_atomically` leaves when it is killed.
_PARTIAL_FILES = f".{'[0-9a-f]' * 32}.partial"
_CHAOS_NOTE = (
    "The checkpoint's runs are too chaotic for a replay to confirm their optimizer, so it was "
    "matched by name. Their data and metrics agree."
)


@contextlib.contextmanager
def opened(folder: str | os.PathLike[str]) -> Iterator["Checkpoint"]:
    """The checkpoint in `folder`, locked against other sweeps.

    Its sweep counts as finished once the block ends without an exception. So the methods of a
    comparison, all opened in one block, finish together or not at all.
    """
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise ValueError(f"checkpoint must be a folder, but {path} is a file.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / f".lock-{jax.process_index()}").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"Another sweep is running in {path}. Wait for it, or choose another folder."
        ) from None
    with lock:
        checkpoint = Checkpoint(path)
        yield checkpoint
        checkpoint.finish()


def fixed_dtype(folder: str | os.PathLike[str] | None) -> str | None:
    """The float that a checkpoint goes on in if it began under 0.1.0, or else None."""
    if folder is None or not _has_runs(Path(folder)):
        return None
    version, fields = manifest.read_fields(Path(folder))
    if version == 1:
        return fields["settings"]["dtype"]
    return fields["identities"][0]["settings"]["dtype"] if fields["first_format"] == 1 else None


@dataclasses.dataclass(eq=False)
class _JobFile:
    """Where this call keeps one job.

    Attributes:
        path: The file.
        results: The job's runs.
        points: The numbers that each point is known by.
        saved: The steps that the runs stand at in the folder.
        superseded: Files of other calls that hold nothing more, once the job has finished.
        is_written: Whether this call has written the file.
    """

    path: Path
    results: JobResults
    points: np.ndarray
    saved: np.ndarray
    superseded: list[Path]
    is_written: bool = False

    @property
    def is_saved(self) -> bool:
        return np.array_equal(self.results.step, self.saved)

    def save(self) -> None:
        if not self.is_saved:
            step = self.results.step.copy()
            StoredRuns.of(self.results, self.points).write(self.path)
            self.saved, self.is_written = step, True


class Checkpoint:
    """See `opened`. Call `claim`, `begin` and `run`, in that order.

    Attributes:
        optimum: What the runs are measured against.
        stops: The step of each record at each batch size, those of earlier calls included.
        notes: What the sweep's result should say.
    """

    optimum: Optimum
    stops: np.ndarray

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.notes: list[str] = []
        self._files: list[_JobFile] = []
        self._migrated: dict[Path, StoredRuns] = {}
        self._has_begun = self._has_warned = False

    @property
    def results(self) -> list[JobResults]:
        """The sweep's jobs, with all that is stored of them."""
        return [file.results for file in self._files]

    def claim(self, sweep: Sweep) -> None:
        """Takes over the stored runs that belong to `sweep`. Nothing is written.

        Raises:
            CheckpointError: If the folder holds a different sweep, or is damaged.
        """
        self._sweep, self._axes = sweep, manifest.axes_of(sweep)
        try:
            self._claim(sweep)
        except DifferenceError as error:
            raise CheckpointError(
                f"{self.folder} holds a different sweep: {error}. Nothing there was changed. "
                "Use its settings, or another folder."
            ) from None

    def begin(self) -> None:
        """Notes the claimed sweep in the folder. Until the manifest is replaced, the old holds."""
        # Every host has read the folder before it changes, and none adds runs until it has.
        wait_for_other_hosts()
        if jax.process_index() == 0:
            self._remove(_PARTIAL_FILES)
            if not self._is_solved:
                _write_optimum(self.folder / _OPTIMUM, self.optimum)
            if self._version == 1:
                # These can only be from a migration that was killed.
                self._remove(_RUN_FILES)
            for path, runs in self._migrated.items():
                runs.write(path)
            self._manifest.write(self.folder)
            self._remove(migration.RUN_FILES)
        self._migrated.clear()
        self._has_begun = True
        wait_for_other_hosts()

    def run(self) -> Generator[float, None, None]:
        """`dispatch.run` of `results`, which are saved now and then, and however it ends."""
        sweep = self._sweep
        fractions = dispatch.run(sweep.problem, self._metrics, self.results, sweep.devices)
        due = time.monotonic() + _SECONDS_BETWEEN_WRITES
        try:
            for fraction in fractions:
                yield fraction
                if (began := time.monotonic()) >= due:
                    self._save()
                    pause = (time.monotonic() - began) / _MOST_TIME_SPENT_WRITING
                    due = began + max(_SECONDS_BETWEEN_WRITES, pause)
        finally:
            fractions.close()
            self._save()

    def finish(self) -> None:
        """Notes that the sweep has finished, and deletes the files that it supersedes."""
        if not self._has_begun:
            return
        wait_for_other_hosts()
        if jax.process_index() == 0 and all(file.is_saved for file in self._files):
            with self._warning_if_unwritable():
                self._manifest.note_finish(self._axes)
                self._manifest.write(self.folder)
                for file in self._files:
                    for path in file.superseded if file.is_written else ():
                        path.unlink()

    def _claim(self, sweep: Sweep) -> None:
        self._manifest, stored = self._read(sweep)
        if self._manifest.first_format == 1:
            sweep, self.notes = migration.as_released(sweep)
        self.stops = self._manifest.note_length(sweep)
        numbers, doubted = self._numbered(provenance.identities(sweep), stored.keys())
        self._manifest.require_finished_runs(self._axes)

        self._is_solved = bool(stored) and (self.folder / _OPTIMUM).exists()
        if self._is_solved:
            self.optimum = _read_optimum(self.folder / _OPTIMUM, sweep.jobs[0].shapes.params)
        else:
            self.optimum = solve_for(sweep.problem) if sweep.request.needs_optimum else Optimum()
        self._metrics = sweep.request.given(self.optimum).for_engine(sweep.problem, self.optimum)

        jobs = dict(zip(numbers, sweep.jobs_at(self.stops), strict=True))
        self._files = [self._filled(n, job, stored.get(n, {})) for n, job in jobs.items()]
        if doubted:
            self._replay([(jobs[n], stored[n]) for n in doubted], max(doubted.values()))

    def _numbered(
        self, identities: list[Identity], stored: Collection[int]
    ) -> tuple[list[int], dict[int, str]]:
        """Enters the sweep's jobs in the manifest, unless they differ from those with stored runs.

        Returns:
            Their numbers; and, for those that only a replay can compare, any change of name.
        """
        earlier = list(self._manifest.identities)
        numbers = list(map(self._manifest.note_job, manifest.labels_of(self._axes), identities))
        # All jobs share the problem and the optimum, which one job in common vouches for.
        if stored and not any(number in stored for number in numbers):
            held = self._manifest.labels[min(stored)].items()
            raise DifferenceError("it has " + " and ".join(f"{name} {x}" for name, x in held))
        doubted = {}
        for number, identity in zip(numbers, identities, strict=True):
            difference = (
                provenance.difference(earlier[number], identity) if number in stored else ""
            )
            if difference:
                raise DifferenceError(difference)
            if difference is None:
                doubted[number] = provenance.renaming(earlier[number], identity)
        return numbers, doubted

    def _read(self, sweep: Sweep) -> tuple[Manifest, dict[int, dict[Path, StoredRuns]]]:
        """The manifest and, for each job that has any, its stored runs by their file."""
        self._version = manifest.FORMAT_VERSION
        # An attempt that failed before it stored a run must not block the corrected call.
        if not _has_runs(self.folder):
            return Manifest(), {}
        self._version, fields = manifest.read_fields(self.folder)
        if self._version == 1:
            found, old = migration.read(self.folder, fields, sweep)
            by_job = [
                {self._path(number, f"format1-{host}"): runs for host, runs in enumerate(files)}
                for number, files in enumerate(old)
            ]
            self._migrated = {path: runs for files in by_job for path, runs in files.items()}
        else:
            found = Manifest(**fields)
            paths = (self.folder.glob(self._path(n, "*").name) for n in range(len(found.labels)))
            by_job = [{path: StoredRuns.read(path) for path in sorted(own)} for own in paths]
        return found, {number: files for number, files in enumerate(by_job) if files}

    def _filled(self, number: int, job: Job, stored: dict[Path, StoredRuns]) -> _JobFile:
        """A job's file, with the stored runs that are on the way to its own."""
        sweep, count = self._sweep, len(self._metrics.all_names)
        names = sorted(axis.name for axis in sweep.vmapped)
        budget = sweep.horizon.length * sweep.problem.n if sweep.is_metered else np.inf
        keeps = sweep.keeps_carry or any(runs.carry for runs in stored.values())
        results = JobResults.blank(job, count, keep_params=keeps, keep_carry=keeps)
        points = np.reshape([job.points[name] for name in names], (len(names), job.point_count)).T
        call = fingerprint([job.seeds, points, job.stops])
        own = self._path(number, f"{call}-{jax.process_index()}")
        superseded = []
        for path, runs in stored.items():
            if runs.carry and runs.leaves_like(results) is None:
                raise DifferenceError("its model, optimizer or estimator keeps another state")
            if runs.hand_over(results, points, budget) and path != own:
                superseded.append(path)
        return _JobFile(own, results, points, results.step.copy(), superseded)

    def _replay(self, jobs: list[tuple[Job, dict[Path, StoredRuns]]], renaming: str) -> None:
        """Refuses the sweep unless each job gives its stored runs again."""
        sweep, is_confirmed = self._sweep, False
        names = sorted(axis.name for axis in sweep.vmapped)
        for job, stored in jobs:
            # The furthest runs say the most, but those of a mistaken length would take long.
            leads = {runs: runs.step.max() - job.stops[-1] for runs in stored.values()}
            runs = min(leads, key=lambda runs: (leads[runs] > 0, abs(leads[runs])))
            points = job.points | dict(zip(names, runs.points.T, strict=True))
            at_points = dataclasses.replace(job, points=points)
            verdict = replay(sweep.problem, self._metrics, at_points, runs, sweep.devices)
            if verdict.difference:
                raise DifferenceError(renaming or verdict.difference)
            is_confirmed |= verdict.is_conclusive
        if not is_own_optimum(sweep.problem, self.optimum):
            raise DifferenceError("its runs were measured against another problem's optimum")
        if not is_confirmed:
            if renaming:
                raise DifferenceError(renaming)
            self.notes.append(_CHAOS_NOTE)

    def _save(self) -> None:
        for file in self._files:
            with self._warning_if_unwritable():
                file.save()

    @contextlib.contextmanager
    def _warning_if_unwritable(self) -> Iterator[None]:
        """An error would throw away the very runs that could not be stored."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                warnings.warn(
                    f"Cannot write to the checkpoint {self.folder} ({error.strerror}). What it "
                    "holds is safe. The sweep goes on, and returns its result.",
                    stacklevel=1,
                )
            self._has_warned = True

    def _path(self, job: int, call: str) -> Path:
        return self.folder / f"runs-job{job}-{call}.npz"

    def _remove(self, pattern: str) -> None:
        for path in self.folder.glob(pattern):
            path.unlink()


def _has_runs(folder: Path) -> bool:
    return any(folder.glob("runs-*.npz"))


def _write_optimum(path: Path, optimum: Optimum) -> None:
    flat = np.concatenate([np.empty(0), *map(np.ravel, jax.tree.leaves(optimum.params))])
    write_arrays(path, {"arr_0": flat, "arr_1": optimum.loss, "arr_2": optimum.note})


def _read_optimum(path: Path, params: PyTree) -> Optimum:
    """The stored solve, for a model whose parameters have the shapes in `params`."""
    with reading(path) as file:
        flat, loss, note = file["arr_0"], float(file["arr_1"]), str(file["arr_2"])
    if not flat.size:
        return Optimum(None, loss, note)
    shapes, structure = jax.tree.flatten(params)
    ends = np.cumsum([leaf.size for leaf in shapes])
    if flat.size != ends[-1]:
        raise DifferenceError(f"its model has {flat.size} parameters, not {ends[-1]}")
    parts = zip(np.split(flat, ends[:-1]), shapes, strict=True)
    leaves = (part.reshape(leaf.shape).astype(leaf.dtype) for part, leaf in parts)
    return Optimum(jax.tree.unflatten(structure, leaves), loss, note)
