"""The recipes, the batch sizes that they drop, and what the verdict says of them."""

import functools
import json
import re
import textwrap

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import sgdjax as sj

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(900, 5))
Y = X[:, 0] + X[:, 1] ** 2 + RANDOM.normal(size=900) > 0.3
PROBLEM = sj.problems.logistic(X[:600], Y[:600], l2=0.01, intercept=True)
STOCHASTIC = ["sgd", "momentum", "adam"]


@functools.cache
def tuned():
    return sj.tune(PROBLEM, sj.recipes(PROBLEM), test=(X[600:], Y[600:]))


@pytest.mark.parametrize(
    ("make", "others", "schedule"),
    [
        (lambda: PROBLEM, ["saga", "adam saga", "lbfgs"], "linear"),
        (lambda: sj.problems.ridge(X, Y, l1=0.1), ["saga"], "linear"),
        (lambda: sj.problems.svm(X, Y), [], "linear"),
        (lambda: sj.problems.mlp(X, Y), [], "warmup_cosine"),
        (lambda: sj.problems.mlp, [], "warmup_cosine"),
    ],
)
def test_each_problem_gets_the_recipes_that_apply(make, others, schedule):
    recipes = sj.recipes(make())
    assert list(recipes) == [*STOCHASTIC, *others, "constant sgd"]
    assert recipes["adam"]["schedule"].__name__ == schedule


@pytest.mark.slow
def test_a_solved_problem_goes_to_the_least_work_and_stays_in_float32():
    results, verdict = tuned(), sj.verdict(tuned())
    assert {one.attrs["dtype"] for one in results.children.values()} == {"float32"}
    work = {}
    for name, result in results.children.items():
        errors = result["suboptimality"].mean("seed")
        assert result.attrs["solved_below"] == pytest.approx(1e-6 * errors.max(), rel=3)
        is_solved = errors <= result.attrs["solved_below"]
        if result.attrs["scheduled"]:
            is_solved &= result["record"] == result["record"][-1]
        passes = result["gradient_evaluations"].mean("seed") / PROBLEM.n
        work[name] = float(passes.where(is_solved, np.inf).min())
    assert verdict.winner["method"] == min(work, key=work.get) == "saga"
    said = float(re.search(r"solves the problem in .*?\(([\d.]+) passes", verdict)[1])
    errors = results["saga"]["suboptimality"].sel(batch_size=verdict.winner["batch_size"])
    is_solved = errors.mean("seed") <= results["saga"].attrs["solved_below"]
    assert said == pytest.approx(float(errors["epoch"][is_solved].min()), abs=0.01)
    assert said < 1.25 * work["saga"]
    assert sj.results.ranking(results).query("rank == 1")["method"].tolist() == ["saga"]
    assert re.search("large models, use (sgd|momentum|adam) with", verdict)
    assert "optax.linear_schedule" in verdict.optax
    assert len(textwrap.wrap(verdict, 100)) < 10
    assert len(verdict.table.splitlines()) == 3 + len(results.children)


@pytest.mark.slow
def test_only_contenders_get_fine_races_and_all_seeds():
    trials = sj.tuning.trials(tuned())
    most_seeds = trials.groupby(["method", "batch_size"])["seeds"].max()
    assert most_seeds["constant sgd"].max() == 8 and most_seeds["saga"].max() == 32
    assert len(most_seeds) < 4 * len(tuned().children)
    for name, result in tuned().children.items():
        for size in json.loads(result.attrs.get("dropped_batch_sizes", "[]")):
            assert most_seeds[name, size] == 2
        work = (
            result["gradient_evaluations"][..., -1].sum()
            + result["search_gradient_evaluations"].sum()
        )
        assert work == trials.query("method == @name")["gradient_evaluations"].sum()


@pytest.mark.parametrize("condition", [1, 300])
def test_dropping_batch_sizes_loses_little_against_tuning_them_all(condition):
    features = X[:600] * np.geomspace(1, 1 / condition, 5)
    problem = sj.problems.ridge(features, X[:600].sum(1) + 0.01 * X[300:, 0], l2=0)
    runs = dict(passes=4, seeds=8, dtype="float32", **sj.recipes(problem)["sgd"])
    chosen, named = (sj.tune(problem, batch_size=x, **runs) for x in (None, [1, 4, 16, 64, 256]))
    assert named.sizes["batch_size"] == 5 > chosen.sizes["batch_size"]
    ours, theirs = (x["suboptimality"].isel(record=-1).mean("seed").min() for x in (chosen, named))
    assert ours < 1.3 * theirs + chosen.attrs["solved_below"]


