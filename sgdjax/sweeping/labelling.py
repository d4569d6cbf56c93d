"""Turns the engine's ledgers into an `xarray.Dataset`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr

from sgdjax._pytree import PyTree
from sgdjax.engine.jobs import JobResults
from sgdjax.engine.metrics import FINITE, Metrics
from sgdjax.problems import Problem
from sgdjax.sweeping.grid import Grid
from sgdjax.sweeping.measuring import Optimum, Request

# Rounding the data, the predictions and their mean each costs up to about one ulp of the loss.
_FLOOR_IN_ULPS = 4


def labelled(
    grid: Grid,
    stops: np.ndarray,
    ledgers: Sequence[JobResults],
    request: Request,
    metrics: Metrics,
    optimum: Optimum,
    keep_params: bool,
) -> xr.Dataset:
    """The result, with every axis still a dimension."""
    dims = [axis.name for axis in grid.axes]
    *columns, work = np.moveaxis(_by_axis(grid, [ledger.values for ledger in ledgers]), -1, 0)
    values = dict(zip(metrics.all_names, columns, strict=True))
    blown = _blown_up(values)
    attributes = {}
    if "suboptimality" in request.names:
        floor = _rounding_floor(optimum.loss, values["loss"][..., 0])
        values["suboptimality"] = np.maximum(values["loss"] - optimum.loss, floor)
        attributes = {"optimal_loss": optimum.loss, "rounding_floor": floor}

    by_record = (*dims, "seed", "record")
    variables: dict[str, Any] = {
        # Means skip NaN, which would hide the run.
        name: (by_record, np.where(blown | np.isnan(values[name]), np.inf, values[name]))
        for name in (*request.names, *request.functions)
    }
    variables["gradient_evaluations"] = (by_record, work.copy())
    variables["diverged"] = (by_record[:-1], blown[..., -1].copy())
    if keep_params:
        flat = _by_axis(grid, [_flat_params(ledger) for ledger in ledgers])
        variables["params"] = ((*dims, "seed", "parameter"), flat)
    return xr.Dataset(variables, _coordinates(grid, stops), attributes)


def without_lone_values(result: xr.Dataset, grid: Grid) -> xr.Dataset:
    """Makes a scalar coordinate of each setting that was not given as a sequence."""
    return result.squeeze([axis.name for axis in grid.axes if not axis.is_dimension])


def restore_params(problem: Problem, flat: Any) -> PyTree:
    """The problem's pytree of parameters, from values that lie flat along their last axis.

    Example:
        >>> import numpy as np, sgdjax as sj
        >>> problem = sj.problems.softmax(np.eye(3), [0, 1, 2])
        >>> result = sj.sweep(problem, batch_size=1, learning_rate=0.1, seeds=2, steps=5)
        >>> sj.restore_params(problem, result["params"].sel(seed=1)).shape
        (3, 3)
    """
    flat = np.asarray(flat)
    shapes, structure = jax.tree.flatten(_initial_params.eval_shape(problem))
    ends = np.cumsum([math.prod(leaf.shape) for leaf in shapes])
    if flat.shape[-1:] != (ends[-1],):
        raise ValueError(f"This problem has {ends[-1]} parameters, but got the shape {flat.shape}.")
    parts = np.split(flat, ends[:-1], axis=-1)
    leaves = (
        part.reshape(flat.shape[:-1] + leaf.shape).astype(leaf.dtype)
        for part, leaf in zip(parts, shapes, strict=True)
    )
    return jax.tree.unflatten(structure, leaves)


@jax.jit
def _initial_params(problem: Problem) -> PyTree:
    return problem.initial(jax.random.key(0))[0]


def _by_axis(grid: Grid, arrays: list[np.ndarray]) -> np.ndarray:
    """Arranges the jobs' (seed, point, ...) arrays along the grid's axes, then seed."""
    names = [*(axis.name for axis in grid.looped), "seed", *(axis.name for axis in grid.vmapped)]
    shape = *map(len, grid.looped), len(grid.seeds), *map(len, grid.vmapped)
    stacked = np.stack(arrays).reshape(shape + arrays[0].shape[2:])
    order = [names.index(name) for name in (*(axis.name for axis in grid.axes), "seed")]
    return np.moveaxis(stacked, order, range(len(order)))


def _flat_params(ledger: JobResults) -> np.ndarray:
    leaves = ledger.params
    return np.concatenate([leaf.reshape(*leaf.shape[:2], -1) for leaf in leaves], axis=-1)


def _blown_up(values: dict[str, np.ndarray]) -> np.ndarray:
    """For each record, whether the run has left the range of its floats by then."""
    blown = values[FINITE] == 0
    for name in ("loss", "squared_distance"):
        if name in values:
            blown |= ~np.isfinite(values[name])
    return np.logical_or.accumulate(blown, axis=-1)


def _rounding_floor(optimal_loss: float, start: np.ndarray) -> float:
    limits = np.finfo(jax.dtypes.canonicalize_dtype(float))
    epsilon, scale = float(limits.eps), np.abs(start[np.isfinite(start)]).max(initial=0)
    # Where the optimal loss is 0, what is left is the square of the predictions' rounding.
    return float(max(_FLOOR_IN_ULPS * epsilon * abs(optimal_loss), epsilon**2 * scale, limits.tiny))


def _coordinates(grid: Grid, stops: np.ndarray) -> dict[str, Any]:
    coordinates: dict[str, Any] = {axis.name: axis.labels for axis in grid.axes}
    if grid.rule.is_from_theory:
        coordinates["learning_rate"] = ("batch_size", [sizes.first for sizes in grid.step_sizes])
    epochs = stops * grid.batch_sizes.labels[:, None] / grid.problem.n
    return {
        **coordinates,
        "seed": grid.seeds.astype(np.int64),
        "record": np.arange(stops.shape[1]),
        "step": (("batch_size", "record"), stops),
        "epoch": (("batch_size", "record"), epochs),
    }
