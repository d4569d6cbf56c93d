"""Substitutions for convolutions and pooling, which XLA is slow at on a CPU."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sgdjax._traces.jaxprs import equations_in

# Beyond these, the slices take too long to compile, and their copies too much memory.
_MOST_KERNEL_POSITIONS, _MOST_PATCHES_OF_AN_EXAMPLE = 64, 2**21


def patch_size(jaxpr: Any) -> int:
    """How many numbers the patches of a trace's convolutions would hold, for one example."""
    return sum(map(_patches_of, equations_in(jaxpr)))


def _patches_of(equation: Any) -> int:
    """The size of one example's patches, or 0 if this is no convolution to unfold."""
    if equation.primitive.name != "conv_general_dilated":
        return 0
    inputs, kernel, output = (x.aval.shape for x in (*equation.invars, *equation.outvars))
    input_axes, kernel_axes, output_axes = equation.params["dimension_numbers"]
    positions = math.prod(kernel[axis] for axis in kernel_axes[2:])
    size = positions * inputs[input_axes[1]] * math.prod(output[axis] for axis in output_axes[2:])
    is_small = positions <= _MOST_KERNEL_POSITIONS and size <= _MOST_PATCHES_OF_AN_EXAMPLE
    return size if is_small and equation.params["batch_group_count"] == 1 else 0


def unfolding(equation: Any, _: Any) -> Callable[..., jax.Array] | None:
    """A convolution, as a matrix product over patches of its input (im2col)."""
    return functools.partial(_as_product, equation) if _patches_of(equation) else None


def pooling(equation: Any, _: Any) -> Callable[..., jax.Array] | None:
    """A sum or maximum over windows that do not overlap, by a reshape, for a quick gradient."""
    name, params = equation.primitive.name, equation.params
    if name not in ("reduce_window_sum", "reduce_window_max"):
        return None
    window, counts = params["window_dimensions"], equation.outvars[0].aval.shape
    is_plain = {*params["base_dilation"], *params["window_dilation"]} == {1}
    is_tiled = window == params["window_strides"] and not any(map(any, params["padding"]))
    if not (is_plain and is_tiled and math.prod(window) <= _MOST_KERNEL_POSITIONS):
        return None

    def first_largest(best: jax.Array, other: jax.Array) -> jax.Array:
        # JAX gives the whole gradient to the first of equal values. NaN wins, as in a maximum.
        return jnp.where((best >= other) | jnp.isnan(best), best, other)

    def pooled(x: jax.Array) -> jax.Array:
        x = x[*(slice(count * size) for count, size in zip(counts, window, strict=True))]
        x = x.reshape(*itertools.chain(*zip(counts, window, strict=True)))
        parts = [x]
        for axis in range(1, len(window) + 1):
            parts = [piece for part in parts for piece in jnp.unstack(part, axis=axis)]
        return functools.reduce(jnp.add if name.endswith("sum") else first_largest, parts)

    return pooled


def _as_product(convolution: Any, inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """The convolution as shifted slices of its input, side by side, times its kernel."""
    params, output = convolution.params, convolution.outvars[0].aval
    input_axes, kernel_axes, output_axes = params["dimension_numbers"]
    output_order = output_axes[0], *output_axes[2:], output_axes[1]
    batch, *lengths, features = (output.shape[axis] for axis in output_order)
    groups, strides = params["feature_group_count"], params["window_strides"]

    # By (example, position..., channel), and (position..., channel in a group, feature).
    inputs = inputs.transpose(input_axes[0], *input_axes[2:], input_axes[1])
    kernel = kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0])
    gaps = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in gaps), (0, 0, 0)]
    inputs = jax.lax.pad(inputs, jnp.zeros((), inputs.dtype), padding)

    # A reshape after each slice would keep XLA from fusing the slices into their concatenation.
    inputs = inputs if groups == 1 else inputs.reshape(*inputs.shape[:-1], groups, -1)

    def shifted(offsets: tuple[int, ...]) -> jax.Array:
        steps = zip(offsets, params["rhs_dilation"], lengths, strides, strict=True)
        window = (slice(k * gap, k * gap + (n - 1) * step + 1, step) for k, gap, n, step in steps)
        return inputs[:, *window]

    positions = itertools.product(*map(range, kernel.shape[:-2]))
    patches = jnp.concatenate([*map(shifted, positions)], axis=-1)
    patches = patches.reshape(batch * math.prod(lengths), groups, -1)
    kernel = kernel.reshape(-1, groups, features // groups)
    options = {"precision": params["precision"], "preferred_element_type": output.dtype}
    if groups == 1:
        product = jnp.matmul(patches[:, 0], kernel[:, 0], **options)
    else:
        product = jnp.einsum("rgk,kgf->rgf", patches, kernel, **options)
    return jnp.moveaxis(
        product.reshape(batch, *lengths, features), range(output.ndim), output_order
    )
