import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax.engine.backends.dense_cpu import DenseCpu
from sgdjax.optim import averaged, by_name, sgd
from tests.support.backends import prefer
from tests.support.replay import N, objective, replay, small_problem

SAMPLER, STEPS = sj.samplers.nice(N, 4), 12


def means(path, start=0, decay=1.0):
    """Where a run is scored after each number of steps, given its iterates from the start on."""
    return np.array(
        [
            np.average(path[start + 1 : k + 1], 0, decay ** np.arange(k - start)[::-1])
            if k > start
            else path[k]
            for k in range(len(path))
        ]
    )


@pytest.mark.slow
def test_uniform_tail_and_exponential_means_are_numpys_at_every_step(monkeypatch):
    seen, grid = prefer(monkeypatch, DenseCpu), {"average_start": [0.0, 5.0]}
    grid["average_decay"] = [0.7, 1.0]
    settings = dict(sampler=SAMPLER, learning_rate=0.3, seeds=[2], steps=STEPS, records=STEPS)
    result = sj.sweep(small_problem(), optimizer=averaged(sgd), hyperparameters=grid, **settings)
    assert seen[0].stays_packed and result.attrs["optimizer"] == "averaged_sgd"
    path = replay("logistic", SAMPLER, 2, [0.3] * STEPS)
    for start in 0, 5:
        for decay in 0.7, 1.0:
            found = result.sel(average_start=start, average_decay=decay, seed=2)
            expected = means(path, start, decay)
            np.testing.assert_allclose(found["loss"], objective("logistic", expected), rtol=1e-5)
            np.testing.assert_allclose(found["params"], expected[-1], atol=1e-6)


@pytest.mark.parametrize(
    "name",
    ["rmsprop", "newton", "optax.lookahead", "optax.contrib.schedule_free", "optax.contrib.sam"],
)
def test_any_rule_keeps_its_steps_and_work_and_its_own_scored_points_are_averaged(name):
    @jax.jit
    def run():
        def path(factory):
            method = sj.method(small_problem(), factory(0.1), SAMPLER, sj.estimators.saga)

            def step(state, _):
                after, info = method.step(state)
                return after, (method.eval_params(state), info.gradient_evaluations)

            return jax.lax.scan(step, method.init(jax.random.key(0)), length=STEPS)[1]

        return path(by_name(name)), path(averaged(by_name(name), start=2))

    (plain, work), (scored, own_work) = run()
    np.testing.assert_allclose(scored, means(np.asarray(plain), start=2), rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(own_work, work)


def test_a_half_precision_mean_goes_on_moving():
    optimizer, w = averaged(optax.sgd(1.0)), jnp.zeros(2, jnp.bfloat16)

    def step(state, k):
        return optimizer.update(w, state, w + (k > 1000).astype(w.dtype))[1], None

    state, _ = jax.lax.scan(step, optimizer.init(w), jnp.arange(2000))
    mean = sj.optim.eval_params(state, w + 1)
    assert mean.dtype == w.dtype and mean.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("factory", [sgd, optax.lbfgs, optax.polyak_sgd, lambda **x: sgd(**x)])
def test_the_factory_treats_a_learning_rate_as_the_inner_one_does(factory):
    assert sj.optim.rate_argument(averaged(factory)) == sj.optim.rate_argument(factory)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: averaged("sgd"), "takes a factory"),
        (lambda: averaged(sgd, start=0.5), "counts steps"),
        (lambda: averaged(sgd, start=-1), "start"),
        (lambda: by_name("averaged_adam")(0.1, average_decay=1.1), "at most 1"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
