"""How the engine's records of a candidate become its scores, in which less is always better."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgdjax._arrays import best_so_far
from sgdjax._text import in_words, printable
from sgdjax.engine.jobs import JobResults
from sgdjax.engine.metrics import Metrics
from sgdjax.results.goals import Goal
from sgdjax.sweeping.labelling import FLOOR_IN_ULPS
from sgdjax.tuning.search import Trial

# A target this many times the rounding floor is blurred by 5%.
_FLOORS_TO_TARGET = 20
# A problem is solved once this share of its starting error is left.
_SOLVED = 1e-6
# So many trials decide which way a metric goes. The first are too short to have overfitted.
_TRIALS_FOR_DIRECTION = 8
_ASK_FOR_DIRECTION = "Pass maximize=True if more of it is better, or maximize=False if less is."


class Records(NamedTuple):
    """Some runs so far, by seed, point and record. A diverged run has the value `inf`.

    Attributes:
        steps: By record alone.
        scores: The tuned metric, negated if more of it is better.
        losses: The training loss.
        work: Gradient evaluations.
    """

    steps: np.ndarray
    scores: np.ndarray
    losses: np.ndarray
    work: np.ndarray


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Scores runs for a goal.

    Attributes:
        goal: What is tuned for. Its target is one number, or None.
        offset: What the metric is measured from: the optimal loss for suboptimality, and else 0.
        dtype: The float of the runs.
        is_sign_assumed: Whether the metric is the user's own, and came without `maximize`.
        stops_early: Whether a run's score is that of its best record so far.
    """

    goal: Goal
    offset: float
    dtype: str
    is_sign_assumed: bool = False
    stops_early: bool = False

    @property
    def target(self) -> float | None:
        return self.goal.target_on("")

    @property
    def engine_name(self) -> str:
        return "loss" if self.goal.metric == "suboptimality" else self.goal.metric

    @property
    def epsilon(self) -> float:
        """The relative rounding error of a score."""
        return FLOOR_IN_ULPS * float(np.finfo(self.dtype).eps)

    @property
    def floor(self) -> float:
        """The least value that the metric can show."""
        return self.epsilon * abs(self.offset) if self.goal.metric == "suboptimality" else -math.inf

    @property
    def threshold(self) -> float:
        """The target as a score. One below the floor could be met by rounding alone."""
        if self.target is None or self.target < self.floor:
            return -math.inf
        return self.goal.sign * (self.target + self.offset)

    @property
    def needs_float64(self) -> bool:
        """Whether rounding in float32 would blur the target, and in float64 would not."""
        narrow, wide = (dataclasses.replace(self, dtype=x).floor for x in ("float32", "float64"))
        return self.target is not None and wide <= self.target < _FLOORS_TO_TARGET * narrow

    def solved_below(self, first_score: float) -> float:
        """The error at which runs that start at this score have solved the problem; or `-inf`."""
        has_error = self.goal.metric == "suboptimality" and math.isfinite(first_score)
        if not has_error or self.target is not None:
            return -math.inf
        level = _SOLVED * self.value(first_score)
        # A mean just above the floor is rounding noise, so the level may have to rise a little.
        return float(f"{np.clip(2 * self.floor, level, 10 * level):.2g}")

    def is_solved(self, trial: Trial) -> bool:
        return self.value(trial.score) <= self.solved_below(trial.first_score)

    def best_by(self, metrics: Metrics) -> tuple[int, int] | None:
        """`JobResults.best_by`, for runs that are measured by `metrics`."""
        place = metrics.all_names.index(self.engine_name)
        return (place, self.goal.sign) if self.stops_early else None

    def value(self, score: float) -> float:
        """A score as a value of the metric."""
        return max(self.goal.sign * score - self.offset, self.floor)

    def require_unmet(self, start: float) -> None:
        """Refuses a target that the score at the start already meets."""
        if start <= self.threshold:
            advice = f" {_ASK_FOR_DIRECTION}" if self.is_sign_assumed else ""
            raise ValueError(
                f"The runs start at {in_words(self.goal.metric)} {self.value(start):.4g}, which "
                f"already meets the target of {self.target:g}. Choose a harder one.{advice}"
            )

    def require_direction(self, trials: Sequence[Trial]) -> None:
        """Refuses an assumed sign under which most runs that lower the loss score worse."""
        telling = [x for x in trials if x.gain > 0 and x.first_score != x.score < math.inf]
        are_worse = [x.score > x.first_score for x in telling[:_TRIALS_FOR_DIRECTION]]
        if self.is_sign_assumed and sum(are_worse) > 2 / 3 * len(are_worse):
            moves = "rises" if self.goal.sign > 0 else "falls"
            raise ValueError(
                f"The metric {printable(self.goal.metric)} {moves} as "
                f"the training loss falls. {_ASK_FOR_DIRECTION}"
            )

    def curves(self, results: JobResults, metrics: Metrics, count: int) -> Records:
        """The first `count` records of runs that were measured by `metrics`."""
        values = np.moveaxis(results.values[:, :, :count], -1, 0)
        losses, scores = (values[metrics.all_names.index(x)] for x in ("loss", self.engine_name))
        is_lost = np.logical_or.accumulate((values[0] == 0) | ~np.isfinite(losses), axis=-1)
        scores = np.where(is_lost | ~np.isfinite(scores), np.inf, self.goal.sign * scores)
        if self.stops_early:
            scores = np.where(is_lost, np.inf, np.take_along_axis(scores, best_so_far(scores), -1))
        steps = results.job.stops[:count]
        return Records(steps, scores, np.where(is_lost, np.inf, losses), values[-1])
