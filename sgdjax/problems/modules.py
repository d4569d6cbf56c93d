"""Neural networks as problems: Flax Linen, Flax NNX and Equinox modules, fitted to labels."""

import dataclasses
import functools
import inspect
import reprlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._arguments import number
from sgdjax._arrays import frozen as read_only
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree, pytree, static
from sgdjax.problems import inputs, labels, mixing, starts
from sgdjax.problems.losses import Loss
from sgdjax.problems.parts import (
    IsFrozen,
    Parts,
    as_jax_arrays,
    is_equinox_module,
    is_instance,
    is_nnx_module,
    name_of,
    split,
)

#: `apply(model, X, key, train)` gives the outputs for a batch, and the model with its new state.
Apply = Callable[[PyTree, jax.Array, jax.Array, bool], tuple[Any, PyTree]]

#: The usual names for a module's mode, each with its value in training.
_MODES = {
    **dict.fromkeys(["train", "training", "is_training"], True),
    **dict.fromkeys(["deterministic", "use_running_average", "inference"], False),
}
_KINDS_OF_MODULE = (
    "module must be a Flax Linen, Flax NNX or Equinox module, or a function of a key that builds "
    "an NNX or Equinox one"
)


class Network(NamedTuple):
    """A network of any library, in one form.

    Attributes:
        name: What results call it.
        init: The model, or a function that makes it from a key.
        apply: Runs the model on a batch.
        params_prefix: Where the names of parameters start, if the model keeps its state apart.
        takes_batches: Whether the model is handed whole batches, and so could mix their examples.
    """

    name: str
    init: Any
    apply: Apply
    params_prefix: str = ""
    takes_batches: bool = True


