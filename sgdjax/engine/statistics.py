"""A second set of a model's running statistics, for a run that is not scored where it trains.

Statistics fit only the parameters that they were gathered at. Under averaging, lookahead and the
like, a `State.model_state` holds those of the scored parameters, and training's own travel beside
the estimator's state.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree
from sgdjax._traces.jaxprs import depends_on
from sgdjax.optim import protocols
from sgdjax.problems import Problem
from sgdjax.problems.inputs import GROUPABLE_SIZE
from sgdjax.problems.parts import is_random_state

if TYPE_CHECKING:
    from sgdjax.engine.step import State


class _SecondSet(NamedTuple):
    """The estimator's own state, and training's model state with None for each shared leaf."""

    estimator_state: PyTree
    statistics: PyTree


def with_second_set(problem: Problem, state: "State") -> "State":
    """A new run's state, with a second set of statistics if it needs one."""

    def scored(optimizer_state: PyTree) -> PyTree:
        return protocols.eval_params(optimizer_state, state.params)

    def updated(varying: tuple[PyTree, PyTree]) -> PyTree:
        params, own = varying
        examples = problem.take(jnp.zeros(GROUPABLE_SIZE, jnp.int32))
        return problem.losses(params, _merged(own, state.model_state), examples, state.key, True)[1]

    leaves, structure = jax.tree.flatten(state.model_state)
    if all(map(is_random_state, leaves)) or not any(depends_on(scored, state.optimizer_state)):
        return state
    # A leaf may depend on the parameters only through another, and so some steps later.
    places: set[int] = set()
    while True:
        chosen = [x if at in places else None for at, x in enumerate(leaves)]
        own = jax.tree.unflatten(structure, chosen)
        varies = depends_on(updated, (state.params, own))
        reached = {at for at, x in enumerate(leaves) if varies[at] and not is_random_state(x)}
        if reached <= places:
            break
        places |= reached
    if not places:
        return state
    return state._replace(estimator_state=_SecondSet(state.estimator_state, own))


def in_training(state: "State") -> "State":
    """`state` as the estimator sees it, with the statistics that fit `state.params`."""
    if not isinstance(state.estimator_state, _SecondSet):
        return state
    estimator_state, own = state.estimator_state
    model_state = _merged(own, state.model_state)
    return state._replace(model_state=model_state, estimator_state=estimator_state)


def after_step(before: "State", after: "State", gather: Callable[[], PyTree]) -> "State":
    """Undoes `in_training`. `gather` gives the next model state at the scored parameters."""
    if not isinstance(before.estimator_state, _SecondSet):
        return after
    old = before.estimator_state.statistics
    own = _map(lambda old, new: None if old is None else new, old, after.model_state)
    second = _SecondSet(after.estimator_state, own)
    return after._replace(model_state=gather(), estimator_state=second)


def _merged(own: PyTree, shared: PyTree) -> PyTree:
    return _map(lambda own, shared: shared if own is None else own, own, shared)


def _map(function: Callable[[Any, Any], Any], own: PyTree, whole: PyTree) -> PyTree:
    return jax.tree.map(function, own, whole, is_leaf=lambda leaf: leaf is None)
