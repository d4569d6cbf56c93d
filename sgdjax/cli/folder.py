"""The folder that a sweep writes to, and what may be replaced in it."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import xarray as xr

from sgdjax import results

RESULT = "result.nc"
TABLES = {
    "summary.csv": results.to_csv,
    "summary.md": results.to_markdown,
    "summary.tex": results.to_latex,
}
PLOTS = ("convergence", "batch_size", "heatmap", "bound", "time")

_WAYS_OUT = "Choose another --out, or replace it with --overwrite."
_REPORTS = (*TABLES, *(f"{name}.{kind}" for name in PLOTS for kind in ("png", "pdf", "svg")))


class Identity(NamedTuple):
    """Fingerprints of a sweep: of what it runs, and of how many runs there are and how long."""

    settings: str
    extent: str

    @property
    def name(self) -> str:
        return f"sweep-{self.settings}-{self.extent}"


class Folder(NamedTuple):
    """A folder that a sweep may write to, with the place of its checkpoint."""

    path: Path
    identity: Identity
    checkpoint: Path

    def store(self, result: xr.Dataset | xr.DataTree) -> None:
        """Saves the finished result, and only then clears away what it replaces."""
        result.attrs["command"] = self.identity.name
        results.save(result, self.path / RESULT, overwrite=True)
        for name in _REPORTS:
            (self.path / name).unlink(missing_ok=True)
        for other in set(_checkpoints(self.path)) - {self.checkpoint}:
            shutil.rmtree(other)
        self.checkpoint.rename(self.checkpoint.with_name(self.identity.name))


@contextlib.contextmanager
def claimed(path: Path, identity: Identity, overwrite: bool) -> Iterator[Folder]:
    """Locks the folder, if it is new, holds this sweep or a part of it, or may be overwritten."""
    if path.exists() and not path.is_dir():
        raise ValueError(f"--out must be a folder, but {path} is a file.")
    fresh, lock_file = path / "checkpoint" / identity.name, path / "checkpoint" / ".lock"
    made = [folder for folder in (fresh, *fresh.parents) if not folder.exists()]
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"Another sweep is running in {path}. Choose another --out.") from None
    with lock:
        try:
            checkpoint = fresh if overwrite else _to_continue(path, identity) or fresh
            yield Folder(path, identity, checkpoint)
        except ValueError:
            if fresh in made and not _is_begun(fresh):
                _remove_unused(made, lock_file)
            raise


def _remove_unused(made: list[Path], lock_file: Path) -> None:
    """Takes back the folders that a refused sweep made, innermost first, if they are empty."""
    shutil.rmtree(made[0], ignore_errors=True)
    with contextlib.suppress(OSError):
        if lock_file.parent in made:
            lock_file.unlink()
        for folder in made[1:]:
            folder.rmdir()


def _is_begun(checkpoint: Path) -> bool:
    return any(checkpoint.rglob("*.npz"))


def _to_continue(path: Path, identity: Identity) -> Path | None:
    """The checkpoint of these settings, which itself refuses to lose seeds or epochs."""
    kin = identity._replace(extent="").name
    begun = list(filter(_is_begun, _checkpoints(path)))
    ours = next((folder for folder in begun if folder.name.startswith(kin)), None)
    if (path / RESULT).exists():
        stored = _stored_name(path / RESULT)
        behind_result = path / "checkpoint" / stored
        if stored.startswith(kin) and behind_result in begun:
            ours = behind_result
        is_ours = stored == identity.name or ours == behind_result
        obstacle = None if is_ours else "the results of a different sweep"
    else:
        obstacle = next((name for name in _REPORTS if (path / name).exists()), None)
    if any(not folder.name.startswith(kin) for folder in begun):
        obstacle = obstacle or "a different sweep that is not finished"
    if obstacle:
        raise ValueError(f"{path} already holds {obstacle}. {_WAYS_OUT}")
    return ours


def _checkpoints(path: Path) -> list[Path]:
    return sorted((path / "checkpoint").glob("sweep-*-*"))


def _stored_name(path: Path) -> str:
    try:
        return results.load(path).attrs.get("command", "")
    except ValueError as error:
        raise ValueError(f"{error} {_WAYS_OUT}") from error
