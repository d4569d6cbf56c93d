"""Tells which rules can take proximal steps, and at what step size.

A proximal step needs the update to be the gradient times a step size. That is found from the
rule's trace, so it holds for any spelling of plain SGD, with any schedule, averaged or not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Literal

from sgdjax._pytree import PyTree
from sgdjax.optim._rules import Rule, rule
from sgdjax.optim.first_order import sgd

_SCALINGS = "mul", "neg", "convert_element_type", "copy"


class SubgradientState(NamedTuple):
    """Marks a rule that is never to take proximal steps."""


def subgradient(learning_rate: optax.ScalarOrSchedule) -> Rule:
    """The stochastic subgradient method: `sgd`, with a penalty such as `l1` as a part of `g`.

    `sgd` itself takes proximal steps there, which reach exact zeros. On a smooth problem the two
    are the same.

    Example:
        >>> import sgdjax as sj
        >>> lasso = sj.problems.ridge([[1.0]], [1.0], l1=0.5)
        >>> [sj.method(lasso, x(0.1), sj.samplers.full(1)).step_kind for x in (sgd, subgradient)]
        ['proximal', 'subgradient']
    """
    return without_prox(sgd(learning_rate))


def without_prox(optimizer: optax.GradientTransformation) -> Rule:
    """The same rule, marked to take subgradient steps. Its state holds the same arrays."""
    return rule(optimizer, optax.identity()._replace(init=lambda _: SubgradientState()))


def step_size_of(optimizer: Rule, state: optax.OptState, params: PyTree) -> jax.Array:
    """The step size of the next update, for a rule that `scales_gradient`."""
    return -optimizer.update(jnp.ones(()), state, params)[0]


def scales_gradient(optimizer: Rule) -> bool:
    """Whether each update is the gradient times a number that only the step's count decides."""

    def probe(gradient: jax.Array, params: jax.Array) -> tuple[jax.Array, optax.OptState]:
        return optimizer.update(gradient, optimizer.init(params), params)

    def is_marked(node: PyTree) -> bool:
        # Under a mask, each part of a model can have its own step size.
        return isinstance(node, SubgradientState | optax.MaskedState)

    shapes = (jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for shape in ((), (2,)))
    try:
        traced, (update, state) = jax.make_jaxpr(probe, return_shape=True)(*shapes)
    except (AttributeError, TypeError, ValueError):
        return False  # It needs the loss, or a gradient of the parameters' shape.
    if getattr(update, "shape", None) != () or any(
        map(is_marked, jax.tree.leaves(state, is_marked))
    ):
        return False

    # The multiples of the gradient, and the values that depend on the parameters.
    multiples, from_params = ({variable} for variable in traced.jaxpr.invars)
    for equation in traced.jaxpr.eqns:
        inputs = [atom for atom in equation.invars if not isinstance(atom, Literal)]
        if uses := sum(atom in multiples for atom in inputs):
            name, last = equation.primitive.name, equation.invars[-1]
            is_scaling = name in _SCALINGS or (name == "div" and last not in list(multiples))
            if not is_scaling or uses > 1 or from_params.intersection(inputs):
                return False
            multiples.update(equation.outvars)
        elif from_params.intersection(inputs):
            from_params.update(equation.outvars)
    scaled, *kept = (not isinstance(x, Literal) and x in multiples for x in traced.jaxpr.outvars)
    # A number that the rule keeps of the parameters, such as their norm, could steer later steps.
    numbers = (x for x in traced.jaxpr.outvars if not (isinstance(x, Literal) or x.aval.ndim))
    return scaled and not any(kept) and from_params.isdisjoint(numbers)
