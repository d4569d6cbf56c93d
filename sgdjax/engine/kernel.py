"""A Pallas kernel that keeps a seed's runs in a GPU's registers for a whole block of steps.

It serves linear models with one output, and rules that treat each coordinate on its own. The
loss's slope and the update are traced from the usual code; only the chain rule is written here.
A block of the kernel's grid holds some points of one seed, as the rows of a (point, feature) tile.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree, pytree
from sgdjax.engine.elementwise import Elementwise, MixesCoordinatesError
from sgdjax.engine.footprint import cached_by_shape
from sgdjax.engine.layout import KernelLayout
from sgdjax.engine.recipe import Recipe
from sgdjax.engine.step import Carry, State
from sgdjax.estimators import BatchObjective, Estimate, Estimator, Minibatch
from sgdjax.problems import LinearProblem, Problem, SparseMatrix
from sgdjax.samplers import Batch


@cached_by_shape
def applies(problem: Problem, recipe: Recipe, point: dict[str, Any], shapes: Carry) -> bool:
    """Whether the kernel can run this method."""
    if not (
        type(problem) is LinearProblem
        and not isinstance(problem.X, SparseMatrix)
        and isinstance(recipe.estimator, Minibatch)
        and (shapes.params.ndim, shapes.params.dtype) == (1, jnp.float32)
        and all(leaf.dtype in (jnp.float32, jnp.int32) for leaf in jax.tree.leaves(shapes))
    ):
        return False
    try:
        _traced_slope(problem)
        inputs = _Inputs(shapes, shapes.params, 1.0, point, problem, recipe)
        update, leaves = _traced_update(inputs), jax.tree.leaves(inputs)
    except MixesCoordinatesError:
        return False
    return all(jnp.shape(leaves[index]) in ((), shapes.params.shape) for index in update.needed)


def padded_rows(problem: Any, layout: KernelLayout) -> jax.Array:
    """The features as the kernel reads them."""
    return _padded(problem.X.astype(jnp.float32), (problem.n, layout.features))


def run_block(
    problem: Any,
    rows: jax.Array,
    recipe: Recipe,
    points: dict[str, jax.Array],
    carry: Carry,
    batches: Batch,
    count: jax.Array,
    layout: KernelLayout,
) -> Carry:
    """Takes `count` steps. `carry` leads with (seed, point), and `batches` with (step, seed)."""
    seeds, point_count, width = carry.params.shape
    tile_shape = -(-point_count // layout.points) * layout.points, layout.features
    one_run = jax.tree.map(lambda leaf: leaf[0, 0], carry)
    one_point = {name: values[0] for name, values in points.items()}
    update = _traced_update(_Inputs(one_run, one_run.params, 1.0, one_point, problem, recipe))

    carried, structure = jax.tree.flatten(carry)
    tiles = [_padded(_by_feature(leaf, 3, width), (seeds, *tile_shape)) for leaf in carried]
    by_point = {name: _padded(values, tile_shape[:1]) for name, values in points.items()}
    settings = jax.tree.leaves(by_point) + jax.tree.leaves((problem, recipe))
    settings = {
        index: _as_setting(leaf, index - len(carried) - 2 < len(points), tile_shape)
        for index, leaf in enumerate(settings, len(carried) + 2)
        if index in update.needed
    }
    stream = _stream(problem, batches, layout)
    is_feature = (jnp.arange(layout.features) < width).astype(jnp.int32)
    chunks = -(-batches.indices.shape[-1] // layout.examples)
    body = _Kernel(_traced_slope(problem), update, layout, chunks, width < layout.features)
    results = body.launch(rows, stream, count[None], is_feature, settings, tiles)
    return structure.unflatten(
        tile[:, :point_count, :width] if leaf.ndim == 3 else tile[:, :point_count, 0]
        for tile, leaf in zip(results, carried, strict=True)
    )


class _Inputs(NamedTuple):
    """What one run's update can depend on. The kernel knows the leaves by this order."""

    carry: Carry
    loss_gradient: Any
    total_weight: Any
    point: dict[str, Any]
    problem: Problem
    recipe: Recipe


