"""From the options about data to the problem to train on."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from sgdjax import datasets, problems
from sgdjax._arguments import number
from sgdjax._text import counted
from sgdjax.cli import terminal
from sgdjax.cli.options import DataOptions, ProblemOptions
from sgdjax.datasets import Dataset
from sgdjax.problems import LinearProblem

_MAX_SCALE_RATIO = 1000
# With this penalty, the demonstration shows both the descent and the noise floors.
_DEMO_DATA, _DEMO_L2 = "breast_cancer", 0.1
_FILE_OPTIONS = (
    *("target", "n_features", "missing", "drop", "keep", "categorical"),
    *("separator", "decimal", "header", "skip_rows", "encoding"),
)


class Loaded(NamedTuple):
    """The prepared data, the problem to train on, and the problem on the held-out rows."""

    data: Dataset
    problem: LinearProblem
    test: LinearProblem | None


def precision(options: ProblemOptions) -> contextlib.AbstractContextManager:
    """The context in which to build and run the problem."""
    return jax.enable_x64(True) if options.float64 else contextlib.nullcontext()


def load_problem(data_options: DataOptions, options: ProblemOptions) -> Loaded:
    """Reads and prepares the data, builds the problem, and prints what was decided on the way."""
    if data_options.file is None:
        data_options = dataclasses.replace(data_options, file=_DEMO_DATA)
        options = dataclasses.replace(options, l2=_DEMO_L2 if options.l2 is None else options.l2)
    data = _read(data_options)
    rows, width = data.X.shape
    terminal.say(f"Data: {data.name}, {counted(rows, 'row')} and {counted(width, 'feature')}.")
    loss, why = _choose_loss(data, options.loss)
    data = _scale(data, data_options)
    data, has_free_intercept = _add_intercept(data, data_options, is_regression=loss == "ridge")
    terminal.say(*(f"  {note}" for note in data.notes), f"Loss: {loss}{why}.")

    l2 = number("--l2", 1 / rows if options.l2 is None else options.l2, allow_zero=True)
    l1 = number("--l1", options.l1, allow_zero=True)
    default = " (1/n)" if options.l2 is None else ""
    terminal.say(f"Penalty: l2 = {l2:.4g}{default}" + (f", l1 = {l1:g}." if l1 else "."))
    problem = _linear_model(data, loss, l2=l2, l1=l1, intercept=has_free_intercept)
    test = problem.held_out(data.test.X, _labels(data.test)) if data.test else None
    return Loaded(data, problem, test)


def earlier_defaults(loaded: Loaded, options: DataOptions) -> list[str]:
    """The options to add to these to prepare the data as version 0.1.0 did."""
    data, added = loaded.data, []
    if loaded.problem.intercept and options.penalize_intercept is None:
        had_intercept = data.is_table or options.intercept
        added.append("--penalize-intercept" if had_intercept else "--no-intercept")
    if _is_standardized(data, options) and not options.standardize_indicators:
        added.append("--standardize-indicators")
    return added


def _read(options: DataOptions) -> Dataset:
    name = str(options.file)
    given = {key: getattr(options, key) for key in _FILE_OPTIONS}
    given = {key: value for key, value in given.items() if value not in (None, [])}
    is_published = options.fetch and options.test == "published"
    split: dict[str, Any] = {"test": is_published or options.test, "split_seed": options.split_seed}
    if not options.fetch and (name not in datasets.BUILTIN or Path(name).is_file()):
        return datasets.load(name, **given, **split)
    if given:
        flag = next(iter(given)).replace("_", "-")
        raise ValueError(f"--{flag} is for files of your own, and {name} is a standard data set.")
    return (datasets.fetch if options.fetch else datasets.builtin)(name, **split)


def _choose_loss(data: Dataset, given: str | None) -> tuple[str, str]:
    """The loss, and a clause that explains it if the user did not choose it."""
    if given == "ridge" and data.classes:
        raise ValueError(
            f"--loss ridge needs numbers to predict, but {data.target_name!r} holds text. "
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
    by_default = data.is_table or options.standardize_indicators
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


def _add_intercept(
    data: Dataset, options: DataOptions, *, is_regression: bool
) -> tuple[Dataset, bool]:
    """The data made ready for its intercept, and whether the model must add an unpenalised one.

    A regression's intercept is unpenalised and its target is centred, so that a constant added to
    the target changes nothing: not the optimum's loss, the distance from the start at 0, or the
    rounding in float32. A classifier's is a penalised column of ones, without which the problem
    would lack the strong convexity that the theory needs.
    """
    penalize = options.penalize_intercept
    by_default = data.is_table or is_regression or penalize is not None
    if not (by_default if options.intercept is None else options.intercept):
        return data, False
    if not is_regression if penalize is None else penalize:
        return datasets.add_intercept(data), False
    if is_regression:
        mean = data.y.mean()
        test = data.test and dataclasses.replace(data.test, y=data.test.y - mean)
        data = dataclasses.replace(data, y=data.y - mean, test=test)
        data = data.noting(f"Subtracted its mean, {mean:.12g}, from the target.")
    return data.noting("Added an intercept, which is not penalised."), True


def _linear_model(data: Dataset, loss: str, **options: Any) -> LinearProblem:
    if loss in ("svm", "hinge", "squared-hinge"):
        return problems.svm(data.X, _labels(data), squared=loss == "squared-hinge", **options)
    return getattr(problems, loss)(data.X, _labels(data), **options)


def _labels(data: Dataset) -> np.ndarray:
    return np.asarray(data.classes)[data.y.astype(int)] if data.classes else data.y
