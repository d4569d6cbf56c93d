"""Times sweeps of small language models: `python -m scripts.benchmarks.transformers`.

Every contender trains the same decoder with AdamW. PyTorch takes part if it is installed.
"""

import argparse
import functools
import importlib.util
import itertools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdjax as sj
from scripts.benchmarks import decoders
from scripts.benchmarks.cases import Run
from scripts.benchmarks.decoders import VOCABULARY, Shape
from scripts.benchmarks.networks import THREADS, each_on_a_thread, race
from scripts.benchmarks.sweeps import OURS, table

TORCH = "PyTorch"
_SEEDS, _RATES, _WINDOWS = 2, np.array([0.001]), 32


class DecoderCase(NamedTuple):
    library: str
    shape: Shape
    batch_size: int
    steps: int

    @property
    def label(self) -> str:
        return f"{self.library}, {self.shape.layers} layers of {self.shape.width}"

    @property
    def operations(self) -> float:
        """The floating-point operations in the matrix products of all runs, measuring included."""
        layers, _, width, context = self.shape
        forward = 2 * context * width * (layers * (12 * width + 2 * context) + VOCABULARY)
        return _SEEDS * len(_RATES) * forward * (3 * self.steps * self.batch_size + 2 * _WINDOWS)


_SIZES = (
    (Shape(2, 2, 32, 32), 16, 900),
    (Shape(3, 4, 64, 48), 8, 300),
    (Shape(4, 4, 128, 64), 12, 60),
)
CASES = [DecoderCase(library, *x) for x in _SIZES for library in ("plain JAX", "Flax", "Equinox")]


def sgdjax(case: DecoderCase, windows: np.ndarray) -> Run:
    shape, data = case.shape, (windows[:, :-1], windows[:, 1:])
    if case.library == "plain JAX":

        def loss(params: Any, example: Any) -> jax.Array:
            return _loss(decoders.plain(shape, params, example[0]), example[1])

        problem: Any = sj.problems.from_loss(loss, data, lambda x: decoders.plain_start(shape, x))
    elif case.library == "Flax":
        problem = sj.problems.from_module(decoders.InFlax(shape), *data)
    else:
        problem = sj.problems.from_module(lambda key: decoders.InEquinox(shape, key), *data)
    runs: Any = dict(batch_size=case.batch_size, learning_rate=_RATES, seeds=_SEEDS, records=1)
    runs |= dict(steps=case.steps, metrics=["loss"], keep_params=False, progress=False)
    return lambda: sj.sweep(problem, optimizer=optax.adamw, **runs)["loss"].values


def on_threads(case: DecoderCase, windows: np.ndarray) -> Run:
    start, logits = _model(case)

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        return _loss(logits(params, batch[:, :-1]), batch[:, 1:])

    def one_run(windows: jax.Array, rate: jax.Array, seed: jax.Array) -> Any:
        optimizer, (start_key, key) = optax.adamw(rate), jax.random.split(jax.random.key(seed))

        def step(carry: Any, rows: jax.Array) -> Any:
            gradient = jax.grad(loss)(carry[0], windows[rows])
            updates, state = optimizer.update(gradient, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        first = start(start_key)
        rows = jax.random.randint(key, (case.steps, case.batch_size), 0, len(windows))
        (last, _), _ = jax.lax.scan(step, (first, optimizer.init(first)), rows)
        both = jax.tree.map(lambda *leaves: jnp.stack(leaves), first, last)
        return jax.lax.map(lambda params: loss(params, windows), both), None

    return each_on_a_thread(one_run, windows, _RATES, _SEEDS)


def in_torch(case: DecoderCase, windows: np.ndarray) -> Run:
    """A process on each core."""
    from scripts.benchmarks.torch_decoder import one_run

    pool = ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn"))
    multiprocessing.util.Finalize(None, pool.shutdown, exitpriority=100)
    runs = [*zip(*itertools.product(_RATES.tolist(), range(_SEEDS)), strict=True)]
    run = functools.partial(one_run, case, windows)
    return lambda: np.reshape([*pool.map(run, *runs)], (len(_RATES), _SEEDS, -1))


def _model(case: DecoderCase) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Functions from a key to parameters, and from those and a batch of tokens to logits."""
    shape = case.shape
    if case.library == "plain JAX":
        logits = jax.vmap(functools.partial(decoders.plain, shape), (None, 0))
        return functools.partial(decoders.plain_start, shape), logits
    if case.library == "Flax":
        module = decoders.InFlax(shape)
        return lambda key: module.init(key, np.zeros((1, shape.context), int)), module.apply
    fixed = eqx.filter(decoders.InEquinox(shape, jax.random.key(0)), eqx.is_array, inverse=True)
    return (
        lambda key: eqx.filter(decoders.InEquinox(shape, key), eqx.is_array),
        lambda params, tokens: jax.vmap(eqx.combine(params, fixed))(tokens),
    )


def _loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(targets, VOCABULARY)).mean()


@functools.cache
def contender(index: int, name: str) -> Callable[[], Run]:
    case, shares = CASES[index], 1 / np.arange(1, VOCABULARY + 1)
    size = _WINDOWS, case.shape.context + 1
    windows = np.random.default_rng(0).choice(VOCABULARY, size, p=shares / shares.sum())
    build = {OURS: sgdjax, THREADS: on_threads, TORCH: in_torch}[name]
    return functools.cache(functools.partial(build, case, windows.astype(np.int32)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="*", help="positions in the list of cases")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(JAX_ENABLE_COMPILATION_CACHE="false")
    peers, rows = [THREADS] + [TORCH] * bool(importlib.util.find_spec("torch")), {}
    for index in options.cases or range(len(CASES)):
        case = CASES[index]
        row = rows[case.label] = race(functools.partial(contender, index), peers, options.repeats)
        row["GFLOP/s"] = case.operations / row["warm (s)"] / 1e9
    print(f"jax {jax.__version__}, {os.cpu_count()} cores\n\n{table(rows)}")


if __name__ == "__main__":
    main()
