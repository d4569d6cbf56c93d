"""What a model's trace says that its outputs may depend on. Each answer errs towards yes.

To follow the batch, it is given an unlikely, prime length, so that its axis is known from a shape
alone. Every operation must then carry that axis through untouched. One that is not known to do so
counts as mixing, and so do random draws, which belong to a whole batch.
"""

import math
from typing import Any

from sgdjax._random import is_key
from sgdjax._traces.jaxprs import equations_in, traces_in

#: The length of the batch to trace.
ROWS = 1031

# An operation with no parameters but these is elementwise.
_ELEMENTWISE = {"accuracy", "new_dtype", "out_dtype", "sharding", "weak_type", "y"}
# These cannot move values along an axis without changing its length.
_TOLD_BY_SHAPES = {
    *("broadcast_in_dim", "concatenate", "dot_general", "dynamic_slice", "slice", "split"),
    *("squeeze", "stack", "transpose", "unstack"),
    *("argmax", "argmin", "reduce_max", "reduce_min", "reduce_sum"),
}


def mixes_examples(jaxpr: Any) -> bool:
    """Whether a trace on a batch of `ROWS` may let its examples affect each other."""
    return not all(map(_keeps_apart, equations_in(jaxpr)))


def mixes_after_drawing(jaxpr: Any) -> bool:
    """Like `mixes_examples`, but random numbers count as part of the example that they go to."""
    return not all(
        x.primitive.name == "random_bits" or _keeps_apart(x) for x in equations_in(jaxpr)
    )


def draws(jaxpr: Any) -> bool:
    """Whether a trace turns a random key into numbers."""
    return any(
        any(is_key(x.aval) for x in equation.invars)
        and not all(is_key(x.aval) for x in equation.outvars)
        for equation in equations_in(jaxpr)
        if not any(traces_in(equation))
    )


def _keeps_apart(equation: Any) -> bool:
    name, params = equation.primitive.name, equation.params
    given, made = (
        [getattr(x.aval, "shape", ()) for x in variables]
        for variables in (equation.invars, equation.outvars)
    )
    if not any(map(_batch_axes, given + made)):
        return True
    if any(traces_in(equation)):
        # The operations inside a call or a loop are looked at in their turn.
        return name != "reduce" and params.get("length", 1) % ROWS != 0
    if name == "random_split":
        return True
    if any(len(_batch_axes(shape)) > 1 for shape in given) or any(
        len(_batch_axes(shape)) != 1 for shape in made
    ):
        return False
    (axis,) = _batch_axes(made[0])
    if name == "reshape":
        (before,) = _batch_axes(given[0])
        return math.prod(given[0][:before]) == math.prod(made[0][:axis])
    if len({shape[at] for shape in given + made for at in _batch_axes(shape)}) > 1:
        return False
    if name == "conv_general_dilated":
        return not _batch_axes(given[1]) and axis == params["dimension_numbers"].out_spec[0]
    if name.startswith("reduce_window"):
        return params["window_dimensions"][axis] == 1
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name == "rev":
        return axis not in params["dimensions"]
    if name == "gather":
        # Each row must look only into itself, or the whole batch must be taken at once.
        by_row, sizes = params["dimension_numbers"].operand_batching_dims, params["slice_sizes"]
        return all(at in by_row or sizes[at] == given[0][at] for at in _batch_axes(given[0]))
    return name in _TOLD_BY_SHAPES or params.keys() <= _ELEMENTWISE


def _batch_axes(shape: tuple[int, ...]) -> list[int]:
    """The axes that hold the batch, perhaps merged with later ones."""
    return [axis for axis, length in enumerate(shape) if length and length % ROWS == 0]
