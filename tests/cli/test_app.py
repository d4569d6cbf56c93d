import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.cli.cache import compilation_cache
from sgdjax.explorer.page import Playground
from tests.support.made_up import comparison, lifelike

TINY = "sweep tiny --batch-size 4 --learning-rate 0.1,1 --seeds 2 --epochs 2 --records 4 --out out"


def python(*arguments, stdout=subprocess.PIPE, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    environment = {name: value for name, value in environment.items() if value is not None}
    streams = {"stdout": stdout, "stderr": subprocess.PIPE}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, text=True, check=True, **streams
    )


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "sgdjax", "sweep", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"jax", "numpy", "pandas", "matplotlib"}
    assert "Usage" in done.stdout


def test_a_cache_of_the_users_own_is_used(monkeypatch):
    monkeypatch.setattr(os, "environ", {"JAX_COMPILATION_CACHE_DIR": "mine"})
    with compilation_cache():
        assert os.environ == {"JAX_COMPILATION_CACHE_DIR": "mine"}


@pytest.mark.slow
def test_compiled_programs_are_kept_and_a_damaged_cache_heals(tmp_path):
    script = f"""
import pathlib, platformdirs
platformdirs.user_cache_path = lambda *_, **__: pathlib.Path({str(tmp_path)!r})
from sgdjax.cli.cache import compilation_cache
with compilation_cache():
    import jax
    jax.jit(lambda x: x + 1)(1)
"""
    unset = {"JAX_COMPILATION_CACHE_DIR": None, "JAX_ENABLE_COMPILATION_CACHE": None}
    python("-c", script, **unset)
    (entry,) = (tmp_path / "programs").glob("jit_*-cache")
    for size in (0, 100):
        os.truncate(entry, size)
        assert "cache" not in python("-c", script, **unset).stderr
        assert entry.stat().st_size > 100


@pytest.mark.slow
def test_a_closed_pipe_stops_no_file_from_being_written(sgdjax):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w"):
        done = python("-m", "sgdjax", *TINY.split(), stdout=writer)
    assert "Broken" not in done.stderr
    assert {"result.nc", "summary.tex", "convergence.png", "heatmap.png"} <= {*os.listdir("out")}


