"""Fingerprints change with all that can change a result, and with nothing else."""

import dataclasses
import functools
import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import sgdjax as sj
from sgdjax.sweeping.identity import fingerprint
from tests.support.replay import compilations, small_problem


class Scale:
    def __init__(self, factor):
        self.factor = factor


class SlottedScale:
    __slots__ = ("factor",)
    __init__ = Scale.__init__


def reading(value):
    return lambda w: w * value


def defined(source, **variables):
    """The `f` of a script."""
    script = {"__name__": "__main__", "dataclasses": dataclasses, "jax": jax, **variables}
    exec(source, script)
    return script["f"]


def settings_module(factor):
    module = types.ModuleType("settings")
    module.factor = factor
    return module


def with_backward_rule(factor):
    function = jax.custom_vjp(lambda w: w)
    function.defvjp(lambda w: (w, None), lambda _, g: (factor * g,))
    return function


@pytest.mark.parametrize(
    "make",
    [
        reading,
        lambda x: reading(Scale(x)),
        lambda x: reading(SlottedScale(x)),
        lambda x: reading(types.SimpleNamespace(factor=x)),
        lambda x: reading(pd.Series([x])),
        lambda x: reading(range(x)),
        lambda x: jax.vmap(reading(x)),
        lambda x: jax.jit(reading(x)),
        lambda x: jax.tree_util.Partial(functools.partial(jnp.add, x)),
        lambda x: optax.MultiSteps(optax.sgd(0.1), x).gradient_transformation(),
        lambda x: optax.sgd(optax.linear_schedule(1, 0, x)),
        lambda x: defined("f = lambda w: w * settings.factor", settings=settings_module(x)),
        lambda x: defined(f"class A:\n def __call__(self, w): return {x} * w\nf = A()"),
        lambda x: defined(f"@dataclasses.dataclass\nclass A:\n factor: int = {x}\nf = A()"),
        with_backward_rule,
        jax.random.key,
    ],
)
def test_a_value_counts_wherever_it_hides(make):
    assert fingerprint(make(2)) == fingerprint(make(2)) != fingerprint(make(3))


def test_functions_differ_by_their_code():
    different = [lambda w: w + 1, lambda w: w - 1, lambda w: w - 2, jnp.sum, jnp.max, jnp.add]
    different += [optax.adam(0.1), optax.adam(0.2), [[1], 2], [1, [2]]]
    assert len(set(map(fingerprint, different))) == len(different)


def test_what_a_function_does_not_depend_on_changes_nothing():
    source = "f = lambda w: w.mean()"
    assert fingerprint(defined(source)) == fingerprint(defined(source, mean=0.5))
    logs = reading(logging.getLogger("training"))
    before = fingerprint(logs)
    logging.getLogger("training.other")
    assert fingerprint(logs) == before


def test_objects_that_all_refer_to_each_other_are_each_read_once():
    web = [Scale(None) for _ in range(12)]
    for node in web:
        node.factor = web.copy()
    assert fingerprint(web[0]) != fingerprint(Scale(None))


def test_a_variable_changed_between_sweeps_reaches_every_function_that_reads_it():
    factor = 1.0
    problem = sj.problems.from_function(lambda w: factor * w @ w / 2, [1.0])
    settings = dict(
        optimizer=lambda learning_rate: optax.sgd(lambda step: factor * learning_rate(step)),
        schedule=lambda steps: optax.constant_schedule(factor),
        metrics=["loss", {"scaled": lambda w: factor * w[0]}],
    )
    for factor in (1.0, 2.0):
        result = sj.sweep(problem, **settings, learning_rate=0.1, seeds=1, steps=1, records=1)
        w = 1 - 0.1 * factor**3
        np.testing.assert_allclose(result["scaled"][0, -1], factor * w, rtol=1e-6)
        np.testing.assert_allclose(result["loss"][0, -1], factor * w**2 / 2, rtol=1e-6)


def test_a_fresh_partial_compiles_nothing():
    def sweep():
        optimizer = functools.partial(sj.optim.momentum, rho=0.5)
        settings = dict(batch_size=7, learning_rate=0.1, seeds=3, steps=9)
        return sj.sweep(small_problem(), optimizer=optimizer, **settings)

    sweep()
    with compilations() as compiled:
        sweep()
    assert not compiled


def test_a_function_that_counts_its_calls_stays_the_same():
    calls, log, counts, scale = 0, [], {"n": 0}, [2.0]

    def counted(w):
        nonlocal calls
        calls += 1
        log.append(w)
        counts["n"] += 1
        return scale[0] * w

    before = fingerprint(counted)
    counted(1.0)
    assert fingerprint(counted) == before
    scale[0] = 3.0
    assert fingerprint(counted) != before
