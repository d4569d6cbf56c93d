"""Every optimizer that Optax exports, against a plain loop written as Optax documents it."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import sgdjax as sj
from sgdjax._random import is_key, is_raw_key
from sgdjax.engine.factory import MethodFactory

pytestmark = pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")

N, SIZE, STEPS, RATE = 12, 4, 5, 0.05
RANDOM = np.random.default_rng(0)
X, Y = np.float32(RANDOM.normal(size=(N, 3))), np.float32(RANDOM.normal(size=(N, 2)))
START = {"b": np.float32([0.5, -0.5]), "w": np.float32(RANDOM.normal(size=(3, 2)))}
SAMPLER, KEY = sj.samplers.nice(N, SIZE), jax.random.key(3)


def example_loss(params, example):
    return jnp.sum(jnp.sqrt(1 + (example[0] @ params["w"] + params["b"] - example[1]) ** 2))


def penalty(params):
    return 0.05 * jnp.sum(params["w"] ** 2)


@jax.jit
def loss(params, rows):
    return jax.vmap(example_loss, (None, 0))(params, rows).mean() + penalty(params)


PROBLEM = sj.problems.from_loss(example_loss, (X, Y), START, regularizer=penalty)


def sam(rate, **options):
    return contrib.sam(
        optax.adam(rate), optax.chain(contrib.normalize(), optax.sgd(0.1)), **options
    )


def clipped(factory):
    return lambda rate: optax.chain(optax.clip_by_global_norm(0.5), factory(rate))


def by_name(name):
    return lambda rate: sj.optim.by_name(name)(learning_rate=rate)


def lookahead(rate):
    return optax.lookahead(optax.adam(rate), 3, 0.5)


def dpsgd(rate, noise=0.5):
    return contrib.dpsgd(rate, 1.0, noise, key=0)


def sophia(rate):
    return contrib.sophia(rate, update_interval=2, gamma=1.0)


PLAIN = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb
    lars lion nadam nadamw noisy_sgd novograd optimistic_adam optimistic_adam_v2
    optimistic_gradient_descent radam rmsprop rprop sgd sign_sgd signum sm3 yogi contrib.acprop
    contrib.ademamix contrib.adopt contrib.cocob contrib.dadapt_adamw contrib.dog contrib.dowg
    contrib.galore contrib.madgrad contrib.mechanize contrib.muon contrib.prodigy
    contrib.simplified_ademamix"""
# The factory, and what Optax's documentation adds to the plain loop. A comma starts a variant.
CASES = {name: (by_name(f"optax.{name}"), "") for name in PLAIN.split()} | {
    "lbfgs": (optax.lbfgs, "line search"),
    "polyak_sgd": (optax.polyak_sgd, "value"),
    "contrib.momo": (contrib.momo, "value"),
    "contrib.momo_adam": (contrib.momo_adam, "value"),
    "contrib.reduce_on_plateau": (
        lambda rate: optax.chain(optax.sgd(rate), contrib.reduce_on_plateau(patience=1)),
        "value",
    ),
    "contrib.schedule_free": (lambda x: contrib.schedule_free(optax.rmsprop(x), x), "average"),
    "contrib.schedule_free_sgd": (contrib.schedule_free_sgd, "average"),
    "contrib.schedule_free_adamw": (contrib.schedule_free_adamw, "average"),
    "contrib.schedule_free_adamw, chained": (clipped(contrib.schedule_free_adamw), "average"),
    "lookahead": (by_name("optax.lookahead"), "pair"),
    "lookahead, chained": (clipped(lookahead), "pair"),
    "contrib.sam": (by_name("optax.contrib.sam"), "ascent"),
    "contrib.sam, chained": (clipped(functools.partial(sam, sync_period=3)), "ascent"),
    "contrib.sam, opaque": (functools.partial(sam, sync_period=3, opaque_mode=True), "grad_fn"),
    "contrib.sophia": (sophia, "obj_fn"),
    "contrib.sophia, chained": (clipped(sophia), "obj_fn"),
    "contrib.dpsgd": (dpsgd, "examples"),
    "contrib.differentially_private_aggregate": (
        lambda x: optax.chain(contrib.differentially_private_aggregate(1, 0.5, 0), optax.adam(x)),
        "examples",
    ),
    "contrib.split_real_and_imaginary": (
        lambda rate: contrib.split_real_and_imaginary(optax.adam(rate)),
        "",
    ),
    "MultiSteps": (lambda rate: optax.MultiSteps(optax.adam(rate), 2), ""),
}


