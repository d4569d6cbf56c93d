"""A program belongs to what is really computed, and programs do not pile up."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax.engine import programs
from sgdjax.engine.devices import Devices
from tests.support.replay import compilations, small_problem

BRIEFLY = dict(learning_rate=0.1, seeds=1, steps=1, records=1)


@pytest.mark.slow
def test_a_variable_changed_between_sweeps_reaches_every_function_that_reads_it():
    factor = 1.0
    problem = sj.problems.from_function(lambda w: factor * w @ w / 2, [1.0])
    settings = dict(
        optimizer=lambda learning_rate: optax.sgd(lambda step: factor * learning_rate(step)),
        schedule=lambda steps: optax.constant_schedule(factor),
        metrics=["loss", {"scaled": lambda w: factor * w[0]}],
    )
    for factor in (1.0, 2.0):
        result = sj.sweep(problem, **settings, **BRIEFLY)
        w = 1 - 0.1 * factor**3
        np.testing.assert_allclose(result["scaled"][0, -1], factor * w, rtol=1e-6)
        np.testing.assert_allclose(result["loss"][0, -1], factor * w**2 / 2, rtol=1e-6)


@pytest.mark.slow
def test_so_does_one_that_a_problem_sampler_or_estimator_class_reads():
    from sklearn.preprocessing import StandardScaler

    scaler, outside = StandardScaler(), {}

    @sj.pytree
    class Shifted(sj.problems.Problem):
        examples: np.ndarray = None

        def initial(self, key):
            return jnp.zeros(()), None

        def losses(self, params, state, examples, key, train):
            return (params - examples - scaler.mean_[0]) ** 2 / 2, state

    @sj.pytree
    class OneRow(sj.samplers.Sampler):
        n: int = sj.static(default=2)
        batch_size = capacity = 1

        def draw(self, key, step):
            return sj.samplers.Batch(jnp.array([outside["row"]]), jnp.ones(1))

    @sj.pytree
    class Scaled(sj.estimators.Minibatch):
        def estimate(self, *arguments):
            estimate = super().estimate(*arguments)
            return estimate._replace(grad=outside["scale"] * estimate.grad)

    problem, parts = Shifted(np.array([0.0, 4.0])), dict(sampler=OneRow(), estimator=Scaled())
    for mean, row, scale in [(1, 0, 1), (3, 0, 1), (3, 1, 1), (3, 1, 2)]:
        scaler.fit([[mean]])
        outside.update(row=row, scale=scale)
        result = sj.sweep(problem, **parts, **BRIEFLY)
        np.testing.assert_allclose(result["params"], 0.1 * scale * (4 * row + mean), rtol=1e-6)
        np.testing.assert_allclose(result["loss"][0, 0], (mean**2 + (mean + 4) ** 2) / 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        lambda: dict(optimizer=functools.partial(sj.optim.momentum, rho=0.5), learning_rate=0.1),
        lambda: dict(optimizer=optax.adam(0.1), metrics={"top": lambda w: w.max()}),
        lambda: dict(learning_rate=optax.linear_schedule(0.1, 0.0, 9)),
    ],
)
def test_a_rebuilt_but_equal_function_compiles_nothing(settings):
    sj.sweep(small_problem(), batch_size=7, seeds=3, steps=9, **settings())
    with compilations() as compiled:
        sj.sweep(small_problem(), batch_size=7, seeds=3, steps=9, **settings())
    assert not compiled


@pytest.mark.slow
def test_what_old_sweeps_closed_over_is_let_go(monkeypatch):
    monkeypatch.setattr(programs, "CACHE_BYTES", 10 * 2**20)
    arrays = []
    for index in range(4):
        large = np.full(2**20, index, np.float32)
        arrays.append(weakref.ref(large))
        metrics = {"read": lambda w, large=large: jnp.asarray(large)[jnp.argmax(w)]}
        assert (
            sj.sweep(small_problem(), batch_size=4, metrics=metrics, **BRIEFLY)["read"] == index
        ).all()
    gc.collect()
    assert [array() is None for array in arrays[:2]] == [True, True]


def test_a_sum_over_a_product_is_compiled_right_on_many_rows():
    """jaxlib 0.10.2 gets this shape wrong under its default options."""
    random = np.random.default_rng(0)
    rows, start = random.normal(size=(40_000, 3)), random.normal(size=(3, 3))
    sizes = np.square(rows @ start.T).sum(1)
    problem = sj.problems.from_loss(lambda W, x: (jnp.sum((W @ x) ** 2) - 1) ** 2, rows, start)
    gradient = 4 * ((sizes - 1)[:, None] * (rows @ start.T)).T @ rows / len(rows)
    result = sj.sweep(problem, sampler=sj.samplers.full, metrics=["loss"], **BRIEFLY)
    np.testing.assert_allclose(result["params"][0], (start - 0.1 * gradient).ravel(), rtol=1e-3)


@pytest.mark.parametrize(
    ("function", "runs_alone"),
    [
        (jnp.linalg.inv, True),
        (lambda x: jnp.linalg.solve(x, x), True),
        (lambda x: jnp.linalg.eigh(x)[1], True),
        (lambda x: x @ x, False),
    ],
)
def test_only_programs_that_could_deadlock_a_cpu_run_alone(function, runs_alone):
    def in_a_loop(x):
        return jax.lax.fori_loop(0, 2, lambda _, x: jax.vmap(function)(x), x)

    with jax.default_device(jax.devices("cpu")[0]):
        program = programs.Program(in_a_loop, lambda: function, Devices.current())
        assert program.compile(jnp.ones((2, 3, 3))).runs_alone == runs_alone


@pytest.mark.slow
def test_so_does_one_that_only_a_long_batch_reads():
    def loss(params, state, batch, key, train):
        groups = batch.reshape(-1, 4) if train else batch
        shift = outside["shift"] if len(batch) >= 16 else 0
        return (params - groups.ravel() - shift) ** 2 / 2, state

    outside = {"shift": 0}
    problem = sj.problems.from_model(loss, np.zeros(32), (0.0, None))
    for outside["shift"] in (1.0, 3.0):
        result = sj.sweep(problem, batch_size=16, **BRIEFLY)
        np.testing.assert_allclose(result["params"], 0.1 * outside["shift"], rtol=1e-6)


def test_diagnostics_and_paths_follow_a_changed_variable_too():
    size = 1.0
    problem = sj.problems.from_loss(lambda w, x: size * (w - x) @ (w - x) / 2, np.eye(2), [1, 1])
    optimizers = {"SGD": sj.optim.sgd(0.1)}
    for size in (1.0, 5.0):
        assert float(sj.diagnostics.top_curvature(problem)) == pytest.approx(size, rel=1e-3)
        track = sj.plots.tracks(problem, optimizers, steps=1, sampler=sj.samplers.full(2))["SGD"]
        np.testing.assert_allclose(track[1], 1 - 0.1 * size / 2, rtol=1e-6)


OUTSIDE = {"factor": 1.0}


def scaled(w, _=None):
    return OUTSIDE["factor"] * w


def scaled_and_nothing(w, _):
    return scaled(w), None


def in_each_row(w):
    return w


scaled_under_vmap = jax.custom_batching.custom_vmap(in_each_row)
scaled_under_vmap.def_vmap(lambda size, is_mapped, rows: (scaled(rows), True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "inner",
    [
        lambda w: jax.lax.scan(scaled_and_nothing, w, length=1)[0],
        lambda w: jax.lax.cond(w.sum() > -1, scaled, scaled, w),
        jax.checkpoint(scaled),
        jax.jit(scaled),
    ],
    ids=["scan", "cond", "checkpoint", "jit"],
)
def test_so_does_one_that_is_read_where_jax_keeps_its_own_traces(inner, monkeypatch, tmp_path):
    problem = sj.problems.from_function(lambda w: (inner(w) - 1) @ (inner(w) - 1) / 2, [0.0])
    settings = dict(metrics=["loss", {"inner": lambda w: inner(w + 1)[0]}], **BRIEFLY)
    sj.sweep(problem, checkpoint=tmp_path, **settings)
    sj.solve(problem)
    monkeypatch.setitem(OUTSIDE, "factor", 2.0)
    result = sj.sweep(problem, **settings)
    np.testing.assert_allclose(result["params"], 0.2, rtol=1e-6)
    np.testing.assert_allclose(result["inner"][0], [2, 2.4], rtol=1e-6)
    np.testing.assert_allclose(result["loss"][0], [0.5, 0.18], rtol=1e-6)
    np.testing.assert_allclose(sj.solve(problem).params, 0.5)
    with pytest.raises(sj.sweeping.CheckpointError, match="computed something else"):
        sj.sweep(problem, checkpoint=tmp_path, **settings)


@pytest.mark.slow
def test_a_rule_for_vmap_that_has_changed_is_never_run_again(monkeypatch):
    def loss(w, x):
        return w * scaled_under_vmap(x)

    problem = sj.problems.from_loss(loss, np.ones(4), 0.0)
    for factor in (1.0, 2.0):
        monkeypatch.setitem(OUTSIDE, "factor", factor)
        result = sj.sweep(problem, batch_size=2, **BRIEFLY)
        np.testing.assert_allclose(result["params"], -0.1 * factor, rtol=1e-6)


@pytest.mark.slow
def test_a_tuning_never_reuses_what_a_callback_measured(monkeypatch, tmp_path):
    def metric(w):
        return jax.pure_callback(scaled_in_numpy, w[0], w[0] ** 2, vmap_method="expand_dims")

    def scaled_in_numpy(x):
        return np.asarray(scaled(np.asarray(x)))

    problem = sj.problems.from_function(lambda w: w @ w / 2, [1.0])
    settings = dict(metric={"own": metric}, maximize=False, checkpoint=tmp_path, **BRIEFLY)
    for factor in (1.0, 100.0):
        monkeypatch.setitem(OUTSIDE, "factor", factor)
        result = sj.tune(problem, **settings)
        np.testing.assert_allclose(result["own"].values.ravel()[-1], 0.81 * factor, rtol=1e-6)
