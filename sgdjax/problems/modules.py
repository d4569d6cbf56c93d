"""Neural networks as problems: Flax Linen, Flax NNX and Equinox modules, fitted to labels."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._arguments import number
from sgdjax._arrays import frozen as read_only
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree, pytree, static
from sgdjax._traces import mixing
from sgdjax.problems import inference, inputs, labels, layers, starts
from sgdjax.problems.libraries import Apply, Network, is_named, network_of, with_state_in_layers
from sgdjax.problems.losses import Loss
from sgdjax.problems.models import Regularizer, UserProblem
from sgdjax.problems.parts import IsFrozen, as_jax_arrays, is_float, name_of, split

_MODE_ADVICE = (
    "If __call__ has an argument for the mode, name it `train`. A module that is called in another "
    "way, or that draws random numbers in inference too, needs sj.problems.from_model."
)
#: Equinox's `BatchNorm(mode="ema")` holds no statistics while this part of its state is True.
_NOT_GATHERED = ".ema_first_time_index"


@pytree
class ModuleProblem(UserProblem):
    """`mean_i loss(model(X[i]), y[i]) + l2/2 |params|^2`. See `from_module`.

    Attributes:
        X: The inputs, with a row for each example.
        y: The targets; -1 and +1 for two classes and one output, or else the classes' positions.
        l2: The weight of the squared norm, or None.
        init: The model, or a `jax.tree_util.Partial` that makes it from a key.
        apply: Runs the model on a batch.
        prediction_loss: The loss of one output.
        classes: The user's labels, in the order of the outputs, or None for regression.
    """

    X: Any
    y: Any
    l2: Any
    init: Any
    apply: Apply = static()
    prediction_loss: Loss = static()
    classes: labels.Classes | None = static(default=None)
    penalty: Regularizer | None = static(default=None)
    is_frozen: IsFrozen = static(default=None)
    model_name: str = static(default="module")
    mixes_examples: bool = static(default=True)
    has_fixed_parts: bool = static(default=True)
    has_modes = True

    @property
    def name(self) -> str:
        return self.model_name

    @property
    def examples(self) -> PyTree:
        return self.X, self.y

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        outputs, model = self._outputs(params, state, examples[0], key, train)
        state = self._state_after(state, model) if train else state
        return self.prediction_loss.value(outputs, examples[1]), state

    def regularizer(self, params: PyTree) -> jax.Array:
        total = super().regularizer(params)
        if self.l2 is not None:
            trained = self._layout().params_in(params) if self.has_fixed_parts else params
            total += self.l2 / 2 * sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(trained))
        return total

    def hits(self, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        if self.prediction_loss.margins is None:
            return super().hits(params, state, examples)
        outputs, _ = self._outputs(params, state, examples[0], jax.random.key(0), False)
        is_right = self.prediction_loss.is_right(self._scores(outputs), examples[1])
        return labels.mean_over_tokens(is_right.astype(float))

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

    def _outputs(
        self, params: PyTree, state: PyTree, X: Any, key: jax.Array, train: bool, **flags: bool
    ) -> tuple[Any, PyTree]:
        return self.apply(
            self._in_mode(params, state, train), as_jax_arrays(X), key, train, **flags
        )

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
    regularizer: Regularizer | None = None,
    frozen: str | Sequence[str] = (),
) -> ModuleProblem:
    """The problem of fitting a Flax Linen, Flax NNX or Equinox module to the labels `y`.

    Dropout and batch statistics act in training, and are in inference mode for the metrics.

    Args:
        module: A Linen module, which each seed initialises afresh. For NNX and Equinox, a
            function or class that builds the module for each seed from a `key`, or from `rngs` if
            it has that argument; or a built module, from which all seeds start.
        X: An array with a row for each example, of any shape. It is copied.
        y: A label or a target for each example, or an array of tokens for each.
        loss: "softmax", "logistic", "ridge", or a function of one example's output and target.
            By default it follows from the labels and the shape of the output.
        l2: Adds `l2/2` times the sum of the squares of all trained parameters.
        regularizer: Adds this function of the model.
        frozen: The names of parts that are not trained, such as "Dense_0" or "layers.0.bias".
            Batch normalisation in such a part uses its running statistics, and keeps them.

    Example:
        >>> import flax.linen as nn, sgdjax as sj
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> module = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
        >>> problem = sj.problems.from_module(module, X, X[:, 0] > 0)
        >>> problem.prediction_loss.name, problem.classes
        ('softmax', (False, True))
    """
    X, patterns = stored_inputs(X), (frozen,) if isinstance(frozen, str) else tuple(frozen)
    return fitted(network_of(module, X[:1], patterns), X, y, loss, l2, regularizer, patterns)


def fitted(
    network: Network,
    X: np.ndarray,
    y: Any,
    loss: Any,
    l2: float,
    regularizer: Any = None,
    patterns: tuple[str, ...] = (),
) -> ModuleProblem:
    """The problem of fitting `network`, once it is known to take `X` and to suit `y`."""

    def is_frozen(name: str) -> bool:
        return not name.startswith(network.params_prefix) or is_named(name, patterns)

    init, l2 = starts.stored(network.init, is_frozen), number("l2", l2, allow_zero=True)
    problem = ModuleProblem(
        X,
        y,
        l2 or None,
        init,
        network.apply,
        loss,
        penalty=regularizer,
        is_frozen=is_frozen if patterns or network.params_prefix else None,
        model_name=network.name,
    )
    # What `y` and `loss` mean is known only from the module's output.
    output, may_mix = _traced(problem, network, patterns)
    loss, classes, y = labels.fit_to_output(y, len(X), output, loss)
    mixes = network.takes_batches and may_mix
    problem = dataclasses.replace(
        problem, y=y, prediction_loss=loss, classes=classes, mixes_examples=mixes
    )._inspected()
    layout = problem._layout()
    for pattern in patterns:
        if not any(is_named(name_of(path), [pattern]) for path in layout.buffer_paths):
            names = [name_of(path) for path, _ in jax.tree.leaves_with_path(layout.params)]
            raise ValueError(
                f"frozen names {pattern!r}, which is not a part of the module. Its parameters are "
                f"{', '.join(names[:12])}{', ...' if names[12:] else '.'}"
            )
    if patterns:
        _require_frozen(problem, patterns)
    return problem


def stored_inputs(X: Any) -> np.ndarray:
    """A checked copy of `X`. Only a table is held in float64 whatever JAX's default float is."""
    X = inputs.example_array("X", X)
    if X.ndim == 0 or X.size == 0:
        raise ValueError(f"X must have a row for each example, but has shape {X.shape}.")
    if X.ndim > 2 and X.dtype == np.float64:
        return read_only(X.astype(jax.dtypes.canonicalize_dtype(float), copy=False))
    return X


