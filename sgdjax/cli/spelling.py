"""The library's messages, with the command's options in place of Python's arguments."""

import re

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_SHELL_WORD = r"""(?:'[^']*'|"'"|[^\s'")])+"""
_ARGUMENT = "batch_size|learning_rate|(?:bounds|metrics|records|schedule|test|tolerance)(?==)"
_SPELLINGS = re.compile(
    rf"""
      \b\w+=(?:{_QUOTED}|[\w.-]*)\ \((?P<given>--[\w-]+(?:\ {_SHELL_WORD})?)\)
    | (?<!\S)(?P<name>{_ARGUMENT})
      (?:=(?P<value>{_QUOTED}|\[[\w', ]*\]|\w+(?:[.-]\w+)*)?)?(?=[.,]?(?:\s|$))
    | (?P<python_only>,\ or\ (?:give|pass)\ [^,]*(?:sj\.[\w.]+|\}}))(?=\.$)
    | (?<!\w)(?:{_QUOTED})
    """,
    re.VERBOSE,
)


def with_options(message: str) -> str:
    """Respells a message, apart from users' quoted text, and drops advice that needs Python.

    >>> with_options("learning_rate='theory' does not suit 'batch_size', so use l2=1 (--l2 1).")
    "--learning-rate theory does not suit 'batch_size', so use --l2 1."
    """
    return _SPELLINGS.sub(_respelled, message)


def _respelled(match: re.Match[str]) -> str:
    if not match["name"]:
        return "" if match["python_only"] else match["given"] or match[0]
    value = re.sub(r"^True$|[\[\]' ]", "", match["value"] or "")
    return f"--{match['name'].replace('_', '-')} {value}".rstrip()
