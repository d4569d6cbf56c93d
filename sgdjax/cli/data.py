"""From the options about data to the problem to train on."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from sgdjax import datasets, problems
from sgdjax._arguments import number
from sgdjax._text import counted
from sgdjax.cli import terminal
from sgdjax.cli.networks import Architecture
from sgdjax.cli.options import DataOptions, ProblemOptions
from sgdjax.datasets import Dataset
from sgdjax.problems import LinearProblem, ModuleProblem, Problem
from sgdjax.tuning.ranges import Range

DEMO_DATA = "breast_cancer"

_MAX_SCALE_RATIO = 1000
# With this penalty, the demonstration of a sweep shows both the descent and the noise floors.
_DEMO_L2 = 0.1
#: Each regression's loss, with what is subtracted from its target. Counts must stay counts.
_REGRESSIONS: dict[str, Any] = {"ridge": np.mean, "huber": np.median, "poisson": None}
_FILE_OPTIONS = (
    *("target", "n_features", "missing", "drop", "keep", "categorical"),
    *("separator", "decimal", "header", "skip_rows", "encoding"),
)


class Preparation(NamedTuple):
    """What was done to a file's rows, for a script to repeat.

    Attributes:
        reader: The function of `sj.datasets` that read them, and its arguments.
        steps: Those of "standardize", "indicators" (standardised too), "normalize", "channels"
            (moved last), "centre", "ones" and "intercept" (not penalised) that were taken.
        validation: The share of rows that was set aside.
        network: The model, or None if it is linear.
    """

    reader: tuple[str, str, dict[str, Any]]
    steps: set[str]
    validation: float
    network: Architecture | None


class Loaded(NamedTuple):
    """The prepared data, and the problems on them.

    Attributes:
        problem: The one to train on. If `l2` is a range, at its lower end.
        with_l2: Builds it for any `l2`.
    """

    data: Dataset
    problem: LinearProblem | ModuleProblem
    test: LinearProblem | ModuleProblem | None
    validation: LinearProblem | ModuleProblem | None
    with_l2: Callable[..., Problem]
    preparation: Preparation


def precision(options: ProblemOptions) -> contextlib.AbstractContextManager:
    """The context in which to build and run the problem."""
    return jax.enable_x64(True) if options.float64 else contextlib.nullcontext()


def load_problem(
    file: str | None,
    data_options: DataOptions,
    options: ProblemOptions,
    model: str = "linear",
    validation: float = 0,
) -> Loaded:
    """Reads and prepares the data, builds the problem, and prints what was decided on the way."""
    network = Architecture.parse(model)
    reader = _reader(file or DEMO_DATA, data_options, flatten=network is None)
    data = _read(*reader, data_options)
    terminal.say(f"Data: {data.name}, {counted(len(data.y), 'row')} and {data.feature_count}.")
    loss, why = _choose_loss(data, options.loss)
    if validation:
        data = data.with_validation(validation, data_options.split_seed)
    steps = {
        "standardize": _is_standardized(data, data_options),
        "indicators": data_options.standardize_indicators,
        "normalize": data_options.normalize_rows,
    }
    data = _scale(data, data_options)

    l2: Any = options.l2
    default_l2, default = (_DEMO_L2, "") if file is None else (1 / len(data.y), " (1/n)")
    if network or l2 is not None:
        default_l2, default = l2.low if isinstance(l2, Range) else l2 or 0, ""
    default_l2 = number("--l2", default_l2, allow_zero=True)
    weights = {"l1": options.l1, "nonconvex": options.nonconvex}
    weights = {
        x: number(f"--{x}", weight, allow_zero=True) for x, weight in weights.items() if weight
    }
    if options.delta is not None and loss != "huber":
        raise ValueError("--delta is for --loss huber.")
    delta = {} if options.delta is None else {"delta": number("--delta", options.delta)}
    shape = data.X.shape
    if network:
        _refuse_linear_options(data_options, options)
        data = network.prepared(_centred(data, loss))
        steps |= {"channels": data.X.shape != shape, "centre": loss == "ridge"}
    else:
        data, is_free = _add_intercept(data, data_options, loss)
        steps |= {"ones": data.X.shape != shape, "intercept": is_free}
        steps["centre"] = is_free and loss in ("ridge", "huber")

    def with_l2(l2: float) -> LinearProblem | ModuleProblem:
        if network:
            return network.problem(data.X, _labels(data), loss=loss, l2=l2)
        return _linear_model(data, loss, l2=l2, intercept=is_free, **weights, **delta)

    problem = with_l2(default_l2)
    terminal.say(*(f"  {note}" for note in data.notes))
    if network:
        terminal.say(f"Model: {network}, with {counted(parameter_count(problem), 'parameter')}.")
    terminal.say(f"Loss: {loss}{why}.")
    others = "".join(f", {name} = {weight:g}" for name, weight in weights.items())
    default += f" to {l2.high:.4g}" if isinstance(l2, Range) else ""
    terminal.say(f"Penalty: l2 = {default_l2:.4g}{default}{others}.")
    parts = data.test, data.validation
    test, aside = (problem.held_out(part.X, _labels(part)) if part else None for part in parts)
    preparation = Preparation(reader, {x for x in steps if steps[x]}, validation, network)
    return Loaded(data, problem, test, aside, with_l2, preparation)


def parameter_count(problem: Problem) -> int:
    params, _ = jax.eval_shape(lambda: problem.initial(jax.random.key(0)))
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def earlier_defaults(loaded: Loaded, options: DataOptions) -> list[str]:
    """The options to add to these to prepare the data as version 0.1.0 did."""
    data, added = loaded.data, []
    if getattr(loaded.problem, "intercept", False) and options.penalize_intercept is None:
        had_intercept = data.is_table or options.intercept
        added.append("--penalize-intercept" if had_intercept else "--no-intercept")
    elif "intercept" in data.named_features and not (data.is_table or options.intercept):
        added.append("--no-intercept")
    if _is_standardized(data, options) and not options.standardize_indicators:
        added.append("--standardize-indicators")
    return added


def _reader(name: str, options: DataOptions, *, flatten: bool) -> tuple[str, str, dict[str, Any]]:
    """The function of `sj.datasets` to call, and its arguments other than their defaults."""
    given = {key: getattr(options, key) for key in _FILE_OPTIONS}
    given = {key: value for key, value in given.items() if value not in (None, [])}
    is_published = options.fetch and options.test == "published"
    test = None if options.test == "0" else is_published or options.test
    split = {x: y for x, y in {"test": test, "split_seed": options.split_seed}.items() if y}
    if not options.fetch and (name not in datasets.BUILTIN or Path(name).is_file()):
        return "load", name, given | split | ({} if flatten else {"flatten": False})
    if given:
        flag = next(iter(given)).replace("_", "-")
        raise ValueError(f"--{flag} is for files of your own, and {name} is a standard data set.")
    return "fetch" if options.fetch else "builtin", name, split


def _read(function: str, name: str, arguments: dict[str, Any], options: DataOptions) -> Dataset:
    try:
        return getattr(datasets, function)(name, **arguments)
    except ValueError as error:
        if re.fullmatch(r"\d*\.\d+|[\d.]+e-\d+", options.target or ""):
            raise ValueError(f"{error} A value to reach is --target-value.") from error
        raise


def _choose_loss(data: Dataset, given: str | None) -> tuple[str, str]:
    """The loss, and a clause that explains it if the user did not choose it."""
    if given in _REGRESSIONS and data.classes:
        raise ValueError(
            f"--loss {given} needs numbers to predict, but {data.target_name!r} holds text. "
            "Use logistic or softmax, or name another column with --target."
        )
    if given:
        return given, ""
    try:
        choice = problems.loss_for(_labels(data))
    except ValueError as error:
        raise ValueError(f"{error} In a table, --target names that column.") from error
    why = f", because {choice.reason}"
    if choice.alternative:
        why += f". If {choice.alternative_reason}, use --loss {choice.alternative}"
    return choice.name, why


def _is_standardized(data: Dataset, options: DataOptions) -> bool:
    by_default = data.is_table or data.X.ndim > 2 or options.standardize_indicators
    return by_default if options.standardize is None else options.standardize


def _scale(data: Dataset, options: DataOptions) -> Dataset:
    if _is_standardized(data, options):
        data = datasets.standardize(data, indicators=options.standardize_indicators)
    elif options.standardize is None and _has_uneven_scales(data):
        data = data.noting(
            f"Some features are over {_MAX_SCALE_RATIO:,} times larger than others, which slows "
            "gradient methods. --standardize evens them out."
        )
    return datasets.normalize_rows(data) if options.normalize_rows else data


def _has_uneven_scales(data: Dataset) -> bool:
    largest = abs(data.X).max(axis=0)
    scales = largest.data if sparse.issparse(largest) else largest[largest > 0]
    return scales.max(initial=0) > _MAX_SCALE_RATIO * scales.min(initial=np.inf)


def _add_intercept(data: Dataset, options: DataOptions, loss: str) -> tuple[Dataset, bool]:
    """The data made ready for its intercept, and whether the model must add an unpenalised one.

    A regression's intercept is unpenalised and its target is centred, so that a constant added to
    the target changes nothing: not the optimum's loss, the distance from the start at 0, or the
    rounding in float32. A classifier's is a penalised column of ones, without which the problem
    would lack the strong convexity that the theory needs.
    """
    penalize, is_regression = options.penalize_intercept, loss in _REGRESSIONS
    by_default = not data.is_libsvm or is_regression or penalize is not None
    if not (by_default if options.intercept is None else options.intercept):
        return data, False
    if not is_regression if penalize is None else penalize:
        return datasets.add_intercept(data), False
    return _centred(data, loss).noting("Added an intercept, which is not penalised."), True


def _centred(data: Dataset, loss: str) -> Dataset:
    if not (centre_of := _REGRESSIONS.get(loss)):
        return data
    centre = centre_of(data.y)
    data = data.in_each_part(lambda part: dataclasses.replace(part, y=part.y - centre))
    return data.noting(f"Subtracted its {centre_of.__name__}, {centre:.12g}, from the target.")


def _refuse_linear_options(data_options: DataOptions, options: ProblemOptions) -> None:
    is_given = {
        "--l1": options.l1,
        "--nonconvex": options.nonconvex,
        f"--loss {options.loss}": options.loss not in (None, "ridge", "logistic", "softmax"),
        "The choice of an intercept": {data_options.intercept, data_options.penalize_intercept}
        != {None},
    }
    if option := next(filter(is_given.get, is_given), None):
        raise ValueError(f"{option} is for linear models. Leave out either that or --model.")


def _linear_model(data: Dataset, loss: str, **options: Any) -> LinearProblem:
    if loss in ("svm", "hinge", "squared-hinge"):
        return problems.svm(data.X, _labels(data), squared=loss == "squared-hinge", **options)
    return getattr(problems, loss)(data.X, _labels(data), **options)


def _labels(data: Dataset) -> np.ndarray:
    return np.asarray(data.classes)[data.y.astype(int)] if data.classes else data.y
