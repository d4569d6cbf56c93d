"""Measures many snapshots of runs in one pass over the data."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sgdjax._pytree import PyTree, pytree, static
from sgdjax._traces.fingerprints import trace_fingerprint
from sgdjax.engine import derivatives, sparse_rows
from sgdjax.engine.metric_tiling import MetricTiling
from sgdjax.engine.rewriting import rewritten
from sgdjax.engine.step import Carry
from sgdjax.problems import Problem

#: Always measured: 1 where every parameter is finite, else 0.
FINITE = "finite"
#: The metrics that differentiate the loss, and about how many passes over the data each costs.
_PASSES = {"gradient_norm": 3, "noise_scale": 30, "top_curvature": 200}


class Snapshot(NamedTuple):
    """What a run's metrics are measured on: its `Method.eval_params`, and the model's state."""

    params: PyTree
    model_state: PyTree


@pytree
class Metrics:
    """What to measure.

    Attributes:
        test: The held-out problem, or None.
        optimum: The parameters that `squared_distance` is taken from, or None.
        names: The built-in metrics of `sj.sweep`, but for suboptimality.
        functions: The user's functions of the parameters, as (name, function) pairs.
        validation: The held-out problem that may choose settings, or None.
    """

    test: Problem | None
    optimum: PyTree
    names: tuple[str, ...] = static()
    functions: tuple[tuple[str, Callable[[PyTree], Any]], ...] = static(default=())
    validation: Problem | None = None

    @property
    def held_out(self) -> dict[str, Problem]:
        """Each held-out problem by the name of its field, which begins those of its metrics."""
        given = {"test": self.test, "validation": self.validation}
        return {name: data for name, data in given.items() if data is not None}

    @property
    def all_names(self) -> tuple[str, ...]:
        return FINITE, *self.names, *(name for name, _ in self.functions)

    @property
    def differentiating(self) -> tuple[str, ...]:
        """Those of `names` that take derivatives, and so need more memory than the rest."""
        return tuple(name for name in self.names if name in _PASSES)

    @property
    def passes(self) -> int:
        """About how many passes over the data a snapshot costs."""
        return 1 + sum(_PASSES[name] for name in self.differentiating)

    def fingerprint(self, problem: Problem, shapes: Carry) -> str:
        """A hash of what the metrics now compute, on runs of these shapes."""
        snapshot = Snapshot(shapes.params, shapes.model_state)
        return trace_fingerprint(_measure_somehow, problem.on_device(), self, snapshot)


def measure_group(
    problem: Problem, metrics: Metrics, snapshots: Snapshot, tiling: MetricTiling
) -> jax.Array:
    """The metrics of snapshots that lie along one axis, in the order of `all_names`."""
    measure = functools.partial(_measure, problem, metrics, tiling=tiling)
    count = len(jax.tree.leaves(snapshots)[0])
    if tiling.is_sparse:
        return jax.vmap(measure)(snapshots, _means(problem, metrics, snapshots, tiling))
    if not tiling.shares_products:
        return jax.lax.map(measure, snapshots)
    if not metrics.differentiating:
        return jax.vmap(measure)(snapshots)
    # A size that divides the count leaves no remainder to compile.
    size = max(size for size in range(1, tiling.derivative.snapshots + 1) if count % size == 0)
    return jax.lax.map(measure, snapshots, batch_size=size)


def measure_in_place(
    problem: Problem, metrics: Metrics, snapshots: Snapshot, count: Any, tiling: MetricTiling
) -> jax.Array:
    """The metrics at the first `count` stops of snapshots by (job, stop, seed, point)."""
    measure = functools.partial(measure_group, problem, metrics, tiling=tiling)

    def over_runs(runs: Snapshot) -> jax.Array:
        if not metrics.differentiating:
            return jax.vmap(jax.vmap(measure))(runs)
        shape = jax.tree.leaves(runs)[0].shape[:3]
        flat = jax.tree.map(lambda leaf: leaf.reshape(math.prod(shape), *leaf.shape[3:]), runs)
        return measure(flat).reshape(*shape, -1)

    def fill(stop: jax.Array, values: jax.Array) -> jax.Array:
        runs = jax.tree.map(lambda leaf: leaf[:, stop], snapshots)
        first = jax.tree.map(lambda leaf: leaf[:1, :1, :1], runs)
        # Runs that start from the same parameters need one measurement between them.
        alike = jax.tree.map(lambda leaf, one: jnp.all(leaf == one), runs, first)
        return jax.lax.cond(
            jnp.array(jax.tree.leaves(alike)).all(),
            lambda: values.at[:, stop].set(over_runs(first)),
            lambda: values.at[:, stop].set(over_runs(runs)),
        )

    shape = *jax.tree.leaves(snapshots)[0].shape[:4], len(metrics.all_names)
    return jax.lax.fori_loop(0, count, fill, jnp.zeros(shape))


def _measure_somehow(problem: Problem, metrics: Metrics, snapshot: Snapshot) -> jax.Array:
    return _measure(problem, metrics, snapshot, tiling=MetricTiling(rows=64, group=None))


def _measure(
    problem: Problem,
    metrics: Metrics,
    snapshot: Snapshot,
    known_means: dict[str, jax.Array] | None = None,
    *,
    tiling: MetricTiling,
) -> jax.Array:
    params = snapshot.params
    means = _means(problem, metrics, snapshot, tiling) if known_means is None else known_means

    def built_in(name: str) -> jax.Array:
        if name in means:
            # A held-out loss says how well the model predicts, so it has no regulariser.
            return means[name] + problem.regularizer(params) if name == "loss" else means[name]
        if name == "squared_distance":
            return _total(lambda x, best: jnp.square(x - best), params, metrics.optimum)
        if name == "nonzeros":
            return _total(lambda x: x != 0, params)
        if name == "gradient_norm":
            return _gradient_norm(problem, snapshot, tiling)
        probe = derivatives.Probe(rewritten(problem, tiling.unfolds), *snapshot)
        if name == "noise_scale":
            return derivatives.noise_scale(
                probe, tiling.derivative.rows, tiling.derivative.gradients
            )
        return derivatives.top_curvature(probe, tiling.derivative.rows)

    values = [
        # Only a number that is not finite gives NaN here, and a float sum is the fastest kind.
        _total(lambda x: x - x, params) == 0,
        *map(built_in, metrics.names),
        *(function(problem.combine(*snapshot)) for _, function in metrics.functions),
    ]
    return jnp.stack([jnp.asarray(value, float) for value in values])


def _means(
    problem: Problem, metrics: Metrics, snapshot: Snapshot, tiling: MetricTiling
) -> dict[str, jax.Array]:
    """The losses and accuracies. In one pass over a data set, XLA runs the model once for both."""
    means: dict[str, jax.Array] = {}
    by_prefix = {"": problem} | {f"{name}_": data for name, data in metrics.held_out.items()}
    for prefix, data in by_prefix.items():
        if kinds := [kind for kind in ("loss", "accuracy") if prefix + kind in metrics.names]:
            scorer = _sparse_scorer if tiling.is_sparse else _scorer
            found = _mean(data, scorer(rewritten(data, tiling.unfolds), snapshot, kinds), tiling)
            means |= {prefix + kind: mean for kind, mean in zip(kinds, found, strict=True)}
    return means


def _scorer(problem: Problem, snapshot: Snapshot, kinds: list[str]) -> Callable[[PyTree], PyTree]:
    """A function from examples to their losses or hits, as `kinds` says."""
    functions = {
        "loss": functools.partial(_losses, problem, snapshot),
        "accuracy": functools.partial(problem.hits, *snapshot),
    }
    return lambda examples: [functions[kind](examples) for kind in kinds]


def _sparse_scorer(problem: Any, group: Snapshot, kinds: list[str]) -> Callable[[PyTree], PyTree]:
    """`_scorer` for a whole group of snapshots, whose weights for a feature lie side by side."""
    count, _, *classes = group.params.shape
    used = math.prod(classes, start=count)
    columns = sparse_rows.side_by_side(group.params, used + -used % 16 if used > 4 else used)
    functions = {"loss": problem.weighted_losses, "accuracy": problem.weighted_hits}

    def scores(examples: PyTree) -> PyTree:
        extents, *rest = examples
        products = sparse_rows.products(problem.X, extents, columns)[:, :used]
        predictions = products.reshape(len(extents), count, *classes)
        rest = jax.tree.map(lambda leaf: jnp.repeat(leaf[:, None], count, axis=1), rest)
        found = [functions[kind](predictions, *rest) for kind in kinds]
        # Fused into the sum that follows, the losses would get no SIMD.
        return jax.lax.optimization_barrier(found)

    return scores


def _losses(problem: Problem, snapshot: Snapshot, examples: PyTree) -> jax.Array:
    return problem.losses(*snapshot, examples, jax.random.key(0), False)[0]


def _gradient_norm(problem: Problem, snapshot: Snapshot, tiling: MetricTiling) -> jax.Array:
    """The norm of the gradient of the metric `loss`, or with a prox, of the gradient mapping."""
    tiling = dataclasses.replace(tiling, rows=tiling.derivative.rows)
    smooth, params = rewritten(problem.smooth_part(), tiling.unfolds), snapshot.params

    def loss(params: PyTree) -> jax.Array:
        losses = functools.partial(_losses, smooth, snapshot._replace(params=params))
        return _mean(smooth, losses, tiling, recomputes=True) + smooth.regularizer(params)

    gradient = jax.grad(loss)(params)
    if problem.has_prox:
        # All runs take a step size of 1 here, so that their values can be compared.
        gradient = optax.tree.sub(params, problem.prox(optax.tree.sub(params, gradient), 1.0))
    return jnp.sqrt(_total(jnp.square, gradient))


def _total(term: Callable[..., jax.Array], *trees: PyTree) -> jax.Array:
    return jnp.asarray(sum(jnp.sum(leaf) for leaf in jax.tree.leaves(jax.tree.map(term, *trees))))


def _mean(
    problem: Problem,
    scores: Callable[[PyTree], PyTree],
    tiling: MetricTiling,
    recomputes: bool = False,
) -> Any:
    """The mean score over the data, in chunks of equal size, about `tiling.rows` at most.

    If it `recomputes`, a backward pass holds the activations of only one chunk at a time.
    """
    chunks = -(-problem.n // tiling.rows)
    rows = -(-problem.n // chunks)
    if tiling.group and not problem.mixes_examples:
        # A CPU is faster on whole SIMD vectors.
        rows += -rows % 16

    def chunk_sums(first: jax.Array) -> PyTree:
        indices = first + jnp.arange(rows, dtype=jnp.int32)
        is_new = (indices < problem.n).astype(float)

        def total(values: jax.Array) -> jax.Array:
            values = values.astype(float)
            # A CPU is faster at the product; an accelerator fuses the sum into the loss.
            return is_new @ values if tiling.group else jnp.sum(values * is_new)

        return jax.tree.map(total, scores(problem.take(jnp.minimum(indices, problem.n - 1))))

    firsts = rows * jnp.arange(chunks, dtype=jnp.int32)
    sums = jax.lax.map(jax.checkpoint(chunk_sums) if recomputes else chunk_sums, firsts)
    return jax.tree.map(lambda sums: sums.sum(axis=0) / problem.n, sums)
