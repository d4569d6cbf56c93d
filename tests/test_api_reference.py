"""docs/api.md is what the docstrings say."""

import inspect

import sgdjax as sj
from scripts import api

PAGE = api.PAGE.read_text(encoding="utf-8")


def test_the_page_is_current():
    assert PAGE.splitlines() == api.page().splitlines(), "Run: python -m scripts.api"


def test_every_public_name_has_an_entry():
    for title, module in api.modules().items():
        for name in module.__all__:
            places = [f"### `{title}.{name}`", f"## {title}.{name}"]
            if name in sj.__all__ and not inspect.ismodule(getattr(sj, name)):
                places.append(f"### `sj.{name}`")
            assert any(f"\n{place}\n" in PAGE for place in places), f"{title}.{name}"


def test_docstrings_become_markdown():
    docstring = """Nears x* if `a*b < 1`.

        x = a * b

    Args:
        a: One, and
            more: on a second line.
        **rest: Others.

    Example:
        >>> 1 + 1
        2
    """
    assert api.markdown(inspect.cleandoc(docstring)).split("\n\n") == [
        r"Nears x\* if `a*b < 1`.",
        "    x = a * b",
        "- `a`: One, and more: on a second line.\n- `**rest`: Others.",
        "```pycon\n>>> 1 + 1\n2\n```",
    ]
