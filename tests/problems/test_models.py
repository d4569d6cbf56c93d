import gc
import weakref

import chex
import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import sgdjax as sj
from sgdjax.problems import logistic, ridge, softmax, svm
from tests.support.linear_models import MODELS, build, data, objective

X, Y = data("logistic")
loss_and_gradient = jax.jit(jax.value_and_grad(lambda params, problem: problem.loss(params)))


def with_entry(value, array=X, index=(3, 2)):
    array = array.astype(object if value is None else float)
    array[index] = value
    return array


@pytest.mark.parametrize("model", MODELS)
def test_the_objective_is_the_documented_one(model):
    X, y = data(model)
    random = np.random.default_rng(1)
    options = dict(l2=0.3, l1=0.2, intercept=True, sample_weight=random.uniform(size=len(y)))
    problem = build(model, X, y, **options)
    params = random.normal(size=problem.init.shape)
    loss = jax.jit(type(problem).loss)(problem, params)
    assert loss == pytest.approx(objective(model, X, y, params, **options), rel=1e-5)


def test_a_weight_of_three_equals_three_copies():
    weights = np.arange(len(Y)) % 4
    copied = logistic(X.repeat(weights, 0), Y.repeat(weights))
    chex.assert_trees_all_close(
        loss_and_gradient(X[0], logistic(X, Y, sample_weight=weights)),
        loss_and_gradient(X[0], copied),
        rtol=1e-5,
    )
    assert copied.l2 == 1 / weights.sum()


@pytest.mark.parametrize("factory", [logistic, softmax])
def test_the_gradient_is_right_at_zero_and_finite_at_huge_margins(factory):
    problem = factory(X, Y)
    _, gradient = loss_and_gradient(problem.init, problem)
    np.testing.assert_allclose(gradient.reshape(5, -1)[:, -1], X.T @ (0.5 - Y) / 60, rtol=1e-4)
    huge = 1e3 * np.random.default_rng(0).normal(size=problem.init.shape)
    chex.assert_tree_all_finite(loss_and_gradient(huge, problem))


def test_the_regularizer_spares_the_intercept_and_l1_has_no_slope_at_zero():
    problem = ridge(X[:, :2], Y, l2=0, l1=1, intercept=True, regularizer=lambda w: (w**3).sum())
    value, slope = jax.jit(jax.value_and_grad(problem.regularizer))(np.array([0.0, 2.0, 5.0]))
    assert (value, slope.tolist()) == (10, [0, 13, 0])


@pytest.mark.parametrize(
    "labels", [(-1, 1), (0, 1), (1.0, 2.0), (2, 4), ("M", "R"), (False, True), (0.5, 1.5)]
)
@pytest.mark.parametrize("wrap", [np.array, list, pd.Series, pd.Categorical])
def test_of_any_two_labels_the_larger_is_positive(labels, wrap):
    problem = logistic(X, wrap([labels[index] for index in Y]))
    assert problem.classes == labels
    np.testing.assert_array_equal(problem.y, 2 * Y - 1)
    assert problem.predict(np.ones(5), [[1] * 5, [-1] * 5]).tolist() == [labels[1], labels[0]]


@pytest.mark.parametrize("model", ["logistic", "softmax"])
def test_hits_are_the_weighted_matches_of_predictions(model):
    X, y = data(model)
    y, weights = np.array(["ant", "bee", "cat"])[y], np.linspace(0, 2, len(y))
    problem = build(model, X, y, intercept=True, sample_weight=weights)
    params = np.random.default_rng(0).normal(size=problem.init.shape)
    scores = X @ params[:-1] + params[-1]
    expected = np.unique(y)[scores.argmax(1) if model == "softmax" else 1 * (scores > 0)]
    np.testing.assert_array_equal(problem.predict(params, X), expected)
    hits = jax.jit(lambda p: p.hits(params, None, p.examples))(problem.on_device())
    np.testing.assert_allclose(hits, weights * (expected == y), rtol=1e-6)


