"""Which leaves of a model are trained.

A model is any pytree, and may hold Equinox or Flax NNX modules. Optimizers see only its parameters.
The rest is set aside, and put back before the user's functions see the model.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, KeyPath

from sgdjax._pytree import PyTree, pytree, static
from sgdjax._random import is_key

Role = Literal["parameter", "buffer", "constant"]
#: Says, from a parameter's name, whether to hold it fixed.
IsFrozen = Callable[[str], bool] | None


@pytree
class Parts:
    """A model, taken apart by the role of each leaf.

    Attributes:
        params: The model, with None in place of every leaf that is not trained.
        buffers: The arrays that are not trained, such as running statistics and random keys.
        constants: The leaves that are not arrays, such as activation functions.
        roles: For each leaf of the model, where it went.
        structure: The tree structure of the model.
        buffer_paths: Where each buffer lies in the model.
    """

    params: PyTree
    buffers: list[Any]
    constants: tuple[Any, ...] = static()
    roles: tuple[Role, ...] = static()
    structure: Any = static()
    buffer_paths: tuple[KeyPath, ...] = static()

    @property
    def is_all_trained(self) -> bool:
        """Whether `params` is the whole model."""
        return all(role == "parameter" for role in self.roles)

    def combine(self, params: PyTree, buffers: list[Any]) -> PyTree:
        """A new model like the one that was split, with these arrays in it."""
        sources = {
            "parameter": iter(jax.tree.leaves(params)),
            "buffer": iter(buffers),
            "constant": iter(self.constants),
        }
        leaves = [next(sources[role]) for role in self.roles]
        return _folded(jax.tree.unflatten(self.structure, leaves))

    def is_whole(self, model: PyTree) -> bool:
        """Whether `model` is like the one that was split, and not just its parameters."""
        return len(jax.tree.leaves(_unfolded(model))) == len(self.roles)

    def params_in(self, model: PyTree) -> list[Any]:
        """The trained leaves of a whole model, or of its parameters."""
        leaves = jax.tree.leaves(_unfolded(model))
        if not self.is_whole(model):
            return leaves
        return [x for x, role in zip(leaves, self.roles, strict=True) if role == "parameter"]

    def buffers_in(self, model: PyTree) -> list[Any]:
        """The buffers of a model from `combine`, after a call that may have updated them."""
        leaves = dict(jax.tree.leaves_with_path(_unfolded(model)))
        return [leaves[path] for path in self.buffer_paths]

    def on_device(self) -> Self:
        """The parts as JAX arrays, with every float in JAX's default float."""
        params = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), self.params)
        return dataclasses.replace(self, params=params, buffers=as_jax_arrays(self.buffers))


def split(model: PyTree, is_frozen: IsFrozen = None) -> Parts:
    """Takes `model` apart. Parameters that are frozen become buffers."""
    if isinstance(model, Parts):
        return model
    model = _unfolded(model)
    named, structure = jax.tree.flatten_with_path(model)
    paths, leaves = [path for path, _ in named], [leaf for _, leaf in named]
    roles: tuple[Role, ...] = tuple(
        "buffer" if role == "parameter" and is_frozen and is_frozen(name_of(path)) else role
        for path, role in zip(paths, _roles(model), strict=True)
    )

    def only(wanted: Role, items: list[Any]) -> list[Any]:
        return [item for item, role in zip(items, roles, strict=True) if role == wanted]

    params = [x if role == "parameter" else None for x, role in zip(leaves, roles, strict=True)]
    return Parts(
        jax.tree.unflatten(structure, params),
        only("buffer", leaves),
        tuple(only("constant", leaves)),
        roles,
        structure,
        tuple(only("buffer", paths)),
    )


def name_of(path: KeyPath) -> str:
    """A leaf's name, such as `layers.0.weight`, without the wrappers around NNX's arrays."""
    if GetAttrKey("nnx_state") in path:
        path = tuple(x for x in path if x not in (GetAttrKey("nnx_state"), GetAttrKey("value")))
    return jax.tree_util.keystr(path, simple=True, separator=".")


def as_jax_arrays(tree: PyTree) -> PyTree:
    """`tree` as JAX arrays, with every float in JAX's default float."""
    return jax.tree.map(lambda x: jnp.asarray(x, float if is_float(x) else None), tree)


