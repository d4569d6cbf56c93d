"""Tells whether rounding could have changed the answer of float32 runs, and moves them to float64.

An update much smaller than a parameter's last digit rounds away, and does so again in the next
step, so the errors add up to a drift. The drift is estimated from the losses and final parameters
alone. That works for any problem and optimizer, and needs no solve.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from sgdjax import _xla
from sgdjax._pytree import PyTree
from sgdjax.estimators import Minibatch
from sgdjax.problems import Problem
from sgdjax.problems.starts import Parts, is_function
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.labelling import Runs, gradient_norm_floor, rounding_floor
from sgdjax.sweeping.manifest import fixed_dtype

_EPSILON, _TINY = float(np.finfo(np.float32).eps), float(np.finfo(np.float32).tiny)
# The metrics that show rounding, the most telling first. Each grows as the data's scale squared.
_SQUARES = "loss", "test_loss", "validation_loss", "squared_distance"
# Float32 spans 1e-38 to 3e38. This leaves a loss room to rise or fall by twice the float's digits.
_WIDEST_SCALE = 1e24
# Rounding is harmless below this share of the error that a run has anyway.
_HARMLESS_SHARE = 0.05
# With no optimum to measure that error from, it is also harmless below this share of the loss.
_HARMLESS_SHARE_OF_LOSS = 1e-4
# The share of the loss that it loses in the last quarter of the steps, if it is falling fast.
_FAST_FALL = 0.1
# A step of 1/(k L) rounds away once the gradient norm is down to about k times its floor.
_STALL_IN_FLOORS = 250
# Usual random starts are far below this size.
_LARGE_PARAMETER = 30
# More seeds than this would only make the check slower.
_SEEDS = 8


def needs_float64(runs: Runs) -> bool:
    """Whether, at some point of the grid, rounding matters for at least half of the seeds."""
    if runs.sweep.dtype != "float32":
        return False
    if _is_out_of_range(runs):
        return True
    recorded = runs.request.engine_names
    if "gradient_norm" in recorded:
        stall = _STALL_IN_FLOORS * gradient_norm_floor(runs)
        if ((runs.values["gradient_norm"][..., -1] < stall).mean(-1) >= 0.5).any():
            return True
    name = next((one for one in _SQUARES if one in recorded), None)
    if name is None:
        return False
    # NaN compares as false, so a diverged run never counts.
    curves = np.where(
        runs.has_diverged[..., :_SEEDS, -1:], np.nan, runs.values[name][..., :_SEEDS, :]
    )
    with np.errstate(all="ignore"):
        harmless = _harmless_error(runs, name, curves)
        matters = _rounding_error(runs, name, curves, harmless) > harmless
    return bool((matters.mean(-1) >= 0.5).any())


def as_stored(sweep: Sweep) -> Sweep:
    """The sweep in the float and the folder in which its checkpoint continues."""
    if sweep.dtype == "float64" and has_moved_to_float64(sweep):
        return sweep.changed(checkpoint=_float64_folder(sweep))
    stored = fixed_dtype(sweep.given.checkpoint)
    if sweep.given.dtype is None and stored not in (None, sweep.dtype):
        return sweep.changed(dtype=stored)
    return sweep


def _float64_folder(sweep: Sweep) -> Path | None:
    """Runs in float64 are kept beside the float32 ones that showed the need for them."""
    return None if sweep.given.checkpoint is None else Path(sweep.given.checkpoint, "float64")


def has_moved_to_float64(sweep: Sweep) -> bool:
    """Whether an earlier call on the sweep's checkpoint found float32 too coarse."""
    folder = _float64_folder(sweep)
    return folder is not None and folder.is_dir()


def in_float64(sweep: Sweep) -> Sweep | None:
    """The sweep in float64, or None if its float cannot be changed."""
    if (
        sweep.dtype == "float64"
        or sweep.given.dtype is not None
        or fixed_dtype(sweep.given.checkpoint)
    ):
        return None
    try:
        return sweep.changed(dtype="float64", checkpoint=_float64_folder(sweep))
    except (TypeError, ValueError):
        # It needs too much memory, or the user's code insists on float32.
        return None


def notes(runs: Runs, asked: Sweep) -> list[str]:
    """What to tell a user who `asked` for a sweep whose float may have been too coarse."""
    if runs.sweep.dtype != asked.dtype:
        return ["These runs are in float64, since rounding in float32 could change the answer."]
    if not needs_float64(runs):
        return []
    if fixed_dtype(asked.given.checkpoint):
        cause = "their checkpoint continues in float32. A new folder would get float64"
    elif asked.given.dtype is None:
        cause = "they do not run in float64. dtype='float64' shows why"
    else:
        cause = "float32 was asked for"
    return [f"Rounding may have changed the answer of these runs, but {cause}."]


def _is_out_of_range(runs: Runs) -> bool:
    """Whether the problem's scale or a step size is too large or too small for float32."""
    # The scale is that of the start, since a run that diverges says nothing about its problem.
    scales = [np.abs(runs.values[name][..., 0]).max() for name in _SQUARES if name in runs.values]
    if "gradient_norm" in runs.values:
        scales.append(runs.values["gradient_norm"][..., 0].max() ** 2)
    if runs.has_diverged[..., -1].all():
        # Huge features need a step size that float32 cannot hold, though the loss starts small.
        leaves = jax.tree.leaves(runs.sweep.problem.examples)
        scales.append(max(1.0, *(float(np.abs(leaf).max(initial=0)) ** 2 for leaf in leaves)))
    rates = np.hstack([job.points.get("learning_rate", 1.0) for job in runs.sweep.jobs])
    # A loss can start at exactly 0. If it also stays there, it has probably underflowed.
    is_blank = "loss" in runs.values and not runs.values["loss"].any()
    return is_blank or not (_fit(scales, _WIDEST_SCALE) and _fit(rates, 1 / _TINY))


