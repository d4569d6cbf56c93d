"""Replaces operations in a function's trace by others that give the same values."""

import collections
from collections.abc import Callable
from typing import Any

import jax

from sgdjax._traces.jaxprs import is_literal, is_trace

#: Takes an operation and those that use its result. Gives a function to call instead, or None.
Substitution = Callable[[Any, list[Any]], Callable[..., jax.Array] | None]


def substituted(function: Callable[..., Any], *substitutions: Substitution) -> Callable[..., Any]:
    """`function`, with each operation replaced by the first substitution that takes it."""
    from jax.extend.core import jaxpr_as_fun  # JAX may move it, which must stop only this.

    def replaced(*arguments: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = jaxpr_as_fun(_replaced(jaxpr, substitutions))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return replaced


def _replaced(value: Any, substitutions: tuple[Substitution, ...]) -> Any:
    """A trace, or an operation's parameter, after the substitutions: itself if none acts."""
    if type(value) is tuple:
        items = tuple(_replaced(item, substitutions) for item in value)
        return items if _any_new(items, value) else value
    if not is_trace(value):
        return value
    if getattr(value, "jaxpr", value) is not value:
        inner = _replaced(value.jaxpr, substitutions)
        return value if inner is value.jaxpr else value.replace(jaxpr=inner)
    users = collections.defaultdict(list)
    for equation in value.eqns:
        for atom in equation.invars:
            if not is_literal(atom):
                users[atom].append(equation)

    def new(equation: Any) -> Any:
        own_users = [user for result in equation.outvars for user in users[result]]
        offers = (substitution(equation, own_users) for substitution in substitutions)
        if function := next(filter(None, offers), None):
            shapes = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
            (call,) = jax.make_jaxpr(jax.jit(function))(*shapes).eqns
            return call.replace(invars=equation.invars, outvars=equation.outvars)
        params = {name: _replaced(param, substitutions) for name, param in equation.params.items()}
        is_new = _any_new(params.values(), equation.params.values())
        return equation.replace(params=params) if is_new else equation

    equations = [*map(new, value.eqns)]
    return value.replace(eqns=equations) if _any_new(equations, value.eqns) else value


def _any_new(items: Any, originals: Any) -> bool:
    return any(item is not original for item, original in zip(items, originals, strict=True))
