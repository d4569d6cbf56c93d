"""The traced loop over one tile of runs. A backend draws the batches and takes the steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree
from sgdjax.engine.backends import Backend, Tile
from sgdjax.engine.metrics import Snapshot
from sgdjax.engine.step import Carry, State
from sgdjax.problems import Problem


class _Runs(NamedTuple):
    carry: Carry
    work: jax.Array
    step: jax.Array


def start(problem: Problem, tile: Tile, points: int) -> Carry:
    """The runs before their first step, with the leading axes (seed, point)."""

    def one_run(key: jax.Array, point: dict[str, Any]) -> Carry:
        return Carry.of(tile.factory.method(problem, point).init(key))

    over_points = jax.vmap(one_run, (None, 0), axis_size=points)
    carry = jax.vmap(over_points, (0, None))(tile.keys, tile.points)
    # A weak type would turn strong in the first step.
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if leaf.weak_type else leaf, carry)


def advance(
    backend: Backend,
    problem: Problem,
    prepared: PyTree,
    tile: Tile,
    carry: Carry,
    step: jax.Array,
    stops: jax.Array,
) -> tuple[Carry, Snapshot, jax.Array]:
    """Runs from `step` through each of `stops` in turn.

    Returns:
        The runs at the last stop; then, with the leading axes (stop, seed, point), their
        snapshots and the work done since `step`.
    """
    keys, tiling = tile.keys, backend.tiling

    def run_block(runs: _Runs, stop: jax.Array) -> _Runs:
        batches, steps = backend.draw(tile.factory.sampler, keys, runs.step)
        count = jnp.minimum(steps, stop - runs.step)
        carry, work = backend.run_block(
            problem, prepared, tile, runs.carry, runs.step, batches, count
        )
        return _Runs(carry, runs.work + work, runs.step + count)

    def run_to(runs: _Runs, stop: jax.Array) -> tuple[_Runs, Any]:
        runs = jax.lax.while_loop(
            lambda now: now.step < stop, lambda now: run_block(now, stop), runs
        )
        snapshot = _snapshot(problem, tile, backend.unpack(problem, runs.carry), runs.step)
        return runs, (snapshot, runs.work)

    runs = _Runs(backend.pack(problem, carry), jnp.zeros((len(keys), tiling.points)), step)
    runs, (snapshots, work) = jax.lax.scan(run_to, runs, stops)
    return backend.unpack(problem, runs.carry), snapshots, work


def _snapshot(problem: Problem, tile: Tile, carry: Carry, step: jax.Array) -> Snapshot:
    def one_run(key: jax.Array, point: dict[str, Any], carry: Carry) -> Snapshot:
        params = tile.factory.method(problem, point).eval_params(State(*carry, key, step))
        return Snapshot(params, carry.model_state)

    return jax.vmap(jax.vmap(one_run, (None, 0, 0)), (0, None, 0))(tile.keys, tile.points, carry)
