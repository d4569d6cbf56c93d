"""The theorems' bound for a sweep's runs, where there is one."""

import numpy as np
import xarray as xr

import sgdjax
from sgdjax.estimators import Minibatch
from sgdjax.optim.averaging import Averaged
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.step_sizes import is_averaged_sgd, step_kinds


def metric_to_bound(sweep: Sweep) -> str:
    """The metric whose mean over seeds the bound is on."""
    return "suboptimality" if isinstance(sweep.optimizer, Averaged) else "squared_distance"


def bound_for(sweep: Sweep, stops: np.ndarray, wanted: bool | None) -> xr.Variable | None:
    """The bound at each of the `stops`. With `wanted=None`, only where the theory applies."""
    if wanted is False or (wanted is None and not sweep.rule.is_from_theory):
        return None
    try:
        return _bound(sweep, stops)
    except ValueError as error:
        if wanted:
            raise ValueError(f"bounds=True does not apply. {error}") from error
        return None


def notes_on_theory(sweep: Sweep, stops: np.ndarray, bound: xr.Variable | None) -> list[str]:
    """Where the theory says less than a user would expect."""
    notes = []
    sizes = sweep.batch_sizes.labels
    if bound is not None and metric_to_bound(sweep) == "squared_distance":
        by_size = bound.values.reshape(len(sizes), -1, stops.shape[1])
        is_useless = ~(by_size[..., -1] < sweep.constants().initial_squared_distance).any(axis=1)
        if is_useless.any():
            notes.append(
                f"At batch size {_listed(sizes[is_useless])} the bound ends above the starting "
                "error, or does not apply, so it promises nothing. A larger l2 tightens it."
            )
    if sweep.rule.name == "switching":
        is_late = np.array([s.schedule.switch_step for s in sweep.step_sizes]) >= stops[:, -1]
        if is_late.any():
            notes.append(
                f"At batch size {_listed(sizes[is_late])} the run ends before the switch, so its "
                "step size stays constant. More epochs or a larger l2 reach it."
            )
    return notes


def _bound(sweep: Sweep, stops: np.ndarray) -> xr.Variable:
    is_mean = _is_uniform_average(sweep)
    is_scheduled = sweep.rule.name == "schedule" or sweep.rule.shape is not None
    is_subgradient = "subgradient" in step_kinds(sweep.problem, sweep.jobs)
    if not (sweep.is_plain_sgd or is_mean) or is_scheduled or is_subgradient:
        raise ValueError(
            "The theorems cover plain SGD at a constant or switching step size, and the uniform "
            "average of all its iterates at a constant one. A penalty needs proximal steps."
        )
    theory, constants = sgdjax.theory, sweep.constants()
    largest_step = theory.averaged_step_size if is_mean else theory.step_size
    bound_at = theory.averaged_bound if is_mean else theory.bound
    rows = []
    for sampler, sizes, steps in zip(sweep.samplers, sweep.step_sizes, stops, strict=True):
        largest = largest_step(constants, sampler)
        rows.append(
            [
                bound_at(constants, sampler, rate, steps)
                if callable(rate) or rate <= largest
                else np.full(len(steps), np.nan)
                for rate in sizes.rates or [sizes.schedule]
            ]
        )
    bound = xr.Variable(("batch_size", "learning_rate", "record"), np.array(rows))
    return bound if sweep.rule.axis else bound.squeeze("learning_rate")


def _is_uniform_average(sweep: Sweep) -> bool:
    optimizer = sweep.optimizer
    if not is_averaged_sgd(optimizer, []) or sweep.hyperparameters:
        return False
    is_uniform = (optimizer.start, optimizer.decay) == (0, 1)
    return is_uniform and isinstance(sweep.estimator, Minibatch) and sweep.rule.name != "switching"


def _listed(values: np.ndarray) -> str:
    return ", ".join(f"{value:g}" for value in values)
