"""The rules by which a sweep resumes from a folder, or grows in length or along any axis.

`sweep.json` is the manifest, `optimum.npz` keeps the solve, and each `runs-*.npz` holds one job as
far as one call took it. A call never overwrites the runs of a different call, and deletes them
only once it has finished and stored all that they held. docs/checkpoints.md has the formats.
"""

import dataclasses
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sgdjax._pytree import PyTree
from sgdjax._traces.fingerprints import fingerprint
from sgdjax.engine.devices import wait_for_other_hosts
from sgdjax.engine.jobs import Job, JobResults
from sgdjax.sweeping import manifest, migration, provenance
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.labelling import Runs
from sgdjax.sweeping.manifest import DifferenceError, Manifest
from sgdjax.sweeping.measuring import Optimum
from sgdjax.sweeping.provenance import Identity
from sgdjax.sweeping.replay import is_own_optimum, replay
from sgdjax.sweeping.store import RunsFile, Store, write_if_changed
from sgdjax.sweeping.stored_runs import (
    CheckpointError,
    StoredRuns,
    points_of,
    reading,
    write_arrays,
)

OPTIMUM, ATTRIBUTES = "optimum.npz", "attributes.json"
_RUN_FILES = "runs-job*.npz"
# What `write_atomically` leaves when it is killed.
_PARTIAL_FILES = f".{'[0-9a-f]' * 32}.partial"
_CHAOS_NOTE = (
    "The checkpoint's runs are too chaotic for a replay to confirm their optimizer, so it was "
    "matched by name. Their data and metrics agree."
)


class Checkpoint:
    """A sweep's use of its store. Call `claim`, `begin` and, once the runs are over, `finish`."""

    def __init__(self, store: Store) -> None:
        self.store, self.folder = store, store.folder
        self._notes: list[str] = []
        self._migrated: dict[Path, StoredRuns] = {}
        #: For each of the store's files, those of other calls that will hold nothing more.
        self._superseded: dict[RunsFile, list[Path]] = {}

    def claim(self, sweep: Sweep, solve: Callable[[Sweep], Optimum]) -> Runs:
        """The sweep's runs, as far as they are stored. Nothing is written.

        Raises:
            CheckpointError: If the folder holds a different sweep, or is damaged.
        """
        self._sweep, self._axes = sweep, manifest.axes_of(sweep)
        try:
            stops = self._claim(sweep, solve)
        except DifferenceError as error:
            raise CheckpointError(
                f"{self.folder} holds a different sweep: {error}. Nothing there was changed. "
                "Use its settings, or another folder."
            ) from None
        results, request = [x.results for x in self._superseded], sweep.request.given(self._optimum)
        return Runs(sweep, request, self._optimum, stops, results, self._notes)

    def begin(self) -> None:
        """Notes the claimed sweep in the folder. Until the manifest is replaced, the old holds."""
        # Every host has read the folder before it changes, and none adds runs until it has.
        wait_for_other_hosts()
        if jax.process_index() == 0:
            self._remove(_PARTIAL_FILES)
            if not self._is_solved:
                _write_optimum(self.folder / OPTIMUM, self._optimum)
            if self._version == 1:
                # These can only be from a migration that was killed.
                self._remove(_RUN_FILES)
            for path, runs in self._migrated.items():
                runs.write(path)
            self._manifest.write(self.folder)
            _write_attributes(self.folder / ATTRIBUTES, self._sweep)
            self._remove(migration.RUN_FILES)
        self._migrated.clear()
        self.store.files += self._superseded
        wait_for_other_hosts()

    def finish(self) -> None:
        """Notes that the sweep has finished, and deletes the files that it supersedes."""
        wait_for_other_hosts()
        if jax.process_index() == 0 and all(file.is_saved for file in self._superseded):
            with self.store.warning_if_unwritable():
                self._manifest.note_finish(self._axes)
                self._manifest.write(self.folder)
                for file, paths in self._superseded.items():
                    for path in paths if file.is_written else ():
                        path.unlink()
        self.store.files.clear()

    def _claim(self, sweep: Sweep, solve: Callable[[Sweep], Optimum]) -> np.ndarray:
        """Gives the step of each record at each batch size, those of earlier calls included."""
        self._version, self._manifest, stored = read_folder(self.folder, self._axes)
        if self._version == 1:
            self._migrated = {path: x for files in stored.values() for path, x in files.items()}
        if self._manifest.first_format == 1:
            sweep, self._notes = migration.as_released(sweep)
        stops = self._manifest.note_length(sweep)
        numbers, doubted = self._numbered(provenance.identities(sweep), stored.keys())
        self._manifest.require_finished_runs(self._axes)

        self._is_solved = bool(stored) and (self.folder / OPTIMUM).exists()
        if self._is_solved:
            self._optimum = _read_optimum(self.folder / OPTIMUM, sweep.jobs[0].shapes.params)
        else:
            self._optimum = solve(sweep)
        self._metrics = sweep.request.given(self._optimum).for_engine(sweep.problem, self._optimum)

        jobs = dict(zip(numbers, sweep.jobs_at(stops), strict=True))
        self._superseded = dict(self._filled(n, job, stored.get(n, {})) for n, job in jobs.items())
        if doubted:
            self._replay([(jobs[n], stored[n]) for n in doubted], max(doubted.values()))
        return stops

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

    def _filled(
        self, number: int, job: Job, stored: dict[Path, StoredRuns]
    ) -> tuple[RunsFile, list[Path]]:
        """A job's file, with the stored runs on the way to its own; and the files it supersedes."""
        sweep, count = self._sweep, len(self._metrics.all_names)
        keeps = sweep.keeps_carry or any(runs.carry for runs in stored.values())
        results = JobResults.blank(job, count, keep_params=keeps, keep_carry=keeps)
        points = points_of(job, (axis.name for axis in sweep.vmapped))
        call = fingerprint([job.seeds, points, job.stops])
        own = _path(self.folder, number, f"{call}-{jax.process_index()}")
        superseded = []
        for path, runs in stored.items():
            if runs.carry and runs.leaves_like(results) is None:
                raise DifferenceError("its model, optimizer or estimator keeps another state")
            if runs.hand_over(results, points, sweep.budget) and path != own:
                superseded.append(path)
        return RunsFile(own, results, points), superseded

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
        if not is_own_optimum(sweep.problem, self._optimum):
            raise DifferenceError("its runs were measured against another problem's optimum")
        if not is_confirmed:
            if renaming:
                raise DifferenceError(renaming)
            self._notes.append(_CHAOS_NOTE)

    def _remove(self, pattern: str) -> None:
        for path in self.folder.glob(pattern):
            path.unlink()


