"""Jobs, which say what to run, and their results so far."""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._arrays import best_so_far
from sgdjax._traces.fingerprints import fingerprint, is_repeatable, trace_fingerprint, traced
from sgdjax._traces.freshness import afresh, is_library_code, remembered, types_of
from sgdjax._traces.jaxprs import depends_on
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.step import Carry, State, is_key, key_of
from sgdjax.estimators import Estimator
from sgdjax.problems import Problem
from sgdjax.samplers import Batch, Sampler
from sgdjax.samplers.uniform import Cyclic, Full

#: The step of a run that has not even been initialised.
NOT_STARTED = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A run for every seed at every point. A point is one choice of the numeric settings.

    Attributes:
        factory: Builds the method at a point.
        points: For each numeric setting, such as the learning rate, its value at each point.
        seeds: Unsigned 32-bit seeds.
        stops: The step of each record, from 0 and never decreasing.
        shapes: The shapes and types of one run's carry.
        fingerprint: A hash of what the method computes, whatever the values in its arrays.
        template: A job of the same method whose tile shapes this one takes, so that the rounds of
            a search share one compiled loop whatever their seeds, points and lengths.
        repeats: For a template, about how many times its own work those rounds will take.
        has_other_sizes: Whether the method may run at other batch sizes too, and share a loop.
    """

    factory: MethodFactory
    points: dict[str, np.ndarray]
    seeds: np.ndarray
    stops: np.ndarray
    shapes: Carry
    fingerprint: str
    template: "Job | None" = None
    repeats: int = 1
    has_other_sizes: bool = False

    @property
    def point_count(self) -> int:
        return max(map(len, self.points.values()), default=1)

    @property
    def start_fingerprint(self) -> str:
        """The part of `fingerprint` that covers how a run starts."""
        return self.fingerprint.partition("-")[0]

    @property
    def any_point(self) -> dict[str, jax.ShapeDtypeStruct]:
        """A stand-in for a point, to trace with."""
        return _any_point(self.points)

    @functools.cached_property
    def distinct_stops(self) -> np.ndarray:
        return np.unique(self.stops)


def jobs_for(
    problem: Problem,
    seeds: np.ndarray,
    parts: Sequence[tuple[MethodFactory, dict[str, np.ndarray], np.ndarray]],
) -> list[Job]:
    """Traces the methods, and gives a job for each (factory, points, stops) in `parts`.

    `jit` knows a function by its identity, so it would miss a change in a variable that the
    function reads. A job's fingerprint comes from a fresh trace, and programs are kept under it.
    """
    problem = problem.on_device()
    traces: dict[Any, Any] = {}

    def trace(function: Any, factory: MethodFactory, *rest: Any) -> tuple[str, Any]:
        own = factory.sampler, factory.estimator, factory.schedule, factory.optimizer
        parts = *own, factory.builders, *dict(factory.fixed).values()
        key = function, *map(id, parts), types_of(rest)
        if key not in traces:
            traces[key] = traced(function, problem, factory, *rest)
        return traces[key]

    def job_of(factory: MethodFactory, points: dict[str, np.ndarray], stops: np.ndarray) -> Job:
        point, sampler = _any_point(points), factory.sampler
        # Only an estimator's `init` sees the sampler, so other traces serve all batch sizes.
        common = dataclasses.replace(factory, sampler=None)  # type: ignore[arg-type]
        has_init = type(factory.estimator).init is not Estimator.init
        start, shapes = trace(_start, factory if has_init else common, point)
        # A weak type would turn strong in the first step.
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)
        # A user's model or estimator may branch on the length of its batch.
        length = 7 if is_library_code((problem, factory.estimator)) else sampler.capacity
        rows = jax.ShapeDtypeStruct((length,), jnp.int32)
        update, _ = trace(_update, common, point, shapes, rows)
        draws = sampler.name if is_library_code(sampler) else trace_fingerprint(_draw, sampler)
        whole = f"{fingerprint([start, draws])}-{update}"
        return Job(factory, points, seeds, stops, shapes, whole, has_other_sizes=len(parts) > 1)

    with afresh((problem, [factory for factory, _, _ in parts])):
        return [job_of(*part) for part in parts]


def is_deterministic(problem: Problem, job: Job) -> bool:
    """Whether the trace of a start and a step shows that the seed changes nothing."""

    def first_step(key: jax.Array) -> Any:
        method = job.factory.method(problem, dict.fromkeys(job.points, jnp.ones(())))
        start = method.init(key)
        state, info = method.step(start)
        kept = [(Carry.of(x), method.eval_params(x)) for x in (start, state)]
        return kept, info.gradient_evaluations

    def is_free_of_the_key() -> bool:
        with afresh((problem, job.factory)):
            return not any(depends_on(first_step, key_of(0)))

    # Other samplers are random, so they need no trace.
    has_fixed_order = type(job.factory.sampler) in (Full, Cyclic)
    key = is_deterministic, job.fingerprint
    return (
        has_fixed_order and is_repeatable(job.fingerprint) and remembered(key, is_free_of_the_key)
    )


@dataclasses.dataclass(eq=False)
class JobResults:
    """How far a job's runs have come, on the host. Every array leads with (seed, point).

    Attributes:
        job: What is being run.
        step: The step that each run stands at. Its records up to there are final.
        end: The step that each run is to stop at: the last record, unless the caller lowers it.
            A run that has stopped short can go on later only if its `carry` is kept. One that
            ends at `NOT_STARTED` is left out.
        values: For each record, the metrics and then the work, in per-example gradients.
        work: The work done up to `step`.
        params: The leaves of `Method.eval_params` at `step`, if they are kept.
        carry: The leaves of the `Carry` at `step`, if they are kept. Random keys are their bits.
        best_by: For early stopping, a metric's place in `values`, and 1 if less of it is better or
            else -1. `params` is then the whole `Snapshot` at each run's best record so far.
        lock: Held while `step`, `work`, `params` and `carry` are read or written together.
    """

    job: Job
    step: np.ndarray
    end: np.ndarray
    values: np.ndarray
    work: np.ndarray
    params: list[np.ndarray]
    carry: list[np.ndarray]
    best_by: tuple[int, int] | None = None
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    @classmethod
    def blank(
        cls,
        job: Job,
        metric_count: int,
        *,
        keep_params: bool = False,
        keep_carry: bool = False,
        best_by: tuple[int, int] | None = None,
    ) -> "JobResults":
        """The results before any run has started."""
        runs = len(job.seeds), job.point_count
        kept = job.shapes.params, job.shapes.model_state if best_by else None

        def zeros(shapes: Any) -> list[np.ndarray]:
            return [np.zeros(leaf.shape, leaf.dtype) for leaf in stacked_shapes(shapes, *runs)]

        return cls(
            job,
            step=np.full(runs, NOT_STARTED, np.int64),
            end=np.full(runs, job.stops[-1], np.int64),
            values=np.zeros((*runs, len(job.stops), metric_count + 1)),
            work=np.zeros(runs),
            params=zeros(kept if keep_params else None),
            carry=zeros(job.shapes if keep_carry else None),
            best_by=best_by,
        )

    @property
    def arrays(self) -> list[np.ndarray]:
        """All that changes as the job runs."""
        return [self.step, self.values, self.work, *self.params, *self.carry]

    @property
    def first_seed(self) -> "JobResults":
        """A view of that seed's runs."""
        arrays = {name: getattr(self, name) for name in ("step", "end", "values", "work")}
        views = jax.tree.map(lambda x: x[:1], arrays | {"params": self.params, "carry": self.carry})
        job = dataclasses.replace(self.job, seeds=self.job.seeds[:1])
        return dataclasses.replace(self, job=job, **views)

    def record(self, runs: Any, steps: np.ndarray, values: np.ndarray) -> None:
        """Fills the records at consecutive `steps`, for the runs that an `np.ix_` index picks.

        The axes of `values` are (step, seed, point, value).
        """
        stops = self.job.stops
        records = slice(stops.searchsorted(steps[0]), stops.searchsorted(steps[-1], "right"))
        self.values[*runs, records] = np.moveaxis(values[steps.searchsorted(stops[records])], 0, 2)

    def best_records(self, runs: Any, step: int) -> np.ndarray:
        """By `best_by`, the best record up to `step` of the runs that an `np.ix_` index picks."""
        assert self.best_by
        (metric, sign), count = self.best_by, self.job.stops.searchsorted(step, "right")
        return best_so_far(sign * self.values[*runs, :count, metric])[..., -1]

    def save(self, runs: Any, step: Any, work: np.ndarray, leaves: list[np.ndarray]) -> None:
        """Notes where some runs stand. `leaves` are those of `params`, then those of `carry`."""
        with self.lock:
            self.step[runs], self.work[runs] = step, work
            for kept, leaf in zip([*self.params, *self.carry], leaves, strict=True):
                kept[runs] = leaf


