"""The output folder: which checkpoint a command continues, and what it may replace.

A result names the checkpoint that it came from, a subfolder of `checkpoint/`. The library locks
a checkpoint and decides whether a sweep continues it, so a sweep that it accepts there holds
every run of the stored result. A tuning's checkpoint takes any call, so its result also keeps a
hash of the request. `--overwrite` deletes an old checkpoint only after the new result is saved.
"""

import contextlib
import itertools
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from sgdjax import results, sweeping
from sgdjax._traces.fingerprints import fingerprint
from sgdjax.cli import terminal

Result = xr.Dataset | xr.DataTree

DEFAULT = Path("sgdjax-out")
RESULT = "result.nc"
BY_DATA_SET = "by-data-set"
TABLE_FORMATS = {"csv": results.to_csv, "md": results.to_markdown, "tex": results.to_latex}

_TABLES = (f"{name}.{kind}" for name in ("summary", "ranking") for kind in TABLE_FORMATS)
_TEXTS = (*_TABLES, "verdict.txt", "trials.csv")
_PLOTS = (
    *("convergence", "batch_size", "heatmap", "bound", "time"),
    *("steps_to_target", "best_step_size", "sensitivity", "ranks", "profile"),
)
_REPORTS = (*_TEXTS, *(f"{name}.{kind}" for name in _PLOTS for kind in ("png", "pdf", "svg")))
_SIGNATURE = "\n# sgdjax replaces this file only as long as it is unchanged: "
_ADVICE = "Choose another --out, or replace what it holds with --overwrite."
_IF_OLDER = "If an earlier sgdjax made it, the changelog has the options that continue it."


class Invocation(NamedTuple):
    """What a command is about to run.

    Attributes:
        command: "sweep" or "tune".
        methods: The names of its methods.
        identity: For a tuning, a hash of all that decides its result.
    """

    command: str
    methods: list[str]
    identity: str = ""


def stem(file: str) -> str:
    """The start of a file's name, made safe to use in another."""
    return re.sub(r"[^\w-]+", "_", Path(file).name.partition(".")[0])[:40]


def unique_name(file: str, settings: Any) -> str:
    """A file name such as `a9a-3f2c1e`, which differs between different settings."""
    return f"{stem(file)}-{fingerprint(settings)[:6]}"


def signed_script(out: Path, place: str, text: str) -> tuple[str, str]:
    """A name in `out / place` for a training script, and its content. An edited one is kept."""
    names = itertools.chain(["train.py"], (f"train-{n}.py" for n in itertools.count(2)))
    name = next(name for name in names if not (out / place / name).exists())
    return place + name, f"{text}{_SIGNATURE}{fingerprint(text)[:8]}\n"


def _is_unchanged(script: Path) -> bool:
    text, _, signature = script.read_text("utf-8", "replace").partition(_SIGNATURE)
    return signature == f"{fingerprint(text)[:8]}\n"


def require_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a folder, but {out} is a file.")


def run_and_save(
    out: Path,
    run: Callable[[Path], Result],
    invocation: Invocation,
    *,
    overwrite: bool,
    upgrade_advice: str = "",
) -> Result:
    """Continues the runs in `out`, or starts them there, and saves their result.

    Args:
        out: The folder.
        run: Does the runs, with the checkpoint that it is given.
        invocation: What those runs are.
        overwrite: Whether to replace a different or damaged result, rather than refuse.
        upgrade_advice: Added to the refusal if version 0.1.0 made the checkpoint.
    """
    require_folder(out)
    refusals = []
    for checkpoint in _candidates(out, invocation, overwrite):
        try:
            with _removed_if_refused(checkpoint):
                result = run(checkpoint)
        except KeyboardInterrupt:
            terminal.say("Stopped. The same command resumes from here.")
            raise
        except sweeping.CheckpointError as error:
            advice = upgrade_advice if checkpoint.match("sweep-*-*") else ""
            refusals.append(f"{error} {_ADVICE} {advice or _IF_OLDER}")
        else:
            result.attrs |= {"request": invocation.identity} if invocation.identity else {}
            _save(out, result, checkpoint, overwrite)
            return result
    raise ValueError(refusals[0])


def _candidates(out: Path, invocation: Invocation, overwrite: bool) -> list[Path]:
    """The checkpoints to try, in order."""
    existing = sorted(out.glob(f"checkpoint/{invocation.command}-*"))
    numbered = (
        out / "checkpoint" / f"{invocation.command}-{number}" for number in itertools.count(1)
    )
    new = next(path for path in numbered if path not in existing)
    if overwrite:
        # An existing one may hold these very runs, stopped before their result was saved.
        return [*existing, new]
    if (out / RESULT).exists():
        return [_checkpoint_of_result(out, invocation)]
    if reports := _reports(out):
        raise ValueError(f"{out} already holds {reports[0].relative_to(out)}. {_ADVICE}")
    return existing or [new]


def _checkpoint_of_result(out: Path, invocation: Invocation) -> Path:
    """The checkpoint behind the stored result, provided that `invocation` would lose none of it."""
    try:
        stored = results.load(out / RESULT)
    except ValueError as error:
        raise ValueError(f"{error} {_ADVICE}") from error
    if stored.attrs.get("request", "") != invocation.identity:
        held = "tuning" if "request" in stored.attrs else "sweep"
        raise ValueError(f"{out} holds the result of a different {held}. {_ADVICE} {_IF_OLDER}")
    compared, methods = list(getattr(stored, "children", ())), invocation.methods
    is_part = set(compared) <= set(methods) and (compared or len(methods) == 1)
    if invocation.command == "sweep" and not is_part:
        held = " and ".join(compared) or "one method"
        raise ValueError(f"{out} holds a different sweep, of {held}. {_ADVICE}")
    for checkpoint in _checkpoints(out):
        if checkpoint.name == stored.attrs.get("command") and _has_runs(checkpoint):
            return checkpoint
    raise ValueError(
        f"{out} holds a result without its checkpoint, so it cannot be continued. "
        f"`sgdjax report` redraws it. {_ADVICE}"
    )


def _reports(out: Path) -> list[Path]:
    """The files in `out` that a report may have written."""
    places = out, *out.glob(f"{BY_DATA_SET}/*")
    named = [place / name for place in places for name in _REPORTS if (place / name).exists()]
    return named + [x for place in places for x in place.glob("train*.py") if _is_unchanged(x)]


def _checkpoints(out: Path) -> set[Path]:
    return {*out.glob("checkpoint/sweep-*"), *out.glob("checkpoint/tune-*")}


def _has_runs(checkpoint: Path) -> bool:
    return any(checkpoint.rglob("*.npz"))


@contextlib.contextmanager
def _removed_if_refused(checkpoint: Path) -> Iterator[None]:
    """Removes the folders that the runs create, if their settings turn out to be invalid."""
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
    for report in _reports(out):
        report.unlink()
    for place in [*out.glob(f"{BY_DATA_SET}/*"), out / BY_DATA_SET]:
        with contextlib.suppress(OSError):  # It stays if it holds anything else.
            place.rmdir()
    if overwrite:
        for other in _checkpoints(out) - {checkpoint}:
            shutil.rmtree(other)
