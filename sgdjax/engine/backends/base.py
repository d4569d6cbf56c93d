"""What every backend is, and the tile rules that several of them share."""

import abc
import contextlib
import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from sgdjax import _xla
from sgdjax._pytree import PyTree, pytree
from sgdjax.engine.devices import Devices
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.jobs import Job
from sgdjax.engine.step import Carry, key_of
from sgdjax.engine.workload import Workload, clip, even_part, power_of_two
from sgdjax.problems import Problem
from sgdjax.samplers import Batch, Sampler

#: From 0.12, XLA compiles a small CPU loop into one kernel, unless it calls a library.
FUSES_LOOPS = jax.__version_info__ >= (0, 12)
#: The passes that loops over short rows are faster without. Before 0.11, the last drops barriers.
SMALL_LOOP_PASSES: tuple[str, ...] = (_xla.LIBRARY_CALLS, _xla.TREE_REDUCTIONS) + (
    () if jax.__version_info__ >= (0, 11) else ("cse_barrier_expander",)
)
#: Padding that touches fewer numbers than this costs less than compiling a better fit.
CHEAP_PADDING = 2e8


def small_loop_options(
    devices: Devices, skipped: tuple[str, ...] = SMALL_LOOP_PASSES
) -> dict[str, Any]:
    """XLA's options for a CPU loop of short rows, whose fusions are laid out by barriers."""
    options = devices.compiler_options(True, skipped)
    # Level 3 unrolls the loop over a short row, and loses SIMD.
    return options | {"xla_backend_optimization_level": 2}


@pytree
class Tile:
    """The runs that one call of a program advances: some seeds, each at some points.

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


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a job is cut up. It decides the speed, and never the results.

    Attributes:
        seeds: Seeds in a tile, on each device.
        points: Points in a tile.
        block: Steps whose batches are drawn in one go.
        snapshots: How many records one call can pass.
        seeds_per_task: The most seeds that one thread holds, on each device.
        draws_across_steps: Whether draws use SIMD across a block's steps, and not along a batch.
        is_serial: Whether each operation keeps to one core of a CPU.
    """

    seeds: int
    points: int
    block: int
    snapshots: int
    seeds_per_task: int = dataclasses.field(compare=False)  # No program depends on it.
    draws_across_steps: bool = False
    is_serial: bool = False

    @classmethod
    def largest(cls, workload: Workload, devices: Devices, most_points: float) -> "Tiling":
        """The largest tile that fits the memory, with blocks of one step."""
        # The more records a call passes, the fewer calls. Snapshots get an eighth of the room.
        seeds, most = workload.seeds, 2**26
        if devices.shares_host_memory:
            # Each call fills new memory for a tile's snapshots, which soon costs more than a call.
            seeds, most = 1, 2**17 * math.ceil(workload.points / max(most_points, 1))
        room = min(most, (devices.budget - workload.needed(1, 1)) / 8)
        snapshots = clip(room / (workload.jobs * seeds * workload.points * workload.model), 1, 32)
        shared, one = workload.needed(0, snapshots), workload.needed(1, snapshots)
        fitting = (devices.budget - shared) / (one - shared)
        points = even_part(workload.points, min(fitting, most_points))
        seeds = clip(devices.budget / workload.needed(points, snapshots), 1)
        return cls(seeds, points, 1, snapshots, seeds)

    def for_cpu(
        self, workload: Workload, devices: Devices, seeds: int, drawn: float = 2048
    ) -> "Tiling":
        """The `largest` tiling narrowed to about `seeds`, with about `drawn` rows in a block."""
        seeds, share = min(seeds, self.seeds), math.ceil(workload.seeds / devices.threads)
        padding = (-share % seeds) * workload.touched(self.points) * workload.steps
        if padding > CHEAP_PADDING or workload.repeats > 1:
            seeds = even_part(share, seeds)
        is_short = workload.capacity < 32
        # A task's snapshots are measured together, which more seeds make faster, up to a point.
        held = min(self.seeds, 2**24 / workload.held(self.snapshots), 1024)
        return dataclasses.replace(
            self,
            seeds=seeds,
            # A block is long enough for SIMD, and short enough for its draws to stay in cache.
            block=power_of_two(
                clip(drawn / (seeds * workload.capacity), 16 if is_short else 1, 256)
            ),
            seeds_per_task=seeds * even_part(math.ceil(share / seeds), held / seeds),
            draws_across_steps=is_short,
            # With a task on every core, sharing an operation among threads only makes them wait.
            is_serial=workload.seeds >= devices.threads * seeds,
        )


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """A way to take a block of steps, as chosen for one job.

    It is frozen and hashable, since equal backends share their compiled programs.

    Attributes:
        tiling: How the job is cut up.
        unfolds: Whether the model's convolutions are computed as matrix products, in metrics too.
    """

    tiling: Tiling
    unfolds: bool = dataclasses.field(default=False, kw_only=True)

    @classmethod
    @abc.abstractmethod
    def choose(
        cls, problem: Problem, job: Job, workload: Workload, devices: Devices
    ) -> Self | None:
        """The backend for this job, or None if it cannot run the job or would be slow."""

    @abc.abstractmethod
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
        """Takes `count` steps, each as `Method.step_on` would. This is traced.

        Args:
            problem: What the runs minimise.
            prepared: What `prepare` gave.
            tile: The runs' seeds and settings.
            carry: The runs as `pack` left them, with the leading axes (seed, point).
            step: The number of the first step.
            batches: What `draw` gave: a whole block's, with the leading axes (step, seed).
            count: At least 1, and at most the length of a block.

        Returns:
            The new carry, and the gradient evaluations that each run spent.
        """

    def draw(self, sampler: Sampler, keys: jax.Array, step: jax.Array) -> tuple[Batch, Any]:
        """The batches of the block that begins at `step`, and how many steps it has."""
        steps = step + jnp.arange(self.tiling.block, dtype=jnp.int32)
        batches = jax.vmap(jax.vmap(sampler.draw, (0, None)), (None, 0))(keys, steps)
        return self._laid_out(batches), self.tiling.block

    def _laid_out(self, batches: Batch) -> Batch:
        if self.tiling.draws_across_steps:
            # Only a hint, from a part of JAX that may move.
            with contextlib.suppress(ImportError):
                from jax.experimental.layout import Layout, with_layout_constraint

                return with_layout_constraint(batches, Layout((2, 1, 0)))
        return batches

    def prepare(self, problem: Problem) -> PyTree:
        """Arrays that `run_block` needs beside the problem. This runs once, on the host."""
        return None

    def pack(self, problem: Problem, carry: Carry) -> Carry:
        """The runs in the form that `run_block` works on."""
        return carry

    def unpack(self, problem: Problem, carry: Carry) -> Carry:
        """Undoes `pack`."""
        return carry

    def compiler_options(self, devices: Devices) -> dict[str, Any]:
        """For XLA. Any that it rejects are left out."""
        return {}

    def padded_capacity(self, capacity: int) -> int:
        """The length to pad a job's batches to, so that several batch sizes share a program."""
        return capacity

    def can_stack(self, problem: Problem, workload: Workload, devices: Devices) -> bool:
        """Whether the `workload.jobs` jobs, padded to one batch length, are faster in one loop."""
        return False
