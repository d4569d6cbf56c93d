"""`sgdjax tune`."""

import contextlib
import dataclasses
import math
import platform
import sys
from pathlib import Path
from typing import Any

import xarray as xr

from sgdjax import sweeping, tuning
from sgdjax._text import in_words
from sgdjax._traces.fingerprints import fingerprint
from sgdjax.cli import folder, methods, script, study, terminal
from sgdjax.cli.data import DEMO_DATA, Loaded, load_problem, precision
from sgdjax.cli.methods import Variant
from sgdjax.cli.options import (
    DataOptions,
    MethodOptions,
    ReportOptions,
    TunedModelOptions,
    TuneOptions,
    numbers,
)
from sgdjax.cli.report import data_folders, remember_options, write_report
from sgdjax.results import as_tree
from sgdjax.results.goals import Goal
from sgdjax.results.judging import Contest, Entry, judge
from sgdjax.sweeping.store import write_if_changed
from sgdjax.tuning.contenders import first_sizes
from sgdjax.tuning.waves import all_batch_sizes

_OPTIMIZERS = ["sgd", "momentum", "adam"]
_HELD_OUT_SHARE, _VALIDATION_SHARE = "0.2", 0.2
#: The length of a run, and its cap when there is a target.
_LENGTH, _CAP = 20, 100
#: Runs are timed to within this share of the best progress, unless a target is given.
_SHORT_OF_BEST = 0.01


def run_tune(
    files: list[str],
    data_options: DataOptions,
    model: TunedModelOptions,
    method: MethodOptions,
    run: TuneOptions,
    report: ReportOptions,
) -> None:
    model = dataclasses.replace(model, l2=_l2(model))
    has_target = report.target_value is not None or run.minimize == "seconds"
    # A schedule needs its number of steps, which a budget of work may leave open.
    unit = "epochs" if method.schedule else "passes"
    length = study.Length.given(run) or study.Length(unit, _CAP if has_target else _LENGTH)
    validation, goal = _goal(model, run, report)

    # All that is said on the way goes to standard error, so that the output opens with the verdict.
    with precision(model), contextlib.redirect_stdout(sys.stderr):
        loaded = _load(files, data_options, model, validation)
        chosen = _variants(method, list(loaded.values()))
        study.check_report(report, list(chosen))
        shared = {
            name: study.shared_arguments(one, length, run, report) | goal
            for name, one in loaded.items()
        }
        settings = [model.model, model.delta, model.float64, chosen, method.importance_mix]
        if not (has_target or method.batch_size):
            settings.append("sizes that could win")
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
                own = {x: methods.method_arguments(chosen[x], method, one.problem) for x in chosen}
                arguments = shared[name] | {"checkpoint": checkpoint}
                results[name] = _tuned(one, own, arguments, not methods.names_a_method(method))
                study.label(results[name], chosen, one)
            result = _joined(results)
            remember_options(result, report)
            return result

        invocation = folder.Invocation("tune", list(chosen), identity)
        result = folder.run_and_save(out, run_in, invocation, overwrite=run.overwrite)
        terminal.say("")
    scripts = {}
    for (place, (_, own)), one in zip(data_folders(result).items(), loaded.values(), strict=True):
        if winner := _contest(own).winner:
            scripts[place] = script.written(winner, chosen[winner.method], method, model, one)
    with precision(model):
        problems = {name: one.problem for name, one in loaded.items()}
        if "hyperparameters" in goal:
            problems.clear()  # With another l2 for each run, no one theory holds.
        write_report(result, out / folder.RESULT, report, problems, scripts)


def _l2(model: TunedModelOptions) -> Any:
    """A number, a range or None."""
    if model.l2 is None or (searched := methods.parsed_range("--l2", model.l2)):
        return model.l2 and searched
    values, _ = numbers("--l2", [model.l2], float, ())
    if len(values) > 1:
        raise ValueError("Give --l2 one value, or a range to search as LOW..HIGH.")
    return values[0]


def _goal(model: Any, run: TuneOptions, report: ReportOptions) -> tuple[float, dict[str, Any]]:
    """The share of rows for validation, and the arguments of `sj.tune` that say what is wanted."""
    goal = {"metric": report.metric, "target": report.target_value, "budget": run.budget}
    is_network, is_searched = model.model != "linear", isinstance(model.l2, tuning.Range)
    # A metric or a target that was named keeps its meaning.
    is_open = report.metric is None and report.target_value is None
    is_asked = run.early_stopping or (report.metric or "").startswith("validation_")
    is_needed = is_asked or (is_network and is_open) or (is_searched and report.metric is None)
    share = _VALIDATION_SHARE * bool(is_needed) if run.validation is None else run.validation
    if not share and (run.early_stopping or (is_searched and report.metric is None)):
        raise ValueError("--early-stopping and a range of --l2 need a --validation above 0.")
    is_validated = bool(share) and (report.metric or "validation_").startswith("validation_")
    if run.early_stopping and not is_validated:
        raise ValueError("--early-stopping needs --metric validation_loss or validation_accuracy.")
    stops_early = is_network and is_validated if run.early_stopping is None else run.early_stopping
    further = {
        "early_stopping": stops_early,
        "hyperparameters": is_searched and {"l2": model.l2},
        "minimize": run.minimize == "seconds" and run.minimize,
    }
    return share, goal | {name: value for name, value in further.items() if value}


