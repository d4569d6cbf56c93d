"""`sj.tune` against a dense grid and against Optuna, in gradient evaluations and in time.

    python -m scripts.benchmarks.tuning --data FOLDER [grid] [target] [optuna] [time] [wait]

Without `--data`, only the problems that need no files run. Every pick is scored on seeds that no
contender has seen. `time` needs a9a, and `--release`: a folder that holds sgdjax 0.1.0.
`wait` needs only a9a, and times `sj.tune` against the dense grid on whatever device JAX has.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import sgdjax as sj

EPOCHS, SEEDS, FRESH_SEEDS = 15, 32, range(1000, 1128)
#: 25 step sizes, a quarter decade apart.
GRID = 10 ** (np.arange(-12, 13) / 4)
MOMENTA = 0.0, 0.99
OPTUNA_SEEDS = 2, 6


class Case(NamedTuple):
    """`scale` is the middle of the grid, and of Optuna's range. `sj.tune` is not told it."""

    data: str
    model: str
    optimizer: str
    batch_sizes: tuple[int, ...]
    scale: float

    @property
    def label(self) -> str:
        return f"{self.data}, {self.model}, {self.optimizer}"


#: The search was developed on the first five, and on none of the others.
CASES = (
    Case("heart_scale", "logistic", "sgd", (2, 16, 128), 0.1),
    Case("abalone_scale", "ridge", "sgd", (8, 128), 0.01),
    Case("heart_scale", "mlp", "adam", (16, 128), 0.01),
    Case("diabetes", "ridge", "momentum", (1, 32), 0.001),
    Case("wine", "softmax", "rmsprop", (4, 32), 0.01),
    Case("breast_cancer", "logistic", "adam", (4, 64), 0.01),
    Case("a1a", "logistic", "sgd", (8, 256), 0.1),
    Case("sonar.csv", "mlp", "sgd", (8, 64), 0.1),
)


def build(case: Case, folder: Path | None) -> Any:
    """The problem, or None if its file is missing. Tables are prepared as the command does."""
    if case.data in sj.datasets.BUILTIN:
        data = sj.datasets.builtin(case.data)
    elif folder and (folder / case.data).exists():
        data = sj.datasets.load(folder / case.data)
    else:
        return None
    if data.is_table:
        data = sj.datasets.add_intercept(sj.datasets.standardize(data))
    if case.model == "mlp":
        return sj.problems.mlp(data.X, data.y, 16, l2=1e-3)
    return getattr(sj.problems, case.model)(data.X, data.y)


def metric_of(case: Case) -> str:
    return "loss" if case.model == "mlp" else "suboptimality"


def mean_curves(case: Case, problem: Any, **arguments: Any) -> Any:
    """The mean error over seeds, from a sweep."""
    defaults = {"optimizer": sj.optim.by_name(case.optimizer), "seeds": FRESH_SEEDS, "records": 1}
    options = {"metrics": metric_of(case), "keep_params": False, "dtype": "float32"}
    return sj.sweep(problem, **defaults | options | arguments)[metric_of(case)].mean("seed")


def tuned(case: Case, problem: Any, **arguments: Any) -> tuple[Any, float]:
    """The result of `sj.tune`, and all of its work, the confirming runs included."""
    defaults = {"optimizer": sj.optim.by_name(case.optimizer), "seeds": SEEDS}
    result = sj.tune(problem, **defaults | arguments)
    confirming = result["gradient_evaluations"].isel(record=-1).sum()
    return result, float(result["search_gradient_evaluations"].sum() + confirming)


def against_grid(case: Case, problem: Any) -> tuple[float, list[float]]:
    """The grid's work over that of `sj.tune`; and, by batch size, tune's error over the grid's."""
    result, work = tuned(case, problem, batch_size=case.batch_sizes, epochs=EPOCHS)
    one_run_each = result["gradient_evaluations"].isel(record=-1, seed=0).sum()
    ratios = []
    for size in case.batch_sizes:
        runs = {"batch_size": size, "epochs": EPOCHS}
        grid = mean_curves(case, problem, learning_rate=case.scale * GRID, seeds=SEEDS, **runs)
        picks = result["learning_rate"].sel(batch_size=size), grid[:, -1].idxmin()
        ours, theirs = (mean_curves(case, problem, learning_rate=float(x), **runs) for x in picks)
        ratios.append(float(ours[-1] / theirs[-1]))
    return len(GRID) * SEEDS * float(one_run_each) / work, ratios


