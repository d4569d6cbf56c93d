"""The output folder: which checkpoint a command continues, and what it may replace.

A result names the checkpoint that it came from, a subfolder of `checkpoint/`. The library locks
a checkpoint and decides whether a sweep continues it, so a sweep that it accepts there holds
every run of the stored result. `--overwrite` runs in a checkpoint of its own, and deletes the old
one only after the new result is saved.
"""

import contextlib
import itertools
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import xarray as xr

from sgdjax import results, sweeping
from sgdjax._fingerprint import fingerprint

Result = xr.Dataset | xr.DataTree

DEFAULT = Path("sgdjax-out")
RESULT = "result.nc"
TABLES = {
    "summary.csv": results.to_csv,
    "summary.md": results.to_markdown,
    "summary.tex": results.to_latex,
}
PLOTS = ("convergence", "batch_size", "heatmap", "bound", "time")

_REPORTS = (*TABLES, *(f"{name}.{kind}" for name in PLOTS for kind in ("png", "pdf", "svg")))
_ADVICE = "Choose another --out, or replace what it holds with --overwrite."


def unique_name(file: str, settings: Any) -> str:
    """A file name such as `a9a-3f2c1e`, which differs between different settings."""
    stem = re.sub(r"[^\w-]+", "_", Path(file).name.partition(".")[0])
    return f"{stem[:40]}-{fingerprint(settings)[:6]}"


def require_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a folder, but {out} is a file.")


def run_and_save(
    out: Path,
    run: Callable[[Path], Result],
    methods: Collection[str],
    *,
    overwrite: bool,
    upgrade_advice: str = "",
) -> Result:
    """Continues the sweep in `out`, or starts one there, and saves its result.

    Args:
        out: The folder.
        run: Runs the sweep with the checkpoint that it is given.
        methods: The names of the sweep's methods.
        overwrite: Whether to replace a different or damaged sweep, rather than refuse.
        upgrade_advice: Added to the refusal if version 0.1.0 made the checkpoint.
    """
    require_folder(out)
    refusals = []
    for checkpoint in _candidates(out, methods, overwrite):
        try:
            with _removed_if_refused(checkpoint):
                result = run(checkpoint)
        except sweeping.CheckpointError as error:
            advice = upgrade_advice if checkpoint.match("sweep-*-*") else ""
            refusals.append(f"{error} {_ADVICE} {advice}".rstrip())
        else:
            _save(out, result, checkpoint, overwrite)
            return result
    raise ValueError(refusals[0])


def _candidates(out: Path, methods: Collection[str], overwrite: bool) -> list[Path]:
    """The checkpoints to try, in order."""
    existing = sorted(out.glob("checkpoint/sweep-*"))
    numbered = (out / "checkpoint" / f"sweep-{number}" for number in itertools.count(1))
    new = next(path for path in numbered if path not in existing)
    if overwrite:
        # An existing one may hold this very sweep, stopped before it could replace the old result.
        return [*existing, new]
    if (out / RESULT).exists():
        return [_checkpoint_of_result(out, methods)]
    for name in _REPORTS:
        if (out / name).exists():
            raise ValueError(f"{out} already holds {name}. {_ADVICE}")
    return existing or [new]


def _checkpoint_of_result(out: Path, methods: Collection[str]) -> Path:
    """The checkpoint behind the stored result, provided that `methods` drops none of its own."""
    try:
        stored = results.load(out / RESULT)
    except ValueError as error:
        raise ValueError(f"{error} {_ADVICE}") from error
    compared = list(stored.children) if isinstance(stored, xr.DataTree) else []
    if not set(compared) <= set(methods) or (len(methods) > 1 and not compared):
        held = " and ".join(compared) or "one method"
        raise ValueError(f"{out} holds a different sweep, of {held}. {_ADVICE}")
    for checkpoint in out.glob("checkpoint/sweep-*"):
        if checkpoint.name == stored.attrs.get("command") and _has_runs(checkpoint):
            return checkpoint
    raise ValueError(
        f"{out} holds a result without its checkpoint, so it cannot be continued. "
        f"`sgdjax report` redraws it. {_ADVICE}"
    )


def _has_runs(checkpoint: Path) -> bool:
    return any(checkpoint.rglob("runs-*"))


@contextlib.contextmanager
def _removed_if_refused(checkpoint: Path) -> Iterator[None]:
    """Removes the folders that a sweep creates, if its settings turn out to be invalid."""
    created = [path for path in (checkpoint, *checkpoint.parents) if not path.exists()]
    try:
        yield
    except ValueError:
        if created and not _has_runs(checkpoint):
            shutil.rmtree(checkpoint, ignore_errors=True)
            with contextlib.suppress(OSError):
                for parent in created[1:]:
                    parent.rmdir()
        raise


def _save(out: Path, result: Result, checkpoint: Path, overwrite: bool) -> None:
    """Saves the result, and only then deletes what it replaces."""
    result.attrs["command"] = checkpoint.name
    results.save(result, out / RESULT, overwrite=True)
    for name in _REPORTS:
        (out / name).unlink(missing_ok=True)
    if overwrite:
        for other in set(out.glob("checkpoint/sweep-*")) - {checkpoint}:
            shutil.rmtree(other)