def stacked_shapes(shapes: Any, *leading: int) -> list[jax.ShapeDtypeStruct]:
    """The leaves of `shapes` as the host holds them: with more axes in front, and keys as bits."""
    leaves = (
        jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
        for leaf in jax.tree.leaves(shapes)
    )
    return [jax.ShapeDtypeStruct((*leading, *leaf.shape), leaf.dtype) for leaf in leaves]


def _any_point(points: dict[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
    return dict.fromkeys(points, jax.ShapeDtypeStruct((), jnp.result_type(float)))


def _start(problem: Problem, factory: MethodFactory, point: dict[str, Any]) -> Carry:
    return Carry.of(factory.method(problem, point).init(key_of(0)))


def _update(
    problem: Problem, factory: MethodFactory, point: dict[str, Any], carry: Carry, rows: jax.Array
) -> Any:
    method, state = factory.method(problem, point), State(*carry, key_of(0), jnp.int32(0))
    estimate = method.gradient(state, Batch(rows, jnp.ones(len(rows))))
    state = method.apply(state, estimate)
    return Carry.of(state), method.eval_params(state), estimate.extra_gradients


def _draw(sampler: Sampler) -> Any:
    batch = sampler.draw(key_of(0), jnp.int32(0))
    return batch, sampler.count(batch)
