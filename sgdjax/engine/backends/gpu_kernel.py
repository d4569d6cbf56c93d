"""The backend for linear models on an H100: a kernel that keeps the runs in registers.

It serves models with one output, and rules that treat each coordinate on its own. The loss and
the update are traced from the usual code; the kernel, in mosaic.py, adds only the chain rule.
"""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from sgdjax._indexing import IN_BOUNDS
from sgdjax._traces.elementwise import Elementwise, MixesCoordinatesError
from sgdjax._traces.freshness import remembered
from sgdjax.engine.backends import linear
from sgdjax.engine.backends.base import Backend, Tile, Tiling
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job
from sgdjax.engine.step import Carry
from sgdjax.engine.workload import Workload, clip, even_part
from sgdjax.samplers import Batch
from sgdjax.samplers.base import FixedSize

# Of a GPU thread's 255 registers, the rest go to addresses and counters.
_REGISTERS = 200
# CUDA's limit on the length of a launch grid, along any axis but its first.
_MOST_SEEDS = 2**16 - 1


@dataclasses.dataclass(frozen=True)
class GpuKernel(Backend):
    """See the module.

    Attributes:
        block_points: Points in a thread block, which has 128 threads.
        features: The width that rows are padded to.
        lanes: Threads of a warp that share one point's features: 8, 16 or 32.
        examples: Rows of a batch that are worked on together.
        pads: Whether batches are padded to one of a few lengths. The kernel skips the padding.
    """

    block_points: int
    features: int
    lanes: int
    examples: int
    pads: bool

    @classmethod
    def choose(cls, problem: Any, job: Job, workload: Workload, devices: Devices) -> Self | None:
        if devices.is_cpu or not devices.is_hopper:
            return None
        if not linear.is_dense_linear(problem, job, workload):
            return None
        if not remembered((cls, job.fingerprint), lambda: _can_replay(problem, job)):
            return None
        pads = isinstance(job.factory.sampler, FixedSize) and job.factory.sampler.can_pad
        return cls._fitted(workload, devices, len(jax.tree.leaves(job.shapes)), pads)

    @classmethod
    def _fitted(cls, workload: Workload, devices: Devices, arrays: int, pads: bool) -> Self | None:
        """The shape for runs that each hold so many arrays, if one fits and fills the card."""
        width, count, capacity = workload.model, workload.points, workload.capacity
        # The fewer threads share a point, the shorter its sum, as long as there are points for all.
        lanes = 8 if width <= 64 and count > 8 else 16 if width <= 256 and count > 4 else 32
        features = _rounded_up(width, 4 * lanes)
        # Registers hold a thread's part of the state and the gradient, and two chunks of examples.
        free = _REGISTERS / (features // lanes)
        depth = 2 if lanes == 32 and count > 4 and free >= 2 * (arrays + 1) + 2 else 1
        examples, points = (free - depth * (arrays + 1)) / 2, depth * 128 // lanes
        # A thread block takes a batch's rows in turn, which is slow if few blocks share the card.
        if examples < 1 or (capacity > 128 and workload.seeds * math.ceil(count / points) < 128):
            return None
        capacity = _shared_capacity(capacity) if pads else capacity
        # Each launch is long enough to hide the draw before it, and holds nothing but indices.
        block, snapshots = clip(2**13 / capacity, 1), Tiling.largest(workload, devices, 1).snapshots
        fitting = devices.budget / (2 * workload.held(snapshots) + 8 * block * capacity)
        seeds = even_part(workload.seeds, min(fitting, _MOST_SEEDS))
        tiling = Tiling(seeds, count, block, snapshots, seeds_per_task=seeds)
        # Rows are read a chunk ahead. Eight take about as long to work through as to arrive.
        return cls(tiling, points, features, lanes, even_part(capacity, min(examples, 8)), pads)

    def padded_capacity(self, capacity: int) -> int:
        return _shared_capacity(capacity) if self.pads else capacity

    def prepare(self, problem: Any) -> jax.Array:
        return linear.padded_rows(problem, self.features, jnp.dtype(jnp.float32))

    def compiler_options(self, devices: Devices) -> dict[str, Any]:
        return devices.compiler_options()

    def run_block(
        self,
        problem: Any,
        prepared: jax.Array,
        tile: Tile,
        carry: Carry,
        step: jax.Array,
        batches: Batch,
        count: jax.Array,
    ) -> tuple[Carry, jax.Array]:
        # Pallas takes half a second to import.
        from sgdjax.engine.backends import mosaic

        seeds, point_count, width = carry.params.shape
        shape = seeds, _rounded_up(point_count, self.block_points), self.features
        run = jax.tree.map(lambda leaf: leaf[0, 0], carry)
        point = {name: values[0] for name, values in tile.points.items()}
        inputs = linear.UpdateInputs(run, run.params, 1.0, step, point, problem, tile.factory)
        update = inputs.traced()

        carried, structure = jax.tree.flatten(carry)
        arrays = [_padded(_for_each_feature(leaf, width), shape) for leaf in carried]
        step_place = len(carried) + 2
        settings = mosaic.Settings({}, {}, {})
        fixed = jax.tree.leaves((step, tile.points, problem, tile.factory))
        for index, leaf in enumerate(fixed, step_place):
            if index not in update.needed:
                continue
            if leaf.ndim == 0:
                settings.scalars[index] = leaf[None]
            elif index <= step_place + len(point):
                settings.by_point[index] = _padded(leaf, shape[1:2])
            else:
                settings.by_feature[index] = _padded(leaf, shape[2:])

        capacity = batches.indices.shape[-1]
        size = tile.factory.sampler.batch_size if self.pads else capacity
        chunks = -(-jnp.asarray(size, jnp.int32) // self.examples)
        kernel = mosaic.Kernel(
            _traced_slope(problem), update, self, capacity <= self.examples, width
        )
        examples = mosaic.Examples(*self._in_order_of_use(problem, batches, chunks))
        results = kernel.launch(prepared, examples, jnp.stack([count, chunks]), settings, arrays)
        unpadded = (
            array[:, :point_count, :width] if leaf.ndim == 3 else array[:, :point_count, 0]
            for array, leaf in zip(results, carried, strict=True)
        )
        return jax.tree.unflatten(structure, unpadded), linear.work_in(tile, batches, count)

    def _in_order_of_use(self, problem: Any, batches: Batch, chunks: jax.Array) -> list[jax.Array]:
        """The arrays of `mosaic.Examples`: so many chunks a step, and a spare to read ahead."""
        steps, _, capacity = batches.indices.shape
        longest = _rounded_up(capacity, self.examples)
        places = jnp.arange(steps * longest + self.examples, dtype=jnp.int32)
        step, place = jnp.divmod(places, chunks * self.examples)
        is_drawn = (step < steps) & (place < capacity)
        at = jnp.minimum(step, steps - 1), jnp.minimum(place, capacity - 1)
        indices, weights = (
            array.swapaxes(0, 1).at[:, *at].get(**IN_BOUNDS)
            for array in jnp.broadcast_arrays(*batches)
        )
        batch = Batch(indices, jnp.where(is_drawn[None], weights, 0))
        targets, weights = linear.targets_and_weights(problem, batch)
        return [indices, targets.astype(jnp.float32), weights, batches.weights.sum(-1).T]


def _shared_capacity(capacity: int) -> int:
    """The next of 1, 4, 32, 256 and so on. Drawing a row costs far less than working through it.

    So the twelve powers of two up to 2,048 compile five loops.
    """
    return 1 if capacity == 1 else 4 * 8 ** ((capacity - 1).bit_length() // 3)


def _can_replay(problem: Any, job: Job) -> bool:
    """Whether the loss and the update use only what the kernel can do."""
    params, types = job.shapes.params, {leaf.dtype.name for leaf in jax.tree.leaves(job.shapes)}
    if (params.ndim, params.dtype) != (1, jnp.float32) or not types <= {"float32", "int32"}:
        return False
    try:
        _traced_slope(problem)
    except MixesCoordinatesError:
        return False
    update = linear.elementwise_update(problem, job, job.shapes)
    inputs = linear.UpdateInputs(job.shapes, params, 1.0, 0, job.any_point, problem, job.factory)
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(inputs)]
    return update is not None and all(shapes[i] in ((), params.shape) for i in update.needed)


def _traced_slope(problem: Any) -> Elementwise:
    slope = jax.grad(problem.prediction_loss.value)
    return Elementwise(lambda prediction, y: [slope(prediction, y)], jnp.zeros(()), jnp.zeros(()))


def _for_each_feature(leaf: jax.Array, width: int) -> jax.Array:
    return leaf if leaf.ndim == 3 else jnp.repeat(leaf[..., None], width, axis=-1)


def _rounded_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def _padded(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])
