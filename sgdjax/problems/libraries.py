"""Flax Linen, Flax NNX and Equinox modules in one form, each called as its library expects."""

import contextlib
import dataclasses
import functools
import inspect
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from sgdjax._pytree import PyTree
from sgdjax.problems import starts
from sgdjax.problems.parts import (
    as_jax_arrays,
    is_equinox_module,
    is_instance,
    is_nnx_module,
    name_of,
    split,
)

#: `apply(model, X, key, train)` gives the outputs for a batch, and the model with its new state.
#: NNX and Equinox modules arrive in their mode. Any keywords go to the module's `__call__`.
Apply = Callable[..., tuple[Any, PyTree]]

#: The usual names for a module's mode, each with its value in training.
_MODES = {
    **dict.fromkeys(["train", "training", "is_train", "is_training", "train_mode"], True),
    **dict.fromkeys(["deterministic", "use_running_average", "inference", "is_eval"], False),
}
_KINDS_OF_MODULE = (
    "module must be a Flax Linen, Flax NNX or Equinox module, or a function of a key that builds "
    "an NNX or Equinox one"
)


class Network(NamedTuple):
    """A network of any library, in one form.

    Attributes:
        name: What results call it.
        init: The model, or a function that makes it from a key.
        apply: Runs the model on a batch.
        params_prefix: Where the names of parameters start, if the model keeps its state apart.
        takes_batches: Whether the model is handed whole batches, and so could mix their examples.
        flags: If `__call__` has no argument that is known to be its mode, those that might be:
            the name and default of each that is True or False.
        has_mode: Whether the module is told when it is in training.
    """

    name: str
    init: Any
    apply: Apply
    params_prefix: str = ""
    takes_batches: bool = True
    flags: tuple[tuple[str, bool], ...] = ()
    has_mode: bool = True


def network_of(module: Any, sample: np.ndarray, frozen: tuple[str, ...]) -> Network:
    """The user's module. In its `frozen` parts, layers with statistics stay in inference mode."""
    if is_instance(module, "flax.linen", "Module"):
        return _linen(module, sample, frozen)
    return _nnx_or_equinox(module, frozen)


def is_named(name: str, patterns: Iterable[str]) -> bool:
    """Whether any pattern is a run of whole components of the dotted `name`."""
    return any(f".{pattern}." in f".{name}." for pattern in patterns)


def with_state_in_layers(model: PyTree) -> PyTree:
    """`model`, in which each array has its layer's path. Only Equinox's state must move there."""
    if not (isinstance(model, tuple) and is_equinox_module(model[0])):
        return model
    module, state = model
    return jax.tree.map(lambda x: state.get(x) if _is_index(x) else x, (module,), is_leaf=_is_index)


def _linen(module: Any, sample: np.ndarray, frozen: tuple[str, ...]) -> Network:
    """A Linen module, whose model is its dict of variables."""
    import flax.linen as nn
    from flax.errors import ModifyScopeVariableError

    fields = [field.name for field in dataclasses.fields(module)]

    def in_mode(train: bool) -> tuple[Any, dict[str, Any]]:
        return module.clone(**_mode(fields, train)), _mode(_arguments(module), train)

    def init(key: jax.Array) -> PyTree:
        configured, mode = in_mode(False)
        return configured.init(key, as_jax_arrays(sample), **mode)

    def apply(variables: PyTree, X: Any, key: jax.Array, train: bool, **flags: bool) -> Any:
        def switched(call: Any, args: tuple[Any, ...], kwargs: Any, context: Any) -> Any:
            # Linen has no `.eval()`, so this does the same to each layer as it is called.
            layer = context.module
            if context.method_name != "__call__" or not args:
                return call(*args, **kwargs)
            if type(layer) is nn.Dropout and not train:
                return args[0]
            is_fixed = not train or is_named(".".join(("params", *layer.path)), frozen)
            if type(layer) is nn.BatchNorm and is_fixed and not layer.use_running_average:
                fixed = layer.clone(use_running_average=True)
                return fixed.apply(layer.variables, args[0])
            return call(*args, **kwargs)

        def run(collections: list[str]) -> Any:
            configured, mode = in_mode(train)
            # `nn.jit` keeps a trace for each `mutable`, and would not notice the switching.
            mutable = [*collections, f"switched for {train, frozen}"]
            with nn.intercept_methods(switched):
                outputs, updated = configured.apply(
                    variables, X, rngs=key, mutable=mutable, **mode, **flags
                )
            return outputs, {**variables, **updated}

        if not train:
            # A layer may tell its mode from whether its state is mutable. Others always write it.
            with contextlib.suppress(ModifyScopeVariableError):
                return run([])
        return run([collection for collection in variables if collection != "params"])

    return _network(module, init, apply, fields, params_prefix="params.")


