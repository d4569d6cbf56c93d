"""One method at one batch size on the engine: its races, and then the winner's confirming runs.

These are the study's clients. Each yields a request for the runs that it needs next.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sgdjax.engine.jobs import Job, JobResults
from sgdjax.engine.metrics import Metrics
from sgdjax.engine.workload import Workload
from sgdjax.sweeping import provenance
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.stored_runs import StoredRuns, points_of
from sgdjax.sweeping.study import Pending, RunRequest, to_the_end
from sgdjax.tuning.lengths import LengthSearch, allowed_lengths, shortest_run, with_length
from sgdjax.tuning.race_files import RaceFiles
from sgdjax.tuning.ranges import Range
from sgdjax.tuning.scoring import Records, Scorer
from sgdjax.tuning.search import WIDTH, Point, RacingSearch, Round, Trial, best_of

#: With a target, confirming runs are measured each time that their step grows by this factor.
RESOLUTION = 1.05
# The search's seeds begin here, far from those that people pick.
_FIRST_SEED = 3_000_000_000
# The number of seeds that the search's loop is shaped for.
_TYPICAL_SEEDS = 8
# Touching this many numbers takes about as long as compiling a loop.
_PADDING_PER_COMPILATION = 2e9
# A score is the mean over these shares of a run. That removes much noise, and adds little bias.
_TAIL = np.linspace(0.94, 1, 5)
# One dip below the target may be luck. The mean must also be there until this factor later.
_HOLD = 1.15
# As multiples of the steps that the mean took to the target: how long all confirming runs wait
# for the last seeds, and how long those then go on alone.
_ALL_SEEDS_HORIZON, _STRAGGLER_HORIZON = 1.25, 8
# The decades below the search's winner to fall back to, if the confirming runs fail.
_RETREATS = 0.1, 0.3, 0.7, 1.5, 3


class Confirmed(NamedTuple):
    """A candidate's runs on the user's seeds.

    Attributes:
        trial: Their scores.
        results: The runs, whose records are good up to the step that they stand at.
        crossings: For each seed, its step and its work when first at the target; else `inf`.
            Under a fitted schedule they are those of the whole run, if the mean ends there.
    """

    trial: Trial
    results: JobResults
    crossings: np.ndarray


@dataclasses.dataclass(eq=False)
class Tuner:
    """Tunes one job of a sweep.

    Attributes:
        sweep: The method, with stand-ins for the settings that are searched.
        job: That of one batch size.
        ranges: The searched settings, by name.
        scorer: Scores them for the goal.
        budget: As in `RacingSearch`.
        metrics: What the confirming runs record.
        files: Gives runs, as far as a checkpoint has them.
        winner: Set by `run`.
        rejected: The trials of confirming runs that failed, or were longer than needed.
    """

    sweep: Sweep
    job: Job
    ranges: dict[str, Range]
    scorer: Scorer
    budget: float
    metrics: Metrics
    files: RaceFiles
    winner: Confirmed = dataclasses.field(init=False)
    rejected: list[Trial] = dataclasses.field(default_factory=list)
    _fitted: dict[int, Sweep] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def search(self) -> RacingSearch:
        terms = [*self.ranges.values()], self._race, self.steps, self.budget
        if self.fits_schedule:
            return LengthSearch(*terms, lengths=self._lengths, threshold=self.scorer.threshold)
        return RacingSearch(*terms, has_target=self.scorer.target is not None)

    @property
    def batch_size(self) -> float:
        return np.asarray(self.job.factory.sampler.batch_size).item()

    @property
    def steps(self) -> int:
        """The length of a run. In a metered sweep, it is as if a step cost only its batch."""
        return int(self.job.stops[-1])

    @property
    def fits_schedule(self) -> bool:
        """Whether each run's schedule is shaped to its own length, which `steps` only caps."""
        return self.scorer.target is not None and self.sweep.given.schedule is not None

    @functools.cached_property
    def _lengths(self) -> range:
        return allowed_lengths(self.sweep, self.steps)

    @property
    def is_done(self) -> bool:
        return hasattr(self, "winner")

    @property
    def fraction_done(self) -> float:
        """Roughly, by the runs that have been raced."""
        if self.is_done:
            return 1.0
        raced = sum(len(trial.scores) for trial in self.search.trials if trial.stage == "race")
        return min(raced, self.budget) / (self.budget + len(self.job.seeds))

    def run(self) -> Pending[None]:
        """Searches and confirms. A winner that fails on fresh seeds gives way to a smaller step."""
        best = (yield from self.search.run()) if self.ranges else None
        points, attempts = [best.point if best else ()], []
        if best and best.gain > 0 and (rates := self.ranges.get("learning_rate")):
            lower = (rates.value(rates.position(best.point[0]) - drop) for drop in _RETREATS)
            points = [*dict.fromkeys([*points, *((rate, *best.point[1:]) for rate in lower)])]
        # The last race of a fitted schedule may just miss, which a slightly longer run makes up.
        is_reachable = best and (
            best.has_reached or (self.fits_schedule and best.steps < self.steps)
        )
        confirm = self._confirm_schedule if self.fits_schedule else self._confirm_target
        for point in points:
            if self.scorer.target is None:
                attempts.append((yield from self._confirm(point, self.steps)))
            else:
                expected, patience = best.steps if best else 1, math.inf
                if best and is_reachable and point != points[-1]:
                    patience = 2 * expected * best.point[0] / point[0]
                attempts.append((yield from confirm(point, expected, patience)))
            trial = attempts[-1].trial
            if is_reachable:
                has_failed = not trial.has_reached
            else:
                # Outliers may not be the step size's fault, so they count only while it helps.
                is_best = trial is best_of([attempt.trial for attempt in attempts])
                has_failed = trial.gain <= 0 or (is_best and _has_outliers(trial))
            if not has_failed:
                break
        kept = best_of([attempt.trial for attempt in attempts])
        self.winner = next(attempt for attempt in attempts if attempt.trial is kept)
        self.rejected += [attempt.trial for attempt in attempts if attempt.trial is not kept]
        self.scorer.require_direction([*self.search.trials, kept])

    def _race(self, points: list[Point], terms: Round) -> Pending[list[Trial]]:
        """The `Race` of the search."""
        if terms.stage == "race":
            self.scorer.require_direction(self.search.trials)
        has_target, metrics = self.search.has_target, self._search_metrics
        enough = _FIRST_SEED + np.arange(terms.seeds.stop + len(self.job.seeds))
        job = dataclasses.replace(
            self._job_at(points, terms.steps),
            seeds=np.setdiff1d(enough, self.job.seeds)[terms.seeds].astype(np.uint32),
            stops=self._stops(terms),
            template=self._template,
        )
        is_staged = has_target or self.sweep.is_metered
        fitted = self._fitted_identity(terms.steps)
        results = self.files.runs(job, metrics, repr(terms), keep_carry=is_staged, fitted=fitted)
        limit = self._work_limit(self.steps if has_target else terms.steps)

        def is_over(curves: Records) -> bool:
            if any(self._crossing(curves, index) for index in range(len(points))):
                return True
            work, loss = curves.work[..., -1].mean(0), curves.losses[..., -1].mean(0)
            is_going = (work < limit) & (loss < np.inf)
            # Past its length, a race only waits to see whether those at the target stay there.
            recent = curves.scores[..., curves.steps * _HOLD > curves.steps[-1]]
            is_held = (recent.mean(0) <= self.scorer.threshold).any()
            return not is_going.any() or (curves.steps[-1] >= terms.steps and not is_held)

        first = 0.8 * terms.expected if has_target else 1 if is_staged else terms.steps
        curves = yield from self._advance(results, metrics, first, is_over)
        self.files.finish(results)
        return [
            self._trial(point, terms.stage, job, curves, index, limit)
            for index, point in enumerate(points)
        ]

    def _stops(self, terms: Round) -> np.ndarray:
        """The records of a race. They are few, since each is a pass over the data."""
        if self.search.has_target:
            ratio = 1 + min(terms.spacing, 1) / 2
            first = terms.expected / (1 if terms.stage == "scout" else 1.5)
            return geometric_steps(first, min(terms.steps * ratio * _HOLD, self.steps), ratio)
        if self.sweep.is_metered:
            return geometric_steps(terms.steps / 256, terms.steps, RESOLUTION)
        # A schedule or a growing batch changes the noise up to the end, so no tail is averaged.
        tail = [1] if self.job.factory.schedule is not None or self.sweep.grows else _TAIL
        shares = [0, 1] if terms.stage == "scout" else [0, 0.25, *tail]
        return np.unique(np.ceil(np.multiply(shares, terms.steps)).astype(np.int64))

    def _confirm(self, point: Point, steps: int) -> Pending[Confirmed]:
        """The runs that a sweep would make at `point`."""
        sweep, job = self.sweep, self._confirming_job(point, steps)
        kept = sweep.keeps_params, sweep.keeps_carry
        results = self.files.runs(job, self.metrics, None, *kept, self._fitted_identity(steps))
        yield from to_the_end(sweep, results, self.metrics)
        self.files.finish(results, self._returns_model_state)
        # Metered runs each have their own end.
        records = job.stops.searchsorted(results.step)[..., None] * np.arange(3) // 2
        _, *arrays = self.scorer.curves(results, self.metrics, len(job.stops))
        curves = Records(
            job.stops[records[0, 0]], *(np.take_along_axis(x, records, -1) for x in arrays)
        )
        self.scorer.require_unmet(curves.scores[..., 0].mean())
        trial = self._trial(point, "confirm", job, curves, 0)
        ends = np.stack([results.step[:, 0], results.work[:, 0]])
        return Confirmed(trial, results, np.where(trial.has_reached, ends, np.inf))

    def _confirm_schedule(self, point: Point, expected: int, patience: float) -> Pending[Confirmed]:
        """The shortest runs whose mean ends at the target, of at most `patience` steps."""
        attempts: dict[Trial, Confirmed] = {}

        def confirm(steps: int) -> Pending[Trial]:
            attempt = yield from self._confirm(point, steps)
            attempts[attempt.trial] = attempt
            return attempt.trial

        lengths = range(self._lengths[0], int(min(patience, self.steps)) + 1)
        kept = yield from shortest_run(
            confirm, expected, lengths, self.scorer.threshold, RESOLUTION
        )
        self.rejected += [trial for trial in attempts if trial is not kept]
        return attempts[kept]

    def _confirm_target(self, point: Point, expected: int, patience: float) -> Pending[Confirmed]:
        """Runs until the mean is at the target, or for at most `patience` steps."""
        job, threshold = self._confirming_job(point, expected), self.scorer.threshold
        stops = geometric_steps(1, self.steps, RESOLUTION)
        # A job with a template is never batched with other jobs. Those would end at other
        # times, and each new shape of the batch would compile again.
        job = dataclasses.replace(job, stops=stops, template=job.template or job)
        terms = expected, patience
        results = self.files.runs(
            job, self.metrics, terms, self.sweep.keeps_params, keep_carry=True
        )

        def is_over(curves: Records) -> bool:
            now, is_there = curves.steps[-1], curves.scores[:, 0].mean(0) <= threshold
            if curves.work[..., -1].mean() >= self._work_limit(self.steps):
                return True
            if not is_there.any():
                return now >= patience or curves.losses[..., -1].max() == np.inf
            have_all = (curves.scores <= threshold).any(-1).all()
            horizon = _ALL_SEEDS_HORIZON * curves.steps[is_there.argmax()]
            return bool(have_all or now * RESOLUTION > horizon)

        curves = yield from self._advance(results, self.metrics, 0.7 * expected, is_over)
        trial = self._trial(point, "confirm", job, curves, 0)
        crossings = self._first_crossings(results)
        is_late = np.isinf(crossings[0])
        if trial.has_reached and is_late.any():
            horizon = min(_STRAGGLER_HORIZON * trial.steps, stops[-1])
            late = yield from self._run_late_seeds(results, is_late, horizon, terms)
            crossings[:, is_late] = self._first_crossings(late)
            extra = np.maximum(late.work - results.work[is_late], 0).sum()
            trial = dataclasses.replace(trial, work=trial.work + extra)
        self.files.finish(results, self._returns_model_state)
        return Confirmed(trial, results, crossings)

    def _run_late_seeds(
        self, results: JobResults, is_late: np.ndarray, horizon: float, terms: Any
    ) -> Pending[JobResults]:
        """Takes a copy of the late seeds on, each until the target or the step `horizon`."""
        job = dataclasses.replace(results.job, seeds=results.job.seeds[is_late])
        late = self.files.runs(job, self.metrics, ("late", terms), bool(results.params), True)
        if self.files.has_carry(results):
            StoredRuns.of(results, points_of(job)).hand_over(late, points_of(job), math.inf)
        record, last = job.stops.searchsorted([results.step.max(), horizon])
        while record < last and (is_going := np.isinf(self._first_crossings(late)[0])).any():
            record = min(record + 4, last)
            late.end[:] = np.where(is_going[:, None], job.stops[record], late.step)
            self.files.rewind(late)
            yield RunRequest(late, self.metrics)
        self.files.finish(late)
        return late

    def _first_crossings(self, results: JobResults) -> np.ndarray:
        """Each seed's step and its work when first at the target, or `inf` if it has not been."""
        stops = results.job.stops
        curves = self.scorer.curves(results, self.metrics, len(stops))
        is_there = (curves.scores[:, 0] <= self.scorer.threshold) & (stops <= results.step)
        first = is_there.argmax(-1)
        found = np.stack([stops[first], curves.work[np.arange(len(first)), 0, first]])
        return np.where(is_there.any(-1), found, np.inf)

    def _advance(
        self,
        results: JobResults,
        metrics: Metrics,
        first: float,
        is_over: Callable[[Records], bool],
    ) -> Pending[Records]:
        """Takes runs to the step `first`, and then from record to record until they are over."""
        stops = results.job.stops
        record = min(max(int(stops.searchsorted(first)), 1), len(stops) - 1)
        while True:
            results.end[:] = stops[record]
            self.files.rewind(results)
            yield RunRequest(results, metrics)
            curves = self.scorer.curves(results, metrics, record + 1)
            self.scorer.require_unmet(curves.scores[..., 0].mean())
            if record == len(stops) - 1 or is_over(curves):
                return curves
            record += 1

    def _crossing(self, curves: Records, index: int, hold: float = _HOLD) -> int:
        """The first record from which a point's mean is at the target to stay, or 0."""
        steps, mean = curves.steps, curves.scores[:, index].mean(0)
        if self.fits_schedule:
            return len(steps) - 1 if mean[-1] <= self.scorer.threshold else 0
        for record in np.flatnonzero(mean <= self.scorer.threshold):
            last = steps.searchsorted(min(steps[record] * hold, self.steps))
            if last < len(steps) and mean[record : last + 1].mean() <= self.scorer.threshold:
                return int(record)
        return 0

    def _trial(
        self,
        point: Point,
        stage: str,
        job: Job,
        curves: Records,
        index: int,
        limit: float = math.inf,
    ) -> Trial:
        """A point's trial. Its runs count up to the target, or up to a `limit` of work."""
        work, losses = curves.work[:, index].mean(0), curves.losses[:, index].mean(0)
        crossed = self._crossing(curves, index, 1 if stage == "confirm" else _HOLD)
        end = crossed or min(int(work.searchsorted(limit)), len(work) - 1)
        is_steady = stage == "race" and not crossed
        first = curves.steps.searchsorted(_TAIL[0] * curves.steps[end]) if is_steady else end
        tail = slice(first, end + 1)
        has_diverged = losses[-1] == np.inf
        return Trial(
            point,
            stage,
            int(curves.steps[end]),
            work=float(curves.work[:, index, -1].sum()),
            scores=curves.scores[:, index, tail].mean(-1),
            losses=(
                losses[0],
                losses[1 : end + 1].mean(),
                np.inf if has_diverged else losses[tail].mean(),
            ),
            crossing=work[crossed] if crossed and not has_diverged else math.inf,
            epsilon=self.scorer.epsilon,
            first_score=float(curves.scores[:, index, 0].mean()),
            first_seed=int(job.seeds[0]),
        )

    def _work_limit(self, steps: int) -> float:
        """The work at which a metered run of nominally so many steps ends."""
        if not self.sweep.is_metered:
            return math.inf
        rows = self.job.factory.sampler.rows_in
        return self.sweep.horizon.length * self.sweep.problem.n * rows(steps) / rows(self.steps)

    def _job_at(self, points: list[Point], steps: int) -> Job:
        """The job at `points`. Only a fitted schedule makes it depend on the runs' `steps`."""
        job = self._fitted_sweep(steps).jobs[0] if self.fits_schedule else self.job
        fixed = {name: values.repeat(len(points)) for name, values in job.points.items()}
        searched = dict(zip(self.ranges, np.transpose(points), strict=True))
        return dataclasses.replace(job, points=fixed | searched)

    def _fitted_sweep(self, steps: int) -> Sweep:
        if steps not in self._fitted:
            batch_size = self.sweep.batch_sizes.values[self.sweep.jobs.index(self.job)]
            self._fitted[steps] = with_length(self.sweep, batch_size, steps)
        return self._fitted[steps]

    def _fitted_identity(self, steps: int) -> provenance.Identity | None:
        """The files know the schedule only at the cap, so this tells them one fitted to `steps`."""
        if self.fits_schedule and self.files.store:
            return provenance.identities(self._fitted_sweep(steps))[0]
        return None

    @property
    def _returns_model_state(self) -> bool:
        """Whether the result needs the confirming runs' carry, which holds that state."""
        return self.sweep.given.keep_params and self.sweep.has_model_state

    def _confirming_job(self, point: Point, steps: int) -> Job:
        """If the runs are brief, they pad the races' tiles, which is quicker than compiling."""
        job, sweep = self._job_at([point], steps), self.sweep
        padding = Workload.of(sweep.problem.on_device(), job, 1).touched(WIDTH - 1)
        is_brief = padding * steps * len(job.seeds) <= _PADDING_PER_COMPILATION
        return (
            dataclasses.replace(job, template=self._template) if self.ranges and is_brief else job
        )

    @functools.cached_property
    def _template(self) -> Job:
        return dataclasses.replace(
            self._job_at([tuple(one.low for one in self.ranges.values())] * WIDTH, self.steps),
            seeds=np.arange(_TYPICAL_SEEDS, dtype=np.uint32),
            stops=np.linspace(0, self.steps, 5).astype(np.int64),
        )

    @functools.cached_property
    def _search_metrics(self) -> Metrics:
        """The training loss and the tuned metric alone."""
        wanted = "loss", self.scorer.engine_name
        return dataclasses.replace(
            self.metrics,
            names=tuple(name for name in self.metrics.names if name in wanted),
            functions=tuple(pair for pair in self.metrics.functions if pair[0] in wanted),
        )


def geometric_steps(first: float, last: float, ratio: float) -> np.ndarray:
    """Step 0, and then steps from `first` to `last` that grow by `ratio` at most, or else by 1."""
    steps = [0, max(int(min(first, last)), 1)]
    while steps[-1] < int(last):
        steps.append(min(max(int(steps[-1] * ratio), steps[-1] + 1), int(last)))
    return np.array(steps)


def _has_outliers(trial: Trial) -> bool:
    """Whether a few runs spoil the mean of all, as they do close to divergence."""
    low, high = np.quantile(trial.scores, [0.25, 0.75], method="nearest")
    return bool(
        high < math.inf and trial.score > high + 2 * (high - low) + trial.epsilon * abs(high)
    )
