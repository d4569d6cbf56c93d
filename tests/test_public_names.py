"""A name that a release has documented stays importable."""

import importlib
import pkgutil
from pathlib import Path

import sgdjax as sj

NAMES = (Path(__file__).parent / "public-names.txt").read_text().split()


def test_every_released_name_is_exported():
    def is_exported(path):
        module, _, name = path.rpartition(".")
        module = importlib.import_module(module)
        return name in module.__all__ and hasattr(module, name)

    assert [name for name in NAMES if not is_exported(name)] == []


def test_no_folder_shadows_a_public_function():
    functions = {name for name in sj.__all__ if callable(getattr(sj, name))}
    assert functions.isdisjoint(module.name for module in pkgutil.iter_modules(sj.__path__))
