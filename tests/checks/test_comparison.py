import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgdjax.checks import assert_gradients, gradcheck, gradgradcheck, numerical_gradient

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(40, 14)).astype(np.float32)
Y = RANDOM.normal(size=40).astype(np.float32)
NETWORK = {
    "hidden": (RANDOM.normal(size=(14, 20)) / 4).astype(np.float32),
    "out": (RANDOM.normal(size=20) / 4).astype(np.float32),
}
POINT = RANDOM.uniform(0.5, 2, size=6).astype(np.float32)


def network_loss(activation):
    return lambda p: jnp.mean((activation(X @ p["hidden"]) @ p["out"] - Y) ** 2)


def in_float32(fn):
    """Defeats the check's float64, as a model with a fixed dtype does."""
    return lambda params: fn(jax.tree.map(lambda leaf: leaf.astype(jnp.float32), params))


def with_vjp(fn, derivative):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (fn(x), x), lambda x, cotangent: (cotangent * derivative(x),))
    return lambda x: jnp.sum(wrapped(x))


SMOOTH = {
    "large offset": (lambda w: 1e5 + jnp.sum(jnp.sin(w)), POINT),
    "cancellation": (lambda w: (jnp.sum(w**2) / 100 + 1e4) - 1e4, POINT),
    "fast oscillation": (lambda w: jnp.sum(jnp.sin(300 * w)), POINT),
    "steep": (lambda w: jnp.sum(jnp.exp(20 * w)), POINT),
    "mixed scales": (lambda w: jnp.sum(jnp.log(w)), np.float32([1e-3, 1e-2, 1, 1e2, 1e4, 1e6])),
    "at the minimum": (lambda w: jnp.sum((w - POINT) ** 2), POINT),
    "narrow bump": (lambda w: jnp.sum(jnp.exp(-(((w - POINT) * 300 + 0.5) ** 2))), POINT),
    "constant": (lambda w: 0 * jnp.sum(w), POINT),
}


@pytest.mark.parametrize("narrow", [lambda fn: fn, in_float32], ids=["widened", "float32"])
@pytest.mark.parametrize("name", SMOOTH)
def test_awkward_but_smooth_functions_raise_no_alarm(name, narrow):
    fn, point = SMOOTH[name]
    report = gradcheck(narrow(fn), point)
    assert report.ok and not report.kinks, report


# The derivative at [3, 7] is only 0.002, and float32 values cannot resolve a hundredth of that.
@pytest.mark.parametrize(("narrow", "column"), [(lambda fn: fn, 7), (in_float32, 0)])
def test_one_percent_in_one_of_300_coordinates_is_named(narrow, column):
    fn = narrow(network_loss(jnp.tanh))
    gradient = jax.jit(jax.grad(fn))

    def spoiled(params):
        wrong = jax.tree.map(np.array, gradient(params))
        wrong["hidden"][3, column] *= 1.01
        return wrong

    report = gradcheck(fn, NETWORK, grad=spoiled)
    assert not report
    assert [error.path for error in report.errors] == [f"params['hidden'][3, {column}]"]
    assert report.worst.claimed / report.worst.right == pytest.approx(1.01, abs=2e-3)
    assert f"params['hidden'][3, {column}]" in str(report)


def test_kinks_near_the_point_raise_no_alarm_in_float32():
    assert gradcheck(in_float32(network_loss(jax.nn.relu)), NETWORK).ok


def test_code_that_refuses_float64_is_checked_in_float32():
    def fn(w):
        return jax.lax.scan(lambda total, x: (jnp.tanh(total + x), None), jnp.float32(0), w)[0]

    assert gradcheck(fn, POINT).ok
    assert not gradcheck(fn, POINT, grad=lambda w: 1.05 * jax.grad(fn)(w)).ok


def test_a_gradient_from_float32_constants_passes_at_the_optimum():
    gram, moment = X.T @ X, X.T @ Y
    optimum = np.linalg.solve(gram, moment)
    report = gradcheck(
        lambda w: jnp.sum((X @ w - Y) ** 2) / 2, optimum, grad=lambda w: gram @ w - moment
    )
    assert report.ok, report


def test_a_custom_vjp_is_what_gets_checked():
    assert gradcheck(with_vjp(jnp.sin, jnp.cos), POINT).ok
    assert len(gradcheck(with_vjp(jnp.sin, jnp.sin), POINT).errors) == len(POINT)


@pytest.mark.parametrize("narrow", [lambda fn: fn, in_float32], ids=["widened", "float32"])
def test_a_kink_is_reported_as_a_kink(narrow):
    report = gradcheck(narrow(lambda w: jnp.sum(jax.nn.relu(w) + w**2)), np.float32([1, 0, -1]))
    (kink,) = report.kinks
    assert report.ok and "kink" in str(report) and kink == report.worst
    assert kink.path == "params[1]"
    assert (kink.left, kink.right) == pytest.approx((0, 1), abs=1e-3)


