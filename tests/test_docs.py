"""Runs the Python examples of the README and the manual."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LOCAL_LINK = re.compile(r"\]\((?!https?:|#)([^)#\s]+)")
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if EXAMPLE.search(text)])
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's examples share one namespace, as they would in a notebook."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.finditer(PAGES[page]):
        # Leading newlines make tracebacks point at the page's own lines.
        source = "\n" * PAGES[page].count("\n", 0, example.start(1)) + example[1]
        exec(compile(source, str(ROOT / page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    folder = (ROOT / page).parent
    assert [link for link in LOCAL_LINK.findall(prose) if not (folder / link).exists()] == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - {"README.md", *LOCAL_LINK.findall(PAGES["README.md"])} == set()
