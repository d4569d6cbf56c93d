"""Problems made from the user's own loss or model."""

import dataclasses
import functools
import reprlib
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._arrays import frozen
from sgdjax._pytree import PyTree, pytree, static
from sgdjax.problems import inference, inputs, layers, starts
from sgdjax.problems.inference import Source
from sgdjax.problems.models import Regularizer, UserProblem, users_state
from sgdjax.problems.parts import Parts, as_jax_arrays, split


@pytree
class LossProblem(UserProblem):
    """The mean of the user's loss over the examples. See `from_loss`."""

    data: PyTree
    init: Any
    loss_fn: Callable[..., Any] = static()
    penalty: Regularizer | None = static()
    accuracy_fn: Callable[..., Any] | None = static()
    has_fixed_parts: bool = static(default=False, kw_only=True)

    @property
    def name(self) -> str:
        return "custom loss"

    @property
    def examples(self) -> PyTree:
        return self.data

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        return self._scores(self.loss_fn, params, state, examples), state

    def hits(self, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        if self.accuracy_fn is None:
            raise ValueError(
                "This problem does not know its accuracy. Build it with accuracy=fn, or drop "
                "the metric."
            )
        return self._scores(self.accuracy_fn, params, state, examples).astype(float)

    def held_out(self, data: PyTree) -> Self:
        """The problem on other data of the same form: a sweep's `test`."""
        data = _stored_data(data)
        expected, found = (inputs.shapes(inputs.batch_shapes(each)) for each in (self.data, data))
        if found != expected:
            raise ValueError(
                f"A held-out example must have {expected} like a training one, but has {found}."
            )
        return dataclasses.replace(self, data=data)

    def _scores(self, fn: Any, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        """The user's `fn` on each example."""
        return jax.vmap(lambda example: fn(self._merge(params, state), example))(examples)


class _WithSeeds(NamedTuple):
    """The examples of a `ModelProblem` whose loss draws random numbers in evaluation."""

    data: PyTree
    seeds: Any


@pytree
class ModelProblem(LossProblem):
    """The mean loss of a model that takes whole batches and keeps state. See `from_model`.

    Attributes:
        seeds: If the loss draws random numbers in evaluation, one for each row; or else None.
        rows_per_key: How many rows are then scored as one batch, with the seed of the first.
        trains_alone: Whether it is known that an example's training loss needs no others.
    """

    seeds: Any = None
    rows_per_key: int = static(default=1)
    trains_alone: bool = static(default=False)
    mixes_examples = has_modes = True

    @property
    def needs_batches(self) -> bool:
        return not self.trains_alone

    @property
    def examples(self) -> PyTree:
        return self.data if self.seeds is None else _WithSeeds(self.data, self.seeds)

    @property
    def name(self) -> str:
        return "custom model"

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        if isinstance(examples, _WithSeeds) and not train:

            def score(batch: _WithSeeds) -> jax.Array:
                own_key = jax.random.fold_in(key, batch.seeds[0])
                return self.losses(params, state, batch.data, own_key, False)[0]

            # The last batch is filled up with the first rows.
            n, size = len(examples.seeds), self.rows_per_key
            rows = jnp.arange(n + -n % size).reshape(-1, size) % n
            batches = jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], examples)
            return jax.vmap(score)(batches).ravel()[:n], state
        model = self._in_mode(params, state, train)
        returned = self.loss_fn(model, users_state(state), _users_data(examples), key, train)
        if not isinstance(returned, tuple) or len(returned) != 2:
            raise ValueError(
                f"loss must return (losses, state), but returns {inputs.shapes(returned)}."
            )
        return returned[0], self._state_after(state, model, returned[1])

    def held_out(self, data: PyTree) -> Self:
        """The problem on other data of the same form: a sweep's `test`."""
        other = super().held_out(data)
        return dataclasses.replace(
            other, seeds=None if self.seeds is None else _row_seeds(other.data)
        )

    def _start(self, key: jax.Array) -> tuple[Parts, PyTree]:
        model, state = _require_pair(self.init(key) if starts.is_function(self.init) else self.init)
        return split(model).on_device(), as_jax_arrays(state)

    def _scores(self, fn: Any, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        return fn(self._in_mode(params, state, False), users_state(state), _users_data(examples))


def from_loss(
    loss: Callable[[PyTree, PyTree], jax.Array],
    data: PyTree,
    init: Any,
    *,
    regularizer: Regularizer | None = None,
    accuracy: Callable[[PyTree, PyTree], jax.Array] | None = None,
) -> LossProblem:
    """The mean of `loss(params, example)` over `data`, plus `regularizer(params)`.

    Args:
        loss: Maps the parameters and one example to one number.
        data: A pytree of arrays with a row for each example. It is copied.
        init: The model, or a function that makes it from a key, afresh for each seed. It is any
            pytree, and may hold Equinox or Flax NNX modules, of which only the parameters are
            trained.
        regularizer: Maps the parameters to one number.
        accuracy: Maps the parameters and one example to whether it is predicted correctly.

    Example:
        >>> problem = from_loss(lambda w, x: abs(w - x), np.array([1.0, 2.0, 6.0]), init=0.0)
        >>> float(problem.loss(0.0))
        3.0
    """
    problem = LossProblem(_stored_data(data), starts.stored(init), loss, regularizer, accuracy)
    problem = problem._inspected()
    example = inputs.batch_shapes(problem.data)
    problem._require_scalar("loss", loss, example)
    if accuracy is not None:
        problem._require_scalar("accuracy", accuracy, example)
    return problem


def from_model(
    loss: Callable[[PyTree, PyTree, PyTree, jax.Array, bool], tuple[jax.Array, PyTree]],
    data: PyTree,
    init: Any,
    *,
    regularizer: Regularizer | None = None,
    accuracy: Callable[[PyTree, PyTree, PyTree], jax.Array] | None = None,
) -> ModelProblem:
    """A model that sees whole batches, keeps state and draws random numbers.

    Args:
        loss: `loss(params, state, batch, key, train)` returns a loss for each example and the new
            state. `key` is new at every step, for dropout. `train` is a Python bool, and is False
            when metrics are recorded. Each loss must then depend on its own example alone. If
            it draws from `key`, each example gets a key of its own, or each batch of 32 does if
            the loss may need a real batch.
        data: A pytree of arrays with a row for each example. It is copied.
        init: `(params, state)`, or a function that makes that pair from a key, afresh for each
            seed. The state holds what is not trained, such as batch statistics, and may be None.
            Random keys in it differ by seed. `params` may hold modules, as in `from_loss`.
        regularizer: Maps the parameters to one number.
        accuracy: `accuracy(params, state, batch)` returns whether each example is predicted
            correctly.
    """
    inputs.require_function("loss", loss)
    if starts.is_function(init):
        init = starts.stored(init)
    else:
        model, state = _require_pair(init)
        init = starts.stored(model), starts.stored_state(state)
    problem = ModelProblem(_stored_data(data), init, loss, regularizer, accuracy)._inspected()

    params, state = jax.eval_shape(lambda: problem.initial(jax.random.key(0)))
    size = inputs.GROUPABLE_SIZE
    batch = inputs.batch_shapes(problem.data, size)

    def in_training(params: PyTree, state: PyTree, batch: PyTree) -> Any:
        return problem.losses(params, state, batch, jax.random.key(0), True)

    losses, new_state = jax.eval_shape(in_training, params, state, batch)
    _require_one_each("loss", losses, size)
    before, after = inputs.shapes(users_state(state)), inputs.shapes(users_state(new_state))
    if after != before:
        raise ValueError(
            f"loss must return a state like the one it got, of {before}, but returns {after}."
        )
    if accuracy is not None:
        inputs.require_function("accuracy", accuracy)
        hits = jax.eval_shape(lambda *at: problem._scores(accuracy, *at), params, state, batch)
        _require_one_each("accuracy", hits, size)
    return _ready_to_score(problem)


def _ready_to_score(problem: ModelProblem) -> ModelProblem:
    """The problem, with a seed for each row if it needs them. Refuses one in training mode."""

    def start() -> tuple[PyTree, PyTree]:
        return problem.initial(jax.random.key(0))

    def hits(params: PyTree, state: PyTree, batch: PyTree, key: jax.Array) -> Any:
        return problem.hits(params, state, batch), state

    data, seen = problem.data, list[layers.Layer]()
    scoring = layers.watched(functools.partial(problem.losses, train=False), seen)
    found = inference.sources(start, scoring, data)
    if wrong := found - {Source.KEY}:
        raise ValueError(
            f"When train is False, an example's loss still depends on {inference.worded(wrong)}. "
            "Have loss turn off batch statistics and dropout then, and draw any noise that it "
            "needs from its `key`."
        )
    if problem.accuracy_fn and (wrong := inference.sources(start, hits, data)):
        raise ValueError(
            f"An example's accuracy depends on {inference.worded(wrong)}. Have accuracy call the "
            "model in inference mode."
        )
    if not found:
        return problem
    if any(layer.is_dropout and layer.acts for layer in seen):
        raise ValueError(
            "When train is False, loss still applies the dropout of a Linen layer. Pass it "
            "deterministic=not train. To mask inputs in evaluation too, use jax.random.bernoulli "
            "on the loss's `key`."
        )
    training = functools.partial(problem.losses, train=True)
    return dataclasses.replace(
        problem,
        seeds=_row_seeds(data),
        rows_per_key=1 if inference.works_alone(start, scoring, data) else inputs.SCORED_SIZE,
        trains_alone=inference.works_alone(start, training, data),
    )


def _users_data(examples: PyTree) -> PyTree:
    return examples.data if isinstance(examples, _WithSeeds) else examples


def _require_one_each(name: str, returned: Any, size: int) -> None:
    if getattr(returned, "shape", None) != (size,):
        raise ValueError(
            f"{name} must return one number for each example, not their mean, but for a batch "
            f"of {size} it returns {inputs.shapes(returned)}."
        )


def _require_pair(init: Any) -> tuple[PyTree, PyTree]:
    if type(init) not in (tuple, list) or len(init) != 2:
        raise ValueError(
            f"init must give (params, state), but gives {reprlib.repr(init)}. For a model "
            "without state, give (params, None)."
        )
    return init[0], init[1]


def _row_seeds(data: PyTree) -> np.ndarray:
    """A seed for each row. They start at a hash of the data, so that other data draws anew."""
    leaves, first = jax.tree.leaves(data), 0
    for leaf in leaves:
        first = zlib.crc32(np.ascontiguousarray(leaf).data, first)
    return frozen(np.arange(first, first + len(leaves[0])).astype(np.uint32))


def _stored_data(data: PyTree) -> PyTree:
    def stored(path: Any, leaf: Any) -> np.ndarray:
        return inputs.example_array(f"data{jax.tree_util.keystr(path)}", leaf)

    data = jax.tree.map_with_path(stored, data, is_leaf=starts.is_list_of_numbers)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            "The arrays of data must all have one row for each example, and at least one, but "
            f"data has {inputs.shapes(data)}."
        )
    return data
