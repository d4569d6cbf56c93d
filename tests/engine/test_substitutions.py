"""A trace gives the same values after substitutions have replaced some of its operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgdjax._traces.jaxprs import equations_in
from sgdjax._traces.products import flat_products, small_products
from sgdjax._traces.substitution import substituted


def operations(function, *arguments):
    return [*equations_in(jax.make_jaxpr(function)(*arguments).jaxpr)]


@pytest.mark.parametrize("substitution", [small_products, flat_products])
@pytest.mark.parametrize("rows", [1, 5, 16, 30, 200])
@pytest.mark.parametrize(
    "spelling", ["bi,io->bo", "bi,oi->bo", "ib,oi->ob", "bti,iho->btho", "bthi,hio->bto"]
)
def test_layers_and_their_gradients(spelling, rows, substitution):
    random, sizes = np.random.default_rng(rows), dict(b=rows, i=20, o=33, t=2, h=3)
    inputs = [
        random.normal(size=[sizes[axis] for axis in axes]).astype("f4")
        for axes in spelling.partition("->")[0].split(",")
    ]
    function = jax.value_and_grad(lambda *x: jnp.square(jnp.einsum(spelling, *x)).sum(), (0, 1))
    replaced = substituted(function, substitution)
    for ours, theirs in zip(
        *(jax.tree.leaves(f(*inputs)) for f in (replaced, function)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_a_backward_pass_on_a_small_batch_transposes_inside_no_product():
    function = jax.grad(lambda x, W: jnp.sin(x @ W).sum(), (0, 1))
    found = operations(substituted(function, small_products), jnp.ones((8, 40)), jnp.ones((40, 50)))
    products = [
        x.params["dimension_numbers"][0] for x in found if x.primitive.name == "dot_general"
    ]
    assert products == [((1,), (0,))] * 2


def test_a_product_is_replaced_inside_loops_but_not_if_it_names_an_algorithm():
    def function(x, precision):
        return jax.lax.fori_loop(
            0, 3, lambda _, y: y + jnp.dot(x.T, x, precision=precision), 0.0 * x.T @ x
        )

    def products(precision):
        replaced = substituted(lambda x: function(x, precision), small_products)
        return sum(y.primitive.name == "dot_general" for y in operations(replaced, x))

    x = jnp.ones((4, 40))
    assert (products("highest"), products("BF16_BF16_F32")) == (0, 1)


@pytest.mark.parametrize("axes", [(-1,), (1,), (3, 1)])
def test_a_product_with_its_weights_first_is_computed_with_the_examples_first(axes):
    random = np.random.default_rng(0)
    x = random.normal(size=(2, 3, 4, 5)).astype("f4")
    W = random.normal(size=(7, *(x.shape[axis] for axis in axes))).astype("f4")
    summed = range(1, W.ndim), axes
    function = substituted(
        lambda W, x: jnp.tensordot(W, x, (tuple(summed[0]), axes)), flat_products
    )
    np.testing.assert_allclose(function(W, x), np.tensordot(W, x, summed), atol=1e-5)
    (product,) = (op for op in operations(function, W, x) if op.primitive.name == "dot_general")
    assert product.outvars[0].aval.shape == (x.size * 7 // W.size, 7)
