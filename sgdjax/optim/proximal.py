"""Tells which rules can take proximal steps.

A proximal step needs the update to be the gradient times a step size. That is found from the
rule's trace, so it holds for any spelling of plain SGD, with any schedule, averaged or not.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sgdjax._pytree import PyTree
from sgdjax.optim import protocols
from sgdjax.optim._rules import Rule, rule
from sgdjax.optim.first_order import sgd
from sgdjax.optim.linear_form import linear_form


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


def can_take_proximal_steps(optimizer: Rule, first_params: Callable[[], PyTree]) -> bool:
    """Whether each update of these parameters is the gradient times a step size."""
    answers = []

    def is_marked(node: PyTree) -> bool:
        return isinstance(node, SubgradientState)

    def read() -> None:
        state = protocols.init(optimizer, params := first_params())
        is_excluded = any(map(is_marked, jax.tree.leaves(state, is_marked)))
        form = linear_form(optimizer, state, params, jnp.int32(0))
        answers.append(form.scales_gradient and not is_excluded)

    jax.eval_shape(read)  # Only the shapes matter, so nothing is computed.
    return answers[0]