def _variants(options: MethodOptions, loaded: list[Loaded]) -> dict[str, Variant]:
    if not methods.names_a_method(options):
        # Several files are ranked on the recipes that suit them all.
        first, *rest = (methods.recipe_variants(options, one.problem) for one in loaded)
        return {x: _checked(first[x]) for x in first if all(x in other for other in rest)}
    # The verdict says "Use NAME", so every name begins with its optimizer.
    return {
        name if name.split()[0] == one.optimizer else f"{one.optimizer} {name}": _checked(one)
        for name, one in methods.variants(options, _OPTIMIZERS).items()
    }


def _tuned(
    loaded: Loaded, chosen: dict[str, dict[str, Any]], shared: dict[str, Any], are_recipes: bool
) -> xr.DataTree:
    """The methods' tuning, with the seconds that the winner's steps take."""
    problem = loaded.with_l2 if "hyperparameters" in shared else loaded.problem
    shared = shared | {"test": loaded.test, "validation": loaded.validation}
    is_timed, sizes = "minimize" in shared, first_sizes(all_batch_sizes(loaded.problem))
    # Small batches take the least work, and larger ones the least time.
    at_one_size = {"batch_size": [sizes[-1] if is_timed else sizes[0]]}

    def tune(names: Any, **changes: Any) -> Any:
        own = {name: chosen[name] for name in names}
        return tuning.tune(problem, own, **shared | changes, progress=terminal.progress())

    if is_timed and shared["target"] is None:
        length = {unit: _LENGTH for unit in ("passes", "epochs") if shared.get(unit) == _CAP}
        trial = tune(chosen, **at_one_size, **length, minimize="gradient_evaluations")
        shared["target"] = _near_the_best(_contest(trial))
    is_open = all("batch_size" not in own for own in chosen.values())
    if are_recipes and is_open and shared["target"] is not None:
        # Only the recipes that the verdict names get the whole study of batch sizes.
        first = tune(chosen, **at_one_size)
        named = [x.method for x in (_contest(first).winner, _contest(first).best_plain) if x]
        studied = tune(named) if named else {}
        result = as_tree({name: (studied if name in named else first)[name] for name in chosen})
    else:
        result = tune(chosen)

    if (winner := _contest(result).winner) and not is_timed:
        runs = result[winner.method]
        seconds = _seconds_per_step(problem, chosen[winner.method], winner, shared["checkpoint"])
        is_winner = runs["batch_size"].variable == winner.batch_size
        runs["seconds_per_step"] = xr.where(is_winner, seconds, math.nan)
    return result


def _seconds_per_step(problem: Any, method: dict[str, Any], winner: Entry, kept_in: Path) -> float:
    """Timed once on each machine, so that the same command prints the same answer again."""
    attrs, settings = winner.curve.sweep.result.attrs, dict(winner.curve.settings)
    key = attrs["settings"], attrs["data_fingerprint"], settings, attrs["device"], platform.node()
    path = kept_in / f"seconds-{fingerprint(key)}.txt"
    with contextlib.suppress(OSError, ValueError):
        return float(path.read_bytes())
    arguments = method | {"batch_size": settings.pop("batch_size"), "steps": winner.steps}
    rate = settings.pop("learning_rate", None)
    if not isinstance(method.get("learning_rate"), str):
        arguments["learning_rate"] = rate
    arguments |= {"hyperparameters": settings, "dtype": attrs["dtype"]}
    seconds = sweeping.seconds_per_step(problem, **arguments).item()
    write_if_changed(path, repr(seconds).encode())
    return seconds


def _contest(result: Any) -> Contest:
    return judge(result, Goal.of(result))[""]


def _near_the_best(contest: Contest) -> float:
    if contest.winner is None:
        raise ValueError("No method made progress, so there is nothing to time.")
    curve = contest.winner.curve
    margin = _SHORT_OF_BEST * (curve.mean[0] - curve.final)
    return round(float(curve.final + margin), 1 - math.floor(math.log10(abs(margin) or 1)))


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


def _load(
    files: list[str], options: DataOptions, model: TunedModelOptions, validation: float
) -> dict[str, Loaded]:
    """Every file's problem by its name, so that a bad file is refused before any work is done."""
    if len(files) > 1 and Path(options.test or "").is_file():
        raise ValueError("A --test file suits one data set. For several, give a fraction.")
    options = dataclasses.replace(options, test=options.test or _HELD_OUT_SHARE)
    distinct = list(dict.fromkeys(files)) or [DEMO_DATA]
    loaded = [load_problem(file, options, model, model.model, validation) for file in distinct]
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
