"""`sgdjax sweep`."""

import functools
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from sgdjax import sweeping, theory
from sgdjax._arguments import number, whole_number
from sgdjax._text import printable, shown
from sgdjax.cli import folder, terminal
from sgdjax.cli.data import Loaded, earlier_defaults, load_problem, precision
from sgdjax.cli.methods import Variant, sweep_arguments, variants
from sgdjax.cli.options import (
    DataOptions,
    MethodOptions,
    ProblemOptions,
    ReportOptions,
    RunOptions,
    items,
)
from sgdjax.cli.report import remember_options, write_report
from sgdjax.engine.devices import Devices
from sgdjax.problems import LinearProblem
from sgdjax.problems.identity import data_fingerprint
from sgdjax.solving import has_optimum, solve

_LENGTH, _DEMO_LENGTH = 20, 50
_UNITS = {"epochs": "epoch", "steps": "step", "passes": "pass"}
_MAX_PARAMETERS_KEPT = 10_000


def run_sweep(
    data_options: DataOptions,
    problem_options: ProblemOptions,
    method_options: MethodOptions,
    run: RunOptions,
    report: ReportOptions,
) -> None:
    given_length = _given_length(run)
    with precision(problem_options):
        data, problem, test = loaded = load_problem(data_options, problem_options)
        chosen = variants(method_options, problem)
        _check_report(report, list(chosen))
        methods = {
            name: sweep_arguments(variant, method_options, problem)
            for name, variant in chosen.items()
        }
        unit, length = given_length or _default_length(chosen, is_demo=data_options.file is None)
        shared = {
            unit: length,
            "seeds": whole_number("--seeds", run.seeds),
            "records": whole_number("--records", run.records),
            "spacing": run.spacing,
            "metrics": _metrics(run, report, loaded),
            "keep_params": problem.init.size <= _MAX_PARAMETERS_KEPT,
        }
        hashes = [data_fingerprint(part) for part in (problem, test) if part]
        settings = repr([hashes, problem.name, problem_options.float64, method_options, shared])
        out = run.out or folder.DEFAULT / folder.unique_name(data.name, settings)
        _announce(chosen, method_options.schedule, run.seeds, unit, length)

        def run_in(checkpoint: Path) -> folder.Result:
            result = _run(problem, methods, shared | {"test": test}, checkpoint, is_timed=run.time)
            for name, sweep in _by_method(result, methods).items():
                sweep.attrs["optimizer"] = chosen[name].optimizer
            result.attrs["data_notes"] = "\n".join(map(printable, data.notes))
            remember_options(result, report, _optimal_batch_size(problem, methods))
            return result

        earlier = earlier_defaults(loaded, data_options)
        if unit == "passes" and not given_length:
            earlier.append(f"--epochs {length}")
        advice = _upgrade_advice(earlier, data.notes)
        result = folder.run_and_save(
            out, run_in, methods, overwrite=run.overwrite, upgrade_advice=advice
        )
        write_report(result, out / folder.RESULT, report)


def _given_length(run: RunOptions) -> tuple[str, float] | None:
    """The unit and the length of the runs, if the user gave them."""
    given = {unit: length for unit in _UNITS if (length := getattr(run, unit)) is not None}
    if len(given) > 1:
        raise ValueError("Give either --{} or --{}, not both.".format(*given))
    for unit, length in given.items():
        number(f"--{unit}", length)
    return next(iter(given.items()), None)


def _default_length(chosen: dict[str, Variant], *, is_demo: bool) -> tuple[str, float]:
    """In passes if the methods' epochs may differ in cost, so that all do equal work."""
    rules = {(variant.optimizer, variant.estimator) for variant in chosen.values()}
    return "passes" if len(rules) > 1 else "epochs", _DEMO_LENGTH if is_demo else _LENGTH


def _check_report(report: ReportOptions, methods: list[str]) -> None:
    """Refuses now what the report would refuse after the runs."""
    if report.baseline not in (None, *methods):
        raise ValueError(f"--baseline is {report.baseline!r}, not one of {', '.join(methods)}.")
    if not math.isfinite(report.target_value or 0):
        raise ValueError(f"--target-value must be finite, but got {report.target_value}.")


def _metrics(run: RunOptions, report: ReportOptions, loaded: Loaded) -> list[str] | None:
    """The metrics to record, or None if the sweep's defaults include the one to report."""
    _, problem, test = loaded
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
    if not listed and report.metric in (None, *unsolved, *solved):
        return None
    return list(dict.fromkeys(wanted if listed else unsolved + wanted))


def _announce(
    chosen: dict[str, Variant], schedule: str | None, seeds: int, unit: str, length: float
) -> None:
    for name, variant in chosen.items():
        label = "Method" if len(chosen) == 1 else f"Method {name!r}"
        terminal.say(f"{label}: {variant.description}.")
    if schedule:
        terminal.say(f"Each step size is the peak of a {schedule} schedule.")
    terminal.say(
        f"Running {shown(seeds)} {'seed' if seeds == 1 else 'seeds'} for {shown(length)} "
        f"{_UNITS[unit] if length == 1 else unit} on {Devices.current().description}."
    )
    if unit == "passes":
        terminal.say("Every run gets equal work: a pass is one gradient evaluation for each row.")


def _upgrade_advice(options: list[str], notes: tuple[str, ...]) -> str:
    if any("--keep" in note for note in notes):
        options = [*options, "--keep NAME (for the column that counts the rows)"]
    if not options:
        return ""
    return (
        "sgdjax 0.1.0 started that sweep, with other defaults. To continue it, repeat its "
        f"options and add: {' '.join(options)}"
    )


def _run(
    problem: LinearProblem,
    methods: dict[str, dict[str, Any]],
    shared: dict[str, Any],
    checkpoint: Path,
    *,
    is_timed: bool,
) -> folder.Result:
    result: Any
    try:
        if len(methods) > 1:
            result = sweeping.compare(problem, methods, **shared, checkpoint=checkpoint)
        else:
            (arguments,) = methods.values()
            result = sweeping.sweep(problem, **arguments, **shared, checkpoint=checkpoint)
    except KeyboardInterrupt:
        terminal.say("Stopped. The same command resumes from here.")
        raise
    sweeps = _by_method(result, methods)
    dtypes = sorted({sweep.attrs["dtype"] for sweep in sweeps.values()})
    terminal.say(f"Ran in {' and '.join(dtypes)}.")
    for name, arguments in methods.items() if is_timed else ():
        sweeps[name]["seconds_per_step"] = sweeping.seconds_per_step(problem, **arguments, **shared)
    return result


def _by_method(result: folder.Result, names: Collection[str]) -> dict[str, Any]:
    return {name: result[name] if len(names) > 1 else result for name in names}


def _optimal_batch_size(problem: LinearProblem, methods: dict[str, dict[str, Any]]) -> int | None:
    """The theory's batch size, if it was asked for and all methods agree on it."""
    constants = functools.cache(lambda: theory.constants(problem))
    sizes = {
        given["estimator"]().optimal_batch_size(constants(), given["sampler"], given["tolerance"])
        for given in methods.values()
        if "optimal" in given.get("batch_size", ())
    }
    if len(sizes) != 1:
        return None
    (size,) = sizes
    terminal.say(f"The theory's optimal batch size is {shown(size)}.")
    return size
