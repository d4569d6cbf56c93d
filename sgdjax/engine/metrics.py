"""Measures many snapshots of runs in one pass over the data."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdjax import _xla
from sgdjax._fingerprint import trace_fingerprint
from sgdjax._pytree import PyTree, pytree, static
from sgdjax.engine.backends import Tiling
from sgdjax.engine.backends.base import CHEAP_PADDING
from sgdjax.engine.devices import Devices
from sgdjax.engine.rewriting import rewritten
from sgdjax.engine.step import Carry
from sgdjax.engine.workload import Workload, clip, even_part
from sgdjax.problems import Problem

#: Always measured: 1 where every parameter is finite, else 0.
FINITE = "finite"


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
        names: Some of loss, accuracy, test_loss, test_accuracy and squared_distance.
        functions: The user's functions of the parameters, as (name, function) pairs.
    """

    test: Problem | None
    optimum: PyTree
    names: tuple[str, ...] = static()
    functions: tuple[tuple[str, Callable[[PyTree], Any]], ...] = static(default=())

    @property
    def all_names(self) -> tuple[str, ...]:
        return FINITE, *self.names, *(name for name, _ in self.functions)

    def fingerprint(self, problem: Problem, shapes: Carry) -> str:
        """A hash of what the metrics now compute, on runs of these shapes."""
        snapshot = Snapshot(shapes.params, shapes.model_state)
        return trace_fingerprint(_measure_somehow, problem.on_device(), self, snapshot)


@dataclasses.dataclass(frozen=True)
class MetricTiling:
    """How the measuring is cut up.

    Attributes:
        rows: Examples in one matrix product.
        group: Snapshots that the host gathers for one call. None measures each tile's in place.
        is_serial: Whether each operation keeps to one core of a CPU.
        skipped_passes: Those of XLA's passes for a CPU that would make this program slower.
        unfolds: Whether convolutions are computed as matrix products.
    """

    rows: int
    group: int | None
    is_serial: bool = False
    skipped_passes: tuple[str, ...] = ()
    unfolds: bool = False

    @classmethod
    def choose(cls, n: int, workload: Workload, tiling: Tiling, devices: Devices) -> "MetricTiling":
        """For runs on `n` examples."""
        example, activations = workload.example, workload.activations + workload.patches
        unfolds = devices.is_cpu and workload.patches > 0
        if not devices.shares_host_memory:
            row = example + workload.jobs * tiling.seeds * tiling.points * activations
            return cls(clip(min(2**28, devices.budget / 2) / row, 1, n), None, unfolds=unfolds)
        # The predictions should stay in the L2 cache, unless long rows pay for more.
        cached, rows = 2**11 * (128 + example), 512 if example > 256 else 256
        most = min(clip(cached / (rows * activations), 16, 512), clip(2**21 / workload.model, 1))
        at_record = min(tiling.seeds_per_task, workload.seeds) * workload.points
        count, cost = at_record * (workload.records - 1) + 1, n * workload.model
        # A group of the usual size needs no new program, but its padding is work for nothing.
        group, costly = min(most, 128), 25 * CHEAP_PADDING
        if count * cost > 2 * costly or (group - count) * cost > costly / 5:
            # Every segment ends on a padded group, so keep it quick, unless one record fills it.
            group = even_part(count, min(most, max(costly / cost, at_record + 1)))
        is_multiclass = workload.is_linear and workload.has_matrices
        return cls(
            clip(cached / (group * activations), 64, rows),
            group,
            is_serial=workload.seeds >= devices.threads,
            skipped_passes=(_xla.LIBRARY_CALLS,) if is_multiclass else (),
            unfolds=unfolds,
        )


def measure_group(
    problem: Problem, metrics: Metrics, snapshots: Snapshot, tiling: MetricTiling
) -> jax.Array:
    """The metrics of snapshots that lie along one axis, in the order of `all_names`."""
    return jax.vmap(functools.partial(_measure, problem, metrics, tiling=tiling))(snapshots)


def measure_in_place(
    problem: Problem, metrics: Metrics, snapshots: Snapshot, count: Any, tiling: MetricTiling
) -> jax.Array:
    """The metrics at the first `count` stops of snapshots by (job, stop, seed, point)."""
    over_runs = jax.vmap(
        jax.vmap(functools.partial(measure_group, problem, metrics, tiling=tiling))
    )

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
    return _measure(problem, metrics, snapshot, MetricTiling(rows=64, group=None))


def _measure(
    problem: Problem, metrics: Metrics, snapshot: Snapshot, tiling: MetricTiling
) -> jax.Array:
    params = snapshot.params

    def built_in(name: str) -> jax.Array:
        data = metrics.test if name.startswith("test_") and metrics.test else problem
        data = rewritten(data, tiling.unfolds)
        if name.endswith("accuracy"):
            return _mean(data, lambda examples: data.hits(*snapshot, examples), tiling)
        if name == "squared_distance":
            return _total(lambda x, best: jnp.square(x - best), params, metrics.optimum)
        key = jax.random.key(0)
        mean = _mean(data, lambda rows: data.losses(*snapshot, rows, key, False)[0], tiling)
        # A held-out loss says how well the model predicts, which the regulariser has no part in.
        return mean + problem.regularizer(params) if name == "loss" else mean

    values = [
        _total(lambda x: ~jnp.isfinite(x), params) == 0,
        *map(built_in, metrics.names),
        *(function(problem.combine(*snapshot)) for _, function in metrics.functions),
    ]
    return jnp.stack([jnp.asarray(value, float) for value in values])


def _total(term: Callable[..., jax.Array], *trees: PyTree) -> jax.Array:
    return jnp.asarray(sum(jnp.sum(leaf) for leaf in jax.tree.leaves(jax.tree.map(term, *trees))))


def _mean(
    problem: Problem, scores: Callable[[PyTree], jax.Array], tiling: MetricTiling
) -> jax.Array:
    """The mean score over the data, in chunks of equal size, about `tiling.rows` at most."""
    chunks = -(-problem.n // tiling.rows)
    rows = -(-problem.n // chunks)
    if tiling.group and not problem.mixes_examples:
        # A CPU is faster on whole SIMD vectors.
        rows += -rows % 16

    def chunk_sum(first: jax.Array) -> jax.Array:
        indices = first + jnp.arange(rows, dtype=jnp.int32)
        examples = problem.take(jnp.minimum(indices, problem.n - 1))
        values, is_new = scores(examples).astype(float), (indices < problem.n).astype(float)
        # A CPU is faster at the product; an accelerator fuses the sum into the loss.
        return values @ is_new if tiling.group else jnp.sum(values * is_new)

    return jnp.sum(jax.lax.map(chunk_sum, rows * jnp.arange(chunks, dtype=jnp.int32))) / problem.n