@pytree
class ModuleProblem(starts.UserProblem):
    """`mean_i loss(model(X[i]), y[i]) + l2/2 |params|^2`. See `from_module`.

    Attributes:
        X: The inputs, with a row for each example.
        y: The targets; -1 and +1 for two classes and one output, or else the classes' positions.
        l2: The weight of the squared norm, or None.
        init: The model, or a `jax.tree_util.Partial` that makes it from a key.
        apply: Runs the model on a batch.
        prediction_loss: The loss of one output.
        classes: The user's labels, in the order of the outputs, or None for regression.
        penalty: The user's regulariser, or None.
        is_frozen: Says from its name whether a float array is held fixed; None if none is.
    """

    X: Any
    y: Any
    l2: Any
    init: Any
    apply: Apply = static()
    prediction_loss: Loss = static()
    classes: labels.Classes | None = static(default=None)
    penalty: Callable[[PyTree], jax.Array] | None = static(default=None)
    is_frozen: IsFrozen = static(default=None)
    model_name: str = static(default="module")
    mixes_examples: bool = static(default=True)
    has_fixed_parts: bool = static(default=False)

    @property
    def name(self) -> str:
        return self.model_name

    @property
    def examples(self) -> PyTree:
        return self.X, self.y

    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        def start(key: jax.Array) -> tuple[PyTree, PyTree]:
            parts = self._parts(key)
            return parts.params, parts.buffers or None

        return starts.with_own_keys(start, key)

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        outputs, model = self._outputs(params, state, examples[0], key, train)
        if train and state is not None:
            state = self._layout().buffers_in(model)
        return self.prediction_loss.value(outputs, examples[1]), state

    def regularizer(self, params: PyTree) -> jax.Array:
        total = super().regularizer(params)
        if self.l2 is not None:
            trained = self._layout().params_in(params) if self.has_fixed_parts else params
            total += self.l2 / 2 * sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(trained))
        if self.penalty is not None:
            total += self.penalty(self._model_without_buffers(params))
        return total

    def hits(self, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        if self.prediction_loss.margins is None:
            return super().hits(params, state, examples)
        outputs, _ = self._outputs(params, state, examples[0], jax.random.key(0), False)
        return self.prediction_loss.is_right(self._scores(outputs), examples[1]).astype(float)

    def predict(self, model: PyTree, X: Any) -> np.ndarray:
        """The original labels for the rows of `X`, or the outputs if there are no classes.

        Args:
            model: One run's model, as `sj.restore_params` gives it.
            X: Examples like those that it was trained on.
        """
        X = self._like_training_inputs(X)
        with full_precision():
            outputs, _ = self._outputs(model, None, X, jax.random.key(0), False)
        if self.classes is None:
            return jax.tree.map(np.asarray, outputs)
        return np.asarray(self.classes)[self.prediction_loss.predicted(self._scores(outputs))]

    def held_out(self, X: Any, y: Any) -> Self:
        """The problem on other data, with the same classes and settings: a sweep's `test`."""
        X = self._like_training_inputs(X)
        y = labels.like_training_targets(y, len(X), self.y, self.classes, self.prediction_loss)
        return dataclasses.replace(self, X=X, y=y)

    def _parts(self, key: jax.Array) -> Parts:
        return starts.drawn_parts(self.init, key, self.is_frozen)

    def _outputs(
        self, params: PyTree, state: PyTree, X: Any, key: jax.Array, train: bool
    ) -> tuple[Any, PyTree]:
        return self.apply(self._model(params, state), as_jax_arrays(X), key, train)

    def _scores(self, outputs: jax.Array) -> jax.Array:
        return outputs if self.prediction_loss.multiclass else outputs.reshape(len(outputs))

    def _like_training_inputs(self, X: Any) -> np.ndarray:
        X = stored_inputs(X)
        if X.shape[1:] != self.X.shape[1:]:
            raise ValueError(
                f"An example in X has shape {X.shape[1:]}, but a training example has shape "
                f"{self.X.shape[1:]}."
            )
        return X


def from_module(
    module: Any,
    X: Any,
    y: Any,
    *,
    loss: str | Callable[[Any, Any], jax.Array] | None = None,
    l2: float = 0,
    regularizer: Callable[[PyTree], jax.Array] | None = None,
    frozen: str | Sequence[str] = (),
) -> ModuleProblem:
    """The problem of fitting a Flax Linen, Flax NNX or Equinox module to the labels `y`.

    Dropout and batch statistics act in training, and are in inference mode for the metrics.

    Args:
        module: A Linen module, which each seed initialises afresh. For NNX and Equinox, a
            function or class that builds the module for each seed from a `key`, or from `rngs` if
            it has that argument; or a built module, from which all seeds start.
        X: An array with a row for each example, of any shape. It is copied.
        y: A label or a target for each example.
        loss: "softmax", "logistic", "ridge", or a function of one example's output and target.
            By default it follows from the labels and the shape of the output.
        l2: Adds `l2/2` times the sum of the squares of all trained parameters.
        regularizer: Adds this function of the model.
        frozen: The names of parts that are not trained, such as "Dense_0" or "layers.0.bias".

    Example:
        >>> import flax.linen as nn, sgdjax as sj
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> module = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
        >>> problem = sj.problems.from_module(module, X, X[:, 0] > 0)
        >>> problem.prediction_loss.name, problem.classes
        ('softmax', (False, True))
    """
    X = stored_inputs(X)
    if is_instance(module, "flax.linen", "Module"):
        network = _linen(module, X[:1])
    else:
        network = _nnx_or_equinox(module)
    return fitted(network, X, y, loss, l2, regularizer, frozen)


def fitted(
    network: Network,
    X: np.ndarray,
    y: Any,
    loss: Any,
    l2: float,
    regularizer: Any = None,
    frozen: str | Sequence[str] = (),
) -> ModuleProblem:
    """The problem of fitting `network`, once it is known to take `X` and to suit `y`."""
    patterns = (frozen,) if isinstance(frozen, str) else tuple(frozen)

    def is_frozen(name: str) -> bool:
        return not name.startswith(network.params_prefix) or any(_names(x, name) for x in patterns)

    init, l2 = starts.stored(network.init, is_frozen), number("l2", l2, allow_zero=True)
    output, may_mix = _traced(network.apply, init, X)
    prediction_loss, classes, y = labels.fit_to_output(y, len(X), output, loss)
    problem = ModuleProblem(
        X,
        y,
        l2 or None,
        init,
        network.apply,
        prediction_loss,
        classes,
        penalty=regularizer,
        is_frozen=is_frozen if patterns or network.params_prefix else None,
        model_name=network.name,
        mixes_examples=network.takes_batches and may_mix,
    )._inspected()
    layout = problem._layout()
    for pattern in patterns:
        if not any(_names(pattern, name_of(path)) for path in layout.buffer_paths):
            names = [name_of(path) for path, _ in jax.tree.leaves_with_path(layout.params)]
            raise ValueError(
                f"frozen names {pattern!r}, which is not a part of the module. Its parameters are "
                f"{', '.join(names[:12])}{', ...' if names[12:] else '.'}"
            )
    problem._check_regularizer(regularizer)
    return problem


def stored_inputs(X: Any) -> np.ndarray:
    """A checked copy of `X`. Only a table is held in float64 whatever JAX's default float is."""
    X = inputs.example_array("X", X)
    if X.ndim == 0 or X.size == 0:
        raise ValueError(f"X must have a row for each example, but has shape {X.shape}.")
    if X.ndim > 2 and X.dtype == np.float64:
        return read_only(X.astype(jax.dtypes.canonicalize_dtype(float), copy=False))
    return X


def _names(pattern: str, name: str) -> bool:
    """Whether `pattern` is a run of whole components of the dotted `name`."""
    return f".{pattern}." in f".{name}."


def _traced(apply: Apply, init: Any, X: np.ndarray) -> tuple[PyTree, bool]:
    """The shape of the output for one example, and whether the rest of its batch may affect it."""

    def outputs(batch: jax.Array, train: bool) -> Any:
        key = jax.random.key(0)
        parts = starts.drawn_parts(init, key)
        return apply(parts.combine(parts.params, parts.buffers), batch, key, train)[0]

    def in_both_modes() -> Any:
        batch = as_jax_arrays(jnp.zeros_like(X[0], shape=(mixing.ROWS, *X.shape[1:])))
        return outputs(batch, False), outputs(batch, True)

    try:
        jaxpr, (made, _) = jax.make_jaxpr(in_both_modes, return_shape=True)()
    except Exception as error:  # Each library has errors of its own for a wrong shape.
        raise ValueError(
            f"The module cannot be run on X, whose examples have shape {X.shape[1:]} and dtype "
            f"{jax.dtypes.canonicalize_dtype(X.dtype)}: {error}"
        ) from error
    if {np.shape(leaf)[:1] for leaf in jax.tree.leaves(made)} != {(mixing.ROWS,)}:
        raise ValueError(
            f"The module must give an output for each example, but for a batch of "
            f"{mixing.ROWS} it gives {inputs.shapes(made)}."
        )
    output = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), made)
    return output, mixing.mixes_examples(jaxpr)