def against_grid_with_target(case: Case, problem: Any) -> tuple[float, list[float]]:
    """As `against_grid`, for the steps to a target. The grid runs to twice the winner's length."""

    def steps_to(target: float, length: int, **arguments: Any) -> Any:
        records = np.unique(np.geomspace(length / 8, length, 43).round())
        curves = mean_curves(case, problem, steps=length, records=records, **arguments)
        return curves["step"].where(curves <= target, np.inf).min("record")

    first = {"batch_size": case.batch_sizes[0], "epochs": EPOCHS / 3, "seeds": SEEDS}
    target = float(mean_curves(case, problem, learning_rate=case.scale * GRID, **first).min())
    result, work = tuned(case, problem, batch_size=case.batch_sizes, target=target, epochs=1000)
    grid_work, ratios = 0, []
    for size, length in sj.summary(result, target=target)[["batch_size", "steps_to_target"]].values:
        size, length = int(size), 2 * int(length)
        grid_work += len(GRID) * SEEDS * length * size
        rates = case.scale * GRID
        grid = steps_to(target, length, batch_size=size, learning_rate=rates, seeds=SEEDS)
        picks = result["learning_rate"].sel(batch_size=size), grid.idxmin()
        ours, theirs = (
            steps_to(target, 2 * length, batch_size=size, learning_rate=float(x)) for x in picks
        )
        # A pick that never gets there on the fresh seeds is charged their whole length.
        ratios.append(min(float(ours), 2 * length) / min(float(theirs), 2 * length))
    return grid_work / work, ratios


