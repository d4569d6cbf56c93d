"""How a sweep was made: what its result says of that, and what tells it from another sweep."""

import dataclasses
import json
import operator
import sys
from typing import Any, TypedDict

import jax
import numpy as np
import optax

import sgdjax
from sgdjax._traces.fingerprints import fingerprint, is_repeatable, trace_fingerprint
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job
from sgdjax.engine.step import key_of
from sgdjax.optim.export import described
from sgdjax.problems.identity import data_fingerprint, problem_fingerprint
from sgdjax.results.storage import FORMAT_VERSION
from sgdjax.sweeping.axes import name_of
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.measuring import Optimum

#: The libraries whose versions can change a trace that computes the same thing.
_LIBRARIES = ("sgdjax", "jax", "optax", "flax", "equinox")
#: Where Optax counts the steps of a schedule: in a plain rule, and under `inject_hyperparams`.
_SCHEDULE_STATES = ("ScaleByScheduleState", "WrappedScheduleState")


class Identity(TypedDict):
    """What a job's runs compute, apart from their seeds, points and length.

    Attributes:
        names: Of its parts. Two parts of one name can differ, so these mostly serve messages.
        settings: What must be equal under any versions.
        data: The same, as hashes.
        traces: For each part, a hash of its trace and of its arrays' values.
        versions: Those under which the traces were taken.
    """

    names: dict[str, str]
    settings: dict[str, Any]
    data: dict[str, str]
    traces: dict[str, str]
    versions: dict[str, str]


def attributes(sweep: Sweep, notes: list[str]) -> dict[str, Any]:
    """The `attrs` of a sweep's result."""
    horizon, request, rule = sweep.horizon, sweep.request, sweep.rule
    shape = described(sweep.given.schedule)
    owned = {part: [axis.name for axis in axes] for part, axes in sweep.owned.items()}
    owned["problem"] = list(sweep.problem_settings)
    settings = {
        **{"test": None} | {name: data_fingerprint(x) for name, x in request.held_out.items()},
        "method": fingerprint([job.fingerprint for job in sweep.jobs]),
        "batch_size": sweep.batch_sizes.labels.tolist(),
        "learning_rate": rule.axis.labels.tolist() if rule.axis else [rule.name],
        "hyperparameters": [[axis.name, axis.labels.tolist()] for axis in sweep.hyperparameters],
        "tolerance": sweep.tolerance,
        "metrics": [*request.names, *request.functions],
        "seeds": fingerprint(sweep.seeds),
        horizon.unit: horizon.length,
        "records": horizon.records,
        "spacing": horizon.spacing,
    }
    return {
        "format_version": FORMAT_VERSION,
        "sgdjax_version": sgdjax.__version__,
        "jax_version": jax.__version__,
        "device": Devices.current().description,
        "dtype": sweep.dtype,
        "n": sweep.problem.n,
        "data_fingerprint": data_fingerprint(sweep.problem),
        **_names(sweep),
        "factory": described(sweep.optimizer) if shape or not rule.shape else "",
        "schedule": shape,
        "owners": json.dumps({name: part for part, names in owned.items() for name in names}),
        "loss_name": getattr(getattr(sweep.problem, "prediction_loss", None), "name", ""),
        "step_size_rule": rule.name,
        "scheduled": int(_is_scheduled(sweep)),
        "settings": json.dumps(settings),
        "notes": "\n".join(notes),
    }


