"""MkDocs hooks: the API pages, and the files from outside docs/ that the manual links to."""

import importlib
import inspect
import pkgutil
import posixpath
import re
from pathlib import Path
from types import ModuleType

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import sgdjax

ROOT = Path(__file__).parent.parent
ROOT_PAGES = "README.md", "CONTRIBUTING.md", "CHANGELOG.md"
LOCAL_LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#\s]+")
CODE = re.compile(r"(```.*?```|`[^`\n]*`)", re.DOTALL)
BARE_DOCTEST = re.compile(r"^>>>.*(\n.+)*", re.MULTILINE)
DOCSTRING_ONLY = "{members: false, show_root_heading: false, show_root_toc_entry: false}"


class Doctests(griffe.Extension):
    """Griffe reads doctests only under "Examples:", and takes any others for quoted prose."""

    def on_instance(self, *, obj: griffe.Object, **context: object) -> None:
        if obj.docstring:
            text = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
            obj.docstring.value = BARE_DOCTEST.sub(r"```pycon\n\g<0>\n```", text)


def public_modules() -> list[ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(sgdjax.__path__)]
    public = [name for name in names if not name.startswith("_") and name != "cli"]
    return [sgdjax, *(importlib.import_module(f"sgdjax.{name}") for name in public)]


def api_page(module: ModuleType) -> str:
    """A mkdocstrings directive for each name in the module's `__all__`."""
    blocks = [f"# {module.__name__}", f"::: {module.__name__}\n    options: {DOCSTRING_ONLY}"]
    values = {name: getattr(module, name) for name in module.__all__}
    for name in sorted(values, key=lambda name: (not name.islower(), name)):  # Functions first.
        value = values[name]
        if inspect.ismodule(value):
            continue
        # The path of the definition: to mkdocstrings, `plots.heatmap` is the file of that name.
        is_defined = getattr(value, "__name__", None) == name
        path = f"{value.__module__ if is_defined else module.__name__}.{name}"
        if module is not sgdjax and getattr(sgdjax, name, None) is value:
            blocks.insert(2, f"`{name}` is [`sj.{name}`][{path}].")
        else:
            # Constants and fields have no docstrings, and are listed unless a class describes them.
            show_all = "Attributes:" not in (value.__doc__ or "")
            blocks.append(f"::: {path}\n    options: {{show_if_no_docstring: {show_all}}}")
    return "\n\n".join(blocks)


def on_config(config: MkDocsConfig) -> None:
    (reference,) = (section["Reference"] for section in config.nav if "Reference" in section)
    reference += [f"api/{module.__name__}.md" for module in public_modules()]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for module in public_modules():
        files.append(File.generated(config, f"api/{module.__name__}.md", content=api_page(module)))
    for name in ROOT_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Turns a page that reads well in the repository into one that does in the site."""
    here = page.file.src_uri
    folder = "" if here in ROOT_PAGES else posixpath.dirname(f"docs/{here}")

    def relink(link: re.Match[str]) -> str:
        in_repository = posixpath.normpath(posixpath.join(folder, link[0]))
        in_site = in_repository.removeprefix("docs/")
        source = ROOT / in_repository
        if in_site not in files.src_uris and source.is_file():
            files.append(File.generated(config, in_site, abs_src_path=str(source)))
        return posixpath.relpath(in_site, posixpath.dirname(here) or ".")

    pieces = CODE.split(markdown)
    pieces[::2] = [LOCAL_LINK.sub(relink, prose) for prose in pieces[::2]]
    # In a table, GitHub needs a code span's "|" escaped, and MkDocs would show the backslash.
    pieces[1::2] = [code.replace(r"\|", "|") for code in pieces[1::2]]
    return "".join(pieces)
