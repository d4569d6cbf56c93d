"""How time and memory grow, and what checkpoints cost.

Run `python -m scripts.benchmarks.scaling [--data FOLDER]`. Each row is one sweep in a fresh
process, compilation included.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from scripts.benchmarks.cases import arrays

_BASE = dict(batch_size=16, learning_rate=[0.01, 0.03, 0.1, 0.3], seeds=64, epochs=2)
_MAIN = dict(batch_size=[1, 8, 64, 512], learning_rate=[0.003, 0.03, 0.3, 1], seeds=64, epochs=20)
SWEEPS: dict[str, tuple[str, dict[str, Any]]] = {
    "20,000 x 100, 64 x 4 runs, 2 epochs": ("20000x100", _BASE),
    "ten times the rows": ("200000x100", _BASE),
    "ten times the seeds": ("20000x100", {**_BASE, "seeds": 640}),
    "ten times the steps": ("20000x100", {**_BASE, "epochs": 20}),
    "a hundred times the steps": ("20000x100", {**_BASE, "epochs": 200}),
    "1,000,000 x 100, 16 x 4 runs, 2 epochs": ("1000000x100", {**_BASE, "seeds": 16}),
    "a9a, the main job": ("a9a", _MAIN),
    "a9a, 25,000 x 4 runs at batch size 64, 1 epoch, 2 records": (
        "a9a",
        {**_BASE, "batch_size": 64, "seeds": 25_000, "epochs": 1, "records": 2},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="holds a9a; without it those rows are skipped")
    folder = parser.parse_args().data
    print("| sweep | seconds | peak memory (MB) |\n|---|--:|--:|")
    for label, (data, settings) in SWEEPS.items():
        if folder or data != "a9a":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                seconds, peak = worker.submit(_measured, data, folder, settings).result()
            print(f"| {label} | {seconds:.1f} | {peak:,.0f} |", flush=True)
    print(f"\nWith a checkpoint, a sweep takes {checkpoint_cost():.2f} times as long.")


def checkpoint_cost() -> float:
    """Warm and in turn, on a sweep that is long enough to write while it runs."""
    from sgdjax import problems, sweep

    problem = problems.logistic(*arrays("20000x100", "logistic", None))
    sweep(problem, **_BASE)

    def seconds(checkpoint: str | None) -> float:
        began = time.perf_counter()
        sweep(problem, **{**_BASE, "epochs": 220}, checkpoint=checkpoint, progress=False)
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as scratch:
        return statistics.median(seconds(f"{scratch}/{turn}") / seconds(None) for turn in range(3))


def _measured(data: str, folder: Path | None, settings: dict[str, Any]) -> tuple[float, float]:
    from sgdjax import problems, sweep

    problem = problems.logistic(*arrays(data, "logistic", folder))
    began = time.perf_counter()
    sweep(problem, **settings, progress=False)
    seconds = time.perf_counter() - began
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


if __name__ == "__main__":
    main()
