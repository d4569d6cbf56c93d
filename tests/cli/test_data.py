from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import io
from scipy.special import huber
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

import sgdjax as sj
from sgdjax.cli.data import load_problem
from sgdjax.cli.options import DataOptions, ProblemOptions


def load(file, problem=None, **options):
    return load_problem(str(file), DataOptions(**options), problem or ProblemOptions())


@pytest.fixture
def table(tmp_path):
    (tmp_path / "t.csv").write_text("a,b,kind\n3,4,x\n6,8,y\n0,5,x\n5,12,y\n")
    return str(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        ([2, 4] * 3, "logistic"),
        ([1, 2, 3] * 3, "softmax"),
        ([1, 2, 3.5] * 3, "ridge"),
        ([1, 2, 3, 4], "ridge"),
        (list(range(21)) * 9, "ridge"),
    ],
)
def test_the_loss_suits_the_labels(tmp_path, labels, loss):
    (tmp_path / "data").write_text("".join(f"{label} 1:1\n" for label in labels))
    assert load(tmp_path / "data").problem.name == loss


def test_whole_number_scores_name_the_other_reading(tmp_path, capsys):
    (tmp_path / "data").write_text("".join(f"{3 + row % 4} 1:{row}\n" for row in range(12)))
    load(tmp_path / "data")
    said = capsys.readouterr().out
    assert "Loss: softmax" in said and "--loss ridge" in said


@pytest.mark.parametrize(
    ("loss", "name"),
    [("hinge", "svm"), ("svm", "svm"), ("squared-hinge", "squared_hinge"), ("softmax", "softmax")],
)
def test_a_named_loss_is_used(table, loss, name):
    problem = load(table, ProblemOptions(loss)).problem
    assert (problem.name, problem.classes) == (name, ("x", "y"))


def test_text_cannot_be_regressed_on(table):
    with pytest.raises(ValueError, match="'kind' holds text"):
        load(table, ProblemOptions("ridge"))


def test_a_table_is_prepared_unless_told_otherwise(table):
    def features(**options):
        return load(table, **options).problem.matrix

    np.testing.assert_allclose(features().mean(axis=0), [0, 0, 1], atol=1e-12)
    np.testing.assert_allclose(features().std(axis=0), [1, 1, 0])
    raw = {"standardize": False, "intercept": False}
    np.testing.assert_array_equal(features(**raw)[0], [3, 4])
    np.testing.assert_allclose(features(**raw, normalize_rows=True)[0], [0.6, 0.8])


def test_a_held_out_file_gets_the_training_scale_and_classes(table, tmp_path):
    (tmp_path / "test.csv").write_text("a,b,kind\n6,8,y\n")
    _, problem, test, *_ = load(table, test=str(tmp_path / "test.csv"))
    np.testing.assert_array_equal(test.matrix, problem.matrix[1:2])
    assert list(test.y) == [1]


@pytest.mark.parametrize(("entry", "is_said"), [("3:-5e3", True), ("3:5", False)])
def test_unscaled_features_are_pointed_out(tmp_path, capsys, entry, is_said):
    (tmp_path / "data").write_text(f"1 1:1\n-1 {entry}\n")
    load(tmp_path / "data")
    assert ("--standardize evens" in capsys.readouterr().out) == is_said


def write_houses(name, shift=0.0):
    """A regression with two measurements and a rare category, as a table or a LIBSVM file."""
    random = np.random.default_rng(3)
    X = np.column_stack([random.normal(2, 1, size=(40, 2)).round(2), np.arange(40) % 13 == 0])
    y = (X @ [1, -2, 3] + random.normal(size=40)).round(2) + shift
    if name.endswith(".csv"):
        pd.DataFrame(X, columns=["a", "b", "rare"]).assign(price=y).to_csv(name, index=False)
    else:
        rows = [f"{target} 1:{a} 2:{b} 3:{c}\n" for target, (a, b, c) in zip(y, X, strict=True)]
        Path(name).write_text("".join(rows))
    return X, y


