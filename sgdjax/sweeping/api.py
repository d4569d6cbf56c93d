"""`sweep` and `compare`: their arguments, and what those mean.

`grid.Sweep` checks the arguments and makes the engine's jobs, and `running.run` runs those.
"""

import difflib
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import optax
import xarray as xr

from sgdjax.estimators import minibatch
from sgdjax.optim import rate_argument, sgd
from sgdjax.optim.factories import as_transform
from sgdjax.samplers import nice
from sgdjax.sweeping import running
from sgdjax.sweeping.axes import has_argument, takes_batch_size
from sgdjax.sweeping.checkpoints import CheckpointError
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.problem_factories import ProblemOrFactory, remembering
from sgdjax.sweeping.running import Progress
from sgdjax.sweeping.store import METHODS, write_if_changed

_Checked = TypeVar("_Checked")
_LENGTHS = {"epochs", "steps", "passes"}
_PARTS = {"optimizer", "sampler", "estimator", "schedule"}


def sweep(
    problem: ProblemOrFactory,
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
    passes: float | None = None,
    records: int | Sequence[float] = 50,
    spacing: str = "linear",
    metrics: Any = None,
    test: Any = None,
    validation: Any = None,
    bounds: bool | None = None,
    keep_params: bool = True,
    dtype: Any = None,
    progress: Progress = None,
    checkpoint: str | os.PathLike[str] | None = None,
    memory: float | None = None,
    layout: str | None = None,
) -> xr.Dataset:
    """Runs one method for every seed at every point of a grid.

    `batch_size`, `learning_rate` and each hyperparameter take a value or a sequence; a sequence
    becomes a dimension of the result. All runs of a seed and batch size see the same batches.

    Args:
        problem: What to minimise, or a function that builds it from some of the `hyperparameters`.
        optimizer: A factory, called as `optimizer(learning_rate=..., **hyperparameters)`, or a
            built Optax transform.
        sampler: A factory, called as `sampler(n, batch_size)`, or a built sampler.
        estimator: How a batch becomes a gradient.
        batch_size: Numbers, or "optimal" for the theory's best at `tolerance`.
        learning_rate: Numbers, one schedule, "theory" or "switching". The default is "theory",
            or the factory's own default if it has one.
        hyperparameters: Other arguments of the optimizer, the estimator, the schedule or the
            problem's factory, whichever takes the name. A method's floats are vmapped.
        schedule: Maps a run's number of steps to a schedule that multiplies each learning rate.
        tolerance: The mean squared distance to reach, relative to the start's, for "theory" and
            "optimal".
        constants: From `sj.theory.constants`, if you know some that it cannot work out.
        seeds: A count or a list.
        epochs: The length of a run, in batches that add up to the size n of the data.
        steps: The length in steps, instead of `epochs`.
        passes: The length as a budget of `passes * n` gradient evaluations, instead of `epochs`.
            It also counts the work of full gradients, line searches and Hessians.
        records: How many records follow the start, or when to take them, in the length's unit.
        spacing: "linear" or "log", for a count of records.
        metrics: Names among loss, suboptimality, squared_distance, accuracy, gradient_norm,
            nonzeros, noise_scale and top_curvature; loss or accuracy after test_ or validation_;
            and functions of the parameters as `{"name": function}`. By default the loss, the next
            two if there is an optimum, and those of any held-out data.
        test: A problem on held-out data, or the arguments of `problem.held_out`, such as `(X, y)`.
        validation: The same, for data that choose settings: tables and plots then go by their loss.
        bounds: Whether to add the theorems' `bound`. By default, with their own step sizes.
        keep_params: Whether the result holds each run's final `params`.
        dtype: "float32" or "float64", to fix the precision. By default it is JAX's, and the sweep
            runs again in float64 if rounding in float32 could have changed its answer.
        progress: Whether to draw a bar, by default on a terminal; or a function of the fraction.
        checkpoint: A folder from which the same call resumes, and more seeds or epochs extend.
        memory: Bytes of working memory on each device. By default, half of what it has.
        layout: "cpu" or "accelerator", to use programs shaped for the other kind of device.

    Returns:
        The metrics and `gradient_evaluations` along `seed` and `record`, and `diverged`. A run
        that blows up has metrics of `+inf`, and an accuracy of 0, from there on.

    Example:
        >>> import numpy as np, sgdjax as sj
        >>> X = np.random.default_rng(0).normal(size=(200, 5))
        >>> problem = sj.problems.logistic(X, X[:, 0] > 0, l2=0.1)
        >>> result = sj.sweep(problem, batch_size=[1, 8], learning_rate=0.1, seeds=16, epochs=5)
        >>> final = result["suboptimality"].mean("seed").isel(record=-1)
        >>> int(final.idxmin("batch_size"))
        8
    """
    problem = remembering(problem)
    checked = Sweep.of(**locals())
    _refuse_other_kind(checkpoint, is_comparison=False)
    with running.reporter(progress, f"{checked.run_count:,} runs") as report:
        return running.run({"": checked}, report)