def _linen(module: Any, sample: np.ndarray) -> Network:
    """A Linen module, whose model is its dict of variables."""

    def in_mode(train: bool) -> tuple[Any, dict[str, Any]]:
        fields = [field.name for field in dataclasses.fields(module)]
        return module.clone(**_mode(fields, train)), _mode(_arguments(module), train)

    def init(key: jax.Array) -> PyTree:
        configured, mode = in_mode(False)
        return configured.init(key, as_jax_arrays(sample), **mode)

    def apply(variables: PyTree, X: jax.Array, key: jax.Array, train: bool) -> tuple[Any, PyTree]:
        configured, mode = in_mode(train)
        state = [collection for collection in variables if collection != "params"]
        outputs, updated = configured.apply(variables, X, rngs=key, mutable=state, **mode)
        return outputs, {**variables, **updated}

    return Network(type(module).__name__, init, apply, params_prefix="params.")


def _nnx_or_equinox(module: Any) -> Network:
    """A module that holds its own arrays, or a function that builds one."""

    def build(key: jax.Array) -> PyTree:
        arguments = _arguments(module)
        if "rngs" in arguments:
            return module(rngs=_rngs(key))
        return _with_state(module(key=key) if "key" in arguments else module(key))

    init = build if starts.is_function(module) else _with_state(module)
    try:
        parts = jax.eval_shape(lambda: split(build(jax.random.key(0)) if init is build else init))
    except TypeError as error:
        raise ValueError(
            f"{_KINDS_OF_MODULE}, but {reprlib.repr(module)} gives: {error}"
        ) from error
    model = parts.combine(parts.params, parts.buffers)
    if is_nnx_module(model):
        return Network(type(model).__name__, init, _apply_nnx)
    if is_equinox_module(model):
        return Network(type(model).__name__, init, _apply_equinox, takes_batches=False)
    if isinstance(model, tuple) and len(model) == 2 and is_equinox_module(model[0]):
        return Network(type(model[0]).__name__, init, _apply_equinox, params_prefix="0.")
    raise ValueError(f"{_KINDS_OF_MODULE}, but got {reprlib.repr(model)}.")


