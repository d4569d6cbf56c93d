import numpy as np
import pytest

import sgdjax as sj
from tests.support.made_up import SHAPES, comparison, from_values, lifelike


def test_the_best_final_mean_wins():
    values = np.random.default_rng(0).uniform(size=(2, 3, 2, 4, 5))
    axes = {"batch_size": [1, 2], "learning_rate": [0.1, 0.2, 0.4], "rho": [0.5, 0.9]}
    at = np.unravel_index(values[..., -1].mean(axis=-1).argmin(), (2, 3, 2))
    size, rate, rho = (axis[index] for axis, index in zip(axes.values(), at, strict=True))
    assert sj.best(from_values(values, **axes, nesterov=True)) == {
        "batch_size": size,
        "learning_rate": rate,
        "hyperparameters": {"rho": rho, "nesterov": True},
    }


@pytest.mark.parametrize(
    ("metric", "maximize", "rate"),
    [("loss", None, 0.1), ("accuracy", None, 0.2), ("score", True, 0.2), ("accuracy", False, 0.1)],
)
def test_a_diverged_run_never_wins_in_either_direction(metric, maximize, rate):
    values = [[[0.5, 0.1]], [[0.5, 0.9]], [[0.5, np.inf]]]
    result = from_values(values, learning_rate=[0.1, 0.2, 0.4], metric=metric)
    assert sj.best(result, metric, maximize=maximize)["learning_rate"] == rate


def test_a_rule_comes_back_by_name():
    assert sj.best(lifelike(attrs={"step_size_rule": "switching"}))["learning_rate"] == "switching"


def test_methods_that_always_diverge_have_no_winner():
    assert list(sj.best(SHAPES["comparison"]())) == ["sgd", "lbfgs"]
    with pytest.raises(ValueError, match="Every setting had a run that diverged"):
        sj.best(SHAPES["all diverged"]())


def test_data_sets_are_tuned_apart():
    winners = sj.best(SHAPES["data sets"]())
    assert winners["first"]["adam"] == {"batch_size": 1, "learning_rate": 0.01}
    assert winners["second"]["adam"] == {"batch_size": 10, "learning_rate": 0.1}


def test_arguments_come_back_with_their_own_objects():
    result = from_values([[[9, 2]], [[9, 1]]], dtype=["float32", "float16"], mask="None")
    given = {
        "optimizer": print,
        "hyperparameters": {"dtype": [np.float32, np.float16], "mask": None},
    }
    winner = sj.best(comparison(mine=result), arguments={"mine": given})["mine"]
    assert winner["optimizer"] is print
    assert winner["hyperparameters"] == {"dtype": np.float16, "mask": None}


def test_a_winning_tuple_is_not_taken_for_a_grid():
    result = from_values([[[9, 2]], [[9, 1]]], betas=["(0, 1)", "(1, 2)"])
    methods = {"mine": {"hyperparameters": {"betas": [(0, 1), (1, 2)]}}}
    winner = sj.best({"mine": result}, arguments=methods)["mine"]
    assert winner == {"batch_size": 1, "learning_rate": 0.1, "hyperparameters": {"betas": [(1, 2)]}}


def test_winners_run_again():
    problem = sj.problems.ridge(np.eye(4), np.ones(4))
    methods = {
        "heavy": {
            "optimizer": sj.optim.momentum,
            "batch_size": 2,
            "learning_rate": [0.01, 0.3],
            "hyperparameters": {"rho": [0.2, 0.99]},
        },
        "built": {"optimizer": sj.optim.sgd(0.3), "sampler": sj.samplers.full(4)},
    }
    shared = {"seeds": 2, "steps": 8, "records": 2, "metrics": ["loss"]}
    tuned = sj.compare(problem, methods, **shared)
    with pytest.raises(ValueError, match=r"'heavy'.*lack the optimizer"):
        sj.compare(problem, sj.best(tuned), **shared)
    again = sj.compare(problem, sj.best(tuned, arguments=methods), **shared)
    assert dict(again["heavy"]["loss"].sizes) == {"seed": 2, "record": 3}
    np.testing.assert_allclose(sj.summary(again)["mean"], sj.summary(tuned)["mean"], rtol=1e-5)


def test_a_winner_knows_what_it_lacks_to_run_again():
    results = comparison(Adam=lifelike(attrs={"optimizer": "adam", "sampler": "shuffle"}))
    with pytest.raises(ValueError, match="lack the optimizer and sampler"):
        sj.best(results)["Adam"].require_whole({})
    winners = sj.best(results, arguments={"Adam": {"optimizer": sj.optim.adam}})
    winners["Adam"].require_whole({"sampler": sj.samplers.shuffle})
    with pytest.raises(ValueError, match="lack the schedule"):
        sj.best(lifelike(attrs={"step_size_rule": "schedule"})).require_whole({})
