"""`sgdjax tune`."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import Any

import xarray as xr

from sgdjax import tuning
from sgdjax._text import in_words
from sgdjax._traces.fingerprints import fingerprint
from sgdjax.cli import folder, study, terminal
from sgdjax.cli.data import DEMO_DATA, Loaded, load_problem, precision
from sgdjax.cli.methods import Variant, method_arguments, variants
from sgdjax.cli.options import DataOptions, MethodOptions, ModelOptions, ReportOptions, TuneOptions
from sgdjax.cli.report import remember_options, write_report
from sgdjax.results import as_tree

_OPTIMIZERS = ["sgd", "momentum", "adam"]
_HELD_OUT_SHARE = "0.2"
#: The length of a run, and its cap when there is a target.
_LENGTH, _CAP = 20, 100


def run_tune(
    files: list[str],
    data_options: DataOptions,
    model: ModelOptions,
    method: MethodOptions,
    run: TuneOptions,
    report: ReportOptions,
) -> None:
    # The verdict says "Use NAME", so every name begins with its optimizer.
    chosen = {
        name if name.split()[0] == one.optimizer else f"{one.optimizer} {name}": _checked(one)
        for name, one in variants(method, _OPTIMIZERS).items()
    }
    study.check_report(report, list(chosen))
    has_target = report.target_value is not None
    # A schedule needs its number of steps, which a budget of work may leave open.
    unit = "epochs" if method.schedule else "passes"
    length = study.Length.given(run) or study.Length(unit, _CAP if has_target else _LENGTH)
    goal: dict[str, Any] = {
        "metric": report.metric,
        "target": report.target_value,
        "budget": run.budget,
    }

    # All that is said on the way goes to standard error, so that the output opens with the verdict.
    with precision(model), contextlib.redirect_stdout(sys.stderr):
        loaded = _load(files, data_options, model)
        shared = {
            name: study.shared_arguments(one, length, run, report) | goal
            for name, one in loaded.items()
        }
        methods = {
            name: {key: method_arguments(chosen[key], method, one.problem) for key in chosen}
            for name, one in loaded.items()
        }
        settings = model.model, model.delta, model.float64, chosen, method.importance_mix
        identity = fingerprint(
            [study.identity(one, *settings, shared[name]) for name, one in loaded.items()]
        )
        stems = "-".join(map(folder.stem, loaded))
        out = run.out or folder.DEFAULT / f"tune-{folder.unique_name(stems, identity)}"
        study.announce(chosen, run.seeds, f"at most {length}" if has_target else str(length))

        def run_in(checkpoint: Path) -> folder.Result:
            results = {}
            for name, one in loaded.items():
                if len(loaded) > 1:
                    terminal.say(f"Tuning on {name}.")
                arguments: Any = shared[name] | {"test": one.test, "checkpoint": checkpoint}
                arguments["progress"] = terminal.progress()
                results[name] = tuning.tune(one.problem, methods[name], **arguments)
                study.label(results[name], chosen, one)
            result = _joined(results)
            remember_options(result, report)
            return result

        invocation = folder.Invocation("tune", list(chosen), identity)
        result = folder.run_and_save(out, run_in, invocation, overwrite=run.overwrite)
        terminal.say("")
    with precision(model):
        problems = {name: one.problem for name, one in loaded.items()}
        write_report(result, out / folder.RESULT, report, problems)


def _checked(variant: Variant) -> Variant:
    """The method with one value or one range for each setting, since the search takes no grid."""
    for name, value in variant.settings.items():
        if isinstance(value, list) and len(value) > 1:
            raise ValueError(
                f"Give {in_words(name)} one value, or a range to search as LOW..HIGH. To run each "
                "value of a list, use sgdjax sweep."
            )
    if "optimal" in (variant.batch_size or ()):
        raise ValueError("--batch-size optimal is for sgdjax sweep. Give numbers, or leave it out.")
    rate: Any = variant.learning_rate
    return variant._replace(learning_rate=rate[0] if isinstance(rate, list) else rate)


def _load(files: list[str], options: DataOptions, model: ModelOptions) -> dict[str, Loaded]:
    """Every file's problem by its name, so that a bad file is refused before any work is done."""
    if len(files) > 1 and Path(options.test or "").is_file():
        raise ValueError("A --test file suits one data set. For several, give a fraction.")
    options = dataclasses.replace(options, test=options.test or _HELD_OUT_SHARE)
    distinct = list(dict.fromkeys(files)) or [DEMO_DATA]
    loaded = [load_problem(file, options, model, model.model) for file in distinct]
    names = [one.data.name for one in loaded]
    return dict(zip(names if len(set(names)) == len(names) else distinct, loaded, strict=True))


def _joined(results: dict[str, xr.DataTree]) -> xr.DataTree:
    """One data set's comparison, or a tree with a child for each data set."""
    if len(results) == 1:
        return next(iter(results.values()))
    # An empty tree of these names makes them safe for a file.
    tree = as_tree({name: xr.Dataset(attrs=one.attrs) for name, one in results.items()})
    for name, result in results.items():
        tree[name].children = result.children
    return tree
