"""The time that `sj.datasets.load` takes, against the library's reader alone.

    python -m scripts.benchmarks.loading [LIBSVM_FILE ...]

"Reader" returns the library's own object. "Reader + array" adds the usual one line that makes
of it the matrix that `load` returns, and checks nothing.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import sgdjax as sj

ROWS = (30_000, 300_000)
FEATURES = 20
REPEATS = 3


class Case(NamedTuple):
    path: Path
    read: Callable[[Path], Any]
    to_array: Callable[[Any], Any]


def libsvm_case(path: Path) -> Case:
    stays_sparse = sparse.issparse(sj.datasets.load(path).X)
    return Case(
        path, load_svmlight_file, lambda pair: pair[0] if stays_sparse else pair[0].toarray()
    )


def table_to_array(frame: pd.DataFrame) -> np.ndarray:
    return pd.get_dummies(frame.drop(columns="y")).to_numpy(float)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as file:
        return dict(file)


def synthetic_cases(folder: Path, rows: int) -> Iterator[Case]:
    random = np.random.default_rng(0)
    X, y = random.normal(size=(rows, FEATURES)).round(6), random.integers(2, size=rows)
    numbers = pd.DataFrame(X).add_prefix("x").assign(y=y)
    text = numbers.assign(
        colour=random.choice(["red", "green", "blue"], rows), y=np.array(["no", "yes"])[y]
    )

    dump_svmlight_file(X * (X > 0), y, str(path := folder / "synthetic.libsvm"), zero_based=False)
    yield libsvm_case(path)
    numbers.to_csv(path := folder / "numbers.csv", index=False)
    yield Case(path, pd.read_csv, table_to_array)
    text.to_csv(path := folder / "text-and-decimal-commas.csv", index=False, sep=";", decimal=",")
    yield Case(path, partial(pd.read_csv, sep=";", decimal=","), table_to_array)
    numbers.to_parquet(path := folder / "numbers.parquet")
    yield Case(path, pd.read_parquet, table_to_array)
    np.savez(path := folder / "numbers.npz", X=X, y=y)
    yield Case(path, read_npz, lambda arrays: arrays["X"])


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def table_row(case: Case) -> str:
    contenders = [
        lambda: sj.datasets.load(case.path),
        lambda: case.read(case.path),
        lambda: case.to_array(case.read(case.path)),
    ]
    ours, reader, with_array = np.min([[*map(seconds, contenders)] for _ in range(REPEATS)], axis=0)
    return (
        f"| {case.path.name} | {len(sj.datasets.load(case.path).y):,} | {ours * 1e3:.1f} "
        f"| {reader * 1e3:.1f} | {ours / reader:.2f} | {with_array * 1e3:.1f} "
        f"| {ours / with_array:.2f} |"
    )


def main(*libsvm_files: str) -> None:
    print("| file | rows | load, ms | reader, ms | ratio | reader + array, ms | ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in libsvm_files:
        print(table_row(libsvm_case(Path(name))), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for rows in () if libsvm_files else ROWS:
            for case in synthetic_cases(Path(folder), rows):
                print(table_row(case), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
