import jax
import numpy as np
import pytest
import scipy.sparse

import sgdjax as sj
from tests.support.linear_models import data

X, Y = data("logistic")


@sj.pytree
class Mean(sj.problems.Problem):
    values: np.ndarray

    @property
    def examples(self):
        return self.values

    def initial(self, key):
        return 0.0, None

    def losses(self, params, state, examples, key, train):
        return (params - examples) ** 2, state


@pytest.mark.parametrize("view", [np.asarray, lambda array: np.broadcast_to(array, array.shape)])
def test_data_changed_in_place_reaches_the_device(view):
    values = np.ones(4)
    problem = Mean(view(values))
    assert problem.on_device().loss(0.0) == 1
    values[:] = 3
    assert problem.on_device().loss(0.0) == 9


def test_a_field_set_anew_reaches_the_device():
    problem = Mean(jax.numpy.ones(4))
    assert problem.on_device().loss(0.0) == 1
    vars(problem)["values"] = 3 * problem.values
    assert problem.on_device().loss(0.0) == 9


@pytest.mark.parametrize(
    "make",
    [
        lambda: sj.problems.softmax(X, Y, intercept=True, l1=0.1, sample_weight=Y + 1),
        lambda: sj.problems.ridge(scipy.sparse.csr_array(X), Y[:, None], init=np.ones(5)),
        lambda: sj.problems.logistic(X, Y).held_out(X, Y),
        lambda: sj.problems.quadratic(np.eye(2), np.ones(2)),
        lambda: sj.problems.from_loss(lambda w, row: w @ row[0], (X, Y), np.ones(5)),
    ],
)
def test_a_built_in_problem_is_copied_to_the_device_once(make):
    problem = make()
    assert problem.on_device() is problem.on_device()