# Compiling takes most of these tests' time, and far less without optimisation.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
BATCHES = np.array([SAMPLER.draw(KEY, step).indices for step in range(STEPS)])


def plain_loop(optimizer, protocol, keys_from=None):
    """The parameters to score after each step, and the passes that each step made."""

    def step(carry, rows):
        params, state = carry
        fn = functools.partial(loss, rows=rows)
        value, grad = jax.value_and_grad(fn)(params.fast if protocol == "pair" else params)
        if protocol == "examples":
            grad = jax.vmap(jax.grad(loss), (None, 0))(params, (rows[0][:, None], rows[1][:, None]))
        extras = {
            "value": {"value": value},
            "line search": {"value": value, "grad": grad, "value_fn": fn},
            "grad_fn": {"grad_fn": jax.grad(lambda point, _: fn(point))},
            "obj_fn": {"obj_fn": fn},
        }.get(protocol, {})
        updates, state = optimizer.update(grad, state, params, **extras)
        params = optax.apply_updates(params, updates)
        last = state[-1] if type(state) is tuple else state
        if protocol == "average":
            return (params, state), (contrib.schedule_free_eval_params(last, params), last)
        return (params, state), (params.slow if protocol == "pair" else params, last)

    @quick_jit
    def loop(keys):
        params = optax.LookaheadParams.init_synced(START) if protocol == "pair" else START
        keys = iter(keys)  # A run mixes its seed into the optimizer's keys.
        state = jax.tree.map(lambda x: next(keys) if holds_keys(x) else x, optimizer.init(params))
        return jax.lax.scan(step, (params, state), (X[BATCHES], Y[BATCHES]))[1]

    scored, states = loop(list(filter(holds_keys, jax.tree.leaves(keys_from))))
    steps = np.arange(STEPS)
    if protocol == "ascent":
        # During an ascent, the true parameters are those from before it.
        synced = steps + 1 - np.asarray(states.steps_since_sync)
        scored = {name: np.concatenate([START[name][None], scored[name]])[synced] for name in START}
    trials = np.asarray(states.info.num_linesearch_steps) if protocol == "line search" else 0
    extra = {"grad_fn": 2, "obj_fn": steps % 2 == 0}.get(protocol, trials)
    return jax.device_get(scored), np.ones(STEPS) + extra


def holds_keys(leaf):
    return is_key(leaf) or is_raw_key(leaf)


def run(method, key=KEY):
    """The same from a method, and the optimizer's first state."""

    def step(state, batch):
        state, info = method.step_on(state, batch)
        return state, (method.eval_params(state), info.gradient_evaluations / SIZE)

    @quick_jit
    def loop(key, batches):
        start = method.init(key)
        return *jax.lax.scan(step, start, batches)[1], start.optimizer_state

    return loop(key, jax.vmap(method.sampler.draw, (None, 0))(key, np.arange(STEPS)))


def method_of(optimizer, problem=PROBLEM, sampler=SAMPLER, **options):
    return sj.method(problem, optimizer, sampler, **options)


def assert_close(actual, expected):
    chex.assert_tree_all_finite(expected)
    chex.assert_trees_all_close(actual, expected, rtol=2e-4, atol=1e-6)


