"""Finds a model's dropout and batch normalisation layers, and whether they act."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from sgdjax._pytree import PyTree
from sgdjax._traces import mixing
from sgdjax._traces.freshness import afresh
from sgdjax.problems.parts import is_instance, is_nnx_module, name_of

#: For each class of layer, the flag that turns it off, and the name of its dropout rate, if any.
_SWITCHES = {
    ("flax.linen", "Dropout"): ("deterministic", "rate"),
    ("flax.linen", "MultiHeadDotProductAttention"): ("deterministic", "dropout_rate"),
    ("flax.linen", "BatchNorm"): ("use_running_average", None),
    ("flax.nnx", "Dropout"): ("deterministic", "rate"),
    ("flax.nnx", "MultiHeadAttention"): ("deterministic", "dropout_rate"),
    ("flax.nnx", "BatchNorm"): ("use_running_average", None),
    ("equinox.nn", "Dropout"): ("inference", "p"),
    ("equinox.nn", "BatchNorm"): ("inference", None),
}


class Layer(NamedTuple):
    """A layer of dropout or else of batch normalisation, and whether it is in training mode."""

    name: str
    is_dropout: bool
    acts: bool


def watched(function: Callable[..., Any], seen: list[Layer]) -> Callable[..., Any]:
    """`function`, for tracing, made to add each such Linen layer that it calls to `seen`."""
    if (nn := sys.modules.get("flax.linen")) is None:
        return function

    def note(call: Any, args: tuple[Any, ...], kwargs: Any, context: Any) -> Any:
        layer = context.module
        is_applied = context.method_name == "__call__" and not layer.is_initializing()
        if is_applied and (switch := _switch(layer)):
            flag, is_dropout = switch
            given = inspect.signature(context.orig_method).bind(*args, **kwargs).arguments.get(flag)
            if (is_off := getattr(layer, flag) if given is None else given) is not None:
                seen.append(Layer(".".join(("params", *layer.path)), is_dropout, not is_off))
        return call(*args, **kwargs)

    def watching(*arguments: Any) -> Any:
        # With an old trace, `nn.jit` would not call its layers again.
        with afresh(function), nn.intercept_methods(note):
            return function(*arguments)

    return watching


def held_by(model: PyTree, jaxpr: Any) -> Iterator[Layer]:
    """Such layers of an NNX or Equinox model, but for those that it was built with turned off.

    Their calls cannot be watched, so a layer is taken to act if any of its kind does in `jaxpr`.
    """
    if is_nnx_module(model):
        graph = sys.modules["flax.nnx"].iter_graph(model)
        nodes = [(".".join(map(str, path)), node) for path, node in graph]
    else:
        leaves = jax.tree.leaves_with_path(model, is_leaf=lambda node: bool(_switch(node)))
        nodes = [(name_of(path), node) for path, node in leaves]
    for name, node in nodes:
        if (switch := _switch(node)) and not getattr(node, switch[0]):
            shows = mixing.draws if switch[1] else mixing.mixes_examples
            yield Layer(name, switch[1], shows(jaxpr))


def _switch(node: Any) -> tuple[str, bool] | None:
    """The flag that turns `node` off, and whether it is dropout. None if it has no modes."""
    for kind, (flag, rate) in _SWITCHES.items():
        if is_instance(node, *kind) and (rate is None or _is_positive(getattr(node, rate))):
            return flag, rate is not None
    return None


def _is_positive(rate: Any) -> bool:
    """False for an array too, which may be traced."""
    return isinstance(rate, int | float) and rate > 0
