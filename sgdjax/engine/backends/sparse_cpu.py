"""The backend for SGD and SAGA on sparse rows on a CPU. A step costs its batch's entries.

XLA compiles the loops over rows and entries into one kernel. All the runs of a tile share a seed,
so an entry is read once for them all, and their weights for its feature lie side by side.
The rule's linear form gives its step sizes, and `lazy.py` does the rest of its work.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier as barrier

from sgdjax import _xla
from sgdjax._indexing import entry, with_entry
from sgdjax._pytree import PyTree
from sgdjax._traces.freshness import remembered
from sgdjax.engine.backends import linear
from sgdjax.engine.backends.base import FUSES_LOOPS, Backend, Tile, Tiling, small_loop_options
from sgdjax.engine.backends.chunks import padded
from sgdjax.engine.backends.lazy import Features, Rates, Window
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job
from sgdjax.engine.sparse_rows import side_by_side
from sgdjax.engine.step import Carry
from sgdjax.engine.workload import Workload, clip, power_of_two
from sgdjax.estimators import Minibatch
from sgdjax.estimators.saga import Saga
from sgdjax.optim.linear_form import linear_form
from sgdjax.optim.protocols import AveragedState
from sgdjax.problems import LinearProblem, Problem, SparseMatrix
from sgdjax.samplers import Batch


class _Rows(NamedTuple):
    """The rows of a block's batches, by step and place in the batch."""

    indices: jax.Array
    extents: jax.Array
    targets: jax.Array
    sample_weights: Any
    weights: jax.Array


