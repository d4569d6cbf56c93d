"""Times tunings from empty caches: `python -m scripts.benchmarks.waiting [FILE ...]`.

A call of `sj.tune` is timed after its imports, and a command from its start to its printed verdict.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

_CALL = """
import time, sgdjax as sj
data = sj.datasets.standardize(sj.datasets.builtin("breast_cancer", test=0.2))
problem = sj.problems.logistic(data.X, data.y, l2=1e-3)
methods = {name: {"optimizer": getattr(sj.optim, name)} for name in ("sgd", "momentum", "adam")}
tune, began = sj.tune, time.perf_counter()
tune(problem, methods, batch_size=[1, 4, 16, 32, 64, 256], epochs=20, progress=False)
print(time.perf_counter() - began)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--against", type=Path, help="a folder with another version's sgdjax/")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    versions = [Path.cwd(), *filter(None, [options.against])]
    print("| tuning | seconds |" + " the other version | ratio |" * (len(versions) - 1))
    print("|---|--:|" + "--:|--:|" * (len(versions) - 1))
    with tempfile.TemporaryDirectory() as scratch:
        files = [_table(Path(scratch, "20000-rows.csv")), *map(Path.resolve, options.files)]
        cases = {"`sj.tune`, 3 optimizers at 6 batch sizes": ["-c", _CALL]}
        for data in ["breast_cancer", *files]:
            cases[f"`sgdjax tune {Path(data).name}`"] = ["-m", "sgdjax", "tune", str(data)]
        for label, arguments in cases.items():
            turns = [[seconds(arguments, x) for x in versions] for _ in range(options.repeats)]
            ours, *others = map(statistics.median, zip(*turns, strict=True))
            cells = [f"{ours:.1f}", *(f"{other:.1f} | {other / ours:.2f}" for other in others)]
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


def seconds(arguments: list[str], version: Path) -> float:
    """What a script prints, or the time until a command's first word of advice."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"PYTHONPATH": str(version.resolve()), "XDG_CACHE_HOME": scratch}
        began = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=scratch,
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as process:
            lines = iter(process.stdout or [])
            if arguments[0] == "-c":
                return float(next(lines))
            next(line for line in lines if line.startswith("Use "))
            process.kill()
            return time.perf_counter() - began


def _table(path: Path) -> Path:
    """24 columns of unequal scales, one of categories, and a noisy label."""
    random = np.random.default_rng(0)
    X = random.normal(size=(20_000, 24))
    table = pd.DataFrame(X * np.geomspace(0.1, 100, 24)).add_prefix("x")
    table["kind"] = random.choice([*"abcde"], len(X))
    table["label"] = (X @ random.normal(size=24) / 3 + random.logistic(size=len(X)) > 0).astype(int)
    table.to_csv(path, index=False, float_format="%.5g")
    return path


if __name__ == "__main__":
    main()
