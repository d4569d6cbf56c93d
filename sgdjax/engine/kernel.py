"""Hands a block of steps to the GPU kernel, which keeps the runs in registers throughout.

It serves linear models with one output, and rules that treat each coordinate on its own. The
loss's slope and the update are traced from the usual code; the kernel adds only the chain rule.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdjax.engine.elementwise import Elementwise, MixesCoordinatesError
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.footprint import cached_by_shape
from sgdjax.engine.layout import KernelLayout
from sgdjax.engine.step import Carry
from sgdjax.engine.summed import Summed, is_plain_linear, targets_and_weights
from sgdjax.problems import Problem
from sgdjax.samplers import Batch


@cached_by_shape
def applies(problem: Problem, factory: MethodFactory, point: dict[str, Any], shapes: Carry) -> bool:
    """Whether the kernel can run this method."""
    if not (
        is_plain_linear(problem, factory.estimator)
        and (shapes.params.ndim, shapes.params.dtype) == (1, jnp.float32)
        and all(leaf.dtype in (jnp.float32, jnp.int32) for leaf in jax.tree.leaves(shapes))
    ):
        return False
    inputs = _Inputs(shapes, shapes.params, 1.0, point, problem, factory)
    try:
        _traced_slope(problem)
        needed = _traced_update(inputs).needed
    except MixesCoordinatesError:
        return False
    leaves = jax.tree.leaves(inputs)
    used = [*jax.tree.leaves(shapes), *(leaves[index] for index in needed)]
    return all(jnp.shape(leaf) in ((), shapes.params.shape) for leaf in used)


def padded_rows(problem: Any, layout: KernelLayout) -> jax.Array:
    """The features as the kernel reads them."""
    return _padded(problem.X.astype(jnp.float32), (problem.n, layout.features))


def run_block(
    problem: Any,
    rows: jax.Array,
    factory: MethodFactory,
    points: dict[str, jax.Array],
    carry: Carry,
    batches: Batch,
    count: jax.Array,
    layout: KernelLayout,
) -> Carry:
    """Takes `count` steps. `carry` leads with (seed, point), and `batches` with (step, seed)."""
    # Pallas takes half a second to import.
    from sgdjax.engine import mosaic

    seeds, point_count, width = carry.params.shape
    shape = seeds, _rounded_up(point_count, layout.points), layout.features
    run = jax.tree.map(lambda leaf: leaf[0, 0], carry)
    point = {name: values[0] for name, values in points.items()}
    update = _traced_update(_Inputs(run, run.params, 1.0, point, problem, factory))

    carried, structure = jax.tree.flatten(carry)
    tiles = [_padded(_for_each_feature(leaf, width), shape) for leaf in carried]
    first_point = len(carried) + 2
    settings = mosaic.Settings({}, {}, {})
    for index, leaf in enumerate(jax.tree.leaves((points, problem, factory)), first_point):
        if index not in update.needed:
            continue
        if index < first_point + len(points):
            settings.by_point[index] = _padded(leaf, shape[1:2])
        elif leaf.ndim:
            settings.by_feature[index] = _padded(leaf, shape[2:])
        else:
            settings.scalars[index] = leaf[None]

    chunks = math.ceil(batches.indices.shape[-1] / layout.examples)
    kernel = mosaic.Kernel(_traced_slope(problem), update, layout, chunks, width)
    stream = mosaic.Stream(*_in_order_of_use(problem, batches, layout))
    results = kernel.launch(rows, stream, count, settings, tiles)
    unpadded = (
        tile[:, :point_count, :width] if leaf.ndim == 3 else tile[:, :point_count, 0]
        for tile, leaf in zip(results, carried, strict=True)
    )
    return jax.tree.unflatten(structure, unpadded)


class _Inputs(NamedTuple):
    """What one run's update can depend on. The kernel knows the leaves by this order."""

    carry: Carry
    loss_gradient: Any
    total_weight: Any
    point: dict[str, Any]
    problem: Problem
    factory: MethodFactory


def _traced_update(inputs: _Inputs) -> Elementwise:
    leaves, structure = jax.tree.flatten(inputs)

    def update(*leaves: Any) -> list[jax.Array]:
        carry, gradient, total_weight, point, problem, factory = jax.tree.unflatten(
            structure, leaves
        )
        batch = Batch(jnp.zeros(1, jnp.int32), jnp.ones(1))
        # The kernel sums no losses. This takes a product, so a rule that reads it is found unfit.
        sums = Summed(gradient @ gradient, gradient, total_weight)
        return jax.tree.leaves(sums.step(problem, factory, point, carry, batch))

    return Elementwise(update, *leaves)


def _traced_slope(problem: Any) -> Elementwise:
    slope = jax.grad(problem.prediction_loss.value)
    return Elementwise(lambda prediction, y: [slope(prediction, y)], jnp.zeros(()), jnp.zeros(()))


def _in_order_of_use(problem: Any, batches: Batch, layout: KernelLayout) -> list[jax.Array]:
    """The arrays of a `mosaic.Stream`, in whole chunks, with a step to spare for reading ahead."""
    steps, seeds, capacity = batches.indices.shape
    targets, weights = targets_and_weights(problem, batches)

    def by_seed(array: jax.Array, length: int) -> jax.Array:
        padded = _padded(array, (steps + 1, seeds, length))
        return jnp.swapaxes(padded, 0, 1).reshape(seeds, -1)

    length = _rounded_up(capacity, layout.examples)
    examples = batches.indices, targets.astype(jnp.float32), weights
    totals = batches.weights.sum(-1, keepdims=True)
    return [*(by_seed(array, length) for array in examples), by_seed(totals, 1)]


def _for_each_feature(leaf: jax.Array, width: int) -> jax.Array:
    return leaf if leaf.ndim == 3 else jnp.repeat(leaf[..., None], width, axis=-1)


def _rounded_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def _padded(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])
