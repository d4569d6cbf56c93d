"""Turns finished tuners into a result: the winners' runs, how each search ended, and the trials."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sgdjax._arrays import best_so_far
from sgdjax._text import in_words, shown
from sgdjax.engine.jobs import JobResults
from sgdjax.results.comparisons import HELD_OUT
from sgdjax.results.curves import curves
from sgdjax.results.selection import overstated
from sgdjax.results.targets import fastest
from sgdjax.sweeping import running
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.labelling import Runs
from sgdjax.sweeping.measuring import Optimum
from sgdjax.sweeping.step_sizes import StepSizes
from sgdjax.sweeping.study import Study
from sgdjax.tuning import references
from sgdjax.tuning.races import Tuner
from sgdjax.tuning.search import Trial

#: What a result says of each outcome but "tuned" and "fixed".
_NOTES = {
    "diverged": "runs diverged at every setting that was tried.",
    "no_progress": "no setting that was tried lowered the training loss.",
    "unreached": "the target was not reached within the cap of {cap}. The settings are those that "
    "came closest. Raise the cap, or choose an easier target.",
    "range_end": "a best setting is at an end of its range, so a wider range may do better.",
    "flat": "the {metric} hardly depends on the settings near the best, so others do as well.",
}
# A response is flat if no trial differs from the winner by this many standard errors.
_STANDARD_ERRORS = 3


def winning_runs(sweep: Sweep, optimum: Optimum, tuners: Sequence[Tuner]) -> Runs:
    """The winners' confirming runs, as if `sweep` had made them."""
    results, stops = [tuner.winner.results for tuner in tuners], sweep.stops()
    if tuners[0].scorer.target is not None:
        count = max(int(one.job.stops.searchsorted(one.step.max())) for one in results) + 1
        results = [_cut(one, count) for one in results]
        stops = np.stack([one.job.stops for one in results])
        sweep = dataclasses.replace(sweep, is_metered=False)
    step_sizes = [
        StepSizes(tuple(one.job.points.get("learning_rate", ())), one.job.factory.schedule)
        for one in results
    ]
    sweep = dataclasses.replace(sweep, jobs=[one.job for one in results], step_sizes=step_sizes)
    is_solved = any(tuner.scorer.is_solved(tuner.winner.trial) for tuner in tuners)
    return Runs(sweep, sweep.request.given(optimum), optimum, stops, results, is_solved=is_solved)


