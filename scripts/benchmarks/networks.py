"""Times sweeps of neural networks beside their peers: `python -m scripts.benchmarks.networks`.

Every contender trains the same Flax module with Adam, from a fresh start for each seed, and
measures it as often. As in `sweeps`, each has a process of its own, and they take turns.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdjax as sj
from scripts.benchmarks.cases import Run, arrays
from scripts.benchmarks.sweeps import OURS, TUNED, check_agreement, table

THREADS, PRODUCTS = "a run a thread", "and products"
_CLASSES, _ROWS_AT_ONCE = 5, 256
#: The features and the labels.
Data = tuple[np.ndarray, np.ndarray]
#: From a name to a function that builds that contender once, and gives the same one from then on.
Contender = Callable[[str], Callable[[], Run]]
Clock = Callable[[], float]


class MLP(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(_CLASSES)(x)


class CNN(nn.Module):
    """Halves each axis after each layer: a signal's by a stride, and an image's by pooling."""

    widths: tuple[int, ...]
    convolve: Any = None
    pool: Any = nn.avg_pool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = functools.partial(nn.Conv, conv_general_dilated=self.convolve)
        for width in self.widths:
            if x.ndim == 3:
                x = nn.relu(conv(width, (3,), strides=2)(x))
            else:
                x = self.pool(nn.relu(conv(width, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(_CLASSES)(x.reshape(len(x), -1))


class Transformer(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(self.widths[0])(x)
        x += self.param("positions", nn.initializers.normal(), x.shape[1:])
        for width in self.widths:
            x += nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x))
            x += nn.Dense(width)(nn.gelu(nn.Dense(2 * width)(nn.LayerNorm()(x))))
        return nn.Dense(_CLASSES)(x.mean(axis=1))


class GRU(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.widths:
            x = nn.RNN(nn.GRUCell(width))(x)
        return nn.Dense(_CLASSES)(x[:, -1])


@dataclasses.dataclass(frozen=True)
class NetworkCase:
    """One sweep, on `n` random examples of this `shape`.

    With default metrics, it also has held-out data, 50 records and the final parameters.
    """

    module: Any
    shape: tuple[int, ...]
    batch_size: int
    steps: int
    seeds: int = 4
    step_sizes: int = 2
    n: int = 2048
    has_default_metrics: bool = False

    @property
    def label(self) -> str:
        shapes = jax.eval_shape(self.module.init, jax.random.key(0), np.ones((1, *self.shape)))
        parts = [
            f"{type(self.module).__name__} on {' x '.join(map(str, self.shape))}",
            f"{sum(leaf.size for leaf in jax.tree.leaves(shapes)):,} parameters",
            f"b = {self.batch_size}",
            f"{self.seeds} x {self.step_sizes} runs",
        ]
        parts += ["max pooling"] * (getattr(self.module, "pool", None) is nn.max_pool)
        return ", ".join(parts + ["default metrics"] * self.has_default_metrics)

    @property
    def records(self) -> int:
        return 50 if self.has_default_metrics else 2

    @property
    def learning_rates(self) -> np.ndarray:
        return 0.001 * 0.7 ** np.arange(self.step_sizes)

    def data(self) -> list[Data]:
        """The training data, and then any held-out data."""
        X, y = arrays(f"{self.n * 5 // 4}x{math.prod(self.shape)}", "mlp", None)
        X = X.reshape(-1, *self.shape) / X.std()
        parts = [(X[: self.n], y[: self.n]), (X[self.n :], y[self.n :])]
        return parts[: 1 + self.has_default_metrics]


CASES = [
    NetworkCase(MLP((36,)), (22,), 4, 16_000, seeds=8, step_sizes=4),
    NetworkCase(MLP((96, 64)), (64,), 8, 4000, step_sizes=4),
    NetworkCase(MLP((96, 64)), (64,), 128, 1000, step_sizes=4),
    NetworkCase(MLP((256, 128)), (256,), 16, 800),
    NetworkCase(MLP((768, 512)), (784,), 8, 150, seeds=2, n=1024),
    NetworkCase(MLP((768, 512)), (784,), 64, 60, seeds=2, n=1024),
    NetworkCase(MLP((100, 100)), (40,), 32, 1000, step_sizes=4, has_default_metrics=True),
    NetworkCase(CNN((24, 24, 24)), (48, 1), 64, 400),
    NetworkCase(CNN((16, 32)), (16, 16, 3), 32, 60, n=1024),
    NetworkCase(CNN((12, 20), pool=nn.max_pool), (20, 20, 1), 48, 60, n=1024),
    NetworkCase(Transformer((32, 32)), (16, 4), 16, 120, n=1024),
    NetworkCase(GRU((32,)), (16, 4), 32, 300, n=1024),
    # The last is for an accelerator, and runs on a CPU only if `--cases` names it.
    NetworkCase(CNN((32, 64)), (28, 28, 1), 128, 200, seeds=8, step_sizes=4, n=8192),
]


def sgdjax(case: NetworkCase, train: Data, *test: Data) -> Run:
    problem = sj.problems.from_module(case.module, *train)
    if case.has_default_metrics:
        options: dict[str, Any] = {"test": problem.held_out(*test[0])}
    else:
        options = {"metrics": ["loss"], "keep_params": False}
    return lambda: (
        sj.sweep(
            problem,
            optimizer=sj.optim.adam,
            batch_size=case.batch_size,
            learning_rate=case.learning_rates,
            seeds=case.seeds,
            steps=case.steps,
            records=case.records,
            progress=False,
            **options,
        )["loss"].values
    )


def vmapped(case: NetworkCase, *data: Data) -> Run:
    """One jit, vmapped over the seeds and the step sizes."""
    over_seeds = jax.vmap(functools.partial(_one_run, case), (None, None, 0))
    sweep, data = jax.jit(jax.vmap(over_seeds, (None, 0, None))), jax.device_put(data)
    return lambda: jax.device_get(sweep(data, case.learning_rates, np.arange(case.seeds)))[0]


def on_threads(case: NetworkCase, *data: Data) -> Run:
    return each_on_a_thread(
        functools.partial(_one_run, case), data, case.learning_rates, case.seeds
    )


def each_on_a_thread(function: Callable[..., Any], data: Any, rates: np.ndarray, seeds: int) -> Run:
    """One jitted run at a time on each core's thread, with each operation kept to that core."""
    serial = {
        "xla_cpu_multi_thread_eigen": False,
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    }
    runs, data = [*itertools.product(rates, range(seeds))], jax.device_put(data)
    one_run = jax.jit(function).lower(data, *runs[0]).compile(serial)

    def run() -> np.ndarray:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            losses = pool.map(lambda run: jax.device_get(one_run(data, *run))[0], runs)
        return np.reshape([*losses], (len(rates), seeds, -1))

    return run


