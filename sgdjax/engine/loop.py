"""The loop over one tile of runs: `Method.step_on`, vmapped over seeds and grid points."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree, pytree
from sgdjax.engine import kernel
from sgdjax.engine.alignment import with_zeros
from sgdjax.engine.chunks import Chunked
from sgdjax.engine.layout import Layout
from sgdjax.engine.recipe import Recipe
from sgdjax.engine.step import Carry, State, key_of
from sgdjax.problems import Problem
from sgdjax.samplers import Batch


class Snapshot(NamedTuple):
    """What metrics are measured on."""

    params: PyTree
    model_state: PyTree


@pytree
class Tile:
    """Runs that advance together: every seed at every point.

    Attributes:
        recipe: Builds the method at a point.
        points: For each numeric setting, its value at each point.
        seeds: Unsigned 32-bit seeds.
    """

    recipe: Recipe
    points: dict[str, Any]
    seeds: Any

    @property
    def keys(self) -> jax.Array:
        return jax.vmap(key_of)(self.seeds)


def start(problem: Problem, tile: Tile, layout: Layout) -> Carry:
    """The runs before their first step, with the leading axes (seed, point)."""

    def one_run(key: jax.Array, point: dict[str, Any]) -> Carry:
        state = tile.recipe.method(problem, point).init(key)
        return Carry.of(state)

    over_points = jax.vmap(one_run, (None, 0), axis_size=layout.points)
    with full_precision(layout.precision):
        carry = jax.vmap(over_points, (0, None))(tile.keys, tile.points)
    # A weak type would turn strong in the first step, and the loop would compile twice.
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if leaf.weak_type else leaf, carry)


def advance(
    problem: Problem, tile: Tile, carry: Carry, step: jax.Array, stops: jax.Array, layout: Layout
) -> tuple[Carry, Snapshot, jax.Array]:
    """Runs from `step` through each of `stops` in turn.

    Returns:
        The runs at the last stop; then, with the leading axes (stop, seed, point), their
        snapshots and the work done since `step`.
    """
    keys = tile.keys
    if layout.kernel:
        take_steps = functools.partial(_in_kernel, kernel.padded_rows(problem, layout.kernel))
    else:
        take_steps = functools.partial(_step_by_step, keys)

    def run_block(runs: _Runs, stop: jax.Array) -> _Runs:
        draw = jax.vmap(jax.vmap(tile.recipe.sampler.draw, (0, None)), (None, 0))
        batches = draw(keys, runs.step + jnp.arange(layout.block, dtype=jnp.int32))
        count = jnp.minimum(layout.block, stop - runs.step)
        return _Runs(*take_steps(problem, tile, runs, batches, count, layout), runs.step + count)

    def run_to(runs: _Runs, stop: jax.Array) -> tuple[_Runs, Any]:
        runs = jax.lax.while_loop(
            lambda now: now.step < stop, lambda now: run_block(now, stop), runs
        )
        return runs, (Snapshot(runs.carry.params, runs.carry.model_state), runs.work)

    no_work = jnp.zeros((len(keys), layout.points))
    carry = with_zeros(carry, layout.zeros, leading_axes=2)
    with full_precision(layout.precision):
        runs, at_stops = jax.lax.scan(run_to, _Runs(carry, no_work, step), stops)
    snapshots, work = at_stops
    return with_zeros(runs.carry, -layout.zeros, 2), with_zeros(snapshots, -layout.zeros, 3), work


class _Runs(NamedTuple):
    carry: Carry
    work: jax.Array
    step: jax.Array


def _in_kernel(
    rows: jax.Array,
    problem: Problem,
    tile: Tile,
    runs: _Runs,
    batches: Batch,
    count: jax.Array,
    layout: Layout,
) -> tuple[Carry, jax.Array]:
    """Takes the first `count` steps of a block in one launch."""
    assert layout.kernel
    carry = kernel.run_block(
        problem, rows, tile.recipe, tile.points, runs.carry, batches, count, layout.kernel
    )
    sizes = jax.vmap(jax.vmap(tile.recipe.sampler.count))(batches)
    is_taken = jnp.arange(layout.block)[:, None] < count
    return carry, runs.work + jnp.sum(sizes, axis=0, where=is_taken)[:, None]


def _step_by_step(
    keys: jax.Array,
    problem: Problem,
    tile: Tile,
    runs: _Runs,
    batches: Batch,
    count: jax.Array,
    layout: Layout,
) -> tuple[Carry, jax.Array]:
    """Takes the first `count` steps of a block."""

    def one_step(offset: jax.Array, before: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
        step = runs.step + jnp.int32(offset)
        batch = jax.tree.map(lambda block: _at(block, offset), batches)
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
        method = tile.recipe.method(problem, point)
        if layout.chunk:
            method = dataclasses.replace(method, estimator=Chunked(layout.chunk))
        state, info = method.step_on(State(*carry, key, step), batch)
        return Carry.of(state), info.gradient_evaluations

    # A batch that is not vmapped over points is gathered once for them all.
    batch_axis = 0 if layout.copies_batches else None
    if layout.copies_batches:
        batch = jax.tree.map(lambda x: jnp.repeat(x[:, None], layout.points, axis=1), batch)
    over_points = jax.vmap(one_run, (None, 0, 0, batch_axis))
    return jax.vmap(over_points, (0, None, 0, 0))(keys, tile.points, carry, batch)


def _at(array: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
