"""Holds the answer of `sgdjax tune` against a wide search on dense grids, with fresh seeds.

python -m scripts.benchmarks.recipes --data FOLDER [TABLE ...]

For each table it prints the default answer's error over the least that the wide search finds, and
which of the verdict's claims those grids bear out. All runs take 20 passes.
"""

import argparse
import collections
import contextlib
import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

import sgdjax as sj
from sgdjax.cli.data import load_problem
from sgdjax.cli.options import DataOptions, ProblemOptions

#: The recipes were chosen on the first three.
TABLES = {
    "a1a": {},
    "australian": {},
    "breast_cancer": {},
    "heart_scale": {},
    "abalone_scale": {},
    "cpusmall": {},
    "winequality-red.csv": {},
    "sonar.csv": {"standardize": False},
    "dna.scale": {},
    "mushrooms": {},
    "digits": {},
}
PASSES, SEARCH_SEEDS, FRESH_SEEDS = 20, range(100, 102), range(1000, 1032)
SIZES = 1, 8, 64
#: A claim that two are alike is right if their errors are within this factor.
ALIKE = 1.25


def wide_methods() -> dict[str, dict[str, Any]]:
    """Families other than the recipes' own, which are searched too."""
    optim, schedules, estimators = sj.optim, sj.schedules, sj.estimators
    shuffled = {"sampler": sj.samplers.shuffle}
    full = {"sampler": sj.samplers.full, "learning_rate": 1.0}
    return {
        "momentum cosine": dict(optimizer=optim.momentum, schedule=schedules.cosine, **shuffled),
        "adam cosine": dict(optimizer=optim.adam, schedule=schedules.cosine, **shuffled),
        "adagrad": dict(optimizer=optim.adagrad, **shuffled),
        "averaged sgd": dict(optimizer=optim.averaged(optim.sgd), **shuffled),
        "saga nice": dict(estimator=estimators.saga),
        "saga momentum": dict(estimator=estimators.saga, optimizer=optim.momentum, **shuffled),
        "saga adam": dict(estimator=estimators.saga, optimizer=optim.adam, **shuffled),
        "svrg": dict(estimator=estimators.svrg),
        "bfgs": dict(optimizer=optim.bfgs, **full),
        "newton": dict(optimizer=optim.newton, **full),
    }


def errors(problem: Any, method: dict[str, Any], **arguments: Any) -> Any:
    """The mean error at the last record that is within a tenth of the allowed work."""
    records = PASSES if method.get("sampler") is sj.samplers.full else 1
    shared = {"passes": PASSES, "records": records, "metrics": "suboptimality", "dtype": "float32"}
    mean = sj.sweep(problem, **shared | arguments | method).mean("seed")
    is_fair = mean["gradient_evaluations"] <= 1.1 * PASSES * problem.n
    return mean["suboptimality"].isel(record=is_fair.sum("record") - 1)


def searched(problem: Any, method: dict[str, Any], size: int | None) -> float:
    """The error on fresh seeds, at the best step size of a coarse grid and then a fine one."""
    if "learning_rate" in method:
        return float(errors(problem, method, seeds=1))
    rates = np.geomspace(1e-13, 1e2, 16)
    for width in (0.8, 0):
        best = errors(problem, method, batch_size=size, learning_rate=rates, seeds=SEARCH_SEEDS)
        centre = float(best.idxmin("learning_rate"))
        rates = centre * np.logspace(-width, width, 16)
    return float(errors(problem, method, batch_size=size, learning_rate=centre, seeds=FRESH_SEEDS))


def claims(
    verdict: Any, results: Any, grid: dict[Any, float], ours: float
) -> list[tuple[str, bool]]:
    """Each kind of claim that the verdict makes, and whether the grid bears it out."""
    best = {name: min(x for (own, _), x in grid.items() if own == name) for name in results}
    checked = []
    for name in set(results.children) - {verdict.winner["method"]}:
        if name in verdict.ties:
            checked.append(("ties with", max(best[name] / ours, ours / best[name]) <= ALIKE))
        else:
            checked.append(("beats", ours <= best[name]))
    if found := re.search(r"constant sgd, gets to (\S+) at best", verdict):
        ratio = float(found[1].replace(",", "")) / best["constant sgd"]
        checked.append(("the baseline's error", 1 / 1.5 <= ratio <= 1.5))
    name = verdict.winner["method"]
    if found := re.search(r"large models, use (.+?) with", verdict):
        name, plain = found[1], ("sgd", "momentum", "adam", "constant sgd")
        checked.append(("the best plain recipe", best[name] <= ALIKE * min(map(best.get, plain))))
    by_size = {size: x for (own, size), x in grid.items() if own == name}
    if found := re.search(r"same work is ([\d,]*\d)", verdict):
        size = int(found[1].replace(",", ""))
        checked.append(("as well up to a batch size", by_size[size] <= ALIKE * best[name]))
        if beyond := [x for larger, x in by_size.items() if larger > size]:
            checked.append(("worse beyond it", min(beyond) > best[name]))
    return checked


def measure(path: str, options: dict[str, Any], tally: dict[str, list[bool]]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        loaded = load_problem(path, DataOptions(test="0.2", **options), ProblemOptions())
    problem, recipes = loaded.problem, sj.recipes(loaded.problem)
    results = sj.tune(problem, recipes, test=loaded.test)
    verdict = sj.verdict(results)
    winner = dict(verdict.winner)
    name = winner.pop("method")
    solved = results[name].attrs["solved_below"]
    fresh = {"seeds": FRESH_SEEDS, "dtype": results[name].attrs["dtype"]}
    ours = max(float(errors(problem, recipes[name] | winner, **fresh)), solved)

    grid = {}
    for method, arguments in (recipes | wide_methods()).items():
        sizes = set(SIZES)
        if method in recipes:
            dropped = json.loads(results[method].attrs.get("dropped_batch_sizes", "[]"))
            sizes = {1, *np.atleast_1d(results[method]["batch_size"]).tolist(), *dropped}
        if method in ("bfgs", "newton") and loaded.data.X.shape[1] > 200:
            continue
        for size in [None] if "learning_rate" in arguments else sizes:
            grid[method, size] = max(searched(problem, arguments, size), solved)
    leader = min(grid, key=grid.__getitem__)
    checked = claims(verdict, results, grid, ours)
    for kind, holds in checked:
        tally[kind].append(holds)
    wrong = ", ".join(kind for kind, holds in checked if not holds) or "none"
    print(
        f"| {Path(path).name} | {name} | {ours:.2g} | {leader[0]} | {grid[leader]:.2g} | "
        f"{ours / grid[leader]:.2f} | {wrong} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    arguments = parser.parse_args()
    tally: dict[str, list[bool]] = collections.defaultdict(list)
    print("| table | answer | its error | wide search | its error | ratio | wrong claims |")
    for name in arguments.tables:
        path = name if name in sj.datasets.BUILTIN else str(arguments.data / name)
        measure(path, TABLES.get(name, {}), tally)
    for kind, outcomes in tally.items():
        print(f"{kind}: right in {sum(outcomes)} of {len(outcomes)}")


if __name__ == "__main__":
    main()