def compare(
    problem: ProblemOrFactory, methods: Mapping[str, Mapping[str, Any]], **shared: Any
) -> xr.DataTree:
    """Runs several named sweeps on the same seeds.

    Args:
        problem: What to minimise.
        methods: For each name, the arguments of `sweep` that are that method's own.
        **shared: The arguments of `sweep` for all methods, unless one has its own. A built
            optimizer, or one with no `learning_rate`, ignores a shared step size, and a built
            sampler a shared batch size.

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
    problem = remembering(problem)
    sweeps = by_method(problem, methods, shared, lambda _, given: checked_sweep(problem, **given))
    root = shared.get("checkpoint")
    _refuse_other_kind(root, is_comparison=True)

    def list_methods() -> None:
        if root is not None and Path(root).is_dir():
            folders = {name: running.subfolder(root, name).name for name in sweeps}
            write_if_changed(Path(root, METHODS), json.dumps(folders).encode())

    with running.reporter(shared.get("progress"), f"{len(sweeps)} methods") as report:
        return running.run(sweeps, report, list_methods)


def seconds_per_step(problem: ProblemOrFactory, **arguments: Any) -> xr.DataArray:
    """Measures a step of one run on its own at each batch size, compilation aside.

    Args:
        problem: What to minimise.
        **arguments: Those of `sj.sweep`. The seeds and the length may be left out.
    """
    length = {} if any(map(arguments.get, _LENGTHS)) else {"steps": 1}
    checked = checked_sweep(problem, **{"seeds": 1, **arguments, **length, "checkpoint": None})
    sizes, jobs = checked.batch_sizes, checked.jobs
    with checked.in_its_float():
        firsts = jobs[:: len(jobs) // len(sizes)]
        seconds = [running.time_one_run(checked.problem, job) for job in firsts]
    timed = xr.DataArray(seconds, {"batch_size": sizes.labels}, name="seconds_per_step")
    return timed if sizes.is_dimension else timed.squeeze("batch_size")


def checked_sweep(problem: ProblemOrFactory, **arguments: Any) -> Sweep:
    """The sweep that `sweep` would run with these arguments."""
    refuse_unknown(arguments, sweep)
    try:
        bound = inspect.signature(sweep).bind(problem, **arguments)
    except TypeError as error:
        raise ValueError(f"These are not the arguments of sj.sweep: {error}.") from error
    bound.apply_defaults()
    return Sweep.of(**bound.arguments)


def refuse_unknown(arguments: Mapping[str, Any], function: Callable[..., Any]) -> None:
    """Refuses a name that is no keyword of one of the package's functions, and suggests one."""
    parameters = inspect.signature(function).parameters.values()
    known = [one.name for one in parameters if one.kind is one.KEYWORD_ONLY]
    if unknown := [name for name in arguments if name not in known]:
        close = difflib.get_close_matches(str(unknown[0]), known, 1)
        advice = f" Did you mean {close[0]}?" if close else ""
        raise ValueError(f"sj.{function.__name__} has no argument {unknown[0]!r}.{advice}")


