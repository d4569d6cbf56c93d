"""The loop over one tile of runs: `Method.step_on`, vmapped over seeds and grid points."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental.layout import Layout as MemoryOrder
from jax.experimental.layout import with_layout_constraint
from jax.lax import optimization_barrier as barrier

from sgdjax._indexing import entry
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree, pytree
from sgdjax.engine import kernel, linear
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.layout import KernelLayout, Layout, LinearLayout
from sgdjax.engine.packing import for_packed, packed, unpacked
from sgdjax.engine.step import Carry, State, examples_of, key_of
from sgdjax.problems import Problem
from sgdjax.samplers import Batch, Sampler


class Data(NamedTuple):
    """What the steps read: the problem and, for a `LinearLayout`, its widened rows."""

    problem: Any
    rows: Any = None


class Snapshot(NamedTuple):
    """What metrics are measured on."""

    params: PyTree
    model_state: PyTree


@pytree
class Tile:
    """Runs that advance together: every seed at every point.

    Attributes:
        factory: Builds the method at a point.
        points: For each numeric setting, its value at each point.
        seeds: Unsigned 32-bit seeds.
    """

    factory: MethodFactory
    points: dict[str, Any]
    seeds: Any

    @property
    def keys(self) -> jax.Array:
        return jax.vmap(key_of)(self.seeds)


def start(problem: Problem, tile: Tile, layout: Layout) -> Carry:
    """The runs before their first step, with the leading axes (seed, point)."""

    def one_run(key: jax.Array, point: dict[str, Any]) -> Carry:
        state = tile.factory.method(problem, point).init(key)
        return Carry.of(state)

    over_points = jax.vmap(one_run, (None, 0), axis_size=layout.points)
    with full_precision(layout.precision):
        carry = jax.vmap(over_points, (0, None))(tile.keys, tile.points)
    # A weak type would turn strong in the first step, and the loop would compile twice.
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if leaf.weak_type else leaf, carry)


def advance(
    data: Data, tile: Tile, carry: Carry, step: jax.Array, stops: jax.Array, layout: Layout
) -> tuple[Carry, Snapshot, jax.Array]:
    """Runs from `step` through each of `stops` in turn.

    Returns:
        The runs at the last stop; then, with the leading axes (stop, seed, point), their
        snapshots and the work done since `step`.
    """
    if not (layout.linear and layout.linear.stays_packed):
        return _advance(data, tile, carry, step, stops, layout)
    features, width = data.problem.X.shape[1], layout.linear.width
    data = data._replace(problem=for_packed(data.problem, carry.params.shape[2:], width))
    carry, snapshots, work = _advance(data, tile, packed(carry, width, axis=2), step, stops, layout)
    return unpacked(carry, features, axis=2), unpacked(snapshots, features, axis=3), work


class _Runs(NamedTuple):
    carry: Carry
    work: jax.Array
    step: jax.Array


def _advance(
    data: Data, tile: Tile, carry: Carry, step: jax.Array, stops: jax.Array, layout: Layout
) -> tuple[Carry, Snapshot, jax.Array]:
    keys, (problem, rows) = tile.keys, data
    if layout.kernel:
        rows = kernel.padded_rows(problem, layout.kernel)
        take_steps = functools.partial(_from_sums, kernel.run_block, rows, layout.kernel)
    elif layout.linear:
        take_steps = functools.partial(_from_sums, linear.run_block, rows, layout.linear)
    else:
        take_steps = functools.partial(_step_by_step, keys, layout)

    def run_block(runs: _Runs, stop: jax.Array) -> _Runs:
        steps = runs.step + jnp.arange(layout.block, dtype=jnp.int32)
        batches = _draw(tile.factory.sampler, keys, steps, layout)
        count = jnp.minimum(layout.block, stop - runs.step)
        return _Runs(*take_steps(problem, tile, runs, batches, count), runs.step + count)

    def run_to(runs: _Runs, stop: jax.Array) -> tuple[_Runs, Any]:
        runs = jax.lax.while_loop(
            lambda now: now.step < stop, lambda now: run_block(now, stop), runs
        )
        return runs, (Snapshot(runs.carry.params, runs.carry.model_state), runs.work)

    no_work = jnp.zeros((len(keys), layout.points))
    with full_precision(layout.precision):
        runs, (snapshots, work) = jax.lax.scan(run_to, _Runs(carry, no_work, step), stops)
    return runs.carry, snapshots, work


def _draw(sampler: Sampler, keys: jax.Array, steps: jax.Array, layout: Layout) -> Batch:
    """The batches, by step and seed."""
    batches = jax.vmap(jax.vmap(sampler.draw, (0, None)), (None, 0))(keys, steps)
    if layout.draws_across:
        batches = with_layout_constraint(batches, MemoryOrder((2, 1, 0)))
    # Without this, whatever reads the indices would draw them again.
    return barrier(batches) if layout.linear else batches


def _from_sums(
    run_block: Callable[..., Carry],
    rows: jax.Array,
    shape: KernelLayout | LinearLayout,
    problem: Problem,
    tile: Tile,
    runs: _Runs,
    batches: Batch,
    count: jax.Array,
) -> tuple[Carry, jax.Array]:
    """Takes the first `count` steps of a block, on one of the paths for dense linear models."""
    carry = run_block(problem, rows, tile.factory, tile.points, runs.carry, batches, count, shape)
    sizes = jnp.asarray(jax.vmap(jax.vmap(tile.factory.sampler.count))(batches), float)
    is_taken = jnp.arange(len(batches.indices))[:, None] < count
    return carry, runs.work + jnp.sum(sizes, axis=0, where=is_taken)[:, None]


def _step_by_step(
    keys: jax.Array,
    layout: Layout,
    problem: Problem,
    tile: Tile,
    runs: _Runs,
    batches: Batch,
    count: jax.Array,
) -> tuple[Carry, jax.Array]:
    """Takes the first `count` steps of a block."""

    def one_step(offset: jax.Array, before: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
        step = runs.step + jnp.int32(offset)
        batch = entry(batches, offset)
        carry, work = _step(problem, tile, keys, before[0], step, batch, layout)
        return carry, before[1] + work

    def masked_step(offset: jax.Array, before: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
        after = one_step(offset, before)
        return jax.tree.map(lambda new, old: jnp.where(offset < count, new, old), after, before)

    if layout.unroll:
        return jax.lax.fori_loop(0, layout.block, masked_step, runs[:2], unroll=layout.unroll)
    return jax.lax.fori_loop(jnp.int32(0), count, one_step, runs[:2])


def _step(
    problem: Problem,
    tile: Tile,
    keys: jax.Array,
    carry: Carry,
    step: jax.Array,
    batch: Batch,
    layout: Layout,
) -> tuple[Carry, jax.Array]:
    """One step of every run."""

    def one_run(key: jax.Array, point: dict[str, Any], carry: Carry, batch: Batch) -> Any:
        method = tile.factory.method(problem, point)
        if layout.turns_gradients:
            method = dataclasses.replace(method, optimizer=_on_turned_gradients(method.optimizer))
        state, info = method.step_on(State(*carry, key, step), batch, examples_of(method, batch))
        return Carry.of(state), info.gradient_evaluations

    # A batch that is not vmapped over points is gathered once for them all.
    batch_axis = 0 if layout.copies_batches else None
    if layout.copies_batches:
        batch = jax.tree.map(lambda x: jnp.repeat(x[:, None], layout.points, axis=1), batch)
    over_points = jax.vmap(one_run, (None, 0, 0, batch_axis))
    return jax.vmap(over_points, (0, None, 0, 0))(keys, tile.points, carry, batch)


def _on_turned_gradients(
    optimizer: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    def turned(leaf: jax.Array) -> jax.Array:
        order = MemoryOrder(tuple(range(leaf.ndim)))
        return barrier(with_layout_constraint(leaf, order)) if leaf.ndim > 1 else leaf

    def update(gradient: PyTree, *rest: Any, **extras: Any) -> Any:
        return optimizer.update(jax.tree.map(turned, gradient), *rest, **extras)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)
