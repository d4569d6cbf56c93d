"""What a result says about how it was made."""

import json
from typing import Any

import jax
import numpy as np

import sgdjax
from sgdjax._fingerprint import fingerprint, trace_fingerprint
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job
from sgdjax.problems.identity import data_fingerprint
from sgdjax.results.storage import FORMAT_VERSION
from sgdjax.sweeping.axes import Axis, name_of
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.measuring import Request


def settings_of(grid: Sweep, jobs: list[Job], request: Request, dtype: np.dtype) -> dict[str, Any]:
    """All that defines the runs but their seeds and length, in a form that JSON holds."""
    rule = grid.rule
    rates = [f"{sizes.first:.5g}" for sizes in grid.step_sizes] if rule.is_from_theory else []
    return {
        "problem": f"{grid.problem.name} {data_fingerprint(grid.problem)}",
        "test": request.test and data_fingerprint(request.test),
        "dtype": dtype.name,
        "batch_size": grid.batch_sizes.labels.tolist(),
        "sampler": f"{grid.samplers[0].name} {fingerprint(grid.samplers)}",
        "estimator": f"{name_of(grid.estimator)} {fingerprint(grid.estimator)}",
        "optimizer": f"{name_of(grid.optimizer)} {fingerprint([job.fingerprint for job in jobs])}",
        "learning_rate": rule.axis.labels.tolist() if rule.axis else [rule.name, *rates],
        "schedule": fingerprint([sizes.schedule for sizes in grid.step_sizes]),
        "hyperparameters": [_described(axis) for axis in grid.hyperparameters],
        "tolerance": grid.tolerance,
        "metrics": [
            *request.names,
            *(
                f"{name} {trace_fingerprint(function, jobs[0].shapes.params)}"
                for name, function in request.functions.items()
            ),
        ],
    }


def _described(axis: Axis) -> list[Any]:
    return [axis.name, axis.labels.tolist() if axis.is_plain else fingerprint(axis.values)]


def attributes(grid: Sweep, settings: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    horizon = grid.horizon
    length = {horizon.unit: horizon.length, "records": horizon.records, "spacing": horizon.spacing}
    return {
        "format_version": FORMAT_VERSION,
        "sgdjax_version": sgdjax.__version__,
        "jax_version": jax.__version__,
        "device": Devices.current().description,
        "dtype": settings["dtype"],
        "problem": grid.problem.name,
        "n": grid.problem.n,
        "data_fingerprint": data_fingerprint(grid.problem),
        "optimizer": name_of(grid.optimizer),
        "sampler": grid.samplers[0].name,
        "estimator": name_of(grid.estimator),
        "step_size_rule": grid.rule.name,
        "settings": json.dumps({**settings, "seeds": fingerprint(grid.seeds), **length}),
        "notes": "\n".join(notes),
    }
