import numpy as np
import pytest

from sgdjax.cli.data import announced_problems, pick_loss
from sgdjax.cli.options import DataOptions, ProblemOptions
from sgdjax.datasets import Dataset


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
def test_the_loss_suits_the_labels(labels, loss):
    assert pick_loss(Dataset(np.ones((len(labels), 1)), np.array(labels, float)))[0] == loss


@pytest.mark.parametrize(
    ("loss", "name"),
    [("hinge", "svm"), ("svm", "svm"), ("squared-hinge", "squared_hinge"), ("softmax", "softmax")],
)
def test_a_named_loss_is_used(table, loss, name):
    problem, _ = announced_problems(DataOptions(table), ProblemOptions(loss))
    assert (problem.name, problem.classes) == (name, ("x", "y"))


def test_text_cannot_be_regressed_on(table):
    with pytest.raises(ValueError, match="'kind' holds text"):
        announced_problems(DataOptions(table), ProblemOptions("ridge"))


def test_a_table_is_prepared_unless_told_otherwise(table):
    def features(**options):
        return announced_problems(DataOptions(table, **options), ProblemOptions())[0].matrix

    np.testing.assert_allclose(features().mean(axis=0), [0, 0, 1], atol=1e-12)
    np.testing.assert_allclose(features().std(axis=0), [1, 1, 0])
    raw = {"standardize": False, "intercept": False}
    np.testing.assert_array_equal(features(**raw)[0], [3, 4])
    np.testing.assert_allclose(features(**raw, normalize_rows=True)[0], [0.6, 0.8])


def test_a_held_out_file_gets_the_training_scale_and_classes(table, tmp_path):
    (tmp_path / "test.csv").write_text("a,b,kind\n6,8,y\n")
    options = DataOptions(table, test=str(tmp_path / "test.csv"))
    problem, test = announced_problems(options, ProblemOptions())
    np.testing.assert_array_equal(test.matrix, problem.matrix[1:2])
    assert list(test.y) == [1]


@pytest.mark.parametrize(("entry", "is_said"), [("3:-5e3", True), ("3:5", False)])
def test_unscaled_features_are_pointed_out(tmp_path, capsys, entry, is_said):
    (tmp_path / "data").write_text(f"1 1:1\n-1 {entry}\n")
    announced_problems(DataOptions(str(tmp_path / "data")), ProblemOptions())
    assert ("--standardize evens" in capsys.readouterr().out) == is_said
