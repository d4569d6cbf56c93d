import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj
from tests.support.replay import N, replay, small_problem


@jax.jit
def runs(method, seeds):
    def one(seed):
        start = method.init(jax.random.key(seed))
        return jax.lax.scan(lambda state, _: method.step(state), start, length=12)

    return jax.vmap(one)(seeds)


@pytest.mark.slow
def test_jitted_scanned_and_vmapped_steps_equal_numpy():
    sampler = sj.samplers.nice(N, 4)
    with jax.numpy_dtype_promotion("strict"):
        state, info = runs(sj.method(small_problem(), optax.sgd(0.3), sampler), jnp.array([0, 7]))
    for run, seed in enumerate([0, 7]):
        expected = replay("logistic", sampler, seed, [0.3] * 12)[-1]
        np.testing.assert_allclose(state.params[run], expected, atol=1e-6)
    np.testing.assert_allclose(info.value[:, 0], np.log(2), rtol=1e-6)
    np.testing.assert_array_equal(info.gradient_evaluations, np.full((2, 12), 4))


def test_a_step_keeps_the_shapes_and_types_of_the_state():
    method = sj.method(small_problem(), sj.optim.adam(0.1), sj.samplers.nice(N, 4))
    before = jax.eval_shape(method.init, jax.random.key(0))
    chex.assert_trees_all_equal_shapes_and_dtypes(before, jax.eval_shape(method.step, before)[0])


def test_updates_get_exactly_the_batchs_value_gradient_and_objective():
    def update(updates, state, params, **extras):
        assert extras.keys() == {"value", "grad", "value_fn"}
        value, grad = jax.value_and_grad(extras["value_fn"])(params)
        error = jnp.abs(value - extras["value"]) + jnp.abs(grad - extras["grad"]).max()
        return -updates, jnp.maximum(state, error)

    spy = optax.GradientTransformationExtraArgs(lambda _: jnp.zeros(()), update)
    state, _ = runs(sj.method(small_problem(), spy, sj.samplers.nice(N, 4)), jnp.array([0]))
    assert state.optimizer_state[0] < 1e-6


@pytest.mark.slow
def test_the_start_the_model_and_the_optimizer_each_have_their_own_randomness():
    def noise(key):
        return jax.random.normal(key, (3,))

    def update(updates, key, params=None):
        return jnp.zeros(3), key

    problem = sj.problems.from_function(lambda x: 0 * x.sum(), noise, noise=1.0)
    holder = optax.GradientTransformation(lambda _: jax.random.key(0), update)
    state, info = runs(sj.method(problem, holder, sj.samplers.full(1)), jnp.array([0, 1]))
    keys = [jax.random.key(0), *jax.random.split(jax.random.key(0), 4), *state.optimizer_state]
    draws = np.vstack([state.params, info.grad.reshape(-1, 3), *map(noise, keys)])
    assert len(np.unique(draws.round(5), axis=0)) == len(draws)


@pytest.mark.parametrize(
    ("optimizer", "sampler", "message"),
    [
        (sj.optim.sgd, sj.samplers.nice(N, 4), "built Optax transform"),
        (sj.optim.sgd(0.1), sj.samplers.nice(N + 1, 4), "41 rows, but the problem has 40"),
        (sj.optim.sgd(0.1), sj.samplers.nice, "must be an sj.samplers.Sampler"),
    ],
)
def test_parts_that_do_not_fit_are_refused(optimizer, sampler, message):
    with pytest.raises(ValueError, match=message):
        sj.method(small_problem(), optimizer, sampler)


@pytest.mark.slow
def test_the_full_batch_goes_through_a_problems_own_take():
    @sj.pytree
    class Doubled(sj.problems.LinearProblem):
        def take(self, indices):
            rows, y, weights = super().take(indices)
            return 2 * rows, y, weights

    def first_gradient(problem):
        method = sj.method(problem, optax.sgd(0.1), sj.samplers.full(N))
        return method.step(method.init(jax.random.key(0)))[1].grad

    plain = small_problem("ridge")
    np.testing.assert_allclose(first_gradient(Doubled(**vars(plain))), 2 * first_gradient(plain))
