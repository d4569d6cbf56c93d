"""Measures many snapshots in one pass over the data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree, pytree, static
from sgdjax.engine.layout import MetricLayout
from sgdjax.engine.loop import Snapshot
from sgdjax.problems import Problem

#: Always measured: 1 where every parameter is finite, else 0.
FINITE = "finite"


@pytree
class Metrics:
    """What to measure.

    Attributes:
        test: The held-out problem, or None.
        optimum: The parameters that `squared_distance` is taken from, or None.
        names: Some of loss, accuracy, test_loss, test_accuracy and squared_distance.
        functions: The user's functions of the parameters, as (name, function) pairs.
        edition: As in `MethodFactory`.
    """

    test: Problem | None
    optimum: PyTree
    names: tuple[str, ...] = static()
    functions: tuple[tuple[str, Callable[[PyTree], Any]], ...] = static(default=())
    edition: str = static(default="")

    @property
    def all_names(self) -> tuple[str, ...]:
        return FINITE, *self.names, *(name for name, _ in self.functions)


def measure(
    problem: Problem, metrics: Metrics, snapshot: Snapshot, layout: MetricLayout
) -> jax.Array:
    """The metrics of one snapshot, in the order of `all_names`. Vmap it to share the data pass."""
    params = snapshot.params

    def built_in(name: str) -> jax.Array:
        data = metrics.test if name.startswith("test_") and metrics.test else problem
        if name.endswith("accuracy"):
            return _mean(data, lambda examples: data.hits(*snapshot, examples), layout)
        if name == "squared_distance":
            return _total(lambda x, best: jnp.square(x - best), params, metrics.optimum)
        key = jax.random.key(0)
        mean = _mean(data, lambda rows: data.losses(*snapshot, rows, key, False)[0], layout)
        # A held-out loss says how well the model predicts, which the regulariser has no part in.
        return mean + problem.regularizer(params) if name == "loss" else mean

    with full_precision(layout.precision):
        values = [
            _total(lambda x: ~jnp.isfinite(x), params) == 0,
            *map(built_in, metrics.names),
            *(function(params) for _, function in metrics.functions),
        ]
    return jnp.stack([jnp.asarray(value, float) for value in values])


def _total(term: Callable[..., jax.Array], *trees: PyTree) -> jax.Array:
    return jnp.asarray(sum(jnp.sum(leaf) for leaf in jax.tree.leaves(jax.tree.map(term, *trees))))


def _mean(
    problem: Problem, scores: Callable[[PyTree], jax.Array], layout: MetricLayout
) -> jax.Array:
    """The mean score over the data, in chunks of equal size, about `layout.rows` at most."""
    chunks = -(-problem.n // layout.rows)
    rows = -(-problem.n // chunks)
    if layout.runs and not problem.mixes_examples:
        # A CPU is faster on whole vectors.
        rows += -rows % 16

    def chunk_sum(first: jax.Array) -> jax.Array:
        indices = first + jnp.arange(rows, dtype=jnp.int32)
        examples = problem.take(jnp.minimum(indices, problem.n - 1))
        values, is_new = scores(examples).astype(float), (indices < problem.n).astype(float)
        # A CPU is faster at the product; an accelerator fuses the sum into the loss.
        return values @ is_new if layout.runs else jnp.sum(values * is_new)

    return jnp.sum(jax.lax.map(chunk_sum, rows * jnp.arange(chunks, dtype=jnp.int32))) / problem.n
