"""What every problem is."""

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree


class Problem(abc.ABC):
    """A pytree that holds data, a per-example loss, a regulariser and a starting point.

    The objective is the mean of the losses plus the regulariser. `state` is what a model keeps
    beside its parameters, such as batch statistics; it is None for most problems.
    """

    #: Whether an example's loss can depend on the rest of its batch, so that padding would harm.
    mixes_examples: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def examples(self) -> PyTree:
        """The data: arrays with one row for each example."""

    @abc.abstractmethod
    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """The parameters and the state that a run starts from."""

    @abc.abstractmethod
    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        """The loss of each of `examples`, and the new state."""

    def regularizer(self, params: PyTree) -> jax.Array:
        """The part of the objective that needs no data."""
        return jnp.zeros(())

    def hits(self, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        """For each of `examples`, a score whose mean over the data is the accuracy."""
        raise ValueError(
            "This problem has no classes, so it has no accuracy. "
            "Drop the metric, or give it as a function: metrics={'accuracy': fn}."
        )

    @property
    def n(self) -> int:
        """The number of examples."""
        return jax.tree.leaves(self.examples)[0].shape[0]

    def take(self, indices: jax.Array) -> PyTree:
        """The examples at `indices`, which must lie in range(n)."""

        def rows(array: Any) -> jax.Array:
            at = jnp.asarray(array).at[indices]
            return at.get(mode="promise_in_bounds", wrap_negative_indices=False)

        return jax.tree.map(rows, self.examples)

    def loss(self, params: PyTree, state: PyTree = None) -> jax.Array:
        """The objective over all the data, in JAX's default float."""
        key = jax.random.key(0)
        state = self.initial(key)[1] if state is None else state
        with jax.default_matmul_precision("highest"):
            examples = jax.tree.map(jnp.asarray, self.examples)
            losses, _ = self.losses(params, state, examples, key, False)
            return jnp.mean(losses) + self.regularizer(params)

    def on_device(self) -> Self:
        """The problem as runs use it: on the default device, in JAX's default float."""
        return jax.device_put(self)
