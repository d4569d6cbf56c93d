"""Finds the sweeps in whatever a table or a plot is given."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import xarray as xr

from sgdjax.results.comparisons import method_name

#: A sweep, a comparison, or a dict of either by name.
Results: TypeAlias = xr.Dataset | xr.DataTree | Mapping[str, xr.Dataset | xr.DataTree]
HELD_OUT = ("test_loss", "test_accuracy")


class Sweep(NamedTuple):
    """One method's result on one data set. `data` is empty if there is only one data set."""

    data: str
    method: str
    result: xr.Dataset


def sweeps(results: Results) -> list[Sweep]:
    """Every sweep in `results`, in order."""
    if isinstance(results, xr.DataTree) and not results.children:
        return [_named(results.to_dataset(), method=method_name(results))]
    if isinstance(results, xr.Dataset):
        return [_named(results)]
    if not isinstance(results, Mapping) or not results:
        raise ValueError(
            "Expected the result of sj.sweep or sj.compare, or a dict of such results, "
            f"but got {'an empty dict' if isinstance(results, dict) else type(results).__name__}."
        )
    members: Any = results
    if isinstance(results, xr.DataTree):
        members = {method_name(child): child for child in results.children.values()}
    found = {str(name): sweeps(member) for name, member in members.items()}
    is_flat = not any(getattr(member, "children", None) for member in members.values())
    if is_flat and (isinstance(results, xr.DataTree) or _share_a_problem(found)):
        return [sweep._replace(method=name) for name in found for sweep in found[name]]
    return [sweep._replace(data=name) for name in found for sweep in found[name]]


def metric_names(found: list[Sweep]) -> list[str]:
    """The metrics that all of the sweeps recorded."""
    return [
        str(name)
        for name, variable in found[0].result.data_vars.items()
        if "record" in variable.coords
        and name not in ("bound", "gradient_evaluations", "diverged", "params", "seconds_per_step")
        and all(name in sweep.result for sweep in found)
    ]


def checked_metric(found: list[Sweep], metric: str | None) -> str:
    """`metric` if it was recorded. By default, the most telling one that was."""
    names = metric_names(found)
    if not names:
        raise ValueError("These results share no metric along 'record'. Pass a sweep's result.")
    if metric is None:
        return next((name for name in ("suboptimality", "loss") if name in names), names[0])
    if metric not in names:
        raise ValueError(f"The metric {metric!r} was not recorded. Choose from {', '.join(names)}.")
    return metric


def notes(found: list[Sweep]) -> list[str]:
    """What the sweeps have to tell the user: each sentence once, with whom it concerns."""
    concerned: dict[str, list[str]] = {}
    for data, method, result in found:
        for note in result.attrs.get("notes", "").splitlines():
            concerned.setdefault(note, []).append(f"{method} on {data}" if data else method)
    return [
        note if len(names) == len(found) else f"{', '.join(names)}: {note}"
        for note, names in concerned.items()
    ]


def _named(result: xr.Dataset, method: str | None = None) -> Sweep:
    optimizer, estimator = result.attrs.get("optimizer", "sweep"), result.attrs.get("estimator")
    if estimator not in (None, "minibatch"):
        optimizer = estimator if optimizer == "sgd" else f"{optimizer} {estimator}"
    return Sweep("", method or optimizer, result)


def _share_a_problem(found: dict[str, list[Sweep]]) -> bool:
    """Whether the keys of a dict of sweeps name methods rather than data sets."""
    attributes = [sweep.result.attrs for members in found.values() for sweep in members]
    return len({(each.get("data_fingerprint"), each.get("problem")) for each in attributes}) == 1