def test_every_optimizer_that_optax_exports_has_a_case():
    """An optimizer has a step size or wraps another. Any new function of `contrib` needs a look."""

    def functions(module):
        exported = {name: x for name, x in vars(module).items() if not name.startswith("_")}
        return {
            name: x for name, x in exported.items() if inspect.isfunction(getattr(x, "func", x))
        }

    def is_optimizer(function):
        names = inspect.signature(function).parameters
        return any(name.endswith(("learning_rate", "_optimizer")) for name in names)

    found = {name for name, x in functions(optax).items() if is_optimizer(x)}
    found |= {f"contrib.{name}" for name in functions(contrib)}
    parts = {"normalize", "hutchinson_estimator_diag_hessian", "schedule_free_eval_params"}
    found = {x for x in found if "scale_by" not in x and x.removeprefix("contrib.") not in parts}
    assert found | {"MultiSteps"} == {name.split(",")[0] for name in CASES}


@pytest.mark.slow
@pytest.mark.parametrize(("factory", "protocol"), CASES.values(), ids=CASES)
def test_it_takes_the_steps_of_a_plain_loop_and_counts_its_passes(factory, protocol):
    scored, passes, start = run(method_of(factory(RATE)))
    expected, expected_passes = plain_loop(factory(RATE), protocol, start)
    assert_close(scored, expected)
    np.testing.assert_array_equal(passes, expected_passes)
    assert not np.array_equal(expected["w"][-1], START["w"])


@pytest.mark.parametrize("factory", [factory for factory, _ in CASES.values()], ids=CASES)
def test_a_sweep_can_trace_its_rate_and_give_it_a_schedule(factory):
    def named(learning_rate):
        return factory(learning_rate)

    def step(rate):
        # Polyak's cap takes no schedule. As a factory it has no `learning_rate` to be given one.
        schedule = None if factory is optax.polyak_sgd else optax.linear_schedule(1.0, 0.0, 9)
        methods = MethodFactory(SAMPLER, sj.estimators.minibatch(), schedule, named)
        method = methods.method(PROBLEM, {"learning_rate": rate})
        before = method.init(KEY)
        chex.assert_trees_all_equal_shapes_and_dtypes(before, method.step(before)[0])

    jax.eval_shape(step, np.float32(RATE))


def swept(**settings):
    result = sj.sweep(PROBLEM, sampler=SAMPLER, seeds=[3], steps=STEPS, records=1, **settings)
    params = sj.restore_params(PROBLEM, result["params"].squeeze())
    assert float(result["loss"].squeeze()[-1]) == pytest.approx(
        float(loss(params, (X, Y))), rel=1e-5
    )
    return params, result["gradient_evaluations"].squeeze()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "contrib.schedule_free_adamw, chained",
        "lookahead, chained",
        "contrib.sam, opaque",
        "contrib.sophia",
        "contrib.dpsgd",
    ],
)
def test_a_sweep_scores_and_returns_the_plain_loops_parameters(name):
    factory, protocol = CASES[name]
    params, work = swept(optimizer=lambda learning_rate: factory(learning_rate), learning_rate=RATE)
    start = method_of(factory(RATE)).init(KEY).optimizer_state
    expected, passes = plain_loop(factory(RATE), protocol, start)
    assert_close(params, {name: path[-1] for name, path in expected.items()})
    assert work == SIZE * sum(passes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "protocol"), [(optax.adadelta, ""), (optax.polyak_sgd, "value")]
)
def test_a_sweep_runs_an_optimizer_with_no_rate_as_optax_does(factory, protocol):
    expected, _ = plain_loop(factory(), protocol)
    assert_close(swept(optimizer=factory)[0], {name: path[-1] for name, path in expected.items()})


def test_a_sweep_refuses_dpsgd_on_padded_batches():
    padded = sj.samplers.independent(N, SIZE)
    with pytest.raises(ValueError, match="pads its batches"):
        sj.sweep(PROBLEM, optimizer=dpsgd(RATE), sampler=padded, seeds=1, steps=1)


