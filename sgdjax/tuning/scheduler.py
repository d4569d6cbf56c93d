"""Runs many searches side by side on the engine, and keeps their runs in a checkpoint."""

import contextlib
import dataclasses
import os
import time
import warnings
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from sgdjax._traces.fingerprints import fingerprint
from sgdjax.engine import dispatch
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job, JobResults
from sgdjax.engine.metrics import Metrics
from sgdjax.problems import Problem
from sgdjax.sweeping.stored_runs import reading, write_arrays
from sgdjax.tuning.search import Pending

_FORMAT_VERSION = 1
_SECONDS_BETWEEN_WRITES = 5.0


class RunRequest(NamedTuple):
    """Runs to be taken to their `end`, and what to record of them."""

    results: JobResults
    metrics: Metrics


@dataclasses.dataclass(eq=False)
class Store:
    """The runs of one method at one batch size, with a file for each race if there is a folder.

    A file is named by a hash of all that decides its runs. A search is deterministic, so the same
    call asks for the same files again, and a different call can neither use nor harm them.

    Attributes:
        folder: The checkpoint, or None.
        identity: Plain values that stand for the problem, the method and the goal.
    """

    folder: str | os.PathLike[str] | None
    identity: Any
    _open: dict[JobResults, tuple[Path, int]] = dataclasses.field(default_factory=dict)

    def runs(
        self,
        job: Job,
        metrics: Metrics,
        terms: Any,
        keep_params: bool = False,
        keep_carry: bool = False,
    ) -> JobResults:
        """A job's runs: new, or as far as they are stored. `terms` decide where they will end."""
        keep_carry = keep_carry or self.folder is not None
        count = len(metrics.all_names)
        results = JobResults.blank(job, count, keep_params=keep_params, keep_carry=keep_carry)
        if self.folder is None:
            return results
        key = fingerprint([self.identity, job.points, job.seeds, job.stops, terms, keep_params])
        path = Path(self.folder, f"tune{_FORMAT_VERSION}-{key}.npz")
        if path.exists():
            with reading(path) as file:
                for index, array in enumerate(results.arrays[: len(file)]):
                    # NumPy's files hold types that it does not know as bare bytes.
                    array[...] = file[f"arr_{index}"].view(array.dtype)
        self._open[results] = path, int(results.step.sum())
        return results

    def finish(self, results: JobResults) -> None:
        """Writes a race for the last time, without the state that only going on would need."""
        if results in self._open and not results.params:
            results.carry = []
        self.save()
        self._open.pop(results, None)

    def save(self) -> None:
        """Writes the runs that have moved."""
        for results, (path, saved) in self._open.items():
            with results.lock:
                if (steps := int(results.step.sum())) == saved or jax.process_index():
                    continue
                arrays = {f"arr_{index}": x.copy() for index, x in enumerate(results.arrays)}
            try:
                write_arrays(path, arrays)
            except OSError as error:
                # An error would throw away the very runs that could not be stored.
                message = f"Cannot write to the checkpoint {self.folder} ({error.strerror})."
                warnings.warn(f"{message} Tuning goes on, and returns its result.", stacklevel=1)
            self._open[results] = path, steps


def run_together(
    problem: Problem, searches: Mapping[Store, Pending[None]], devices: Devices
) -> Generator[None, None, None]:
    """Serves all the searches' requests, a round of them at a time. Yields several times a second.

    The runs of one round compile and run side by side.
    """
    waiting: dict[Store, RunRequest | None] = dict.fromkeys(searches)
    due = time.monotonic() + _SECONDS_BETWEEN_WRITES

    def save() -> None:
        for store in searches:
            store.save()

    try:
        while True:
            for store, request in waiting.items():
                if request is None:
                    waiting[store] = _next_request(searches[store])
            waiting = {store: request for store, request in waiting.items() if request}
            if not waiting:
                return
            # The engine takes one set of metrics. Those that search have the fewest, and go first.
            requests = [request for request in waiting.values() if request]
            metrics = min((request.metrics for request in requests), key=lambda x: len(x.all_names))
            ready = [one.results for one in requests if one.metrics.all_names == metrics.all_names]
            with contextlib.closing(dispatch.run(problem, metrics, ready, devices)) as fractions:
                for _ in fractions:
                    yield
                    if time.monotonic() > due and jax.process_count() == 1:
                        save()
                        due = time.monotonic() + _SECONDS_BETWEEN_WRITES
            yield
            waiting = {k: None if v and v.results in ready else v for k, v in waiting.items()}
    finally:
        if jax.process_count() == 1:
            save()


def _next_request(search: Pending[None]) -> RunRequest | None:
    """The search's next request that a checkpoint has not already met."""
    return next((one for one in search if (one.results.step < one.results.end).any()), None)
