"""The backend for SGD and SAGA on sparse rows on a CPU. A step costs its batch's entries.

XLA compiles the loops over rows and entries into one kernel. All the runs of a tile share a seed,
so an entry is read once for them all, and their weights for its feature lie side by side.
The rule is called on scalars for its step sizes, and `lazy.py` does the rest of its work.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier as barrier

from sgdjax._fingerprint import remembered
from sgdjax._indexing import entry, with_entry
from sgdjax._pytree import PyTree
from sgdjax.engine.backends import linear
from sgdjax.engine.backends.base import FUSES_LOOPS, Backend, Tile, Tiling, small_loop_options
from sgdjax.engine.backends.lazy import Features, Rates, Window
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job
from sgdjax.engine.step import Carry
from sgdjax.engine.workload import Workload, clip, power_of_two
from sgdjax.estimators import Minibatch
from sgdjax.estimators.saga import Saga, SagaState
from sgdjax.optim import proximal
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
        if not remembered((cls, job.fingerprint), lambda: _has_lazy_steps(job)):
            return None
        features, *outputs = job.shapes.params.shape
        classes = math.prod(outputs)
        # Before 0.12, XLA makes one kernel only of a loop whose step reads very few numbers.
        is_plain = workload.updated < 2 * workload.model and not (workload.table or problem.has_prox)
        tiling = Tiling.largest(workload, devices, (64 if FUSES_LOOPS or is_plain else 8) // classes)
        columns = tiling.points * classes
        # LLVM uses SIMD only from 32 numbers, which then take the time of about 10 without it.
        columns = columns if columns <= 12 else max(32, columns + -columns % 16)
        # A block ends with a pass over all features, which its entries should outweigh.
        entries = workload.capacity * len(problem.X.values) / problem.n
        longest = min(2**16 / workload.capacity, 2**19 / columns)
        block = power_of_two(clip(16 * features / entries, 1, longest))
        tiling = tiling.for_cpu(workload, devices, seeds=1)
        groups = 2 if np.ndim(problem.l2) or np.ndim(problem.l1) else 1
        return cls(
            dataclasses.replace(tiling, block=block, is_serial=True), (*outputs,), columns, groups
        )

    def compiler_options(self, devices: Devices) -> dict[str, Any]:
        return small_loop_options(devices)

    def pack(self, problem: Problem, carry: Carry) -> Carry:
        def packed(leaf: jax.Array) -> jax.Array:
            if leaf.ndim == 2:
                return leaf
            return self._padded(jnp.moveaxis(leaf[0], 0, 1).reshape(leaf.shape[2], -1))

        return jax.tree.map(packed, carry._replace(optimizer_state=_split(carry.optimizer_state)))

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
        rule, rates = self._rates(problem, tile, rule, totals, count)

        def run_window(runs: Any) -> Any:
            first, features, table = runs
            window = barrier(Window.of(rates, first, count))
            steps = _Steps(self, problem, window)
            features, table = jax.lax.fori_loop(
                first,
                window.last,
                lambda at, runs: steps.taken(at, entry(rows, at), *runs),
                (steps.opened(features), table),
            )
            return window.last, steps.closed(features), table

        start = jnp.int32(0), Features(params, mean_gradient, average, None), table
        _, features, table = jax.lax.while_loop(lambda runs: runs[0] < count, run_window, start)
        saga = None if saga is None else SagaState(table, features.mean_gradient)
        carry = Carry(features.weights, None, (rule, features.average), saga)
        return carry, linear.work_in(tile, batches, count)

    def _rates(
        self, problem: Any, tile: Tile, rule: PyTree, totals: jax.Array, count: jax.Array
    ) -> tuple[PyTree, Rates]:
        """The rule's state after `count` steps, and what it does at each."""

        def one_run(point: dict[str, Any], rule: PyTree) -> Any:
            # The update is linear. With these values, the new average shows both its coefficients.
            state, params = _with_average(rule, jnp.array([1.0, 0.0])), jnp.ones(2)
            update, state = tile.factory.transform(point).update(jnp.ones(()), state, params)
            rule, average = _split(state)
            return rule, -update if average is None else jnp.append(-update, average)

        def one_step(at: jax.Array, before: Any) -> Any:
            rule, found = jax.vmap(one_run, axis_size=points)(tile.points, before[0])
            return rule, with_entry(before[1], at, found.reshape(points, -1).T)

        points, rule = self.tiling.points, jax.tree.map(lambda leaf: leaf[0], rule)
        blank = jnp.zeros((len(totals), 3 if _averages(rule) else 1, points))
        rule, found = jax.lax.fori_loop(jnp.int32(0), count, one_step, (rule, blank))
        by_column = self._padded(jnp.repeat(found, math.prod(self.outputs), axis=-1))
        step_size, *averaging = jnp.unstack(by_column[:, :, None], axis=1)
        shrinkage = step_size * totals[:, None, None] * self._by_group(problem.l2)[None, :, None]
        rates = Rates(step_size, shrinkage, *(averaging or (None, None)))
        return jax.tree.map(lambda leaf: leaf[None], rule), rates

    def _by_group(self, weight: Any) -> jax.Array:
        flat = jnp.ravel(jnp.asarray(weight, float))
        return jnp.stack([flat[0], flat[-1]][: self.groups])

    def _padded(self, array: jax.Array) -> jax.Array:
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, self.columns - array.shape[-1])])

    def _by_point(self, array: jax.Array) -> jax.Array:
        """`array` with the axes (point, class) in place of its columns."""
        shape = self.tiling.points, *self.outputs
        return array[..., : math.prod(shape)].reshape(*array.shape[:-1], *shape)