def test_held_out_data_keeps_the_classes_and_settings_though_it_lacks_a_class():
    X, y = data("softmax")
    problem = softmax(X, 10 * y, intercept=True)
    test = problem.held_out(X[y > 0], 10 * y[y > 0])
    np.testing.assert_array_equal(test.y, y[y > 0])
    np.testing.assert_array_equal(test.X, problem.X[y > 0])
    np.testing.assert_array_equal(test.l2, problem.l2)
    with pytest.raises(ValueError, match=r"label 1, which is not among .* \(0, 10, 20\)"):
        problem.held_out(X, y)
    with pytest.raises(ValueError, match="4 columns, but the training data has 5"):
        problem.held_out(X[:, :4], 10 * y)


def test_data_frames_are_read_and_their_columns_must_stay_in_order():
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [True, False, True], "c": [0.5, 1.0, 0.0]})
    problem = ridge(frame.convert_dtypes(), frame[["c"]])
    np.testing.assert_array_equal(problem.X, [[1, 1, 0.5], [2, 0, 1], [3, 1, 0]])
    np.testing.assert_array_equal(problem.predict([1, 0, 2], frame), [2, 4, 3])
    with pytest.raises(ValueError, match="column 'b' where the training data has 'a'"):
        problem.predict([1, 0, 2], frame[["b", "a", "c"]])


def test_predictions_need_the_finite_parameters_of_one_run():
    with pytest.raises(ValueError, match=r"shape \(5,\), but has shape \(5, 5\)"):
        logistic(X, Y).predict(np.ones((5, 5)), X)
    with pytest.raises(ValueError, match="did not diverge"):
        logistic(X, Y).predict(np.full(5, np.nan), X)


def test_the_start_is_an_array_or_is_drawn_from_a_key():
    key = jax.random.key(3)
    np.testing.assert_array_equal(ridge(X, Y, init=[1, 2, 3, 4, 5]).initial(key)[0], range(1, 6))
    drawn = ridge(X, Y, init=lambda key: jax.random.normal(key, (5,))).initial(key)[0]
    np.testing.assert_array_equal(drawn, jax.random.normal(key, (5,)))


