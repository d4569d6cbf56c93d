import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sgdjax import optim
from tests.support.rules import train

START = np.float32([3, -4, 5])


def hill(w):
    return jnp.sum(jnp.sqrt(1 + w**2))


SEARCHING = {
    "random search": (optim.random_search(1.0, draws=4), 0),
    "newton": (optim.newton(), len(START) - 1),
    "bfgs": (optim.bfgs(0.01), 0),
    "Optax's L-BFGS": (optax.inject_hyperparams(optax.lbfgs, "memory_size")(100.0), 0),
    "Optax's backtracking": (
        optax.chain(optax.sgd(100.0), optax.chain(optax.scale_by_backtracking_linesearch(30))),
        0,
    ),
}


@pytest.mark.parametrize(("optimizer", "vmapped_passes"), SEARCHING.values(), ids=SEARCHING)
def test_the_count_is_the_number_of_evaluations_that_ran(optimizer, vmapped_passes):
    calls = []

    def counted(w):
        jax.debug.callback(lambda: calls.append(1))
        return hill(w)

    _, states = jax.block_until_ready(train(optimizer, counted, START, 1))
    jax.effects_barrier()
    assert len(calls) > 3
    assert optim.batch_passes(states) == len(calls) + vmapped_passes


@pytest.mark.parametrize("distinct", [1, 3])
def test_conjugate_gradients_take_one_product_for_each_distinct_eigenvalue(distinct):
    curvature = 1 + np.arange(6, dtype=np.float32) % distinct
    optimizer = optim.newton(dense=False, safeguard=False, cg_tolerance=1e-4)
    _, states = train(optimizer, lambda w: curvature @ w**2, np.ones(6, np.float32), 1)
    assert optim.batch_passes(states) == 1 + distinct


@pytest.mark.parametrize("factory", [optim.sgd, optim.adam, optim.polyak, optax.lion])
def test_plain_rules_cost_a_python_constant(factory):
    passes = optim.batch_passes(factory(0.1).init(START))
    assert type(passes) is int and passes == 1