def _fit(sizes: Any, widest: float) -> bool:
    return all(size == 0 or 1 / widest <= size <= widest for size in sizes)


def _rounding_error(runs: Runs, name: str, curves: np.ndarray, harmless: np.ndarray) -> np.ndarray:
    """For each run, about how much rounding could have changed its final loss.

    If that is `harmless` for all, the answer may be a rougher bound that is harmless too.
    """
    final = curves[..., -1]
    memory = runs.steps[:, -1].reshape(-1, *[1] * (final.ndim - 1))
    if runs.params is None:
        # Each parameter drifts by the same share of itself, so one can stand for all.
        params, start = np.ones((*final.shape, 1)), np.zeros(1)
    else:
        params = runs.params[..., :_SEEDS, :]
        start = _start(runs, params, np.isfinite(final))
    # The curvature of a parabola from the start to the end. A run that never moved is suspect.
    size = _squared_norm(params)
    travel = _squared_norm(params - start) if start.any() else size
    curvature = np.where(travel > 0, 2 * np.abs(curves[..., 0] - final) / travel, np.inf)

    # Errors add up for as long as the method remembers them: all its steps, unless we know better.
    sweep = runs.sweep
    is_constant = all(sizes.schedule is None for sizes in sweep.step_sizes)
    is_known = sweep.is_plain_sgd and is_constant and name == "loss" and runs.params is not None
    if is_known:
        rates = np.reshape([sizes.rates for sizes in sweep.step_sizes], (*final.shape[:-1], 1))
        memory = np.where(_is_noisy(runs), np.clip(1 / (rates * curvature), 1, memory), memory)

    # The loss is also measured with rounded predictions, whose errors average out over the data.
    blur = curvature * _EPSILON**2 * size / 16
    measuring = (
        blur + np.sqrt(2 * np.abs(final) * blur / sweep.problem.n) + _EPSILON * np.abs(final)
    )
    cost_of_drift = curvature / 2 * (_EPSILON * memory / 4) ** 2
    if not ((bound := cost_of_drift * size + measuring) > harmless).any():
        return bound

    # Seeds that end further apart than a random walk in the last digit took larger steps than
    # that digit. Such steps round up as often as down, and do not drift.
    walk = _EPSILON * np.abs(params) * np.sqrt(memory)[..., None]
    is_drifting = ~(params.std(-2, np.float64, keepdims=True) > walk)
    return cost_of_drift * _squared_norm(params * is_drifting) + measuring


def _squared_norm(params: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", params, params, dtype=np.float64)


def _harmless_error(runs: Runs, name: str, curves: np.ndarray) -> np.ndarray:
    final = curves[..., -1]
    if name == "squared_distance":
        return _HARMLESS_SHARE * final
    if name == "loss" and not np.isnan(runs.optimum.loss):
        error = np.abs(final - runs.optimum.loss).mean(-1, keepdims=True)
        # A method without noise converges to the floor of any float, and is reported as there.
        return np.maximum(
            _HARMLESS_SHARE * error, np.where(_is_noisy(runs), 0, rounding_floor(runs))
        )
    # The error is unknown, but at least what the loss still varies by, late on and over seeds.
    late = curves[..., (runs.steps > 0.75 * runs.steps[:, -1:]).all(0)]
    varies = np.ptp(late, axis=(-2, -1))[..., None]
    # A loss that still falls fast, as a network's does on its way to zero, has not stalled. The
    # estimate is then much too high, and counts only once it nears the whole loss.
    is_falling = (np.diff(late) <= 0).all(-1) & (late[..., 0] - final > _FAST_FALL * np.abs(final))
    # It is closer for plain SGD, whose memory is known.
    share = np.where(is_falling, 0.25 if runs.sweep.is_plain_sgd else 1, _HARMLESS_SHARE_OF_LOSS)
    return np.maximum(_HARMLESS_SHARE * varies, share * np.abs(final))


def _is_noisy(runs: Runs) -> np.ndarray:
    """For each batch size, whether gradients stay noisy at the optimum. Broadcasts over runs."""
    sweep = runs.sweep
    is_minibatch = isinstance(sweep.estimator, Minibatch)
    is_noisy = [is_minibatch and one.batch_size < sweep.problem.n for one in sweep.samplers]
    return np.reshape(is_noisy, (-1, *[1] * len(sweep.axes)))


def _start(runs: Runs, params: np.ndarray, is_finite: np.ndarray) -> np.ndarray:
    """The first parameters, flat, of runs that ended at `params`."""
    init, shapes = getattr(runs.sweep.problem, "init", None), runs.sweep.jobs[0].shapes.params
    init = init.params if isinstance(init, Parts) else init
    leaves = [] if is_function(init) else jax.tree.leaves(init)
    if list(map(np.shape, leaves)) != [leaf.shape for leaf in jax.tree.leaves(shapes)]:
        # Drawing a start compiles, so it is taken as zero unless it may be far from there.
        if not (np.maximum(params.max(-1), -params.min(-1))[is_finite] > _LARGE_PARAMETER).any():
            return np.zeros(1)
        problem = runs.sweep.problem.on_device()
        leaves = jax.tree.leaves(_xla.jit_for(problem, _first_params)(problem))
    return np.concatenate([np.ravel(leaf) for leaf in leaves]).astype(np.float32)


def _first_params(problem: Problem) -> PyTree:
    return problem.initial(jax.random.key(0))[0]
