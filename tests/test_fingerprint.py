"""Fingerprints change with all that can change a result, and with nothing else."""

import functools
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

from sgdjax._traces.fingerprints import fingerprint, is_repeatable, trace_fingerprint


def of(function):
    return trace_fingerprint(jax.value_and_grad(lambda w: function(w).sum()), np.ones(3, "f4"))


def with_backward_rule(factor):
    function = jax.custom_vjp(lambda w: w)
    function.defvjp(lambda w: (w, None), lambda _, g: (factor * g,))
    return function


def updating(optimizer):
    return lambda w: optimizer.update(w, optimizer.init(w), w)[0]


def with_one_entry(value):
    table = np.zeros(10_000, np.float32)
    table[5_000] = value
    return lambda w: jnp.asarray(table)[w.astype(int)]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: lambda w: w * x,
        lambda x: lambda w: w * (1 + 1e-7 * x),
        lambda x: lambda w: w * types.SimpleNamespace(factor=x).factor,
        lambda x: lambda w: w * pd.Series([x]).to_numpy(),
        lambda x: lambda w: w**x,
        lambda x: jax.jit(lambda w: w * np.full(3, x)),
        lambda x: lambda w: jax.lax.scan(lambda c, _: (c * 2, None), w, length=x)[0],
        lambda x: lambda w: jax.lax.cond(w[0] > 0, lambda: w, lambda: w * x),
        lambda x: jax.checkpoint(functools.partial(jnp.add, x)),
        lambda x: updating(optax.MultiSteps(optax.sgd(0.1), x)),
        lambda x: updating(optax.sgd(optax.linear_schedule(1, 0, x))),
        lambda x: lambda w, key=jax.random.key(x): w * jax.random.normal(key),  # noqa: B008
        with_backward_rule,
        with_one_entry,
    ],
)
def test_a_value_counts_wherever_it_hides(make):
    assert of(make(2)) == of(make(2)) != of(make(3))


def test_functions_differ_by_what_they_compute():
    rules = optax.sgd(0.1), optax.sign_sgd(0.1), optax.clip(1.0), optax.clip_by_global_norm(1.0)
    different = [lambda w: w - 1, lambda w: 1 - w, jnp.sum, jnp.max, *map(updating, rules)]
    assert len(set(map(of, different))) == len(different)


def test_names_and_counters_change_nothing():
    calls = []

    @jax.jit
    def counted(w):
        calls.append(w)
        return 2 * w

    assert of(counted) == of(counted) == of(jax.jit(lambda x: 2 * x))


def test_a_trace_is_the_same_in_another_process():
    source = "trace_fingerprint(jax.grad(lambda w: jax.nn.relu(jax.nn.softplus(w)).sum()), 1.0)"
    script = f"import jax; from sgdjax._traces.fingerprints import *; print({source})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == eval(
        source
    )


def test_callbacks_into_python_are_told_apart_within_a_process():
    sine, cosine = (
        trace_fingerprint(lambda w, f=f: jax.pure_callback(f, w, w), 1.0) for f in (np.sin, np.cos)
    )
    assert sine != cosine and not is_repeatable(sine)


def test_values_differ_by_content_type_and_nesting():
    values = [[1], 2], [1, [2]], {"a": 1}, {"b": 1}, "1", 1, np.ones(1), np.ones(1, "f4")
    assert len(set(map(fingerprint, values))) == len(values)