@pytest.mark.slow
def test_the_demonstration(sgdjax):
    status, out, err = sgdjax("sweep --batch-size 64 --seeds 2")
    assert (status, err) == (0, "")
    (folder,) = Path("sgdjax-out").iterdir()
    result = xr.load_dataset(folder / "result.nc")
    for said in ("breast_cancer", "Standardised", "intercept", "logistic, because", "l2 = 0.1"):
        assert said in out
    assert f"50 epochs on {result.attrs['device']}" in out
    table = pd.read_csv(folder / "summary.csv")
    np.testing.assert_allclose(table["mean"], sj.summary(result)["mean"])
    assert table["mean"][0] < 1e-3
    assert table["at_edge"].isna().all()
    assert f"target suboptimality of {table['target'][0]}," in out
    for plot in ("convergence", "batch_size", "heatmap"):
        assert (folder / f"{plot}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_command_gives_what_python_gives(sgdjax, without_plots):
    assert sgdjax(TINY).status == 0
    data = sj.datasets.load("tiny")
    settings = {"batch_size": [4], "learning_rate": [0.1, 1], "seeds": 2, "epochs": 2, "records": 4}
    expected = sj.sweep(sj.problems.logistic(data.X, data.y), **settings)
    xr.testing.assert_allclose(sj.results.load("out/result.nc"), expected)


@pytest.mark.slow
def test_the_theory_with_its_bound_batch_size_and_time(sgdjax):
    status, out, _ = sgdjax(
        "sweep tiny --l2 1 --batch-size optimal --tolerance 0.1 --seeds 2 --time "
        "--format svg --out o"
    )
    data = sj.datasets.load("tiny")
    constants = sj.theory.constants(sj.problems.logistic(data.X, data.y, l2=1))
    size = sj.theory.optimal_batch_size(constants, sj.samplers.nice, 0.1)
    (row,) = pd.read_csv("o/summary.csv").to_dict("records")
    assert (status, row["batch_size"]) == (0, size)
    rate = sj.theory.step_size(constants, sj.samplers.nice(20, size), 0.1)
    assert row["learning_rate"] == pytest.approx(rate)
    assert row["seconds_to_target"] > 0
    assert f"optimal batch size is {size}" in out
    assert "bound on the mean" in Path("o/bound.svg").read_text()
    assert f"predicted: {size}" in Path("o/batch_size.svg").read_text()


@pytest.mark.slow
def test_optimizers_side_by_side_on_a_table_with_held_out_rows(sgdjax, without_plots):
    rows = [f"{'abc'[i % 3]};{i % 3},{i};{i if i != 5 else ''}\n" for i in range(25)]
    Path("[red]t.csv").write_text("=1+1;$x$;[bold]\n" + "".join(rows))
    line = (
        "sweep [red]t.csv --target =1+1 --test 0.25 --metric test_accuracy --float64 --out out "
        "--optimizer sgd,momentum --hyperparameter rho=0,0.5 --schedule warmup-cosine "
        "--batch-size 4 --learning-rate 1 --seeds 2 --metrics loss"
    )
    status, _, err = sgdjax(line)
    assert status == 1
    assert "[bold]" in err
    assert "--missing drop" in err
    status, out, _ = sgdjax(line + " --missing drop")
    assert status == 0
    assert "[red]t.csv, 18 rows" in out
    assert "softmax" in out
    tree = sj.results.load("out/result.nc")
    assert tree["sgd"].attrs["dtype"] == "float64"
    np.testing.assert_allclose(tree["momentum"]["loss"].sel(rho=0), tree["sgd"]["loss"])
    assert pd.read_csv("out/summary.csv")["mean"].min() > 0.8


def test_the_playground_is_written(sgdjax, monkeypatch):
    monkeypatch.setattr(sj, "playground", lambda steps, grid: Playground(f"{steps} steps, {grid}"))
    assert sgdjax("playground --out page.html --steps 5").status == 0
    assert Path("page.html").read_text() == "5 steps, 24"


def test_report_repeats_the_choices_of_the_sweep(sgdjax, without_plots):
    sgdjax(TINY + " --metric loss --target-value 0.65")
    first = Path("out/summary.csv").read_text()
    Path("out/summary.csv").unlink()
    assert sgdjax("report out").status == 0
    assert Path("out/summary.csv").read_text() == first
    assert "final" in sgdjax("report out --metric squared_distance").out
    (row,) = pd.read_csv("out/summary.csv").to_dict("records")
    assert row["metric"] == "squared_distance"
    assert row["target"] != 0.65


def test_report_prints_names_as_text(sgdjax, without_plots):
    sj.results.save(comparison(**{"[red]a": lifelike(), "\x1b[2J:smile:": lifelike()}), "mine.nc")
    status, out, _ = sgdjax("report mine.nc")
    assert status == 0
    assert "[red]a" in out
    assert r"\x1b[2J:smile:" in out
    assert Path("mine-summary.csv").exists()


@pytest.mark.slow
def test_names_in_the_data_stay_text(sgdjax, without_plots):
    rows = [f"{row % 5},\x1b[2J{row % 3},\x1b]0;{row % 2}\x07\n" for row in range(12)]
    Path("\x1b[31m.csv").write_text("a,\x1b[1mb,\x1b[5mkind\n" + "".join(rows))
    line = "sweep \x1b[31m.csv --batch-size 4 --learning-rate 0.1 --seeds 2 --epochs 1"
    outcomes = [sgdjax(line + more) for more in ("", " --loss ridge", " --target nothing")]
    assert [outcome.status for outcome in outcomes] == [0, 1, 1]
    (folder,) = os.listdir("sgdjax-out")
    for text in (folder, *(outcome.out + outcome.err for outcome in outcomes)):
        assert "\x1b" not in text and "\x07" not in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ("--estimator saga,svrg --batch-size 2", 20),
        ("--optimizer sgd,lbfgs --passes 60", 60),
    ],
)
def test_methods_of_unequal_cost_get_equal_work(sgdjax, without_plots, options, passes):
    status, out, _ = sgdjax(f"sweep tiny {options} --learning-rate 0.5 --seeds 8 --out out")
    assert status == 0 and f"for {passes} passes" in out and "equal work" in out
    for sweep in sj.results.load("out/result.nc").children.values():
        work = sweep["gradient_evaluations"].isel(record=-1).mean("seed") / 20
        # The last step is finished, and a line search can make it a long one.
        assert 0.9 * passes <= work.min() and work.max() <= 1.3 * passes


def test_unequal_epochs_are_reported_at_equal_work(sgdjax, without_plots):
    line = "sweep tiny --estimator saga,svrg --batch-size 2 --learning-rate 0.1 --seeds 2"
    status, out, _ = sgdjax(f"{line} --epochs 15 --out out")
    assert status == 0 and "equal work" in out
    svrg = sj.results.load("out/result.nc")["svrg"]["suboptimality"].mean("seed")
    assert pd.read_csv("out/summary.csv")["mean"][1] > 2 * svrg.isel(record=-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more", "rates"),
    [
        ("optax.nadam", "", 9),
        ("optax.contrib.muon", "--learning-rate 0.1", 1),
        ("optax.rprop", "--schedule cosine", 9),
        ("optax.adafactor", "", 9),
        ("optax.polyak_sgd", "", 1),
        ("optax.lookahead", "--learning-rate 0.1 --hyperparameter sync_period=2", 1),
    ],
)
def test_optax_optimizers_run_under_their_own_names(sgdjax, without_plots, name, more, rates):
    status, _, err = sgdjax(f"sweep tiny --optimizer {name} {more} --batch-size 8 --out out")
    assert (status, err) == (0, "")
    (row,) = pd.read_csv("out/summary.csv").to_dict("records")
    assert row["method"] == name
    assert row["runs"] == 32 * rates and not row["ends_worse"]


