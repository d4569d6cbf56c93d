"""From the options about data to problems."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from sgdjax import datasets, problems
from sgdjax._text import counted
from sgdjax.cli import spelling, terminal
from sgdjax.cli.options import DataOptions, ProblemOptions
from sgdjax.datasets import Dataset
from sgdjax.problems import LinearProblem

#: Whole-number labels with more distinct values than this are taken to be measurements.
_MOST_CLASSES = 20
_WIDEST_SCALES = 1000
# With these, the bundled data shows both the descent and the noise floors.
_DEMO_DATA, _DEMO_L2 = "breast_cancer", 0.1
_FILE_OPTIONS = (
    *("target", "n_features", "missing", "drop", "categorical"),
    *("separator", "decimal", "header", "skip_rows", "encoding"),
)


def or_demonstration(
    data: DataOptions, problem: ProblemOptions
) -> tuple[DataOptions, ProblemOptions]:
    """The options as given or, with no file, those of the demonstration."""
    if data.file is not None:
        return data, problem
    l2 = _DEMO_L2 if problem.l2 is None else problem.l2
    return dataclasses.replace(data, file=_DEMO_DATA), dataclasses.replace(problem, l2=l2)


def announced_problems(
    data_options: DataOptions, options: ProblemOptions
) -> tuple[LinearProblem, LinearProblem | None]:
    """The problem to train on and the held-out one. Says what was decided on the way."""
    data = _prepared(data_options)
    rows, width = data.X.shape
    size = f"{counted(rows, 'row')} and {counted(width, 'feature')}"
    terminal.say(f"Data: {data.name}, {size}.")
    terminal.say(*(f"  {spelling.with_options(note)}" for note in data.notes))
    loss, reason = (options.loss, "") if options.loss else pick_loss(data)
    problem = _problem(data, loss, options)
    picked = f", picked because {reason} (--loss changes that)" if reason else ""
    l2 = f"{problem.l2:.4g}" + " (1/n)" * (options.l2 is None)
    terminal.say(
        f"Loss: {loss}{picked}; l2 = {l2}" + f", l1 = {options.l1:g}" * (options.l1 > 0) + "."
    )
    return problem, problem.held_out(data.test.X, _labels(data.test)) if data.test else None


def _prepared(options: DataOptions) -> Dataset:
    """The data, prepared as asked. Its notes say what was done."""
    data = _read(options)
    if data.is_table if options.standardize is None else options.standardize:
        data = datasets.standardize(data)
    if options.normalize_rows:
        data = datasets.normalize_rows(data)
    if data.is_table if options.intercept is None else options.intercept:
        data = datasets.add_intercept(data)
    if data.is_table and options.standardize is None and options.intercept is None:
        data = data.noting("--no-standardize and --no-intercept leave a table as it is.")
    if not data.is_table and options.standardize is None and _is_unscaled(data):
        data = data.noting(
            f"Some features are over {_WIDEST_SCALES:,} times larger than others, which slows "
            "gradient methods. --standardize evens them out."
        )
    return data


def _is_unscaled(data: Dataset) -> bool:
    largest = abs(data.X).max(axis=0)
    scales = largest.data if sparse.issparse(largest) else largest[largest > 0]
    return scales.max(initial=0) > _WIDEST_SCALES * scales.min(initial=np.inf)


def pick_loss(data: Dataset) -> tuple[str, str]:
    """The loss that suits the labels, and why."""
    distinct = np.unique(data.y)
    count = len(distinct)
    if count == 1:
        label = data.classes[int(distinct[0])] if data.classes else f"{distinct[0]:g}"
        raise ValueError(
            f"{data.name} has only one class: every label is {label}. Check the labels, or name "
            "another column with --target."
        )
    if count == 2:
        return "logistic", "there are two classes"
    if data.classes or (count <= min(_MOST_CLASSES, len(data.y) / 2) and not (distinct % 1).any()):
        return "softmax", f"there are {count} classes"
    return "ridge", f"the labels are numbers with {count:,} distinct values"


def _problem(data: Dataset, loss: str, options: ProblemOptions) -> LinearProblem:
    if loss == "ridge" and data.classes:
        raise ValueError(
            f"--loss ridge needs numbers to predict, but {data.target_name!r} holds text. "
            "Use logistic or softmax, or name another column with --target."
        )
    penalties: dict[str, Any] = {"l2": options.l2, "l1": options.l1}
    if loss in ("svm", "hinge", "squared-hinge"):
        return problems.svm(data.X, _labels(data), squared=loss == "squared-hinge", **penalties)
    return getattr(problems, loss)(data.X, _labels(data), **penalties)


def _labels(data: Dataset) -> np.ndarray:
    return np.asarray(data.classes)[data.y.astype(int)] if data.classes else data.y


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
