"""Times a sweep with each sampler against the same sweep with `nice`, and the theory's constants.

Run as `python -m scripts.benchmarks.samplers [FILE]`, where FILE is a LIBSVM file such as a9a.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import sgdjax as sj

BATCH_SIZE, SEEDS, EPOCHS, RECORDS, REPEATS = 64, 32, 10, 50, 3


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def load(path: str | None) -> sj.problems.Problem:
    """Logistic regression on the file, or on random data of a9a's shape."""
    if path:
        data = sj.datasets.load(path)
        return sj.problems.logistic(data.X, data.y)
    random = np.random.default_rng(0)
    return sj.problems.logistic(random.random((32561, 123)) < 0.11, random.random(32561) < 0.25)


def every_constant(problem: sj.problems.Problem) -> sj.theory.Constants:
    constants = sj.theory.constants(problem)
    sj.theory.optimal_batch_size(constants, sj.samplers.nice, 1e-3)  # It reads them all.
    return constants


def main(path: str | None = None) -> None:
    problem = load(path)
    cold = seconds(lambda: every_constant(problem))
    print(f"All constants, the solve and its compilation included: {cold:.2f} s\n")

    scores = sj.theory.importance(sj.theory.constants(problem))
    names = "nice", "shuffle", "replacement", "partition", "independent"
    factories = {name: getattr(sj.samplers, name) for name in names}
    for name in names[2:]:
        factories[f"{name}, importance"] = functools.partial(factories[name], importance=scores)
    sweep = functools.partial(
        sj.sweep,
        problem,
        batch_size=BATCH_SIZE,
        learning_rate=0.1,
        seeds=SEEDS,
        epochs=EPOCHS,
        records=RECORDS,
        metrics=["loss"],
    )
    sweeps = {name: functools.partial(sweep, sampler=one) for name, one in factories.items()}
    rounds = [{name: seconds(call) for name, call in sweeps.items()} for _ in range(1 + REPEATS)]
    warm = {name: statistics.median(times[name] for times in rounds[1:]) for name in sweeps}
    print("| sampler | warm sweep (s) | against nice |\n|---|---|---|")
    for name, median in warm.items():
        print(f"| {name} | {median:.3f} | {median / warm['nice']:.2f}x |")


if __name__ == "__main__":
    main(*sys.argv[1:])
