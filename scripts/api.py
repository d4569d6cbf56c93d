"""Writes docs/api.md from the docstrings: `python -m scripts.api`.

Signatures and docstrings are read from the source, so that the page is the same on every version
of Python and JAX.
"""

import ast
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import sgdjax

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
#: Homes of top-level functions, which also hold the types that those return.
_HOMES = ("engine", "explorer", "solving", "sweeping")
_LISTS = ("Args:", "Attributes:")
_CODE_SPAN = re.compile(r"(`[^`]*`)")
_INTRODUCTION = """\
# API reference

`python -m scripts.api` builds this page from the docstrings. `sj` is `import sgdjax as sj`."""


def page() -> str:
    """The whole reference, in Markdown."""
    sections = {title: list(_section(title, module)) for title, module in modules().items()}
    contents = " · ".join(f"[{title}](#{title.replace('.', '')})" for title in sections)
    parts = [part for section in sections.values() for part in section]
    return "\n\n".join([_INTRODUCTION, contents, *parts]) + "\n"


def modules() -> dict[str, ModuleType]:
    """The public modules, by the names that users type."""
    members = {f"sj.{name}": getattr(sgdjax, name) for name in sgdjax.__all__}
    return (
        {"sj": sgdjax}
        | {name: member for name, member in members.items() if inspect.ismodule(member)}
        | {f"sgdjax.{name}": importlib.import_module(f"sgdjax.{name}") for name in _HOMES}
    )


def markdown(docstring: str) -> str:
    """A Google-style docstring as Markdown."""
    return "\n\n".join(_block(block) for block in re.split(r"\n\n+", docstring))


def _section(title: str, module: ModuleType) -> Iterator[str]:
    yield f"## {title}"
    yield markdown(inspect.cleandoc(module.__doc__ or ""))
    for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
        member = getattr(module, name)
        is_at_top = name in sgdjax.__all__ and getattr(sgdjax, name) is member
        if not inspect.ismodule(member) and (module is sgdjax or not is_at_top):
            yield f"### `{title}.{name}`"
            yield from _entry(member)


def _entry(member: Any) -> Iterator[str]:
    if not callable(member):
        values = member if isinstance(member, tuple | dict) else [member]
        yield ", ".join(f"`{value!r}`" for value in values)
        return
    node = ast.parse(inspect.getsource(member)).body[0]
    assert isinstance(node, ast.FunctionDef | ast.ClassDef)
    if (docstring := ast.get_docstring(node)) is None:
        raise ValueError(f"{member.__module__}.{node.name} is public, so give it a docstring.")
    yield f"`{_signature(node)}`"
    yield markdown(docstring)
    if isinstance(node, ast.ClassDef) and (members := list(_members(node, docstring))):
        yield "\n".join(members)


def _members(node: ast.ClassDef, docstring: str) -> Iterator[str]:
    """A line for each public method and property, and one for the fields not yet described."""
    annotated = [ast.unparse(part.target) for part in node.body if isinstance(part, ast.AnnAssign)]
    if fields := [n for n in annotated if n[0] != "_" and f"    {n}:" not in docstring]:
        yield "- " + ", ".join(f"`.{name}`" for name in fields)
    for part in node.body:
        if isinstance(part, ast.FunctionDef) and (part.name[0] != "_" or part.name == "__call__"):
            is_property = any("property" in ast.unparse(mark) for mark in part.decorator_list)
            line = f"- `.{part.name if is_property else _signature(part)}`"
            text = markdown(ast.get_docstring(part) or "")
            yield f"{line}: " + re.sub(r"\n(?=.)", "\n  ", text) if text else line


def _signature(node: ast.FunctionDef | ast.ClassDef) -> str:
    if isinstance(node, ast.ClassDef):
        bases = ", ".join(map(ast.unparse, node.bases))
        return f"class {node.name}" + f"({bases})" * bool(bases)
    node.args.args = [given for given in node.args.args if given.arg not in ("self", "cls")]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{node.name}({ast.unparse(node.args)})"


def _block(block: str) -> str:
    heading, _, body = block.partition("\n")
    if heading.lstrip().startswith(">>>") or heading in ("Example:", "Examples:"):
        lines = inspect.cleandoc("\n" + (block if ">>>" in heading else body))
        return f"```pycon\n{lines}\n```"
    if heading in _LISTS:
        items = (item.partition(": ") for item in re.split(r"\n(?= {4}\S)", body))
        return "\n".join(f"- `{name.strip()}`: {_prose(text)}" for name, _, text in items)
    return block if heading.startswith("    ") else _prose(block)


def _prose(text: str) -> str:
    """One line, in which formulas outside backticks are not taken for markup."""
    parts = _CODE_SPAN.split(" ".join(text.split()))
    parts[::2] = [re.sub(r"[*<$]", r"\\\g<0>", part) for part in parts[::2]]
    return "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
