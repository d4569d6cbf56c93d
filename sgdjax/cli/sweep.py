"""`sgdjax sweep`."""

import contextlib
import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import jax
import xarray as xr

from sgdjax import sweeping, theory
from sgdjax._text import counted, shown
from sgdjax.cli import folder, lists, terminal
from sgdjax.cli.data import announced_problems, or_demonstration
from sgdjax.cli.methods import Variant, variants
from sgdjax.cli.methods import arguments as arguments_of
from sgdjax.cli.options import DataOptions, MethodOptions, ProblemOptions, ReportOptions, RunOptions
from sgdjax.cli.report import remember, write_report
from sgdjax.engine.devices import Devices
from sgdjax.problems import LinearProblem
from sgdjax.solving import has_optimum, solve
from sgdjax.sweeping.identity import fingerprint, problem_fingerprint

_EPOCHS, _DEMO_EPOCHS = 20, 50
_MOST_PARAMETERS_KEPT = 10_000


def run_sweep(
    data_options: DataOptions,
    problem_options: ProblemOptions,
    method_options: MethodOptions,
    run: RunOptions,
    report: ReportOptions,
) -> None:
    if run.epochs is not None and run.steps is not None:
        raise ValueError("Give either --epochs or --steps, not both.")
    if run.epochs is None and run.steps is None:
        run = dataclasses.replace(run, epochs=_EPOCHS if data_options.file else _DEMO_EPOCHS)
    data_options, problem_options = or_demonstration(data_options, problem_options)

    with jax.enable_x64(True) if problem_options.float64 else contextlib.nullcontext():
        problem, test = announced_problems(data_options, problem_options)
        chosen = variants(method_options, problem)
        _check_report(report, list(chosen))
        methods = {
            name: arguments_of(variant, method_options, problem) for name, variant in chosen.items()
        }
        measures = {"test": test, "metrics": _metrics(run, report, problem, test)}
        extent: dict[str, Any] = {"seeds": run.seeds, "epochs": run.epochs, "steps": run.steps}
        extent |= {"records": run.records, "spacing": run.spacing}
        dtype = jax.dtypes.canonicalize_dtype(float).name
        settings = [problem_fingerprint(problem), dtype, measures, methods]
        identity = folder.Identity(fingerprint(settings), fingerprint(extent))
        stem = Path(str(data_options.file)).name.partition(".")[0]
        out = run.out or Path("sgdjax-out", f"{stem}-{fingerprint(identity)[:6]}")

        with folder.claimed(out, identity, run.overwrite) as claim:
            _announce(chosen, method_options.schedule, run, dtype)
            keep_params = problem.init.size <= _MOST_PARAMETERS_KEPT
            shared = {**measures, **extent, "keep_params": keep_params}
            result = _run(problem, methods, shared, claim.checkpoint, is_timed=run.time)
            remember(result, report, _predicted(problem, methods))
            claim.store(result)
            write_report(result, out / folder.RESULT, report)


def _check_report(report: ReportOptions, methods: list[str]) -> None:
    """Refuses now what the report would refuse after the runs."""
    if report.baseline not in (None, *methods):
        raise ValueError(f"--baseline is {report.baseline!r}, not one of {', '.join(methods)}.")
    if not math.isfinite(report.target_value or 0):
        raise ValueError(f"--target-value must be finite, but got {report.target_value}.")


def _metrics(
    run: RunOptions, report: ReportOptions, problem: LinearProblem, test: LinearProblem | None
) -> list[str] | None:
    """The metrics to keep, or None for the sweep's defaults, if they hold the one to report."""
    held_out = ["test_loss", *["test_accuracy"] * bool(problem.classes)] if test else []
    solved = ["suboptimality", "squared_distance"] if has_optimum(problem) else []
    if report.metric in solved and not (solution := solve(problem)).converged:
        raise ValueError(f"--metric {report.metric} needs the optimum. {solution.message}")
    listed = lists.words("--metrics", run.metrics)
    if not listed and report.metric in (None, "loss", *solved, *held_out):
        return None
    return list(dict.fromkeys([*(listed or ["loss", *held_out]), *filter(None, [report.metric])]))


def _announce(
    chosen: dict[str, Variant], schedule: str | None, run: RunOptions, dtype: str
) -> None:
    for name, variant in chosen.items():
        label = "Method" if len(chosen) == 1 else f"Method {name!r}"
        terminal.say(f"{label}: {variant.description}.")
    if schedule:
        terminal.say(f"Each step size is the peak of a {schedule} schedule.")
    length = counted(run.steps, "step") if run.epochs is None else counted(run.epochs, "epoch")
    device = Devices.current().description
    terminal.say(f"Running {counted(run.seeds, 'seed')} for {length} on {device}, in {dtype}.")


def _run(
    problem: LinearProblem,
    methods: dict[str, dict[str, Any]],
    shared: dict[str, Any],
    checkpoint: Path,
    *,
    is_timed: bool,
) -> xr.Dataset | xr.DataTree:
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
    for name, arguments in methods.items() if is_timed else ():
        sweep = result[name] if len(methods) > 1 else result
        sweep["seconds_per_step"] = sweeping.seconds_per_step(problem, **arguments, **shared)
    return result


def _predicted(problem: LinearProblem, methods: dict[str, dict[str, Any]]) -> int | None:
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
