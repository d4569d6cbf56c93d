"""Turns the engine's `JobResults` into an `xarray.Dataset`, and its flat parameters back."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr

from sgdjax._pytree import PyTree
from sgdjax._traces.fingerprints import traced
from sgdjax.engine.jobs import JobResults, stacked_shapes
from sgdjax.engine.metrics import FINITE, Snapshot
from sgdjax.engine.step import typed_like
from sgdjax.problems import Problem
from sgdjax.results.goals import Goal
from sgdjax.sweeping.axes import has_argument, hyperparameter_axes
from sgdjax.sweeping.bounds import bound_for, metric_to_bound, notes_on_theory
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.measuring import Optimum, Request, least_loss_near
from sgdjax.sweeping.problem_factories import ProblemOrFactory, is_factory, problem_at
from sgdjax.sweeping.step_sizes import step_kinds

# Rounding the data, the predictions and their mean each costs up to about one ulp of the loss.
FLOOR_IN_ULPS = 4
WORK = "gradient_evaluations"
_SUBGRADIENT_NOTE = (
    "These runs take subgradient steps on the penalty, not proximal ones, so they do not settle "
    "at exact zeros."
)


@dataclasses.dataclass(eq=False)
class Runs:
    """A sweep under way. Read `values` and `params` only once it has finished.

    Attributes:
        sweep: What is run.
        request: The part of the sweep's request that can be met.
        optimum: What the runs are measured against.
        stops: The steps at which they are measured, for each batch size.
        results: One for each of the sweep's jobs.
        notes: What the reader of the result should keep in mind.
        is_solved: Whether a tuning found them as near to the optimum as anyone needs.
    """

    sweep: Sweep
    request: Request
    optimum: Optimum
    stops: np.ndarray
    results: list[JobResults]
    notes: list[str] = dataclasses.field(default_factory=list)
    is_solved: bool = False

    @functools.cached_property
    def bound(self) -> xr.Variable | None:
        """The theorem's bound at each record, if it is wanted and applies."""
        wanted = self.sweep.given.bounds
        is_recorded = metric_to_bound(self.sweep) in self.request.names
        return bound_for(self.as_run, self.stops, wanted if is_recorded else bool(wanted))

    @property
    def as_run(self) -> Sweep:
        """The sweep with the jobs that really run, which an old checkpoint can have changed."""
        return dataclasses.replace(self.sweep, jobs=[one.job for one in self.results])

    @functools.cached_property
    def values(self) -> dict[str, np.ndarray]:
        """What the engine measured, by the sweep's axes, seed and record."""
        names = FINITE, *self.request.engine_names, *self.request.functions, WORK
        arrays = [one.values for one in self.results]
        if self.sweep.is_metered:
            names, arrays = (*names, "step"), [self._records_by_work(one) for one in self.results]
        return dict(zip(names, np.moveaxis(self.by_axis(arrays), -1, 0), strict=True))

    @functools.cached_property
    def has_diverged(self) -> np.ndarray:
        """For each record, whether the run has left the range of its floats by then."""
        is_lost = self.values[FINITE] == 0
        for name in {"loss", "squared_distance"} & {*self.request.engine_names}:
            is_lost |= ~np.isfinite(self.values[name])
        return np.logical_or.accumulate(is_lost, axis=-1)

    @functools.cached_property
    def params(self) -> np.ndarray | None:
        """The final parameters, flat, by the sweep's axes and seed. None if they were not kept."""
        if not self.results[0].params:
            return None
        count = len(jax.tree.leaves(self.results[0].job.shapes.params))
        return self.by_axis([_flat(one.params[:count]) for one in self.results])

    @property
    def steps(self) -> np.ndarray:
        """The step of each record, by batch size. Where runs differ in it, their mean."""
        if not self.sweep.is_metered:
            return self.stops
        steps = self.values["step"]
        return steps.mean(tuple(range(1, steps.ndim - 1))).round().astype(np.int64)

    def by_axis(self, arrays: list[np.ndarray]) -> np.ndarray:
        """Arranges the jobs' (seed, point, ...) arrays along the sweep's axes, then seed."""
        looped, vmapped = self.sweep.looped, self.sweep.vmapped
        names = [*(axis.name for axis in looped), "seed", *(axis.name for axis in vmapped)]
        shape = *map(len, looped), len(self.sweep.seeds), *map(len, vmapped)
        stacked = np.stack(arrays).reshape(shape + arrays[0].shape[2:])
        order = [names.index(name) for name in (*(axis.name for axis in self.sweep.axes), "seed")]
        return np.moveaxis(stacked, order, range(len(order)))

    def _records_by_work(self, results: JobResults) -> np.ndarray:
        """Each run's first measurement past each share of the budget, with its step appended."""
        stops, size = results.job.stops, float(results.job.factory.sampler.batch_size)
        horizon, n = self.sweep.horizon, self.sweep.problem.n
        shares = np.minimum(horizon.stops(n, size) * size, horizon.length * n)
        work = np.where(stops <= results.step[..., None], results.values[..., -1], np.inf)
        picked = np.apply_along_axis(np.searchsorted, -1, work, shares)
        # The last record is where the run stopped, which is where its parameters are from.
        picked[..., -1] = stops.searchsorted(results.step)
        picked = np.minimum(picked, picked[..., -1:])[..., None]
        return np.concatenate([np.take_along_axis(results.values, picked, 2), stops[picked]], -1)