def is_nnx_module(node: Any) -> bool:
    """Whether `node` is a Flax NNX module."""
    return is_instance(node, "flax.nnx", "Module")


def is_equinox_module(node: Any) -> bool:
    """Whether `node` is an Equinox module."""
    return is_instance(node, "equinox", "Module")


def copied(model: PyTree) -> PyTree:
    """`model` with new NNX modules, since those change in place when they are called."""
    return _folded(_unfolded(model))


def in_inference_mode(model: PyTree) -> PyTree:
    """`model` with its NNX and Equinox modules in inference mode. NNX's change in place."""

    def switched(node: Any) -> Any:
        if is_nnx_module(node):
            node.eval()
        return sys.modules["equinox"].nn.inference_mode(node) if is_equinox_module(node) else node

    return jax.tree.map(switched, model, is_leaf=lambda x: is_nnx_module(x) or is_equinox_module(x))


def _roles(model: PyTree) -> Iterator[Role]:
    """The role of each leaf. Inside a module, it is the one that its library's `grad` gives."""

    def is_variable(node: Any) -> bool:
        return is_instance(node, "flax.nnx", "Variable")

    def is_library_node(node: Any) -> bool:
        return is_equinox_module(node) or is_variable(node) or isinstance(node, _NnxModule)

    # Whole numbers alone, as in `init=np.array([1, 2])`, can only be meant as a starting point.
    has_floats = any(_is_array(leaf) and is_float(leaf) for leaf in jax.tree.leaves(model))

    def fixed(leaf: Any) -> Role:
        return "buffer" if _is_array(leaf) else "constant"

    def in_module(leaf: Any) -> Role:
        return "parameter" if _is_array(leaf) and is_float(leaf) else fixed(leaf)

    def outside_modules(leaf: Any) -> Role:
        if _is_array(leaf):
            return in_module(leaf) if has_floats or is_key(leaf) else "parameter"
        return "constant" if callable(leaf) or isinstance(leaf, bool | str) else "parameter"

    for node in jax.tree.leaves(model, is_leaf=is_library_node):
        if is_equinox_module(node):
            yield from map(in_module, jax.tree.leaves(node))
        elif is_library_node(node):
            for variable in jax.tree.leaves(node, is_leaf=is_variable):
                role = in_module if is_instance(variable, "flax.nnx", "Param") else fixed
                yield from map(role, jax.tree.leaves(variable))
        else:
            yield outside_modules(node)


@dataclasses.dataclass(frozen=True)
class _Opaque:
    """Makes a leaf of a value that JAX would look into."""

    value: Any


class _NnxModule(NamedTuple):
    """An NNX module as a tree. Flattening the module itself would untie its shared weights."""

    graph: _Opaque
    nnx_state: PyTree


def _unfolded(model: PyTree) -> PyTree:
    """`model` with an `_NnxModule` in place of each NNX module."""

    def unfold(node: Any) -> Any:
        if not is_nnx_module(node):
            return node
        graph, state = sys.modules["flax.nnx"].split(node)
        return _NnxModule(_Opaque(graph), state)

    return jax.tree.map(unfold, model, is_leaf=is_nnx_module)


def _folded(model: PyTree) -> PyTree:
    """Undoes `_unfolded`, making new modules."""

    def fold(node: Any) -> Any:
        if not isinstance(node, _NnxModule):
            return node
        return sys.modules["flax.nnx"].merge(node.graph.value, node.nnx_state, copy=True)

    return jax.tree.map(fold, model, is_leaf=lambda node: isinstance(node, _NnxModule))


def is_instance(node: Any, library: str, name: str) -> bool:
    """Whether `node` is of an optional library's class. This never imports the library."""
    return isinstance(node, getattr(sys.modules.get(library), name, ()))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_random_state(leaf: Any) -> bool:
    """Whether an array holds keys, typed or raw, or the counters that NNX folds into them."""
    return is_key(leaf) or jnp.result_type(leaf) == np.uint32


def is_float(leaf: Any) -> bool:
    """Whether `leaf` is a float, or an array of them."""
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)
