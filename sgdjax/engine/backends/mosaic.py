"""The GPU kernel, in Pallas for Mosaic GPU.

Each block of 128 threads holds some points of one seed, as the rows of (point, feature) tiles.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu

from sgdjax._traces.elementwise import Elementwise


class Examples(NamedTuple):
    """For each seed, its examples in the order of use, and each step's total weight."""

    indices: Any
    targets: Any
    weights: Any
    totals: Any


class Settings(NamedTuple):
    """The update's arguments that no step changes, by position. The step is the block's first."""

    scalars: dict[int, Any]
    by_point: dict[int, Any]
    by_feature: dict[int, Any]


class _Example(NamedTuple):
    row: jax.Array
    target: jax.Array
    weight: jax.Array


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A block of steps.

    Attributes:
        slope: Of the loss, given a prediction and a target.
        update: Gives a run's new arrays. Its arguments are the old ones, parameters first, the
            losses' gradient, the batch's total weight, the step, and the settings.
        layout: The `GpuKernel` backend, which holds the kernel's shape.
        has_one_chunk: Whether `layout.examples` rows are sure to hold a whole batch.
        width: The features that are not padding.
    """

    slope: Elementwise
    update: Elementwise
    layout: Any
    has_one_chunk: bool
    width: int

    def launch(
        self, rows: jax.Array, stream: Examples, counts: jax.Array, settings: Settings, tiles: Any
    ) -> list[jax.Array]:
        """`tiles`, whose axes are (seed, point, feature), after `counts[0]` steps.

        Each takes `counts[1]` chunks of `layout.examples` rows.
        """
        is_feature = (jnp.arange(self.layout.features) < self.width).astype(jnp.int32)
        inputs, structure = jax.tree.flatten((rows, stream, counts, is_feature, settings, tiles))
        seeds, points, _ = tiles[0].shape
        return mosaic_gpu.kernel(
            lambda *refs: self._body(
                *jax.tree.unflatten(structure, refs[: len(inputs)]), refs[len(inputs) :]
            ),
            out_type=[jax.ShapeDtypeStruct(tile.shape, tile.dtype) for tile in tiles],
            grid=(seeds, points // self.layout.block_points),
            grid_names=("run_seed", "run_points"),
        )(*inputs)

    def _body(self, *refs: Any) -> None:
        rows, stream, counts, is_feature, settings, tiles, results = refs
        layout, registers = self.layout, _Registers(self.layout)
        seed, count = jax.lax.axis_index("run_seed"), counts[0]
        chunks = 1 if self.has_one_chunk else counts[1]
        points = pallas.ds(
            jax.lax.axis_index("run_points") * layout.block_points, layout.block_points
        )
        is_feature = registers.over_points(registers.row(is_feature)) > 0
        fixed = {index: ref[0] for index, ref in settings.scalars.items()}
        for index, ref in settings.by_point.items():
            fixed[index] = registers.over_features(registers.column(ref.at[points]))
        for index, ref in settings.by_feature.items():
            fixed[index] = registers.over_points(registers.row(ref))

        def read(chunk: Any) -> list[_Example]:
            return [
                _Example(
                    registers.row(rows.at[stream.indices[seed, place]]),
                    stream.targets[seed, place],
                    stream.weights[seed, place],
                )
                for place in (chunk * layout.examples + offset for offset in range(layout.examples))
            ]

        def one_step(step: jax.Array, loop: Any) -> Any:
            (carry, examples), total_weight = loop, stream.totals[seed, step]

            def add_chunk(chunk: Any, sums: Any) -> Any:
                # The next rows travel from memory while these are worked on.
                (gradient, examples), ahead = sums, read(step * chunks + chunk + 1)
                # Stage by stage, so that the examples hide each other's latency.
                spread = [registers.over_points(example.row) for example in examples]
                predictions = [jnp.sum(row * carry[0], axis=1) for row in spread]
                for example, row, prediction in zip(examples, spread, predictions, strict=True):
                    (slope,) = self.slope((prediction, example.target).__getitem__)
                    gradient += registers.over_features(example.weight * slope) * row
                return gradient, ahead

            sums = registers.tile(jnp.zeros_like(carry[0])), examples
            if self.has_one_chunk:
                gradient, ahead = add_chunk(0, sums)
            else:
                gradient, ahead = jax.lax.fori_loop(0, chunks, add_chunk, sums)
            inputs = dict(enumerate([*carry, gradient, total_weight])) | fixed
            if (step_place := len(carry) + 2) in inputs:
                inputs[step_place] += step
            params, *rest = map(registers.tile, self.update(inputs.__getitem__))
            if self.width < layout.features:
                # A rule may make 0/0 of a coordinate that never has a gradient.
                params = jnp.where(is_feature, params, jnp.zeros_like(params))
            return [params, *rest], ahead

        carry = [registers.load(tile.at[seed, points]) for tile in tiles]
        carry, _ = jax.lax.fori_loop(0, count, one_step, (carry, read(0)))
        for result, value in zip(results, carry, strict=True):
            result[seed, points] = value


class _Registers:
    """Deals a (point, feature) tile out to the threads, so that no sum has to leave its warp."""

    def __init__(self, layout: Any) -> None:
        points, features = 32 // layout.lanes, 4 * layout.lanes
        # Four warps split the points, a warp's lanes its points and features, four to a lane.
        if points == 1:
            tiles, warp_dims, lane_dims = [(4, features), (4,)], [-3], [-2]
        else:
            tiles = [(4 * points, features), (points, features), (4,)]
            warp_dims, lane_dims = [-5], [-3, -2]
        tiling = mosaic_gpu.Tiling(tuple(tiles))
        self._layout = mosaic_gpu.Layout.TILED(tiling, (*warp_dims,), (*lane_dims,), -1)
        self._shape = layout.block_points, layout.features

    def load(self, ref: Any) -> jax.Array:
        return _load(ref, self._layout)

    def row(self, ref: Any) -> jax.Array:
        return _load(ref, self._layout.reduce(0))

    def column(self, ref: Any) -> jax.Array:
        return _load(ref, self._layout.reduce(1))

    def tile(self, value: jax.Array) -> jax.Array:
        return mosaic_gpu.layout_cast(jnp.broadcast_to(value, self._shape), self._layout)

    def over_points(self, row: jax.Array) -> jax.Array:
        return self.tile(jax.lax.broadcast_in_dim(row, self._shape, (1,)))

    def over_features(self, column: jax.Array) -> jax.Array:
        return self.tile(jax.lax.broadcast_in_dim(column, self._shape, (0,)))


def _load(ref: Any, layout: Any) -> jax.Array:
    # Type checks also run on jax 0.10, whose `load` takes an index.
    return mosaic_gpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg]
