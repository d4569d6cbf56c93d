import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.cli.data import load_problem, parameter_count
from sgdjax.cli.options import DataOptions, ProblemOptions

RUNS = {"batch_size": [4], "learning_rate": [0.1], "seeds": 2, "epochs": 2, "records": 2}
LINE = "--batch-size 4 --learning-rate 0.1 --seeds 2 --epochs 2 --records 2 --out out"


def stripes(count=40, shape=(6, 6)):
    """Noisy images of bytes, with a bright first row or a bright first column."""
    X = np.random.default_rng(0).integers(60, size=(count, *shape), dtype=np.uint8)
    X[::2, 0] += 190
    X[1::2, :, 0] += 190
    return X, np.arange(count) % 2


@pytest.mark.parametrize(
    ("model", "count"),
    [
        ("mlp:5", 36 * 5 + 5 + 6),
        ("mlp", 36 * 64 + 64 + 64 * 64 + 64 + 65),
        ("cnn:2", 9 * 2 + 2 + 3 * 3 * 2 + 1),
        ("cnn:2,3:4", 9 * 2 + 2 + 9 * 2 * 3 + 3 + 2 * 2 * 3 * 4 + 4 + 5),
    ],
)
def test_images_keep_their_shape_in_float32(tmp_path, model, count):
    X, y = stripes()
    np.savez(file := tmp_path / "images.npz", X=X, y=y)
    data, problem, test, *_ = load_problem(
        str(file), DataOptions(test="0.25"), ProblemOptions(), model
    )
    assert (problem.X.shape, test.X.shape) == ((30, 6, 6), (10, 6, 6))
    assert data.X.dtype == problem.X.dtype == test.X.dtype == np.float32
    np.testing.assert_allclose([problem.X.mean(), problem.X.std()], [0, 1], atol=1e-5)
    assert parameter_count(problem) == count


def test_channels_may_come_first(tmp_path):
    X, y = stripes(shape=(6, 5, 3))
    np.savez(tmp_path / "last.npz", X=X, y=y)
    np.savez(tmp_path / "first.npz", X=X.transpose(0, 3, 1, 2), y=y)
    last, first = (
        load_problem(str(tmp_path / name), DataOptions(), ProblemOptions(), "cnn").problem.X
        for name in ("last.npz", "first.npz")
    )
    np.testing.assert_allclose(first, last, atol=1e-6)


def test_a_sweep_of_a_network_gives_what_python_gives(sgdjax, without_plots):
    assert sgdjax(f"sweep tiny --model mlp:3,2 {LINE}").status == 0
    data = sj.datasets.load("tiny")
    expected = sj.sweep(sj.problems.mlp(data.X, data.y, [3, 2]), **RUNS)
    xr.testing.assert_allclose(sj.results.load("out/result.nc"), expected)
    assert "different sweep" in sgdjax(f"sweep tiny --model mlp:2,3 {LINE}").err


@pytest.mark.slow
def test_a_cnn_is_tuned_on_images(sgdjax, without_plots):
    X, y = stripes()
    np.savez("images.npz", X=X, y=np.array(["row", "column"])[y])
    line = "tune images.npz --model cnn:2 --optimizer adam --batch-size 8 --seeds 4 --out out"
    assert sgdjax(line).status == 0
    assert sj.results.load("out/result.nc")["adam"]["test_accuracy"].isel(record=-1).mean() > 0.9
    assert pd.read_csv("out/summary.csv")["metric"].tolist() == ["validation_loss"]
