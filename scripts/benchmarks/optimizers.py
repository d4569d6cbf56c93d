"""Each update rule against Optax's own, and the times of a gradient check and the playground."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdjax import checks, optim

PAIRS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "sgd": (optim.sgd, optax.sgd),
    "momentum": (optim.momentum, lambda rate: optax.sgd(rate, 0.9)),
    "Nesterov": (
        lambda rate: optim.momentum(rate, nesterov=True),
        lambda rate: optax.sgd(rate, 0.9, nesterov=True),
    ),
    "adagrad": (optim.adagrad, optax.adagrad),
    "rmsprop": (optim.rmsprop, lambda rate: optax.rmsprop(rate, eps_in_sqrt=False)),
    "adam": (optim.adam, optax.adam),
    "polyak": (optim.polyak, optax.polyak_sgd),
    "lbfgs": (optim.lbfgs, optax.lbfgs),
}
STEPS_BY_SIZE = {128: 100_000, 100_000: 50}
REPEATS = 31


def training_loop(factory: Callable[..., Any], size: int, steps: int) -> Callable[[], Any]:
    """A compiled run on a loss so cheap that the rule is most of the work."""
    targets = jnp.asarray(np.random.default_rng(0).normal(size=(7, size)), jnp.float32)

    @jax.jit
    def run(rate: jax.Array, targets: jax.Array) -> jax.Array:
        optimizer = optax.with_extra_args_support(factory(rate))

        def step(index: jax.Array, carry: Any) -> Any:
            # A moving target keeps the run from converging into denormal numbers.
            def loss(w: jax.Array) -> jax.Array:
                return jnp.sum((w - targets[index % len(targets)]) ** 2) / 2

            w, state = carry
            value, grad = jax.value_and_grad(loss)(w)
            updates, state = optimizer.update(grad, state, w, value=value, grad=grad, value_fn=loss)
            return optax.apply_updates(w, updates), state

        start = jnp.zeros(size)
        return jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0]

    run(0.1, targets).block_until_ready()
    return lambda: run(0.1, targets).block_until_ready()


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare_rules() -> None:
    print("| rule | parameters | sgdjax, µs a step | Optax, µs a step | ratio |")
    print("|---|--:|--:|--:|--:|")
    for name, factories in PAIRS.items():
        for size, steps in STEPS_BY_SIZE.items():
            steps = steps // 25 if name == "lbfgs" else steps
            loops = [training_loop(factory, size, steps) for factory in factories]
            # Taking turns gives both the same share of whatever else the machine is doing.
            turns = [[seconds(loop) / steps * 1e6 for loop in loops] for _ in range(REPEATS)]
            ours, theirs = np.median(turns, axis=0)
            ratio = statistics.median(a / b for a, b in turns)
            print(f"| {name} | {size:,} | {ours:.4g} | {theirs:.4g} | {ratio:.2f} |")


def time_gradcheck() -> None:
    random = np.random.default_rng(0)
    X, y = random.normal(size=(64, 99)).astype(np.float32), random.normal(size=64)
    shapes = {"hidden": (99, 100), "out": (100,)}
    params = {name: np.float32(random.normal(size=shape) / 10) for name, shape in shapes.items()}

    def loss(p: Any) -> jax.Array:
        return jnp.mean((jnp.tanh(X @ p["hidden"]) @ p["out"] - y) ** 2)

    def spoiled(p: Any) -> Any:
        gradient = jax.tree.map(np.array, jax.jit(jax.grad(loss))(p))
        gradient["hidden"][12, 34] *= 1.01
        return gradient

    print("| gradcheck of a network with 10,000 parameters | seconds, with compilation | errors |")
    print("|---|--:|---|")
    for case, grad in ("right", None), ("one coordinate 1% off", spoiled):
        jax.clear_caches()
        start = time.perf_counter()
        report = checks.gradcheck(loss, params, grad=grad)
        named = ", ".join(f"`{error.path}`" for error in report.errors) or "none"
        print(f"| {case} | {time.perf_counter() - start:.2f} | {named} |")


def time_playground() -> None:
    """In a process of its own, as a user builds it."""
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "page.html"
        script = "import sys, sgdjax as sj; sj.playground().save(sys.argv[1])"
        took = seconds(lambda: subprocess.run([sys.executable, "-c", script, page], check=True))
        print("| playground | seconds, with imports and compilation | MB |")
        print("|---|--:|--:|")
        print(f"| the default page | {took:.1f} | {page.stat().st_size / 1e6:.2f} |")


def main() -> None:
    for table in compare_rules, time_gradcheck, time_playground:
        table()
        print()


if __name__ == "__main__":
    main()
