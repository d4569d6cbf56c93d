"""What results are judged by: a metric, which way is better, and perhaps a target."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self, TypeAlias

import numpy as np

from sgdjax.results.comparisons import Results, checked_metric, named_results, tuned_for

#: A value of a metric, or one for each data set by name.
Target: TypeAlias = float | Mapping[str, float | None] | None
#: The attribute of a result that holds each metric's rounding floor.
FLOORS = {"suboptimality": "rounding_floor", "gradient_norm": "gradient_norm_floor"}
_NEVER_NEGATIVE = (*FLOORS, "squared_distance", "nonzeros", "noise_scale")


@dataclasses.dataclass(frozen=True)
class Goal:
    """The best final value of a metric or, given a target, the least work to reach that.

    Attributes:
        metric: Its name in a result.
        sign: 1 if less of it is better, and -1 if more is.
        target: For the mean over seeds.
        unit: What work is counted in.
    """

    metric: str
    sign: int
    target: Target = None
    unit: str = "passes"

    @classmethod
    def on(cls, metric: str, maximize: bool | None = None, target: Target = None) -> Self:
        """By default, a metric is maximised if its name ends in `accuracy`."""
        for value in target.values() if isinstance(target, Mapping) else [target]:
            is_real = isinstance(value, int | float | np.number) and not isinstance(value, bool)
            if value is not None and not (is_real and math.isfinite(value)):  # type: ignore[arg-type]
                raise ValueError(f"target must be a finite number, but got {value!r}.")
        is_maximized = metric.endswith("accuracy") if maximize is None else maximize
        return cls(metric, -1 if is_maximized else 1, target)

    @classmethod
    def of(
        cls,
        results: Results,
        metric: str | None = None,
        maximize: bool | None = None,
        target: Target = None,
    ) -> Self:
        """The goal that a user states. What is left out is what `sj.tune` tuned the results for."""
        found = named_results(results)
        metric = checked_metric(found, metric)
        maximize = tuned_for(found, metric, "maximize") if maximize is None else maximize
        if target is None:
            by_data = {one.data: [x for x in found if x.data == one.data] for one in found}
            tuned = {data: tuned_for(own, metric, "target") for data, own in by_data.items()}
            target = None if set(tuned.values()) == {None} else tuned
        is_timed = tuned_for(found, metric, "minimize") == "seconds"
        goal = cls.on(metric, maximize, target)
        return dataclasses.replace(goal, unit="seconds") if is_timed else goal

    def target_on(self, data: str) -> float | None:
        """The target for one data set."""
        target = self.target
        if isinstance(target, Mapping):
            by_name = {str(name): value for name, value in target.items()}
            if data not in by_name:
                raise ValueError(f"target is a dict by data set, but has no value for {data!r}.")
            target = by_name[data]
        return None if target is None else float(target)

    @property
    def final(self) -> Self:
        """The goal of the best final value."""
        return dataclasses.replace(self, target=None)

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value that the metric can have."""
        if is_share(self.metric):
            return 0, 1
        return 0 if self.metric in _NEVER_NEGATIVE else -math.inf, math.inf

    @property
    def worst(self) -> float:
        """The value of a run that has diverged."""
        return 0.0 if self.sign < 0 and Goal.on(self.metric).sign < 0 else self.sign * math.inf


def is_share(metric: str) -> bool:
    """Whether a metric is known to lie between 0 and 1. A user's own may be a percentage."""
    return metric in ("accuracy", "test_accuracy", "validation_accuracy")


def shown_and_tuned(
    results: Results, metric: str | None, tune_on: str | None, maximize: bool | None
) -> tuple[Goal, Goal]:
    """The goal in whose metric runs are shown, and the one that chooses their settings."""
    shown, tuned = Goal.of(results, metric, maximize), Goal.of(results, tune_on)
    return shown, shown if shown.metric == tuned.metric else tuned
