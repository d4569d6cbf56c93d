"""The reference documents each package's `__all__`, so a name there is a promise."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import sgdjax as sj

NAMES = (Path(__file__).parent / "public-names.txt").read_text().split()
PACKAGES = [module.name for module in pkgutil.iter_modules(sj.__path__)]


def test_the_exported_names_are_the_listed_ones():
    public = [f"sgdjax.{name}" for name in PACKAGES if name[0] != "_" and name != "cli"]
    exported = [
        f"{module.__name__}.{name}"
        for module in map(importlib.import_module, ["sgdjax", *public])
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    ]
    assert sorted(exported) == sorted(NAMES)


def test_no_folder_shadows_a_public_function():
    functions = {name for name in sj.__all__ if callable(getattr(sj, name))}
    assert functions.isdisjoint(PACKAGES)


def test_tune_takes_every_argument_of_sweep():
    sweep, tune = (inspect.signature(function).parameters for function in (sj.sweep, sj.tune))
    assert sweep.keys() <= tune.keys()


def test_every_package_that_the_manual_names_loads_on_first_use():
    pages = (Path(__file__).parents[1] / "docs").rglob("*.md")
    named = {name for page in pages for name in re.findall(r"\bsj\.(\w+)", page.read_text())}
    assert named & set(PACKAGES) <= set(sj.__all__)
