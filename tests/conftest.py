"""What holds for every test and doctest."""

import os
import sys

import pytest

os.environ["MPLBACKEND"] = "agg"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked as slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
