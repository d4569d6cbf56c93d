"""A checkpoint belongs to what is really computed, under any versions."""

import contextlib
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from tests.support.checkpoints import refused, steps_taken, sweep, under_another_optax
from tests.support.replay import arrays, small_problem

TARGET = 1.0


def built(*transforms):
    return dict(optimizer=optax.chain(*transforms), learning_rate=None)


def with_a_changed_label():
    X, y = arrays()
    return sj.problems.logistic(X, np.append(y[:-1], -y[-1]), l2=0.1)


def held_out(seed):
    return dict(test=small_problem().held_out(*arrays(seed)))


# The first call, the second, and what the refusal names.
DIFFERENT = {
    "sign": (built(optax.sgd(0.1)), built(optax.sign_sgd(0.1)), "optimizer"),
    "clip": (
        built(optax.clip(0.1), optax.sgd(0.1)),
        built(optax.clip_by_global_norm(0.1), optax.sgd(0.1)),
        "optimizer",
    ),
    "adagrad": (dict(optimizer=sj.optim.adagrad), dict(optimizer=optax.adagrad), "optimizer"),
    "adam": ({}, dict(optimizer=sj.optim.adam), "optimizer is momentum, not adam"),
    "rho": ({}, dict(optimizer=functools.partial(sj.optim.momentum, rho=0.89)), "optimizer"),
    "label": ({}, dict(problem=with_a_changed_label()), "training data"),
    "l2": ({}, dict(problem=small_problem(l2=0.1001)), "regulariser"),
    "held out": (held_out(1), held_out(2), "held-out data"),
    "sampler": ({}, dict(sampler=sj.samplers.shuffle), "sampler is nice, not shuffle"),
    "probabilities": (
        dict(sampler=sj.samplers.independent(40, 4, importance=np.tile([0.125, 0.375], 20))),
        dict(sampler=sj.samplers.independent(40, 4, importance=np.tile([0.375, 0.125], 20))),
        "sampler",
    ),
    "refreshes": (
        dict(estimator=sj.estimators.svrg(0.1)),
        dict(estimator=sj.estimators.svrg(0.3)),
        "its estimator",
    ),
    "schedule": (
        dict(learning_rate=optax.linear_schedule(0.1, 0, 50)),
        dict(learning_rate=optax.linear_schedule(0.1, 0, 60)),
        "schedule",
    ),
    "metric": (dict(metrics={"size": jnp.sum}), dict(metrics={"size": jnp.max}), "metrics"),
    "metrics": ({}, dict(metrics=["loss"]), "metrics"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", DIFFERENT)
def test_another_computation_is_refused_under_any_versions(tmp_path, case):
    first, second, message = DIFFERENT[case]
    sweep(tmp_path, **{"batch_size": 4, **first})
    with refused(tmp_path, message):
        sweep(tmp_path, **{"batch_size": 4, **second})
    with under_another_optax(), refused(tmp_path, "different sweep"):
        sweep(tmp_path, **{"batch_size": 4, **second})


def test_a_changed_global_is_refused(tmp_path, monkeypatch):
    problem = sj.problems.from_function(lambda w: jnp.sum((w - TARGET) ** 2) / 2, np.zeros(2))
    first = sweep(tmp_path, problem, batch_size=1)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "TARGET", 3.0)
        for versions in (contextlib.nullcontext(), under_another_optax()):
            with versions, refused(tmp_path, "its (problem|loss)"):
                sweep(tmp_path, problem, batch_size=1)
    xr.testing.assert_identical(sweep(tmp_path, problem, batch_size=1), first)


@pytest.mark.slow
def test_an_equal_trace_resumes_in_another_process_under_another_name(tmp_path):
    code = (
        "import sys; from tests.support.checkpoints import sweep; sweep(sys.argv[1], batch_size=4)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    with steps_taken() as taken, under_another_optax():
        sweep(
            tmp_path, batch_size=4, optimizer=lambda learning_rate: sj.optim.momentum(learning_rate)
        )
    assert not taken


@pytest.mark.slow
def test_another_trace_of_the_same_method_is_replayed_once(tmp_path):
    def reworded(learning_rate):
        return optax.chain(optax.scale(3.0), optax.sgd(learning_rate / 3))

    first = sweep(tmp_path, optimizer=optax.sgd, batch_size=4)
    with refused(tmp_path, "optimizer"):
        sweep(tmp_path, optimizer=reworded, batch_size=4)
    for is_replayed in (True, False):
        with under_another_optax(), steps_taken() as taken:
            xr.testing.assert_equal(sweep(tmp_path, optimizer=reworded, batch_size=4), first)
        assert bool(taken) == is_replayed


@pytest.mark.slow
def test_a_python_callback_is_replayed(tmp_path):
    def calling(function):
        def update(grads, _params):
            return jax.pure_callback(function, grads, grads, vmap_method="expand_dims")

        return dict(**built(optax.stateless(update)), batch_size=4)

    first = sweep(tmp_path, **calling(lambda grads: -0.1 * grads))
    xr.testing.assert_equal(sweep(tmp_path, **calling(lambda grads: -grads * 0.1)), first)
    with refused(tmp_path, "another path"):
        sweep(tmp_path, **calling(lambda grads: -0.101 * grads))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [sj.samplers.nice, sj.samplers.cyclic])
@pytest.mark.parametrize("records", [100, 1])
def test_a_replay_accepts_rounding_that_has_grown_in_a_chaotic_run(tmp_path, records, sampler):
    # At this step size, gradient descent is the logistic map w -> 3.9 w (1 - w).
    problem = sj.problems.from_loss(
        lambda w, _: jnp.sum(1.3 * w**3 - 1.45 * w**2), np.zeros(1), np.array([0.2, 0.3])
    )
    usual = dict(problem=problem, batch_size=1, epochs=200, records=records, metrics=["loss"])
    usual["sampler"] = sampler  # Under `cyclic`, one seed's runs could stand for all.
    plain, rounded = built(optax.sgd(1.0)), built(optax.sgd(1 - 2**-23))
    first = sweep(tmp_path, **usual, **plain)
    assert abs(sweep(**usual, **rounded)["params"] - first["params"]).max() > 0.01
    with under_another_optax():
        if records > 1:
            with refused(tmp_path, "another path"):
                sweep(tmp_path, **usual, **built(optax.sgd(0.999)))
        resumed = sweep(tmp_path, **usual, **rounded)
    xr.testing.assert_equal(resumed, first)
    assert ("too chaotic" in resumed.attrs["notes"]) == (records == 1)
