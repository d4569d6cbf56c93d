"""A folder from which a sweep resumes, or is extended with more seeds or a longer horizon.

`sweep.json` says what the sweep is, `optimum.npz` keeps its solve, and `runs-JOB-HOST.npz` holds
one ledger. Each file is replaced in one step and stands on its own, so a crash between two
writes loses nothing. Every file has a checksum, and none is read with pickle.
"""

import contextlib
import dataclasses
import io
import json
import os
import time
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from sgdjax.engine.devices import wait_for_other_hosts
from sgdjax.engine.jobs import JobResults
from sgdjax.results.storage import write_atomically
from sgdjax.sweeping.axes import Horizon
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.labelling import restore_params
from sgdjax.sweeping.measuring import Optimum

FORMAT_VERSION = 1
_SECONDS_BETWEEN_WRITES = 5.0
_MOST_TIME_SPENT_WRITING = 0.04
_NOTHING_LOST = "Nothing there was changed."
# What `write_atomically` leaves when it is killed.
_PARTIAL_FILES = f".{'[0-9a-f]' * 32}.partial"


class CheckpointError(ValueError):
    """A checkpoint is damaged, or holds a different sweep. Nothing in it was changed."""


@contextlib.contextmanager
def opened(folder: str | os.PathLike[str]) -> Iterator["Checkpoint"]:
    """The checkpoint in `folder`, locked against other sweeps."""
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
        yield Checkpoint(path)


