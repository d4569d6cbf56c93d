"""Rules that need only the gradient `g`, and treat each coordinate on its own."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sgdjax._pytree import PyTree
from sgdjax.optim._assembly import Rule, rule
from sgdjax.optim._settings import check_decay, check_positive, check_rate


def sgd(learning_rate: optax.ScalarOrSchedule) -> Rule:
    """Stochastic gradient descent: `w -= learning_rate * g`.

    With the full sampler it is gradient descent.

    >>> optimizer = sgd(0.25)
    >>> w = jnp.array([1.0, -2.0])
    >>> updates, state = optimizer.update(2 * w, optimizer.init(w))
    >>> optax.apply_updates(w, updates).tolist()
    [0.5, -1.0]
    """
    return rule(_descend(learning_rate))


def momentum(
    learning_rate: optax.ScalarOrSchedule, rho: ArrayLike = 0.9, *, nesterov: bool = False
) -> Rule:
    """The heavy ball (Polyak, 1964): `v = rho * v - learning_rate * g; w += v`.

    Args:
        learning_rate: Scales the gradient as it enters the velocity.
        rho: The share of the velocity that a step keeps.
        nesterov: Look ahead, by `w += rho * v - learning_rate * g` with the new `v`.

    >>> optimizer = momentum(1.0, rho=0.5)
    >>> _, state = optimizer.update(jnp.array(1.0), optimizer.init(jnp.array(0.0)))
    >>> float(optimizer.update(jnp.array(1.0), state)[0])
    -1.5
    """
    check_decay(rho=rho)
    return rule(_descend(learning_rate), optax.trace(rho, nesterov=nesterov))


def adagrad(learning_rate: optax.ScalarOrSchedule, eps: ArrayLike = 1e-7) -> Rule:
    """AdaGrad (Duchi et al., 2011): `s += g * g; w -= learning_rate * g / (sqrt(s) + eps)`.

    >>> optimizer = adagrad(1.0)
    >>> _, state = optimizer.update(jnp.array(3.0), optimizer.init(jnp.array(0.0)))
    >>> round(float(optimizer.update(jnp.array(4.0), state)[0]), 4)
    -0.8
    """
    check_positive(eps=eps)

    def init(params: PyTree) -> optax.ScaleByRssState:
        return optax.ScaleByRssState(optax.tree.zeros_like(params))

    def update(
        gradient: PyTree, state: optax.ScaleByRssState, params: PyTree = None
    ) -> tuple[PyTree, optax.ScaleByRssState]:
        squares = jax.tree.map(lambda s, g: s + (g * g.conj()).real, state.sum_of_squares, gradient)
        return _over_root(gradient, squares, eps), optax.ScaleByRssState(squares)

    return rule(optax.GradientTransformation(init, update), _descend(learning_rate))


def rmsprop(
    learning_rate: optax.ScalarOrSchedule, decay: ArrayLike = 0.9, eps: ArrayLike = 1e-7
) -> Rule:
    """RMSProp: AdaGrad's step, with `s = decay * s + (1 - decay) * g * g`.

    >>> optimizer = rmsprop(1.0, decay=0.75)
    >>> round(float(optimizer.update(jnp.array(3.0), optimizer.init(jnp.array(0.0)))[0]), 4)
    -2.0
    """
    check_decay(decay=decay)
    check_positive(eps=eps)
    return rule(optax.scale_by_rms(decay, eps, eps_in_sqrt=False), _descend(learning_rate))


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-7,
    *,
    bias_correction: bool = True,
) -> Rule:
    """Adam (Kingma and Ba, 2015): `w -= learning_rate * m / (sqrt(s) + eps)`.

    Args:
        learning_rate: About the most that a coordinate moves in a step.
        b1: The decay in `m = b1 * m + (1 - b1) * g`.
        b2: The decay in `s = b2 * s + (1 - b2) * g * g`.
        eps: Keeps the division finite.
        bias_correction: At step t, divide `m` by `1 - b1**t` and `s` by `1 - b2**t`. Both start
            at zero, so early steps are several times too long without it.

    >>> optimizer = adam(0.1)
    >>> round(float(optimizer.update(jnp.array(50.0), optimizer.init(jnp.array(0.0)))[0]), 4)
    -0.1
    """
    check_decay(b1=b1, b2=b2)
    check_positive(eps=eps)
    corrected = optax.scale_by_adam(b1, b2, eps)

    def uncorrected(
        gradient: PyTree, state: optax.ScaleByAdamState, params: PyTree = None
    ) -> tuple[PyTree, optax.ScaleByAdamState]:
        _, state = corrected.update(gradient, state)
        return _over_root(state.mu, state.nu, eps), state

    update = corrected.update if bias_correction else uncorrected
    return rule(optax.GradientTransformation(corrected.init, update), _descend(learning_rate))


def _descend(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    check_rate(learning_rate)
    return optax.scale_by_learning_rate(learning_rate)


def _over_root(numerators: PyTree, squares: PyTree, eps: ArrayLike) -> PyTree:
    return jax.tree.map(lambda m, s: m / (jnp.sqrt(s) + eps), numerators, squares)