def _apply_nnx(model: Any, X: jax.Array, key: jax.Array, train: bool) -> tuple[Any, PyTree]:
    # Training keeps the modes that the module was built with, so a frozen BatchNorm stays frozen.
    if not train:
        model.eval()
    arguments = _arguments(model)
    rngs = {"rngs": _rngs(key)} if "rngs" in arguments else {}
    return model(X, **_mode(arguments, train), **rngs), model


def _apply_equinox(model: Any, X: jax.Array, key: jax.Array, train: bool) -> tuple[Any, PyTree]:
    """Maps a module, or a pair of a module and its state, over the batch."""
    import equinox as eqx

    module, *state = model if isinstance(model, tuple) else (model,)
    running = module if train else eqx.nn.inference_mode(module)
    arguments = _arguments(module)

    def on_example(x: jax.Array, key: jax.Array) -> Any:
        keys = {"key": key} if "key" in arguments else {}
        return running(x, *state, **_mode(arguments, train), **keys)

    keys = jax.random.split(key, len(X))
    if not state:
        return jax.vmap(on_example)(X, keys), model
    layers = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, eqx.nn.BatchNorm))
    axis_name = next((x.axis_name for x in layers if isinstance(x, eqx.nn.BatchNorm)), "batch")
    outputs, updated = jax.vmap(on_example, out_axes=(0, None), axis_name=axis_name)(X, keys)
    return outputs, (module, updated)


def _with_state(model: Any) -> Any:
    """An Equinox module with stateful layers as a pair of the module and its state."""
    if not is_equinox_module(model):
        return model
    import equinox as eqx

    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, eqx.nn.StateIndex))
    is_stateful = any(isinstance(node, eqx.nn.StateIndex) for node in nodes)
    return eqx.nn.make_with_state(lambda: model)() if is_stateful else model


def _rngs(key: jax.Array) -> Any:
    from flax import nnx

    return nnx.Rngs(key)


def _mode(names: Collection[str], train: bool) -> dict[str, bool]:
    """The keywords that put a module with these arguments in training or inference mode."""
    return {name: value == train for name, value in _MODES.items() if name in names}


def _arguments(function: Any) -> Collection[str]:
    """The names of the arguments of a function, a class or a module."""
    if isinstance(function, functools.partial):
        return _arguments(function.func)
    if inspect.isclass(function):
        function = function.__init__
    elif not inspect.isroutine(function):
        function = type(function).__call__
    return inspect.signature(function).parameters