@pytest.mark.slow
def test_one_step_that_costs_more_does_not_tie_with_a_solver():
    problem = sj.problems.ridge(X[:600], X[:600, 0], l2=100)
    methods = {name: sj.recipes(problem)[name] for name in ("lbfgs", "newton")}
    methods["slow"] = dict(batch_size=600, learning_rate=1e-6)
    methods["cheap"] = dict(batch_size=600, learning_rate=1 / 101)
    verdict = sj.verdict(sj.tune(problem, methods, seeds=2, dtype="float64"))
    assert verdict.winner["method"] == "cheap" and "newton" not in verdict.ties
    assert "plain stochastic" not in verdict


def one_run(problem, test, **more):
    runs = dict(sampler=sj.samplers.full, learning_rate=1.0, steps=300, seeds=2) | more
    return sj.tune(problem, test=test, **runs)


def test_the_held_out_score_has_its_interval_and_two_references():
    result = one_run(PROBLEM, (X[600:], Y[600:]))
    exact = LogisticRegression(C=1 / (0.01 * 600), tol=1e-10).fit(X[:600], Y[:600])
    trivial = DummyClassifier().fit(X[:600], Y[:600])
    scores = [model.score(X[600:], Y[600:]) for model in (exact, trivial)]
    low, high = binomtest(round(300 * scores[0]), 300).proportion_ci(method="wilson")
    assert (
        f"accuracy is {scores[0]:.1%} ({low:.1%} to {high:.1%} on 300 rows), against "
        f"{scores[1]:.1%} for the commonest class and {scores[0]:.1%} at the exact optimum."
    ) in sj.verdict(result)
    assert "More optimisation would barely" in sj.verdict(result)
    assert "overfits" not in sj.verdict(result)
    guessed = log_loss(Y[600:], trivial.predict_proba(X[600:]))
    assert result.attrs["trivial_test_loss"] == pytest.approx(guessed, 1e-4)
    astray = sj.problems.logistic(X[:600], Y[:600], l2=0.01, intercept=True, init=-np.ones(6))
    assert "More optimisation" not in sj.verdict(one_run(astray, (X[600:], Y[600:]), steps=1))


def test_a_model_that_learns_only_noise_is_said_to():
    features, noise = RANDOM.normal(size=(300, 40)), RANDOM.normal(size=300)
    problem, test = sj.problems.ridge(features[:50], noise[:50]), (features[50:], noise[50:])
    result = one_run(problem, test, learning_rate=0.3)
    verdict = sj.verdict(result)
    assert "not clearly better than a constant" in verdict and "It overfits" in verdict
    guesses = DummyRegressor().fit(features[:50], noise[:50]).predict(test[0])
    assert f"{np.sqrt(np.mean((guesses - test[1]) ** 2)):.4g} for a constant" in verdict
    losses = (test[0] @ result["params"].values[0] - test[1]) ** 2 / 2
    assert result["test_loss_deviation"] == pytest.approx(losses.std(ddof=1), 1e-4)
    assert "on 1 row" not in sj.verdict(one_run(problem, (features[-1:], noise[-1:])))


@pytest.mark.slow
def test_the_clock_prefers_a_larger_batch_than_the_work_does(monkeypatch):
    def overhead_alone(problem, job):
        return 1e-6 * (1000 + job.factory.sampler.batch_size)

    monkeypatch.setattr(sj.sweeping.running, "time_one_run", overhead_alone)
    runs = dict(target=0.03, batch_size=[1, 16, 600], seeds=8)
    by_work, by_clock = sj.tune(PROBLEM, **runs), sj.tune(PROBLEM, minimize="seconds", **runs)
    assert sj.best(by_work)["batch_size"] < sj.best(by_clock)["batch_size"] == 600
    seconds = float(by_clock["steps_to_target"][-1]) * 1600e-6
    assert f"{seconds:.2g} seconds here" in sj.verdict(by_clock)


@pytest.mark.slow
def test_a_plain_batch_size_is_kept_when_the_full_batch_is_the_best():
    random = np.random.default_rng(0)
    features = random.normal(size=(40, 4))
    problem = sj.problems.ridge(features, features.sum(1) + random.normal(size=40), l2=1.0)
    sizes = sj.tune(problem, epochs=10, seeds=4)["batch_size"]
    assert sizes.min() < sizes.max() == 40