def _traced(
    problem: ModuleProblem, network: Network, frozen: tuple[str, ...]
) -> tuple[PyTree, bool]:
    """The shape of the output for one example, and whether the rest of its batch may affect it.

    It refuses a module whose modes cannot be set.
    """
    X, start = problem.X, lambda: problem.initial(jax.random.key(0))

    def in_mode(train: bool, **flags: bool) -> inference.Call:
        def call(params: PyTree, state: PyTree, batch: jax.Array, key: jax.Array) -> Any:
            outputs, model = problem._outputs(params, state, batch, key, train, **flags)
            return outputs, problem._state_after(state, model)

        return call

    def idle_layers(training: Any) -> list[str]:
        found = [*seen, *layers.held_by(problem._merge(*jax.eval_shape(start)), training)]
        acting = {layer.name for layer in found if layer.acts}
        return [x.name for x in found if x.name not in acting and not is_named(x.name, frozen)]

    seen: list[layers.Layer] = []
    try:
        scoring, made = inference.trace(start, in_mode(False), X)
        training, _ = inference.trace(start, layers.watched(in_mode(True), seen), X)
    except Exception as error:  # Each library has errors of its own for a wrong shape.
        advice = f". {_MODE_ADVICE}" if "argument" in str(error) else ""
        raise ValueError(
            f"The module cannot be run on X, whose examples have shape {X.shape[1:]} and dtype "
            f"{jax.dtypes.canonicalize_dtype(X.dtype)}: {error}{advice}"
        ) from error
    if {np.shape(leaf)[:1] for leaf in jax.tree.leaves(made)} != {(mixing.ROWS,)}:
        raise ValueError(
            f"The module must give an output for each example, but for a batch of "
            f"{mixing.ROWS} it gives {inputs.shapes(made)}."
        )
    if found := inference.sources(start, in_mode(False), X, scoring):
        raise ValueError(
            f"The module is not in inference mode when it is scored: an example's output depends "
            f"on {inference.worded(found)}. {_MODE_ADVICE}"
        )
    for name, default in network.flags:
        flipped = _sources(start, in_mode(True, **{name: not default}), X)
        if flipped and flipped - inference.sources(start, in_mode(True), X, training):
            raise ValueError(
                f"The module would be trained without the dropout or batch statistics that "
                f"{name}={not default} turns on. If that argument is its mode, name it "
                f"`{'deterministic' if default else 'train'}`. If not, make it an attribute."
            )
    if not network.has_mode and (idle := idle_layers(training)):
        raise ValueError(
            f"The module would be trained without the dropout or batch statistics of {idle[0]}. "
            "Give __call__ an argument `train`, and pass the mode on to that layer. If it is "
            "meant to stay off, take `train` and ignore it."
        )
    output = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), made)
    return output, mixing.mixes_examples(scoring) or mixing.mixes_examples(training)


def _sources(start: inference.Start, call: inference.Call, X: np.ndarray) -> set[inference.Source]:
    """`inference.sources` of a call that the user did not ask for, and that may not work."""
    try:
        return inference.sources(start, call, X)
    except Exception:
        return set()


@jax.core.eval_context()  # The problem may be made under `jit`.
def _require_frozen(problem: ModuleProblem, patterns: tuple[str, ...]) -> None:
    """Refuses a frozen part whose statistics were never gathered, or change in training."""

    def statistics(model: PyTree) -> dict[str, jax.Array]:
        parts = split(with_state_in_layers(model), lambda name: True)
        named = zip(map(name_of, parts.buffer_paths), parts.buffers, strict=True)
        return {name: x for name, x in named if is_named(name, patterns)}

    def faults(problem: ModuleProblem) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        key, rows = jax.random.key(0), jnp.arange(inputs.TRIAL_SIZE) % problem.n
        model = problem._merge(*problem.initial(key))
        before = statistics(model)
        after = statistics(problem.apply(model, as_jax_arrays(problem.take(rows)[0]), key, True)[1])
        written = [name for name, x in before.items() if is_float(x) and x is not after[name]]
        return (
            {name: x.any() for name, x in before.items() if name.endswith(_NOT_GATHERED)},
            {name: jnp.any(before[name] != after[name]) for name in written},
        )

    empty, changed = jax.jit(faults)(problem)
    for name, is_empty in empty.items():
        if is_empty:
            raise ValueError(
                f"{name.removesuffix(_NOT_GATHERED)} is frozen, but has never gathered its "
                "statistics. Pass the trained (module, state), or do not freeze it."
            )
    for name, has_changed in changed.items():
        if has_changed:
            raise ValueError(
                f"{name} is in a frozen part, but changes in training. Have the module call that "
                "part in inference mode, or do not freeze it."
            )