@pytree
class _Summed(Estimator):
    """The minibatch gradient, from the sums that the kernel takes over the batch."""

    loss_gradient: jax.Array
    total_weight: jax.Array

    def estimate(
        self, objective: BatchObjective, params: PyTree, state: PyTree, step: jax.Array
    ) -> Estimate:
        penalty = self.total_weight * jax.grad(objective.problem.regularizer)(params)
        # The value takes a product with the data, so a rule that reads it is found unfit.
        return Estimate(objective(params)[0], self.loss_gradient + penalty, None, state)


def _traced_update(inputs: _Inputs) -> Elementwise:
    leaves, structure = jax.tree.flatten(inputs)

    def update(*leaves: Any) -> list[jax.Array]:
        carry, gradient, total_weight, point, problem, recipe = structure.unflatten(leaves)
        recipe = dataclasses.replace(recipe, estimator=_Summed(gradient, total_weight))
        batch = Batch(jnp.zeros(1, jnp.int32), jnp.ones(1))
        state = State(*carry, jax.random.key(0), jnp.int32(0))
        state, _ = recipe.method(problem, point).step_on(state, batch, problem.take(batch.indices))
        return jax.tree.leaves(Carry.of(state))

    return Elementwise(update, *leaves)


def _traced_slope(problem: Any) -> Elementwise:
    slope = jax.grad(problem.prediction_loss.value)
    return Elementwise(lambda prediction, y: [slope(prediction, y)], jnp.zeros(()), jnp.zeros(()))


class _Stream(NamedTuple):
    """Each seed's examples in the order of use, and each step's total weight."""

    indices: Any
    targets: Any
    weights: Any
    totals: Any


