"""The planner's work against what the paper's recipe needs, and the time that planning takes.

    python -m scripts.benchmarks.planning --data FOLDER [work] [time]

Without `--data`, only the problems that need no files run.
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import numpy as np

import sgdjax as sj
from sgdjax.planning import Measurer
from sgdjax.results.intervals import margin

TOLERANCES = (1e-2, 1e-3)
#: Data, loss and l2, where None is 1/n. The first five have a condition number of at most 100.
PROBLEMS = (
    ("random", "ridge", None),
    ("random", "logistic", 1e-2),
    ("winequality-red.csv", "ridge", None),
    ("heart_scale", "logistic", 1e-2),
    ("breast_cancer", "logistic", 1e-1),
    ("random, uneven", "ridge", None),
    ("abalone_scale", "ridge", None),
    ("a1a", "logistic", 1e-3),
    ("mushrooms", "logistic", 1e-3),
    ("a9a", "logistic", 1e-3),
)
#: The recipe's steps are so small that its runs hardly differ.
RECIPE_SEEDS = 4
FEWEST_SEEDS, MOST_SEEDS, ENTRIES_READ = 128, 2048, 5e9


def build(name: str, loss: str, l2: float | None, folder: Path | None) -> Any:
    """The problem, or None if its file is missing. Tables are prepared as the command does."""
    if name.startswith("random"):
        random = np.random.default_rng(0)
        X = random.normal(size=(2000, 20)) * np.geomspace(1, 0.03 if "uneven" in name else 1, 20)
        y = X @ random.normal(size=20) / 3 + random.normal(size=2000)
        return getattr(sj.problems, loss)(X, y if loss == "ridge" else y > 0, l2=l2)
    if name in sj.datasets.BUILTIN:
        data = sj.datasets.builtin(name)
    elif folder and (folder / name).exists():
        data = sj.datasets.load(folder / name)
    else:
        return None
    if data.is_table:
        data = sj.datasets.add_intercept(sj.datasets.standardize(data))
    return getattr(sj.problems, loss)(data.X, data.y, l2=l2)


def recipes_crossing(problem: Any, recipe: sj.planning.Plan) -> float:
    """The work at which the recipe's mean error first reaches the tolerance."""
    if problem.name == "ridge":
        at = np.unique(np.append(0, np.geomspace(1, recipe.steps, 20_000).round()))
        curve = sj.exact.squared_distance(problem, recipe.sampler, recipe.learning_rate, at)
        return recipe.batch_size * at[np.argmax(curve <= recipe.tolerance * curve[0])]
    runs = Measurer(problem, {**recipe.arguments, "seeds": RECIPE_SEEDS}, recipe.tolerance)
    return runs.until_crossing(math.ceil(0.35 * recipe.steps), recipe.steps).crossing or math.nan


def fresh_error(problem: Any, plan: sj.planning.Plan) -> tuple[float, float]:
    """The mean final error over the tolerance, and half of its 95% interval."""
    affordable = ENTRIES_READ / (plan.work * problem.init.size)
    seeds = 2 ** int(math.log2(np.clip(affordable, FEWEST_SEEDS, MOST_SEEDS)))
    runs = Measurer(problem, {**plan.arguments, "seeds": seeds}, plan.tolerance)
    distances = runs.measure(plan.steps, records=1).result["squared_distance"].values
    shares = distances[:, -1] / distances[:, 0] / plan.tolerance
    return shares.mean(), float(margin(shares))


def work(folder: Path | None) -> None:
    print(
        "| problem | L / mu | tolerance | recipe's crossing | plan's work | gain | gain, uniform "
        "| basis | fresh error / tolerance |"
    )
    print("|---" * 9 + "|")
    gains, errors = [], []
    for name, loss, l2 in PROBLEMS:
        if (problem := build(name, loss, l2, folder)) is None:
            continue
        constants = sj.theory.constants(problem)
        condition = constants.smoothness / constants.strong_convexity
        for tolerance in TOLERANCES:
            needed = recipes_crossing(problem, sj.planning.recipe(constants, tolerance))
            plan = sj.plan(problem, tolerance)
            uniform = sj.plan(problem, tolerance, importance=False) if plan.sampling.by else plan
            error, half = fresh_error(problem, plan)
            gains.append((needed / plan.work, needed / uniform.work))
            errors.append(error)
            print(
                f"| {name}, {loss}, l2 = {l2 or '1/n'} | {condition:,.0f} | {tolerance:g} | "
                f"{needed:,.0f} | {plan.work:,} | {gains[-1][0]:,.1f} | {gains[-1][1]:,.1f} | "
                f"{plan.status} | {error:.2f} ± {half:.2f} |",
                flush=True,
            )
    for label, summary in (("Median", np.median), ("Least", np.min)):
        print("\n{} gain: {:.1f}; uniform: {:.1f}.".format(label, *summary(gains, axis=0)))
    print(f"\nLargest fresh error: {max(errors):.2f} tolerances.")


def planning_time(folder: Path | None) -> None:
    """Solving and compiling are included, so run this in a process of its own."""
    print("| problem | seconds to plan | basis |\n|---|---|---|")
    if problem := build("a9a", "logistic", 1e-3, folder):
        began = time.perf_counter()
        plan = sj.plan(problem, 1e-3, progress=True)
        seconds = time.perf_counter() - began
        print(f"| a9a, l2 = 1e-3, tolerance 1e-3 | {seconds:.1f} | {plan.status} |")


def main() -> None:
    tables = {"time": planning_time, "work": work}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="time or work; by default both")
    parser.add_argument("--data", type=Path, help="a folder with the files named in PROBLEMS")
    arguments = parser.parse_args()
    for name in arguments.tables or tables:
        tables[name](arguments.data)


if __name__ == "__main__":
    main()
