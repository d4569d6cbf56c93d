"""The one driver under `sweep`, `compare` and `tune`.

Its *clients* are generators that yield a `RunRequest`, look at the runs once they have been
advanced, and then ask for more. A sweep's job makes one request, and a search makes many. The study
serves its clients side by side, and owns the stores, the optimum and the precision.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from sgdjax.engine import dispatch
from sgdjax.engine.jobs import JobResults
from sgdjax.engine.metrics import Metrics
from sgdjax.problems import Problem
from sgdjax.sweeping import precision
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.labelling import Runs, measure_from_best_known
from sgdjax.sweeping.measuring import Optimum, solve_for
from sgdjax.sweeping.store import Store, locked

# A metered run would overspend if its steps suddenly cost this many times their mean so far.
_COST_MARGIN = 16


class RunRequest(NamedTuple):
    """Runs on a problem, to be taken to their `end`, and what to record of them."""

    problem: Problem
    results: JobResults
    metrics: Metrics


_Answer = TypeVar("_Answer")
#: An answer that needs runs first.
Pending: TypeAlias = Generator[RunRequest, None, _Answer]


class Study(contextlib.ExitStack):
    """One call's work. Its stores stay locked until its `with` block ends."""

    def __init__(self) -> None:
        super().__init__()
        self.stores: dict[Path, Store] = {}
        self.solved = functools.cache(solve_for)

    def store(self, folder: str | os.PathLike[str]) -> Store:
        """Locks a folder. The files that are put in the store are saved as the study advances."""
        store = self.stores[Path(folder)] = self.enter_context(locked(folder))
        return store

    def optimum(self, sweep: Sweep) -> Optimum:
        """What the sweep's runs are measured against. A problem is solved once at most."""
        return self.solved(sweep.problem) if sweep.request.needs_optimum else Optimum()

    def advance(
        self, clients: Iterable[Pending[None]], like: Sweep
    ) -> Generator[float, None, None]:
        """Serves the clients to their end, in the float and on the devices of the sweep `like`.

        Their requests are served in rounds, whose runs compile and run side by side. Several times
        a second, this yields the fraction of the round that is done. The stores are saved now and
        then, and however it ends.
        """
        try:
            with like.in_its_float():
                waiting = _next_requests(clients)
                while waiting:
                    # The engine takes one problem at a time.
                    problem = next(iter(waiting.values())).problem
                    served = {x: one for x, one in waiting.items() if one.problem is problem}
                    # Metrics of the same names are the same, so one of them is traced for all.
                    named = {
                        one.metrics.all_names: one.metrics for one in reversed(served.values())
                    }
                    runs = {one.results: named[one.metrics.all_names] for one in served.values()}
                    fractions = dispatch.run(problem, runs, like.devices)
                    yield from self._saving(fractions)
                    following = _next_requests(served)
                    kept = (x for x in waiting if x in following or x not in served)
                    waiting = {client: following.get(client, waiting[client]) for client in kept}
        finally:
            for store in self.stores.values():
                store.save()

    def in_enough_precision(
        self,
        sweeps: Mapping[str, Sweep],
        run: Callable[[Mapping[str, Sweep]], dict[str, Runs]],
        is_coarse: bool = False,
    ) -> dict[str, Runs]:
        """`run(sweeps)`, and again in float64 if float32 turns out too coarse for one of them.

        All move together, so that they stay comparable. With `is_coarse` they do so at once. Once
        one has solved the problem, more digits would change no answer.
        """
        finished = {} if is_coarse else run(sweeps)
        is_solved = any(runs.is_solved for runs in finished.values())
        if is_coarse or (not is_solved and any(map(precision.needs_float64, finished.values()))):
            wider = {name: x for name, one in sweeps.items() if (x := precision.in_float64(one))}
            narrow = {x: sweeps[x] for x in sweeps if x not in wider and x not in finished}
            for some in filter(None, (wider, narrow)):
                finished |= run(some)
            for name, runs in finished.items():
                runs.notes += precision.notes(runs, sweeps[name])
        measure_from_best_known(list(finished.values()))
        return {name: finished[name] for name in sweeps}

    def _saving(self, fractions: Generator[float, None, None]) -> Generator[float, None, None]:
        with contextlib.closing(fractions):
            for fraction in fractions:
                yield fraction
                for store in self.stores.values():
                    if store.is_due:
                        store.save()
        yield 1.0


def to_the_end(sweep: Sweep, results: JobResults, metrics: Metrics) -> Pending[None]:
    """Takes one of a sweep's jobs to its last record or, if it is metered, past its budget."""
    if not sweep.is_metered:
        yield RunRequest(sweep.problem, results, metrics)
        return
    while True:
        results.end[:] = _next_ends(results, sweep.budget)
        if (results.end == results.step).all():
            return
        yield RunRequest(sweep.problem, results, metrics)


def _next_requests(clients: Iterable[Pending[None]]) -> dict[Pending[None], RunRequest]:
    """Each client's next request that a store has not already met, unless it has ended."""

    def is_open(request: RunRequest) -> bool:
        return bool((request.results.step < request.results.end).any())

    return {
        client: request for client in clients if (request := next(filter(is_open, client), None))
    }


def _next_ends(results: JobResults, budget: float) -> np.ndarray:
    """For each run with budget left, a later stop that it is unlikely to overspend by reaching."""
    stops, step, work = results.job.distinct_stops, results.step, results.work
    is_going = (step < stops[-1]) & ((work < budget) | ~np.isin(step, stops))
    # In rows drawn and not in steps, since batches can grow.
    drawn, at_stops = map(results.job.factory.sampler.rows_in, (step, stops))
    affordable = drawn + (budget - work) * drawn / (_COST_MARGIN * np.maximum(work, 1))
    # Runs that end together share a tile, so all go only as far as the costliest can.
    shared = at_stops.searchsorted(affordable[is_going].min(initial=at_stops[-1]), "right") - 1
    following = stops.searchsorted(step, "right").clip(max=len(stops) - 1)
    return np.where(is_going, stops[np.maximum(shared, following)], step)
