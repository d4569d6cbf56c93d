"""Rules that step along the gradient `g`, with no curvature and no line search."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sgdjax._arguments import is_traced
from sgdjax._pytree import PyTree
from sgdjax.optim._rules import (
    Rule,
    check_decay,
    check_finite,
    check_positive,
    check_rate,
    in_float32,
    rate_at,
    rule,
)


def sgd(learning_rate: optax.ScalarOrSchedule) -> Rule:
    """Stochastic gradient descent (Robbins and Monro, 1951): `w -= learning_rate * g`.

    With the full sampler it is gradient descent. On a problem with `l1`, `sj.method` and sweeps
    follow each update by soft thresholding.

    Example:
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

    Example:
        >>> optimizer = momentum(1.0, rho=0.5)
        >>> _, state = optimizer.update(jnp.array(1.0), optimizer.init(jnp.array(0.0)))
        >>> float(optimizer.update(jnp.array(1.0), state)[0])
        -1.5
    """
    check_decay(rho=rho)
    return rule(_descend(learning_rate), optax.trace(rho, nesterov=nesterov))


def adagrad(learning_rate: optax.ScalarOrSchedule, eps: ArrayLike = 1e-7) -> Rule:
    """AdaGrad (Duchi et al., 2011): `s += g * g; w -= learning_rate * g / (sqrt(s) + eps)`.

    Example:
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

    return rule(in_float32(optax.GradientTransformation(init, update)), _descend(learning_rate))


def rmsprop(
    learning_rate: optax.ScalarOrSchedule, decay: ArrayLike = 0.9, eps: ArrayLike = 1e-7
) -> Rule:
    """RMSProp (Tieleman and Hinton, 2012): AdaGrad's step, with a running mean for the sum.

        s = decay * s + (1 - decay) * g * g;  w -= learning_rate * g / (sqrt(s) + eps)

    Example:
        >>> optimizer = rmsprop(1.0, decay=0.75)
        >>> round(float(optimizer.update(jnp.array(3.0), optimizer.init(jnp.array(0.0)))[0]), 4)
        -2.0
    """
    check_decay(decay=decay)
    check_positive(eps=eps)
    return rule(
        in_float32(optax.scale_by_rms(decay, eps, eps_in_sqrt=False)), _descend(learning_rate)
    )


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

    Example:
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
    scaling = optax.GradientTransformation(corrected.init, update)
    return rule(in_float32(scaling), _descend(learning_rate))


def _descend(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    check_rate(learning_rate)
    return optax.scale_by_learning_rate(learning_rate)


def _over_root(numerators: PyTree, squares: PyTree, eps: ArrayLike) -> PyTree:
    def divide(numerator: jax.Array, square: jax.Array) -> jax.Array:
        smallest = jnp.finfo(square.dtype).tiny
        if not is_traced(eps) and float(eps) < float(smallest):  # type: ignore[arg-type]
            raise ValueError(
                f"eps={eps} rounds to 0 in {square.dtype}. Use {smallest:.2g} or more."
            )
        return numerator / (jnp.sqrt(square) + eps)

    return jax.tree.map(divide, numerators, squares)


class PolyakState(NamedTuple):
    """The steps taken, which a schedule needs."""

    steps: jax.Array


def polyak(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    c: ArrayLike = 0.5,
    lower_bound: ArrayLike | None = None,
) -> Rule:
    """The stochastic Polyak step (Loizou et al., 2021). It needs the extra argument `value`.

        w -= min(max(value - lower_bound, 0) / (c * |g|^2), learning_rate) * g

    Args:
        learning_rate: The cap on the step size.
        c: At least 1/2 for the guarantees on convex problems.
        lower_bound: A number that no batch's loss falls below. None uses 0 wherever the loss is
            positive. Where the loss is zero or negative, the step size is then the cap.

    Example:
        >>> optimizer, w = polyak(10.0), jnp.array(3.0)
        >>> updates, _ = optimizer.update(2 * w, optimizer.init(w), value=w**2)
        >>> float(w + updates)
        0.0
    """
    check_rate(learning_rate)
    check_positive(c=c)
    if lower_bound is not None:
        check_finite(lower_bound=lower_bound)

    def init(params: PyTree) -> PolyakState:
        return PolyakState(jnp.zeros((), jnp.int32))

    def update(
        gradient: PyTree, state: PolyakState, params: PyTree = None, **extras: Any
    ) -> tuple[PyTree, PolyakState]:
        if "value" not in extras:
            raise ValueError("polyak needs the loss. Call update(grad, state, params, value=loss).")
        value = extras["value"]
        if lower_bound is None:
            gap = jnp.where(value > 0, value, jnp.inf)
        else:
            gap = jnp.maximum(value - lower_bound, 0)
        slope = c * optax.tree.norm(gradient, squared=True)
        step_size = jnp.minimum(
            gap / jnp.where(slope > 0, slope, 1), rate_at(learning_rate, state.steps)
        )
        updates = optax.tree.scale(-step_size, gradient)
        return updates, PolyakState(optax.safe_increment(state.steps))

    return rule(in_float32(Rule(init, update)))
