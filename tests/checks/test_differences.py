import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgdjax.checks import numerical_gradient

PARAMS = {"a": np.float32(0.5), "b": np.linspace(-2, 3, 70, dtype=np.float32).reshape(7, 10)}
EXACT = {"a": np.exp(PARAMS["a"]), "b": np.cos(PARAMS["b"])}


def fn(params):
    return jnp.exp(params["a"]) + jnp.sum(jnp.sin(params["b"]))


@pytest.mark.parametrize("method", ["central", "forward"])
def test_float32_parameters_get_a_gradient_good_to_their_last_digits(method):
    gradient = numerical_gradient(fn, PARAMS, method=method)
    chex.assert_trees_all_close(gradient, EXACT, atol=2e-6)
    chex.assert_trees_all_equal_shapes_and_dtypes(gradient, PARAMS)


@pytest.mark.parametrize(("method", "expected"), [("central", 12.25), ("forward", 15.25)])
def test_a_given_step_gives_the_textbook_quotient(method, expected):
    assert numerical_gradient(lambda w: w**3, 2.0, step=0.5, method=method) == expected


def test_the_step_suits_code_that_insists_on_float32():
    gradient = numerical_gradient(lambda w: jnp.sin(w.astype(jnp.float32)).astype(float), 1.0)
    assert gradient == pytest.approx(np.cos(1), abs=1e-4)


def test_it_works_under_jit_and_vmap():
    points = np.float32([0, 1, 2])
    gradients = jax.jit(jax.vmap(lambda w: numerical_gradient(jnp.sin, w)))(points)
    np.testing.assert_allclose(gradients, np.cos(points), atol=1e-4)


@pytest.mark.parametrize("bad", [{"step": 0}, {"step": np.nan}, {"method": "backward"}])
def test_bad_input_is_refused(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        numerical_gradient(fn, PARAMS, **bad)
