"""Finds what an example's output depends on, besides the example and the model.

In inference mode, nothing. A trace proves that for most models. Where it leaves doubt, the model is
run on some of its data, and only a change that is really seen counts.
"""

import enum
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree
from sgdjax._traces import mixing
from sgdjax.problems import inputs
from sgdjax.problems.parts import as_jax_arrays, is_random_state

#: Gives a model's first parameters and state.
Start = Callable[[], tuple[PyTree, PyTree]]
#: `call(params, state, batch, key)` gives the outputs for a batch, and the new state.
Call = Callable[[PyTree, PyTree, PyTree, jax.Array], tuple[PyTree, PyTree]]

# The noise added to the parameters in each trial. A layer that starts at zero would hide the rest.
_NUDGES = 0, 0.05, 0.05, 0.2
# Relative changes that are more than rounding. A row that has moved may be rounded differently.
_CHANGE, _CHANGE_ON_MOVING = 1e-4, 2e-2


class Source(enum.Enum):
    """What an example's output can depend on. Each value follows "depends on" in a message."""

    BATCH = "the other examples in its batch"
    KEY = "random numbers"
    OWN_KEY = "random numbers from a stored or fixed key"


def trace(start: Start, call: Call, data: PyTree, size: int = mixing.ROWS) -> tuple[Any, PyTree]:
    """The trace of `call` on a batch, and the shapes of its outputs."""

    def outputs(params: PyTree, state: PyTree, batch: PyTree) -> PyTree:
        return call(params, state, batch, jax.random.key(0))[0]

    shapes = *jax.eval_shape(lambda: start()), inputs.batch_shapes(data, size)
    return jax.make_jaxpr(outputs, return_shape=True)(*shapes)


def sources(start: Start, call: Call, data: PyTree, jaxpr: Any = None) -> set[Source]:
    """What the outputs of `call` depend on. `jaxpr` is its `trace`, if that is at hand."""
    jaxpr = trace(start, call, data)[0] if jaxpr is None else jaxpr
    is_in_doubt = mixing.mixes_examples(jaxpr) or mixing.draws(jaxpr)
    return observed(start, call, data) if is_in_doubt else set()


def works_alone(start: Start, call: Call, data: PyTree) -> bool:
    """Whether it is proven that a batch of one gives an example the loss that any batch would."""
    if mixing.mixes_after_drawing(trace(start, call, data)[0]):
        return False
    try:
        return trace(start, call, data, 1)[1].shape == (1,)
    except Exception:  # For instance, `.squeeze()` has dropped the batch's axis.
        return False


@jax.core.eval_context()  # The problem may be made under `jit`.
def observed(start: Start, call: Call, data: PyTree, size: int = inputs.SCORED_SIZE) -> set[Source]:
    """The sources that are seen to change the outputs of `call`, in batches of `size`."""
    params, state = jax.jit(lambda: start())()
    compiled = jax.jit(lambda *arguments: call(*as_jax_arrays(arguments)))
    n, random, found = len(jax.tree.leaves(data)[0]), np.random.default_rng(0), set()

    def run(params: PyTree, state: PyTree, rows: np.ndarray, seed: int) -> tuple[Any, PyTree]:
        batch = jax.tree.map(lambda leaf: leaf[rows], data)
        with full_precision():
            outputs, state = compiled(params, state, batch, jax.random.key(seed))
        leaves = [np.asarray(leaf, float).reshape(size, -1) for leaf in jax.tree.leaves(outputs)]
        return np.nan_to_num(np.hstack(leaves), posinf=0, neginf=0), state

    for seed, nudge in enumerate(_NUDGES):
        at, rows = _nudged(params, nudge, random), random.integers(n, size=size)
        outputs, after = run(at, state, rows, seed)
        among_others = rows.copy()
        among_others[1::2] = rows[0]
        if _differ(outputs[::2], run(at, state, among_others, seed)[0][::2], _CHANGE):
            found.add(Source.BATCH)
        if _differ(outputs, run(at, state, rows, seed + len(_NUDGES))[0], _CHANGE):
            found.add(Source.KEY)
        if _differ(outputs, run(at, _with_random_state(state, after), rows, seed)[0], _CHANGE):
            found.add(Source.OWN_KEY)
        # A fixed key gives the same numbers in every call, but others at each place in the batch.
        moved = run(at, state, rows[::-1], seed)[0][::-1]
        if not found and _differ(outputs, moved, _CHANGE_ON_MOVING):
            found.add(Source.OWN_KEY)
    return found


def worded(found: set[Source]) -> str:
    """The sources, for a message."""
    return " and on ".join(source.value for source in Source if source in found)


def _differ(outputs: np.ndarray, others: np.ndarray, tolerance: float) -> bool:
    return bool(np.abs(outputs - others).max() > tolerance * np.abs(outputs).max())


def _nudged(params: PyTree, scale: float, random: np.random.Generator) -> PyTree:
    def nudged(leaf: jax.Array) -> np.ndarray:
        return (np.asarray(leaf) + random.normal(0, scale, leaf.shape)).astype(leaf.dtype)

    return jax.tree.map(nudged, params)


def _with_random_state(state: PyTree, later: PyTree) -> PyTree:
    """`state` with the random state of a `later` one."""

    def picked(old: Any, new: Any) -> Any:
        return new if is_random_state(old) else old

    # In inference, a loss need not return its state.
    is_whole = len(jax.tree.leaves(state)) == len(jax.tree.leaves(later))
    return jax.tree.map(picked, state, later) if is_whole else state