@dataclasses.dataclass(frozen=True)
class SparseCpu(Backend):
    """See the module. Packed arrays are by feature and *column*: one run's weights for one class.

    Attributes:
        outputs: The shape of one prediction: a score for each class, or one number.
        columns: Their number, with padding.
        groups: 2 if the last feature, an intercept, has a regulariser of its own, and else 1.
    """

    outputs: tuple[int, ...]
    columns: int
    groups: int

    @classmethod
    def choose(cls, problem: Any, job: Job, workload: Workload, devices: Devices) -> Self | None:
        if not (devices.is_cpu and _is_sparse_linear(problem)):
            return None
        if not remembered((cls, job.fingerprint), lambda: _has_lazy_steps(problem, job)):
            return None
        features, *outputs = job.shapes.params.shape
        classes = math.prod(outputs)
        keeps_more = workload.table or _averages(job.shapes.optimizer_state)
        # Before 0.12, XLA makes one kernel only of a loop that reads very few numbers.
        most = 64 if FUSES_LOOPS or not (problem.has_prox or keeps_more) else 8
        # The search for a weight's bend takes as long for each column as for one alone.
        most = 1 if problem.has_prox and keeps_more else most
        tiling = Tiling.largest(workload, devices, most // classes)
        columns = tiling.points * classes
        # LLVM uses SIMD only from 32 numbers, which then take the time of about 10 without it.
        columns = columns if columns <= 12 else max(32, columns + -columns % 16)
        # A block ends with a pass over all features, which its entries should outweigh.
        entries = workload.capacity * len(problem.X.values) / problem.n
        longest = min(2**16 / workload.capacity, 2**19 / columns)
        block = power_of_two(clip(8 * features / entries, 1, longest))
        tiling = tiling.for_cpu(workload, devices, seeds=1)
        groups = 2 if np.ndim(problem.l2) or np.ndim(problem.l1) else 1
        return cls(
            dataclasses.replace(tiling, block=block, is_serial=True), (*outputs,), columns, groups
        )

    def compiler_options(self, devices: Devices) -> dict[str, Any]:
        # Before 0.11, a loop that has kept its barriers cannot be compiled into one kernel.
        return small_loop_options(devices, (_xla.LIBRARY_CALLS, _xla.TREE_REDUCTIONS))

    def pack(self, problem: Problem, carry: Carry) -> Carry:
        def packed(leaf: jax.Array) -> jax.Array:
            return side_by_side(leaf[0], self.columns) if leaf.ndim > 2 else leaf

        return jax.tree.map(
            packed, carry._replace(optimizer_state=_without_average(carry.optimizer_state))
        )

    def unpack(self, problem: Problem, carry: Carry) -> Carry:
        def unpacked(leaf: jax.Array) -> jax.Array:
            return jnp.moveaxis(self._by_point(leaf), 1, 0)[None]

        params, _, (rule, average), saga = carry
        params, average, saga = jax.tree.map(unpacked, (params, average, saga))
        if saga is not None:
            saga = saga._replace(table=saga.table.reshape(*saga.table.shape[:3], -1))
        return Carry(params, None, _with_average(rule, average), saga)

    def run_block(
        self,
        problem: Any,
        prepared: PyTree,
        tile: Tile,
        carry: Carry,
        step: jax.Array,
        batches: Batch,
        count: jax.Array,
    ) -> tuple[Carry, jax.Array]:
        params, _, (rule, average), saga = carry
        table, mean_gradient = saga or (None, None)
        indices, weights = (x[:, 0] for x in jnp.broadcast_arrays(*barrier(batches)))
        extents, *examples = problem.take(indices)
        extents = jnp.where(weights[..., None] == 0, 0, extents)  # Padding has no entries.
        rows = barrier(_Rows(indices, extents, *examples, weights))  # type: ignore[call-arg]
        # SAGA adds the regulariser's gradient exactly, whatever the batch's weights sum to.
        totals = weights.sum(-1) if saga is None else jnp.ones(len(weights))
        rule, rates = self._rates(problem, tile, rule, totals, step, count)

        def run_window(runs: Any) -> Any:
            first, features, table = runs
            window = barrier(Window.of(rates, first, count))
            steps = _Steps(self, problem, window, has_mean_gradient=saga is not None)
            ledger, table = steps.taken(rows, steps.opened(features), table)
            return window.last, steps.closed(ledger), table

        start = jnp.int32(0), Features(params, mean_gradient, average, None), table
        _, features, table = jax.lax.while_loop(lambda runs: runs[0] < count, run_window, start)
        saga = saga and saga._replace(table=table, mean=features.mean_gradient)
        carry = Carry(features.weights, None, (rule, features.average), saga)
        return carry, linear.work_in(tile, batches, count)

    def _rates(
        self, problem: Any, tile: Tile, rule: PyTree, totals: jax.Array, step: Any, count: Any
    ) -> tuple[PyTree, Rates]:
        """The rule's state after `count` steps from `step`, and what it does at each."""
        params = jax.ShapeDtypeStruct((problem.X.n_columns, *self.outputs), totals.dtype)
        # The update is linear. With these values, the new average shows both its coefficients.
        coordinate = {"gradient": 1.0, "params": [1.0, 1.0], "state": [1.0, 0.0]}.get

        def one_run(point: dict[str, Any], rule: PyTree, step: jax.Array) -> Any:
            state = _with_average(rule, params)
            form = linear_form(tile.factory.transform(point), state, params, step, coordinate)
            state = jax.tree.unflatten(jax.tree.structure(state), [x.value for x in form.state])
            rule, average = _without_average(state)
            return rule, form.step_size if average is None else jnp.append(form.step_size, average)

        def one_step(at: jax.Array, before: Any) -> Any:
            over_points = jax.vmap(one_run, (0, 0, None), axis_size=points)
            rule, found = over_points(tile.points, before[0], step + at)
            return rule, with_entry(before[1], at, found.reshape(points, -1).T)

        points, rule = self.tiling.points, jax.tree.map(lambda leaf: leaf[0], rule)
        blank = jnp.zeros((len(totals), 3 if _averages(rule) else 1, points))
        rule, found = jax.lax.fori_loop(jnp.int32(0), count, one_step, (rule, blank))
        by_column = padded(jnp.repeat(found, math.prod(self.outputs), axis=-1), self.columns)
        step_size, *averaging = jnp.unstack(by_column[:, :, None], axis=1)
        shrinkage = step_size * totals[:, None, None] * self._by_group(problem.l2)[None, :, None]
        rates = Rates(step_size, shrinkage, *(averaging or (None, None)))
        return jax.tree.map(lambda leaf: leaf[None], rule), rates

    def _by_group(self, weight: Any) -> jax.Array:
        flat = jnp.ravel(jnp.asarray(weight, float))
        return jnp.stack([flat[0], flat[-1]][: self.groups])

    def _by_point(self, array: jax.Array) -> jax.Array:
        """`array` with the axes (point, class) in place of its columns."""
        shape = self.tiling.points, *self.outputs
        return array[..., : math.prod(shape)].reshape(*array.shape[:-1], *shape)


class _Steps(NamedTuple):
    """The steps of one window. They work on a *ledger*, whose rows are the joined `Features`.

    With one array to read and then write, XLA is sure to write it in place.
    """

    backend: SparseCpu
    problem: Any
    window: Window
    has_mean_gradient: bool

    def opened(self, features: Features) -> jax.Array:
        """The ledger before the window's first step."""
        weights, mean_gradient, average, _ = features
        if average is not None:
            average = self.window.old_share * average + self.window.first_share * weights
        seen = jnp.zeros(len(weights)) if self._lags else None
        return _joined(Features(weights, mean_gradient, average, seen))

    def closed(self, ledger: jax.Array) -> Features:
        """The features after the window's last step, with their true weights."""
        count, last = len(ledger), self.window.last
        if self._lags:
            ledger = _loop(0, count, lambda j, ledger: self._visited(ledger, j, last), ledger)
        features, scale = self._split(ledger), entry(self.window.scale, last)
        scale = jnp.where(jnp.arange(count)[:, None] < count - 1, scale[:1], scale[-1:])
        return features._replace(weights=scale * features.weights, seen=None)

    def taken(self, rows: _Rows, ledger: jax.Array, table: Any) -> Any:
        """The ledger and SAGA's table after the window's steps."""
        window, (steps, capacity) = self.window, rows.indices.shape
        by_step = rows, window.scale, window.push
        # XLA fuses a step only if what it looks up is small, so steps are copied a page at a time.
        length = clip(2**12 / max(capacity, window.sign.size), 1, steps)

        def turn_page(runs: Any) -> Any:
            first = jnp.minimum(runs[0], steps - length)
            page = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, length), by_step)

            def one_step(step: jax.Array, before: Any) -> Any:
                return self._step(step, *entry(page, step - first), *before)  # type: ignore[call-arg]

            stop = jnp.minimum(first + length, window.last)
            return stop, _loop(runs[0], stop, one_step, runs[1])

        start = window.first, (ledger, table)
        return jax.lax.while_loop(lambda runs: runs[0] < window.last, turn_page, start)[1]

    def _step(
        self, step: jax.Array, rows: _Rows, scale: Any, push: Any, ledger: jax.Array, table: Any
    ) -> Any:
        """The ledger and SAGA's table after a step on `rows`."""

        def predict(place: jax.Array, before: Any) -> Any:
            def add(feature: jax.Array, value: jax.Array, sums: Any) -> Any:
                ledger = self._visited(sums[0], feature, step)
                weights = entry(ledger, feature)[: self.backend.columns]
                return ledger, _added(sums[1], self._group(feature), value * weights)

            row = entry(rows, place)
            ledger, sums = self._over_entries(row, add, (before[0], jnp.zeros_like(scale)))
            slopes = self._slopes(jnp.sum(scale * sums, axis=0), row)
            found = [slopes] if table is None else [slopes - entry(table, row.indices), slopes]
            return ledger, with_entry(before[1], place, barrier(jnp.stack(found)))

        def update(place: jax.Array, before: Any) -> Any:
            (ledger, table), (row, (change, *slopes)) = before, entry((rows, found), place)
            terms = -push * (row.weights * change)[None]
            if table is not None:
                # A row that is drawn twice finds itself stored the second time.
                old = entry(table, row.indices)
                new = jnp.where(row.weights != 0, slopes[0], old)
                new, shift = barrier(jnp.stack([new, (new - old) / self.problem.n]))[:, None]
                table = with_entry(table, row.indices, new)
                # Catching up will drift along the new mean, though this step is to take the old.
                terms = jnp.hstack(jnp.broadcast_arrays(terms + push * shift, shift))
            terms = barrier(terms)

            def add(feature: jax.Array, value: jax.Array, ledger: jax.Array) -> jax.Array:
                return _added(ledger, feature, value * entry(terms, self._group(feature)))

            return self._over_entries(row, add, ledger), table

        # All rows are predicted before any is stepped on.
        blank = jnp.zeros((len(rows.indices), 1 if table is None else 2, self.backend.columns))
        ledger, found = _loop(0, len(blank), predict, (ledger, blank))
        return _loop(0, len(blank), update, (ledger, table))

    @property
    def _lags(self) -> bool:
        """Whether more happens to a feature outside the batch than the scale takes care of."""
        return self.problem.has_prox or self.has_mean_gradient or self.window.old_share is not None

    def _split(self, ledger: jax.Array) -> Features:
        """Undoes `_joined`."""
        width, held = (
            self.backend.columns,
            (True, self.has_mean_gradient, self.window.old_share is not None),
        )
        parts = (ledger[..., first : first + width] for first in range(0, ledger.shape[-1], width))
        weights, mean_gradient, average = (next(parts) if is_held else None for is_held in held)
        return Features(weights, mean_gradient, average, ledger[..., -1].astype(jnp.int32))  # type: ignore[arg-type]

    def _visited(self, ledger: jax.Array, index: Any, step: Any) -> jax.Array:
        """The ledger with one feature caught up to `step`."""
        if not self._lags:
            return ledger
        problem, group = self.problem, self._group(index)
        if problem.has_prox:
            l1 = entry(self.backend._by_group(problem.l1), group)
            problem = dataclasses.replace(problem, l1=l1)
        old = self._split(barrier(entry(ledger, index)))
        new = barrier(_joined(self.window.caught_up(old, group, step, problem)))
        return with_entry(ledger, index, new)

    def _slopes(self, predictions: jax.Array, row: _Rows) -> jax.Array:
        def loss(prediction: jax.Array) -> jax.Array:
            return self.problem.weighted_losses(prediction, row.targets, row.sample_weights)

        slopes = jax.vmap(jax.grad(loss))(self.backend._by_point(predictions))
        return padded(slopes.ravel(), self.backend.columns)

    def _over_entries(self, row: _Rows, function: Callable[..., Any], start: Any) -> Any:
        X, (first, stop) = self.problem.X, row.extents

        def visit(place: jax.Array, before: Any) -> Any:
            # Read once, the feature keeps the loop's kernels in a chain, which XLA fuses.
            return function(barrier(entry(X.columns, place)), entry(X.values, place), before)

        return _loop(first, stop, visit, start)

    def _group(self, feature: jax.Array) -> Any:
        is_last = feature == self.problem.X.n_columns - 1
        return is_last.astype(jnp.int32) if self.backend.groups > 1 else jnp.int32(0)


