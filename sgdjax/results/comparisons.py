"""The tree that holds a comparison, in which any text can name a method."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from sgdjax._text import printable


class Comparison(xr.DataTree):
    """A DataTree whose children are also found by method names that xarray would read as paths."""

    def __getitem__(self, key: Any) -> Any:
        for child in self.children.values():
            if method_name(child) == key:
                return child
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        return key in map(method_name, self.children.values()) or super().__contains__(key)


def as_tree(results: Mapping[str, xr.Dataset]) -> xr.DataTree:
    """A comparison of sweeps by method name, as `sj.compare` returns it.

    xarray and netCDF read a slash as a path. A child whose name has one is therefore stored under
    a look-alike name, and keeps its own in `attrs["method"]`.

    Examples:
        >>> import xarray as xr, sgdjax as sj
        >>> tree = sj.results.as_tree({"SGD 1/k": xr.Dataset({"loss": 0.5})})
        >>> float(tree["SGD 1/k"]["loss"])
        0.5
    """
    children = {}
    for name, result in results.items():
        node = _node_name(name)
        while node in children or (node != name and node in results):
            node += "'"
        result = result.to_dataset() if isinstance(result, xr.DataTree) else result
        children[node] = result if node == name else result.assign_attrs(method=name)
    return keyed_by_method(xr.DataTree.from_dict(children))


def keyed_by_method(tree: xr.DataTree) -> xr.DataTree:
    """`tree`, as a `Comparison` if xarray alone could not find every method by its name."""
    is_plain = all(method_name(child) == node for node, child in tree.children.items())
    return tree if is_plain else Comparison.from_dict(tree.to_dict())


def method_name(child: xr.DataTree) -> str:
    """The name that the user gave to a child of a comparison; empty for a root."""
    node, name = child.name or "", str(child.attrs.get("method", ""))
    # The attribute is out of date if the user has since renamed the child.
    return name if name and node.startswith(_node_name(name)) else node


def _node_name(name: str) -> str:
    node = printable(name).replace("/", "\N{DIVISION SLASH}")
    return node if node.strip(".") else f"'{node}'"