def test_a_narrow_terminal_cuts_no_cell(sgdjax, without_plots, monkeypatch):
    sj.results.save(tree := comparison(a=lifelike(batch_size=[1, 10]), b=lifelike()), "mine.nc")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    out = sgdjax("report mine.nc").out
    assert out.count("────\n") + out.count("──── \n") > 1
    assert all(cell in out for cell in sj.results.readable(sj.summary(tree)).values.flat)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "bad"),
        ("", "empty"),
        ("1 1:1\n-1 1:x\n", "line 2"),
        ("1 1:1\n-1 1:nan\n", "nan"),
        ("1 1:1\n1 1:2\n", "one class"),
    ],
)
def test_a_bad_file_gets_one_message(sgdjax, content, cause):
    if content is not None:
        Path("bad").write_text(content)
    status, _, err = sgdjax("sweep bad")
    assert (status, err.count("\n")) == (1, 1)
    assert cause in err.lower()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sweep tiny --batch-size 21", "21 is larger than the data"),
        ("sweep tiny --batch-size 0", "at least 1"),
        ("sweep tiny --batch-size 1.5", "whole numbers"),
        ("sweep tiny --batch-size 1,,2", "empty item"),
        ("sweep tiny --batch-size optimal", "--tolerance"),
        ("sweep tiny --learning-rate -0.1", "--learning-rate must be a positive"),
        ("sweep tiny --learning-rate nan", "positive"),
        ("sweep tiny --learning-rate fast", "'fast'"),
        ("sweep tiny --learning-rate adam=0.1", "--optimizer lacks"),
        ("sweep tiny --learning-rate 0.1 --tolerance 0.1", "--tolerance is for"),
        ("sweep tiny --optimizer sgd,adam --learning-rate theory", "plain SGD"),
        ("sweep tiny --optimizer adm", "no optimizer 'adm'"),
        ("sweep tiny --optimizer optax.chain", "not a whole optimizer"),
        ("sweep tiny --optimizer optax.contrib.dpsgd", "--hyperparameter l2_norm_clip=VALUE"),
        ("sweep tiny --optimizer optax.polyak_sgd --learning-rate 1", "no --learning-rate"),
        ("sweep tiny --optimizer adam --hyperparameter b1=9.9", "9.9"),
        ("sweep tiny --optimizer optax.adam --hyperparameter b1=high", "high"),
        ("sweep tiny --optimizer adam --hyperparameter rho=0.5", "has b1, b2"),
        ("sweep tiny --hyperparameter rho", "NAME=LIST"),
        ("sweep tiny --sampler nice --importance noise", "--importance needs"),
        ("sweep tiny --sampler growing --hyperparameter factor=2,3", "only one value"),
        ("sweep tiny --schedule fast", "inverse_time"),
        ("sweep tiny --delta 2", "--loss huber"),
        ("sweep tiny --loss poisson", "cannot be negative"),
        ("sweep tiny --sampler full --batch-size 4", "no --batch-size"),
        ("sweep tiny --seeds 0", "seeds"),
        ("sweep tiny --epochs 1 --steps 1", "not both"),
        ("sweep tiny --epochs 1 --passes 1", "--epochs or --passes"),
        ("sweep tiny --passes 0", "--passes must be"),
        ("sweep tiny --metric test_loss", "--test"),
        ("sweep tiny --optimizer adam --bounds", "plain SGD"),
        ("sweep tiny --l2 0 --loss hinge --learning-rate 0.1 --bounds", "bound"),
        ("sweep tiny --l2 -1", "l2"),
        ("sweep tiny --metric acuracy", "'acuracy'"),
        ("sweep iris --l2 0 --metric suboptimality", "No finite minimiser"),
        ("sweep tiny --baseline adam", "--baseline"),
        ("sweep tiny --target-value nan", "--target-value"),
        ("sweep tiny --out tiny", "is a file"),
        ("sweep iris --target 0", "files of your own"),
        ("playground --out .", "is a folder"),
        ("playground --grid 0", "grid"),
        ("report nowhere", "no result file"),
        ("report tiny", "not a netCDF"),
    ],
)
def test_bad_options_get_one_message_and_leave_nothing(sgdjax, line, cause):
    status, _, err = sgdjax(line)
    assert (status, err.count("\n")) == (1, 1)
    assert cause in err
    assert os.listdir() == ["tiny"]


@pytest.mark.slow
def test_an_average_is_plotted_under_its_bound(sgdjax):
    line = "sweep tiny --optimizer averaged_sgd --learning-rate theory --batch-size 4 --seeds 2"
    assert sgdjax(f"{line} --format svg --out out").status == 0
    assert all(words in Path("out/bound.svg").read_text() for words in ("bound", "suboptimality"))


@pytest.mark.slow
def test_l1_leaves_exact_zeros(sgdjax, without_plots):
    line = TINY.replace("0.1,1", "0.1") + " --l1 5 --optimizer sgd,subgradient"
    assert sgdjax(f"{line} --metrics loss,nonzeros,gradient_norm").status == 0
    results = sj.results.load("out/result.nc")
    assert [one["nonzeros"].isel(record=-1).max() for one in results.children.values()] == [0, 2]