class _Steps(NamedTuple):
    """The steps of one window."""

    backend: SparseCpu
    problem: Any
    window: Window

    def opened(self, features: Features) -> Features:
        """The features as the window's steps take them."""
        weights, mean_gradient, average, _ = features
        if average is not None:
            average = self.window.old_share * average + self.window.first_share * weights
        lags = self.problem.has_prox or mean_gradient is not None or average is not None
        seen = jnp.zeros(len(weights), jnp.int32) if lags else None
        return Features(weights, mean_gradient, average, seen)

    def closed(self, features: Features) -> Features:
        """The features after the window's last step, with their true weights."""
        count, last = len(features.weights), self.window.last
        if features.seen is not None:
            features = _loop(0, count, lambda j, all: self._visited(all, j, last)[0], features)
        scale = entry(self.window.scale, last)
        scale = jnp.where(jnp.arange(count)[:, None] < count - 1, scale[:1], scale[-1:])
        return features._replace(weights=scale * features.weights, seen=None)

    def taken(self, step: jax.Array, rows: _Rows, features: Features, table: Any) -> Any:
        """The features and SAGA's table after a step on `rows`."""
        scale, push = entry((self.window.scale, self.window.push), step)

        def predict(place: jax.Array, before: Any) -> Any:
            def add(feature: jax.Array, value: jax.Array, sums: Any) -> Any:
                features, weights = self._visited(sums[0], feature, step)
                return features, _added(sums[1], self._group(feature), value * weights)

            row = entry(rows, place)
            features, sums = self._over_entries(row, add, (before[0], jnp.zeros_like(scale)))
            slopes = self._slopes(jnp.sum(scale * sums, axis=0), row)
            change = slopes if table is None else slopes - entry(table, row.indices)
            found = (None if table is None else slopes), change
            return features, jax.tree.map(lambda x, y: with_entry(x, place, y), before[1], found)

        def update(place: jax.Array, before: Any) -> Any:
            (features, table), (row, (slopes, change)) = before, entry((rows, found), place)
            move, shift = row.weights * change, None
            if table is not None:
                # A row that is drawn twice finds itself stored the second time.
                old = barrier(entry(table, row.indices))
                new = jnp.where(row.weights != 0, slopes, old)
                table, shift = with_entry(table, row.indices, new), (new - old) / self.problem.n
                # Catching up will drift along the new mean, though this step is to take the old.
                move -= shift
            move, shift = barrier((-push * move[None], shift))

            def add(feature: jax.Array, value: jax.Array, features: Features) -> Features:
                weights, mean_gradient = features[:2]
                weights = _added(weights, feature, value * entry(move, self._group(feature)))
                if shift is not None:
                    mean_gradient = _added(mean_gradient, feature, value * shift)
                return features._replace(weights=weights, mean_gradient=mean_gradient)

            return self._over_entries(row, add, features), table

        capacity = len(rows.indices)
        blank = jnp.zeros((capacity, self.backend.columns))
        start = features, (None if table is None else blank, blank)
        features, found = _loop(0, capacity, predict, start)
        return _loop(0, capacity, update, (features, table))

    def _slopes(self, predictions: jax.Array, row: _Rows) -> jax.Array:
        def loss(prediction: jax.Array) -> jax.Array:
            return self.problem.weighted_losses(prediction, row.targets, row.sample_weights)

        slopes = jax.vmap(jax.grad(loss))(self.backend._by_point(predictions))
        return self.backend._padded(slopes.ravel())

    def _visited(self, features: Features, index: Any, step: Any) -> tuple[Features, jax.Array]:
        """The features with one of them caught up to `step`, and its weights."""
        if features.seen is None:
            return features, entry(features.weights, index)
        problem, group = self.problem, self._group(index)
        if problem.has_prox:
            problem = dataclasses.replace(problem, l1=entry(self.backend._by_group(problem.l1), group))
        # With the barrier, XLA sees that the reads come before the writes, and writes in place.
        new = barrier(self.window.caught_up(entry(features, index), group, step, problem))
        changed = {name: getattr(new, name) for name in ("weights", "average", "seen")}
        written = {
            name: with_entry(getattr(features, name), index, value)
            for name, value in changed.items()
            if value is not None
        }
        return features._replace(**written), new.weights

    def _over_entries(self, row: _Rows, function: Callable[..., Any], start: Any) -> Any:
        X = self.problem.X
        return _loop(*row.extents, lambda k, x: function(*entry((X.columns, X.values), k), x), start)

    def _group(self, feature: jax.Array) -> Any:
        is_last = feature == self.problem.X.n_columns - 1
        return is_last.astype(jnp.int32) if self.backend.groups > 1 else jnp.int32(0)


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


