"""Tests whether stored runs came from a method, by running some of them again.

Another machine or version of JAX rounds differently, and in a chaotic run that difference grows
until the paths part. So each replayed run has a twin, whose parameters are nudged now and then by
far more than a rounding error. Rounding cannot move a run much further than its twin has moved.
Another method can, and does so while the twin is still close.

First, the metrics are measured again at the stored parameters. That catches other data, another
penalty and other metrics, even in a chaotic run.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from sgdjax._precision import full_precision
from sgdjax.engine import dispatch
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job, JobResults
from sgdjax.engine.metric_tiling import MetricTiling
from sgdjax.engine.metrics import Metrics, Snapshot, measure_group
from sgdjax.engine.step import key_of, typed_like
from sgdjax.problems import Problem
from sgdjax.sweeping.measuring import Optimum
from sgdjax.sweeping.stored_runs import StoredRuns

# A majority decides, since rounding can put one run on the other side of a kink in the loss.
_SEEDS = 3
#: The relative size of a nudge: about a hundred rounding errors of float32.
_NUDGE = 1e-5
#: A stored run may be this many times as far from the replay as the twin has been.
_MARGIN = 10
#: Paths whose relative difference is below this always agree.
_CLOSE = 1e-4
#: Once the relative difference allowed exceeds this, agreement says little about the method.
_LOOSE = 1e-2
#: The rounding errors allowed when a metric is measured again at the same parameters.
_MEASURING_ULPS = 16
#: Values beyond this, and NaN, all count as one: the run has diverged.
_DIVERGED = 1e15


class ReplayOutcome(NamedTuple):
    """What a replay showed.

    Attributes:
        difference: What the stored runs have that the replay does not, or "" if they agree.
        is_conclusive: False if the runs turn chaotic too early for agreement to mean much.
    """

    difference: str
    is_conclusive: bool = True


def replay(
    problem: Problem, metrics: Metrics, job: Job, stored: StoredRuns, devices: Devices
) -> ReplayOutcome:
    """Compares the furthest stored runs with those of `job`, which must have the same points."""
    end = stored.step.max()
    columns = np.flatnonzero(stored.step[stored.step.max(axis=1).argmax()] == end)
    rows = np.flatnonzero((stored.step[:, columns] == end).all(axis=1))[:_SEEDS]
    runs, count = np.ix_(rows, columns), stored.stops.searchsorted(end, "right")
    job = dataclasses.replace(
        job,
        points={name: values[columns] for name, values in job.points.items()},
        seeds=np.tile(stored.seeds[rows], 2),
        stops=np.append(stored.stops[:count], end),
    )
    both = JobResults.blank(job, len(metrics.all_names), keep_params=True, keep_carry=True)
    leaves = [leaf[runs] for leaf in stored.leaves_like(both) or ()]
    values = _bounded(stored.values[runs][:, :, :count])

    if leaves and stored.stops[count - 1] == end:
        params, carry = leaves[: len(both.params)], leaves[len(both.params) :]
        if name := _first_mismatched_metric(problem, metrics, job, params, carry, values):
            return ReplayOutcome(
                f"its {name} is not what this sweep measures at the same parameters"
            )
    _run_with_twins(problem, metrics, both, devices)
    size = len(jax.tree.leaves(job.shapes.params))
    names = (*metrics.all_names, "work")
    ends = _flat(leaves[:size]) if leaves else None
    return _compared(names, values, ends, both.values, _flat(both.params[:size]))


def is_own_optimum(problem: Problem, optimum: Optimum) -> bool:
    """Whether a stored optimum has the loss that was stored with it."""
    if optimum.params is None:
        return True
    problem = problem.on_device()
    start, state = problem.initial(key_of(0))
    first, least = (float(problem.loss(params, state)) for params in (start, optimum.params))
    return abs(least - optimum.loss) <= _CLOSE * (abs(first) + abs(least)) + _CLOSE**2


def _first_mismatched_metric(
    problem: Problem,
    metrics: Metrics,
    job: Job,
    params: list[np.ndarray],
    carry: list[np.ndarray],
    values: np.ndarray,
) -> str | None:
    """A metric whose last record is not its value at the stored parameters.

    Chaos has no part in this test, so it finds even a slight change in the data or the regulariser.
    """
    shapes, structure = jax.tree.flatten(job.shapes)
    state = jax.tree.unflatten(structure, map(typed_like, shapes, carry)).model_state
    shapes, structure = jax.tree.flatten(job.shapes.params)

    @jax.jit
    def measure(problem: Problem, metrics: Metrics, snapshots: Snapshot) -> jax.Array:
        tiling = MetricTiling(rows=256, group=None)
        with full_precision():
            return jax.lax.map(lambda one: measure_group(problem, metrics, one, tiling), snapshots)

    params, random = params[: len(shapes)], np.random.default_rng(0)
    again, twin = (
        measure(
            problem.on_device(), metrics, Snapshot(jax.tree.unflatten(structure, leaves), state)
        )
        for leaves in (params, [_nudged(leaf, random) for leaf in params])
    )
    rounding = _MEASURING_ULPS * np.finfo(again.dtype).eps * _scale(values)[:, :, -1, :-1]
    again, twin, last = _bounded(again), _bounded(twin), values[:, :, -1, :-1]
    is_off = abs(last - again) > rounding + _MARGIN * abs(twin - again)
    is_wrong = 2 * is_off.sum(axis=(0, 1)) > (abs(last) < _DIVERGED).sum(axis=(0, 1))
    return next((name for name, x in zip(metrics.all_names, is_wrong, strict=True) if x), None)


def _run_with_twins(problem: Problem, metrics: Metrics, both: JobResults, devices: Devices) -> None:
    """Runs a job to its end. The second half of its seeds are the twins of the first."""
    end, half, random = both.job.stops[-1], len(both.job.seeds) // 2, np.random.default_rng(0)
    for step in np.unique(np.r_[np.geomspace(1, end, 8), np.linspace(1, end, 8), end].astype(int)):
        for leaf in both.carry[: len(jax.tree.leaves(both.job.shapes.params))]:
            leaf[half:] = _nudged(leaf[half:], random)
        both.end[:] = step
        for _ in dispatch.run(problem, {both: metrics}, devices):
            pass


def _compared(
    names: tuple[str, ...],
    values: np.ndarray,
    params: np.ndarray | None,
    new_values: np.ndarray,
    new_params: np.ndarray,
) -> ReplayOutcome:
    """The verdict on stored runs, given their replays and then the twins along the first axis."""
    again, twin = np.split(_bounded(new_values[:, :, :-1]), 2)
    scale = _scale(values) + _scale(again) + np.finfo(float).tiny
    # Each of these is a relative difference by seed, point, record and name.
    off, drift = abs(values - again) / scale, np.maximum.accumulate(abs(twin - again) / scale, 2)
    is_off = off > _CLOSE + _MARGIN * drift

    again, twin = np.split(new_params, 2)
    size = np.linalg.norm(again, axis=-1) + np.finfo(float).eps
    ends = again if params is None else params, twin
    end_off, end_drift = (np.linalg.norm(x - again, axis=-1) / size for x in ends)
    # Rounding can flip a metric such as accuracy at a record or two, but not a smooth one.
    smooth = [index for index, name in enumerate(names) if name in ("loss", "squared_distance")]
    departs = is_off[..., smooth].any(axis=(2, 3)) | (end_off > _CLOSE + _MARGIN * end_drift)
    if _most(departs).any():
        return ReplayOutcome("its runs take another path than this sweep's")
    for name, is_wrong in zip(names, np.moveaxis(is_off[:, :, 1:], -1, 0), strict=True):
        if _most(is_wrong.ravel()):
            return ReplayOutcome(f"its runs record another {name} than this sweep's")

    def is_telling(off: np.ndarray, drift: np.ndarray) -> bool:
        return bool(_most((off < _CLOSE) | (_MARGIN * drift < _LOOSE)).any())

    later = np.s_[:, :, 1:, smooth]
    by_params = params is not None and is_telling(end_off, end_drift)
    return ReplayOutcome("", by_params or is_telling(off[later], drift[later]))


def _most(flags: np.ndarray) -> np.ndarray:
    """Whether more than half are true, along the first axis."""
    return 2 * flags.sum(axis=0) > len(flags)


def _scale(values: np.ndarray) -> np.ndarray:
    """What the rounding of each record is relative to.

    A loss that has fallen is a square of small residuals, each rounded at its starting size.
    """
    return abs(values) + np.sqrt(abs(values * values[:, :, :1]))


def _nudged(leaf: np.ndarray, random: np.random.Generator) -> np.ndarray:
    with np.errstate(over="ignore"):
        return (leaf * (1 + _NUDGE * random.choice([-1, 1], leaf.shape))).astype(leaf.dtype)


def _bounded(values: np.ndarray | jax.Array) -> np.ndarray:
    values = np.asarray(values, float)
    return np.where(abs(values) < _DIVERGED, values, _DIVERGED)


def _flat(leaves: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([_bounded(leaf).reshape(*leaf.shape[:2], -1) for leaf in leaves], axis=-1)