def _stream(problem: Any, batches: Batch, layout: KernelLayout) -> _Stream:
    steps, seeds, capacity = batches.indices.shape
    _, targets, sample_weight = problem.take(batches.indices)
    weights = batches.weights if sample_weight is None else batches.weights * sample_weight

    def in_order(array: jax.Array) -> jax.Array:
        # Whole chunks for each step, and a step to spare for reading ahead.
        shape = steps + 1, seeds, -(-capacity // layout.examples) * layout.examples
        return jnp.swapaxes(_padded(array, shape), 0, 1).reshape(seeds, -1)

    ordered = map(in_order, (batches.indices, targets.astype(jnp.float32), weights))
    return _Stream(*ordered, batches.weights.sum(-1).T)  # type: ignore[call-arg]


@dataclasses.dataclass(frozen=True)
class _Kernel:
    slope: Elementwise
    update: Elementwise
    layout: KernelLayout
    chunks: int
    has_padding: bool

    def launch(self, *inputs: Any) -> list[jax.Array]:
        from jax.experimental.pallas import mosaic_gpu

        tiles, (leaves, structure) = inputs[-1], jax.tree.flatten(inputs)
        return mosaic_gpu.kernel(
            lambda *refs: self._body(
                *structure.unflatten(refs[: len(leaves)]), refs[len(leaves) :]
            ),
            out_type=[jax.ShapeDtypeStruct(tile.shape, tile.dtype) for tile in tiles],
            grid=(tiles[0].shape[0], tiles[0].shape[1] // self.layout.points),
            grid_names=("run_seed", "run_points"),
        )(*leaves)

    def _body(
        self,
        rows: Any,
        stream: _Stream,
        count: Any,
        is_feature: Any,
        settings: dict[int, Any],
        tiles: list[Any],
        results: Any,
    ) -> None:
        from jax.experimental import pallas

        registers = _Registers(self.layout)
        seed, examples = jax.lax.axis_index("run_seed"), self.layout.examples
        points = pallas.ds(
            jax.lax.axis_index("run_points") * self.layout.points, self.layout.points
        )
        fixed = {index: registers.setting(ref, points) for index, ref in settings.items()}
        is_real = registers.over_points(registers.row(is_feature)) > 0

        def read(chunk: Any) -> list[tuple[jax.Array, ...]]:
            places = [chunk * examples + offset for offset in range(examples)]
            return [
                (
                    registers.row(rows.at[stream.indices[seed, place]]),
                    stream.targets[seed, place],
                    stream.weights[seed, place],
                )
                for place in places
            ]

        def one_step(step: jax.Array, loop: Any) -> Any:
            carry, ahead = loop

            def add_chunk(chunk: Any, sums: Any) -> Any:
                gradient, here = sums
                # The next rows travel from memory while these are worked on.
                ahead = read(step * self.chunks + chunk + 1)
                # Stage by stage, so that the examples hide each other's latency.
                tiles = [registers.over_points(row) for row, _, _ in here]
                predictions = [jnp.sum(tile * carry[0], axis=1) for tile in tiles]
                for tile, prediction, (_, target, weight) in zip(
                    tiles, predictions, here, strict=True
                ):
                    (slope,) = self.slope((prediction, target).__getitem__)
                    gradient += registers.over_features(weight * slope) * tile
                return gradient, ahead

            sums = registers.tile(jnp.zeros_like(carry[0])), ahead
            if self.chunks == 1:
                gradient, ahead = add_chunk(0, sums)
            else:
                gradient, ahead = jax.lax.fori_loop(0, self.chunks, add_chunk, sums)
            inputs = {**dict(enumerate([*carry, gradient, stream.totals[seed, step]])), **fixed}
            params, *rest = map(registers.tile, self.update(inputs.__getitem__))
            if self.has_padding:
                # A rule may make 0/0 of a coordinate that never has a gradient.
                params = jnp.where(is_real, params, jnp.zeros_like(params))
            return [params, *rest], ahead

        carry = [registers.load(tile.at[seed, points]) for tile in tiles]
        carry, _ = jax.lax.fori_loop(0, count[0], one_step, (carry, read(0)))
        for result, value in zip(results, carry, strict=True):
            result[seed, points] = value


class _Registers:
    """Deals a (point, feature) tile out to 128 threads, so that no sum has to leave its warp."""

    def __init__(self, layout: KernelLayout) -> None:
        from jax.experimental.pallas import mosaic_gpu

        self._gpu, self._shape = mosaic_gpu, (layout.points, layout.features)
        points, features = 32 // layout.lanes, 4 * layout.lanes
        # Four warps split the points, a warp's lanes its points and features, four to a lane.
        if points == 1:
            tiles, warp_dims, lane_dims = [(4, features), (4,)], [-3], [-2]
        else:
            tiles = [(4 * points, features), (points, features), (4,)]
            warp_dims, lane_dims = [-5], [-3, -2]
        tiling = mosaic_gpu.Tiling(tuple(tiles))
        self._layout = mosaic_gpu.Layout.TILED(tiling, (*warp_dims,), (*lane_dims,), -1)

    def load(self, ref: Any) -> jax.Array:
        return self._gpu.load(ref, layout=self._layout, optimized=False)

    def row(self, ref: Any) -> jax.Array:
        return self._gpu.load(ref, layout=self._layout.reduce(0), optimized=False)

    def setting(self, ref: Any, points: Any) -> jax.Array:
        """See `_as_setting`."""
        if ref.ndim == 3:
            return ref[0, 0, 0]
        if ref.ndim == 2:
            return self.over_points(self.row(ref.at[0]))
        column = self._gpu.load(ref.at[points], layout=self._layout.reduce(1), optimized=False)
        return self.over_features(column)

    def tile(self, value: jax.Array) -> jax.Array:
        return self._gpu.layout_cast(jnp.broadcast_to(value, self._shape), self._layout)

    def over_points(self, row: jax.Array) -> jax.Array:
        return self.tile(jax.lax.broadcast_in_dim(row, self._shape, (1,)))

    def over_features(self, column: jax.Array) -> jax.Array:
        return self.tile(jax.lax.broadcast_in_dim(column, self._shape, (0,)))


def _as_setting(leaf: jax.Array, is_by_point: bool, tile_shape: tuple[int, int]) -> jax.Array:
    """A value for each point has one axis, one for each feature two, and a scalar three."""
    if is_by_point:
        return leaf
    return _padded(leaf[None], (1, tile_shape[1])) if leaf.ndim else leaf.reshape(1, 1, 1)


def _by_feature(leaf: jax.Array, ndim: int, width: int) -> jax.Array:
    return leaf if leaf.ndim == ndim else jnp.broadcast_to(leaf[..., None], (*leaf.shape, width))


def _padded(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])
