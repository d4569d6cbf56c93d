import json
import os
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.engine import dispatch

QUICK = "tune tiny --optimizer sgd --batch-size 4 --seeds 4 --passes 5 --out out"
RECIPES = ["sgd", "momentum", "adam", "saga", "adam saga", "lbfgs", "constant sgd"]


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("[!.]*.*")}


@pytest.mark.slow
def test_the_verdict_comes_first_then_a_table_then_optax(sgdjax):
    status, out, err = sgdjax("tune tiny --batch-size 2,8 --seeds 4")
    (folder,) = Path("sgdjax-out").iterdir()
    results = sj.results.load(folder / "result.nc")
    assert (status, list(results.children)) == (0, RECIPES)
    assert "Held out 4 rows" in err
    verdict = sj.verdict(results)
    assert out.split()[: len(verdict.split())] == verdict.split()
    assert 0 < out.index(verdict.table) < out.index(verdict.optax)
    assert results["adam"]["batch_size"].values.tolist() == [2, 8]
    assert "seconds here" in verdict and out.splitlines().index("") < 10
    assert "accuracy" in verdict and max(map(len, out.splitlines())) <= 100
    assert len(pd.read_csv(folder / "trials.csv")) == len(sj.tuning.trials(results))
    for plot in ("convergence", "batch_size", "best_step_size", "sensitivity"):
        assert (folder / f"{plot}.png").read_bytes().startswith(b"\x89PNG")
    assert "target" not in out + (folder / "summary.md").read_text()
    assert not (folder / "steps_to_target.png").exists()
    status, out, _ = sgdjax(f"report {folder} --metric loss --target-value 0.65")
    assert status == 0 and "a training loss of 0.65" in " ".join(out.split())
    assert (folder / "steps_to_target.png").exists()


@pytest.mark.slow
def test_the_command_gives_what_python_gives(sgdjax, without_plots):
    options = "--test 0 --metric loss --target-value 0.6 --learning-rate 0.01..3 --budget 30"
    assert sgdjax(f"{QUICK} {options}").status == 0
    data = sj.datasets.load("tiny")
    expected = sj.tune(
        sj.problems.logistic(data.X, data.y),
        learning_rate=sj.between(0.01, 3),
        **{"batch_size": [4], "seeds": 4, "passes": 5, "budget": 30},
        metric="loss",
        target=0.6,
    )
    result = sj.results.load("out/result.nc")["sgd"].to_dataset()
    xr.testing.assert_allclose(result.drop_vars("seconds_per_step"), expected)


@pytest.mark.slow
def test_a_range_is_searched_and_a_value_is_fixed(sgdjax, without_plots):
    options = "--optimizer momentum --hyperparameter rho=0.1..0.9 --learning-rate 0.25"
    assert sgdjax(QUICK.replace("--optimizer sgd", options)).status == 0
    result = sj.results.load("out/result.nc")["momentum"]
    assert json.loads(result.attrs["tuned"]) == ["rho"]
    assert result["learning_rate"].item() == 0.25 and 0.1 <= result["rho"].item() <= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--target-value 0.01", "--minimize seconds"])
def test_with_a_target_the_recipes_that_are_named_get_all_batch_sizes(sgdjax, options):
    status, out, _ = sgdjax(f"tune wine {options} --seeds 8 --out out")
    results = sj.results.load("out/result.nc")
    sizes = {name: result["batch_size"].size for name, result in results.children.items()}
    assert status == 0 and sum(count > 1 for count in sizes.values()) in (1, 2)
    assert "larger ones stop saving" in " ".join(out.split()) or "still saved" in out
    assert Path("out/steps_to_target.png").exists()
    if "seconds" in options:
        table = pd.read_csv("out/summary.csv").sort_values("seconds_to_target")
        assert sj.verdict(results).winner["method"] == table["method"].iloc[0]


def test_a_regression_is_told_its_rmse(sgdjax, without_plots):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"size": random.normal(size=50)})
    frame.assign(price=500 + 30 * frame["size"] + random.normal(size=50)).to_csv("houses.csv")
    out = sgdjax(QUICK.replace("tiny", "houses.csv")).out
    loss = sj.results.load("out/result.nc")["sgd"]["test_loss"].isel(record=-1)
    assert "RMSE" in out and 0.5 < np.sqrt(2 * loss).mean() < 2


