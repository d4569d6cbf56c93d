import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from sklearn import datasets

import sgdjax as sj


@pytest.mark.parametrize("name", sj.datasets.BUILTIN)
def test_builtin_equals_scikit_learn(name):
    data, bundle = sj.datasets.builtin(name), getattr(datasets, f"load_{name}")()
    assert np.array_equal(data.X, bundle.data) and np.array_equal(data.y, bundle.target)
    assert data.feature_names == tuple(bundle.feature_names) and data.name == name


def test_builtin_holds_out_and_lists_its_names():
    assert sj.datasets.builtin("iris", test=0.2).test.X.shape == (30, 4)
    with pytest.raises(ValueError, match="'breast_cancer'"):
        sj.datasets.builtin("cancer")


@pytest.fixture
def served(tmp_path):
    folder = tmp_path / "served" / "binary"
    folder.mkdir(parents=True)
    return folder


@pytest.fixture
def fetch(served, tmp_path, monkeypatch):
    """`fetch` from a stand-in for the collection, on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=served.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield partial(sj.datasets.fetch, url=url, cache=tmp_path / "cache")
        server.shutdown()


def test_fetch_downloads_once_and_has_the_published_width(fetch, served):
    (served / "a1a").write_text("1 3:1\n-1 5:1\n")
    (served / "a1a.t").write_text("-1 7:1\n")
    assert fetch("a1a").test is None
    (served / "a1a").unlink()
    data = fetch("a1a", test=True)
    assert data.X.shape == (2, 123) and data.X.argmax(axis=1).tolist() == [2, 4]
    assert data.test.X.shape == (1, 123) and data.test.X.argmax() == 6


def test_a_failed_download_is_not_cached(fetch, served):
    with pytest.raises(ValueError, match=r"Cannot download.*404"):
        fetch("heart_scale")
    (served / "heart_scale").write_text("<html>Please sign in</html>")
    with pytest.raises(ValueError, match="did not send a LIBSVM file"):
        fetch("heart_scale")
    (served / "heart_scale").write_text("1 1:2\n")
    assert fetch("heart_scale").X.tolist() == [[2]]


def test_fetch_refuses_what_is_not_published(fetch):
    with pytest.raises(ValueError, match="choose from a1a"):
        fetch("a10a")
    with pytest.raises(ValueError, match="no published test set"):
        fetch("mushrooms", test=True)