@pytest.mark.parametrize(
    ("factory", "point", "protocol"),
    [
        (optax.rprop, {"learning_rate": RATE}, ""),
        (optax.sm3, {"learning_rate": RATE}, ""),
        (optax.polyak_sgd, {}, "value"),
    ],
)
def test_a_schedule_scales_the_updates_of_an_optimizer_that_takes_none(factory, point, protocol):
    schedule = optax.cosine_decay_schedule(1.0, STEPS)
    method = MethodFactory(SAMPLER, sj.estimators.minibatch(), schedule, factory)
    expected = optax.chain(factory(**point), optax.scale_by_schedule(schedule))
    assert_close(run(method.method(PROBLEM, point))[0], plain_loop(expected, protocol)[0])


def test_a_schedule_is_refused_where_scaled_updates_would_be_wrong():
    def factory(learning_rate):
        return optax.lookahead(optax.rprop(learning_rate), 3, 0.5)

    methods = MethodFactory(SAMPLER, sj.estimators.minibatch(), lambda step: 0.5, factory)
    with pytest.raises(ValueError, match="takes no schedule"):
        methods.method(PROBLEM, {"learning_rate": RATE}).init(KEY)


def test_schedule_free_is_scored_at_its_average_inside_any_wrapper():
    free = contrib.schedule_free_sgd(RATE)
    expected, _ = plain_loop(free, "average")
    for wrapped in (
        optax.flatten(free),
        optax.partition({"one": free, "two": free}, {"b": "one", "w": "two"}),
        optax.inject_hyperparams(contrib.schedule_free_sgd)(RATE),
    ):
        assert_close(run(method_of(wrapped))[0], expected)


def test_parameters_may_be_any_pytree():
    @sj.pytree
    class Line:
        slope: jax.Array

    problem = sj.problems.from_function(lambda line: line.slope**2, Line(1.0))
    scored, *_ = run(method_of(optax.sgd(0.25), problem, sj.samplers.full(1)))
    np.testing.assert_allclose(scored.slope, 0.5 ** np.arange(1, STEPS + 1))


def test_lookahead_starts_without_a_warning(caplog):
    method_of(lookahead(RATE)).init(KEY)
    assert not caplog.records


def batch_normed(params, state, batch, key, train):
    centred = batch[0] - batch[0].mean(axis=0) if train else batch[0]
    return jax.vmap(example_loss, (None, 0))(params, (centred, batch[1])), state


@pytest.mark.parametrize(
    ("problem", "sampler"),
    [
        (sj.problems.from_model(batch_normed, (X, Y), (START, None)), SAMPLER),
        (
            sj.problems.ridge(X, Y[:, 0]),
            sj.samplers.replacement(N, SIZE, importance=np.arange(N) + 1),
        ),
    ],
    ids=["batch statistics", "unequal weights"],
)
def test_dpsgd_without_clipping_or_noise_is_sgd(problem, sampler):
    private = method_of(contrib.dpsgd(RATE, 1e9, 0.0, key=0), problem, sampler)
    assert_close(run(private)[0], run(method_of(optax.sgd(RATE), problem, sampler))[0])


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (optax.stateless_with_tree_map(lambda g, _: -g.mean(0)), {}, r"shape \[\(\), \(2,\)\]"),
        (optax.stateless_with_tree_map(lambda g, _: -g[None]), {}, r"shape \[\(1, 2\)"),
        (dpsgd(RATE), {"estimator": sj.estimators.saga}, "minibatch estimator"),
        (dpsgd(RATE), {"sampler": sj.samplers.independent(N, SIZE)}, "pads its batches"),
        (optax.masked(dpsgd(RATE), {"b": False, "w": True}), {}, "cover all the parameters"),
        (optax.chain(optax.add_decayed_weights(0.1), lookahead(RATE)), {}, "put weight decay"),
        (optax.lookahead(contrib.momo(), 3, 0.5), {}, "nothing inside it is given the loss"),
        (optax.chain(sam(RATE), contrib.reduce_on_plateau()), {}, "sam cannot be combined"),
    ],
)
def test_what_no_loop_could_run_is_refused(optimizer, options, message):
    with pytest.raises(ValueError, match=message):
        method = method_of(optimizer, **options)
        jax.eval_shape(lambda: method.step(method.init(KEY)))


