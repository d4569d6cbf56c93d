"""Pieces of the messages, which serve both Python and the command."""

import shlex
from collections.abc import Iterable
from typing import Any


def option(name: str, value: Any = ...) -> str:
    """An option in both spellings, such as `missing='drop' (--missing drop)`."""
    flag = name.replace("_", "-")
    if value is ...:
        return f"{name}= (--{flag})"
    if isinstance(value, bool):
        return f"{name}={value} (--{'' if value else 'no-'}{flag})"
    printable = str(value) if str(value).isprintable() else repr(value)[1:-1]
    return f"{name}={value!r} (--{flag} {shlex.quote(printable)})"


def quoted(value: Any) -> str:
    """Users' text in quotes, cut short and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(values: Iterable[Any], most: int = 8) -> str:
    """The first few values, quoted."""
    values = list(values)
    rest = f" and {len(values) - most} more" if len(values) > most else ""
    return ", ".join(map(quoted, values[:most])) + rest


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as `1 row` or `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
