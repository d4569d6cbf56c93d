"""`sgdjax sweep`."""

import functools
from pathlib import Path
from typing import Any

from sgdjax import optim, sweeping, theory
from sgdjax._arguments import whole_number
from sgdjax._text import in_words, shown
from sgdjax.cli import folder, study, terminal
from sgdjax.cli.data import earlier_defaults, load_problem, precision
from sgdjax.cli.methods import Variant, method_arguments, variants
from sgdjax.cli.options import DataOptions, GridOptions, ModelOptions, ReportOptions, SweepOptions
from sgdjax.cli.report import remember_options, write_report
from sgdjax.problems import Problem
from sgdjax.tuning.ranges import Range

_LENGTH, _DEMO_LENGTH = 20, 50
_BATCH_SIZES = (1, 8, 64, 256)


def run_sweep(
    file: str | None,
    data_options: DataOptions,
    model: ModelOptions,
    grid: GridOptions,
    run: SweepOptions,
    report: ReportOptions,
) -> None:
    given_length = study.Length.given(run)
    with precision(model):
        data, problem, test, *_ = loaded = load_problem(file, data_options, model, model.model)
        chosen = grids(grid, problem)
        study.check_report(report, list(chosen))
        methods = {name: sweep_arguments(one, grid, problem) for name, one in chosen.items()}
        length = given_length or _default_length(chosen, is_demo=file is None)
        shared = study.shared_arguments(loaded, length, run, report)
        shared |= {"records": whole_number("--records", run.records), "spacing": run.spacing}
        identity = study.identity(loaded, model.model, model.delta, model.float64, grid, shared)
        out = run.out or folder.DEFAULT / folder.unique_name(data.name, identity)
        study.announce(chosen, run.seeds, str(length))
        if length.unit == "passes":
            terminal.say(
                "Every run gets equal work: a pass is one gradient evaluation for each row."
            )

        def run_in(checkpoint: Path) -> folder.Result:
            result = _run(problem, methods, shared | {"test": test}, checkpoint, is_timed=run.time)
            study.label(result, chosen, loaded)
            remember_options(result, report, _optimal_batch_size(problem, methods))
            return result

        earlier = earlier_defaults(loaded, data_options)
        if length.unit == "passes" and not given_length:
            earlier.append(f"--epochs {length.value}")
        result = folder.run_and_save(
            out,
            run_in,
            folder.Invocation("sweep", list(methods)),
            overwrite=run.overwrite,
            upgrade_advice=_upgrade_advice(earlier, data.notes),
        )
        write_report(result, out / folder.RESULT, report)


def grids(options: GridOptions, problem: Problem) -> dict[str, Variant]:
    """The methods, each with the default grid of any setting that was left open."""
    found = {
        name: _with_default_grids(variant, options, problem)
        for name, variant in variants(options, ["sgd"]).items()
    }
    if options.bounds and not any(variant.has_bounds for variant in found.values()):
        raise ValueError("--bounds needs plain SGD, which is what the theorems cover.")
    if options.tolerance is not None and not any(map(_uses_tolerance, found.values())):
        raise ValueError("--tolerance is for --learning-rate theory and --batch-size optimal.")
    return found


def sweep_arguments(variant: Variant, options: GridOptions, problem: Problem) -> dict[str, Any]:
    arguments = method_arguments(variant, options, problem)
    if options.tolerance is not None and _uses_tolerance(variant):
        arguments["tolerance"] = options.tolerance
    if options.bounds and variant.has_bounds:
        arguments["bounds"] = True
    return arguments


def _with_default_grids(variant: Variant, options: GridOptions, problem: Problem) -> Variant:
    for name, value in variant.settings.items():
        if isinstance(value, Range):
            raise ValueError(
                f"A sweep needs a list of values for {in_words(name)}. sgdjax tune takes a range."
            )
    if "optimal" in (variant.batch_size or ()) and options.tolerance is None:
        raise ValueError("--batch-size optimal needs a tolerance, such as --tolerance 1e-3.")
    if variant.batch_size is None and variant.takes_batch_size:
        variant = variant._replace(batch_size=[size for size in _BATCH_SIZES if size <= problem.n])
    if variant.learning_rate is not None:
        return variant
    if options.tolerance is not None and variant.optimizer == "sgd":
        return variant._replace(learning_rate="theory")
    rates = sweeping.default_learning_rates(problem, optim.by_name(variant.optimizer))
    return variant._replace(learning_rate=rates or None)


def _uses_tolerance(variant: Variant) -> bool:
    return variant.learning_rate == "theory" or "optimal" in (variant.batch_size or ())


def _default_length(chosen: dict[str, Variant], *, is_demo: bool) -> study.Length:
    """In passes if the methods' epochs may differ in cost, so that all do equal work."""
    rules = {(variant.optimizer, variant.estimator) for variant in chosen.values()}
    unit = "passes" if len(rules) > 1 else "epochs"
    return study.Length(unit, _DEMO_LENGTH if is_demo else _LENGTH)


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
    problem: Problem,
    methods: dict[str, dict[str, Any]],
    shared: dict[str, Any],
    checkpoint: Path,
    *,
    is_timed: bool,
) -> folder.Result:
    result: Any
    own: dict[str, Any] = {"checkpoint": checkpoint, "progress": terminal.progress()}
    if len(methods) > 1:
        result = sweeping.compare(problem, methods, **shared, **own)
    else:
        (arguments,) = methods.values()
        result = sweeping.sweep(problem, **arguments, **shared, **own)
    sweeps = study.by_method(result, list(methods))
    for name, arguments in methods.items() if is_timed else ():
        sweeps[name]["seconds_per_step"] = sweeping.seconds_per_step(problem, **arguments, **shared)
    return result


def _optimal_batch_size(problem: Problem, methods: dict[str, dict[str, Any]]) -> int | None:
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