def read_folder(
    folder: Path, wanted: dict[str, list[Any]]
) -> tuple[int, Manifest, dict[int, dict[Path, StoredRuns]]]:
    """The format, the manifest and, for each job that has any, its stored runs by their file.

    The `wanted` axes stand in for any that format 1 did not list.
    """
    # An attempt that failed before it stored a run must not block the corrected call.
    if not manifest.has_runs(folder):
        return manifest.FORMAT_VERSION, Manifest(), {}
    version, fields = manifest.read_fields(folder)
    if version == 1:
        found, old = migration.read(folder, fields, wanted)
        by_job = [
            {_path(folder, number, f"format1-{host}"): runs for host, runs in enumerate(files)}
            for number, files in enumerate(old)
        ]
    else:
        found = Manifest(**fields)
        paths = (folder.glob(_path(folder, n, "*").name) for n in range(len(found.labels)))
        by_job = [{path: StoredRuns.read(path) for path in sorted(own)} for own in paths]
    return version, found, {number: files for number, files in enumerate(by_job) if files}


def _path(folder: Path, job: int, call: str) -> Path:
    return folder / f"runs-job{job}-{call}.npz"


def _write_attributes(path: Path, sweep: Sweep) -> None:
    """What `sj.results.load` needs to label the runs, and cannot find in the manifest."""
    dimensions = [axis.name for axis in sweep.axes if axis.is_dimension]
    # Steps turn into epochs by the number of examples, unless batches grow.
    n = None if sweep.grows else sweep.problem.n
    with sweep.in_its_float():
        content = json.dumps([provenance.attributes(sweep, []), dimensions, n]).encode()
    write_if_changed(path, content)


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
