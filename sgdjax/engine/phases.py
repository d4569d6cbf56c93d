"""Runs a job whose batches grow in phases, so that a step costs about what its batch holds.

A compiled loop has batches of one length. So each phase is a job of its own, with a sampler of just
enough capacity, and gets its own backend and tiles. The runs pass through the host between phases.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Mapping

import numpy as np

from sgdjax.engine.jobs import Job, JobResults
from sgdjax.engine.metrics import Metrics
from sgdjax.engine.workload import Workload
from sgdjax.problems import Problem
from sgdjax.samplers.growing import Growing

#: Working through this many numbers of padding takes about as long as compiling another loop.
_PADDING_WORTH_A_PHASE = 1e9

_Fractions = Generator[float, None, None]


def in_phases(
    problem: Problem,
    runs: Mapping[JobResults, Metrics],
    advance: Callable[[Mapping[JobResults, Metrics]], _Fractions],
) -> _Fractions:
    """`advance(runs)`, which yields the fraction done, called for one phase after another."""
    by_job = [[(phase, runs[one]) for phase in _phases(problem, one)] for one in runs]
    turns = [dict(filter(None, turn)) for turn in itertools.zip_longest(*by_job)]
    for done, turn in enumerate(turns):
        with contextlib.closing(advance(turn)) as fractions:
            yield from ((done + fraction) / len(turns) for fraction in fractions)


def _phases(problem: Problem, results: JobResults) -> list[JobResults]:
    """Views of `results`, which share its arrays and each end where their capacity runs out."""
    job, sampler = results.job, results.job.factory.sampler
    if not isinstance(sampler, Growing):
        return [results]
    capacities = _capacities(problem, job, sampler)
    carry = results.carry
    if len(capacities) > 1 and not carry:
        carry = JobResults.blank(job, 0, keep_carry=True).carry
    phases = []
    for capacity, end in capacities.items():
        narrowed, ends = _narrowed(job, capacity), np.minimum(results.end, end)
        if (results.step < ends).any():
            phases.append(dataclasses.replace(results, job=narrowed, end=ends, carry=carry))
        if end >= results.end.max():
            break
    return phases


def _capacities(problem: Problem, job: Job, sampler: Growing) -> dict[int, int]:
    """Each phase's capacity, in increasing order, and the step at which the phase ends."""
    length = int(job.stops[-1])
    is_reached = sampler.starts < max(length, 1)
    sizes, starts = sampler.sizes[is_reached].tolist(), sampler.starts[is_reached].tolist()
    workload = Workload.of(problem, job, len(job.seeds))
    row = workload.seeds * (workload.example + workload.points * workload.model)

    # From the end backwards, a phase takes in stages until their padding would cost too much.
    capacity, padding, ends = sizes[-1], 0, {sizes[-1]: length}
    for size, start, end in reversed([*zip(sizes, starts, [*starts[1:], length], strict=True)]):
        padding += (end - start) * (capacity - size) * row
        if padding > _PADDING_WORTH_A_PHASE:
            capacity, padding, ends[size] = size, 0, end
    return dict(sorted(ends.items()))


def _narrowed(job: Job, capacity: int) -> Job:
    """The job with shorter arrays for its batches, which stay the same for as long as they fit."""
    sampler = dataclasses.replace(job.factory.sampler, capacity=capacity)  # type: ignore[type-var]
    factory = dataclasses.replace(job.factory, sampler=sampler)
    template = job.template and _narrowed(job.template, capacity)
    return dataclasses.replace(job, factory=factory, template=template)
