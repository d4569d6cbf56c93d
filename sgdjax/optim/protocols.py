"""Calls any Optax optimizer as its documentation says, and counts what that costs.

Most optimizers take a gradient and return an update. These ask for more:

| optimizer       | its `update` needs                  | a run is scored at          |
|-----------------|-------------------------------------|-----------------------------|
| `schedule_free` |                                     | the average, `x`            |
| `lookahead`     | the parameters as a fast-slow pair  | the slow copy               |
| `sam`           | `grad_fn`, and no other extra       | the point before the ascent |
| `sophia`        | `obj_fn`                            |                             |
| `averaged`      |                                     | the mean of the iterates    |
| `dpsgd`         | a gradient for each example         |                             |

Each is recognised by the class of its state, so it is found inside chains and wrappers too.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from optax.contrib import DifferentiallyPrivateAggregateState as DpsgdState
from optax.contrib import SAMState, ScheduleFreeState, SophiaState

from sgdjax._pytree import PyTree
from sgdjax.optim._rules import Objective, cast_like

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
#: The combinations that Optax itself cannot run, which explain an error in an update.
_LIMITS = {
    optax.LookaheadState: (
        "Nothing around optax.lookahead can read the parameters, so put weight decay and masks "
        "inside it, and nothing inside it is given the loss."
    ),
    SAMState: "optax.contrib.sam cannot be combined with a rule that needs the loss.",
    SophiaState: "optax.contrib.sophia cannot be combined with a line search.",
    DpsgdState: "optax.contrib.dpsgd must come first, and cover all the parameters.",
    optax.MaskedState: "A rule under optax.masked or optax.partition cannot evaluate the loss.",
}


class ExtraPasses(NamedTuple):
    """Put this anywhere in a rule's state to have its last step charged `passes` more passes."""

    passes: ArrayLike

    @classmethod
    def of(cls, passes: ArrayLike) -> "ExtraPasses":
        """Holds `passes` in one dtype, so that the state's type never changes."""
        return cls(jnp.asarray(passes, jnp.int32))


class AveragedState(NamedTuple):
    """The state of `averaged`.

    Attributes:
        inner_state: The rule's own.
        mean: Of the iterates before the latest.
        total: The sum of the iterates' weights. The latest has weight 1.
        steps: The steps taken.
    """

    inner_state: optax.OptState
    mean: PyTree
    total: jax.Array
    steps: jax.Array

    def including(self, latest: PyTree) -> PyTree:
        """The mean with the latest iterate in it."""

        def moved(mean: jax.Array, iterate: jax.Array) -> jax.Array:
            return mean + (1 / self.total).astype(mean.dtype) * (iterate.astype(mean.dtype) - mean)

        return jax.tree.map(moved, self.mean, latest)


class FollowsRun(optax.GradientTransformationExtraArgs):
    """A rule whose `update` also takes `run_step`, the number of steps that the run has taken."""


class ProtocolState(NamedTuple):
    """An optimizer's state, with what Optax leaves to the training loop to keep.

    Attributes:
        inner_state: The optimizer's own.
        slow: Lookahead's slow parameters, or None.
        work: The passes that SAM or Sophia made in the last step, or None.
    """

    inner_state: optax.OptState
    slow: PyTree
    work: ExtraPasses | None


def init(optimizer: optax.GradientTransformation, params: PyTree) -> optax.OptState:
    """The optimizer's first state, in a `ProtocolState` only if it needs one."""
    with _lookahead_unwarned():
        state = optimizer.init(params)
    slow = params if _find(state, optax.LookaheadState) else None
    has_opaque_sam = any(sam.cache is None for sam in _find(state, SAMState))
    work = ExtraPasses.of(0) if has_opaque_sam or _find(state, SophiaState) else None
    return state if slow is None and work is None else ProtocolState(state, slow, work)


def update(
    optimizer: optax.GradientTransformationExtraArgs,
    grad: PyTree,
    state: optax.OptState,
    params: PyTree,
    *,
    step: jax.Array,
    value: jax.Array,
    value_fn: Objective,
    example_gradients: Callable[[], PyTree],
) -> tuple[PyTree, optax.OptState]:
    """The updates to add to `params`, and the optimizer's next state.

    Args:
        optimizer: Any Optax transform.
        grad: The gradient estimate.
        state: From `init`, or from the last call.
        params: Where `grad` was taken. For lookahead these are the fast parameters.
        step: The number of steps that the run has taken.
        value: The batch's objective there.
        value_fn: The batch's objective. It is called only if the optimizer needs it.
        example_gradients: Likewise. It gives gradients along a first axis, whose mean is `grad`.
    """
    before, slow, work = state if isinstance(state, ProtocolState) else (state, None, None)
    ascents: set[int] = set()

    def grad_fn(point: PyTree, ascent: int) -> PyTree:
        ascents.add(ascent)  # SAM's loop is unrolled, so tracing it counts its gradients.
        return jax.grad(value_fn)(point)

    # SAM and the line searches raise on an extra argument that they do not know.
    extras: dict[str, Any] = {"value": value, "grad": grad, "value_fn": value_fn}
    if _find(before, SAMState):
        extras = {"grad_fn": grad_fn}
    elif _find(before, SophiaState):
        extras["obj_fn"] = value_fn
    if isinstance(optimizer, FollowsRun):
        extras["run_step"] = step
    given = example_gradients() if needs_example_gradients(before) else grad
    point = params if slow is None else optax.LookaheadParams(params, slow)
    with _explained(before):
        updates, after = optimizer.update(given, before, point, **extras)
        _require_shapes(updates, point)

    if not isinstance(state, ProtocolState):
        return updates, after
    if slow is not None:
        updates, slow = updates.fast, optax.apply_updates(slow, updates.slow)
    if work is not None:
        sophias = zip(_find(before, SophiaState), _find(after, SophiaState), strict=True)
        work = ExtraPasses.of(len(ascents) + sum(_took_hessian(*pair) for pair in sophias))
    return updates, ProtocolState(after, slow, work)