def labelled(runs: Runs) -> xr.Dataset:
    """The result of finished runs. A setting that was not a sequence is a scalar coordinate."""
    sweep, request, values = runs.sweep, runs.request, dict(runs.values)
    attributes: dict[str, Any] = {}
    if "suboptimality" in request.names:
        floor = rounding_floor(runs)
        values["suboptimality"] = np.maximum(values["loss"] - runs.optimum.loss, floor)
        attributes = {"optimal_loss": runs.optimum.loss, "rounding_floor": floor}
    if "gradient_norm" in request.names:
        floor = attributes["gradient_norm_floor"] = gradient_norm_floor(runs)
        values["gradient_norm"] = np.maximum(values["gradient_norm"], floor)

    by_run = (*(axis.name for axis in sweep.axes), "seed")
    variables: dict[str, Any] = {}
    for name in (*request.names, *request.functions):
        # Means skip NaN, which would hide the run. A user's own NaN means whatever they intend.
        is_lost = runs.has_diverged | (np.isnan(values[name]) & (name in request.names))
        variables[name] = (*by_run, "record"), np.where(is_lost, Goal.on(name).worst, values[name])
    variables[WORK] = (*by_run, "record"), values[WORK].copy()
    variables["diverged"] = by_run, runs.has_diverged[..., -1].copy()
    if sweep.given.keep_params:
        variables["params"] = (*by_run, "parameter"), runs.params
        if sweep.has_model_state:
            states = runs.by_axis([_flat_model_state(one) for one in runs.results])
            variables["model_state"] = (*by_run, "state_entry"), states
    if runs.bound is not None:
        variables["bound"], attributes["bound_metric"] = runs.bound, metric_to_bound(sweep)
    notes = [*notes_on_theory(sweep, runs.steps, runs.bound), runs.optimum.note, *runs.notes]
    kinds = step_kinds(sweep.problem, runs.as_run.jobs)
    attributes["step_kind"] = ", ".join(kinds)
    if "subgradient" in kinds:
        notes.append(_SUBGRADIENT_NOTE)
    attributes["notes"] = "\n".join(filter(None, notes))
    result = xr.Dataset(variables, _coordinates(sweep, runs.steps), attributes)
    return result.squeeze([axis.name for axis in sweep.axes if not axis.is_dimension])


def rounding_floor(runs: Runs) -> float:
    """The least suboptimality that the runs' float can tell from zero."""
    return loss_floor(runs.sweep.dtype, runs.values["loss"][..., 0], runs.optimum.loss)


def loss_floor(dtype: str, start: np.ndarray, optimal_loss: float) -> float:
    """`rounding_floor`, for runs whose losses were `start` at first."""
    limits = np.finfo(dtype)
    epsilon, scale = float(limits.eps), np.abs(start[np.isfinite(start)]).max(initial=0)
    of_the_loss = FLOOR_IN_ULPS * epsilon * abs(optimal_loss)
    # Where the optimal loss is 0, what is left is the square of the predictions' rounding.
    return float(max(of_the_loss, epsilon**2 * scale, limits.tiny))


def gradient_norm_floor(runs: Runs) -> float:
    """The least gradient norm that the runs' float can tell from zero.

    Rounding a point moves its gradient by about this share of the gradient at a distant start.
    """
    limits, start = np.finfo(runs.sweep.dtype), runs.values["gradient_norm"][..., 0]
    scale = start[np.isfinite(start)].max(initial=0)
    return float(max(FLOOR_IN_ULPS * limits.eps * scale, np.sqrt(limits.tiny)))


def measure_from_best_known(all_runs: Sequence[Runs]) -> None:
    """Where runs on one problem get below its local optimum, gives them all a lower one."""
    from sgdjax.solving import has_optimum

    local = [
        runs
        for runs in all_runs
        if "suboptimality" in runs.request.names and not has_optimum(runs.sweep.problem)
    ]
    if not local:
        return
    losses = [np.where(runs.has_diverged, np.inf, runs.values["loss"]) for runs in local]
    best, loss = min(zip(local, losses, strict=True), key=lambda pair: pair[1].min())
    lowest = float(loss.min())
    if lowest >= best.optimum.loss - rounding_floor(best):
        return
    if best.params is not None and np.isfinite(loss[..., -1].min()):
        # The best run is only near its minimum, and would seem to have no error at all.
        flat = best.params[np.unravel_index(loss[..., -1].argmin(), loss.shape[:-1])]
        start = _unflattened(best.sweep.jobs[0].shapes.params, flat)
        lowest = min(lowest, least_loss_near(best.sweep.problem, start))
    for runs in local:
        runs.notes.append(
            f"Runs got below the local minimum that the start leads to, of loss "
            f"{runs.optimum.loss:.6g}. Suboptimality is measured from the best point known, of "
            f"loss {lowest:.6g}. Any squared distance is still to that local minimum."
        )
        runs.optimum = runs.optimum._replace(loss=lowest)