def with_products(case: NetworkCase, *data: Data) -> Run:
    """`on_threads`, with the convolutions written as matrix products."""
    module = case.module.clone(convolve=_as_product)
    return on_threads(dataclasses.replace(case, module=module), *data)


def _as_product(x: jax.Array, kernel: jax.Array, strides: Any, padding: str, **_: Any) -> jax.Array:
    """Shifted slices of `x`, side by side, times the reshaped kernel."""
    window = kernel.shape[:-2]
    padding = jax.lax.padtype_to_pads(x.shape[1:-1], window, strides, padding)
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    spans = np.subtract(x.shape[1:-1], window) + 1
    slices = [x[:, *map(slice, at, at + spans, strides)] for at in np.ndindex(window)]
    patches = jnp.concatenate(slices, axis=-1)
    product = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return product.reshape(*patches.shape[:-1], -1)


def _one_run(case: NetworkCase, data: Any, rate: jax.Array, seed: jax.Array) -> Any:
    """The losses at each record, and with default metrics the rest of what a sweep returns."""
    optimizer, steps = optax.adam(rate, eps=1e-7), case.steps // case.records
    start_key, batch_key = jax.random.split(jax.random.key(seed))

    def scores(params: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
        logits, y = case.module.apply(params, batch[0]), batch[1]
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(y, _CLASSES))
        return losses.mean(), jnp.mean(logits.argmax(axis=-1) == y)

    def measured(params: Any, part: Any) -> Any:
        chunks = jax.tree.map(lambda x: x.reshape(-1, _ROWS_AT_ONCE, *x.shape[1:]), part)
        return jax.tree.map(jnp.mean, jax.lax.map(functools.partial(scores, params), chunks))

    def to_next_record(carry: Any, record: jax.Array) -> tuple[Any, Any]:
        key = jax.random.fold_in(batch_key, record)
        rows = jax.random.randint(key, (steps, case.batch_size), 0, case.n)

        def step(index: jax.Array, carry: Any) -> Any:
            batch = [x.at[rows[index]].get(mode="promise_in_bounds") for x in data[0]]
            grad, _ = jax.grad(scores, has_aux=True)(carry[0], batch)
            updates, state = optimizer.update(grad, carry[1])
            return optax.apply_updates(carry[0], updates), state

        # The start is a record after no steps, so that measuring is compiled only once.
        carry = jax.lax.fori_loop(0, jnp.where(record > 0, steps, 0), step, carry)
        (loss, _), *held_out = (measured(carry[0], part) for part in data)
        return carry, (loss, held_out)

    params = case.module.init(start_key, data[0][0][:1])
    (params, _), (losses, held_out) = jax.lax.scan(
        to_next_record, (params, optimizer.init(params)), jnp.arange(case.records + 1)
    )
    return losses, (held_out, params) if case.has_default_metrics else None


