"""Reads from a rule's trace, at the real shapes, what it does to one coordinate.

A *linear* rule treats all coordinates alike, and makes its update and its state's vectors of sums
of the gradient, the parameters and those vectors, with coefficients that only its counters decide.
SGD and momentum are linear under any schedule, averaged or not. Adam and clipping are not.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sgdjax._pytree import PyTree
from sgdjax._traces.linearity import Term, linear_terms
from sgdjax.optim import protocols
from sgdjax.optim._rules import Rule


class LinearForm(NamedTuple):
    """One step of a rule, as `Term`s, each of which says whether it is linear.

    The vectors are named ("gradient", i), ("params", i) and ("state", i), by the leaf's position.

    Attributes:
        updates: For each leaf of the parameters.
        state: For each leaf of the next state.
    """

    updates: list[Term]
    state: list[Term]

    @property
    def scales_gradient(self) -> bool:
        """Whether the update is the gradient times one coefficient, as in plain SGD."""
        return all(
            term.vectors == {("gradient", leaf)} and term.value is self.updates[0].value
            for leaf, term in enumerate(self.updates)
        )

    @property
    def step_size(self) -> jax.Array:
        """Of a rule that `scales_gradient`."""
        return -self.updates[0].value


class _NeedsObjectiveError(Exception):
    """The rule evaluates the objective, so there is no need to trace the rest of it."""


def linear_form(
    optimizer: Rule,
    state: optax.OptState,
    params: PyTree,
    step: Any,
    coordinate: Callable[[str], Any] = lambda role: 1.0,
) -> LinearForm:
    """The step that the rule takes from `state`.

    Args:
        optimizer: The rule.
        state: Of its vectors, only the shapes are read.
        params: Only the shapes are read.
        step: The number of steps that the run has taken.
        coordinate: The value at one coordinate of the "gradient", the "params" or the "state".
    """

    def refuse(*_: Any) -> Any:
        raise _NeedsObjectiveError

    def update(gradient: PyTree, params: PyTree, state: PyTree, step: Any, value: Any) -> Any:
        extras = dict(step=step, value=value, value_fn=refuse, example_gradients=refuse)
        return protocols.update(optimizer, gradient, state, params, **extras)

    leaves, held = jax.tree.leaves(params), jax.tree.leaves(state)
    try:
        closed = jax.make_jaxpr(update)(params, params, state, step, jnp.zeros(()))
    except _NeedsObjectiveError:
        unknown = Term(None, obstacle="an evaluation of the objective")
        return LinearForm([unknown] * len(leaves), [unknown] * len(held))

    # All leaves get the very same value, so that the results show whether they are treated alike.
    value_of = functools.cache(lambda role, dtype: jnp.asarray(coordinate(role), dtype))

    def vector(role: str, position: int, leaf: Any) -> Term:
        if not jnp.issubdtype(dtype := jax.typeof(leaf).dtype, jnp.floating):
            return Term(None, obstacle=f"a state of type {dtype}")
        return Term(value_of(role, dtype), frozenset({(role, position)}))

    given = [vector(role, *leaf) for role in ("gradient", "params") for leaf in enumerate(leaves)]
    # A leaf of the state is a coefficient only if it stays one, given those that are vectors.
    shapes = {jnp.shape(leaf) for leaf in leaves} - {()}
    vectors = {at for at, leaf in enumerate(held) if jnp.shape(leaf) in shapes}
    while True:
        kept = [vector("state", at, x) if at in vectors else Term(x) for at, x in enumerate(held)]
        results = linear_terms(closed, [*given, *kept, Term(step), Term(None, obstacle="the loss")])
        form = LinearForm(results[: len(leaves)], results[len(leaves) :])
        found = {at for at, term in enumerate(form.state) if not term.is_coefficient}
        if found <= vectors:
            return form
        vectors |= found
