"""`sgdjax plan --verify`."""

import math

import pandas as pd

from sgdjax import theory
from sgdjax._text import counted, shown
from sgdjax.cli import reporting, terminal
from sgdjax.cli.options import PlanOptions
from sgdjax.planning.rivals import Rival
from sgdjax.planning.rounding import default_float
from sgdjax.planning.verifying import Measured, Runs
from sgdjax.plots.predictions import forecasts
from sgdjax.results.intervals import margin
from sgdjax.results.storage import write_atomically
from sgdjax.sweeping.identity import fingerprint, problem_fingerprint


def verify(
    constants: theory.Constants, rivals: dict[str, Rival], options: PlanOptions, stem: str
) -> None:
    """Runs each method until it reaches the tolerance, its prediction ends or its time is up."""
    problem, start = constants.problem, constants.initial_squared_distance
    options.out.mkdir(parents=True, exist_ok=True)
    runs, most_steps, seconds = {}, {}, 0.0
    for name, rival in rivals.items():
        runs[name] = Runs(problem, {**rival.arguments, "seeds": options.seeds}, options.tolerance)
        per_step = runs[name].seconds_per_step(rival.steps)
        most_steps[name] = min(rival.steps, math.ceil(options.seconds / per_step))
        seconds += most_steps[name] * per_step
    seeds = counted(options.seeds, "seed")
    terminal.say("", f"Verifying on {seeds} takes up to about {math.ceil(seconds):,} s.")

    measured = {}
    for name, rival in rivals.items():
        first = math.ceil(rivals["plan"].work / rival.batch_size)
        measured[name] = runs[name].until_crossing(first, most_steps[name])
    terminal.table(pd.DataFrame([_row(name, rivals[name], measured[name]) for name in rivals]))
    terminal.say("Measured work: where the mean over seeds first reaches the tolerance.")
    for name, one in measured.items():
        if one.crossing is None and most_steps[name] < rivals[name].steps:
            terminal.say(f"Time ran out for {name}. A larger --seconds runs it further.")
        elif one.crossing is None and name == "plan":
            terminal.say(
                "A plan ends at the tolerance, so the mean of a few seeds can end just above it. "
                "Read its error with the 95% interval, which more --seeds narrow."
            )

    predicted = {name: (r.forecast[0], start * r.forecast[1]) for name, r in rivals.items()}
    results = {name: one.result for name, one in measured.items()}
    ax = forecasts(results, predicted, options.tolerance * start)
    # Named after what it shows, so that it replaces no other plot.
    settings = [problem_fingerprint(problem), str(default_float().dtype), repr(options)]
    path = options.out / f"plan-{stem}-{fingerprint(settings)[:6]}.{options.format}"
    write_atomically(path, reporting.rendered(ax, options.format))
    terminal.say(f"The plot is {path}.")


def _row(name: str, rival: Rival, measured: Measured) -> dict[str, str]:
    distances = measured.result["squared_distance"].values
    error, crossing = f"{measured.errors[-1]:.3g}", measured.crossing
    if len(distances) > 1 and math.isfinite(measured.errors[-1]):
        error += f" +/- {margin(distances[:, -1]) / distances[:, 0].mean():.2g}"
    last = shown(round(measured.work[-1]))
    return {
        "method": name,
        "predicted work": shown(round(rival.work)),
        "measured work": f"over {last}" if crossing is None else shown(round(crossing)),
        "work run": last,
        "error there": error,
    }
