"""The commands, and what happens around each of them."""

import contextlib
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import platformdirs
import typer

import sgdjax
from sgdjax.cli import spelling, terminal
from sgdjax.cli.options import (
    DataOptions,
    MethodOptions,
    PlanOptions,
    ProblemOptions,
    ReportOptions,
    RunOptions,
    with_option_groups,
)

_CACHE_BYTES = 2**28

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. Bad input ends in one message and exit status 1."""
    os.environ.setdefault("MPLBACKEND", "agg")
    # Imports and tracing make many objects that last, which the collector would keep rescanning.
    gc.set_threshold(100_000)
    try:
        app(arguments, prog_name="sgdjax")
    except (ValueError, OSError, MemoryError) as error:
        message = str(error) or "Out of memory. Use fewer seeds, settings or rows."
        terminal.error(spelling.with_options(message))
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
def sweep(
    data: DataOptions,
    problem: ProblemOptions,
    method: MethodOptions,
    run: RunOptions,
    report: ReportOptions,
) -> None:
    """Run every batch size and step size on many seeds, then tabulate and plot the result."""
    _keep_compiled_programs()
    from sgdjax.cli.sweep import run_sweep

    run_sweep(data, problem, method, run, report)


@app.command()
@with_option_groups
def plan(data: DataOptions, problem: ProblemOptions, options: PlanOptions) -> None:
    """Find the sampling, batch size and step sizes that reach a tolerance with the least work."""
    _keep_compiled_programs()
    from sgdjax.cli.plan import run_plan

    run_plan(data, problem, options)


@app.command()
@with_option_groups
def report(
    folder: Annotated[Path, typer.Argument(help="The folder of a sweep, or a result file.")],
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
    grid: Annotated[int, typer.Option(help="The starts along each side of the map.")] = 32,
) -> None:
    """Write a page on which optimizers race over a contour map, from wherever you click."""
    if out.is_dir():
        raise ValueError(f"--out must be a file, such as page.html, but {out} is a folder.")
    _keep_compiled_programs()
    sgdjax.playground(steps=steps, grid=grid).save(out)
    terminal.say(f"Open {out} in a browser.")


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up or it cannot be written."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = platformdirs.user_cache_path("sgdjax", appauthor=False) / "programs"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
