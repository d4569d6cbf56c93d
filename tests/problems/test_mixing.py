"""What a trace says of mixing, against what changing the rest of a batch really does."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgdjax as sj
from sgdjax._traces import mixing
from sgdjax._traces.jaxprs import depends_on

X = np.random.default_rng(0).normal(size=(12, 6, 4)).astype(np.float32)
Y = np.arange(12) % 3

APART = {
    "dense": lambda x: nn.gelu(nn.Dense(3)(x)),
    "convolution": lambda x: nn.max_pool(nn.relu(nn.Conv(2, (3,))(x)), (2,)),
    "norms": lambda x: nn.GroupNorm(2)(nn.LayerNorm()(x)),
    "attention": lambda x: nn.MultiHeadDotProductAttention(2)(x)[:, -1],
    "recurrent": lambda x: nn.RNN(nn.GRUCell(3))(x[:, ::-1]),
    "embedding": lambda x: nn.Embed(2, 3)((x > 0).astype(int)),
    "lookup in the row": lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), axis=1),
    "chosen columns": lambda x: x[:, np.array([3, 0])],
    "merged axes": lambda x: nn.Dense(2)(x.reshape(-1, 4)).reshape(len(x), -1),
}
MIXING = {
    "batch statistics": lambda x: nn.BatchNorm(use_running_average=False)(x),
    "attention over the batch": lambda x: nn.MultiHeadDotProductAttention(2)(x[:, 0]),
    "convolution over the batch": lambda x: nn.Conv(2, (3,))(x[:, 0]),
    "pooling over the batch": lambda x: nn.avg_pool(x[:, 0], (3,), padding="SAME"),
    "recurrence over the batch": lambda x: nn.RNN(nn.GRUCell(3), time_major=True)(x),
    "reshape for a transpose": lambda x: x.T.reshape(len(x), -1),
    "roll": lambda x: jnp.roll(x, 1, axis=0),
    "shift": lambda x: jax.lax.pad(x, 0.0, [(-1, 1, 0), (0, 0, 0), (0, 0, 0)]),
    "reversal": lambda x: x[::-1],
    "permutation": lambda x: x[np.arange(len(x))[::-1]],
    "running sum": lambda x: jnp.cumsum(x, axis=0),
    "sort": lambda x: jnp.sort(x, axis=0),
}


def network_with(layer):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(layer(x).reshape(len(x), -1))

    return Model()


@pytest.mark.parametrize("name", [*APART, *MIXING])
def test_the_trace_tells_whether_other_examples_matter(name):
    model = network_with((APART | MIXING)[name])
    variables = jax.jit(model.init)(jax.random.key(0), X)
    outputs = jax.jit(lambda X: model.apply(variables, X, mutable=True)[0])
    changed = np.where(np.arange(12)[:, None, None] == 5, X, 1 - X)
    jaxpr = jax.make_jaxpr(outputs)(np.zeros((mixing.ROWS, 6, 4)))
    assert mixing.mixes_examples(jaxpr) == (name in MIXING)
    assert np.allclose(outputs(X)[5], outputs(changed)[5]) == (name in APART)


def test_dropout_belongs_to_the_whole_batch():
    model = network_with(lambda x: nn.Dropout(0.5, deterministic=False)(x))
    assert sj.problems.from_module(model, X, Y).mixes_examples


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_dependence_is_followed_through_calls(wrap):
    def function(x):
        return wrap(lambda x, y: (jax.lax.stop_gradient(x), jax.nn.relu(y), x * y))(x, jnp.ones(2))

    assert depends_on(function, 1.0) == [True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "part",
    [{"estimator": sj.estimators.saga}, {"sampler": sj.samplers.independent}],
    ids=["saga", "padded"],
)
def test_a_dense_layer_runs_like_the_linear_model(part):
    rows, runs = X.reshape(12, -1), dict(batch_size=3, learning_rate=0.1, seeds=2, steps=6)
    layer = nn.Dense(3, use_bias=False, kernel_init=nn.initializers.zeros)
    as_module, as_linear = (
        sj.sweep(problem, **part, **runs, records=3, metrics="loss")["loss"]
        for problem in (sj.problems.from_module(layer, rows, Y), sj.problems.softmax(rows, Y, l2=0))
    )
    np.testing.assert_allclose(as_module, as_linear, rtol=1e-4)
