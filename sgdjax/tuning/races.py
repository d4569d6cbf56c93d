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
from sgdjax.results.curves import grouped
from sgdjax.sweeping import provenance
from sgdjax.sweeping.stored_runs import StoredRuns, points_of
from sgdjax.sweeping.study import Pending, RunRequest, to_the_end
from sgdjax.tuning.candidates import Candidates, SweepVariant
from sgdjax.tuning.lengths import LengthSearch, allowed_lengths, shortest_run
from sgdjax.tuning.race_files import RaceFiles
from sgdjax.tuning.scoring import Records, Scorer
from sgdjax.tuning.search import Point, RacingSearch, Round, Trial, best_of

#: With a target, confirming runs are measured each time that their step grows by this factor.
RESOLUTION = 1.05
# The search's seeds begin here, far from those that people pick.
_FIRST_SEED = 3_000_000_000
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
        variant: The sweep that they belong to, and their metrics.
        crossings: For each seed, its step and its work when first at the target; else `inf`.
            Under a fitted schedule they are those of the whole run, if the mean ends there.
    """

    trial: Trial
    results: JobResults
    variant: SweepVariant
    crossings: np.ndarray


@dataclasses.dataclass(eq=False)
class Tuner:
    """Tunes one job of a sweep.

    Attributes:
        candidates: Makes the jobs of one method at one batch size.
        scorer: Scores them for the goal.
        budget: As in `RacingSearch`.
        files: Gives runs, as far as a checkpoint has them.
        winner: Set by `run`.
        rejected: The trials of confirming runs that failed, or were longer than needed.
        seconds_per_step: Of the winner, if it has been timed.
    """

    candidates: Candidates
    scorer: Scorer
    budget: float
    files: RaceFiles
    winner: Confirmed = dataclasses.field(init=False)
    rejected: list[Trial] = dataclasses.field(default_factory=list)
    seconds_per_step: float = math.nan

    def __post_init__(self) -> None:
        own = self.candidates
        self.sweep, self.job, self.ranges = own.sweep, own.job, own.ranges
        self.fits_schedule, self.seeds = own.fits_schedule, own.job.seeds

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

    @functools.cached_property
    def _lengths(self) -> range:
        return allowed_lengths(self.sweep, self.steps)

    @property
    def is_done(self) -> bool:
        return hasattr(self, "winner")

    @property
    def runs_done(self) -> float:
        """Roughly, for the progress bar."""
        raced = sum(len(trial.scores) for trial in self.search.trials if trial.stage == "race")
        return self.budget + len(self.seeds) if self.is_done else min(raced, self.budget)

    @property
    def leader(self) -> Trial:
        """The best trial after `run_roughly`."""
        return self.search.leader or self.winner.trial

    def run_roughly(self) -> Pending[Any]:
        """Finds about how well the method can do. With nothing to search, that is all of `run`."""
        return self.search.run_roughly() if self.ranges else self.run()

    def run(self, few_seeds: int | None = None) -> Pending[None]:
        """Searches and confirms. A winner that fails on fresh seeds gives way to a smaller step.

        Given `few_seeds`, the rough search must do, and only so many seeds confirm it.
        """
        self.seeds, best = self.seeds[:few_seeds], self.search.leader
        if self.ranges and not few_seeds:
            best = yield from self.search.run()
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
        trials = []
        for alike in grouped(points, self.candidates.problem_settings).values():
            trials += yield from self._race_on_one_problem(alike, terms)
        return trials

    def _race_on_one_problem(self, points: list[Point], terms: Round) -> Pending[list[Trial]]:
        has_target = self.search.has_target
        variant = self.candidates.variant(points[0], terms.steps)
        enough = _FIRST_SEED + np.arange(terms.seeds.stop + len(self.job.seeds))
        job = dataclasses.replace(
            self.candidates.job_at(points, terms.steps),
            seeds=np.setdiff1d(enough, self.job.seeds)[terms.seeds].astype(np.uint32),
            stops=self._stops(terms, variant.job),
        )
        is_staged = has_target or self.sweep.is_metered
        request = self._request(variant, job, variant.search_metrics, repr(terms), False, is_staged)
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
        curves = yield from self._advance(request, first, is_over)
        self.files.finish(request.results)
        return [
            self._trial(point, terms.stage, job, curves, index, limit)
            for index, point in enumerate(points)
        ]

    def _stops(self, terms: Round, job: Job) -> np.ndarray:
        """The records of a race. They are few, since each is a pass over the data."""
        if self.search.has_target:
            ratio = 1 + min(terms.spacing, 1) / 2
            first = terms.expected / (1 if terms.stage == "scout" else 1.5)
            return geometric_steps(first, min(terms.steps * ratio * _HOLD, self.steps), ratio)
        if self.sweep.is_metered:
            return geometric_steps(terms.steps / 256, terms.steps, RESOLUTION)
        if self.scorer.stops_early and terms.stage == "race":
            return job.distinct_stops
        # A schedule or a growing batch changes the noise up to the end, so no tail is averaged.
        tail = [1] if self.job.factory.schedule is not None or self.sweep.grows else _TAIL
        shares = [0, 1] if terms.stage == "scout" else [0, 0.25, *tail]
        return np.unique(np.ceil(np.multiply(shares, terms.steps)).astype(np.int64))

    def _confirm(self, point: Point, steps: int) -> Pending[Confirmed]:
        """The runs that a sweep would make at `point`."""
        variant, job = self.candidates.variant(point, steps), self._confirming_job(point, steps)
        sweep, metrics = variant.sweep, variant.metrics
        kept = self.sweep.keeps_params, self.sweep.keeps_carry
        results = self._request(variant, job, metrics, None, *kept).results
        yield from to_the_end(sweep, results, metrics)
        self.files.finish(results, self._returns_model_state)
        # Metered runs each have their own end.
        records = job.stops.searchsorted(results.step)[..., None] * np.arange(3) // 2
        _, *arrays = self.scorer.curves(results, metrics, len(job.stops))
        curves = Records(
            job.stops[records[0, 0]], *(np.take_along_axis(x, records, -1) for x in arrays)
        )
        self.scorer.require_unmet(curves.scores[..., 0].mean())
        trial = self._trial(point, "confirm", job, curves, 0)
        ends = np.stack([results.step[:, 0], results.work[:, 0]])
        return Confirmed(trial, results, variant, np.where(trial.has_reached, ends, np.inf))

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
        variant, terms = self.candidates.variant(point, expected), (expected, patience)
        request = self._request(variant, job, variant.metrics, terms, self.sweep.keeps_params, True)
        results = request.results

        def is_over(curves: Records) -> bool:
            now, is_there = curves.steps[-1], curves.scores[:, 0].mean(0) <= threshold
            if curves.work[..., -1].mean() >= self._work_limit(self.steps):
                return True
            if not is_there.any():
                return now >= patience or curves.losses[..., -1].max() == np.inf
            have_all = (curves.scores <= threshold).any(-1).all()
            horizon = _ALL_SEEDS_HORIZON * curves.steps[is_there.argmax()]
            return bool(have_all or now * RESOLUTION > horizon)

        curves = yield from self._advance(request, 0.7 * expected, is_over)
        trial = self._trial(point, "confirm", job, curves, 0)
        crossings = self._first_crossings(request)
        is_late = np.isinf(crossings[0])
        if trial.has_reached and is_late.any():
            horizon = min(_STRAGGLER_HORIZON * trial.steps, stops[-1])
            late = yield from self._run_late_seeds(variant, results, is_late, horizon, terms)
            crossings[:, is_late] = self._first_crossings(late)
            extra = np.maximum(late.results.work - results.work[is_late], 0).sum()
            trial = dataclasses.replace(trial, work=trial.work + extra)
        self.files.finish(results, self._returns_model_state)
        return Confirmed(trial, results, variant, crossings)

    def _run_late_seeds(
        self,
        variant: SweepVariant,
        results: JobResults,
        is_late: np.ndarray,
        horizon: float,
        terms: Any,
    ) -> Pending[RunRequest]:
        """Takes a copy of the late seeds on, each until the target or the step `horizon`."""
        job = dataclasses.replace(results.job, seeds=results.job.seeds[is_late])
        keeps = bool(results.params), True
        _, late, _ = request = self._request(variant, job, variant.metrics, ("late", terms), *keeps)
        if self.files.has_carry(results):
            StoredRuns.of(results, points_of(job)).hand_over(late, points_of(job), math.inf)
        record, last = job.stops.searchsorted([results.step.max(), horizon])
        while record < last and (is_going := np.isinf(self._first_crossings(request)[0])).any():
            record = min(record + 4, last)
            late.end[:] = np.where(is_going[:, None], job.stops[record], late.step)
            self.files.rewind(late)
            yield request
        self.files.finish(late)
        return request

    def _first_crossings(self, request: RunRequest) -> np.ndarray:
        """Each seed's step and its work when first at the target, or `inf` if it has not been."""
        _, results, metrics = request
        stops = results.job.stops
        curves = self.scorer.curves(results, metrics, len(stops))
        is_there = (curves.scores[:, 0] <= self.scorer.threshold) & (stops <= results.step)
        first = is_there.argmax(-1)
        found = np.stack([stops[first], curves.work[np.arange(len(first)), 0, first]])
        return np.where(is_there.any(-1), found, np.inf)

    def _advance(
        self, request: RunRequest, first: float, is_over: Callable[[Records], bool]
    ) -> Pending[Records]:
        """Takes runs to the step `first`, and then from record to record until they are over."""
        _, results, metrics = request
        stops = results.job.stops
        record = min(max(int(stops.searchsorted(first)), 1), len(stops) - 1)
        while True:
            results.end[:] = stops[record]
            self.files.rewind(results)
            yield request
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

    def _request(
        self, variant: SweepVariant, job: Job, metrics: Metrics, terms: Any, *keeps: bool
    ) -> RunRequest:
        """A job's runs, as far as they are stored. `keeps` is for their parameters and carry."""
        is_own = self.files.store and variant.sweep is not self.sweep
        identity = provenance.identities(variant.sweep)[0] if is_own else None
        keep_params, keep_carry = keeps
        best_by = self.scorer.best_by(metrics)
        results = self.files.runs(job, metrics, terms, keep_params, keep_carry, identity, best_by)
        return RunRequest(variant.sweep.problem, results, metrics)

    @property
    def _returns_model_state(self) -> bool:
        """Whether the result needs the confirming runs' carry, which holds that state."""
        return self.sweep.given.keep_params and self.sweep.has_model_state

    def _confirming_job(self, point: Point, steps: int) -> Job:
        return dataclasses.replace(self.candidates.confirming_job(point, steps), seeds=self.seeds)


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
