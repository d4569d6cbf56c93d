"""Which settings to try, at one batch size. This is plain NumPy, and knows nothing of the engine.

Every round is a race of a few candidates along a line, on seeds that they share:

1. Short runs on one seed find the scale of the step size, and longer ones follow its drift.
2. Each other setting is moved in turn, with the step size tuned again at each of its values.
3. Races on more and more seeds close in on the best.

The methods are generators, which pass on whatever a race yields. So a caller can hold many
searches, and run their races side by side.
"""

import dataclasses
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from sgdjax.tuning.ranges import ANY_STEP_SIZE, Range

_Result = TypeVar("_Result")
Pending: TypeAlias = Generator[Any, None, _Result]
Point: TypeAlias = tuple[float, ...]

#: Candidates in a race. All races have about this many, so that one compiled loop serves them.
WIDTH = 4
#: The decades of the step sizes that are tried first.
_FIRST_DECADES = -12, 3
#: Runs shorter than this say little about a step size.
_FEWEST_STEPS = 8
#: Spacings, in decades: of the races on one seed, and of the first on several.
_COARSE, _FINE = 0.5, 0.2
#: A race for a target is given up at this multiple of the best length so far.
_PATIENCE = 2
#: Of the candidates within this factor of the least work to a target, the smallest step wins.
#: It is then lowered by so many decades.
_CLOSE, _CAUTION = 1.06, 0.05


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
    """

    point: Point
    stage: str
    steps: int
    work: float
    scores: np.ndarray
    losses: tuple[float, float, float]
    crossing: float = math.inf
    epsilon: float = 0.0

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
        start, _, end = self.losses
        rounding = self.epsilon * abs(start)
        return int(end < start - rounding) - int(not end <= start + rounding)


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


@dataclasses.dataclass(eq=False)
class RacingSearch:
    """The search for one method's settings at one batch size.

    Attributes:
        ranges: One for each setting. The first, usually the step size, is tuned most closely.
        race: Runs the candidates.
        steps: The length of a run, or its cap if there is a target.
        budget: The work to spend, in runs as long as the winner's. Only following a best value
            past the end of a line may overspend it.
        has_target: Whether races are for the least work to a target.
        trials: All so far.
    """

    ranges: Sequence[Range]
    race: Race
    steps: int
    budget: float
    has_target: bool = False
    trials: list[Trial] = dataclasses.field(default_factory=list)
    _seeds_used: int = 1

    def run(self) -> Pending[Trial]:
        """The winning point, with the trial that speaks for it."""
        best = yield from self._scout()
        if best.gain <= 0 and not best.has_reached:
            return best
        directions = [np.eye(len(self.ranges))[0]]
        for index in range(1, len(self.ranges)):
            best, ridge = yield from self._profile(best, index)
            directions.append(ridge)
        return (yield from self._close_in(best, directions))

    def _scout(self) -> Pending[Trial]:
        """A ladder of very short runs, then a few candidates at each of several lengths."""
        lengths, growth = [self.steps], 4 if self.has_target else 8
        while lengths[0] > _FEWEST_STEPS and (self.has_target or len(lengths) < 3):
            lengths.insert(0, max(lengths[0] // growth, _FEWEST_STEPS // 2))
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

    def _profile(self, best: Trial, index: int) -> Pending[tuple[Trial, np.ndarray]]:
        """Moves one setting. Good values often lie on a ridge, as `rate / (1 - momentum)` does.

        Returns:
            The best trial, and a stride along the ridge there.
        """
        low, high = self.ranges[index].ends
        places, seeds = np.linspace(low, high, 5), self._new_seeds(1)
        found: dict[int, Trial] = {}

        def ridge_near(place: int) -> tuple[np.ndarray, np.ndarray]:
            """A point on the ridge and its direction, from the two nearest that are known."""
            nearest = sorted(found, key=lambda other: abs(other - place))[:2]
            known = [self._position(found[other]) for other in nearest] or [self._position(best)]
            direction = np.eye(len(self.ranges))[index]
            if len(known) == 2:
                direction[0] = (known[1][0] - known[0][0]) / -np.subtract(*places[nearest])
            elif self.ranges[index].scale == "complement":
                # Halfway between what a momentum needs, and what a decay such as Adam's does.
                direction[0] = -0.5
            return known[0] + (places[place] - known[0][index]) * direction, direction

        # From the middle of the range, outwards for as long as that helps.
        leader = 2
        while untried := {leader - 1, leader, leader + 1}.intersection(range(5)) - found.keys():
            place = leader if leader in untried else min(untried)
            terms = self._round(found.get(leader, best), seeds, _COARSE / 2)
            found[place] = yield from self._line(ridge_near(place)[0], terms)
            leader = {trial: key for key, trial in found.items()}[best_of([*found.values()])]
        return found[leader], ridge_near(leader)[1] * (places[1] - places[0]) / _COARSE

    def _close_in(self, best: Trial, directions: list[np.ndarray]) -> Pending[Trial]:
        """Finer races on more seeds. The last gets all of the budget that is left."""
        for direction in directions[::-1]:
            count = len(self.trials)
            best = yield from self._around(best, 2, _FINE, direction)
        spacing = _FINE / 2
        # Where the gaps dwarf the noise, a further halving is worth more than further seeds.
        others = [trial.score for trial in self.trials[count:] if trial is not best]
        gap = min(others, default=math.inf) - best.score
        if not best.has_reached and math.isfinite(gap) and gap > 4 * np.ptp(best.scores):
            best, spacing = (yield from self._around(best, 2, spacing)), spacing / 2
        # A race for a target goes on for a while after its winner is there.
        one_run = 1.25 * best.crossing if best.has_reached else best.work / len(best.scores)
        unit = best.crossing if best.has_reached else one_run
        left = self.budget * unit - sum(trial.work for trial in self.trials)
        seeds = max(int(left / (WIDTH * one_run)), 2)
        best = yield from self._around(best, seeds, spacing, extends=False)
        if not (best.has_reached and np.ptp(best.scores) > 0):
            return best
        # A noisy winner may owe its time to a lucky dip. A slightly smaller step loses a few
        # percent, while one whose noise keeps the mean above the target never gets there.
        close = [x for x in self.trials[-WIDTH:] if x.crossing <= _CLOSE * best.crossing]
        position = self._position(min(close, key=lambda trial: trial.point, default=best))
        return dataclasses.replace(best, point=self._point(position - directions[0] * _CAUTION))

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
            if not (new and side and extends):
                return best
            # Where no run makes progress, the right scale may be far away.
            jump = 2 * jump if best.gain <= 0 else 1
            further = np.array([1, 2] if len(terms.seeds) == 1 else [1])
            offsets = tried[line[-1 if side > 0 else 0]] + side * jump * further
            if best.has_reached:
                terms = terms._replace(steps=best.steps, expected=best.steps)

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
