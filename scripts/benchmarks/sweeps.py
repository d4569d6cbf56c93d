"""Times `sj.sweep` beside its peers: `python -m scripts.benchmarks.sweeps --data FOLDER`."""

import argparse
import dataclasses
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import sgdjax as sj
from scripts.benchmarks import contenders
from scripts.benchmarks.cases import SUITES, Case, arrays

OURS, TUNED = "sgdjax", "tuned JAX"
_JAX_CONTENDERS = {OURS: contenders.sgdjax, TUNED: contenders.tuned_jax}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="main")
    parser.add_argument("--data", type=Path, help="holds a9a and w8a; without it they are skipped")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--first-calls", type=int, default=1, help="fresh processes for each case")
    parser.add_argument("--jax-only", action="store_true", help="only the tuned JAX peer")
    parser.add_argument("--cases", type=int, nargs="*", help="positions in the suite")
    parser.add_argument("--child", choices=_JAX_CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    suite = SUITES[options.suite]
    if options.child:
        print(first_call(suite[options.cases[0]], options.child, options.data))
        return

    import pandas as pd

    rows = {}
    for index in options.cases or range(len(suite)):
        case = suite[index]
        if case.data in ("a9a", "w8a") and options.data is None:
            continue
        with jax.enable_x64(case.x64):
            row = warm_row(case, options)
        if options.first_calls:
            row |= first_call_columns(index, options)
        rows[case.label] = row
        print(case.label, *(f"| {key} {x:.2f}" for key, x in row.items()), file=sys.stderr, flush=True)
    table = pd.DataFrame(rows).T
    ratios = table.filter(regex="^(?!.*\\(s\\))")
    table.loc["geometric mean"], table.loc["worst"] = np.exp(np.log(ratios).mean()), ratios.min()
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    print(table.astype(object).where(table.notna(), None).to_markdown(floatfmt=".2f"))


def warm_row(case: Case, options: argparse.Namespace) -> dict[str, float]:
    """sgdjax's seconds, and how many times longer each peer takes, interleaved."""
    data = arrays(case.data, case.model, options.data)
    runs = {name: build(case, *data) for name, build in _JAX_CONTENDERS.items()}
    has_compiled_peers = (case.model, case.optimizer) == ("logistic", "sgd")
    if has_compiled_peers and not options.jax_only:
        from scripts.benchmarks import compiled_peers

        runs["Numba"] = compiled_peers.numba_loop(case, *data)
        if case.batch_sizes == (1,) and case.epochs >= 1:
            runs["scikit-learn"] = compiled_peers.scikit_learn(case, *data)
    check_agreement({name: run() for name, run in runs.items()})
    times = [[seconds(run) for run in runs.values()] for _ in range(options.repeats)]
    ours, *others = np.median(times, axis=0)
    row = {"warm (s)": ours, **dict(zip([*runs][1:], others / ours, strict=True))}
    if not options.jax_only and case.batch_sizes[0] >= 64 and case.step_sizes == 1:
        row["everyday Optax"] = everyday_seconds(case, data) / ours
    return row


def check_agreement(losses: dict[str, np.ndarray]) -> None:
    """The peers draw other batches, so their mean final losses agree only roughly."""
    final = {name: values[..., -1].mean(axis=-1) for name, values in losses.items()}
    descent = losses[OURS][..., 0].mean() - final[OURS]
    for name, values in final.items():
        if not np.all(np.abs(values - final[OURS]) <= 0.2 * descent + 1e-3):
            raise SystemExit(f"{name} ends at {values}, but sgdjax at {final[OURS]}.")


def everyday_seconds(case: Case, data: tuple[np.ndarray, np.ndarray]) -> float:
    """A whole run would take minutes, so this times one step of four seeds, and scales."""
    n, size = len(data[0]), case.batch_sizes[0]
    short = dataclasses.replace(case, seeds=4, records=1, epochs=size / n)
    run = contenders.everyday_optax(short, *data)
    run()
    return seconds(run) * case.steps(n, size) * case.seeds / short.seeds


def first_call_columns(index: int, options: argparse.Namespace) -> dict[str, float]:
    environment = {
        **os.environ,
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }

    def in_new_process(name: str) -> float:
        arguments = [*sys.argv[1:], "--cases", str(index), "--child", name]
        command = [sys.executable, "-m", "scripts.benchmarks.sweeps", *arguments]
        return float(subprocess.check_output(command, env=environment))

    pairs = [[*map(in_new_process, _JAX_CONTENDERS)] for _ in range(options.first_calls)]
    ours, tuned = map(statistics.median, zip(*pairs, strict=True))
    return {"first call (s)": ours, f"{TUNED}, first call": tuned / ours}


def first_call(case: Case, name: str, folder: Path | None) -> float:
    """From NumPy arrays to losses, with everything imported and the device started."""
    data = arrays(case.data, case.model, folder)
    sj.sweep, jax.devices()  # noqa: B018
    with jax.enable_x64(case.x64):
        return seconds(lambda: _JAX_CONTENDERS[name](case, *data)())


def seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


if __name__ == "__main__":
    main()
