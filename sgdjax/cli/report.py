"""`sgdjax report`, which also ends every sweep: a result's tables and plots."""

import dataclasses
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from sgdjax import plots, results
from sgdjax.cli import terminal
from sgdjax.cli.folder import RESULT, TABLES, Result
from sgdjax.cli.options import ReportOptions
from sgdjax.plots.convergence import has_bound
from sgdjax.results.storage import write_atomically
from sgdjax.results.tables import caption

_DOTS_PER_INCH = 160


def remember_options(result: Result, options: ReportOptions, optimal: int | None) -> None:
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


def write_report(result: Result, path: Path, options: ReportOptions) -> None:
    """Reports on the result that is stored at `path`."""
    table = results.summary(
        result, options.metric, target=options.target_value, baseline=options.baseline
    )
    terminal.table(results.readable(table))
    terminal.say(*caption(table))

    # A result under another name must not replace the tables and plots of its neighbours.
    prefix = "" if path.name == RESULT else f"{path.stem}-"
    files = {name: as_text(table).encode() for name, as_text in TABLES.items()}
    for name, ax in _plots(result, table, options.target_value):
        files[f"{name}.{options.format}"] = rendered(ax, options.format)
    for name, content in files.items():
        write_atomically(path.with_name(prefix + name), content)
    terminal.say("", f"In {path.parent}: {', '.join([path.name, *(prefix + n for n in files)])}")


def _plots(result: Any, table: Any, target: float | None) -> Iterator[tuple[str, Axes]]:
    metric = table["metric"].iloc[0]
    optimal = json.loads(result.attrs.get("report", "{}")).get("optimal")
    yield "convergence", plots.convergence(result, metric, others=False, tune_on=metric)
    yield "batch_size", plots.batch_size(result, metric, target=target, optimal=optimal)
    if (table["runs"] > table["seeds"]).any():
        yield "heatmap", plots.heatmap(result, metric, tune_on=metric)
    if has_bound(result):
        yield "bound", plots.convergence(result, "squared_distance", others=False, tune_on=metric)
    if "seconds_to_target" in table:
        yield "time", plots.batch_size(result, metric, target=target, y="seconds")


def rendered(ax: Axes, format: str) -> bytes:
    figure: Any = ax.figure
    figure.savefig(content := io.BytesIO(), format=format, dpi=_DOTS_PER_INCH)
    plt.close(figure)
    return content.getvalue()
