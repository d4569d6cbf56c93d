"""One decoder, that of nanoGPT without biases, as users write it in plain JAX, Flax and Equinox."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp

VOCABULARY, DEVIATION = 65, 0.02
_normal = nn.initializers.normal(DEVIATION)


class Shape(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int


def plain_start(shape: Shape, key: jax.Array) -> dict[str, Any]:
    keys, width = iter(jax.random.split(key, 2 + 4 * shape.layers)), shape.width
    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}

    def layer() -> dict[str, jax.Array]:
        matrices = {x: _normal(next(keys), (i * width, o * width)) for x, (i, o) in sizes.items()}
        return matrices | {"first": jnp.ones(width), "second": jnp.ones(width)}

    return {
        "tokens": _normal(next(keys), (VOCABULARY, width)),
        "positions": _normal(next(keys), (shape.context, width)),
        "layers": [layer() for _ in range(shape.layers)],
        "last": jnp.ones(width),
    }


def plain(shape: Shape, params: dict[str, Any], tokens: jax.Array) -> jax.Array:
    """One example's logits."""
    x = params["tokens"][tokens] + params["positions"]
    for layer in params["layers"]:
        qkv = (jax.nn.standardize(x) * layer["first"]) @ layer["qkv"]
        q, k, v = qkv.reshape(len(x), 3, shape.heads, -1).swapaxes(0, 1)
        scores = jnp.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), scores, -jnp.inf))
        x += jnp.einsum("hqk,khd->qhd", weights, v).reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu((jax.nn.standardize(x) * layer["second"]) @ layer["up"]) @ layer["down"]
    return (jax.nn.standardize(x) * params["last"]) @ params["tokens"].T


class InFlax(nn.Module):
    shape: Shape

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        layers, heads, width, context = self.shape
        options: Any = {"use_bias": False, "kernel_init": _normal}
        norm = functools.partial(nn.LayerNorm, use_bias=False)
        embed = nn.Embed(VOCABULARY, width, embedding_init=_normal)
        x = embed(tokens) + self.param("positions", _normal, (context, width))
        for _ in range(layers):
            x += nn.SelfAttention(heads, **options)(norm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(width, **options)(nn.gelu(nn.Dense(4 * width, **options)(norm()(x))))
        return embed.attend(norm()(x))


class InEquinox(eqx.Module):
    tokens: jax.Array
    positions: jax.Array
    layers: list[Any]
    last: eqx.nn.LayerNorm

    def __init__(self, shape: Shape, key: jax.Array) -> None:
        width, keys = shape.width, iter(jax.random.split(key, 2 + 6 * shape.layers))
        norm = functools.partial(eqx.nn.LayerNorm, width, use_bias=False)

        def layer() -> Any:
            attention = eqx.nn.MultiheadAttention(shape.heads, width, key=key)
            up = eqx.nn.Linear(width, 4 * width, use_bias=False, key=key)
            down = eqx.nn.Linear(4 * width, width, use_bias=False, key=key)
            return jax.tree.map(redrawn, (norm(), attention, norm(), up, down))

        def redrawn(leaf: Any) -> Any:
            return _normal(next(keys), leaf.shape) if jnp.ndim(leaf) == 2 else leaf

        self.tokens = _normal(next(keys), (VOCABULARY, width))
        self.positions = _normal(next(keys), (shape.context, width))
        self.layers, self.last = [layer() for _ in range(shape.layers)], norm()

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens[tokens] + self.positions
        for first, attention, second, up, down in self.layers:
            h = jax.vmap(first)(x)
            x += attention(h, h, h, mask=jnp.tri(len(x), dtype=bool))
            x += jax.vmap(down)(jax.nn.gelu(jax.vmap(up)(jax.vmap(second)(x))))
        return jax.vmap(self.last)(x) @ self.tokens.T
