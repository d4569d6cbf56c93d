"""What is tuned for, and how the engine's records of a candidate become its scores."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from sgdjax.engine.jobs import JobResults
from sgdjax.engine.metrics import Metrics


class Curves(NamedTuple):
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
class Goal:
    """What candidates are judged by.

    Attributes:
        metric: Its name in a result.
        sign: 1 if less of it is better, and -1 if more is.
        target: The value to reach, or None.
        offset: What the metric is measured from: the optimal loss for suboptimality, and else 0.
    """

    metric: str
    sign: int
    target: float | None
    offset: float = 0.0

    @property
    def engine_name(self) -> str:
        return "loss" if self.metric == "suboptimality" else self.metric

    @property
    def threshold(self) -> float:
        """The target as a score."""
        return -math.inf if self.target is None else self.sign * (self.target + self.offset)

    def value(self, score: float) -> float:
        """A score as a value of the metric."""
        return self.sign * score - self.offset

    def curves(self, results: JobResults, metrics: Metrics, count: int) -> Curves:
        """The first `count` records of runs that were measured by `metrics`."""
        values = np.moveaxis(results.values[:, :, :count], -1, 0)
        losses, scores = (values[metrics.all_names.index(x)] for x in ("loss", self.engine_name))
        is_lost = np.logical_or.accumulate((values[0] == 0) | ~np.isfinite(losses), axis=-1)
        scores = np.where(is_lost | ~np.isfinite(scores), np.inf, self.sign * scores)
        steps = results.job.stops[:count]
        return Curves(steps, scores, np.where(is_lost, np.inf, losses), values[-1])
