"""sgdjax and its JAX peers. Each takes a case and its data, and gives a function to time.

That function returns the losses by batch size, step size, seed and record.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdjax as sj
from scripts.benchmarks.cases import Case, mlp_start

Run = Callable[[], np.ndarray]
_OPTAX = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "adagrad": functools.partial(optax.adagrad, initial_accumulator_value=0.0, eps=1e-14),
    "rmsprop": functools.partial(optax.rmsprop, eps=1e-7, eps_in_sqrt=False),
    "adam": functools.partial(optax.adam, eps=1e-7),
}


def losses(model: str, params: Any, X: jax.Array, y: jax.Array) -> jax.Array:
    if model == "mlp":
        hidden = jax.nn.relu(X @ params["hidden"] + params["hidden_bias"])
        logits = hidden @ params["output"] + params["output_bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y)
    if model == "softmax":
        return optax.softmax_cross_entropy_with_integer_labels(X @ params, y)
    if model == "ridge":
        return optax.l2_loss(X @ params, y)
    if model == "svm":
        return optax.hinge_loss(X @ params, y)
    return jax.nn.softplus(-y * (X @ params))


def _mlp_loss(params: Any, example: Any) -> jax.Array:
    return losses("mlp", params, *example)


def sgdjax(case: Case, X: np.ndarray, y: np.ndarray) -> Run:
    if case.model == "mlp":
        problem = sj.problems.from_loss(_mlp_loss, (X, y), mlp_start(X.shape[1], y.max() + 1))
    else:
        problem = getattr(sj.problems, case.model)(X, y)
    return lambda: (
        sj.sweep(
            problem,
            optimizer=getattr(sj.optim, case.optimizer),
            batch_size=case.batch_sizes,
            learning_rate=case.learning_rates,
            seeds=case.seeds,
            epochs=case.epochs,
            records=case.records,
            metrics=["loss"],
            keep_params=False,
            progress=False,
        )["loss"].values
    )


def tuned_jax(case: Case, X: np.ndarray, y: np.ndarray, *, distinct: bool = False) -> Run:
    """One jit for each batch size, vmapped over seeds and step sizes, scanning indices drawn ahead.

    Its records are evenly spaced, so where they do not divide the steps it takes a few less.
    """
    n, width = X.shape
    l2 = 0.0 if case.model == "mlp" else 1 / n
    if case.model == "mlp":
        start = mlp_start(width, y.max() + 1)
    else:
        start = np.zeros((width, y.max() + 1) if case.model == "softmax" else width)
    dtype = jax.dtypes.canonicalize_dtype(float)
    arguments = jax.device_put((X.astype(dtype, copy=False), y, start, case.learning_rates))

    def objective(params: Any, X: jax.Array, y: jax.Array) -> jax.Array:
        mean = losses(case.model, params, X, y).mean()
        return mean + l2 / 2 * jnp.sum(params**2) if l2 else mean

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def sweep(batch_size: int, steps: int, X: Any, y: Any, start: Any, rates: Any) -> jax.Array:
        def one_run(rate: jax.Array, key: jax.Array) -> jax.Array:
            optimizer = _OPTAX[case.optimizer](rate)

            def step(carry: Any, drawn: jax.Array) -> tuple[Any, None]:
                params, state = carry
                rows = jax.random.choice(drawn, n, (batch_size,), False) if distinct else drawn
                batch = (array.at[rows].get(mode="promise_in_bounds") for array in (X, y))
                updates, state = optimizer.update(jax.grad(objective)(params, *batch), state)
                return (optax.apply_updates(params, updates), state), None

            def to_next_record(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
                if distinct:
                    draws = jax.random.split(key, steps)
                else:
                    draws = jax.random.randint(key, (steps, batch_size), 0, n)
                carry, _ = jax.lax.scan(step, carry, draws)
                return carry, objective(carry[0], X, y)

            keys = jax.random.split(key, case.records)
            _, recorded = jax.lax.scan(to_next_record, (start, optimizer.init(start)), keys)
            return jnp.append(objective(start, X, y), recorded)

        keys = jax.vmap(jax.random.key)(jnp.arange(case.seeds))
        return jax.vmap(jax.vmap(one_run, (None, 0)), (0, None))(rates, keys)

    def run() -> np.ndarray:
        # The same arithmetic as sgdjax: full float32 products, which a CPU gives anyway.
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            return np.array(
                [
                    sweep(size, max(1, case.steps(n, size) // case.records), *arguments)
                    for size in case.batch_sizes
                ]
            )

    return run


def everyday_optax(case: Case, X: np.ndarray, y: np.ndarray) -> Run:
    """As `tuned_jax`, with `jax.random.choice(replace=False)` at each step."""
    return tuned_jax(case, X, y, distinct=True)