def optuna_pick(case: Case, problem: Any, size: int, work: float, seeds: np.ndarray) -> Any:
    """The step size and momentum that TPE with a median pruner finds for so much work."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler, steps = sj.samplers.nice(problem.n, size), -(-EPOCHS * problem.n // size)
    reports, spent = np.linspace(0, steps, 11).astype(int), 0
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=int(seeds[0]), multivariate=True),
        pruner=optuna.pruners.MedianPruner(),
    )
    problem, lengths = problem.on_device(), np.diff(reports)
    while spent < work:
        trial = study.ask()
        rate = trial.suggest_float("rate", *case.scale * GRID[[0, -1]], log=True)
        rho = 1 - trial.suggest_float("friction", 1 - MOMENTA[1], 1 - MOMENTA[0], log=True)
        curve = np.asarray(mean_losses(problem, sampler, rate, rho, seeds, lengths))
        for report, loss in enumerate(np.nan_to_num(curve, nan=np.inf).tolist(), 1):
            trial.report(loss, report)
            if is_pruned := report < len(curve) and (loss > 1e30 or trial.should_prune()):
                break
        # Only the steps up to a trial's pruning are charged.
        spent += reports[report] * size * len(seeds)
        if is_pruned:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            study.tell(trial, loss)
    return study.best_params["rate"], 1 - study.best_params["friction"]


@jax.jit
def mean_losses(problem: Any, sampler: Any, rate: Any, rho: Any, seeds: Any, lengths: Any) -> Any:
    """The mean loss over seeds after each further length of steps."""
    method = sj.method(problem, sj.optim.momentum(rate, rho), sampler)

    def advance(state: Any, length: jax.Array) -> tuple[Any, jax.Array]:
        state = jax.lax.fori_loop(0, length, lambda _, now: method.step(now)[0], state)
        return state, problem.loss(state.params)

    def one_run(seed: jax.Array) -> jax.Array:
        return jax.lax.scan(advance, method.init(jax.random.key(seed)), lengths)[1]

    return jax.vmap(one_run)(seeds).mean(0)


def against_optuna(case: Case, problem: Any) -> tuple[float, list[float]]:
    """As `against_grid`, for step size and momentum. Optuna gets twice all of tune's work.

    It gets that much for each number of seeds in a trial, and the better of its picks counts.
    """
    ratios = []
    for size in case.batch_sizes:
        runs = {"batch_size": size, "epochs": EPOCHS}
        result, work = tuned(case, problem, hyperparameters={"rho": sj.between(*MOMENTA)}, **runs)
        picks = [(float(result["learning_rate"]), float(result["rho"]))]
        picks += [optuna_pick(case, problem, size, 2 * work, np.arange(x)) for x in OPTUNA_SEEDS]
        ours, *theirs = (
            mean_curves(case, problem, learning_rate=rate, hyperparameters={"rho": rho}, **runs)[-1]
            for rate, rho in picks
        )
        ratios.append(float(ours / min(theirs)))
    return 2, ratios


def report(name: str, contest: Any, cases: list[Case], folder: Path | None) -> None:
    print(f"\n{name}: the peer's work over tune's; tune's result over the peer's, by batch size")
    every = []
    for case in cases:
        if (problem := build(case, folder)) is not None:
            saving, ratios = contest(case, problem)
            every += ratios
            print(f"  {case.label:34}{saving:5.1f}x ", *(f"{x:5.2f}" for x in ratios), flush=True)
    print(f"  geometric mean {np.exp(np.log(every).mean()):.3f}, worst {max(every):.2f}")


_TUNE_A9A = """
import sys, sgdjax as sj
data = sj.datasets.load(sys.argv[1])
result = sj.tune(sj.problems.logistic(data.X, data.y), batch_size=[1, 8, 64, 256], epochs=20)
sj.results.save(result, sys.argv[2])
"""


def times(folder: Path, release: Path, repeats: int = 3) -> None:
    """Whole processes, turn by turn and with nothing cached: 0.1.0's command, then `sj.tune`."""
    data = str((folder / "a9a").resolve())
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as out:
            contenders = {
                "sweep": (release, ["-m", "sgdjax", "sweep", data, "--out", f"{out}/sweep"]),
                "tune": (Path(sj.__file__).parents[1], ["-c", _TUNE_A9A, data, f"{out}/tune/a.nc"]),
            }
            for name, (tree, arguments) in contenders.items():
                variables = os.environ | {"PYTHONPATH": str(tree), "XDG_CACHE_HOME": out}
                began = time.perf_counter()
                subprocess.run(
                    [sys.executable, *arguments],
                    env=variables,
                    cwd=out,
                    check=True,
                    capture_output=True,
                )
                seconds = time.perf_counter() - began
                table = sj.summary(sj.results.load(next(Path(out, name).glob("*.nc"))))
                print(
                    f"{name:6}{seconds:6.1f} s ", *(f"{x:.3e}" for x in table["mean"]), flush=True
                )


def waits(folder: Path) -> None:
    """The first and the second call of each contender, in a fresh process."""
    print(
        "| a9a, b = 1 to 512 | first call (s) | warm (s) | worst suboptimality |\n|---|--:|--:|--:|"
    )
    for name in ("sj.tune", "dense grid"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            first, warm, error = pool.submit(_two_calls, name, folder).result()
        print(f"| {name} | {first:.2f} | {warm:.2f} | {error:.2e} |", flush=True)


def _two_calls(name: str, folder: Path) -> tuple[float, ...]:
    case = Case("a9a", "logistic", "sgd", (1, 8, 64, 512), 0.1)
    problem, seconds = build(case, folder), []
    settings: dict[str, Any] = {"batch_size": case.batch_sizes, "epochs": 4, "seeds": SEEDS}
    for _ in range(2):
        began = time.perf_counter()
        if name == "sj.tune":
            result = sj.tune(problem, **settings)
        else:
            result = sj.sweep(problem, learning_rate=case.scale * GRID, **settings)
        seconds.append(time.perf_counter() - began)
    return *seconds, float(sj.summary(result)["mean"].max())


def main() -> None:
    contests = {"grid": against_grid, "target": against_grid_with_target, "optuna": against_optuna}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*contests])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--release", type=Path)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    options = parser.parse_args()
    for part in options.parts:
        if part == "time":
            times(options.data, options.release.resolve())
        elif part == "wait":
            waits(options.data)
        else:
            cases = [CASES[index] for index in options.cases]
            if part == "optuna":
                cases = [case._replace(optimizer="momentum") for case in cases]
            report(part, contests[part], cases, options.data)


if __name__ == "__main__":
    main()
