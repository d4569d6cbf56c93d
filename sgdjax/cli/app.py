"""The commands. Each imports its work only when it runs, so that `--help` is quick."""

import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import sgdjax
from sgdjax.cli import terminal
from sgdjax.cli.cache import compilation_cache
from sgdjax.cli.options import (
    DataOptions,
    File,
    Files,
    GridOptions,
    MethodOptions,
    ModelOptions,
    PlanOptions,
    ProblemOptions,
    ReportOptions,
    SweepOptions,
    TunedModelOptions,
    TuneOptions,
    with_option_groups,
)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. Bad input ends in one message and exit status 1."""
    os.environ.setdefault("MPLBACKEND", "agg")
    # Imports and tracing create many long-lived objects. Scanning them less often saves time.
    gc.set_threshold(100_000)
    try:
        with compilation_cache():
            app(arguments, prog_name="sgdjax")
    except (ValueError, OSError, MemoryError) as error:
        terminal.error(str(error) or "Out of memory. Use fewer seeds, settings or rows.")
        sys.exit(1)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        terminal.say(f"sgdjax {sgdjax.__version__}")
        raise typer.Exit


@app.callback()
def _sgdjax(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Study, teach and tune stochastic gradient methods."""


@app.command()
@with_option_groups
def tune(
    files: Files = None,
    *,
    data: DataOptions,
    problem: TunedModelOptions,
    method: MethodOptions,
    run: TuneOptions,
    report: ReportOptions,
) -> None:
    """Find the optimizer, batch size and step size to use, and say why."""
    from sgdjax.cli.tune import run_tune

    run_tune(files or [], data, problem, method, run, report)


@app.command()
@with_option_groups
def sweep(
    file: File = None,
    *,
    data: DataOptions,
    problem: ModelOptions,
    method: GridOptions,
    run: SweepOptions,
    report: ReportOptions,
) -> None:
    """Run every batch size and step size on many seeds, then tabulate and plot the result."""
    from sgdjax.cli.sweep import run_sweep

    run_sweep(file, data, problem, method, run, report)


@app.command()
@with_option_groups
def plan(
    file: File = None, *, data: DataOptions, problem: ProblemOptions, options: PlanOptions
) -> None:
    """Find the sampling, batch size and step sizes that reach a tolerance with the least work."""
    from sgdjax.cli.plan import run_plan

    run_plan(file, data, problem, options)


@app.command()
@with_option_groups
def report(
    folder: Annotated[
        Path, typer.Argument(help="The folder of a tune or a sweep, or a result file.")
    ],
    options: ReportOptions,
) -> None:
    """Redraw the table and the plots from a stored result."""
    from sgdjax.cli.report import report_stored

    report_stored(folder, options)


@app.command()
def playground(
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path(
        "sgdjax-out/playground.html"
    ),
    steps: Annotated[int, typer.Option(help="The length of a race.")] = 80,
    grid: Annotated[int, typer.Option(help="The starts along each side of the map.")] = 24,
) -> None:
    """Write a page on which optimizers race over a contour map, from wherever you click."""
    if out.is_dir():
        raise ValueError(f"--out must be a file, such as page.html, but {out} is a folder.")
    sgdjax.playground(steps=steps, grid=grid).save(out)
    terminal.say(f"Open {out} in a browser.")
