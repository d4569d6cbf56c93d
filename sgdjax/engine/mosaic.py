"""The GPU kernel, in Pallas for Mosaic GPU.

Each block of 128 threads holds some points of one seed, as the rows of (point, feature) tiles.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu

from sgdjax.engine.elementwise import Elementwise
from sgdjax.engine.layout import KernelLayout


class Stream(NamedTuple):
    """For each seed, its examples in the order of use, and each step's total weight."""

    indices: Any
    targets: Any
    weights: Any
    totals: Any


class Settings(NamedTuple):
    """The update's arguments that no step changes, by their position."""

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
            losses' gradient, the batch's total weight, and the settings.
        layout: The kernel's shape.
        chunks: How many times `layout.examples` rows make a batch.
        width: The features that are not padding.
    """

    slope: Elementwise
    update: Elementwise
    layout: KernelLayout
    chunks: int
    width: int

    def launch(
        self, rows: jax.Array, stream: Stream, count: jax.Array, settings: Settings, tiles: Any
    ) -> list[jax.Array]:
        """`tiles`, whose axes are (seed, point, feature), after `count` steps."""
        is_feature = (jnp.arange(self.layout.features) < self.width).astype(jnp.int32)
        inputs, structure = jax.tree.flatten(
            (rows, stream, count[None], is_feature, settings, tiles)
        )
        seeds, points, _ = tiles[0].shape
        return mosaic_gpu.kernel(
            lambda *refs: self._body(
                *structure.unflatten(refs[: len(inputs)]), refs[len(inputs) :]
            ),
            out_type=[jax.ShapeDtypeStruct(tile.shape, tile.dtype) for tile in tiles],
            grid=(seeds, points // self.layout.points),
            grid_names=("run_seed", "run_points"),
        )(*inputs)

    def _body(self, *refs: Any) -> None:
        rows, stream, count, is_feature, settings, tiles, results = refs
        layout, registers = self.layout, _Registers(self.layout)
        seed, count = jax.lax.axis_index("run_seed"), count[0]
        points = pallas.ds(jax.lax.axis_index("run_points") * layout.points, layout.points)
        is_feature = registers.over_points(registers.row(is_feature)) > 0
        fixed = {index: ref[0] for index, ref in settings.scalars.items()}
        for index, ref in settings.by_point.items():
            fixed[index] = registers.over_features(registers.column(ref.at[points]))
        for index, ref in settings.by_feature.items():
            fixed[index] = registers.over_points(registers.row(ref))

        def read(chunk: Any) -> list[_Example]:
            length = layout.steps * layout.examples
            return [
                _Example(
                    registers.row(rows.at[stream.indices[seed, place]]),
                    stream.targets[seed, place],
                    stream.weights[seed, place],
                )
                for place in (chunk * length + offset for offset in range(length))
            ]

        def gradient_of(examples: list[_Example], params: jax.Array) -> list[jax.Array]:
            # Stage by stage, so that the examples hide each other's latency.
            spread = [registers.over_points(example.row) for example in examples]
            predictions = [jnp.sum(row * params, axis=1) for row in spread]
            slopes = [
                example.weight * self.slope((prediction, example.target).__getitem__)[0]
                for example, prediction in zip(examples, predictions, strict=True)
            ]
            return [registers.over_features(c) * row for c, row in zip(slopes, spread, strict=True)]

        def updated(carry: list[jax.Array], gradient: jax.Array, step: Any) -> list[jax.Array]:
            inputs = dict(enumerate([*carry, gradient, stream.totals[seed, step]])) | fixed
            params, *rest = map(registers.tile, self.update(inputs.__getitem__))
            if self.width < layout.features:
                # A rule may make 0/0 of a coordinate that never has a gradient.
                params = jnp.where(is_feature, params, jnp.zeros_like(params))
            return [params, *rest]

        # In both loops, the next rows travel from memory while these are worked on.
        def small_steps(chunk: jax.Array, loop: Any) -> Any:
            (carry, examples), ahead = loop, read(chunk + 1)
            for offset in range(layout.steps):
                step = chunk * layout.steps + offset
                batch = examples[offset * layout.examples :][: layout.examples]
                first, *others = gradient_of(batch, carry[0])
                new = updated(carry, sum(others, first), step)
                if offset:
                    is_due = registers.tile(count - step) > 0
                    new = [jnp.where(is_due, *pair) for pair in zip(new, carry, strict=True)]
                carry = new
            return carry, ahead

        def large_step(step: jax.Array, loop: Any) -> Any:
            carry, examples = loop

            def add_chunk(chunk: jax.Array, sums: Any) -> Any:
                (gradient, examples), ahead = sums, read(step * self.chunks + chunk + 1)
                return sum(gradient_of(examples, carry[0]), gradient), ahead

            sums = registers.tile(jnp.zeros_like(carry[0])), examples
            gradient, ahead = jax.lax.fori_loop(0, self.chunks, add_chunk, sums)
            return updated(carry, gradient, step), ahead

        carry = [registers.load(tile.at[seed, points]) for tile in tiles]
        rounds = jax.lax.div(count + layout.steps - 1, layout.steps)
        body = small_steps if self.chunks == 1 else large_step
        carry, _ = jax.lax.fori_loop(0, rounds, body, (carry, read(0)))
        for result, value in zip(results, carry, strict=True):
            result[seed, points] = value


class _Registers:
    """Deals a (point, feature) tile out to the threads, so that no sum has to leave its warp."""

    def __init__(self, layout: KernelLayout) -> None:
        points, features = 32 // layout.lanes, 4 * layout.lanes
        # Four warps split the points, a warp's lanes its points and features, four to a lane.
        if points == 1:
            tiles, warp_dims, lane_dims = [(4, features), (4,)], [-3], [-2]
        else:
            tiles = [(4 * points, features), (points, features), (4,)]
            warp_dims, lane_dims = [-5], [-3, -2]
        tiling = mosaic_gpu.Tiling(tuple(tiles))
        self._layout = mosaic_gpu.Layout.TILED(tiling, (*warp_dims,), (*lane_dims,), -1)
        self._shape = layout.points, layout.features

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
    return mosaic_gpu.load(ref, layout=layout, optimized=False)
