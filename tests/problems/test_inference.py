"""A model is scored in inference mode, or refused; and each row has its own draw."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax.problems import from_model, from_module, inference
from tests.support.loops import flax_nnx

X = np.random.default_rng(0).normal(1, 2, size=(40, 4)).astype(np.float32)
Y = X[:, :3].argmax(axis=1).astype(np.int32)
KEY = jax.random.key(0)
AT_START = dict(batch_size=1, learning_rate=1e-9, seeds=1, steps=1, records=1, dtype="float32")
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def layers(x, train):
    x = nn.BatchNorm(not train, epsilon=0)(x)
    return nn.Dense(3, name="head")(nn.Dropout(0.5, deterministic=not train)(x))


class IsTrain(nn.Module):
    @nn.compact
    def __call__(self, x, is_train=False):
        return layers(x, is_train)


class Fitting(nn.Module):
    @nn.compact
    def __call__(self, x, fitting=True):
        return layers(x, fitting)


class Compiled(nn.Module):
    @nn.jit
    @nn.compact
    def __call__(self, x):
        return layers(x, True)


SEQUENTIAL = nn.Sequential(
    [nn.BatchNorm(False, epsilon=0), nn.Dropout(0.5, deterministic=False), nn.Dense(3)]
)


@pytest.mark.slow
@pytest.mark.parametrize("module", [IsTrain(), Fitting(), Compiled(), SEQUENTIAL])
def test_linen_layers_are_switched_however_they_were_set(module):
    problem = from_module(module, X, Y)
    params, state = problem.initial(KEY)
    *_, bias, kernel = jax.tree.leaves(params)
    # New statistics are 0 and 1, so in inference only the dense layer acts.
    np.testing.assert_allclose(
        problem.loss(params), cross_entropy(X @ kernel + bias, Y).mean(), 1e-5
    )
    (first, after), (second, _) = (
        problem.losses(params, state, (X, Y), key, True) for key in jax.random.split(KEY)
    )
    assert not np.allclose(first, second)
    np.testing.assert_allclose(jax.tree.leaves(after)[0], 0.01 * X.mean(axis=0), 1e-4)


def linen(layer):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            # A last layer of zeros hides what comes before it, until it is trained.
            return nn.Dense(3, kernel_init=nn.initializers.zeros)(layer(self, x))

    return Model()


def nnx_module(layer):
    nnx = flax_nnx()

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.dropout, self.norm = nnx.Dropout(0.1, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            self.head = nnx.Linear(4, 3, rngs=rngs)

        def __call__(self, x):
            return self.head(layer(self, x))

    return Model


def equinox(layer):
    class Model(eqx.Module):
        head: eqx.nn.Linear

        def __call__(self, x, key):
            return self.head(layer(x, key))

    return Model(eqx.nn.Linear(4, 3, key=KEY))


class Dormant(nn.Module):
    @nn.compact
    def __call__(self, x, fitting=False):
        return layers(x, fitting)


class Phased(nn.Module):
    @nn.compact
    def __call__(self, x, phase):
        return layers(x, phase == "train")


class ByField(nn.Module):
    is_test: bool = True

    @nn.jit
    @nn.compact
    def __call__(self, x):
        return layers(x, not self.is_test)


class ByKeywords(nn.Module):
    @nn.compact
    def __call__(self, x, **options):
        return layers(x, options.get("train", False))


class OffByDefault(eqx.Module):
    head: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __call__(self, x, key, mode="eval"):
        return self.head(self.dropout(x, key=key, inference=mode == "eval"))


def dropped(x, key, rate=0.1):
    return x * jax.random.bernoulli(key, 1 - rate, x.shape)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: linen(lambda m, x: dropped(x, m.make_rng())), "on random numbers. .*`train`"),
        (lambda: linen(lambda m, x: dropped(x, KEY, 0.5)), "stored or fixed key"),
        (lambda: linen(lambda m, x: x - x.mean(axis=0)), "the other examples"),
        (lambda: nnx_module(lambda m, x: m.dropout(x, deterministic=False)), "stored or fixed"),
        (lambda: nnx_module(lambda m, x: m.norm(x, use_running_average=False)), "other examples"),
        (lambda: equinox(dropped), "on random numbers"),
        (Dormant, "fitting=True turns on.*name it `train`"),
        (ByField, "trained without .* params.BatchNorm_0"),
        (ByField, "trained without"),  # Again, now that `nn.jit` has a trace.
        (ByKeywords, "trained without .* params.BatchNorm_0"),
        (lambda: linen(lambda m, x: nn.Dropout(0.5)(x, not m.has_rng("dropout"))), "Dropout_0"),
        (lambda: OffByDefault(eqx.nn.Linear(4, 3, key=KEY), eqx.nn.Dropout()), "of dropout"),
        (lambda: nnx_module(lambda m, x: m.dropout(m.norm(x), deterministic=True)), "of dropout"),
        (Phased, "'phase'.*name it `train`"),
    ],
)
def test_a_module_whose_mode_cannot_be_set_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        from_module(make(), X, Y)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        lambda m, x: jnp.cumsum(jnp.sort(x), axis=1)[:, np.array([3, 0])],
        lambda m, x: jnp.cos(x @ jax.random.normal(KEY, (4, 8))),
        lambda m, x: dropped(x, m.make_rng(), rate=0.0),
        lambda m, x: jax.lax.map(jnp.tanh, x.astype(jnp.bfloat16)),
    ],
    ids=["unusual operations", "fixed random features", "a rate of 0", "a loop over rows"],
)
def test_doubt_alone_refuses_nothing(layer):
    problem = from_module(linen(layer), X, Y)
    assert problem.loss(*problem.initial(KEY)) == pytest.approx(np.log(3))


def test_a_layer_may_stay_off_if_it_is_frozen_or_the_module_knows_its_mode():
    class Knowing(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return layers(x, False)

    pretrained = linen(lambda m, x: nn.BatchNorm(True)(x))
    for module, frozen in (Knowing(), ()), (pretrained, "BatchNorm_0"):
        problem = from_module(module, X, Y, frozen=frozen)
        start = problem.initial(KEY)
        in_training, _ = problem.losses(*start, (X, Y), KEY, True)
        np.testing.assert_allclose(in_training.mean(), problem.loss(*start), 1e-5)


@pytest.mark.parametrize("always_writes", [False, True])
def test_state_is_mutable_in_inference_only_for_a_module_that_needs_it(always_writes):
    class Centred(nn.Module):
        @nn.compact
        def __call__(self, x):
            mean = self.variable("batch_stats", "mean", jnp.zeros, 4)
            old = mean.value
            if not self.is_initializing() and (
                always_writes or self.is_mutable_collection("batch_stats")
            ):
                mean.value = x.mean(axis=0)
            return nn.Dense(3)(x - (old if always_writes else mean.value))

    problem = from_module(Centred(), X, Y)
    params, state = problem.initial(KEY)
    bias, kernel = jax.tree.leaves(params)
    np.testing.assert_allclose(
        problem.loss(params), cross_entropy(X @ kernel + bias, Y).mean(), 1e-5
    )
    (mean,) = jax.tree.leaves(problem.losses(params, state, (X, Y), KEY, True)[1])
    np.testing.assert_allclose(mean, X.mean(axis=0), 1e-5)


def test_an_ordinary_model_is_cleared_by_its_trace_alone(monkeypatch):
    def loss(variables, stats, batch, key, train):
        logits, new = IsTrain().apply(
            variables | stats, batch[0], train, rngs=key, mutable=[*stats]
        )
        return cross_entropy(logits, batch[1]), new

    variables = IsTrain().init(KEY, X)
    monkeypatch.setattr(inference, "observed", lambda *_: pytest.fail("The model was compiled."))
    from_module(IsTrain(), X, Y)
    from_module(equinox(lambda x, key: x), X, Y)
    from_model(loss, (X, Y), ({"params": variables.pop("params")}, variables))


@pytest.mark.slow
@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_from_model_gets_its_modules_in_inference_mode(library):
    if library == "nnx":
        nnx = flax_nnx()
        head = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), head)
    else:
        head = eqx.nn.Linear(4, 3, key=KEY)
        model = eqx.nn.Sequential([eqx.nn.Dropout(0.5), head])

    def logits(model, x, key=KEY):
        return model(x) if library == "nnx" else jax.vmap(lambda x: model(x, key=key))(x)

    problem = from_model(
        lambda model, _, batch, key, train: (
            cross_entropy(logits(model, batch[0], key), batch[1]),
            _,
        ),
        (X, Y),
        (model, None),
        accuracy=lambda model, _, batch: logits(model, batch[0]).argmax(-1) == batch[1],
    )
    run = sj.sweep(problem, metrics=["loss", "accuracy"], **AT_START).isel(seed=0, record=0)
    expected = jax.vmap(head)(X)
    np.testing.assert_allclose(run["loss"], cross_entropy(expected, Y).mean(), 1e-5)
    np.testing.assert_allclose(run["accuracy"], np.mean(expected.argmax(-1) == Y), 1e-5)


def from_stored_key(w, key, x, *_):
    key, now = jax.random.split(key)
    return (w - x[:, 0] + jax.random.normal(now)) ** 2, key


def with_attention_dropout(w, state, x, key, train):
    attention = nn.MultiHeadAttention(1, dropout_rate=0.5)
    variables = attention.init(key, x[..., None], deterministic=True)
    outputs = attention.apply(variables, x[..., None], deterministic=False, rngs=key)
    return w * outputs[:, 0, 0], state


def with_linen_dropout(w, state, x, key, train):
    return nn.Dropout(0.5, deterministic=False).apply({}, w * x[:, 0], rngs=key), state


@pytest.mark.parametrize(
    ("loss", "accuracy", "message"),
    [
        (
            lambda w, s, x, key, _: (w * dropped(x - x.mean(0), key)[:, 0], s),
            None,
            "other examples",
        ),
        (with_linen_dropout, None, "deterministic=not train"),
        (with_attention_dropout, None, "deterministic=not train"),
        (from_stored_key, None, "stored or fixed key.*from its `key`"),
        (lambda w, s, x, *_: (w * x[:, 0], s), lambda w, s, x: x[:, 0] > x.mean(), "accuracy dep"),
    ],
)
def test_a_loss_or_accuracy_that_stays_in_training_mode_is_refused(loss, accuracy, message):
    with pytest.raises(ValueError, match=message):
        from_model(loss, X, (1.0, KEY), accuracy=accuracy)


@pytest.mark.slow
def test_each_row_has_its_own_draw_though_the_loss_takes_one_for_its_batch():
    def loss(w, state, x, key, train):
        return (w - x - jax.random.normal(key)) ** 2, state

    # At w = 0.5 the mean loss is 1.25, with a standard error of 0.009. Gradients are N(1, 4).
    problem = from_model(loss, np.zeros(40_000), (0.5, None))
    test = problem.held_out(np.full(40_000, 1e-9))
    metrics = ["loss", "test_loss", "gradient_norm", "noise_scale"]
    run = sj.sweep(problem, test=test, metrics=metrics, **AT_START).isel(seed=0, record=0)
    np.testing.assert_allclose([run[name] for name in metrics[:3]], [1.25, 1.25, 1], atol=0.03)
    assert abs(run["loss"] - run["test_loss"]) > 1e-4
    assert run["noise_scale"] == pytest.approx(4, rel=0.06)
    assert sj.diagnostics.noise_scale(problem).value == pytest.approx(4, rel=0.03)
    # The draws belong to the rows, however those are cut into chunks.
    np.testing.assert_allclose(problem.loss(0.5), run["loss"], 1e-5)


@pytest.mark.slow
def test_dropout_that_acts_only_while_a_model_is_made_is_no_fault():
    def init(key):
        return {"w": 1.0, "name": "constant", **IsTrain().init(key, X, True)}, None

    problem = from_model(
        lambda m, s, x, key, _: (m["w"] * dropped(x, key, 0.5), s), np.ones(9_000), init
    )
    assert problem.loss(*problem.initial(KEY)) == pytest.approx(0.5, abs=0.02)


def over_the_batchs_mask(w, state, x, key, train):
    mask = jax.random.bernoulli(key, 0.15, x.shape)
    return (mask * (w - x) ** 2).sum(axis=1) / mask.sum(axis=1).mean(), state


def squeezed(w, state, x, key, train):
    noisy = (x[:, :1] + jax.random.normal(key, (len(x), 1))).squeeze()
    return optax.l2_loss(w + noisy, x[:, 0]), state


@pytest.mark.slow
@pytest.mark.parametrize("loss", [over_the_batchs_mask, squeezed])
def test_a_loss_that_draws_and_needs_a_real_batch_gets_one(loss):
    # At w = 1 either has a mean of 1, with a standard error of 0.009 at most.
    problem = from_model(loss, np.zeros((20_001, 6)), (1.0, None))
    run = sj.sweep(problem, metrics=["loss", "noise_scale"], **AT_START | {"batch_size": 32})
    np.testing.assert_allclose([run["loss"][0, 0], problem.loss(1.0)], 1, atol=0.03)
    assert np.isfinite(run["noise_scale"]).all()


@pytest.mark.slow
def test_real_batches_do_not_share_their_draws():
    def loss(w, state, x, key, train):
        return w * jnp.sort(x) + jax.random.normal(key), state

    problem = from_model(loss, np.zeros(3200), (1.0, None))
    losses, _ = problem.losses(1.0, None, problem.examples, KEY, False)
    assert len(np.unique(losses)) == 100


def test_the_noise_of_a_loss_that_draws_and_takes_batch_statistics_is_measured_in_batches():
    def loss(w, state, x, key, train):
        centred = x - x.mean() if train else x
        return w * (centred**2 + jax.random.normal(key, x.shape)), state

    # In a batch each gradient is about N(1, 1). On its own it would be N(0, 1).
    problem = from_model(loss, np.tile([1.0, -1.0], 10_000), (1.0, None))
    assert sj.diagnostics.noise_scale(problem).value == pytest.approx(1, rel=0.15)