_BUILDERS = {OURS: sgdjax, TUNED: vmapped, THREADS: on_threads, PRODUCTS: with_products}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="*", help="positions in the list of cases")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-vmapped", action="store_true", help="leave out the vmapped peer")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--device", default="cpu", help="any other has only the vmapped peer")
    parser.add_argument("--length", type=int, default=1, help="multiplies the steps")
    options = parser.parse_args()
    os.environ.update(JAX_ENABLE_COMPILATION_CACHE="false", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if options.device != "cpu":
        # The same arithmetic as sgdjax, which a CPU gives unasked.
        os.environ.update(JAX_DEFAULT_MATMUL_PRECISION="highest")

    rows = {}
    usual = range(len(CASES) - 1) if options.device == "cpu" else [len(CASES) - 1]
    for index in options.cases or usual:
        peers = [TUNED] * (not options.no_vmapped) + [THREADS]
        peers += [PRODUCTS] * isinstance(CASES[index].module, CNN)
        row = rows[CASES[index].label] = race(
            functools.partial(contender, index, options.length),
            peers if options.device == "cpu" else [TUNED],
            options.repeats,
            time.process_time if options.cpu_time else time.perf_counter,
        )
        figures = (f"| {key} {value:.2f}" for key, value in row.items())
        print(index, CASES[index].label, *figures, file=sys.stderr, flush=True)
    clock = "CPU time" if options.cpu_time else "wall time"
    print(
        f"jax {jax.__version__}, {options.device}, {os.cpu_count()} cores, {clock}\n\n{table(rows)}"
    )


def race(
    contender: Contender, peers: list[str], repeats: int, clock: Clock = time.perf_counter
) -> dict[str, float]:
    """sgdjax's seconds, and how many times longer each peer takes, and the fastest of them."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in [OURS, *peers]
        }
        for ready in [pool.submit(_prepare, contender, name) for name, pool in pools.items()]:
            ready.result()
        first, *later = [
            {
                name: pool.submit(_timed, contender, name, clock).result()
                for name, pool in pools.items()
            }
            for _ in range(1 + repeats)
        ]
    check_agreement({name: losses for name, (_, losses) in first.items()})
    warm = {name: np.median([turn[name][0] for turn in later]) for name in pools}
    return {
        "warm (s)": warm[OURS],
        "fastest peer": min(warm[name] for name in peers) / warm[OURS],
        **{name: warm[name] / warm[OURS] for name in peers},
        "first call (s)": first[OURS][0],
        "fastest peer, first call": min(first[name][0] for name in peers) / first[OURS][0],
    }


@functools.cache
def contender(index: int, length: int, name: str) -> Callable[[], Run]:
    case = dataclasses.replace(CASES[index], steps=CASES[index].steps * length)
    return functools.cache(functools.partial(_BUILDERS[name], case, *case.data()))


def _prepare(contender: Contender, name: str) -> None:
    """Imports everything, makes the data and starts the device, none of which is timed."""
    _ = sj.sweep, sj.problems.from_module, jax.devices(), contender(name)


def _timed(contender: Contender, name: str, clock: Clock) -> tuple[float, np.ndarray]:
    """The first call goes all the way from NumPy arrays to losses."""
    began = clock()
    losses = contender(name)()()
    return clock() - began, losses


if __name__ == "__main__":
    main()