def _joined(features: Features) -> jax.Array:
    seen = None if features.seen is None else features.seen.astype(float)[..., None]
    return jnp.concatenate(jax.tree.leaves(features._replace(seen=seen)), axis=-1)


def _is_sparse_linear(problem: Any) -> bool:
    """Whether its only regularisers are `l2` and `l1`, the same for all features but the last."""
    if type(problem) is not LinearProblem or not isinstance(problem.X, SparseMatrix):
        return False

    def is_even(weight: Any) -> bool:
        weight = np.asarray(weight)
        is_by_feature = weight.shape[:1] == (weight.size,) == problem.X.shape[1:]
        return not weight.ndim or (is_by_feature and np.ptp(weight[:-1]) == 0)

    is_plain = problem.penalty is None and problem.nonconvex is None and problem.y.ndim == 1
    return is_plain and is_even(problem.l2) and is_even(problem.l1)


def _has_lazy_steps(problem: Problem, job: Job) -> bool:
    """Whether the method is SGD or SAGA, with any schedule, and averaged or not."""

    params, state = job.shapes.params, job.shapes.optimizer_state

    def marker(point: dict[str, Any], state: PyTree) -> Any:
        method = job.factory.method(problem, point)
        form = linear_form(method.optimizer, state, params, jnp.int32(0))
        others, average = _without_average(
            jax.tree.unflatten(jax.tree.structure(state), form.state)
        )
        keeps_counters = all(term.is_coefficient for term in jax.tree.leaves(others))
        # The average must be of the parameters and of its own last value, and of nothing else.
        roles = sorted(role for role, _ in average.vectors) if average else ["params", "state"]
        is_lazy = form.scales_gradient and keeps_counters and roles == ["params", "state"]
        return 0 if is_lazy and method.step_kind != "subgradient" else None

    arrays = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim]
    return (
        type(job.factory.estimator) in (Minibatch, Saga)
        and len(arrays) == len(_averages(state)) <= 1
        and all(leaf.shape == params.shape for leaf in arrays)
        and jax.eval_shape(marker, job.any_point, state) is not None
    )


def _is_average(node: PyTree) -> bool:
    return isinstance(node, AveragedState)


def _averages(state: PyTree) -> list[AveragedState]:
    return [*filter(_is_average, jax.tree.leaves(state, _is_average))]


def _without_average(state: PyTree) -> tuple[PyTree, Any]:
    """A rule's state without its average of the iterates, and that average or None."""
    return _with_average(state, None), next((part.mean for part in _averages(state)), None)


def _with_average(state: PyTree, mean: Any) -> PyTree:
    def replaced(node: PyTree) -> PyTree:
        return node._replace(mean=mean) if _is_average(node) else node

    return jax.tree.map(replaced, state, is_leaf=_is_average)


def _added(matrix: jax.Array, row: Any, terms: jax.Array) -> jax.Array:
    """`matrix` with `terms` added to the start of one row."""
    return with_entry(matrix, row, entry(matrix, row)[: len(terms)] + terms)


def _loop(start: Any, stop: Any, function: Callable[..., Any], first: Any) -> Any:
    return jax.lax.fori_loop(jnp.int32(start), jnp.int32(stop), function, first)