NAMED = pd.DataFrame(with_entry(np.nan), columns=list("abcde"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ridge(with_entry(np.nan), Y), "X has NaN in row 3, column 2"),
        (lambda: ridge(with_entry(None), Y), "X has NaN in row 3, column 2"),
        (lambda: ridge(with_entry(-np.inf), Y), "X has -inf in row 3, column 2"),
        (lambda: ridge(with_entry(1e39), Y), "1e.39 in row 3, column 2.*overflows float32"),
        (lambda: ridge(np.ma.masked_equal(with_entry(9), 9), Y), "NaN in row 3, column 2"),
        (lambda: ridge(scipy.sparse.csc_array(with_entry(np.nan)), Y), "NaN in row 3, column 2"),
        (lambda: ridge(NAMED, Y), "NaN in row 3, column 'c'"),
        (lambda: ridge(NAMED.convert_dtypes(), Y), "NaN in row 3, column 'c'"),
        (lambda: ridge(NAMED.assign(b="text"), Y), "Column 'b' of X must be .* numbers"),
        (lambda: ridge(NAMED.assign(b=pd.Timestamp(0)), Y), "Column 'b' of X must be"),
        (lambda: ridge(X + 1j, Y), "real numbers"),
        (lambda: ridge([[1, 2], [3]], [1, 2]), "real numbers"),
        (lambda: ridge(X[:, 0], Y), r"shape \(60,\).*reshape"),
        (lambda: ridge(X[:0], Y[:0]), r"shape \(0, 5\)"),
        (lambda: ridge(X, Y[1:]), r"each of the 60 rows of X, but has shape \(59,\)"),
        (lambda: ridge(X, ["a"] * 60), "y must be an array of real numbers"),
        (lambda: ridge(X, with_entry(np.nan, Y, 7)), "y has NaN in row 7"),
        (lambda: logistic(X, with_entry(np.nan, Y, 7)), "y has NaN in row 7"),
        (lambda: logistic(X[:3], ["a", None, "b"]), "no label in row 1"),
        (lambda: logistic(X[:3], ["a", "a", np.nan]), "no label in row 2"),
        (lambda: logistic(X[:3], pd.Series(["a", pd.NA, "b"])), "no label in row 1"),
        (lambda: logistic(X[:2], pd.Series(["a", 1])), "mixes labels of types int and str"),
        (lambda: logistic(X, 0 * Y), "only one class, 0"),
        (lambda: logistic(X, np.arange(60) % 3), "has 3.*Use softmax"),
        (lambda: softmax(X, X[:, 0]), "look like measurements"),
        (lambda: softmax(X, np.eye(2)[Y]), r"but has shape \(60, 2\)"),
        (lambda: logistic(X, Y, sample_weight=Y), "zero for every row of class 0"),
        (lambda: ridge(X, Y, sample_weight=0 * Y), "zero in every row"),
        (lambda: ridge(X, Y, sample_weight=with_entry(-2, Y, 4)), "is -2 in row 4"),
        (lambda: ridge(X, Y, sample_weight=[1]), "sample_weight must have one value"),
        (lambda: ridge(X, Y, l2=-1), "l2 must be zero or a positive"),
        (lambda: ridge(X, Y, l1=np.nan), "l1 must be zero or a positive"),
        (lambda: ridge(X, Y, intercept="no"), "intercept must be True or False"),
        (lambda: svm(X, Y, squared=2), "squared must be True or False"),
        (lambda: ridge(X, Y, regularizer="l1"), "regularizer must be a function"),
        (lambda: ridge(X, Y, regularizer=abs), r"one number, but returns shape \(5,\)"),
        (lambda: ridge(X, Y, intercept=True, init=X[0]), r"\(6,\), with the intercept last"),
        (lambda: softmax(X, Y, init=lambda key: X[0]), r"\(5, 2\), but gives shape \(5,\)"),
        (lambda: ridge(X, Y, init=np.full(5, np.inf)), "init has inf"),
        (lambda: ridge(X, Y).hits(X[0], None, None), "no classes"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_values_beyond_float32_are_fine_in_float64():
    with jax.enable_x64(True):
        assert ridge(with_entry(1e39), Y).X[3, 2] == 1e39


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_a_problem_is_apart_from_the_arrays_it_was_given(form):
    given = dict(X=form(X), y=X[:, 0].copy(), sample_weight=1 + X[:, 1] ** 2, init=X[0].copy())
    problem = ridge(**given)
    before = jax.tree.map(np.copy, problem)
    for array in given.values():
        array *= 2
    chex.assert_trees_all_equal(problem, before)
    assert not any(leaf.flags.writeable for leaf in jax.tree.leaves(problem) if np.ndim(leaf))


def test_other_data_labels_and_weights_of_penalties_compile_nothing():
    def penalty(w):
        return w.sum()

    chex.clear_trace_counter()
    loss = jax.jit(chex.assert_max_traces(lambda p: p.loss(p.init), 1))
    for features, labels, size in [(X, Y, 0.1), (pd.DataFrame(-X), np.where(Y, "a", "b"), 2)]:
        problem = svm(features, labels, l2=size, l1=size, regularizer=penalty)
        assert loss(problem.on_device()) == 1


def test_on_device_is_remembered_for_each_float_and_keeps_nothing_alive():
    problem = logistic(X, Y)
    jax.jit(lambda: problem.on_device().X.sum()).trace()
    assert problem.on_device() is problem.on_device()
    np.testing.assert_array_equal(problem.on_device().X, X.astype(np.float32))
    with jax.enable_x64(True):
        np.testing.assert_array_equal(problem.on_device().X, X)
    placed = weakref.ref(problem.on_device())
    problem = None
    gc.collect()
    assert placed() is None


def test_a_quadratic_is_the_mean_of_its_terms():
    random = np.random.default_rng(0)
    hessians, linear, x = (random.normal(size=shape) for shape in [(4, 3, 3), (4, 3), 3])
    problem = sj.problems.quadratic(hessians, linear)
    expected = np.mean([x @ H @ x / 2 + b @ x for H, b in zip(hessians, linear, strict=True)])
    assert loss_and_gradient(x, problem)[0] == pytest.approx(expected, rel=1e-5)
    np.testing.assert_array_equal(problem.hessians, problem.hessians.mT)
    assert (problem.n, sj.problems.quadratic(hessians[0], linear[0]).n) == (4, 1)
    with pytest.raises(ValueError, match=r"have shapes \(4, 3, 3\) and \(3,\)"):
        sj.problems.quadratic(hessians, x)
