"""The backend for any problem and method: `Method.step_on`, vmapped over seeds and points."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from sgdjax import _xla
from sgdjax._indexing import entry
from sgdjax._pytree import PyTree
from sgdjax.engine.backends.base import FUSES_LOOPS, KEEPS_BARRIERS, Backend, Tile, Tiling
from sgdjax.engine.backends.linear import is_dense_linear
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job
from sgdjax.engine.rewriting import rewritten
from sgdjax.engine.step import Carry, Method, State, examples_of
from sgdjax.engine.workload import Workload, clip, even_part, power_of_two
from sgdjax.estimators import Estimate
from sgdjax.problems import Problem
from sgdjax.samplers import Batch
from sgdjax.samplers.uniform import takes_all

# An accelerator's step that touches fewer numbers than this mostly waits for kernel launches.
_LAUNCH_BOUND = 2**21


@dataclasses.dataclass(frozen=True)
class General(Backend):
    """See the module.

    Attributes:
        unroll: If not 0, a block always runs its full length, this many steps to an iteration,
            and the steps that are not wanted are masked.
        copies_batches: Whether each point gathers its own copy of the seed's batch.
        transposes_gradients: Whether gradients are laid out like the parameters before the update.
        skipped_passes: Those of XLA's passes for a CPU that would make this program slower.
        unfolds: Whether convolutions are computed as matrix products.
        piece: If not None, a batch is summed in pieces of so many rows.
    """

    unroll: int = 0
    copies_batches: bool = False
    transposes_gradients: bool = False
    skipped_passes: tuple[str, ...] = ()
    unfolds: bool = False
    piece: int | None = None

    @classmethod
    def choose(cls, problem: Problem, job: Job, workload: Workload, devices: Devices) -> Self:
        if devices.is_cpu:
            return cls._for_cpu(problem, job, workload, devices)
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
        problem, keys = rewritten(problem, self.unfolds, self.piece), tile.keys

        def one_step(offset: jax.Array, before: Any) -> Any:
            batch = entry(batches, offset)
            carry, work = self._step(
                problem, tile, keys, before[0], step + jnp.int32(offset), batch
            )
            return carry, before[1] + work

        def masked_step(offset: jax.Array, before: Any) -> Any:
            after = one_step(offset, before)
            return jax.tree.map(lambda new, old: jnp.where(offset < count, new, old), after, before)

        start = carry, jnp.zeros((len(keys), self.tiling.points))
        if self.unroll:
            return jax.lax.fori_loop(0, self.tiling.block, masked_step, start, unroll=self.unroll)
        return jax.lax.fori_loop(jnp.int32(0), count, one_step, start)

    def _step(
        self,
        problem: Problem,
        tile: Tile,
        keys: jax.Array,
        carry: Carry,
        step: jax.Array,
        batch: Batch,
    ) -> tuple[Carry, jax.Array]:
        """One step of every run."""

        def one_run(key: jax.Array, point: dict[str, Any], carry: Carry, batch: Batch) -> Any:
            method = tile.factory.method(problem, point)
            if self.transposes_gradients:
                method = _RowMajorMethod(**vars(method))
            state = State(*carry, key, step)
            state, info = method.step_on(state, batch, examples_of(method, batch))
            return Carry.of(state), info.gradient_evaluations

        if self.copies_batches:
            batch = jax.tree.map(lambda x: jnp.repeat(x[:, None], self.tiling.points, 1), batch)
        # A batch that is not vmapped over the points is gathered once for them all.
        over_points = jax.vmap(one_run, (None, 0, 0, 0 if self.copies_batches else None))
        return jax.vmap(over_points, (0, None, 0, 0))(keys, tile.points, carry, batch)

    def compiler_options(self, devices: Devices) -> dict[str, Any]:
        return devices.compiler_options(self.tiling.is_serial, self.skipped_passes)

    def can_stack(self, problem: Problem, workload: Workload, devices: Devices) -> bool:
        # An estimator with state branches on the step, and stacked jobs would run both branches.
        if devices.is_cpu or workload.table or problem.mixes_examples:
            return False
        touched = workload.seeds * workload.touched(workload.points)
        return touched <= min(_LAUNCH_BOUND, devices.budget / 8)

    @classmethod
    def _for_cpu(cls, problem: Any, job: Job, workload: Workload, devices: Devices) -> Self:
        tiling = Tiling.largest(workload, devices, most_points=64)
        points, capacity = tiling.points, workload.capacity
        # The smallest matrix products are slow. With a batch for each point they are dot products.
        copies = FUSES_LOOPS and 1 < capacity <= 4 and 1 < points <= 6 - capacity
        by_vectors = not workload.has_matrices and (copies or 1 in (points, capacity))
        is_network = workload.has_matrices and not workload.is_linear
        if FUSES_LOOPS and by_vectors:
            # A fused step should stay in the L1 cache, with enough seeds to hide latency.
            numbers, most = 2**14, 32
        else:
            # Only a wide tile pays for dispatching each operation. A network's take longer.
            numbers, most = 2**15 if is_network else 2**17, 64
        # The predictions are transposed between two products, which is slow outside the L1 cache.
        most = min(most, 2**13 // (points * capacity))
        seeds = power_of_two(clip(numbers / workload.touched(points), 1, most))

        skipped: tuple[str, ...] = ()
        is_dense = is_dense_linear(problem, job, workload) and problem.X.dtype != jnp.int8
        if by_vectors and is_dense and takes_all(job.factory.sampler):
            # A product that also gathers or casts its rows would need this pass.
            skipped = (_xla.GEMV_AS_MATMUL,)
        elif by_vectors and workload.is_linear and workload.table and points == capacity == 1:
            # The one product in such a step of SAGA or SVRG is a sum along a row.
            skipped = (_xla.LIBRARY_CALLS, _xla.TREE_REDUCTIONS)
        return cls(
            tiling.for_cpu(workload, devices, seeds),
            copies_batches=copies,
            # A layer's gradient comes out transposed, and a transpose that is fused into the
            # update is not vectorised.
            transposes_gradients=KEEPS_BARRIERS and is_network and capacity >= 8,
            skipped_passes=skipped,
            unfolds=workload.patches > 0,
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


class _RowMajorMethod(Method):
    """Copies each gradient matrix into row-major order before the update."""

    def apply(self, state: State, estimate: Estimate) -> State:
        def row_major(leaf: jax.Array) -> jax.Array:
            if leaf.ndim < 2:
                return leaf
            order = Layout(tuple(range(leaf.ndim)))
            return jax.lax.optimization_barrier(with_layout_constraint(leaf, order))

        return super().apply(state, estimate._replace(grad=jax.tree.map(row_major, estimate.grad)))
