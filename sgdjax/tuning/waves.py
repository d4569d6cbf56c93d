"""One call of `tune` under way. Batch sizes that were left open are added in waves."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import xarray as xr

from sgdjax.problems import Problem
from sgdjax.sweeping import provenance, running
from sgdjax.sweeping.grid import Sweep
from sgdjax.sweeping.labelling import Runs
from sgdjax.sweeping.measuring import Optimum
from sgdjax.sweeping.store import Store
from sgdjax.sweeping.study import Pending, Study
from sgdjax.tuning import contenders, labelling
from sgdjax.tuning.candidates import Candidates
from sgdjax.tuning.race_files import RaceFiles
from sgdjax.tuning.races import Tuner
from sgdjax.tuning.ranges import Range
from sgdjax.tuning.scoring import Scorer

#: Batch sizes grow by this factor. A study of them ends once one needs `_WASTE` times the least.
_GROWTH, _WASTE = 4, 4
#: These seeds confirm a method that cannot win. They are enough to say how far behind it is.
_FEW_SEEDS = 8
#: About how many runs a rough search takes, and its share of what is left of the progress bar.
_ROUGH_RUNS, _ROUGH_SHARE = 14, 0.25


@dataclasses.dataclass(frozen=True)
class Entrant:
    """A method whose arguments have been checked.

    Attributes:
        sweep: At its first batch sizes, with a stand-in for each setting that is searched.
        ranges: Those settings, the step size first.
        sizes: "given"; "studied", from 1 to well past the critical batch size; or "chosen", where
            those that cannot win are dropped.
    """

    sweep: Sweep
    ranges: dict[str, Range]
    sizes: str


def all_batch_sizes(problem: Problem) -> list[int]:
    """All that the search may try. Batch statistics need more than one example."""
    powers = (_GROWTH**power for power in range(int(problem.mixes_examples), 32))
    return [*(size for size in powers if 1.5 * size <= problem.n), problem.n]


@dataclasses.dataclass(eq=False)
class Tuning:
    """See the module."""

    methods: dict[str, Entrant]
    scorer: Scorer
    budget: float
    optimum: Optimum
    study: Study
    store: Store | None
    report: Callable[[float], None]
    #: Each method's tuners, in order of batch size; and those of a float that was too coarse.
    _tuners: dict[str, list[Tuner]] = dataclasses.field(default_factory=dict)
    _discarded: dict[str, list[Tuner]] = dataclasses.field(default_factory=dict)
    _fraction: float = 0.0

    def result(self) -> xr.Dataset | xr.DataTree:
        """If float32 is too coarse for the target or for one winner, all are tuned in float64."""
        sweeps = {name: method.sweep for name, method in self.methods.items()}
        runs = self.study.in_enough_precision(sweeps, self._tuned, self.scorer.needs_float64)
        result = running.joined(
            {
                name: labelling.labelled(own, self._tuners[name], self._discarded[name], self.study)
                for name, own in runs.items()
            }
        )
        if self.store:
            self.store.keep_result(result)
        return result

    def _tuned(self, sweeps: Mapping[str, Sweep]) -> dict[str, Runs]:
        """The winners' runs."""
        first, tuners = next(iter(sweeps.values())), self._tuners
        self._discarded |= {name: tuners.get(name, []) for name in sweeps}
        sizes = all_batch_sizes(first.problem)
        with first.in_its_float():
            tuners |= {name: self._new_tuners(name, sweep) for name, sweep in sweeps.items()}
            chosen = [name for name in sweeps if self.methods[name].sizes == "chosen"]
            studied = [name for name in sweeps if self.methods[name].sizes == "studied"]
            everyone = [tuner for name in sweeps for tuner in tuners[name]]
            if chosen:
                self._choose_sizes(sweeps, chosen, sizes)
            else:
                self._run({x: x.run() for x in everyone}, 0.7 if studied else 0.99)
            while studied and (more := self._further_sizes(studied, sizes)):
                new = [tuner for name in studied for tuner in self._add(name, sweeps[name], more)]
                self._run({tuner: tuner.run() for tuner in new}, 0.7)
            return {name: self._winning_runs(name, sweep) for name, sweep in sweeps.items()}

    def _further_sizes(self, names: list[str], sizes: list[int]) -> list[int]:
        """One or two more for all of these methods, until none gains from them."""
        waste = min(labelling.waste(self._tuners[name]) for name in names)
        done = len(self._tuners[names[0]])
        return sizes[done : done + (waste < _WASTE) + (waste < _WASTE / 2)]

    def _choose_sizes(
        self, sweeps: Mapping[str, Sweep], names: list[str], sizes: list[int]
    ) -> None:
        """Searches roughly wherever a winner might be, and then finely for the contenders."""
        tuners, everyone = self._tuners, list[Tuner]()
        new = [tuner for name in sweeps for tuner in tuners[name]]
        while new:
            self._run({x: x.run_roughly() for x in new}, _ROUGH_SHARE, _ROUGH_RUNS)
            everyone += new
            more = {name: contenders.next_sizes(tuners[name], everyone, sizes) for name in names}
            new = [x for name in names for x in self._add(name, sweeps[name], more[name])]
        clients: dict[Tuner, Pending[None]] = {}
        for name in sweeps:
            own = [x for x in tuners[name] if not x.is_done]
            kept = contenders.among(own, everyone) if name in names else own
            clients |= {tuner: tuner.run() for tuner in kept}
            if own and not kept:
                best = contenders.best_of(own)
                clients[best] = best.run(_FEW_SEEDS)
        self._run(clients, 0.99)

    def _add(self, name: str, sweep: Sweep, sizes: list[int]) -> list[Tuner]:
        new = self._new_tuners(name, sweep.changed(batch_size=sizes)) if sizes else []
        self._tuners[name] = sorted([*self._tuners[name], *new], key=lambda x: x.batch_size)
        return new

    def _new_tuners(self, name: str, sweep: Sweep) -> list[Tuner]:
        scorer = dataclasses.replace(self.scorer, dtype=sweep.dtype)
        goal, horizon, ranges = scorer.goal, sweep.horizon, self.methods[name].ranges
        terms: Any = goal.metric, goal.sign, scorer.target, horizon.unit, horizon.length
        if scorer.stops_early:
            terms += ("early stopping",)
        files = [RaceFiles(None) for _ in sweep.jobs]
        if self.store:
            files = [RaceFiles(self.store, one, terms) for one in provenance.identities(sweep)]
        fits_schedule = scorer.target is not None and sweep.given.schedule is not None
        shared = ranges, self.optimum, scorer.engine_name, fits_schedule
        return [
            Tuner(Candidates(sweep, job, *shared), scorer, self.budget, own)
            for job, own in zip(sweep.jobs, files, strict=True)
        ]

    def _run(self, clients: Mapping[Tuner, Pending[Any]], share: float, runs: float = 0) -> None:
        """Serves the clients, within a `share` of what is left of the bar, for `runs` each."""
        if not clients:
            return
        begin, first = self._fraction, next(iter(clients))
        runs = runs or self.budget + len(first.seeds)
        if self.store:
            self.store.result_so_far = self._result_so_far
        # A method's batch sizes may share a loop. Apart in the queue, none waits for its compiling.
        queue = [clients[tuner] for tuner in sorted(clients, key=lambda x: x.batch_size)]
        with contextlib.closing(self.study.advance(queue, first.sweep)) as ticks:
            for _ in ticks:
                done = sum(min(tuner.runs_done / runs, 1) for tuner in clients) / len(clients)
                self._fraction = max(self._fraction, begin + (1 - begin) * share * done)
                self.report(self._fraction)
        # Only now, when nothing else runs.
        for tuner in clients if self.scorer.goal.unit == "seconds" else ():
            _, results, variant, _ = tuner.winner
            job = dataclasses.replace(variant.job, points=results.job.points)  # With no padding.
            tuner.seconds_per_step = running.time_one_run(variant.sweep.problem, job)

    def _winning_runs(self, name: str, sweep: Sweep) -> Runs:
        done = [tuner for tuner in self._tuners[name] if tuner.is_done]
        if self.methods[name].sizes != "given":
            sizes = [tuner.candidates.batch_size for tuner in done]
            sweep = sweep.changed(batch_size=sizes, seeds=done[0].seeds.tolist())
        return labelling.winning_runs(sweep, self.optimum, done)

    def _result_so_far(self) -> xr.Dataset | xr.DataTree:
        tuners = self._tuners.items()
        return running.joined({x: labelling.unfinished(own, self.optimum) for x, own in tuners})
