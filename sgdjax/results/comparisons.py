"""Results by method and data set: the tree of a comparison, and what tables and plots accept."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import xarray as xr

from sgdjax._text import printable

#: A sweep, a comparison, or a dict of either by name.
Results: TypeAlias = xr.Dataset | xr.DataTree | Mapping[str, xr.Dataset | xr.DataTree]
HELD_OUT = ("test_loss", "test_accuracy")
_NOT_METRICS = (
    *("bound", "gradient_evaluations", "seconds_per_step"),
    *("diverged", "params", "model_state"),
)


class NamedResult(NamedTuple):
    """One method's result on one data set. `data` is empty if there is only one data set."""

    data: str
    method: str
    result: xr.Dataset


class Comparison(xr.DataTree):
    """A DataTree whose children are also found by method names that xarray would read as paths."""

    def __getitem__(self, key: Any) -> Any:
        for child in self.children.values():
            if method_name(child) == key:
                return child
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        return key in [*map(method_name, self.children.values())] or super().__contains__(key)


def as_tree(results: Mapping[str, xr.Dataset]) -> xr.DataTree:
    """A comparison of sweeps by method name, as `sj.compare` returns it.

    xarray and netCDF read a slash as a path. A child whose name has one is therefore stored under
    a look-alike name, and keeps its own in `attrs["method"]`.

    Examples:
        >>> import xarray as xr, sgdjax as sj
        >>> tree = sj.results.as_tree({"SGD 1/k": xr.Dataset({"loss": 0.5})})
        >>> float(tree["SGD 1/k"]["loss"])
        0.5
    """
    children = {}
    for name, result in results.items():
        node = _node_name(name)
        while node in children or (node != name and node in results):
            node += "'"
        result = result.to_dataset() if isinstance(result, xr.DataTree) else result
        children[node] = result if node == name else result.assign_attrs(method=name)
    return keyed_by_method(xr.DataTree.from_dict(children))


def keyed_by_method(tree: xr.DataTree) -> xr.DataTree:
    """`tree`, as a `Comparison` if xarray alone could not find every method by its name."""
    is_plain = all(method_name(child) == node for node, child in tree.children.items())
    return tree if is_plain else Comparison.from_dict(tree.to_dict())


def method_name(child: xr.DataTree) -> str:
    """The name that the user gave to a child of a comparison; empty for a root."""
    node, name = child.name or "", str(child.attrs.get("method", ""))
    # The attribute is out of date if the user has since renamed the child.
    return name if name and node.startswith(_node_name(name)) else node


def _node_name(name: str) -> str:
    # Stored files hold these spellings, so they must not follow `printable`.
    spelled = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)
    node = spelled.replace("/", "\N{DIVISION SLASH}")
    return node if node.strip(".") else f"'{node}'"


def named_results(results: Results) -> list[NamedResult]:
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
    found = {str(name): named_results(member) for name, member in members.items()}
    is_flat = not any(
        isinstance(member, dict) or getattr(member, "children", None) for member in members.values()
    )
    if is_flat and (isinstance(results, xr.DataTree) or _share_a_problem(found)):
        return [sweep._replace(method=name) for name in found for sweep in found[name]]
    return [sweep._replace(data=name) for name in found for sweep in found[name]]


def metric_names(found: list[NamedResult]) -> list[str]:
    """The metrics that all of the sweeps recorded."""
    return [
        str(name)
        for name, variable in found[0].result.data_vars.items()
        if "record" in variable.coords
        and name not in _NOT_METRICS
        and all(name in sweep.result for sweep in found)
    ]


def checked_metric(found: list[NamedResult], metric: str | None) -> str:
    """`metric` if it was recorded. By default the one that was tuned, or the most telling."""
    names = metric_names(found)
    if not names and found[0].result.attrs.get("finished") == 0:
        raise ValueError("This tuning has not finished. sj.tuning.trials lists its races so far.")
    if not names:
        raise ValueError("These results share no metric along 'record'. Pass a sweep's result.")
    if metric is None:
        tuned = _shared_attribute(found, "tuned_metric")
        return next((x for x in (tuned, "validation_loss") if x in names), training_metric(found))
    if metric not in names:
        choices = printable(", ".join(names))
        raise ValueError(f"The metric {metric!r} was not recorded. Choose from {choices}.")
    return metric


def training_metric(found: list[NamedResult]) -> str:
    """The metric that best shows whether training made progress."""
    names = metric_names(found)
    return next((name for name in ("suboptimality", "loss") if name in names), names[0])


def tuned_for(found: list[NamedResult], metric: str, name: str) -> Any:
    """The `target` or `maximize` with which `sj.tune` tuned all of them on `metric`, or None."""
    is_tuned = _shared_attribute(found, "tuned_metric") == metric
    return _shared_attribute(found, name) if is_tuned else None


def notes(found: list[NamedResult]) -> list[str]:
    """What the sweeps have to tell the user: each sentence once, with whom it concerns."""
    concerned: dict[str, list[str]] = {}
    for data, method, result in found:
        for note in result.attrs.get("notes", "").splitlines():
            concerned.setdefault(note, []).append(f"{method} on {data}" if data else method)
    return [
        note if len(names) == len(found) else f"{', '.join(names)}: {note}"
        for note, names in concerned.items()
    ]


def _shared_attribute(found: list[NamedResult], name: str) -> Any:
    values = {sweep.result.attrs.get(name) for sweep in found}
    return values.pop() if len(values) == 1 else None


def _named(result: xr.Dataset, method: str | None = None) -> NamedResult:
    optimizer, estimator = result.attrs.get("optimizer", "sweep"), result.attrs.get("estimator")
    if estimator not in (None, "minibatch"):
        optimizer = estimator if optimizer == "sgd" else f"{optimizer} {estimator}"
    return NamedResult("", method or optimizer, result)


def _share_a_problem(found: dict[str, list[NamedResult]]) -> bool:
    """Whether the keys of a dict of sweeps name methods rather than data sets."""
    attributes = [sweep.result.attrs for members in found.values() for sweep in members]
    return len({(each.get("data_fingerprint"), each.get("problem")) for each in attributes}) == 1
