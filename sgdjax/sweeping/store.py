"""A locked folder in which a sweep or a tuning saves its runs now and then.

Each file is replaced in one step, so a kill at any moment leaves a whole folder, and a reader never
sees half a file.
"""

import contextlib
import dataclasses
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import jax
import numpy as np
import xarray as xr

from sgdjax.engine.jobs import JobResults
from sgdjax.results import storage
from sgdjax.sweeping.stored_runs import StoredRuns

#: What `sj.results.load` gives for the folder. A user's own file would not have this name.
RESULT = "checkpoint-result.nc"
#: These come before it: a tuning that is under way, and the subfolders of a comparison's methods.
UNFINISHED, METHODS = "checkpoint-unfinished.nc", "checkpoint-methods.json"
_SECONDS_BETWEEN_WRITES = 5.0
_MOST_TIME_SPENT_WRITING = 0.04


@dataclasses.dataclass(eq=False)
class RunsFile:
    """Where some runs are kept.

    Attributes:
        path: The file.
        results: The runs, which may begin with what the folder already holds.
        points: The numbers that each point is known by.
        is_written: Whether this call has written the file.
    """

    path: Path
    results: JobResults
    points: np.ndarray
    is_written: bool = False

    def __post_init__(self) -> None:
        self._saved = self.results.step.copy()

    @property
    def is_saved(self) -> bool:
        return np.array_equal(self.results.step, self._saved)

    def write(self) -> None:
        step = self.results.step.copy()
        StoredRuns.of(self.results, self.points).write(self.path)
        self._saved, self.is_written = step, True


@dataclasses.dataclass(eq=False)
class Store:
    """See the module.

    Attributes:
        folder: It is locked for as long as `locked` lasts.
        files: Those whose runs are under way.
        result_so_far: Describes the work under way, where its files cannot.
    """

    folder: Path
    files: list[RunsFile] = dataclasses.field(default_factory=list)
    result_so_far: Callable[[], xr.Dataset | xr.DataTree] | None = None
    _has_warned: bool = False

    def __post_init__(self) -> None:
        self._due = time.monotonic() + _SECONDS_BETWEEN_WRITES

    def save(self) -> None:
        """Writes the runs that have moved."""
        began = time.monotonic()
        for file in self.files:
            with self.warning_if_unwritable():
                if not file.is_saved:
                    file.write()
                    if not self.result_so_far:
                        # The runs are now ahead of any earlier call's result.
                        (self.folder / RESULT).unlink(missing_ok=True)
        if self.result_so_far:
            self._keep(UNFINISHED, self.result_so_far())
        pause = (time.monotonic() - began) / _MOST_TIME_SPENT_WRITING
        self._due = began + max(_SECONDS_BETWEEN_WRITES, pause)

    def keep_result(self, result: xr.Dataset | xr.DataTree) -> None:
        self._keep(RESULT, result)
        self.forget(UNFINISHED, METHODS)

    def forget(self, *names: str) -> None:
        for name in names:
            with self.warning_if_unwritable():
                (self.folder / name).unlink(missing_ok=True)

    def _keep(self, name: str, result: xr.Dataset | xr.DataTree) -> None:
        """Leaves a file that is up to date alone, so that a full disk does not trouble a reader."""
        if jax.process_index() == 0 and not storage.holds(self.folder / name, result):
            with self.warning_if_unwritable():
                storage.save(result, self.folder / name, overwrite=True)

    @property
    def is_due(self) -> bool:
        """Whether it is time to `save`."""
        return time.monotonic() >= self._due

    @contextlib.contextmanager
    def warning_if_unwritable(self) -> Iterator[None]:
        """An error would throw away the very runs that could not be stored."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                warnings.warn(
                    f"Cannot write to the checkpoint {self.folder} ({error.strerror}). What it "
                    "holds is safe. The runs go on, and their result is returned.",
                    stacklevel=1,
                )
            self._has_warned = True


@contextlib.contextmanager
def locked(folder: str | os.PathLike[str]) -> Iterator[Store]:
    """The store in `folder`, which no other call may use meanwhile."""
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
    store = Store(path)
    with lock:
        try:
            yield store
        except ValueError:
            store.forget(UNFINISHED)  # A call that is refused must not hide the last result.
            raise


def write_if_changed(path: Path, content: bytes) -> None:
    """Writes labels that only `sj.results.load` needs, so that a full disk stops no runs."""
    with contextlib.suppress(OSError):
        if not path.exists() or path.read_bytes() != content:
            storage.write_atomically(path, content)
