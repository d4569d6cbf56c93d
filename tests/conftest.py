"""What holds for every test and doctest."""

import collections
import os
import sys

import pytest

os.environ["MPLBACKEND"] = "agg"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every test, not only the quick ones")


def pytest_collection_modifyitems(config, items):
    """The quick tests are the first case of each test that is not marked as slow."""
    if config.getoption("--all"):
        return
    seen, quick, others = collections.Counter(), [], []
    for item in items:
        seen[test := item.nodeid.partition("[")[0]] += 1
        marker = item.get_closest_marker("quick_cases")
        count = 0 if item.get_closest_marker("slow") else marker.args[0] if marker else 1
        is_named = any("::" in argument for argument in config.args)
        (quick if is_named or seen[test] <= count else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = quick


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
