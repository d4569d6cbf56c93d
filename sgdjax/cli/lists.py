"""Options that hold lists, given with commas, by repetition, or both."""

import ast
from collections.abc import Collection
from typing import Any


def words(option: str, given: list[str] | None) -> list[str]:
    """The items of an option, each once."""
    items = [item.strip() for text in given or () for item in text.split(",")]
    if "" in items:
        raise ValueError(f"{option} has an empty item in {' '.join(given or ())!r}.")
    return list(dict.fromkeys(items))


def choices(option: str, given: list[str] | None, known: Collection[str]) -> list[str]:
    """The items of an option, which must be among `known`."""
    items = words(option, given)
    for item in items:
        if item not in known:
            raise ValueError(f"{option} has no choice {item!r}. Choose from {', '.join(known)}.")
    return items


def numbers(
    option: str, given: list[str] | None, kind: type, names: Collection[str]
) -> tuple[list[Any], list[str]]:
    """The numbers among the items of an option, in increasing order, and the `names` among them."""
    items = words(option, given)
    values = set()
    for item in (item for item in items if item not in names):
        try:
            values.add(kind(item))
        except ValueError:
            raise ValueError(
                f"{option} takes {'whole numbers' if kind is int else 'numbers'} with commas "
                f"between them, or {' or '.join(names)}, but got {item!r}."
            ) from None
    return sorted(values), [item for item in items if item in names]


def literals(option: str, given: list[str]) -> list[Any]:
    """The items of an option as numbers, true, false or none where they can be, or else text."""

    def literal(item: str) -> Any:
        try:
            return ast.literal_eval(item.capitalize())
        except (ValueError, SyntaxError):
            return item

    values = [literal(item) for item in words(option, given)]
    has_floats = any(isinstance(value, float) for value in values)
    return [float(value) if has_floats and type(value) is int else value for value in values]