def _has_lazy_steps(job: Job) -> bool:
    """Whether the method is SGD or SAGA, with any schedule, and averaged or not."""

    def marker(point: dict[str, Any]) -> Any:
        return 0 if proximal.scales_gradient(job.factory.transform(point)) else None

    state = job.shapes.optimizer_state
    arrays = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim]
    return (
        type(job.factory.estimator) in (Minibatch, Saga)
        and len(arrays) == len(_averages(state)) <= 1
        and all(leaf.shape == job.shapes.params.shape for leaf in arrays)
        and jax.eval_shape(marker, job.any_point) is not None
    )


def _is_average(node: PyTree) -> bool:
    return isinstance(node, AveragedState)


def _averages(state: PyTree) -> list[AveragedState]:
    return [*filter(_is_average, jax.tree.leaves(state, _is_average))]


def _split(state: PyTree) -> tuple[PyTree, Any]:
    """A rule's state without its average of the iterates, and that average or None."""
    return _with_average(state, None), next((part.mean for part in _averages(state)), None)


def _with_average(state: PyTree, mean: Any) -> PyTree:
    def replaced(node: PyTree) -> PyTree:
        return node._replace(mean=mean) if _is_average(node) else node

    return jax.tree.map(replaced, state, is_leaf=_is_average)


def _added(array: jax.Array, index: Any, term: jax.Array) -> jax.Array:
    return with_entry(array, index, entry(array, index) + term)


def _loop(start: Any, stop: Any, function: Callable[..., Any], first: Any) -> Any:
    return jax.lax.fori_loop(jnp.int32(start), jnp.int32(stop), function, first)