def test_a_kink_excuses_only_values_between_its_slopes():
    def check(*claimed):
        return gradcheck(
            lambda w: abs(w[0]) + abs(w[1]), np.array([0.0, 1e-5]), grad=lambda w: np.array(claimed)
        )

    assert check(0.3, 1.0).ok
    assert [error.path for error in check(1.5, 0.5).errors] == ["params[1]", "params[0]"]


def test_jumps_and_edges_are_kinks_and_nan_is_an_error():
    report = gradcheck(lambda w: jnp.floor(w[0]) + jnp.sqrt(w[1]) + w[2], np.array([1.0, 0, 1]))
    assert [kink.path for kink in report.kinks] == ["params[1]", "params[0]"]
    assert [error.path for error in report.errors] == ["params[1]"]
    assert np.isnan(gradcheck(jnp.linalg.norm, np.zeros(2)).errors[0].claimed)


def test_many_parameters_take_few_directions_and_still_name_the_coordinate():
    point = RANDOM.uniform(1, 2, size=(100, 100)).astype(np.float32)
    point[90, 9] = 0

    def spoiled(w):
        wrong = np.array(3 * w**2 + np.sign(w))
        wrong[12, 34] *= 1.01
        return wrong

    def fn(w):
        return jnp.sum(w**3 + jnp.abs(w))

    report = gradcheck(fn, point, grad=spoiled)
    assert [error.path for error in report.errors] == ["params[12, 34]"]
    assert [kink.path for kink in report.kinks] == ["params[90, 9]"]
    clean = gradcheck(fn, point + 1)
    assert clean.ok and len(clean.findings) == 32


def test_second_derivatives():
    assert gradgradcheck(network_loss(jnp.tanh), NETWORK).ok
    frozen = with_vjp(jnp.sin, lambda x: jnp.cos(jax.lax.stop_gradient(x)))
    report = gradgradcheck(frozen, POINT)
    assert not report.ok and "second derivative" in str(report)
    assert "gradient is wrong" in str(gradgradcheck(jnp.sin, 1.0, grad=jnp.sin))
    assert gradgradcheck(lambda w: jax.nn.relu(w) ** 2, 0.0).kinks


def test_the_raising_form():
    assert_gradients(jnp.sin, 1.0, grad=np.cos)
    with pytest.raises(AssertionError, match=r"params: 0\.841471, against 0\.540302"):
        assert_gradients(jnp.sin, 1.0, grad=np.sin)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradcheck(jnp.sin, POINT), "must return one real float"),
        (lambda: gradcheck(jnp.sum, {"n": 3}), r"params\['n'\] has dtype int"),
        (lambda: gradcheck(jnp.sum, {}), "at least one number"),
        (lambda: gradcheck(jnp.log, -1.0), "fn is nan at params"),
        (lambda: gradcheck(jnp.sum, POINT, grad=lambda w: w[:2]), "shaped like params"),
        (lambda: gradcheck(np.linalg.norm, POINT), "jax.numpy in place of numpy"),
        (lambda: gradcheck(lambda w: max(w, 0.0), 1.0), "jnp.where in place of if"),
        (lambda: gradcheck(jnp.sum, POINT, grad=POINT), "grad must be a function"),
        (lambda: gradcheck(jnp.sum, POINT, rtol=-1), "rtol must be"),
        (lambda: assert_gradients(jnp.sum, POINT, order=3), "order must be 1 or 2"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_large_sums_of_products():
    random = np.random.default_rng(0)
    X, W = random.normal(size=(40_000, 3)), random.normal(size=(3, 3))

    def fn(W):
        return jnp.mean((jnp.sum((X @ W.T) ** 2, axis=1) - 2) ** 2)

    rows = X @ W.T
    exact = 4 * ((np.sum(rows**2, axis=1) - 2)[:, None] * rows).T @ X / len(X)
    report = gradcheck(fn, W)
    assert report.ok
    claimed = sorted(finding.claimed for finding in report.findings)
    np.testing.assert_allclose(claimed, np.sort(exact.ravel()), rtol=1e-9)


def test_a_gradient_in_jax_over_data_that_a_jit_has_already_read():
    X, w = np.random.default_rng(0).normal(size=(5, 3)), np.ones(3)

    def fn(w):
        return jnp.sum(jax.vmap(lambda x: (w @ x) ** 2)(X))

    jitted = jax.jit(fn)
    jitted(w)
    assert gradcheck(fn, w, grad=jax.grad(fn)).ok


def test_a_check_follows_a_variable_that_changed():
    data = np.ones(2)

    def fn(w):
        return data @ w**2

    for value in (1.0, 3.0):
        data[:] = value
        assert gradcheck(fn, np.ones(2)).worst.claimed == 2 * value
        assert gradcheck(fn, np.ones(2), grad=lambda w: 2 * data * w).ok
        np.testing.assert_allclose(numerical_gradient(fn, np.ones(2)), 2 * value, rtol=1e-6)
