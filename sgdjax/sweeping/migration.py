"""Reads a checkpoint of format 1, which sgdjax 0.1.0 wrote, as one of format 2.

Format 1 holds no traces, so its identities have none, and a replay decides what may continue it.
"""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import optax

from sgdjax.engine.jobs import NOT_STARTED, jobs_for
from sgdjax.estimators import Svrg
from sgdjax.optim.factories import build
from sgdjax.optim.proximal import without_prox
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.manifest import Manifest, labels_of, vmapped_in
from sgdjax.sweeping.provenance import Identity
from sgdjax.sweeping.step_sizes import step_kinds
from sgdjax.sweeping.stored_runs import StoredRuns, reading

#: `runs-JOB-HOST.npz`. No file of format 2 matches.
RUN_FILES = "runs-[0-9]*.npz"
_SUBGRADIENT_NOTE = (
    "The checkpoint began under sgdjax 0.1.0, so its runs go on with subgradient steps, as with "
    "optimizer=sj.optim.subgradient. In a new folder they take proximal steps."
)
_SVRG_NOTE = (
    "The checkpoint began under sgdjax 0.1.0, so all seeds share their refresh steps, as with "
    "svrg(seed=0), and intervals leave out that source of noise. In a new folder each seed has "
    "its own."
)


def read(
    folder: Path, fields: dict[str, Any], wanted: dict[str, list[Any]]
) -> tuple[Manifest, list[list[StoredRuns]]]:
    """The manifest, and each job's runs from each host. Nothing is written."""
    settings, stops = fields["settings"], np.array(fields["stops"])
    axes = {**_axes(settings, wanted), "seed": fields["seeds"]}
    labels, names = labels_of(axes), vmapped_in(axes)
    points = np.array(list(itertools.product(*(axes[name] for name in names))))[
        :, np.argsort(names)
    ]
    by_job = stops.repeat(len(labels) // len(stops), axis=0)
    runs = [
        [_runs(path, points, own) for path in sorted(folder.glob(f"runs-{number}-*.npz"))]
        for number, own in enumerate(by_job)
    ]
    # Earlier, shorter calls can have left records that the last horizon does not explain.
    by_size = list(zip(axes["batch_size"], stops.tolist(), strict=True))
    length = {"horizon": fields["horizon"], "is_finished": False, "stops": by_size}
    manifest = Manifest(labels, [_identity(settings)] * len(labels), [length], first_format=1)
    if all(done >= set(axes["seed"]) for done in map(_seeds_at, runs, by_job[:, -1])):
        manifest.note_finish(axes)
    return manifest, runs


def as_released(sweep: Sweep) -> tuple[Sweep, list[str]]:
    """The sweep with the defaults of 0.1.0, and a note on each of those that makes a difference."""
    changes: dict[str, Any] = {}
    notes = []
    if isinstance(sweep.estimator, Svrg) and sweep.estimator.seed is None:
        changes["estimator"] = dataclasses.replace(sweep.estimator, seed=np.uint32(0))
        notes.append(_SVRG_NOTE)
    if "proximal" in step_kinds(sweep.problem, sweep.jobs):
        changes["optimizer"] = _with_subgradients(sweep.optimizer)
        notes.append(_SUBGRADIENT_NOTE)
    if not changes:
        return sweep, notes
    parts = [(dataclasses.replace(x.factory, **changes), x.points, x.stops) for x in sweep.jobs]
    return dataclasses.replace(sweep, jobs=jobs_for(sweep.problem, sweep.seeds, parts)), notes


def _with_subgradients(optimizer: Any) -> Any:
    if isinstance(optimizer, optax.GradientTransformation):
        return without_prox(optimizer)
    return functools.wraps(optimizer)(lambda **own: without_prox(build(optimizer, own)))


def _axes(settings: dict[str, Any], wanted: dict[str, list[Any]]) -> dict[str, list[Any]]:
    axes = {"batch_size": settings["batch_size"]}
    if not isinstance(settings["learning_rate"][0], str):
        axes["learning_rate"] = [float(rate) for rate in settings["learning_rate"]]
    for name, values in settings["hyperparameters"]:
        # Values that JSON cannot hold were stored as one hash, which does not tell their number.
        axes[name] = values if isinstance(values, list) else wanted.get(name, [0])
    return axes


def _identity(settings: dict[str, Any]) -> Identity:
    def unhashed(text: str) -> str:
        return text.rsplit(" ", 1)[0]

    parts, rule = ("problem", "optimizer", "sampler", "estimator"), settings["learning_rate"][0]
    return Identity(
        names={part: unhashed(settings[part]) for part in parts},
        settings={
            "dtype": settings["dtype"],
            "metrics": [unhashed(name) for name in settings["metrics"]],
            "hyperparameters": sorted(name for name, _ in settings["hyperparameters"]),
            "kind of step size": rule if isinstance(rule, str) else "swept",
        },
        data={},
        traces={},
        versions={},
    )


def _runs(path: Path, points: np.ndarray, stops: np.ndarray) -> StoredRuns:
    with reading(path) as file:
        seeds, step, values, work, *carry = (file[f"arr_{index}"] for index in range(len(file)))
        rows = step != NOT_STARTED
        step = np.broadcast_to(step[:, None], (len(seeds), len(points)))
        return StoredRuns(
            seeds[rows],
            points,
            stops[: values.shape[2]],
            step[rows],
            values[rows],
            work[rows],
            params=[],
            carry=[leaf[rows] for leaf in carry],
        )


def _seeds_at(files: list[StoredRuns], end: int) -> set[int]:
    return {seed for runs in files for seed in runs.seeds[runs.step[:, 0] == end].tolist()}
