"""A plain Optax training loop, and a small objective to run it on."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

_random = np.random.default_rng(0)
A, TARGET = _random.normal(size=(8, 4)), _random.normal(size=8)
START = _random.normal(size=4)


def as_tree(vector):
    return {"bias": vector[0], "layer": (vector[1:].reshape(3, 1),)}


def as_vector(tree):
    return jnp.concatenate([tree["bias"][None], tree["layer"][0][:, 0]])


def loss(tree):
    """Smooth, strictly convex and not quadratic, with a minimum above zero."""
    w = as_vector(tree)
    residual = jnp.asarray(A, w.dtype) @ w - jnp.asarray(TARGET, w.dtype)
    return jnp.mean(jnp.sqrt(1 + residual**2)) + w @ w / 4


def numpy_derivatives(w):
    """The value, gradient and Hessian of `loss`, worked out by hand."""
    residual = A @ w - TARGET
    root = np.sqrt(1 + residual**2)
    hessian = A.T @ (A / root[:, None] ** 3) / len(A) + np.eye(len(w)) / 2
    return root.mean() + w @ w / 4, A.T @ (residual / root) / len(A) + w / 2, hessian


def train(optimizer, fn, params, steps, **extras):
    """The parameters and the states after each step."""

    def step(carry, _):
        params, state = carry
        value, grad = jax.value_and_grad(fn)(params)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=fn, **extras
        )
        carry = optax.apply_updates(params, updates), state
        return carry, carry

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[1]
