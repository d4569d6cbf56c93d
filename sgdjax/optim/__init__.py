"""Update rules, each a pure Optax transform on any pytree.

In the equations `w` is the parameters and `g` the gradient.
A rule's `learning_rate` is a number, a tracer or a schedule. Rules that look at the objective
take Optax's extra arguments `value`, `grad` and `value_fn`, and every rule ignores the others.
"""

from sgdjax.optim.averaging import averaged
from sgdjax.optim.factories import by_name, rate_argument
from sgdjax.optim.first_order import adagrad, adam, momentum, polyak, rmsprop, sgd
from sgdjax.optim.gradient_free import random_search
from sgdjax.optim.protocols import ExtraPasses, batch_passes, eval_params
from sgdjax.optim.proximal import subgradient
from sgdjax.optim.quasi_newton import bfgs, lbfgs
from sgdjax.optim.second_order import newton, newton_step

__all__ = [
    "ExtraPasses",
    "adagrad",
    "adam",
    "averaged",
    "batch_passes",
    "bfgs",
    "by_name",
    "eval_params",
    "lbfgs",
    "momentum",
    "newton",
    "newton_step",
    "polyak",
    "random_search",
    "rate_argument",
    "rmsprop",
    "sgd",
    "subgradient",
]
