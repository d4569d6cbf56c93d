"""The samplers that `sampler=` and `batch_size=` stand for."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from sgdjax.engine.step import check_sampler
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler
from sgdjax.sweeping.axes import Axis


def samplers_for(
    problem: Problem, sampler: Any, batch_size: Any, optimal: Callable[[Any], int]
) -> tuple[Axis, list[Sampler]]:
    """The batch sizes, and a sampler for each. `optimal` gives a factory's best batch size."""
    if callable(sampler) and not takes_batch_size(sampler):
        sampler = sampler(problem.n)
    if callable(sampler):
        axis = _batch_sizes(problem, sampler, batch_size, optimal)
        built = [sampler(problem.n, size) for size in axis.values]
    else:
        check_sampler(problem, sampler)
        axis, built = _own_batch_size(sampler, batch_size), [sampler]
    for one in built:
        check_sampler(problem, one)
    return axis, built


def takes_batch_size(factory: Any) -> bool:
    """False for a built sampler, and for a factory such as `full` that needs only `n`."""
    try:
        inspect.signature(factory).bind_partial("n", "batch_size")
    except TypeError:
        return False
    return True


def _batch_sizes(problem: Problem, factory: Any, given: Any, optimal: Callable[[Any], int]) -> Axis:
    if given is None and problem.n > 1:
        raise ValueError("Give batch_size, as a number or a list such as [1, 8, 64].")
    axis = Axis.of("batch_size", 1 if given is None else given)
    values = dict.fromkeys(optimal(factory) if size == "optimal" else size for size in axis.values)
    return Axis(axis.name, tuple(values), axis.is_dimension)


def _own_batch_size(sampler: Sampler, given: Any) -> Axis:
    own = np.asarray(sampler.batch_size).item()
    axis = Axis.of("batch_size", own if given is None else given)
    if axis.values != (own,):
        raise ValueError(
            f"This sampler draws batches of {own:g}, but batch_size is {given}. Leave batch_size "
            "out, or pass a factory such as sampler=sj.samplers.nice."
        )
    return axis