def labelled(
    runs: Runs, tried: Sequence[Tuner], discarded: Sequence[Tuner], study: Study
) -> xr.Dataset:
    """One method's result. The `discarded` tuners ran in too coarse a float; their work counts."""
    tuners = [tuner for tuner in tried if tuner.is_done]
    scorer, ranges, sweep = tuners[0].scorer, tuners[0].ranges, runs.sweep
    outcomes = [_outcome(tuner) for tuner in tuners]
    runs.notes += _notes(tuners, outcomes)
    result = running.result_of(runs)

    def by_size(values: Any, *dims: str) -> xr.Variable:
        variable = xr.Variable(("batch_size", *dims), np.array(values))
        return variable if sweep.batch_sizes.is_dimension else variable.squeeze("batch_size")

    points = np.transpose([tuner.winner.trial.point for tuner in tuners])
    result = result.assign_coords(dict(zip(ranges, map(by_size, points), strict=True)))
    # The work at a batch size that was dropped counts for the nearest that was kept.
    sizes = np.log([tuner.batch_size for tuner in tuners])
    searched = -np.array([tuner.winner.results.work.sum() for tuner in tuners])
    for other in (*tried, *discarded):
        searched[np.abs(sizes - np.log(other.batch_size)).argmin()] += _work(other)
    result["search_gradient_evaluations"] = by_size(searched)
    # As a coordinate, this text is left out of means over seeds.
    result.coords["outcome"] = by_size(outcomes)
    if scorer.target is not None:
        steps, work = np.stack([tuner.winner.crossings for tuner in tuners], axis=1)
        result["steps_to_first_crossing"] = by_size(steps, "seed")
        result["gradients_to_first_crossing"] = by_size(work, "seed")
        result.attrs |= {"target": scorer.target, "cap": _length(sweep)}
        # Any other schedule is the same at all lengths, so its runs can be read before their end.
        result.attrs["scheduled"] = int(tuners[0].fits_schedule)

    if scorer.goal.unit == "seconds":
        result["seconds_per_step"] = by_size([tuner.seconds_per_step for tuner in tuners])
        result.attrs["minimize"] = "seconds"
    if scorer.stops_early:
        scores = scorer.goal.sign * result[scorer.goal.metric]
        result["best_record"] = scores.dims[:-1], best_so_far(scores.values)[..., -1]
        result.attrs["early_stopping"] = 1
    if (level := scorer.solved_below(tuners[0].winner.trial.first_score)) > 0:
        result.attrs["solved_below"] = level
    if "test" in sweep.request.held_out:
        with sweep.in_its_float():
            by_name, shared = references.of([tuner.winner for tuner in tuners], study)
        result = result.assign({name: by_size(x) for name, x in by_name.items()})
        result.attrs |= shared

    settings = json.loads(result.attrs["settings"])
    settings["hyperparameters"] = [x for x in settings["hyperparameters"] if x[0] not in ranges]
    settings |= {name: dataclasses.astuple(one) for name, one in ranges.items()}
    result.attrs |= {"settings": json.dumps(settings), **_search(tried, runs.optimum)}
    if dropped := [tuner.batch_size for tuner in tried if not tuner.is_done]:
        result.attrs["dropped_batch_sizes"] = json.dumps(dropped)
    if scorer.target is not None:
        # By the judge's own rule, so that each name means what it does in a summary.
        crossings = [fastest([curve], scorer.target) for curve in curves(result, scorer.goal)]
        for name, unit in (("steps", "step"), ("gradients", "gradient_evaluations")):
            costs = [float(one.cost(unit)) if one else math.inf for one in crossings]
            result[f"{name}_to_target"] = by_size(costs)
    return result


def unfinished(tuners: Sequence[Tuner], optimum: Optimum) -> xr.Dataset:
    """What can be said of one method while it is being tuned: the trials so far."""
    coordinates = {"batch_size": [tuner.batch_size for tuner in tuners]}
    return xr.Dataset({}, coordinates, {**_search(tuners, optimum), "finished": 0})


def _search(tuners: Sequence[Tuner], optimum: Optimum) -> dict[str, Any]:
    """The attributes that say what was searched for, and what was tried."""
    first = tuners[0]
    rows = pd.DataFrame([row for tuner in tuners for row in _rows(tuner, optimum)])
    return {
        "tuned": json.dumps(list(first.ranges)),
        "tuned_metric": first.scorer.goal.metric,
        "maximize": int(first.scorer.goal.sign < 0),
        "budget": first.budget,
        "trials": json.dumps(rows.to_dict("list") or {"batch_size": []}),
    }


def waste(tuners: Sequence[Tuner]) -> float:
    """The work of the last batch size, over the least in which any gets as far.

    At `k` times the critical batch size this is about `1 + k`.
    """
    means = []
    for tuner in tuners:
        results = tuner.winner.results
        count = results.job.stops.searchsorted(results.step.min()) + 1
        own = tuner.scorer.curves(results, tuner.winner.variant.metrics, count)
        means.append((own.scores[:, 0].mean(0), own.work[:, 0].mean(0)))

    needed = np.array([tuner.winner.trial.crossing for tuner in tuners])
    if tuners[0].scorer.goal.unit == "seconds":
        needed *= [tuner.seconds_per_step / tuner.batch_size for tuner in tuners]
    if np.isinf(needed).all():
        level = means[-1][0].min()
        needed = np.array([work[mean <= level].min(initial=math.inf) for mean, work in means])
    return needed[-1] / needed.min() if needed.min() > 0 else math.inf


def _cut(results: JobResults, count: int) -> JobResults:
    """`count` records, of which those past the runs' end repeat the last one."""
    stops = results.job.stops
    records = np.minimum(np.arange(count), stops.searchsorted(results.step.max()))
    job = dataclasses.replace(results.job, stops=stops[records])
    return dataclasses.replace(results, job=job, values=results.values[:, :, records])


