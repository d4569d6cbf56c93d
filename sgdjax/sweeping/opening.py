"""Opens a checkpoint's folder as a result, with no problem at hand and without taking its lock."""

import contextlib
import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import xarray as xr

from sgdjax.engine.metrics import FINITE
from sgdjax.results import as_tree, load
from sgdjax.results.comparisons import named_results
from sgdjax.results.goals import Goal
from sgdjax.sweeping import manifest
from sgdjax.sweeping.checkpoints import ATTRIBUTES, OPTIMUM, read_folder
from sgdjax.sweeping.labelling import WORK, loss_floor
from sgdjax.sweeping.store import METHODS, RESULT, UNFINISHED
from sgdjax.sweeping.stored_runs import StoredRuns, reading

_ATTEMPTS = 3
_UNFINISHED_NOTE = "These runs have not finished. Each setting shows the seeds that are furthest."


def load_folder(folder: Path) -> xr.Dataset | xr.DataTree:
    """The result in the folder of a sweep, a comparison, a tuning or the command."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return _load(folder)
        except FileNotFoundError:
            pass  # A call that is running there has just replaced the file with another.
    return _load(folder)


def _load(folder: Path) -> Any:
    if (folder / UNFINISHED).exists():
        return load(folder / UNFINISHED)
    if methods := _methods(folder):
        return as_tree({name: _load(path) for name, path in methods.items()})
    if manifest.has_runs(folder / "float64"):
        folder = folder / "float64"
    if (folder / RESULT).exists():
        return load(folder / RESULT)
    if manifest.has_runs(folder):
        return _records(folder)
    # The command keeps its checkpoints in a subfolder, and its result beside that.
    if paths := [*folder.glob("checkpoint/*-*"), *folder.glob("result.nc")]:
        *_, latest = paths = sorted(paths, key=lambda path: path.stat().st_mtime)
        with contextlib.suppress(ValueError):
            if latest.is_dir() and _is_unfinished(found := _load(latest)):
                return found
        return load(folder / "result.nc") if folder / "result.nc" in paths else _load(latest)
    if any(folder.glob("tune1-*.npz")):
        raise ValueError(
            f"{folder} holds races of sgdjax 0.2.0, which do not say whose they are. Call sj.tune "
            "again with this checkpoint: it takes them over, and leaves its result there."
        )
    raise ValueError(f"{folder} holds no runs yet.")


def _methods(folder: Path) -> dict[str, Path]:
    """The subfolder of each method of a comparison, as far as it has runs."""
    if (folder / METHODS).exists():
        listed = json.loads((folder / METHODS).read_bytes())
    elif (folder / RESULT).exists() or manifest.has_runs(folder):
        return {}
    else:  # Earlier versions kept no list.
        listed = {unquote(x.name): x.name for x in sorted(folder.iterdir()) if manifest.has_runs(x)}
    return {name: folder / x for name, x in listed.items() if any((folder / x).rglob("runs-*"))}


def _is_unfinished(result: Any) -> bool:
    return any(one.result.attrs.get("finished") == 0 for one in named_results(result))


def _records(folder: Path) -> xr.Dataset:
    """Every record that a sweep's files hold. Those not yet taken are NaN."""
    _, found, stored = read_folder(folder, {})
    identity = found.identities[min(stored)]
    settings = identity["settings"]
    files = [(found.labels[job], runs) for job in stored for runs in stored[job].values()]
    rate = ["learning_rate"] if settings["kind of step size"] == "swept" else []
    coordinates, values = _gridded(files, [*rate, *settings["hyperparameters"]])

    attrs: dict[str, Any] = {**identity["names"], "dtype": settings["dtype"]}
    attrs["step_size_rule"] = settings["kind of step size"]
    dimensions, is_finished = [], found.lengths[-1]["is_finished"]
    if (folder / ATTRIBUTES).exists():
        # A call that had finished would have left its result.
        attrs, dimensions, n = json.loads((folder / ATTRIBUTES).read_bytes())
        is_finished = False
        # The manifest knows a setting that JSON cannot hold only by its position.
        for name, labels in json.loads(attrs["settings"])["hyperparameters"]:
            if isinstance(labels[0], str) and {*coordinates[name]} <= {*range(len(labels))}:
                coordinates[name] = [labels[position] for position in coordinates[name]]
        if n:
            sizes = np.array(coordinates["batch_size"])[:, None]
            coordinates["epoch"] = coordinates["step"][0], coordinates["step"][1] * sizes / n
    attrs |= {"finished": int(is_finished), "notes": "" if is_finished else _UNFINISHED_NOTE}

    with reading(folder / OPTIMUM) as file:
        optimal_loss, has_minimiser = float(file["arr_1"]), bool(file["arr_0"].size)
    is_known = {"suboptimality": not np.isnan(optimal_loss), "squared_distance": has_minimiser}
    names = [name for name in settings["metrics"] if is_known.get(name, True)]
    measured = dict.fromkeys("loss" if name == "suboptimality" else name for name in names)
    columns = dict(zip((FINITE, *measured, WORK), np.moveaxis(values, -1, 0), strict=True))
    is_taken = ~np.isnan(columns[WORK])
    is_lost = (columns[FINITE] == 0) | (is_taken & ~np.isfinite(columns.get("loss", 0)))
    is_lost = np.logical_or.accumulate(is_lost, axis=-1) & is_taken
    if "suboptimality" in names:
        floor = loss_floor(settings["dtype"], columns["loss"][..., 0], optimal_loss)
        columns["suboptimality"] = np.maximum(columns["loss"] - optimal_loss, floor)
        attrs |= {"optimal_loss": optimal_loss, "rounding_floor": floor}

    dims = [name for name in coordinates if name not in ("step", "epoch")]
    variables = {x: (dims, np.where(is_lost, Goal.on(x).worst, columns[x])) for x in names}
    variables |= {WORK: (dims, columns[WORK]), "diverged": (dims[:-1], is_lost.any(-1))}
    result = xr.Dataset(variables, coordinates, attrs)
    return result.squeeze([x for x in dims[:-2] if result.sizes[x] == 1 and x not in dimensions])


