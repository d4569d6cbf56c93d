"""`train.py` is run for each kind of recipe, loss and model, and must print what was promised."""

import re
import runpy
import shlex
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import sgdjax as sj

RUNS = "--batch-size 8 --seeds 16 --passes 6 --budget 24 --out out"
DECAY = "--sampler shuffle --schedule linear"
AWKWARD = 'it\'s "my" {{ data }} \\ ü.csv'


@pytest.fixture
def table(sgdjax):
    """Badly scaled columns, text, a constant and a gap, with a target of each kind."""
    random = np.random.default_rng(0)
    a, b, noise = random.normal(size=(3, 200))
    kind = random.choice(["x", "y'", 'z"'], 200)
    score = a - b + (kind == "x") + 0.5 * noise
    frame = pd.DataFrame({"a": 1e4 * a + 1e5, "b\n'''": b / 1e3, "kind": kind, "same": 3.0})
    targets = {
        "price": 500 + 30 * score,
        "count": random.poisson(np.exp(score / 2 + 3)),
        "two": np.where(score > 0, "yes", "no"),
        "three": np.digitize(score, [-0.5, 1]) * 10 + 5,
    }
    for name, target in targets.items():
        frame.assign(target=target).to_csv(f"{name}.csv", index=False)
    frame.loc[3, "kind"], frame.loc[4, "a"] = None, np.nan
    frame.assign(**{"the 'target'\"": targets["two"]}).to_csv(AWKWARD, index=False)
    np.savez(
        "images.npz",
        X=(5 + random.normal(size=(200, 2, 6, 6)) + score[:, None, None, None]),
        y=score > 0,
    )


def printed_by(script, capsys, monkeypatch):
    script = Path(script).absolute()
    monkeypatch.chdir(script.parent)
    was_x64 = jax.config.jax_enable_x64
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        jax.config.update("jax_enable_x64", was_x64)
    return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]


def assert_among(value, by_seed):
    """Another seed lies among the tuning's, give or take their spread and rounding."""
    room = 2 * np.ptp(by_seed) + 1e-4 * abs(value)
    assert by_seed.min() - room <= value <= by_seed.max() + room


@pytest.mark.parametrize(
    ("options", "is_plain"),
    [
        (f"price.csv --optimizer momentum {DECAY}", True),
        (f"{shlex.quote(AWKWARD)} --missing fill --optimizer adam {DECAY}", True),
        (f"three.csv --optimizer sgd --l1 0.02 --no-penalize-intercept {DECAY}", True),
        ("three.csv --optimizer sgd --estimator saga --sampler shuffle", False),
        ("price.csv --optimizer sgd --estimator saga --l1 1 --loss huber --delta 20", False),
        ("two.csv --optimizer lbfgs --sampler full --learning-rate 1", True),
        ("price.csv --optimizer newton --sampler full --learning-rate 1 --float64", True),
        ("count.csv --loss poisson --optimizer adam --schedule warmup-stable-decay", True),
        ("price.csv --loss huber --delta 20 --optimizer sgd --l1 0.5", True),
        ("two.csv --loss hinge --optimizer adam --l1 0.01 --nonconvex 0.1 --normalize-rows", True),
        ("three.csv --loss squared-hinge --optimizer sgd --standardize-indicators", True),
        (f"two.csv --l2 1e-4..1 --optimizer sgd {DECAY}", True),
        ("two.csv --optimizer sgd --schedule cosine --target-value 0.01", True),
        ("two.csv --optimizer averaged_sgd --sampler independent --importance smoothness", False),
        (
            "two.csv --optimizer sgd --estimator svrg --hyperparameter refresh_probability=0.1",
            False,
        ),
        ("three.csv --model mlp:8,8 --optimizer adam --schedule warmup-cosine", True),
        ("price.csv --model mlp:8 --optimizer sgd --l2 0.01 --no-early-stopping", True),
        ("two.csv --model mlp:8 --optimizer averaged_sgd", False),
        ("two.csv --model cnn:4 --optimizer adam --metric validation_accuracy", True),
        ("images.npz --model cnn:3,4:5 --optimizer adam", True),
        ("iris --optimizer adagrad --test 0", True),
    ],
)
def test_it_prints_what_the_tuning_found(
    sgdjax, table, without_plots, capsys, monkeypatch, options, is_plain
):
    runs = RUNS.replace("--batch-size 8", "") if "full" in options else RUNS
    status, _, err = sgdjax(f"tune {options} {runs}")
    assert status == 0, err
    assert ("runs = sj." not in Path("out/train.py").read_text("utf-8")) == is_plain
    (result,) = sj.results.load("out/result.nc").children.values()
    result = result.to_dataset().squeeze()
    final = result.isel(record=result.get("best_record", -1))

    loss, *held_out = printed_by("out/train.py", capsys, monkeypatch)
    assert_among(loss, final["loss"].values)
    assert len(held_out) == ("--test 0" not in options)
    if "test_accuracy" in final:
        accuracies = final["test_accuracy"].values
        assert_among(*held_out, np.append(accuracies, accuracies[0] + 1 / 40))
    elif held_out:
        losses = final["test_loss"].values
        assert_among(*held_out, np.sqrt(2 * losses) if "RMSE" in sj.verdict(result) else losses)


@pytest.mark.slow
def test_large_sparse_data_stay_sparse(sgdjax, without_plots, capsys, monkeypatch):
    rows = [f"{row % 2} {1 + row % 2}:1 {3 + row * 1000}:2\n" for row in range(300)]
    Path("wide").write_text("".join(rows))
    assert sgdjax(f"tune wide --optimizer sgd --intercept --standardize {RUNS}").status == 0
    final = sj.results.load("out/result.nc")["sgd"].isel(record=-1)
    loss, accuracy = printed_by("out/train.py", capsys, monkeypatch)
    assert_among(loss, final["loss"].values)
    assert_among(accuracy, final["test_accuracy"].values)


@pytest.mark.slow
def test_a_searched_penalty_has_its_plots(sgdjax):
    assert sgdjax(f"tune iris --l2 1e-3..1 --optimizer sgd {RUNS}").status == 0
    assert Path("out/best_step_size.png").exists()


@pytest.mark.slow
def test_a_script_that_was_edited_is_kept(sgdjax, without_plots):
    line = f"tune tiny --optimizer sgd {RUNS}"
    sgdjax(line)
    first = Path("out/train.py").read_text()
    sgdjax(line)
    assert [path.name for path in Path("out").glob("*.py")] == ["train.py"]
    Path("out/train.py").write_text(edited := re.sub("SEED = 0", "SEED = 1", first))
    assert "train-2.py" in sgdjax(f"{line} --overwrite").out
    assert (Path("out/train.py").read_text(), Path("out/train-2.py").read_text()) == (edited, first)
