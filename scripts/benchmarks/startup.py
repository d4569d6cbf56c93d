"""Times whole processes: `python -m scripts.benchmarks.startup [A9A_FILE]`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

_MAIN_JOB = "--loss logistic --batch-size 1,8,64,512 --learning-rate 0.003,0.03,0.3,1 --seeds 64"


def main() -> None:
    print("| process | seconds |\n|---|--:|")
    for label, arguments in {
        "`import jax, optax`": ["-c", "import jax, optax"],
        "`import jax, optax, sgdjax`": ["-c", "import jax, optax, sgdjax"],
        "the same, and all that `sj.sweep` needs": ["-c", "from sgdjax import sweep"],
        "`sgdjax --help`": ["-m", "sgdjax", "--help"],
    }.items():
        print(f"| {label} | {statistics.median(seconds(arguments) for _ in range(5)):.2f} |")

    sweeps = {"`sgdjax sweep`": []}
    if files := sys.argv[1:]:
        sweeps["the a9a command"] = [*files, *_MAIN_JOB.split()]
    for label, options in sweeps.items():
        with tempfile.TemporaryDirectory() as scratch:
            for turn in ("first", "repeated"):
                arguments = ["-m", "sgdjax", "sweep", *options, "--out", f"{scratch}/{turn}"]
                taken = seconds(arguments, XDG_CACHE_HOME=f"{scratch}/cache")
                print(f"| {label}, {turn} | {taken:.1f} |")


def seconds(arguments: list[str], **environment: str) -> float:
    began = time.perf_counter()
    command = [sys.executable, *arguments]
    subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    main()