def eval_params(state: optax.OptState, params: PyTree) -> PyTree:
    """The parameters to score a run at, given its optimizer's state and its latest parameters.

    They are `params` itself, but for `averaged`, schedule-free rules, lookahead and SAM.
    """
    if isinstance(params, optax.LookaheadParams):
        params = params.slow
    elif isinstance(state, ProtocolState) and state.slow is not None:
        params = state.slow
    else:
        for part in _find(state, SAMState, ScheduleFreeState):
            if isinstance(part, ScheduleFreeState):
                whole = part._replace(z=_as_whole(part.z, params))
                params = optax.contrib.schedule_free_eval_params(whole, params)
            elif part.cache is not None:
                is_ascending = part.steps_since_sync > 0
                params = optax.tree.where(is_ascending, _as_whole(part.cache, params), params)
    for part in reversed(_find(state, AveragedState)):
        whole = part._replace(mean=_as_whole(part.mean, params))
        params = cast_like(whole.including(params), params)
    return params


def batch_passes(state: optax.OptState) -> ArrayLike:
    """Passes over the batch in the step that gave `state`, the step's own gradient included.

    Each evaluation of the objective, with or without its gradient, is one pass, and so is each
    Hessian-vector product. A dense Hessian is one for each parameter. Optax's line searches are
    counted wherever they sit in a chain. A rule that evaluates nothing gives the Python number 1.

    Example:
        >>> batch_passes(optax.adam(0.1).init(jnp.zeros(3)))
        1
    """
    passes: Any = 1
    for part in _find(state, ExtraPasses, *_LINE_SEARCHES):
        if isinstance(part, ExtraPasses):
            passes += part.passes
        else:
            passes += jnp.asarray(part.info.num_linesearch_steps, jnp.int32)
    return passes


def needs_example_gradients(state: optax.OptState) -> bool:
    """Whether the optimizer clips each example's gradient, as DP-SGD does."""
    return bool(_find(state, DpsgdState))


def is_schedule_free(state: optax.OptState) -> bool:
    """Whether the optimizer takes its steps on a second copy of the parameters, Optax's `z`."""
    return bool(_find(state, ScheduleFreeState))


def tracks_params(state: optax.OptState) -> bool:
    """Whether the optimizer keeps a copy of the parameters that rescaled updates would spoil."""
    return bool(_find(state, optax.LookaheadState, SAMState, ScheduleFreeState))


def _find(state: optax.OptState, *classes: type) -> list[Any]:
    """The parts of `state` that are of these classes, outer ones first."""
    found = []
    for part in jax.tree.leaves(state, lambda node: isinstance(node, classes)):
        if isinstance(part, classes):
            found += [part, *_find(tuple(part), *classes)]  # type: ignore[arg-type]
    return found


def _took_hessian(before: SophiaState, after: SophiaState) -> jax.Array:
    """Whether Sophia took a Hessian-vector product. Its state does not hold the interval."""
    # Hutchinson's estimator splits its key at each product. One with no state shows in `nu`.
    old, new = (
        jax.tree.leaves(x.hessian_fn_state) or jax.tree.leaves(x.nu) for x in (before, after)
    )
    return jnp.any(jnp.array([jnp.any(a != b) for a, b in zip(old, new, strict=True)]))


def _as_whole(copy: PyTree, params: PyTree) -> PyTree:
    """A rule's copy of the parameters, with `optax.flatten` or `optax.masked` undone."""
    if jax.tree_util.all_leaves([copy]):
        return ravel_pytree(params)[1](copy.ravel())

    def fill(leaf: jax.Array, own: Any) -> jax.Array:
        return leaf if isinstance(own, optax.MaskedNode) else own

    return jax.tree.map(fill, params, copy)


def _require_shapes(updates: PyTree, params: PyTree) -> None:
    """Refuses an update that `optax.apply_updates` would broadcast."""
    got, wanted = ([jnp.shape(x) for x in jax.tree.leaves(tree)] for tree in (updates, params))
    if got != wanted:
        raise ValueError(
            f"The optimizer gave updates of shape {got} for parameters of shape {wanted}."
        )


@contextlib.contextmanager
def _explained(state: optax.OptState) -> Iterator[None]:
    """Adds the likely cause to an error in the update of an optimizer that has `_LIMITS`."""
    try:
        yield
    except (AttributeError, TypeError, ValueError) as error:
        limits = " ".join(text for kind, text in _LIMITS.items() if _find(state, kind))
        if not limits or isinstance(error, jax.errors.JAXTypeError):
            raise
        raise ValueError(f"Optax cannot run this optimizer. {limits} The error: {error}") from error


@contextlib.contextmanager
def _lookahead_unwarned() -> Iterator[None]:
    """Lookahead logs a warning when it starts from one copy, which the rest of a chain needs."""

    def is_other(record: logging.LogRecord) -> bool:
        return "lookahead init" not in record.getMessage()

    logging.getLogger("absl").addFilter(is_other)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_other)