@dataclasses.dataclass
class Checkpoint:
    """See `opened`."""

    folder: Path
    _written: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    _claimed: dict[str, Any] = dataclasses.field(default_factory=dict)
    _next_write: float = 0.0
    _is_solved: bool = False

    def claim(self, grid: Sweep, settings: dict[str, Any]) -> np.ndarray:
        """Checks that the folder holds this sweep or a part of it, and gives the records' steps."""
        path, stops = self.folder / "sweep.json", grid.stops()
        has_runs = any(self.folder.glob("runs-*.npz"))
        if path.exists():
            stored = self._manifest(path)
            # An attempt that failed before it stored a run must not block the corrected call.
            if has_runs:
                self._check_same(stored, grid, settings)
                stops = self._extended(stored, grid)
            self._is_solved = all(
                stored["settings"][name] == settings[name] for name in ("problem", "metrics")
            )
        elif has_runs:
            raise self._damaged(path, "it is missing")
        self._claimed = {
            "format_version": FORMAT_VERSION,
            "settings": settings,
            "horizon": dataclasses.asdict(grid.horizon),
            "seeds": grid.seeds.tolist(),
            "stops": stops.tolist(),
        }
        return stops

    def optimum(self, grid: Sweep) -> Optimum | None:
        """The stored solve, if there is one."""
        path = self.folder / "optimum.npz"
        if not (self._is_solved and path.exists()):
            return None
        flat, loss, note = self._arrays(path)
        params = restore_params(grid.problem, flat) if flat.size else None
        return Optimum(params, float(loss), str(note))

    def begin(self, ledgers: Sequence[JobResults], optimum: Optimum) -> None:
        """Fills the ledgers with what is stored, then notes the sweep as it now is."""
        for index, ledger in enumerate(ledgers):
            for path in sorted(self.folder.glob(f"runs-{index}-*.npz")):
                self._merge(path, ledger)
            self._written[index] = ledger.step.copy()
        # Every host has read the folder before it changes, and none adds runs until it has.
        wait_for_other_hosts()
        if jax.process_index() == 0:
            for path in self.folder.glob(_PARTIAL_FILES):
                path.unlink()
            if not self._is_solved:
                # Or a crash could leave the new optimum beside another problem's settings.
                (self.folder / "sweep.json").unlink(missing_ok=True)
            leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(optimum.params)]
            flat = np.concatenate([np.empty(0), *leaves])
            self._write("optimum.npz", [flat, optimum.loss, optimum.note])
            manifest = {**self._claimed, "checksum": _checksum(self._claimed)}
            write_atomically(self.folder / "sweep.json", json.dumps(manifest).encode())
        wait_for_other_hosts()
        self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES

    def save_when_due(self, ledgers: Sequence[JobResults]) -> None:
        began = time.monotonic()
        if began >= self._next_write:
            self.save(ledgers)
            pause = (time.monotonic() - began) / _MOST_TIME_SPENT_WRITING
            self._next_write = began + max(_SECONDS_BETWEEN_WRITES, pause)

    def save(self, ledgers: Sequence[JobResults]) -> None:
        """Writes the ledgers that have moved on."""
        for index, ledger in enumerate(ledgers):
            with ledger.lock:
                if np.array_equal(ledger.step, self._written[index]):
                    continue
                step = ledger.step.copy()
                arrays = [x.copy() for x in (step[:, 0], ledger.values, ledger.work, *ledger.carry)]
            self._write(f"runs-{index}-{jax.process_index()}.npz", [ledger.job.seeds, *arrays])
            self._written[index] = step

    def _manifest(self, path: Path) -> dict[str, Any]:
        try:
            stored = json.loads(path.read_bytes())
            version = stored["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(path, error) from error
        if version != FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, but this sgdjax reads version "
                f"{FORMAT_VERSION}. Install the sgdjax that wrote it, or a later one."
            )
        if stored.pop("checksum", None) != _checksum(stored):
            raise self._damaged(path, "its checksum is wrong")
        return stored

    def _check_same(self, stored: dict[str, Any], grid: Sweep, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if stored["settings"].get(name) != value:
                what = "data or problem" if name == "problem" else name
                raise self._other(f"its {what} is {stored['settings'].get(name)}, not {value}")
        if missing := np.setdiff1d(stored["seeds"], grid.seeds).size:
            raise self._other(f"it has {missing} more seeds, and seeds can only be added")

    def _extended(self, stored: dict[str, Any], grid: Sweep) -> np.ndarray:
        """The stored records, then those of the new ones that lie past them."""
        old, new = Horizon(**stored["horizon"]), grid.horizon
        kept, wanted = np.array(stored["stops"]), grid.stops()
        if new.unit != old.unit or new.length < old.length:
            raise self._other(f"it runs for {old.length:g} {old.unit}, and can only be lengthened")
        if new.length == old.length:
            if not np.array_equal(new.records, old.records) or new.spacing != old.spacing:
                raise self._other(f"it has records={old.records} with {old.spacing} spacing")
            return kept
        if grid.rule.shape is not None:
            raise self._other(f"its schedule was shaped to end after {old.length:g} {old.unit}")
        is_later = (wanted > kept[:, -1:]).any(axis=0)
        if isinstance(new.records, tuple) and not all(
            np.isin(early, had).all() for early, had in zip(wanted[:, ~is_later], kept, strict=True)
        ):
            raise self._other("its runs have passed some of these records without taking them")
        return np.hstack([kept, np.maximum(wanted[:, is_later], kept[:, -1:])])

    def _merge(self, path: Path, ledger: JobResults) -> None:
        arrays = self._arrays(path)
        try:
            _absorb(ledger, *arrays)
        except (ValueError, TypeError, IndexError) as error:
            raise self._damaged(path, f"it does not fit this sweep: {error}") from error

    def _arrays(self, path: Path) -> list[np.ndarray]:
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as archive:
                return [archive[f"arr_{index}"] for index in range(len(archive.files))]
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, TypeError) as error:
            raise self._damaged(path, error) from error

    def _write(self, name: str, arrays: list[Any]) -> None:
        content = io.BytesIO()
        np.savez(content, *arrays)
        write_atomically(self.folder / name, content.getbuffer())

    def _other(self, difference: str) -> CheckpointError:
        return CheckpointError(
            f"{self.folder} holds a different sweep: {difference}. {_NOTHING_LOST} "
            "Use its settings, or another folder."
        )

    def _damaged(self, path: Path, cause: object) -> CheckpointError:
        return CheckpointError(
            f"{path} is damaged ({cause}). {_NOTHING_LOST} Restore it, or use another folder; "
            "an .npz file can also be moved away, and its part is then done again."
        )


def _absorb(results: JobResults, seeds: np.ndarray, step: np.ndarray, *stored: np.ndarray) -> None:
    """Takes over the seeds that are further on in the arrays of a shorter or equal job."""
    job = results.job
    _, rows, places = np.intersect1d(job.seeds, seeds, return_indices=True)
    is_further = step[places] > results.step[rows, 0]
    rows, places = rows[is_further], places[is_further]
    values, work, *carry = (array[places] for array in stored)
    known = values.shape[2]
    results.values[rows, :, :known] = values
    # A longer horizon can repeat the last record, where a batch size has no step to add.
    repeats = np.count_nonzero(job.stops[known:] == job.stops[known - 1])
    results.values[rows, :, known : known + repeats] = values[:, :, -1:]
    # NumPy's files hold types that it does not know, such as bfloat16, as bare bytes.
    carry = [
        leaf.view(kept.dtype) if leaf.dtype.kind == "V" else leaf
        for leaf, kept in zip(carry, results.carry, strict=True)
    ]
    results.save((rows,), step[places, None], work, [*carry[: len(results.params)], *carry])


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest).encode())
