"""Times `sj.sweep` beside its peers: `python -m scripts.benchmarks.sweeps --data FOLDER`.

For each case, every contender gets a fresh process with no compilation cache. They take turns,
so only one works at a time: a first call each, then the warm repeats.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import pkgutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from scripts.benchmarks.cases import SUITES, Case, arrays, random_suite

OURS, TUNED, OTHER = "sgdjax", "tuned JAX", "other version"
_BUILDERS = {
    OURS: "contenders:sgdjax",
    OTHER: "contenders:sgdjax",
    TUNED: "tuned:tuned_jax",
    "Numba": "compiled_peers:numba_loop",
    "scikit-learn": "compiled_peers:scikit_learn",
    "everyday Optax": "tuned:everyday_optax",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=[*SUITES, "random"], default="main")
    parser.add_argument("--seed", type=int, default=0, help="chooses the random suite's shapes")
    parser.add_argument("--data", type=Path, help="holds the files; without it they are skipped")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--jax-only", action="store_true", help="only the tuned JAX peer")
    parser.add_argument("--against", type=Path, help="holds only `git archive COMMIT sgdjax`")
    parser.add_argument("--cases", type=int, nargs="*", help="positions in the suite")
    options = parser.parse_args()
    os.environ.update(JAX_ENABLE_COMPILATION_CACHE="false", XLA_PYTHON_CLIENT_PREALLOCATE="false")

    rows, suite = {}, SUITES.get(options.suite) or random_suite(options.seed)
    for case in [suite[index] for index in options.cases] if options.cases else suite:
        if options.data or not case.is_file:
            machine, rows[case.label] = race(case, options)
            figures = (f"| {key} {value:.2f}" for key, value in rows[case.label].items())
            print(case.label, *figures, file=sys.stderr, flush=True)
    print(f"{machine}\n\n{table(rows)}")


def race(case: Case, options: argparse.Namespace) -> tuple[str, dict[str, float]]:
    """The machine, then sgdjax's seconds and how many times longer each peer takes."""
    names = [OURS, TUNED] if options.jax_only else contenders_for(case, options.suite)
    names = [OURS, OTHER] if options.against else names
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        ready = []
        for name, pool in workers.items():
            # A worker starts at its first task, with this process's import path.
            path = [str(options.against)] * (name == OTHER) + sys.path
            with mock.patch.object(sys, "path", path):
                ready.append(pool.submit(_prepare, name, case, options.data))
        machine, *_ = [future.result() for future in ready]
        first, *warm = [
            {name: pool.submit(_timed).result() for name, pool in workers.items()}
            for _ in range(1 + options.repeats)
        ]
    check_agreement({name: losses for name, (_, losses) in first.items() if losses is not None})
    ours, *others = [np.median([turn[name][0] for turn in warm]) for name in names]
    return machine, {
        "warm (s)": ours,
        **{name: seconds / ours for name, seconds in zip(names[1:], others, strict=True)},
        "first call (s)": first[OURS][0],
        f"{names[1]}, first call": first[names[1]][0] / first[OURS][0],
    }


def contenders_for(case: Case, suite: str) -> list[str]:
    if suite in ("scikit-learn", "sparse"):
        return [OURS, "scikit-learn"]
    kind = case.model, case.optimizer, case.dtype
    is_plain = suite not in ("parts", "baselines", "estimators") and kind == (
        "logistic",
        "sgd",
        "float32",
    )
    has_one_rate = is_plain and case.step_sizes == 1
    return [
        OURS,
        TUNED,
        *["Numba"] * is_plain,
        *["scikit-learn"] * (has_one_rate and case.batch_sizes == (1,) and case.seeds > 1),
        *["everyday Optax"] * (has_one_rate and case.batch_sizes == (64,)),
    ]


def check_agreement(losses: dict[str, np.ndarray]) -> None:
    """The peers draw other batches, so their mean final losses agree only roughly."""
    final = {name: values[..., -1].mean(axis=-1) for name, values in losses.items()}
    descent = losses[OURS][..., 0].mean() - final[OURS]
    for name, values in final.items():
        if not np.all(np.abs(values - final[OURS]) <= 0.2 * descent + 1e-3):
            raise SystemExit(f"{name} ends at {values}, but sgdjax at {final[OURS]}.")


def table(rows: dict[str, dict[str, float]]) -> str:
    import pandas as pd

    frame = pd.DataFrame(rows).T.rename_axis("case")
    ratios = frame[[column for column in frame if not column.endswith("(s)")]]
    frame.loc["geometric mean"], frame.loc["worst"] = np.exp(np.log(ratios).mean()), ratios.min()
    return frame.map(lambda x: "" if np.isnan(x) else f"{x:,.2f}").to_markdown(
        disable_numparse=True
    )


@dataclasses.dataclass
class _Worker:
    """What a contender's process keeps between turns."""

    build: Callable[[], Any] | None = None
    run: Callable[[], np.ndarray] | None = None
    scale: float = 1.0


_worker = _Worker()


def _prepare(name: str, case: Case, folder: Path | None) -> str:
    """Imports everything, loads the data and starts the device, none of which is timed."""
    import jax

    from sgdjax import sweep  # noqa: F401

    builder = pkgutil.resolve_name(f"scripts.benchmarks.{_BUILDERS[name]}")
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    X, y = arrays(case.data, case.model, folder)
    if name == "everyday Optax":
        # A whole run would take minutes, so it takes two steps of four seeds, and is scaled up.
        _worker.scale = case.steps(len(X), 64) / 2 * case.seeds / 4
        case = dataclasses.replace(case, seeds=4, records=1, epochs=127 / len(X))
    _worker.build = lambda: builder(case, X, y)
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores"


def _timed() -> tuple[float, np.ndarray | None]:
    """The first call goes all the way from NumPy arrays to losses."""
    began = time.perf_counter()
    _worker.run = _worker.run or _worker.build()
    losses = _worker.run()
    return (time.perf_counter() - began) * _worker.scale, losses if _worker.scale == 1 else None


if __name__ == "__main__":
    main()