def by_method(
    problem: ProblemOrFactory,
    methods: Any,
    shared: dict[str, Any],
    check: Callable[[Any, dict[str, Any]], _Checked],
) -> dict[str, _Checked]:
    """What `check` makes of each method, given its own arguments and all that apply to it."""
    if not isinstance(methods, Mapping) or not methods:
        raise ValueError("methods must be a dict such as {'Adam': dict(optimizer=sj.optim.adam)}.")
    checked = {}
    for name, own in methods.items():
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"A method's name must be text that is not blank, but got {name!r}.")
        with running.naming_the_method(name):
            arguments = _arguments_of(name, own, shared)
            # A method's own hyperparameters replace the shared ones, but not the problem's.
            if _problem_settings(problem, own):
                raise ValueError("All methods share the problem's settings, so pass them once.")
            if settings := _problem_settings(problem, shared):
                arguments["hyperparameters"] = {**arguments.get("hyperparameters", {}), **settings}
            checked[name] = check(own, arguments)
    return checked


def _problem_settings(problem: ProblemOrFactory, arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = arguments.get("hyperparameters")
    names = given if isinstance(given, Mapping) else {}
    return {name: value for name, value in names.items() if has_argument(problem, name)}


def _arguments_of(name: str, own: Any, shared: dict[str, Any]) -> dict[str, Any]:
    """A method's own arguments, and the shared ones that apply to it."""
    if not isinstance(own, Mapping):
        raise ValueError(f"Its settings must be a dict of sj.sweep's arguments, not {own!r}.")
    if "seeds" in own:
        raise ValueError("All methods run on the same seeds, so pass seeds= once, for them all.")
    # `sj.best` knows a part only by its name, which could stand for any function.
    named = {key for key in _PARTS & own.keys() if isinstance(own[key], str)}
    if key := min(named - shared.keys(), default=""):
        raise ValueError(
            f"Its {key} is only the name {own[key]!r}. Pass the {key} itself; "
            "sj.best(results, arguments=methods) returns it with the best settings."
        )
    own = {**own, **{key: shared[key] for key in named}}

    ignored = set()
    optimizer = as_transform(own.get("optimizer"))
    if isinstance(optimizer, optax.GradientTransformation):
        ignored |= {"learning_rate", "schedule", "hyperparameters"}
    elif callable(optimizer) and not rate_argument(optimizer).is_accepted:
        ignored |= {"learning_rate"}
    if not takes_batch_size(own.get("sampler", nice)):
        ignored |= {"batch_size"}
    if own.keys() & _LENGTHS:
        ignored |= _LENGTHS
    inherited = {key: value for key, value in shared.items() if key not in ignored}
    if inherited.get("checkpoint") is not None:
        inherited["checkpoint"] = running.subfolder(inherited["checkpoint"], name)
    return {**inherited, **own}


def _refuse_other_kind(folder: Any, *, is_comparison: bool) -> None:
    """A sweep keeps its files in the checkpoint's folder, and a comparison one level down."""
    if folder is None:
        return
    holds_sweep = Path(folder, "sweep.json").exists()
    # A sweep of several problems has subfolders too, whose names hold a quoted "=".
    below = (path.parent.name for path in Path(folder).glob("*/sweep.json"))
    holds_comparison = not holds_sweep and any("%3D" not in name for name in below)
    if holds_sweep if is_comparison else holds_comparison:
        held = "a single sweep" if holds_sweep else "a comparison of methods"
        raise CheckpointError(
            f"{folder} holds a different sweep: it is {held}. Nothing there was changed. "
            "Use another folder."
        )
