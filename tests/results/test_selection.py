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
    with pytest.raises(ValueError, match=r"'heavy'.*optimizer.*sj.best"):
        sj.compare(problem, sj.best(tuned), **shared)
    again = sj.compare(problem, sj.best(tuned, arguments=methods), **shared)
    assert dict(again["heavy"]["loss"].sizes) == {"seed": 2, "record": 3}
    np.testing.assert_allclose(sj.summary(again)["mean"], sj.summary(tuned)["mean"], rtol=1e-5)


def test_winners_name_the_parts_that_a_result_cannot_hold():
    ran = {"optimizer": "adam", "sampler": "shuffle", "step_size_rule": "schedule"}
    results = comparison(Adam=lifelike(attrs=ran), SGD=lifelike())
    settings = {"batch_size": 1, "learning_rate": 0.1}
    named = {"optimizer": "adam", "sampler": "shuffle", "schedule": "schedule"}
    assert sj.best(results) == {"Adam": named | settings, "SGD": settings}
    assert sj.best(results["Adam"]) == settings
    own = {"optimizer": sj.optim.adam}
    assert sj.best(results, arguments={"Adam": own})["Adam"] == own | settings


@pytest.mark.parametrize("metric", ["loss", "accuracy"])
def test_nothing_wins_where_everything_blew_up_to_a_finite_value(metric):
    blown = from_values([[[1, 1e17]], [[1, 40]]], learning_rate=[1.0, 2.0], metric="loss")
    blown["accuracy"] = blown["loss"].copy(data=[[[0.5, 0.6]], [[0.5, 0.4]]])
    with pytest.raises(ValueError, match="ended worse than it began"):
        sj.best(blown, metric)
    fine = blown.assign(loss=1 / blown["loss"])
    assert list(sj.best(comparison(blown=blown, fine=fine), metric)) == ["fine"]


@pytest.mark.filterwarnings("error")
def test_tuning_on_held_out_data_is_pointed_out():
    result = from_values([[[0.5, 0.7]], [[0.5, 0.8]]], rho=[0.1, 0.2], metric="test_accuracy")
    with pytest.warns(UserWarning, match="tuned on test accuracy"):
        assert sj.best(result)["hyperparameters"] == {"rho": 0.2}
    assert "tuned on test accuracy" in sj.results.to_markdown(sj.summary(result))
    sj.best(untuned := result.isel(rho=0))
    assert "tuned on" not in sj.results.to_markdown(sj.summary(untuned))
