"""The reference backend, for any problem and method: `Method.step_on`, vmapped over the runs.

It replaces no operation, so it works whatever becomes of the backends that read traces.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from sgdjax import _xla
from sgdjax._indexing import entry
from sgdjax._pytree import PyTree
from sgdjax.engine.backends.base import FUSES_LOOPS, Backend, Tile, Tiling
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job
from sgdjax.engine.rewriting import rewritten
from sgdjax.engine.step import Carry, State, examples_of
from sgdjax.engine.workload import Workload, clip, even_part, power_of_two
from sgdjax.problems import Problem
from sgdjax.samplers import Batch

# An accelerator's step that touches fewer numbers than this mostly waits for kernel launches.
_LAUNCH_BOUND = 2**21


@dataclasses.dataclass(frozen=True)
class General(Backend):
    """See the module.

    Attributes:
        unroll: If not 0, a block always runs its full length, this many steps to an iteration,
            and the steps that are not wanted are masked.
        copies_batches: Whether each point gathers its own copy of the seed's batch.
        skipped_passes: Those of XLA's passes for a CPU that would make this program slower.
        piece: If not None, a batch is summed in pieces of so many rows.
    """

    unroll: int = 0
    copies_batches: bool = False
    skipped_passes: tuple[str, ...] = ()
    piece: int | None = None

    @classmethod
    def choose(
        cls, problem: Problem, job: Job, workload: Workload, devices: Devices
    ) -> Self | None:
        if devices.is_cpu:
            return cls._for_cpu(workload, devices)
        return cls._for_accelerator(workload, devices)

    def run_block(
        self,
        problem: Problem,
        prepared: PyTree,
        tile: Tile,
        carry: Carry,
        step: jax.Array,
        batches: Batch,
        count: jax.Array,
    ) -> tuple[Carry, jax.Array]:
        runs, step_all = (len(tile.seeds), self.tiling.points), self.stepper(problem, tile)
        keys, points, start = tile.keys, tile.points, (carry, jnp.zeros(runs))
        # An axis of length 1 is dropped. It takes time to trace, and XLA lays out products worse.
        if runs[1] > 1:
            # A batch that is not vmapped over the points is gathered once for them all.
            step_all = jax.vmap(step_all, (None, 0, 0, 0 if self.copies_batches else None, None))
        else:
            points, start = _squeezed(points, 0), _squeezed(start, 1)
        if runs[0] > 1:
            step_all = jax.vmap(step_all, (0, None, 0, 0, None))
        else:
            keys, batches, start = keys[0], _squeezed(batches, 1), _squeezed(start, 0)

        def copied(leaf: jax.Array) -> jax.Array:
            return jnp.repeat(leaf[..., None, :], runs[1], axis=-2)

        def one_step(offset: jax.Array, before: Any) -> Any:
            batch = entry(batches, offset)
            batch = jax.tree.map(copied, batch) if self.copies_batches and runs[1] > 1 else batch
            carry, work = step_all(keys, points, before[0], batch, step + jnp.int32(offset))
            return carry, before[1] + work

        def masked_step(offset: jax.Array, before: Any) -> Any:
            after = one_step(offset, before)
            return jax.tree.map(lambda new, old: jnp.where(offset < count, new, old), after, before)

        if self.unroll:
            end = jax.lax.fori_loop(0, self.tiling.block, masked_step, start, unroll=self.unroll)
        else:
            end = jax.lax.fori_loop(jnp.int32(0), count, one_step, start)
        lone_axes = [axis for axis, length in enumerate(runs) if length == 1]
        return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, lone_axes), end)

    def stepper(self, problem: Problem, tile: Tile) -> Callable[..., Any]:
        """A function that takes one step of one run, and gives the new carry and the work."""
        problem = rewritten(problem, unfolds=False, piece=self.piece)

        def one_run(key: Any, point: Any, carry: Carry, batch: Batch, step: jax.Array) -> Any:
            method, state = tile.factory.method(problem, point), State(*carry, key, step)
            state, info = method.step_on(state, batch, examples_of(method, batch))
            return Carry.of(state), info.gradient_evaluations

        return one_run

    def compiler_options(self, devices: Devices) -> dict[str, Any]:
        return devices.compiler_options(self.tiling.is_serial, self.skipped_passes)

    def can_stack(self, problem: Problem, workload: Workload, devices: Devices) -> bool:
        # An estimator with state branches on the step, and stacked jobs would run both branches.
        if devices.is_cpu or workload.table or problem.mixes_examples:
            return False
        touched = workload.seeds * workload.touched(workload.points)
        return touched <= min(_LAUNCH_BOUND, devices.budget / 8)

    @classmethod
    def _for_cpu(cls, workload: Workload, devices: Devices) -> Self:
        # A network's runs share no product, so only small ones gain from sharing a tile.
        most_points = min(64, 2**14 / workload.touched(1)) if workload.is_network else 64
        tiling = Tiling.largest(workload, devices, most_points)
        points, capacity = tiling.points, workload.capacity
        # The smallest matrix products are slow. With a batch for each point they are dot products.
        copies = FUSES_LOOPS and 1 < capacity <= 4 and 1 < points <= 6 - capacity
        by_vectors = not workload.has_matrices and (copies or 1 in (points, capacity))
        if FUSES_LOOPS and by_vectors:
            # A fused step should stay in the L1 cache, with enough seeds to hide latency.
            numbers, most = 2**14, 32
        else:
            # Only a wide tile pays for dispatching each operation. A network's take longer.
            numbers, most = 2**15 if workload.is_network else 2**17, 64
        # The predictions are transposed between two products, which is slow outside the L1 cache.
        most = min(most, 2**13 // (points * capacity))
        seeds = power_of_two(clip(numbers / workload.touched(points), 1, most))

        skipped: tuple[str, ...] = ()
        if by_vectors and workload.is_linear and workload.table and points == capacity == 1:
            # The one product in such a step of SAGA or SVRG is a sum along a row.
            skipped = (_xla.LIBRARY_CALLS, _xla.TREE_REDUCTIONS)
        return cls(
            tiling.for_cpu(workload, devices, seeds),
            copies_batches=copies,
            skipped_passes=skipped,
            piece=workload.piece,
        )

    @classmethod
    def _for_accelerator(cls, workload: Workload, devices: Devices) -> Self:
        tiling = Tiling.largest(workload, devices, most_points=math.inf)
        seeds = even_part(workload.seeds, tiling.seeds)
        touched = seeds * workload.touched(tiling.points)
        # The host must ask the device when a loop of unknown length ends, which takes longer than
        # a small step. So a block has a known length, which divides the gap between records.
        gap = math.ceil(workload.steps / (workload.records - 1))
        # Unrolled steps are launched as one graph, but each takes time to compile.
        unroll = min(gap, 4) if touched <= _LAUNCH_BOUND else 1
        # A block is also short enough to draw in one go, and for Ctrl-C to be heard soon.
        longest = min(64, 2**22 / (seeds * workload.capacity), 2**32 / touched)
        block = unroll * even_part(math.ceil(gap / unroll), longest)
        return cls(
            dataclasses.replace(tiling, seeds=seeds, seeds_per_task=seeds, block=block),
            # Masking a step would copy an estimator's whole table.
            unroll=0 if workload.table else unroll,
            # Sharing a batch makes XLA transpose the parameters, which a small gather undercuts.
            copies_batches=workload.capacity * workload.example <= workload.model / 2,
            piece=workload.piece,
        )


def _squeezed(tree: PyTree, axis: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.squeeze(axis), tree)