def _nnx_or_equinox(module: Any, frozen: tuple[str, ...]) -> Network:
    """A module that holds its own arrays, or a function that builds one."""

    def build(key: jax.Array) -> PyTree:
        arguments = _arguments(module)
        if "rngs" in arguments:
            return module(rngs=_rngs(key))
        return _with_state(module(key=key) if "key" in arguments else module(key))

    init = build if starts.is_function(module) else _with_state(module)
    try:
        parts = jax.eval_shape(lambda: split(build(jax.random.key(0)) if init is build else init))
    except TypeError as error:
        raise ValueError(
            f"{_KINDS_OF_MODULE}, but {reprlib.repr(module)} gives: {error}"
        ) from error
    model = parts.combine(parts.params, parts.buffers)
    if is_nnx_module(model):
        return _network(model, init, _Nnx(frozen))
    has_state = isinstance(model, tuple) and len(model) == 2
    root, prefix = (model[0], "0.") if has_state else (model, "")
    if not is_equinox_module(root):
        raise ValueError(f"{_KINDS_OF_MODULE}, but got {reprlib.repr(model)}.")
    return _network(root, init, _Equinox(frozen), params_prefix=prefix, takes_batches=has_state)


def _network(
    module: Any, init: Any, apply: Apply, fields: Iterable[str] = (), **rest: Any
) -> Network:
    """A network, with what the module's arguments and `fields` say of its mode."""
    arguments = _arguments(module)
    flags = tuple((x.name, x.default) for x in arguments.values() if isinstance(x.default, bool))
    return Network(
        type(module).__name__,
        init,
        apply,
        flags=() if _mode(arguments, True) else flags,
        has_mode=bool(_mode([*arguments, *fields], True)),
        **rest,
    )


@dataclasses.dataclass(frozen=True)
class _Nnx:
    """Calls an NNX module. Training keeps the modes that the module was built with."""

    frozen: tuple[str, ...]

    def __call__(self, model: Any, X: Any, key: jax.Array, train: bool, **flags: bool) -> Any:
        from flax import nnx

        for path, layer in nnx.iter_graph(model) if self.frozen else ():
            if isinstance(layer, nnx.BatchNorm) and is_named(".".join(map(str, path)), self.frozen):
                _pin(layer, "use_running_average")
        arguments = _arguments(model)
        rngs = {"rngs": _rngs(key)} if "rngs" in arguments else {}
        return model(X, **_mode(arguments, train), **rngs, **flags), model


@dataclasses.dataclass(frozen=True)
class _Equinox:
    """Maps an Equinox module, or a pair of a module and its state, over the batch."""

    frozen: tuple[str, ...]

    def __call__(self, model: Any, X: Any, key: jax.Array, train: bool, **flags: bool) -> Any:
        import equinox as eqx

        def is_norm(node: Any) -> bool:
            return isinstance(node, eqx.nn.BatchNorm | eqx.nn.SpectralNorm)

        module, *state = model if isinstance(model, tuple) else (model,)
        leaves = jax.tree.leaves_with_path((module,), is_leaf=is_norm)
        for path, layer in leaves:
            if is_norm(layer) and is_named(name_of(path), self.frozen):
                _pin(layer, "inference")
        arguments = _arguments(module)

        def on_example(x: jax.Array, key: jax.Array) -> Any:
            keys = {"key": key} if "key" in arguments else {}
            return module(x, *state, **_mode(arguments, train), **keys, **flags)

        keys = jax.random.split(key, len(X))
        if not state:
            return jax.vmap(on_example)(X, keys), model
        axis_name = next(
            (x.axis_name for _, x in leaves if isinstance(x, eqx.nn.BatchNorm)), "batch"
        )
        outputs, updated = jax.vmap(on_example, out_axes=(0, None), axis_name=axis_name)(X, keys)
        return outputs, (module, updated)


def _pin(layer: Any, flag: str) -> None:
    """Makes a layer of our own copy of a model take `flag=True`, whatever its caller passes."""
    object.__setattr__(layer, "__class__", _pinned(layer.__class__, flag))


@functools.cache
def _pinned(layer_class: Any, flag: str) -> type:
    class Pinned(layer_class):
        @functools.wraps(layer_class.__call__)
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(super().__call__).bind(*args, **kwargs)
            call.arguments[flag] = True
            return super().__call__(*call.args, **call.kwargs)

    return Pinned


def _with_state(model: Any) -> Any:
    """An Equinox module with stateful layers as a pair of the module and its state."""
    if not is_equinox_module(model):
        return model
    import equinox as eqx

    is_stateful = any(map(_is_index, jax.tree.leaves(model, is_leaf=_is_index)))
    return eqx.nn.make_with_state(lambda: model)() if is_stateful else model


def _is_index(node: Any) -> bool:
    return is_instance(node, "equinox.nn", "StateIndex")


def _rngs(key: jax.Array) -> Any:
    from flax import nnx

    return nnx.Rngs(key)


def _mode(names: Collection[str], train: bool) -> dict[str, bool]:
    """The keywords that put a module with these arguments in training or inference mode."""
    return {name: value == train for name, value in _MODES.items() if name in names}


def _arguments(function: Any) -> Mapping[str, inspect.Parameter]:
    """The arguments of a function, a class or a module."""
    if isinstance(function, functools.partial):
        return _arguments(function.func)
    if inspect.isclass(function):
        function = function.__init__
    elif not inspect.isroutine(function):
        function = type(function).__call__
    return inspect.signature(function).parameters
