"""`sweep` and `compare`: their arguments, and what those mean."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optax
import xarray as xr

from sgdjax.engine.step import as_transform
from sgdjax.estimators import minibatch
from sgdjax.optim import sgd
from sgdjax.problems import Problem
from sgdjax.results.selection import Winner
from sgdjax.samplers import nice
from sgdjax.sweeping.progress import Progress, reporter
from sgdjax.sweeping.running import Sweep
from sgdjax.sweeping.sampling import takes_batch_size


def sweep(
    problem: Problem,
    *,
    optimizer: Any = sgd,
    sampler: Any = nice,
    estimator: Any = minibatch,
    batch_size: Any = None,
    learning_rate: Any = None,
    hyperparameters: Mapping[str, Any] | None = None,
    schedule: Callable[[int], Any] | None = None,
    tolerance: float | None = None,
    constants: Any = None,
    seeds: int | Sequence[int],
    epochs: float | None = None,
    steps: int | None = None,
    records: int | Sequence[float] = 50,
    spacing: str = "linear",
    metrics: Any = None,
    test: Problem | None = None,
    bounds: bool | None = None,
    keep_params: bool = True,
    progress: Progress = None,
    checkpoint: str | os.PathLike[str] | None = None,
    memory: float | None = None,
    layout: str | None = None,
) -> xr.Dataset:
    """Runs one method for every seed at every point of a grid.

    `batch_size`, `learning_rate` and each hyperparameter take a value or a sequence; a sequence
    becomes a dimension of the result. All runs of a seed and batch size see the same batches.

    Args:
        problem: What to minimise.
        optimizer: A factory, called as `optimizer(learning_rate=..., **hyperparameters)`, or a
            built Optax transform.
        sampler: A factory, called as `sampler(n, batch_size)`, or a built sampler.
        estimator: How a batch becomes a gradient.
        batch_size: Numbers, or "optimal" for the theory's best at `tolerance`.
        learning_rate: Numbers, one schedule, "theory" or "switching". The default is "theory",
            or the factory's own default if it has one.
        hyperparameters: The factory's other arguments. Floats are vmapped, the rest looped over.
        schedule: Maps a run's number of steps to a schedule that multiplies each learning rate.
        tolerance: The mean squared distance to reach, relative to the start's, for "theory" and
            "optimal".
        constants: From `sj.theory.constants`, if you know some that it cannot work out.
        seeds: A count or a list.
        epochs: The length of a run, in passes over the data.
        steps: The length in steps, instead of `epochs`.
        records: How many records follow the start, or the epochs or steps at which to take them.
        spacing: "linear" or "log", for a count of records.
        metrics: Names among loss, suboptimality, squared_distance, accuracy, test_loss and
            test_accuracy, and functions of the parameters as `{"name": function}`. By default
            the loss, the next two if there is an optimum, and the last two if there is a `test`.
        test: A problem on held-out data.
        bounds: Whether to add the theorems' `bound`. By default, with their own step sizes.
        keep_params: Whether the result holds each run's final `params`.
        progress: Whether to draw a bar, by default on a terminal; or a function of the fraction.
        checkpoint: A folder from which the same call resumes, and more seeds or epochs extend.
        memory: Bytes of working memory on each device. By default, half of what it has.
        layout: "cpu" or "accelerator", to use programs shaped for the other kind of device.

    Returns:
        The metrics and `gradient_evaluations` along `seed` and `record`, and `diverged`. A run
        that blows up has metrics of `+inf` from there on.

    Example:
        >>> import numpy as np, sgdjax as sj
        >>> X = np.random.default_rng(0).normal(size=(200, 5))
        >>> problem = sj.problems.logistic(X, X[:, 0] > 0, l2=0.1)
        >>> result = sj.sweep(problem, batch_size=[1, 8], learning_rate=0.1, seeds=16, epochs=5)
        >>> final = result["suboptimality"].mean("seed").isel(record=-1)
        >>> int(final.idxmin("batch_size"))
        8
    """
    checked = Sweep.of(**locals())
    with reporter(progress, f"{checked.grid.run_count:,} runs") as report:
        return checked.run(report)


def compare(
    problem: Problem, methods: Mapping[str, Mapping[str, Any]], **shared: Any
) -> xr.DataTree:
    """Runs several named sweeps on the same seeds.

    Args:
        problem: What to minimise.
        methods: For each name, the arguments of `sweep` that are that method's own.
        **shared: The arguments of `sweep` for all methods, unless one has its own. A built
            optimizer ignores a shared step size, and a built sampler a shared batch size.

    Returns:
        A tree with each method's result as a child.

    Example:
        >>> import numpy as np, sgdjax as sj
        >>> X = np.random.default_rng(0).normal(size=(200, 5))
        >>> problem = sj.problems.logistic(X, X[:, 0] > 0, l2=0.1)
        >>> methods = {"SGD": {}, "Adam": dict(optimizer=sj.optim.adam, learning_rate=[0.01, 0.1])}
        >>> results = sj.compare(problem, methods, batch_size=8, seeds=16, epochs=5)
        >>> results["Adam"]["loss"].dims
        ('learning_rate', 'seed', 'record')
    """
    if not isinstance(methods, Mapping) or not methods:
        raise ValueError("methods must be a dict such as {'Adam': dict(optimizer=sj.optim.adam)}.")
    sweeps = {}
    for name, own in methods.items():
        try:
            sweeps[name] = checked_sweep(problem, **_arguments_of(name, own, shared))
        except ValueError as error:
            raise ValueError(f"Method {name!r}: {error}") from error

    results: dict[str, xr.Dataset] = {}
    with reporter(shared.get("progress"), f"{len(sweeps)} methods") as report:
        for name, one in sweeps.items():
            results[name] = one.run(lambda part: report((len(results) + part) / len(sweeps)))
    return xr.DataTree.from_dict(results)


def checked_sweep(problem: Problem, **arguments: Any) -> Sweep:
    """The sweep that `sweep` would run with these arguments."""
    try:
        bound = inspect.signature(sweep).bind(problem, **arguments)
    except TypeError as error:
        raise ValueError(f"These are not the arguments of sj.sweep: {error}.") from error
    bound.apply_defaults()
    return Sweep.of(**bound.arguments)


def _arguments_of(name: Any, own: Any, shared: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(name, str) or not name.strip(". ") or "/" in name:
        raise ValueError("A name must be text, with no slash, which netCDF keeps for its groups.")
    if not isinstance(own, Mapping):
        raise ValueError(f"Its settings must be a dict of sj.sweep's arguments, not {own!r}.")
    if "seeds" in own:
        raise ValueError("All methods run on the same seeds, so pass seeds= to sj.compare itself.")
    if isinstance(own, Winner):
        own.require_whole(shared)
    ignored = set()
    if isinstance(as_transform(own.get("optimizer")), optax.GradientTransformation):
        ignored |= {"learning_rate", "schedule", "hyperparameters"}
    if not takes_batch_size(own.get("sampler", nice)):
        ignored |= {"batch_size"}
    if own.keys() & {"epochs", "steps"}:
        ignored |= {"epochs", "steps"}
    inherited = {key: value for key, value in shared.items() if key not in ignored}
    if inherited.get("checkpoint") is not None:
        inherited["checkpoint"] = Path(inherited["checkpoint"], quote(name, safe=" "))
    return {**inherited, **own}
