"""The peer to beat: a sweep as an expert would write it in JAX and Optax."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from sklearn.linear_model import LogisticRegression

from scripts.benchmarks.cases import Case, Run, mlp_start

_OPTAX = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "adagrad": functools.partial(optax.adagrad, initial_accumulator_value=0.0, eps=1e-14),
    "rmsprop": functools.partial(optax.rmsprop, eps=1e-7, eps_in_sqrt=False),
    "adam": functools.partial(optax.adam, eps=1e-7),
    "adamw": optax.adamw,
    "polyak": lambda rate: optax.polyak_sgd(rate / 2, scaling=2.0),
    "lbfgs": optax.lbfgs,
}


class _Entries(NamedTuple):
    """Sparse rows that all have the same number of entries."""

    values: Any
    columns: Any

    def __matmul__(self, params: jax.Array) -> jax.Array:
        return jnp.sum(self.values * _rows(params, self.columns), -1)


def losses(model: str, params: Any, X: Any, y: jax.Array) -> jax.Array:
    if model == "mlp":
        hidden = jax.nn.relu(X @ params["hidden"] + params["hidden_bias"])
        logits = hidden @ params["output"] + params["output_bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y)
    if model == "softmax":
        return optax.softmax_cross_entropy_with_integer_labels(X @ params, y)
    if model == "ridge":
        return optax.l2_loss(X @ params, y)
    if model == "huber":
        return optax.huber_loss(X @ params, y)
    if model == "poisson":
        return jnp.exp(X @ params) - y * (X @ params) + jax.scipy.special.xlogy(y, y) - y
    if model == "svm":
        return optax.hinge_loss(X @ params, y)
    return jax.nn.softplus(-y * (X @ params))


def tuned_jax(case: Case, X: Any, y: np.ndarray, *, distinct: bool = False) -> Run:
    """One jit for each batch size, vmapped over seeds and step sizes, scanning indices drawn ahead.

    Its records are evenly spaced, so where they do not divide the steps it takes a few less.
    It draws any random batch with `randint`, which costs the least. A fixed order is shuffled by
    NumPy, cyclic batches are slices of the data, and a growing batch has a scan for each size.
    """
    n, width = X.shape
    l2 = 0.0 if case.model == "mlp" else 1 / n
    if case.model == "mlp":
        start = mlp_start(width, y.max() + 1)
    else:
        start = np.zeros((width, y.max() + 1) if case.model == "softmax" else width)
    optimum = _optimum(X, y) if case.has_default_metrics else None
    X = X.astype(jax.dtypes.canonicalize_dtype(float), copy=False)
    if scipy.sparse.issparse(X):
        X = _Entries(X.data.reshape(n, -1), X.indices.reshape(n, -1))
    arguments = jax.device_put(((X, y), start, case.learning_rates, optimum))

    def objective(params: Any, data: Any) -> jax.Array:
        mean = losses(case.model, params, *data).mean()
        if case.nonconvex:
            mean += case.nonconvex * jnp.sum(1 - 1 / (1 + params**2))
        return mean + l2 / 2 * jnp.sum(params**2) if l2 else mean

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def sweep(batch_size: int, steps: int, orders: Any, *arguments: Any) -> Any:
        data, start, rates, optimum = arguments

        def measured(params: Any) -> Any:
            distance = None if optimum is None else jnp.sum((params - optimum) ** 2)
            l1_term = case.l1 * jnp.abs(params).sum() if case.l1 else 0
            return objective(params, data) + l1_term, distance

        def one_run(rate: jax.Array, key: jax.Array, order: Any) -> Any:
            def decayed(step: jax.Array) -> jax.Array:
                return rate / (1 + step * (100 / (steps * case.records)))

            optimizer = _OPTAX[case.optimizer](decayed if case.decays else rate)
            optimizer = optax.with_extra_args_support(optimizer)

            def step(carry: Any, drawn: jax.Array) -> tuple[Any, None]:
                params, state, kept = carry
                rows = jax.random.choice(drawn, n, (batch_size,), False) if distinct else drawn
                if case.sampler in ("full", "cyclic"):
                    batch = data if case.sampler == "full" else drawn
                else:
                    batch = _rows(data, rows)
                on_batch = functools.partial(objective, data=batch)
                value, grad = jax.value_and_grad(on_batch)(params)
                if case.estimator == "svrg":
                    grad += kept[1] - jax.grad(on_batch)(kept[0])
                if case.estimator == "sarah":
                    grad += kept[1] - jax.grad(on_batch)(kept[0])
                    kept = params, grad
                if case.estimator == "saga":
                    grad, kept = _saga(params, batch, rows, *kept)
                extras = {"value": value}
                if case.optimizer == "lbfgs":
                    extras |= {"grad": grad, "value_fn": on_batch}
                updates, state = optimizer.update(grad, state, params, **extras)
                params = optax.apply_updates(params, updates)
                if case.l1:
                    params -= jnp.clip(params, -rate * case.l1, rate * case.l1)
                if case.is_averaged:
                    kept = kept[0] + params, kept[1] + 1
                return (params, state, kept), None

            def to_next_record(carry: Any, key: jax.Array, growth: int = 1) -> tuple[Any, Any]:
                shape = steps // growth, batch_size * growth
                if distinct:
                    draws = jax.random.split(key, steps)
                elif case.sampler == "shuffle_once":
                    draws = order.reshape(shape)
                elif case.sampler == "cyclic":
                    draws = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), data)
                else:
                    draws = jax.random.randint(key, shape, 0, n)
                if case.estimator in ("svrg", "sarah"):
                    # Its cases have a record in each epoch, so the anchors move as often.
                    carry = *carry[:2], (carry[0], jax.grad(objective)(carry[0], data))
                carry, _ = jax.lax.scan(step, carry, draws)
                return carry, measured(jnp.divide(*carry[2]) if case.is_averaged else carry[0])

            anchor = None if case.estimator == "minibatch" else (start, start)
            kept = (jnp.zeros(n), start) if case.estimator == "saga" else anchor
            carry = start, optimizer.init(start), (start, 0.0) if case.is_averaged else kept
            keys = jax.random.split(key, case.records)
            if case.sampler == "growing":
                records = []
                for epoch, own in enumerate(keys):
                    carry, record = to_next_record(carry, own, growth=2**epoch)
                    records.append(record)
                recorded = jax.tree.map(lambda *values: jnp.stack(values), *records)
            else:
                _, recorded = jax.lax.scan(to_next_record, carry, keys)
            return jax.tree.map(jnp.append, measured(start), recorded)

        keys = jax.vmap(jax.random.key)(jnp.arange(case.seeds))
        return jax.vmap(jax.vmap(one_run, (None, 0, 0)), (0, None, None))(rates, keys, orders)

    def run() -> np.ndarray:
        orders = None
        if case.sampler == "shuffle_once":
            rows = np.tile(np.arange(n, dtype=np.int32), (case.seeds, 1))
            orders = np.random.default_rng(0).permuted(rows, axis=1)
        # The same arithmetic as sgdjax: full float32 products, which a CPU gives anyway.
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            return np.array(
                [
                    sweep(size, max(1, case.steps(n, size) // case.records), orders, *arguments)[0]
                    for size in case.batch_sizes
                ]
            )

    return run


def everyday_optax(case: Case, X: np.ndarray, y: np.ndarray) -> Run:
    """As `tuned_jax`, with `jax.random.choice(replace=False)` at each step."""
    return tuned_jax(case, X, y, distinct=True)


def _rows(arrays: Any, rows: jax.Array) -> Any:
    return jax.tree.map(lambda array: array.at[rows].get(mode="promise_in_bounds"), arrays)


def _saga(params: Any, batch: Any, rows: Any, table: Any, mean: Any) -> tuple[Any, Any]:
    """For logistic regression, with one slope for each example in the table."""
    (X, y), n = batch, len(table)
    change = -y * jax.nn.sigmoid(-y * (X @ params)) - _rows(table, rows)
    total, table = change @ X, table.at[rows].add(change, mode="promise_in_bounds")
    return total / len(rows) + mean + params / n, (table, mean + total / n)


def _optimum(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    model = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-10)
    return model.fit(X.astype(float), y).coef_[0]