def _work(tuner: Tuner) -> float:
    confirmed = [tuner.winner.trial] if tuner.is_done else []
    return sum(trial.work for trial in (*tuner.search.trials, *tuner.rejected, *confirmed))


def _outcome(tuner: Tuner) -> str:
    trial, ranges = tuner.winner.trial, tuner.ranges.values()
    if trial.has_diverged:
        return "diverged"
    if trial.gain <= 0 and not trial.has_reached:
        return "no_progress"
    if tuner.scorer.target is not None and not trial.has_reached:
        return "unreached"
    if not ranges:
        return "fixed"
    if _is_flat(tuner):
        return "flat"
    is_at_end = any(x in (one.low, one.high) for x, one in zip(trial.point, ranges, strict=True))
    return "range_end" if is_at_end else "tuned"


def _is_flat(tuner: Tuner) -> bool:
    """Whether every stable full-length trial scored as the winner does, up to noise."""
    winner = tuner.winner.trial
    raced = [trial for trial in tuner.search.trials if trial.stage == "race"]
    raced = [trial for trial in raced if not trial.has_diverged]
    if winner.has_reached or not raced or winner.score == math.inf:
        return False
    # About a standard deviation, but a few very bad runs do not inflate it.
    noise = np.ptp(np.quantile(winner.scores, [0.25, 0.75])) / 1.35
    return all(
        abs(trial.score - winner.score)
        <= _STANDARD_ERRORS * noise / math.sqrt(len(trial.scores))
        + trial.epsilon * abs(winner.score)
        for trial in raced
    )


def _notes(tuners: Sequence[Tuner], outcomes: list[str]) -> list[str]:
    scorer, sweep = tuners[0].scorer, tuners[0].sweep

    def at(is_concerned: list[bool], note: str) -> list[str]:
        sizes = [shown(one.batch_size) for one, x in zip(tuners, is_concerned, strict=True) if x]
        return [f"At batch size {', '.join(sizes)} {note}"] if sizes else []

    notes = []
    for outcome, note in _NOTES.items():
        text = note.format(cap=_length(sweep), metric=in_words(scorer.goal.metric))
        notes += at([one == outcome for one in outcomes], text)
    notes += at(
        [any(x.point > one.winner.trial.point for x in one.rejected) for one in tuners],
        "the search's winner failed on some fresh seeds, so a smaller step size took its place.",
    )
    notes += at(
        [one.search.has_backed_off for one in tuners],
        "runs blew up at a step size not far above the best, so a safer one was chosen.",
    )
    if len(tuners[0].seeds) < len(tuners[0].job.seeds):
        notes.append(
            f"This was clearly behind, so it was tuned roughly, and run on {len(tuners[0].seeds)} "
            "seeds. Name batch sizes to have it tuned in full."
        )
    if scorer.goal.metric in HELD_OUT and tuners[0].ranges:
        notes.append(overstated(scorer.goal.metric))
    return notes


def _length(sweep: Sweep) -> str:
    return f"{sweep.horizon.length:g} {sweep.horizon.unit}"


def _rows(tuner: Tuner, optimum: Optimum) -> list[dict[str, Any]]:
    scorer = tuner.scorer
    if scorer.goal.metric == "suboptimality":
        scorer = dataclasses.replace(scorer, offset=optimum.loss)

    def row(trial: Trial, stage: str) -> dict[str, Any]:
        crossing = {"steps_to_target": trial.steps if trial.has_reached else math.inf}
        return {
            "batch_size": tuner.batch_size,
            **dict(zip(tuner.ranges, trial.point, strict=True)),
            "stage": stage,
            "seeds": len(trial.scores),
            "first_seed": trial.first_seed,
            "steps": trial.steps,
            "gradient_evaluations": trial.work,
            "value": scorer.value(trial.score),
            "diverged": bool(trial.has_diverged),
            **(crossing if scorer.target is not None else {}),
        }

    return [
        *(row(trial, trial.stage) for trial in tuner.search.trials),
        *(row(trial, "rejected") for trial in tuner.rejected),
        *([row(tuner.winner.trial, "confirm")] if tuner.is_done else []),
    ]