@pytest.mark.slow
@pytest.mark.parametrize("make_key", [jax.random.PRNGKey, jax.random.key])
def test_a_rules_key_differs_by_seed(make_key):
    def update(grad, key, params=None):
        return optax.tree.random_like(key, grad), key

    method = method_of(optax.GradientTransformation(lambda _: make_key(0), update))
    first, second, again = (run(method, jax.random.key(seed))[0]["w"] for seed in (0, 1, 0))
    assert np.all(first != second) and np.all(first == again)


def test_the_usual_rules_leave_the_objective_alone_and_gain_no_operations():
    method = method_of(optax.adam(RATE))
    state = method.init(KEY)._replace(key=None)

    def applied(grad, state):
        return method.apply(state, sj.estimators.Estimate(0.0, grad, None, None))

    def plain(grad, state):
        updates, after = method.optimizer.update(grad, state.optimizer_state, state.params)
        return optax.apply_updates(state.params, updates), after, state.step + 1

    ours, theirs = (jax.make_jaxpr(step)(START, state).eqns for step in (applied, plain))
    assert [x.primitive for x in ours] == [x.primitive for x in theirs]


def accumulating(learning_rate):
    return optax.MultiSteps(optax.sgd(learning_rate), 4)


def falling(steps):
    return optax.linear_schedule(1.0, 0.0, steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "period"), [(accumulating, 4), (sj.optim.by_name("optax.contrib.sam"), 2)]
)
def test_a_schedule_ends_with_the_run_though_the_rule_skips_steps(factory, period):
    slope = sj.problems.from_function(lambda w: -w[0], [0.0])
    runs = dict(optimizer=factory, seeds=1, steps=40, records=40, metrics={"w": lambda w: w[0]})
    result = sj.sweep(slope, learning_rate=1.0, schedule=falling, **runs)
    rates = np.diff(result["w"].values.ravel())[period - 1 :: period]
    np.testing.assert_allclose(rates[1:], 1 - np.arange(40)[period - 1 :: period][1:] / 40, 1e-4)
    # A schedule that is given as the learning rate counts the rule's updates, as in Optax.
    result = sj.sweep(slope, learning_rate=falling(40), **runs)
    rates = np.diff(result["w"].values.ravel())[period - 1 :: period]
    np.testing.assert_allclose(rates, 1 - np.arange(40 // period) / 40, rtol=1e-4)


def test_a_schedule_scales_a_rule_that_multiplies_by_its_rate():
    def by_hand(learning_rate):
        return optax.stateless(lambda gradient, _: -learning_rate * gradient)

    slope = sj.problems.from_function(lambda w: -w[0], [0.0])
    runs = dict(learning_rate=2.0, schedule=falling, seeds=1, steps=40)
    result = sj.sweep(slope, optimizer=by_hand, **runs)
    np.testing.assert_allclose(result["params"], 2 * np.sum(1 - np.arange(40) / 40), rtol=1e-5)


def test_a_pair_of_counters_is_not_taken_for_a_random_key():
    def update(gradient, counts, params):
        return -gradient / (counts + 1), counts + 1

    counting = optax.GradientTransformation(lambda w: jnp.zeros(2, jnp.uint32), update)
    slope = sj.problems.from_function(lambda w: -w.sum(), [0.0, 0.0])
    result = sj.sweep(slope, optimizer=counting, seeds=2, steps=3)
    np.testing.assert_allclose(result["params"], 1 + 1 / 2 + 1 / 3, rtol=1e-6)