def restore_params(problem: ProblemOrFactory, flat: Any) -> PyTree:
    """The problem's parameters in their own form, from the flat ones in a result.

    Args:
        problem: The problem that was swept, or its factory.
        flat: Values of `params`, which lie along the last axis. Or a part of the result itself,
            which a model with running statistics needs, since those are in `model_state`.

    Example:
        >>> import numpy as np, sgdjax as sj
        >>> problem = sj.problems.softmax(np.eye(3), [0, 1, 2])
        >>> result = sj.sweep(problem, batch_size=1, learning_rate=0.1, seeds=2, steps=5)
        >>> sj.restore_params(problem, result["params"].sel(seed=1)).shape
        (3, 3)
    """
    flat_state, is_built = None, is_factory(problem)
    settings = {str(name): x.values.tolist() for name, x in getattr(flat, "coords", {}).items()}
    settings = {name: x for name, x in settings.items() if has_argument(problem, name)}
    if lists := [name for name, x in settings.items() if isinstance(x, list)]:
        raise ValueError(f"These runs are of several problems. Select one {lists[0]}.")
    problem = problem_at(problem, settings)
    if isinstance(flat, xr.Dataset | xr.DataTree):
        if "params" not in flat:
            raise ValueError("This result holds no parameters. Sweep with keep_params=True.")
        flat, flat_state = flat["params"], flat.get("model_state")
    flat = np.asarray(flat)
    with jax.enable_x64(flat.dtype == np.float64 or jax.enable_x64.value):
        _, (params, state) = traced(_initial, problem)
        restored = functools.partial(_unflattened, is_padded=is_built)
        state = None if flat_state is None else restored(state, np.asarray(flat_state))
        return problem.combine(restored(params, flat), state)


def first_snapshot(results: JobResults) -> Snapshot | None:
    """What the first of a job's runs was last scored at, or None if that was not kept."""
    shapes = Snapshot(results.job.shapes.params, results.job.shapes.model_state)
    count = len(jax.tree.leaves(shapes))
    leaves = [*results.params, *results.carry[len(results.params) : count]]
    if not results.params or len(leaves) < count:
        return None
    found = jax.tree.unflatten(jax.tree.structure(shapes), [leaf[0, 0] for leaf in leaves])
    return jax.tree.map(typed_like, shapes, found)


def _initial(problem: Problem) -> tuple[PyTree, PyTree]:
    return problem.initial(jax.random.key(0))


def _flat(leaves: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([leaf.reshape(*leaf.shape[:2], -1) for leaf in leaves], axis=-1)


def _flat_model_state(results: JobResults) -> np.ndarray:
    """In float64, which also holds counters and the bits of random keys exactly."""
    shapes = results.job.shapes
    first, count = (len(jax.tree.leaves(part)) for part in (shapes.params, shapes.model_state))
    leaves = (results.params if results.best_by else results.carry)[first : first + count]
    return _flat([leaf.astype(np.float64) for leaf in leaves])


def _unflattened(shapes: PyTree, flat: np.ndarray, is_padded: bool = False) -> PyTree:
    """Undoes `_flat`, for the leading axes that `flat` has. Padding is NaN, to a larger model."""
    held = stacked_shapes(shapes)
    ends = np.cumsum([math.prod(leaf.shape) for leaf in held])
    if is_padded and np.isnan(flat[..., ends[-1] :]).all():
        flat = flat[..., : ends[-1]]
    if flat.shape[-1:] != (ends[-1],):
        raise ValueError(f"This problem has {ends[-1]} parameters, but got the shape {flat.shape}.")
    leaves = (
        part.reshape(flat.shape[:-1] + leaf.shape).astype(leaf.dtype)
        for part, leaf in zip(np.split(flat, ends[:-1], axis=-1), held, strict=True)
    )
    return jax.tree.map(typed_like, shapes, jax.tree.unflatten(jax.tree.structure(shapes), leaves))


def _coordinates(sweep: Sweep, stops: np.ndarray) -> dict[str, Any]:
    coordinates: dict[str, Any] = {axis.name: axis.labels for axis in sweep.axes}
    if sweep.rule.is_from_theory:
        coordinates["learning_rate"] = ("batch_size", [sizes.first for sizes in sweep.step_sizes])
    rows = stops * sweep.batch_sizes.labels[:, None]
    if sweep.grows:
        rows = np.stack([one.rows_in(own) for one, own in zip(sweep.samplers, stops, strict=True)])
    settings = hyperparameter_axes(sweep.given.hyperparameters)
    return {
        **coordinates,
        **{axis.name: axis.labels[0] for axis in settings if axis.name in sweep.problem_settings},
        "seed": sweep.seeds.astype(np.int64),
        "record": np.arange(stops.shape[1]),
        "step": (("batch_size", "record"), stops),
        "epoch": (("batch_size", "record"), rows / sweep.problem.n),
    }
