"""A multilayer perceptron and a convolutional network, in plain JAX."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._arguments import whole_number
from sgdjax._pytree import PyTree
from sgdjax.problems import inputs, labels
from sgdjax.problems.libraries import Network
from sgdjax.problems.modules import ModuleProblem, fitted, stored_inputs

Activation = Callable[[jax.Array], jax.Array]


def mlp(
    X: Any,
    y: Any,
    hidden: int | Sequence[int] = (64, 64),
    *,
    activation: Activation = jax.nn.relu,
    loss: str | None = None,
    l2: float = 0,
) -> ModuleProblem:
    """A multilayer perceptron: each layer is `activation(x @ weight + bias)`, and the last linear.

    The model is a list with a dict of `weight` and `bias` for each layer. Each seed draws its own
    weights, from a normal law of variance `2 / fan_in` (He et al., 2015), or `1 / fan_in` in the
    last layer. Biases start at zero.

    Args:
        X: An array with a row for each example, which is flattened.
        y: A label or a target for each example. The last layer is as wide as they need.
        hidden: The width of each hidden layer.
        activation: An elementwise function.
        loss: "softmax", "logistic" or "ridge". By default it is the choice of `loss_for`.
        l2: Adds `l2/2` times the sum of the squares of all parameters.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.mlp(np.eye(6), ["a", "b", "c"] * 2, hidden=4)
        >>> params, _ = problem.initial(jax.random.key(0))
        >>> [layer["weight"].shape for layer in params]
        [(6, 4), (4, 3)]
    """
    X = stored_inputs(X)
    layers = _Layers((X[0].size,), (), (), _sizes("hidden", hidden), (), activation)
    return _fitted("mlp", layers, X, y, loss, l2)


def cnn(
    X: Any,
    y: Any,
    channels: int | Sequence[int] = (16, 32),
    *,
    kernel_size: int | Sequence[int] = 3,
    hidden: int | Sequence[int] = (),
    activation: Activation = jax.nn.relu,
    loss: str | None = None,
    l2: float = 0,
) -> ModuleProblem:
    """A convolutional network: convolutions of stride 2 with "same" padding, and then an `mlp`.

    Args:
        X: Signals of shape (n, length), or images of shape (n, height, width) or
            (n, height, width, channels).
        y: A label or a target for each example.
        channels: The output channels of each convolution.
        kernel_size: The width of the kernels, or a width for each axis that they slide along. For
            signals of shape (n, length, channels), give one axis, as in `(3,)`.
        hidden: The width of each hidden layer after the convolutions.
        activation: An elementwise function.
        loss: As in `mlp`.
        l2: As in `mlp`.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.cnn(np.ones((6, 8, 8)), ["a", "b", "c"] * 2, channels=[4, 5])
        >>> params, _ = problem.initial(jax.random.key(0))
        >>> [layer["weight"].shape for layer in params]
        [(3, 3, 1, 4), (3, 3, 4, 5), (20, 3)]
    """
    X, kernel = stored_inputs(X), _sizes("kernel_size", kernel_size)
    if np.ndim(kernel_size) == 0:
        kernel *= 1 if X.ndim == 2 else 2
    if not kernel or X.ndim - len(kernel) not in (1, 2):
        raise ValueError(
            f"For a kernel of shape {kernel}, X must have an axis for the examples, one for each "
            f"axis of the kernel and perhaps one for channels, but has shape {X.shape}."
        )
    shape = (*X.shape[1:], 1)[: len(kernel) + 1]
    channels, hidden = _sizes("channels", channels), _sizes("hidden", hidden)
    return _fitted("cnn", _Layers(shape, kernel, channels, hidden, (), activation), X, y, loss, l2)


@dataclasses.dataclass(frozen=True)
class _Layers:
    """Convolutions, if any, and then dense layers. Calling it runs the network."""

    input_shape: tuple[int, ...]
    kernel: tuple[int, ...]
    channels: tuple[int, ...]
    hidden: tuple[int, ...]
    output_shape: tuple[int, ...]
    activation: Activation

    def init(self, key: jax.Array) -> PyTree:
        *space, width = self.input_shape
        shapes = []
        for channels in self.channels:
            shapes.append((*self.kernel, width, channels))
            space, width = [-(-length // 2) for length in space], channels
        width *= math.prod(space)
        for size in *self.hidden, math.prod(self.output_shape):
            shapes.append((width, size))
            width = size

        def layer(key: jax.Array, shape: tuple[int, ...], gain: int) -> dict[str, jax.Array]:
            # Drawn in float32, so that a seed starts at the same point with x64 on or off.
            draw = jax.random.normal(key, shape, jnp.float32)
            weight = draw * math.sqrt(gain / math.prod(shape[:-1]))
            return {"weight": weight, "bias": jnp.zeros(shape[-1])}

        gains = [2] * (len(shapes) - 1) + [1]
        return list(map(layer, jax.random.split(key, len(shapes)), shapes, gains))

    def __call__(
        self, params: PyTree, X: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        x, axes = X.astype(float).reshape(-1, *self.input_shape), "DHW"[-len(self.kernel) :]
        layout = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        for layer in params[: len(self.channels)]:
            x = jax.lax.conv_general_dilated(
                x, layer["weight"], (2,) * len(self.kernel), "SAME", dimension_numbers=layout
            )
            x = self.activation(x + layer["bias"])
        x = x.reshape(len(X), -1)
        for layer in params[len(self.channels) : -1]:
            x = self.activation(x @ layer["weight"] + layer["bias"])
        x = x @ params[-1]["weight"] + params[-1]["bias"]
        return x.reshape(-1, *self.output_shape), params


def _fitted(
    name: str, layers: _Layers, X: np.ndarray, y: Any, loss: str | None, l2: float
) -> ModuleProblem:
    inputs.require_function("activation", layers.activation)
    loss = labels.loss_name(y, loss)
    layers = dataclasses.replace(layers, output_shape=labels.output_shape(y, loss))
    return fitted(Network(name, layers.init, layers, takes_batches=False), X, y, loss, l2)


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    return tuple(whole_number(name, size) for size in ([sizes] if np.ndim(sizes) == 0 else sizes))
