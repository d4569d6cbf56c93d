"""Every sampler, estimator and optimizer gives a loop that suits a GPU and a TPU."""

import re

import numpy as np
import pytest
import scipy.sparse

import sgdjax as sj
from tests.support.backends import job_of, lowered
from tests.support.replay import N, small_problem

SCORES = np.arange(1, N + 1)
SAMPLERS = {
    "nice": sj.samplers.nice(N, 4),
    "shuffle": sj.samplers.shuffle(N, 3),
    "full": sj.samplers.full(N),
    "single": sj.samplers.single(N, importance=SCORES),
    "replacement": sj.samplers.replacement(N, 4, importance=SCORES),
    "independent": sj.samplers.independent(N, 4, importance=SCORES),
    "partition": sj.samplers.partition(N, 3),
    "subsets": sj.samplers.subsets(N, [range(30), range(10, N)], [0.4, 0.6]),
}
OPTIMIZERS = ["momentum", "adagrad", "rmsprop", "adam", "polyak"]
OPTIMIZERS += ["random_search", "newton", "bfgs", "lbfgs"]
PARTS = {
    **{name: {"sampler": sampler} for name, sampler in SAMPLERS.items()},
    **{name: {"optimizer": getattr(sj.optim, name)} for name in OPTIMIZERS},
    **{name: {"estimator": getattr(sj.estimators, name)} for name in ("saga", "svrg", "sarah")},
}


def assert_suits_accelerators(problem, **parts):
    text = lowered(problem, job_of(problem, **parts), ["cuda", "tpu"])
    assert not re.search(r"custom_call @\w*callback", text)
    assert not re.search(r"[<x]f64>", text)
    assert not re.search(rf"stablehlo\.sort.*?\(tensor<(\d+x)*{problem.n}x", text, re.DOTALL)
    for product in re.findall(r"stablehlo\.dot_general.*", text):
        assert "precision = [HIGHEST, HIGHEST]" in product
    return text


@pytest.mark.parametrize("name", PARTS)
def test_the_loop_has_no_callback_sort_float64_or_coarse_product(name):
    assert "dot_general" in assert_suits_accelerators(small_problem(), **PARTS[name])


def test_so_does_the_loop_over_sparse_data():
    X = scipy.sparse.random_array((N, 2000), density=0.002, rng=0)
    assert_suits_accelerators(sj.problems.softmax(X, np.arange(N) % 3))
