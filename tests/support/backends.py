"""Puts chosen backends in the engine's list, and holds a sweep to the public step."""

import dataclasses

import jax
import numpy as np
import optax

import sgdjax as sj
from sgdjax.engine import dispatch
from sgdjax.engine.backends import dense_cpu
from sgdjax.engine.backends.general import General
from sgdjax.engine.devices import Devices
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.jobs import JobResults, jobs_for
from sgdjax.engine.metrics import Metrics

RATES, SEEDS, STEPS, ROWS = [0.02, 0.05, 0.1], [3, 4, 5], 7, 90


def watched(backend, seen, **changes):
    """`backend` with other values in some fields. Each one that is chosen is put in `seen`."""

    class Watched:
        @staticmethod
        def choose(*arguments):
            if chosen := backend.choose(*arguments):
                seen.append(dataclasses.replace(chosen, **changes))
                return seen[-1]
            return None

    return Watched


def prefer(monkeypatch, backend, **changes):
    """Makes sweeps try `backend` first and `General` next. Gives the list that `watched` fills."""
    seen = []
    # Tests use narrow rows, which the dense backend would decline for speed alone.
    monkeypatch.setattr(dense_cpu, "_NARROW", 0)
    monkeypatch.setattr(dispatch, "BACKENDS", [watched(backend, seen, **changes), General])
    return seen


def problem_of(loss, features=11, classes=2, **options):
    random = np.random.default_rng(features)
    X = random.normal(size=(ROWS, features)) / np.sqrt(features)
    y = X[:, 0] if loss == "ridge" else np.arange(ROWS) % classes
    return getattr(sj.problems, loss)(X, y, l2=0.1, **options)


def assert_takes_the_public_steps(problem, optimizer, sampler, rates=RATES, **settings):
    """Compares a sweep with `Method.step`, taken one run at a time."""
    # Optax's rules mix types themselves.
    promotion = "strict" if optimizer in (sj.optim.sgd, sj.optim.momentum) else "standard"
    estimator = settings.get("estimator", sj.estimators.minibatch)
    settings |= dict(learning_rate=rates, seeds=SEEDS, steps=STEPS, records=2, metrics=[])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion(promotion):
        result = sj.sweep(problem, optimizer=optimizer, sampler=sampler, **settings)

    @jax.jit
    def run(rate, seed):
        method = sj.method(problem, optimizer(rate), sampler, estimator)
        start = method.init(jax.random.key(seed))
        state, info = jax.lax.scan(lambda state, _: method.step(state), start, length=STEPS)
        return method.eval_params(state), info.gradient_evaluations.sum()

    for rate, seed in zip(rates[-3:], SEEDS, strict=False):
        params, work = run(rate, seed)
        found = result.sel(learning_rate=rate, seed=seed)
        np.testing.assert_allclose(
            found["params"].values.ravel(), params.ravel(), rtol=2e-4, atol=2e-6
        )
        assert found["gradient_evaluations"].values.ravel()[-1] == work
    return result


def clipped(learning_rate):
    return optax.chain(optax.clip_by_block_rms(0.01), optax.sgd(learning_rate))


def job_of(problem, optimizer=sj.optim.sgd, sampler=None, estimator=sj.estimators.minibatch):
    """2 seeds at 3 step sizes, recorded at steps 0, 4 and 8."""
    factory = MethodFactory(sampler or sj.samplers.nice(problem.n, 4), estimator(), None, optimizer)
    part = factory, {"learning_rate": np.array(RATES)}, np.array([0, 4, 8])
    return jobs_for(problem, np.uint32([0, 1]), [part])[0]


def stack_of(problem, job, backend, devices):
    runs = {JobResults.blank(job, 1): Metrics(None, None, ())}
    return dispatch.stacks_for(problem.on_device(), runs, devices, [backend])[0]


def lowered(problem, job, platforms, backend=General):
    """The StableHLO of the job's loop on an accelerator, which this machine need not have."""
    with jax.default_device(jax.devices()[0]):
        devices = Devices.current("accelerator")
    stack = stack_of(problem, job, backend, devices)
    traced = stack.advance.trace(*stack.loop_arguments())
    return traced.lower(lowering_platforms=(*platforms,)).as_text()