@pytest.mark.slow
def test_it_resumes_and_reports_without_running(sgdjax, without_plots, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sj.results, "save", Mock(side_effect=KeyboardInterrupt))
        assert sgdjax(QUICK).status == 130
    monkeypatch.setattr(dispatch, "run", Mock(side_effect=AssertionError))
    first = sgdjax(QUICK).out
    assert "optax.sgd" in first
    assert sgdjax(QUICK).out == first
    assert sgdjax("report out").out == first.replace(", train.py", "")


@pytest.mark.slow
def test_another_request_is_refused_unless_it_overwrites(sgdjax, without_plots):
    sweep = "sweep tiny --batch-size 4 --learning-rate 1 --seeds 2 --epochs 1 --out out"
    sgdjax(QUICK)
    before = contents()
    for other in (sweep, *(f"{QUICK} {x}" for x in ("--l2 1", "--seeds 3", "--target-value 0.1"))):
        assert "different tuning" in sgdjax(other).err
    assert contents() == before
    assert sgdjax(f"{sweep} --overwrite").status == 0
    assert os.listdir("out/checkpoint") == ["sweep-1"] and not Path("out/verdict.txt").exists()
    assert "different sweep" in sgdjax(QUICK).err


@pytest.mark.slow
def test_overwrite_replaces_a_damaged_checkpoint(sgdjax, without_plots):
    first = sgdjax(QUICK).out
    os.truncate(next(Path("out").rglob("*.npz")), 40)
    status, _, err = sgdjax(QUICK)
    assert status == 1 and "damaged" in err and "--overwrite" in err
    again = sgdjax(f"{QUICK} --overwrite").out
    untimed = (re.sub(r"[\d.e-]+ seconds", "", " ".join(x.split())) for x in (again, first))
    assert len({*untimed}) == 1


@pytest.mark.slow
def test_several_files_are_ranked(sgdjax):
    Path("other").mkdir()
    Path("other/tiny").write_text(Path("tiny").read_text().replace("2:0.", "2:0.0"))
    line = "tune tiny other/tiny --optimizer sgd,adam --learning-rate adam=1e-6 --batch-size 4"
    status, out, _ = sgdjax(f"{line} --seeds 4 --out out")
    ranks = pd.read_csv("out/ranking.csv").pivot(index="data", columns="method", values="rank")
    assert (status, list(ranks.index)) == (0, ["other/tiny", "tiny"])
    assert (ranks["sgd"] == 1).all() and (ranks["adam"] == 2).all() and "Rank is" in out
    assert max(map(len, out.splitlines())) <= 100
    assert Path("out/profile.png").exists()
    assert "optax.sgd" in out and Path("out/by-data-set/2-tiny/sensitivity.png").exists()
    assert sgdjax(f"{QUICK} --overwrite").status == 0
    assert not Path("out/by-data-set").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tune tiny nowhere", "nowhere"),
        ("tune tiny iris --test tiny", "one data set"),
        ("tune tiny --learning-rate 0.1,1", "LOW..HIGH"),
        ("tune tiny --learning-rate 1..0.1", "is empty"),
        ("tune tiny --learning-rate 0..1", "positive"),
        ("tune tiny --learning-rate a..b", "LOW..HIGH"),
        ("tune tiny --hyperparameter rho=0.5,0.9", "LOW..HIGH"),
        ("tune tiny --batch-size optimal", "sgdjax sweep"),
        ("tune tiny --batch-size 21", "larger than the data"),
        ("tune tiny --budget 1", "budget"),
        ("tune tiny --target 0.95", "--target-value"),
        ("tune tiny --test 0 --metric test_accuracy", "--test"),
        ("tune tiny --l2 1,2", "LOW..HIGH"),
        ("tune tiny --l2 -1..1", "--l2"),
        ("tune tiny --l2 0.1..1 --validation 0", "need a --validation"),
        ("tune tiny --early-stopping --metric loss", "--early-stopping needs"),
        ("tune tiny --validation 0.01", "validation share"),
        ("tune tiny --validation 0.5 --metric test_loss", "choose nothing"),
        ("sweep tiny --metric validation_loss", "--validation"),
        ("tune tiny --model mlp:0", "mlp:64,64"),
        ("tune tiny --model mlp --l1 1", "--l1 is for linear"),
        ("tune tiny --model mlp --loss hinge", "hinge is for linear"),
        ("tune tiny --model mlp --no-intercept", "intercept is for linear"),
        ("sweep tiny --learning-rate 0.1..1", "sgdjax tune"),
    ],
)
def test_bad_options_get_one_message_and_leave_nothing(sgdjax, line, cause):
    status, _, err = sgdjax(line)
    assert status == 1 and cause in err.splitlines()[-1]
    assert os.listdir() == ["tiny"]