@pytest.mark.slow
@pytest.mark.parametrize("name", ["houses.csv", "houses.svm"])
def test_a_shifted_target_changes_no_loss(sgdjax, without_plots, name):
    line = f"sweep {name} --test 0.25 --batch-size 4 --learning-rate 0.01,0.1 --seeds 2 --epochs 3"
    for shift in (0, 1e7):
        write_houses(name, shift)
        assert sgdjax(f"{line} --out {shift:.0f}").status == 0
    plain, shifted = (sj.results.load(f"{out}/result.nc") for out in ("0", "10000000"))
    for metric in ("loss", "test_loss", "squared_distance"):
        np.testing.assert_allclose(shifted[metric], plain[metric], rtol=1e-4)
    assert "Subtracted its mean" in shifted.attrs["data_notes"]


def test_a_shifted_target_changes_no_plan(sgdjax):
    said = []
    for shift in (0, 1e5):
        write_houses("houses.csv", shift)
        out = sgdjax("plan houses.csv --tolerance 0.05").out
        said.append(out[out.index("Constants:") : out.index("# The plan in Optax")])
    assert said[0] == said[1]
    assert "l2=0.025, intercept=True)" in out


def test_a_regression_has_the_weights_of_scikit_learn_and_keeps_its_indicators(tmp_path):
    X, y = write_houses(name := str(tmp_path / "houses.csv"), 1e5)
    problem = load(name, ProblemOptions(l2=0.5)).problem
    np.testing.assert_array_equal(problem.matrix[:, 2], X[:, 2])
    expected = Ridge(alpha=0.5 * 40).fit(problem.matrix[:, :3], y)
    weights = np.asarray(sj.solve(problem).params)
    np.testing.assert_allclose(weights[:3], expected.coef_, rtol=1e-5)
    assert float(weights[3]) + y.mean() == pytest.approx(expected.intercept_, abs=1e-5)


def test_only_libsvm_classes_go_without_an_intercept(tmp_path):
    X = np.random.default_rng(0).normal(size=(1000, 3))
    y = (X[:, 0] > np.quantile(X[:, 0], 0.97)).astype(int)
    np.savez(tmp_path / "rare.npz", X=X, y=y)
    io.savemat(tmp_path / "rare.mat", {"X": X, "y": y})
    dump_svmlight_file(X, y, str(tmp_path / "rare.svm"))
    for name in "rare.npz", "rare.mat":
        problem = load(tmp_path / name).problem
        scores = problem.matrix @ np.asarray(sj.solve(problem).params)
        assert np.mean((scores > 0) == y) > 0.98
    assert load(tmp_path / "rare.svm").problem.matrix.shape == X.shape


def test_a_classifier_can_have_an_unpenalised_intercept(table):
    problem = load(table, penalize_intercept=False).problem
    expected = LogisticRegression(tol=1e-10).fit(problem.matrix[:, :2], problem.y)
    weights = np.append(expected.coef_, expected.intercept_)
    np.testing.assert_allclose(sj.solve(problem).params, weights, atol=1e-5)


@pytest.mark.parametrize(("keep", "width"), [(None, 2), (["id"], 3)])
def test_a_column_that_counts_the_rows_can_be_kept(tmp_path, keep, width):
    rows = [f"{row},{row * 7 % 5},{'xy'[row % 2]}\n" for row in range(12)]
    (tmp_path / "t.csv").write_text("id,a,kind\n" + "".join(rows))
    assert load(tmp_path / "t.csv", keep=keep).problem.matrix.shape == (12, width)


def test_poisson_regression_keeps_its_counts(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=60)
    pd.DataFrame({"x": x, "y": random.poisson(np.exp(2 + x / 2))}).to_csv(tmp_path / "t.csv")
    data, problem, *_ = load(tmp_path / "t.csv", ProblemOptions("poisson", l2=0.1))
    expected = PoissonRegressor(alpha=0.1, tol=1e-10).fit(data.X, data.y)
    weights = np.append(expected.coef_, expected.intercept_)
    assert data.y.min() >= 0
    np.testing.assert_allclose(sj.solve(problem).params, weights, atol=1e-5)


def test_huber_and_the_nonconvex_penalty_take_their_weights(tmp_path):
    X, y = write_houses(name := str(tmp_path / "houses.svm"), 100)
    problem = load(name, ProblemOptions("huber", delta=0.5, l2=0, nonconvex=2)).problem
    w = np.array([1.0, -2.0, 3.0])
    residuals = X @ w + 1 - (y - np.median(y))
    expected = huber(0.5, residuals).mean() + 2 * np.sum(w**2 / (1 + w**2))
    assert float(problem.loss(np.append(w, 1))) == pytest.approx(expected, rel=1e-5)
