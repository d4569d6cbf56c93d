"""The theorems' bounds at a sweep's records."""

import numpy as np
import xarray as xr

import sgdjax
from sgdjax.estimators import Minibatch
from sgdjax.sweeping.grid import Grid
from sgdjax.sweeping.step_sizes import is_plain_sgd


def bound_for(grid: Grid, stops: np.ndarray, wanted: bool | None) -> xr.Variable | None:
    """The bound on the mean squared distance. With `wanted=None`, only where the theory applies."""
    if wanted is False or (wanted is None and not grid.rule.is_from_theory):
        return None
    try:
        return _bound(grid, stops)
    except ValueError as error:
        if wanted:
            raise ValueError(f"bounds=True does not apply. {error}") from error
        return None


def notes_on(grid: Grid, stops: np.ndarray, bound: xr.Variable | None) -> list[str]:
    """Where the theory says less than a user would expect."""
    notes = []
    sizes = grid.batch_sizes.labels
    if bound is not None:
        by_size = bound.values.reshape(len(sizes), -1, stops.shape[1])
        is_useless = ~(by_size[..., -1] < grid.constants().initial_squared_distance).any(axis=1)
        if is_useless.any():
            notes.append(
                f"At batch size {_listed(sizes[is_useless])} the bound ends above the starting "
                "error, or does not apply, so it promises nothing. A larger l2 tightens it."
            )
    if grid.rule.name == "switching":
        is_late = np.array([s.schedule.switch_step for s in grid.step_sizes]) >= stops[:, -1]
        if is_late.any():
            notes.append(
                f"At batch size {_listed(sizes[is_late])} the run ends before the switch, so its "
                "step size stays constant. More epochs or a larger l2 reach it."
            )
    return notes


def _bound(grid: Grid, stops: np.ndarray) -> xr.Variable:
    is_covered = (
        is_plain_sgd(grid.optimizer, grid.hyperparameters)
        and isinstance(grid.estimator, Minibatch)
        and grid.rule.name != "schedule"
        and grid.rule.shape is None
    )
    if not is_covered:
        raise ValueError("The theorems cover plain SGD at a constant or switching step size.")
    theory, constants = sgdjax.theory, grid.constants()
    rows = []
    for sampler, sizes, steps in zip(grid.samplers, grid.step_sizes, stops, strict=True):
        largest = theory.step_size(constants, sampler)
        rows.append(
            [
                theory.bound(constants, sampler, rate, steps)
                if callable(rate) or rate <= largest
                else np.full(len(steps), np.nan)
                for rate in sizes.rates or [sizes.schedule]
            ]
        )
    bound = xr.Variable(("batch_size", "learning_rate", "record"), np.array(rows))
    return bound if grid.rule.axis else bound.squeeze("learning_rate")


def _listed(values: np.ndarray) -> str:
    return ", ".join(f"{value:g}" for value in values)
