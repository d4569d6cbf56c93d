"""Keeps a tuning's runs in a store, with a file for each race.

A file is named by a hash of all that decides its runs. A search is deterministic, so the same call
asks for the same files again, and a different call can neither use nor harm them.
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sgdjax._traces.fingerprints import fingerprint
from sgdjax.engine.jobs import NOT_STARTED, Job, JobResults
from sgdjax.engine.metrics import Metrics
from sgdjax.sweeping.provenance import Identity
from sgdjax.sweeping.store import RunsFile, Store
from sgdjax.sweeping.stored_runs import StoredRuns, damaged, points_of
from sgdjax.tuning import migration


@dataclasses.dataclass(eq=False)
class RaceFiles:
    """Those of one method at one batch size.

    Attributes:
        store: The checkpoint, or None to keep nothing.
        identity: What the method's runs compute.
        terms: The goal and the length, which decide how far a race goes.
    """

    store: Store | None
    identity: Identity | None = None
    terms: Any = None
    _open: dict[JobResults, RunsFile] = dataclasses.field(default_factory=dict)
    _without_carry: set[JobResults] = dataclasses.field(default_factory=set)

    def runs(
        self,
        job: Job,
        metrics: Metrics,
        terms: Any,
        keep_params: bool = False,
        keep_carry: bool = False,
        variant: Identity | None = None,
        best_by: tuple[int, int] | None = None,
    ) -> JobResults:
        """A job's runs: new, or as far as they are stored.

        `terms` decide where they will end. `variant` stands for a problem or a schedule of their
        own. The rest are the arguments of `JobResults.blank`.
        """
        keep_carry = keep_carry or self.store is not None
        count = len(metrics.all_names)
        best_by = best_by if keep_params else None
        results = JobResults.blank(
            job, count, keep_params=keep_params, keep_carry=keep_carry, best_by=best_by
        )
        if self.store is None or self.identity is None:
            return results
        runs = [job.points, job.seeds, job.stops, terms, keep_params]
        # As in a sweep, equal traces are the same method under any versions.
        methods = [{**one, "versions": None} for one in (self.identity, variant) if one]
        path = self.store.folder / f"race-{fingerprint([methods, self.terms, runs])}.npz"
        if path.exists():
            self._restore(results, StoredRuns.read(path), path)
        elif not variant and any(self.store.folder.glob(migration.PATTERN)):
            name = migration.file_name(self.identity, job.factory.sampler, self.terms, runs)
            if (old := self.store.folder / name).exists():
                self._restore(results, migration.read(old, results), old)
        self._open[results] = RunsFile(path, results, points_of(job))
        # With several hosts, each has only its own runs until a race is over.
        if jax.process_count() == 1:
            self.store.files.append(self._open[results])
        return results

    def has_carry(self, results: JobResults) -> bool:
        """Whether these runs can go on from where they stand."""
        return results not in self._without_carry

    def rewind(self, results: JobResults) -> None:
        """Runs that were stored as over, and are now to go further, have to start again."""
        if not self.has_carry(results) and (results.step < results.end).any():
            self._without_carry.remove(results)
            results.step[:] = NOT_STARTED

    def finish(self, results: JobResults, keep_carry: bool = False) -> None:
        """Writes a race for the last time, without the state that only going on would need."""
        if self.store is None:
            return
        file = self._open.pop(results)
        self._without_carry.discard(results)
        if not keep_carry:
            results.carry = []
        if jax.process_index() == 0 and (file.is_written or not file.is_saved):
            with self.store.warning_if_unwritable():
                file.write()
        self.store.files[:] = [other for other in self.store.files if other is not file]

    def _restore(self, results: JobResults, stored: StoredRuns, path: Path) -> None:
        if not stored.carry:
            self._without_carry.add(results)
        rows = np.isin(results.job.seeds, stored.seeds)
        kept = [*results.params, *(results.carry if stored.carry else ())]
        leaves = [*stored.params, *stored.carry]
        if len(leaves) != len(kept):
            raise damaged(path, "some of its arrays are missing")
        results.step[rows], results.work[rows] = stored.step, stored.work
        results.values[rows] = stored.values
        for array, leaf in zip(kept, leaves, strict=True):
            # NumPy's files hold types that it does not know, such as bfloat16, as bare bytes.
            array[rows] = leaf.view(array.dtype)
