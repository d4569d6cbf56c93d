"""Problems made from the user's own loss or model."""

import dataclasses
import reprlib
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._pytree import PyTree, pytree, static
from sgdjax.problems import inputs, starts
from sgdjax.problems.base import Problem

Regularizer = Callable[[PyTree], jax.Array]


@pytree
class LossProblem(Problem):
    """The mean of the user's loss over the examples. See `from_loss`."""

    data: PyTree
    init: Any
    loss_fn: Callable[..., Any] = static()
    penalty: Regularizer | None = static()
    accuracy_fn: Callable[..., Any] | None = static()

    @property
    def name(self) -> str:
        return "custom loss"

    @property
    def examples(self) -> PyTree:
        return self.data

    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        return starts.drawn(self.init, key), None

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        return jax.vmap(self.loss_fn, (None, 0))(params, examples), state

    def regularizer(self, params: PyTree) -> jax.Array:
        return super().regularizer(params) if self.penalty is None else self.penalty(params)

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
        expected, found = (inputs.shapes(_batch_shapes(each)) for each in (self.data, data))
        if found != expected:
            raise ValueError(
                f"A held-out example must have {expected} like a training one, but has {found}."
            )
        return dataclasses.replace(self, data=data)

    def _scores(self, fn: Any, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        return jax.vmap(fn, (None, 0))(params, examples)


@pytree
class ModelProblem(LossProblem):
    """The mean loss of a model that takes whole batches and keeps state. See `from_model`."""

    mixes_examples: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "custom model"

    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        params, state = _pair(self.init(key) if starts.is_function(self.init) else self.init)
        return starts.drawn(params, key), jax.tree.map(_in_default_float, state)

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        return self.loss_fn(params, state, examples, key, train)

    def _scores(self, fn: Any, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        return fn(params, state, examples)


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
        init: A pytree of parameters, or a function that makes one from a key, afresh for each seed.
        regularizer: Maps the parameters to one number.
        accuracy: Maps the parameters and one example to whether it is predicted correctly.

    >>> problem = from_loss(lambda w, x: abs(w - x), np.array([1.0, 2.0, 6.0]), init=0.0)
    >>> float(problem.loss(0.0))
    3.0
    """
    problem = LossProblem(_stored_data(data), starts.stored(init), loss, regularizer, accuracy)
    params, example = starts.shapes(problem.init), _batch_shapes(problem.data)
    inputs.require_scalar("loss", loss, params, example)
    if regularizer is not None:
        inputs.require_scalar("regularizer", regularizer, params)
    if accuracy is not None:
        inputs.require_scalar("accuracy", accuracy, params, example)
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
            when metrics are recorded.
        data: A pytree of arrays with a row for each example. It is copied.
        init: `(params, state)`, or a function that makes that pair from a key, afresh for each
            seed. The state holds what is not trained, such as batch statistics, and may be None.
        regularizer: Maps the parameters to one number.
        accuracy: `accuracy(params, state, batch)` returns whether each example is predicted
            correctly.
    """
    inputs.require_function("loss", loss)
    if starts.is_function(init):
        init = starts.stored(init)
    else:
        params, state = _pair(init)
        init = starts.stored(params), jax.tree.map(_private_copy, state)
    problem = ModelProblem(_stored_data(data), init, loss, regularizer, accuracy)

    params, state = jax.eval_shape(lambda: problem.initial(jax.random.key(0)))
    size = 7  # Unlike the widths of most layers, so that a mix-up of axes shows.
    batch = _batch_shapes(problem.data, size)

    def in_training(params: PyTree, state: PyTree, batch: PyTree) -> Any:
        return loss(params, state, batch, jax.random.key(0), True)

    returned = jax.eval_shape(in_training, params, state, batch)
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise ValueError(
            f"loss must return (losses, state), but returns {inputs.shapes(returned)}."
        )
    _require_one_each("loss", returned[0], size)
    if inputs.shapes(returned[1]) != inputs.shapes(state):
        raise ValueError(
            f"loss must return a state like the one it got, of {inputs.shapes(state)}, but "
            f"returns {inputs.shapes(returned[1])}."
        )
    if regularizer is not None:
        inputs.require_scalar("regularizer", regularizer, params)
    if accuracy is not None:
        inputs.require_function("accuracy", accuracy)
        _require_one_each("accuracy", jax.eval_shape(accuracy, params, state, batch), size)
    return problem


def _require_one_each(name: str, returned: Any, size: int) -> None:
    if getattr(returned, "shape", None) != (size,):
        raise ValueError(
            f"{name} must return one number for each example, not their mean, but for a batch "
            f"of {size} it returns {inputs.shapes(returned)}."
        )


def _pair(init: Any) -> tuple[PyTree, PyTree]:
    if type(init) not in (tuple, list) or len(init) != 2:
        raise ValueError(
            f"init must give (params, state), but gives {reprlib.repr(init)}. For a model "
            "without state, give (params, None)."
        )
    return init[0], init[1]


def _private_copy(leaf: Any) -> Any:
    return inputs.frozen(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf


def _in_default_float(leaf: Any) -> jax.Array:
    leaf = jnp.asarray(leaf)
    return leaf.astype(float) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def _batch_shapes(data: PyTree, *size: int) -> PyTree:
    def shape(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return jax.ShapeDtypeStruct((*size, *leaf.shape[1:]), dtype)

    return jax.tree.map(shape, data)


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
