"""What `sgdjax tune` and `sgdjax sweep` share, between loading a problem and running it."""

import dataclasses
import math
from typing import Any

from sgdjax._arguments import number, whole_number
from sgdjax._text import counted, printable
from sgdjax.cli import terminal
from sgdjax.cli.data import Loaded, parameter_count
from sgdjax.cli.folder import Result
from sgdjax.cli.methods import Variant
from sgdjax.cli.options import ReportOptions, RunOptions, items
from sgdjax.engine.devices import Devices
from sgdjax.problems.identity import data_fingerprint
from sgdjax.solving import has_optimum, solve

_UNITS = {"epochs": "epoch", "steps": "step", "passes": "pass"}
_MAX_PARAMETERS_KEPT = 10_000


@dataclasses.dataclass(frozen=True)
class Length:
    """The length of a run. The unit is the name of an argument of `sj.sweep`."""

    unit: str
    value: float

    @classmethod
    def given(cls, run: RunOptions) -> "Length | None":
        given = {unit: value for unit in _UNITS if (value := getattr(run, unit)) is not None}
        if len(given) > 1:
            raise ValueError("Give either --{} or --{}, not both.".format(*given))
        for unit, value in given.items():
            number(f"--{unit}", value)
            return cls(unit, value)
        return None

    def __str__(self) -> str:
        return counted(self.value, _UNITS[self.unit], self.unit)


def check_report(report: ReportOptions, methods: list[str]) -> None:
    """Refuses now what the report would refuse after the runs."""
    if report.baseline not in (None, *methods):
        raise ValueError(f"--baseline is {report.baseline!r}, not one of {', '.join(methods)}.")
    if not math.isfinite(report.target_value or 0):
        raise ValueError(f"--target-value must be finite, but got {report.target_value}.")


def shared_arguments(
    loaded: Loaded, length: Length, run: RunOptions, report: ReportOptions
) -> dict[str, Any]:
    """The arguments of `sj.sweep` or `sj.tune` that all methods share, but for `test`."""
    return {
        length.unit: length.value,
        "seeds": whole_number("--seeds", run.seeds),
        "metrics": _metrics(run, report, loaded),
        "keep_params": parameter_count(loaded.problem) <= _MAX_PARAMETERS_KEPT,
    }


def identity(loaded: Loaded, *settings: Any) -> str:
    """Text that differs between any two requests whose runs differ."""
    problem = loaded.problem
    hashes = [data_fingerprint(x) for x in (problem, loaded.test, loaded.validation) if x]
    # Those hashes take arrays in order, so they cannot tell which penalty a weight belongs to.
    if getattr(problem, "nonconvex", None) is not None:
        hashes.append("nonconvex")
    return repr([hashes, problem.name, *settings])


def announce(chosen: dict[str, Variant], seeds: int, length: str) -> None:
    for name, variant in chosen.items():
        label = "Method" if len(chosen) == 1 else f"Method {name!r}"
        terminal.say(f"{label}: {variant.description}.")
    device = Devices.current().description
    terminal.say(f"Running {counted(seeds, 'seed')} for {length} on {device}.")


def label(result: Result, chosen: dict[str, Variant], loaded: Loaded) -> None:
    """Records the optimizers' names as they were typed, and the notes on the data."""
    runs = by_method(result, list(chosen))
    for name, variant in chosen.items():
        runs[name].attrs["optimizer"] = variant.optimizer
    result.attrs["data_notes"] = "\n".join(map(printable, loaded.data.notes))
    dtypes = sorted({one.attrs["dtype"] for one in runs.values()})
    terminal.say(f"Ran in {' and '.join(dtypes)}.")


def by_method(result: Result, names: list[str]) -> dict[str, Any]:
    is_comparison = bool(getattr(result, "children", None))
    return {name: result[name] if is_comparison else result for name in names}


def _metrics(run: RunOptions, report: ReportOptions, loaded: Loaded) -> list[str] | None:
    """The metrics to record, or None if the sweep's defaults include the one to report."""
    _, problem, test, *_ = loaded
    listed = items("--metrics", run.metrics)
    wanted = [*listed, report.metric] if report.metric else listed
    held_out = ["test_loss", "test_accuracy"] if problem.classes else ["test_loss"]
    solved = ["suboptimality", "squared_distance"] if has_optimum(problem) else []
    for name in wanted:
        if name in held_out and not test:
            raise ValueError(f"{name} needs held-out rows. Give a file or a fraction to --test.")
        if name in solved and not (solution := solve(problem)).converged:
            raise ValueError(f"{name} needs the optimum. {solution.message}")
    unsolved = ["loss", *held_out] if test else ["loss"]
    if loaded.validation:
        unsolved += [name.replace("test", "validation") for name in held_out]
    elif name := next((name for name in wanted if name.startswith("validation_")), ""):
        raise ValueError(f"{name} needs rows that are set aside by sgdjax tune --validation.")
    if not listed and report.metric in (None, *unsolved, *solved):
        return None
    return list(dict.fromkeys(wanted if listed else unsolved + wanted))
