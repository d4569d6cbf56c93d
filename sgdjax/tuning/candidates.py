"""Turns the points of a search into the engine's jobs, at one batch size.

Most settings are numbers in one compiled loop. A problem's own setting, or a schedule that is
fitted to a length, needs a *variant* of the sweep instead.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sgdjax.engine.jobs import Job
from sgdjax.engine.metrics import Metrics
from sgdjax.engine.workload import Workload
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.measuring import Optimum
from sgdjax.tuning.lengths import with_length
from sgdjax.tuning.ranges import Range
from sgdjax.tuning.search import WIDTH, Point

# The number of seeds that the search's loop is shaped for, and how many such races it will run.
_TYPICAL_SEEDS, _REPEATS = 4, 6
# Touching this many numbers takes about as long as compiling a loop.
_PADDING_PER_COMPILATION = 2e9
# Each variant may hold a copy of the data.
_VARIANTS_KEPT = 2


class SweepVariant(NamedTuple):
    """A sweep, its job at the batch size, and what confirming runs and races record."""

    sweep: Sweep
    job: Job
    metrics: Metrics
    search_metrics: Metrics


@dataclasses.dataclass(eq=False)
class Candidates:
    """See the module.

    Attributes:
        sweep: The method, with stand-ins for the settings that are searched.
        job: That of the batch size.
        ranges: The searched settings, by name.
        optimum: What runs are measured against.
        metric: The one that is tuned for, as the engine calls it.
        fits_schedule: Whether each run's schedule is shaped to its own length.
    """

    sweep: Sweep
    job: Job
    ranges: dict[str, Range]
    optimum: Optimum
    metric: str
    fits_schedule: bool

    @property
    def batch_size(self) -> Any:
        """As it was given."""
        return self.sweep.batch_sizes.values[self.sweep.jobs.index(self.job)]

    def problem_settings(self, point: Point) -> tuple[tuple[str, float], ...]:
        """The part of a point that builds the problem. Only points that share it run together."""
        named = zip(self.ranges, point, strict=True)
        return tuple((name, x) for name, x in named if name in self.sweep.problem_settings)

    def variant(self, point: Point, steps: int) -> SweepVariant:
        return self._variants(self.problem_settings(point), steps if self.fits_schedule else None)

    def job_at(self, points: list[Point], steps: int) -> Job:
        """The job of a race, in the shape that all races share."""
        job = self._at(self.variant(points[0], steps).job, points)
        return dataclasses.replace(job, template=self._template)

    def confirming_job(self, point: Point, steps: int) -> Job:
        """If the runs are brief, they pad the races' tiles, which is quicker than compiling."""
        sweep, job, *_ = self.variant(point, steps)
        job = self._at(job, [point])
        padding = Workload.of(sweep.problem.on_device(), job, 1).touched(WIDTH - 1)
        is_brief = padding * steps * len(job.seeds) <= _PADDING_PER_COMPILATION
        return self.job_at([point], steps) if self.ranges and is_brief else job

    def _at(self, job: Job, points: list[Point]) -> Job:
        fixed = {name: values.repeat(len(points)) for name, values in job.points.items()}
        searched = dict(zip(self.ranges, np.transpose(points), strict=True))
        own = {name: x for name, x in searched.items() if name not in self.sweep.problem_settings}
        return dataclasses.replace(job, points=fixed | own)

    @functools.cached_property
    def _template(self) -> Job:
        steps = int(self.job.stops[-1])
        job = self._variants((), steps).job if self.fits_schedule else self.job
        job = self._at(job, [tuple(one.low for one in self.ranges.values())] * WIDTH)
        return dataclasses.replace(
            job,
            seeds=np.arange(_TYPICAL_SEEDS, dtype=np.uint32),
            stops=np.linspace(0, steps, 5).astype(np.int64),
            repeats=_REPEATS,
            has_other_sizes=True,
        )

    @functools.cached_property
    def _variants(self) -> Callable[[Any, int | None], SweepVariant]:
        has_problems = bool(self.ranges.keys() & self.sweep.problem_settings.keys())
        return functools.lru_cache(_VARIANTS_KEPT if has_problems else None)(self._new_variant)

    def _new_variant(
        self, settings: tuple[tuple[str, float], ...], steps: int | None
    ) -> SweepVariant:
        sweep = self.sweep
        if settings:
            given = sweep.given.hyperparameters | dict(settings)
            sweep = sweep.changed(batch_size=self.batch_size, hyperparameters=given)
            if sweep.problem.n != self.sweep.problem.n or sweep.jobs[0].shapes != self.job.shapes:
                raise ValueError(
                    f"The size of the model or of its data changes with {settings[0][0]}, so "
                    "that cannot be a range. sj.sweep takes a list of its values."
                )
        if steps is not None:
            sweep = with_length(sweep, self.batch_size, steps)
        job = self.job if sweep is self.sweep else sweep.jobs[0]
        return SweepVariant(sweep, job, *(self._metrics_of(sweep) if settings else self._metrics))

    @functools.cached_property
    def _metrics(self) -> tuple[Metrics, Metrics]:
        return self._metrics_of(self.sweep)

    def _metrics_of(self, sweep: Sweep) -> tuple[Metrics, Metrics]:
        """All of them; and the training loss and the tuned metric alone."""
        metrics = sweep.request.given(self.optimum).for_engine(sweep.problem, self.optimum)
        wanted = "loss", self.metric
        return metrics, dataclasses.replace(
            metrics,
            names=tuple(name for name in metrics.names if name in wanted),
            functions=tuple(pair for pair in metrics.functions if pair[0] in wanted),
        )
