"""Pieces of the messages, which serve both Python and the command."""

import shlex
from collections.abc import Iterable
from numbers import Integral
from typing import Any


def option(name: str, value: Any = ...) -> str:
    """An option in both spellings, such as `missing='drop' (--missing drop)`."""
    flag = name.replace("_", "-")
    if value is ...:
        return f"{name}= (--{flag})"
    if isinstance(value, bool):
        return f"{name}={value} (--{'' if value else 'no-'}{flag})"
    values = value if isinstance(value, list) else [value]
    texts = (str(each) if str(each).isprintable() else repr(each)[1:-1] for each in values)
    flags = " ".join(f"--{flag} {shlex.quote(text)}" for text in texts)
    return f"{name}={values[0] if len(values) == 1 else values!r} ({flags})"


def quoted(value: Any) -> str:
    """Users' text in quotes, cut short and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(values: Iterable[Any], most: int = 8) -> str:
    """The first few values, quoted."""
    values = list(values)
    rest = f" and {len(values) - most} more" if len(values) > most else ""
    return ", ".join(map(quoted, values[:most])) + rest


def require_choice(name: str, value: Any, *choices: Any) -> None:
    """Requires None or one of the choices. pandas' `header=0` does not pass for False."""
    if value is not None and not (value in choices and isinstance(value, type(choices[0]))):
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, but got {value!r}.")


def require_count(name: str, value: Any, *, minimum: int = 0, maximum: int = 2**63 - 1) -> None:
    """Requires None or a whole number within the bounds."""
    if value is not None and not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        raise ValueError(
            f"{option(name, value)} must be a whole number from {minimum} to {maximum:,}."
        )
