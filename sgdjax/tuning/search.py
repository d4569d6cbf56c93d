"""Which settings to try, at one batch size. This is plain NumPy, and knows nothing of the engine.

Every round is a race of a few candidates along a line, on seeds that they share:

1. Short runs on one seed find the scale of the step size, and longer ones follow its drift.
2. Each other setting is moved through its whole range, with the step size tuned at each value.
3. Races on more and more seeds close in on the best.
4. The winner's step size is lowered if it is close to one at which runs blew up. Just below that,
   rare runs do so too, and spoil the mean of thousands though a few dozen seeds look fine.

A caller may stop after the first race of step 3, which shows roughly how well the method can do.
If an outermost candidate wins, more are added on that side, until it is beaten or the range ends.
With a target, a noisy winner's time may be luck, so the smallest step size about as fast wins.

The methods are generators, which pass on whatever a race yields. So a caller can hold many
searches, and run their races side by side.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from sgdjax.sweeping.study import Pending
from sgdjax.tuning.ranges import ANY_STEP_SIZE, Range

Point: TypeAlias = tuple[float, ...]

#: Candidates in a race. All races have about this many, so that one compiled loop serves them.
WIDTH = 4
#: The decades of the step sizes that are tried first.
_FIRST_DECADES = -12, 3
#: Runs shorter than this say little about a step size.
_FEWEST_STEPS = 8
#: Spacings, in decades: of the races on one seed, and of the first on several.
_COARSE, FINE = 0.5, 0.2
#: A range other than the first is tried at each decade, and at so many values or more.
_FEWEST_VALUES = 5
#: A race for a target is given up at this multiple of the best length so far.
_PATIENCE = 2
#: Of the candidates within this factor of the least work to a target, the smallest step wins.
#: It is then lowered by so many decades.
_CLOSE, _CAUTION = 1.06, 0.05
#: In standard deviations of the winner's seeds: how much worse a run is that has blown up, and how
#: much of its score the winner gives up to keep `_CLEARANCE` decades below such a run.
_BLOWN_UP, _SACRIFICE = 10, 2
_CLEARANCE = 0.25


class Round(NamedTuple):
    """The terms of a race.

    Attributes:
        stage: "scout" for runs that only show where to look, and else "race".
        seeds: Which of the search's seeds to use.
        steps: How long the runs may last.
        expected: When the first of them is likely to reach the target, if there is one.
        spacing: The decades between candidates, which says how finely to time them.
    """

    stage: str
    seeds: range
    steps: int
    expected: float
    spacing: float


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """One candidate's runs in one race. In every score less is better, and `inf` means diverged.

    Attributes:
        point: A value for each range.
        stage: That of its round.
        steps: How long the runs lasted; to the target, if they reached it.
        work: The gradient evaluations that all of them spent.
        scores: The tuned metric at the end, for each seed.
        losses: The mean training loss at the start, on the way and at the end.
        crossing: The work of one run until the mean was at the target to stay, or `inf`.
        epsilon: The relative rounding error of a score.
        first_score: The mean score at the start.
        first_seed: Trials that have the same one ran on the same seeds.
    """

    point: Point
    stage: str
    steps: int
    work: float
    scores: np.ndarray
    losses: tuple[float, float, float]
    crossing: float = math.inf
    epsilon: float = 0.0
    first_score: float = math.nan
    first_seed: int = 0

    @property
    def score(self) -> float:
        return float(self.scores.mean())

    @property
    def has_reached(self) -> bool:
        return self.crossing < math.inf

    @property
    def has_diverged(self) -> bool:
        return self.losses[-1] == math.inf

    @property
    def gain(self) -> int:
        """1 if the loss fell by more than rounding, -1 if it rose, and 0 if it did neither."""
        start, _, end = map(float, self.losses)  # NumPy would warn of inf - inf.
        rounding = self.epsilon * abs(start)
        return int(end + rounding < start) - int(not end <= start + rounding)


#: Runs each point on the terms of a round, and returns a trial for each.
Race: TypeAlias = Callable[[list[Point], Round], Pending[list[Trial]]]


def best_of(trials: Sequence[Trial]) -> Trial:
    """The first to the target, or else the one that ends best.

    Ties, as at full accuracy or at the rounding floor, go by the training loss: at the end, and
    then on the way. Scouts go by that loss alone, since an accuracy can hide all progress.
    """
    keys: list[Callable[[Trial], float]] = [
        lambda trial: trial.crossing,
        lambda trial: trial.score if trial.stage != "scout" or trial.has_reached else 0,
        lambda trial: trial.losses[2],
        lambda trial: trial.losses[1],
    ]
    stable = [trial for trial in trials if not trial.has_diverged]
    tied = sorted(stable or trials, key=lambda trial: trial.point)
    for key in keys:
        least = min(map(key, tied))
        limit = least + tied[0].epsilon * abs(least) if math.isfinite(least) else least
        tied = [trial for trial in tied if key(trial) <= limit]
    return tied[(len(tied) - 1) // 2 if stable else 0]


def _is_exact(trial: Trial) -> bool:
    """Whether several seeds all gave the same score."""
    return len(trial.scores) > 1 and trial.scores.min() == trial.scores.max()


@dataclasses.dataclass(eq=False)
class RacingSearch:
    """The search for one method's settings at one batch size.

    Attributes:
        ranges: One for each setting. The first, usually the step size, is tuned most closely.
        race: Runs the candidates.
        steps: The length of a run, or its cap if there is a target.
        budget: The work to spend, in runs as long as the winner's. A very wide range, and
            following a best value past the end of a line, may overspend it.
        has_target: Whether races are for the least work to a target.
        trials: All so far.
        leader: The best trial once `run_roughly` is over.
        has_backed_off: Whether the winner's step size was lowered to keep clear of blow-ups.
    """

    ranges: Sequence[Range]
    race: Race
    steps: int
    budget: float
    has_target: bool = False
    trials: list[Trial] = dataclasses.field(default_factory=list)
    leader: Trial | None = None
    has_backed_off: bool = False
    _seeds_used: int = 1
    _rivals: Sequence[Trial] = ()

    def run(self) -> Pending[Trial]:
        """The winning point, with the trial that speaks for it."""
        best = self.leader or (yield from self.run_roughly())
        return (yield from self._close_in(best)) if self._rivals else best

    def run_roughly(self) -> Pending[Trial]:
        """The best point to within `FINE`, at about a third of the budget."""
        best = yield from self._scout()
        if best.gain > 0 or best.has_reached:
            directions = [np.eye(len(self.ranges))[0]]
            for index in range(1, len(self.ranges)):
                best, ridge = yield from self._profile(best, index)
                directions.append(ridge)
            best = yield from self._along(best, directions)
        self.leader = best
        return best

    def _scout(self) -> Pending[Trial]:
        """A ladder of very short runs, then a few candidates at each of several lengths."""
        lengths = self._scout_lengths()
        middle = np.array([sum(one.ends) / 2 for one in self.ranges])
        low, high = _FIRST_DECADES if self.ranges[0] is ANY_STEP_SIZE else self.ranges[0].ends
        count = min(WIDTH * math.ceil((high - low + 1) / WIDTH), 4 * WIDTH)
        middle[0] = (low + high) / 2
        ladder = Round("scout", range(1), lengths[0], 1, (high - low) / (count - 1))
        best = yield from self._line(middle, ladder, count=count)
        for steps in lengths[1:] or lengths:
            if best.has_reached:
                break
            stage = "scout" if steps < self.steps else "race"
            terms = Round(stage, range(1), steps, best.steps, _COARSE)
            if best.gain > 0:
                # The longer the run, the smaller its best step size.
                centre = self._position(best) - np.eye(len(middle))[0] * _COARSE / 2
                best = yield from self._line(centre, terms)
            else:
                # The first few batches can lead uphill at every step size.
                terms = terms._replace(spacing=ladder.spacing)
                best = yield from self._line(middle, terms, count=count)
        return best

    def _scout_lengths(self) -> list[int]:
        lengths, growth = [self.steps], 4 if self.has_target else 8
        while lengths[0] > _FEWEST_STEPS and (self.has_target or len(lengths) < 3):
            lengths.insert(0, max(lengths[0] // growth, _FEWEST_STEPS // 2))
        return lengths

    def _profile(self, best: Trial, index: int) -> Pending[tuple[Trial, np.ndarray]]:
        """Moves one setting through its whole range, and tunes the step size at each value.

        No value is skipped, since a flat or rising stretch says nothing of what lies beyond it.

        Returns:
            The best trial, and a stride from there along the ridge of good step sizes.
        """
        low, high = self.ranges[index].ends
        positions = np.linspace(low, high, max(round(high - low) + 1, _FEWEST_VALUES))
        seeds = self._new_seeds(1)
        winners: list[Trial] = []
        # From the best value outwards, so that each guess can follow the winners nearest to it.
        for position in sorted(positions, key=lambda x: abs(x - self._position(best)[index])):
            centre, _ = self._ridge_at(position, index, winners or [best])
            terms = self._round(best, seeds, _COARSE / 2)
            if winners and best.has_reached:
                terms = terms._replace(steps=best.steps)  # On this seed, no later one can win.
            winners.append((yield from self._line(centre, terms)))
            best = best_of(winners)
        _, direction = self._ridge_at(self._position(best)[index], index, winners)
        return best, direction * (positions[1] - positions[0]) / _COARSE

    def _ridge_at(
        self, position: float, index: int, winners: list[Trial]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Guesses the best point where setting `index` is at `position`, and the ridge's direction.

        Good settings often lie on a ridge, as where `rate / (1 - momentum)` is constant. The guess
        is on the line through the two nearest `winners`.
        """
        nearest, *others = sorted(
            map(self._position, winners), key=lambda known: abs(known[index] - position)
        )
        direction = np.eye(len(self.ranges))[index]
        if others:
            offset = others[0] - nearest
            # A steeper slope than that of 1 / (1 - momentum) comes from noise or another valley.
            direction[0] = np.clip(offset[0] / offset[index], -1, 1)
        elif self.ranges[index].scale == "complement":
            # Guess rate ∝ √(1 - β): momentum needs the exponent 1, and Adam 0.
            direction[0] = -0.5
        return nearest + (position - nearest[index]) * direction, direction

    def _along(self, best: Trial, directions: list[np.ndarray]) -> Pending[Trial]:
        """A race on two seeds in each direction, that of the step size last."""
        for direction in directions[::-1]:
            count = len(self.trials)
            best = yield from self._around(best, 2, FINE, direction)
        self._rivals = self.trials[count:]
        return best

    def _close_in(self, best: Trial) -> Pending[Trial]:
        """Finer races on more seeds. The last gets all of the budget that is left."""
        spacing = FINE / 2
        # Where the gaps dwarf the noise, a further halving is worth more than further seeds.
        others = [trial.score for trial in self._rivals if trial is not best]
        gap = min(others, default=math.inf) - best.score
        is_timed = self.has_target and best.has_reached
        if not is_timed and math.isfinite(gap) and gap > 4 * np.ptp(best.scores):
            best, spacing = (yield from self._around(best, 2, spacing)), spacing / 2
        # A race for a target goes on for a while after its winner is there.
        one_run = 1.25 * best.crossing if is_timed else best.work / len(best.scores)
        unit = best.crossing if is_timed else one_run
        left = self.budget * unit - sum(trial.work for trial in self.trials)
        seeds = max(int(left / (WIDTH * one_run)), 2)
        best = yield from self._around(best, seeds, spacing, extends=False)
        if best.score == math.inf:
            return best
        if _is_exact(best):
            # Without noise, an earlier race's winner is known as well as the last one's.
            return best_of([x for x in self.trials if x.steps == best.steps and _is_exact(x)])
        if not (self.has_target and best.has_reached):
            return self._clear_of_blow_ups(best)
        # A noisy winner may owe its time to a lucky dip. A slightly smaller step loses a few
        # percent, while one whose noise keeps the mean above the target never gets there.
        close = [x for x in self.trials[-WIDTH:] if x.crossing <= _CLOSE * best.crossing]
        position = self._position(min(close, key=lambda trial: trial.point, default=best))
        position[0] -= _CAUTION
        return dataclasses.replace(best, point=self._point(position))

    def _clear_of_blow_ups(self, best: Trial) -> Trial:
        """The winner, at a smaller step size if runs blew up at a slightly larger one.

        Just below such a step size, rare runs blow up too. They spoil the true mean, though a few
        dozen seeds miss them. The less the seeds differ, the sharper that edge and the less the
        step size is lowered.
        """
        deviation = best.scores.std(ddof=1)
        alike = [
            trial
            for trial in self.trials
            if (trial.stage, trial.steps, trial.point[1:]) == ("race", best.steps, best.point[1:])
        ]
        blown_up = [
            self._position(trial)[0]
            for trial in alike
            if trial.point > best.point and trial.scores.max() > best.score + _BLOWN_UP * deviation
        ]
        affordable = [
            self._position(trial)[0]
            for trial in alike
            if trial.score <= best.score + _SACRIFICE * deviation
        ]
        position = self._position(best)
        clear = min(blown_up, default=math.inf) - _CLEARANCE
        position[0] = np.clip(clear, min(affordable), position[0])
        self.has_backed_off = self._point(position) < best.point
        return dataclasses.replace(best, point=self._point(position))

    def _around(
        self,
        best: Trial,
        seeds: int,
        spacing: float,
        direction: np.ndarray | None = None,
        extends: bool = True,
    ) -> Pending[Trial]:
        """A race around `best` on new seeds. If a target proves further off, it is run longer."""
        terms = self._round(best, self._new_seeds(seeds), spacing)
        while True:
            best = yield from self._line(self._position(best), terms, direction, extends=extends)
            if best.has_reached or terms.steps == self.steps:
                return best
            terms = terms._replace(steps=min(4 * terms.steps, self.steps), expected=best.steps)

    def _line(
        self,
        centre: np.ndarray,
        terms: Round,
        direction: np.ndarray | None = None,
        count: int = WIDTH,
        extends: bool = True,
    ) -> Pending[Trial]:
        """Races evenly spaced candidates, and adds more for as long as an outermost one wins."""
        direction = np.eye(len(centre))[0] if direction is None else direction
        low, high = self.ranges[0].ends
        stride = min(terms.spacing, (high - low) / (count - 1)) * direction
        offsets, jump = np.arange(count) - (count - 1) / 2, 1
        tried: dict[Trial, float] = {}
        while True:
            points = {self._point(centre + offset * stride): offset for offset in offsets}
            new = [point for point in points if point not in {trial.point for trial in tried}]
            trials = (yield from self.race(new, terms)) if new else []
            self.trials += trials
            tried |= {trial: points[trial.point] for trial in trials}
            best, line = best_of([*tried]), sorted(tried, key=tried.__getitem__)
            side = (best is line[-1]) - (best is line[0])
            if count > WIDTH and best.gain == line[-1].gain == 0:
                side = 1  # Even the ladder's largest step changes nothing.
            elif terms.stage == "race" and self._has_overfitted(best, line[0]):
                side = -1
            if not (new and side and extends):
                return best
            # Where no run makes progress, the right scale may be far away.
            jump = 2 * jump if best.gain <= 0 else 1
            further = np.array([1, 2] if len(terms.seeds) == 1 else [1])
            offsets = tried[line[-1 if side > 0 else 0]] + side * jump * further
            if best.has_reached:
                terms = terms._replace(steps=best.steps, expected=best.steps)

    def _has_overfitted(self, best: Trial, smallest: Trial) -> bool:
        """Whether a scout on the same seed beat `best` with less training than any candidate had.

        A smaller step would train as little, so a better optimum lies that way.
        """
        return not best.has_reached and any(
            scout.score < best.score and scout.losses[-1] > smallest.losses[-1]
            for scout in self.trials
            if (scout.stage, scout.first_seed) == ("scout", best.first_seed) and scout.gain > 0
        )

    def _round(self, best: Trial, seeds: range, spacing: float) -> Round:
        steps = min(_PATIENCE * best.steps, self.steps) if best.has_reached else self.steps
        return Round("race", seeds, steps, best.steps, spacing)

    def _new_seeds(self, count: int) -> range:
        """Each round has its own, so that a lucky seed misleads only once."""
        self._seeds_used += count
        return range(self._seeds_used - count, self._seeds_used)

    def _position(self, trial: Trial) -> np.ndarray:
        return np.array([one.position(x) for one, x in zip(self.ranges, trial.point, strict=True)])

    def _point(self, position: np.ndarray) -> Point:
        return tuple(one.value(x) for one, x in zip(self.ranges, position.tolist(), strict=True))
