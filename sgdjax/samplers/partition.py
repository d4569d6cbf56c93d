"""Batches that are one of a fixed list of sets: a partition's blocks, or any subsets."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._arguments import whole_number
from sgdjax._indexing import lookup
from sgdjax._pytree import pytree, static
from sgdjax.samplers.base import (
    Batch,
    Importance,
    Sampler,
    SecondMoments,
    checked_rows,
    checked_sizes,
    normalized_importance,
    positive_array,
    require_concrete,
)
from sgdjax.samplers.hashing import AliasTable, choose, stream


@pytree
class Consecutive(Sampler):
    """A uniform choice among blocks of `block_size` consecutive rows. The last can be short."""

    block_size: Any
    n: int = static()
    capacity: int = static()

    can_pad = True
    name = "partition"

    @property
    def batch_size(self) -> Any:  # type: ignore[override]
        return _whole_if_possible(self.n / self._blocks)

    def draw(self, key: jax.Array, step: ArrayLike) -> Batch:
        size = jnp.asarray(self.block_size, jnp.int32)
        start = choose(stream(key, step), 0, self._blocks) * size
        slots = jnp.arange(self.capacity, dtype=jnp.int32)
        is_used = slots < jnp.minimum(size, self.n - start)
        weight = jnp.asarray(self._blocks, float) / self.n
        return Batch(start + jnp.where(is_used, slots, 0), jnp.where(is_used, weight, 0))

    def second_moments(self) -> SecondMoments:
        n, count = self.n, int(self._blocks)
        edges = _even_edges(n, int(self.block_size))
        return _set_moments(n, np.arange(n), edges, np.full(count, 1 / count))

    @property
    def _blocks(self) -> Any:
        return (self.n - 1) // self.block_size + 1


@pytree
class Listed(Sampler):
    """A weighted choice among sets, where set j is `members[edges[j] : edges[j + 1]]`.

    The tables over sets are padded to the length of `members`, so that partitions stack.
    """

    batch_size: Any
    table: AliasTable
    probabilities: Any
    edges: Any
    members: Any
    member_weights: Any
    n: int = static()
    capacity: int = static()

    can_pad = True

    def draw(self, key: jax.Array, step: ArrayLike) -> Batch:
        chosen = self.table.choose(stream(key, step), 0)
        start, stop = lookup(self.edges, chosen), lookup(self.edges, chosen + 1)
        slots = jnp.arange(self.capacity, dtype=jnp.int32)
        is_used = slots < stop - start
        places = jnp.where(is_used, start + slots, 0)
        weights = jnp.where(is_used, lookup(self.member_weights, places), 0)
        return Batch(lookup(self.members, places), weights)

    def second_moments(self) -> SecondMoments:
        count = int(self.table.count)
        edges = np.asarray(self.edges)[: count + 1]
        probabilities = np.asarray(self.probabilities, np.float64)[:count]
        return _set_moments(self.n, np.asarray(self.members), edges, probabilities)

    @property
    def name(self) -> str:
        return "partition" if len(self.members) == self.n else "subsets"

    @property
    def is_padded(self) -> bool:
        sizes = np.diff(np.asarray(self.edges)[: int(self.table.count) + 1])
        return bool(np.any(sizes != self.capacity))


def partition(
    n: int,
    batch_size: Any = None,
    *,
    importance: Importance = None,
    blocks: Iterable[Any] | None = None,
    capacity: int | None = None,
) -> Sampler:
    """Splits the rows into fixed blocks, and draws one block a step.

    A block is `batch_size` consecutive rows, the last being shorter if need be, so
    shuffle sorted data first. The sampler's own `batch_size` is the mean size of a draw.

    Args:
        n: The number of rows.
        batch_size: Rows in a block. Without `importance`, it may be traced if `capacity` is given.
        importance: A positive score for each row, which a block sums, or for each block; or a
            function of the batch size that gives them. Without it, blocks are equally likely.
        blocks: Your own blocks, in place of `batch_size`: lists that hold every row once.
        capacity: The length to pad batches to. Samplers of one capacity stack and vmap.

    Example:
        >>> import sgdjax as sj
        >>> sampler = sj.samplers.partition(4, blocks=[[0, 2], [1, 3]], importance=[1, 3])
        >>> sampler.second_moments().inclusion
        array([0.25, 0.75, 0.25, 0.75])
    """
    if (blocks is None) == (batch_size is None):
        raise ValueError("partition takes either a batch_size or blocks=, so give just one.")
    if blocks is None:
        n, batch_size, capacity = checked_sizes(n, batch_size, capacity)
        if importance is None:
            return Consecutive(batch_size, n, capacity)
        require_concrete(batch_size, "importance")
        members, edges = np.arange(n), _even_edges(n, batch_size)
    else:
        n = checked_rows(n)
        members, edges = _flattened("blocks", blocks, n)
        _require_partition(n, members, edges)
    count = len(edges) - 1
    importance = np.ones(count) if importance is None else importance
    scores = normalized_importance(importance, batch_size or n / count, n, count)
    if len(scores) == n:
        scores = np.add.reduceat(scores[members], edges[:-1])
    return _listed(n, members, edges, scores, capacity)


def subsets(
    n: int, sets: Iterable[Any], probabilities: Any = None, *, capacity: int | None = None
) -> Sampler:
    """An arbitrary sampling, given as a list of subsets of the rows with their probabilities.

    A drawn row has the weight `1 / (n p_i)`, where p_i is the probability of the sets that hold it.

    Args:
        n: The number of rows.
        sets: Lists of distinct rows. They may overlap or be empty, and must cover every row.
        probabilities: One for each set, summing to 1. By default the sets are equally likely.
        capacity: The length to pad batches to.

    Example:
        >>> import sgdjax as sj
        >>> sj.samplers.subsets(3, [[0, 1], [1, 2], []], [0.5, 0.25, 0.25]).batch_size
        1.5
    """
    n = checked_rows(n)
    members, edges = _flattened("sets", sets, n)
    count = len(edges) - 1
    if probabilities is None:
        probabilities = np.full(count, 1 / count)
    probabilities = positive_array("probabilities", probabilities, count)
    if abs(probabilities.sum() - 1) > 1e-6:
        raise ValueError(f"probabilities must sum to 1, but sum to {probabilities.sum():.7g}.")
    return _listed(n, members, edges, normalized_importance(probabilities, None, count), capacity)


def _listed(
    n: int, members: np.ndarray, edges: np.ndarray, probabilities: np.ndarray, capacity: int | None
) -> Listed:
    sizes = np.diff(edges)
    largest, length = int(sizes.max()), max(len(members), len(sizes))
    spare = (0, length - len(sizes))
    return Listed(
        _whole_if_possible(float(probabilities @ sizes)),
        AliasTable.build(probabilities, length),
        np.pad(probabilities, spare),
        np.pad(edges, spare).astype(np.int32),
        members.astype(np.int32),
        1 / (n * _inclusion(members, edges, probabilities)[members]),
        n,
        largest if capacity is None else whole_number("capacity", capacity, minimum=largest),
    )


def _set_moments(
    n: int, members: np.ndarray, edges: np.ndarray, probabilities: np.ndarray
) -> SecondMoments:
    import scipy.sparse

    # Scaled so that a partition's groups are its plain blocks.
    inclusion = _inclusion(members, edges, probabilities)
    factors = np.repeat(probabilities, np.diff(edges)) / inclusion[members]
    groups = scipy.sparse.csr_array((factors, members, edges), (len(probabilities), n), copy=True)
    return SecondMoments(0.0, 1 / (n**2 * probabilities), inclusion, groups)


def _even_edges(n: int, block_size: int) -> np.ndarray:
    return np.append(np.arange(0, n, block_size), n)


def _inclusion(members: np.ndarray, edges: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.bincount(members, np.repeat(probabilities, np.diff(edges)))


def _flattened(name: str, sets: Iterable[Any], n: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of all the sets, and where each set starts."""
    if not isinstance(sets, Iterable):
        raise ValueError(f"{name} must be lists of rows, such as [[0, 1], [2]], but got {sets!r}.")
    arrays = []
    for place, rows in enumerate(sets):
        array = np.asarray(sorted(rows) if isinstance(rows, set | frozenset) else rows)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise ValueError(f"{name}[{place}] must be a list of row numbers, not {rows!r:.60}.")
        outside = array[(array < 0) | (array >= n)]
        if outside.size:
            raise ValueError(
                f"{name}[{place}] holds row {outside[0]}, but rows run from 0 to {n - 1}."
            )
        if len(np.unique(array)) < len(array):
            raise ValueError(f"{name}[{place}] holds a row twice. List each row once.")
        arrays.append(array.astype(np.int64))
    members = np.concatenate([np.zeros(0, np.int64), *arrays])
    missing = np.flatnonzero(np.bincount(members, minlength=n) == 0)
    if missing.size:
        raise ValueError(
            f"The {name} miss {missing.size} of the {n} rows, first row {missing[0]}, which would "
            "bias the gradient. Cover every row."
        )
    return members, np.cumsum([0, *map(len, arrays)])


def _require_partition(n: int, members: np.ndarray, edges: np.ndarray) -> None:
    if len(members) > n:
        raise ValueError(
            f"The blocks overlap: row {np.argmax(np.bincount(members))} is in more than one. "
            "Put each row in one block, or use sj.samplers.subsets."
        )
    if not np.all(np.diff(edges)):
        raise ValueError(f"blocks[{np.argmin(np.diff(edges))}] is empty. Leave it out.")


def _whole_if_possible(size: Any) -> Any:
    is_whole = isinstance(size, float) and abs(size - round(size)) <= 1e-12 * size
    return round(size) if is_whole else size
