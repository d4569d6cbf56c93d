"""`sgdjax report`, which also ends every tuning and sweep: a result's verdict, tables and plots."""

import dataclasses
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

import sgdjax as sj  # sj.plots loads on first use, which is after the verdict is printed.
from sgdjax import results, tuning
from sgdjax.cli import terminal
from sgdjax.cli.folder import BY_DATA_SET, RESULT, TABLE_FORMATS, Result, signed_script, stem
from sgdjax.cli.options import ReportOptions
from sgdjax.problems import Problem
from sgdjax.results.comparisons import metric_names, named_results
from sgdjax.results.curves import bounded_metric
from sgdjax.results.storage import write_atomically
from sgdjax.results.tables import caption

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DOTS_PER_INCH = 160


def remember_options(result: Result, options: ReportOptions, optimal: int | None = None) -> None:
    """Keeps the choices for the report with the result, so that `sgdjax report` repeats them."""
    result.attrs["report"] = json.dumps(dataclasses.asdict(options) | {"optimal": optimal})


def report_stored(source: Path, options: ReportOptions) -> None:
    """Reports on a folder's result, or on a result file, beside it."""
    path = source / RESULT if source.is_dir() else source
    result = results.load(path)
    stored = json.loads(result.attrs.get("report", "{}"))
    if options.metric is None:
        kept = {"metric": stored.get("metric")}
        if options.target_value is None:
            kept["target_value"] = stored.get("target_value")
        options = dataclasses.replace(options, **kept)
    options = dataclasses.replace(options, baseline=options.baseline or stored.get("baseline"))
    write_report(result, path, options)


def write_report(
    result: Result,
    path: Path,
    options: ReportOptions,
    problems: Mapping[str, Problem] | None = None,
    scripts: Mapping[str, str] | None = None,
) -> None:
    """Reports on the result that is stored at `path`.

    `problems` holds a tuning's problem for each data set, if they are at hand, and `scripts` its
    `train.py` for each of the `data_folders`.
    """
    is_tuning = all("trials" in one.result.attrs for one in named_results(result))
    texts = _print_verdict(result, options) if is_tuning else {}
    table = results.summary(
        result, options.metric, target=options.target_value, baseline=options.baseline
    )
    texts = _as_files("summary", table) | texts
    if is_tuning:
        texts |= dict(signed_script(path.parent, *one) for one in (scripts or {}).items())
        figures = _tuning_plots(result, options, problems or {})
    else:
        terminal.table(results.readable(table))
        terminal.say(*caption(table))
        figures = _plots(result, table, options.target_value)

    files = {name: text.encode() for name, text in texts.items()}
    files |= {f"{name}.{options.format}": rendered(ax, options.format) for name, ax in figures}
    # A result under another name must not replace the tables and plots of its neighbours.
    prefix = "" if path.name == RESULT else f"{path.stem}-"
    for name, content in files.items():
        write_atomically(path.parent / (prefix + name), content)
    written = dict.fromkeys(prefix + Path(name).parts[0] for name in files)
    terminal.say("")
    terminal.paragraphs(f"In {path.parent}: {', '.join([path.name, *written])}")


def _as_files(name: str, table: pd.DataFrame) -> dict[str, str]:
    return {f"{name}.{kind}": as_text(table) for kind, as_text in TABLE_FORMATS.items()}


def _print_verdict(result: Result, options: ReportOptions) -> dict[str, str]:
    """Prints the verdict, one table and the winner's code. Returns the files that go with them."""
    verdict = tuning.verdict(result, options.metric, target=options.target_value)
    files = {"trials.csv": results.to_csv(tuning.trials(result))}
    terminal.paragraphs(verdict)
    if verdict.by_data:
        ranking = results.ranking(result, options.metric, target=options.target_value)
        cells = results.readable(ranking, transpose=True)
        cells.iloc[:, 1:] = cells.iloc[:, 1:].replace(r" \[", "\n[", regex=True)
        terminal.table(cells, terminal.PAGE_WIDTH)
        terminal.paragraphs(" ".join(caption(ranking)))
        files |= _as_files("ranking", ranking)
    else:
        terminal.say("", *verdict.table.splitlines())
    if verdict.optax:
        terminal.say("", *verdict.optax.splitlines())
    return files | {"verdict.txt": f"{verdict}\n\n{verdict.full_table}\n\n{verdict.optax}\n"}


def data_folders(result: Result) -> dict[str, tuple[str, Any]]:
    """Each data set's name and result, by where its files go."""
    names = list(dict.fromkeys(one.data for one in named_results(result)))
    if names == [""]:
        return {"": ("", result)}
    return {
        f"{BY_DATA_SET}/{number}-{stem(name)}/": (name, result[name])
        for number, name in enumerate(names, 1)
    }


def _tuning_plots(
    result: Result, options: ReportOptions, problems: Mapping[str, Problem]
) -> Iterator[tuple[str, "Axes"]]:
    metric, target = options.metric, options.target_value
    ranking = results.ranking(result, metric, target=target)
    has_target = "target" in ranking
    for place, (name, own) in data_folders(result).items():
        problem = problems.get(name) if name else next(iter(problems.values()), None)
        yield f"{place}convergence", sj.plots.convergence(own, metric, others=False)
        if has_target:
            yield f"{place}steps_to_target", sj.plots.steps_to_target(own, metric, target=target)
        else:
            yield f"{place}batch_size", sj.plots.batch_size(own, metric, y="final")
        ax = sj.plots.best_step_size(own, metric, target=target, problem=problem)
        yield f"{place}best_step_size", ax
        # The trials hold only what was tuned for, whatever this report is on.
        yield f"{place}sensitivity", sj.plots.sensitivity(own)
    if place:
        yield "ranks", sj.plots.ranks(result, metric, target=target)
        # A profile compares ratios, which a score that is maximised or negative does not have.
        if ranking["ratio"].notna().all():
            measure = ranking["measure"].iloc[0]
            yield "profile", sj.plots.profile(result, metric, measure=measure, target=target)


def _plots(result: Any, table: Any, target: float | None) -> Iterator[tuple[str, "Axes"]]:
    metric = table["metric"].iloc[0]
    optimal = json.loads(result.attrs.get("report", "{}")).get("optimal")
    yield "convergence", sj.plots.convergence(result, metric, others=False, tune_on=metric)
    yield "batch_size", sj.plots.batch_size(result, metric, target=target, optimal=optimal)
    if (table["runs"] > table["seeds"]).any():
        yield "heatmap", sj.plots.heatmap(result, metric, tune_on=metric)
    if bounded := _metric_with_a_bound(result):
        yield "bound", sj.plots.convergence(result, bounded, others=False, tune_on=metric)
    if "seconds_to_target" in table:
        yield "time", sj.plots.batch_size(result, metric, target=target, y="seconds")


def _metric_with_a_bound(result: Result) -> str | None:
    """A recorded metric on which some method has a theorem's bound."""
    found = named_results(result)
    bounded = (
        bounded_metric(one.result)
        for one in found
        if np.isfinite(one.result.get("bound", np.nan)).any()
    )
    return next((metric for metric in bounded if metric in metric_names(found)), None)


def rendered(ax: "Axes", format: str) -> bytes:
    import matplotlib.pyplot as plt

    figure: Any = ax.figure
    figure.savefig(content := io.BytesIO(), format=format, dpi=_DOTS_PER_INCH)
    plt.close(figure)
    return content.getvalue()