def identities(sweep: Sweep) -> list[Identity]:
    """The identity of each of a sweep's jobs."""
    problem, request, jobs = sweep.problem, sweep.request, sweep.jobs
    metrics = request.for_engine(problem, Optimum())
    # The optimum follows from the problem, so the distance to it needs no trace of its own.
    names = tuple(name for name in metrics.names if name != "squared_distance")
    traces = {
        "problem": problem_fingerprint(problem),
        "metrics": dataclasses.replace(metrics, names=names).fingerprint(problem, jobs[0].shapes),
    }
    settings = {
        "dtype": sweep.dtype,
        "metrics": [*request.names, *request.functions],
        "hyperparameters": sorted(axis.name for axis in sweep.hyperparameters),
        "kind of step size": "swept" if sweep.rule.axis else sweep.rule.name,
    }
    data = {"training data or regulariser": data_fingerprint(problem)}
    for name, held_out in request.held_out.items():
        data["held-out data" if name == "test" else f"{name} data"] = data_fingerprint(held_out)
    loaded = filter(None, map(sys.modules.get, _LIBRARIES))
    versions = {library.__name__: library.__version__ for library in loaded}
    return [
        Identity(
            names=_names(sweep),
            settings=settings,
            data=data,
            traces=traces | _method_traces(job, sweep.rule.is_from_theory),
            versions=versions | {"backend": jax.default_backend()},
        )
        for job in jobs
    ]


def difference(stored: Identity, wanted: Identity) -> str | None:
    """What differs, in words: "" if nothing does, and None if only a replay can tell."""
    for name, value in wanted["settings"].items():
        if stored["settings"][name] != value:
            return f"it has {name} {stored['settings'][name]}, not {value}"
    for name, value in wanted["data"].items():
        if stored["data"].get(name, value) != value:
            return f"it has other {name}"
    old, new = stored["traces"], wanted["traces"]
    if not old or not all(map(is_repeatable, [*old.values(), *new.values()])):
        return None
    differing = [part for part in new if old.get(part) != new[part]]
    if not differing:
        return ""
    if any(stored["versions"].get(name, x) != x for name, x in wanted["versions"].items()):
        return None
    return renaming(stored, wanted) or f"its {differing[0]} computed something else"


def renaming(stored: Identity, wanted: Identity) -> str:
    """The first part that has another name, in words, or ""."""
    for part, name in wanted["names"].items():
        if stored["names"][part] != name:
            return f"its {part} is {stored['names'][part]}, not {name}"
    return ""


def _is_scheduled(sweep: Sweep) -> bool:
    """Whether the runs follow a schedule of the user's, be it inside the optimizer.

    The theory's switching rule does not count: it is the same for runs of every length.
    """
    if sweep.rule.name == "switching":
        return False
    states = [job.shapes.optimizer_state for job in sweep.jobs]
    return any(job.factory.schedule is not None for job in sweep.jobs) or any(
        optax.tree.get_all_with_path(states, name) for name in _SCHEDULE_STATES
    )


def _method_traces(job: Job, is_from_theory: bool) -> dict[str, str]:
    """The last entry covers the whole method. Those before it narrow a difference down."""
    # A part that is built at each point is covered by the last entry alone.
    built: dict[str, Any] = {builder.part: None for builder in job.factory.builders}
    factory, step = dataclasses.replace(job.factory, **built), np.int32(0)
    sampler, schedule = factory.sampler, factory.schedule
    draws = trace_fingerprint(type(sampler).draw, sampler, key_of(0), step)
    if is_from_theory:
        # These come from eigenvalues, whose last digits differ between machines.
        numbers = jax.tree.leaves((job.points, schedule))
        step_sizes = fingerprint([f"{x:.5g}" for leaf in numbers for x in np.ravel(leaf)])
    else:
        step_sizes = _values(schedule)
    if schedule is not None:
        step_sizes += trace_fingerprint(operator.call, schedule, step)
    return {
        "sampler": f"{_values([sampler, jax.threefry_partitionable.value])}-{draws}",
        "step size or schedule": step_sizes,
        "estimator": _values(factory.estimator),
        "optimizer or estimator": job.fingerprint,
    }


def _values(tree: Any) -> str:
    """A hash of the leaves as a run sees them, rounded to its float."""
    return fingerprint(jax.device_put(jax.tree.leaves(tree)))


def _names(sweep: Sweep) -> dict[str, str]:
    return {
        "problem": sweep.problem.name,
        "optimizer": name_of(sweep.optimizer),
        "sampler": sweep.samplers[0].name,
        "estimator": name_of(sweep.estimator),
    }
