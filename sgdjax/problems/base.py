"""The interface of a problem."""

import abc
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._arguments import is_traced
from sgdjax._indexing import lookup
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree, with_new_views

_Value = TypeVar("_Value")
_CACHES: weakref.WeakKeyDictionary["Problem", dict[Hashable, Any]] = weakref.WeakKeyDictionary()


class Problem(abc.ABC):
    """A pytree that holds data, a per-example loss, a regulariser and a starting point.

    The objective is the mean of the losses plus the regulariser. `state` is what a model keeps
    beside its parameters, such as batch statistics; it is None for most problems.
    """

    #: Whether an example's loss can depend on the rest of its batch, so that padding would harm.
    mixes_examples: bool = False

    @property
    def needs_batches(self) -> bool:
        """Whether an example may train differently on its own, as under batch statistics."""
        return self.mixes_examples

    @property
    def name(self) -> str:
        """What results call the problem."""
        return type(self).__name__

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

    @property
    def has_prox(self) -> bool:
        """Whether the objective has a penalty with a proximal map, or a constraint."""
        return False

    def smooth_part(self) -> "Problem":
        """The problem without that penalty or constraint."""
        return self

    def prox(self, params: PyTree, step_size: ArrayLike) -> PyTree:
        """The x within the constraint that minimises `step_size * penalty + |x - params|^2 / 2`."""
        return params

    def project(self, params: PyTree) -> PyTree:
        """The nearest parameters within the constraint."""
        return params

    def hits(self, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        """For each of `examples`, a score whose mean over the data is the accuracy."""
        raise ValueError(
            "This problem has no classes, so it has no accuracy. "
            "Drop the metric, or give it as a function: metrics={'accuracy': fn}."
        )

    def combine(self, params: PyTree, state: PyTree = None) -> PyTree:
        """The model as the user wrote it: the trained `params`, with the fixed parts put back.

        For a pytree of floats, that is `params` itself. An Equinox or Flax NNX module also holds
        what is not trained, such as activation functions and running statistics.

        Raises:
            ValueError: If `state` is None, but the model holds arrays that differ between runs.
        """
        return params

    @property
    def n(self) -> int:
        """The number of examples."""
        return jax.tree.leaves(self.examples)[0].shape[0]

    def take(self, indices: jax.Array) -> PyTree:
        """The examples at `indices`, which must lie in range(n)."""
        return jax.tree.map(lambda array: lookup(array, indices), self.examples)

    def loss(self, params: PyTree, state: PyTree = None) -> jax.Array:
        """The objective over all the data, in JAX's default float."""
        key = jax.random.key(0)
        state = self.initial(key)[1] if state is None else state
        with full_precision():
            examples = jax.tree.map(jnp.asarray, self.examples)
            losses, _ = self.losses(params, state, examples, key, False)
            return jnp.mean(losses) + self.regularizer(params)

    def on_device(self) -> Self:
        """The problem as runs use it: on the default device, in JAX's default float."""
        if any(is_traced(leaf) for leaf in jax.tree.leaves(self)):
            return self
        setting = jax.dtypes.canonicalize_dtype(float), jax.default_device.value
        with jax.ensure_compile_time_eval():
            return cached(
                self,
                ("on_device", setting),
                lambda: jax.device_put(with_new_views(self._for_runs())),
            )

    def _for_runs(self) -> Self:
        """The same problem with its data in the form that runs read fastest."""
        return self


def cached(problem: Problem, name: Hashable, compute: Callable[[], _Value]) -> _Value:
    """`compute()`, which depends on the problem's fields alone, kept while those cannot change.

    The built-in problems hold read-only copies. A subclass may hold the user's own arrays, which
    can be changed in place, so nothing is kept for it then.
    """
    leaves, structure = jax.tree.flatten(problem)
    if any(map(_is_writable, leaves)):
        return compute()
    cache = _CACHES.setdefault(problem, {})
    fields = structure, [id(leaf) for leaf in leaves]
    if name not in cache or cache[name][0] != fields:
        # Holding the leaves keeps their ids from being used again.
        cache[name] = fields, leaves, compute()
    return cache[name][2]


def _is_writable(leaf: Any) -> bool:
    """Whether `leaf` is a NumPy array that can be written, itself or through the array it views."""
    return isinstance(leaf, np.ndarray) and (leaf.flags.writeable or _is_writable(leaf.base))