def _gridded(
    files: list[tuple[dict[str, Any], StoredRuns]], swept: list[str]
) -> tuple[dict[str, Any], np.ndarray]:
    """The coordinates of files that each come with their job's label, and all of their values."""
    points = [
        (label | dict(zip(sorted({*swept} - {*label}), point, strict=True)), runs, column)
        for label, runs in files
        for column, point in enumerate(runs.points.tolist())
    ]
    axes = {x: [*dict.fromkeys(own[x] for own, *_ in points)] for x in ("batch_size", *swept)}
    seeds = np.unique(np.hstack([runs.seeds for _, runs in files]))
    by_size = [
        _all_stops([runs.stops for label, runs in files if label["batch_size"] == size])
        for size in axes["batch_size"]
    ]
    count = max(map(len, by_size))
    steps = np.stack([np.pad(own, (0, count - len(own)), "edge") for own in by_size])

    shape = *map(len, axes.values()), len(seeds), count, files[0][1].values.shape[-1]
    values = np.full(shape, np.nan)
    for setting, runs, column in points:
        at = tuple(axes[name].index(setting[name]) for name in axes)
        rows, stops = seeds.searchsorted(runs.seeds), steps[at[0]]
        is_taken = np.isin(stops, runs.stops) & (stops <= runs.step[:, [column]])
        taken = runs.values[:, column].take(runs.stops.searchsorted(stops), axis=1, mode="clip")
        values[at][rows] = np.where(is_taken[..., None], taken, values[at][rows])
    by_record = {"record": np.arange(count), "step": (("batch_size", "record"), steps)}
    return {**axes, "seed": seeds.astype(np.int64), **by_record}, values


def _all_stops(of_each_call: list[np.ndarray]) -> np.ndarray:
    """The records of the call that has the most, and any others."""
    most = max(of_each_call, key=len)
    return np.sort(np.hstack([most, np.setdiff1d(np.hstack(of_each_call), most)]))
