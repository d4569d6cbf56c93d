"""The compiled programs of a sweep, and the cache that keeps them for the next.

A program is kept under the fingerprint of what it computes, never under a function's identity.
So a changed variable compiles anew, and a rebuilt but equal optimizer does not. Runs cross a
program's boundary as lists of plain arrays, whose first axis holds the stacked jobs.
"""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from sgdjax import _xla
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree
from sgdjax._traces.freshness import afresh, types_of
from sgdjax._traces.jaxprs import constant_bytes, operations_in
from sgdjax.engine import loop
from sgdjax.engine.backends import Backend, Tile
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job
from sgdjax.engine.metric_tiling import MetricTiling
from sgdjax.engine.metrics import Metrics, Snapshot, measure_group, measure_in_place
from sgdjax.engine.step import plain, typed_like
from sgdjax.problems import Problem

#: The cache drops the least recently used programs beyond this size.
CACHE_BYTES = 2**28
# About what XLA keeps for a small program, beside the arrays that are compiled into it.
_PROGRAM_BYTES = 2**21
_LAPACK_PRIMITIVES = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve"}
_BY_SEED, _BY_STOP_AND_SEED = P(None, "seed"), P(None, None, "seed")
_TILE = Tile(P(), P(), _BY_SEED)  # type: ignore[arg-type]


@dataclasses.dataclass
class _Executable:
    """An entry of the cache. It is blank until the thread that holds `lock` has compiled it."""

    call: Any = None
    size: int = 0
    runs_alone: bool = False
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


_cache: collections.OrderedDict[Hashable, _Executable] = collections.OrderedDict()
_cache_lock, _running_alone = threading.Lock(), threading.Lock()
# Threads cannot trace side by side. In turn, one program compiles while the next is traced.
_tracing = threading.RLock()


@dataclasses.dataclass(eq=False)
class Program:
    """A function that is compiled when first needed. All its calls must have the same shapes.

    Attributes:
        function: Takes pytrees.
        key: Gives all that decides what it computes, but the shapes of its arguments.
        devices: Where it runs.
        options: For XLA.
        donate_argnum: The position of an argument whose memory the results take over.
    """

    function: Callable[..., Any]
    key: Callable[[], Hashable]
    devices: Devices
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    donate_argnum: int | None = None
    _executable: _Executable | None = None

    def __call__(self, *arguments: PyTree) -> Any:
        """Runs to its end, so that a cancelled sweep leaves no queue behind."""
        executable = self.compile(*arguments)
        with _running_alone if executable.runs_alone else contextlib.nullcontext():
            return jax.block_until_ready(executable.call(*jax.tree.leaves(arguments)))

    def compile(self, *arguments: PyTree, waits: bool = True) -> _Executable:
        """Compiles for arguments of these shapes, unless the cache has the program.

        If another thread is at it already, this one `waits` for that or else returns at once.
        """
        if self._executable:
            return self._executable
        devices = self.devices
        with _tracing:
            key = self.key(), types_of(arguments), devices.mesh, devices.is_cpu, devices.settings
        with _cache_lock:
            executable = _cache.setdefault(key, _Executable())
            _cache.move_to_end(key)
        if executable.lock.locked() and not waits:
            return executable
        with executable.lock:
            if executable.call is None:
                with _tracing:
                    traced = self.trace(*arguments)
                    lowered = traced.lower()
                executable.runs_alone = _could_deadlock(traced.jaxpr.jaxpr, devices)
                executable.size = _PROGRAM_BYTES + 2 * constant_bytes(traced.jaxpr)
                executable.call = _xla.compiled(lowered, self.options)
                _trim_cache()
        self._executable = executable
        return executable

    def trace(self, *arguments: PyTree) -> Any:
        """JAX's trace of the function, with the leaves of the pytrees as its arguments."""
        leaves, structure = jax.tree.flatten(arguments)
        function, precision = self.function, self.devices.precision

        def on_leaves(*leaves: Any) -> Any:
            with full_precision(precision):
                return function(*jax.tree.unflatten(structure, leaves))

        on_leaves.__name__ = function.__name__
        owners = [at for at, argument in enumerate(arguments) for _ in jax.tree.leaves(argument)]
        donated = [place for place, owner in enumerate(owners) if owner == self.donate_argnum]
        with afresh(arguments):
            return jax.jit(on_leaves, donate_argnums=donated).trace(*leaves)


def start_program(job: Job, backend: Backend, devices: Devices) -> Program:
    """`loop.start`, from (problem, tile) to the leaves of the carry."""
    points = backend.tiling.points

    def start(problem: Problem, tile: Tile) -> list[jax.Array]:
        return _leaves(loop.start(problem, tile, points))

    spread = _over_jobs_and_devices(start, devices, (), _BY_SEED)
    # This runs once a seed. Optimising a small model's random draws costs more than it saves.
    is_small = sum(leaf.size for leaf in jax.tree.leaves(job.shapes)) < 2**16
    options = {"xla_backend_optimization_level": 0} if devices.is_cpu and is_small else {}
    # The fingerprint covers all that a start reads of the sampler, so batch sizes can share one.
    key = "start", job.start_fingerprint, tuple(sorted(job.points)), points
    return Program(spread, lambda: key, devices, options)


def advance_program(job: Job, backend: Backend, devices: Devices) -> Program:
    """`loop.advance`, from ((problem, prepared), tile, carry, step, stops) to its results."""
    shapes = job.shapes

    def advance(data: Any, tile: Tile, carry: list[jax.Array], step: Any, stops: Any) -> Any:
        (problem, prepared), runs = data, _tree(shapes, carry)
        runs, snapshots, work = loop.advance(backend, problem, prepared, tile, runs, step, stops)
        return _leaves(runs), _leaves(snapshots), work

    outputs = _BY_SEED, _BY_STOP_AND_SEED, _BY_STOP_AND_SEED
    spread = _over_jobs_and_devices(advance, devices, (_BY_SEED, P(), P()), outputs)
    options = backend.compiler_options(devices)
    key = (
        backend,
        job.fingerprint,
        tuple(sorted(job.points)),
        jax.tree.structure(job.factory.sampler),
    )
    return Program(spread, lambda: key, devices, options, donate_argnum=2)


def measure_program(
    job: Job, fingerprint: Callable[[], str], tiling: MetricTiling, devices: Devices
) -> Program:
    """`measure_group` or `measure_in_place`, as `tiling` says, on the leaves of snapshots."""
    shapes = Snapshot(job.shapes.params, job.shapes.model_state)
    function: Any = measure_group if tiling.group else measure_in_place

    def measure(problem: Problem, metrics: Metrics, snapshots: list[jax.Array], *count: Any) -> Any:
        return function(problem, metrics, _tree(shapes, snapshots), *count, tiling)

    options = devices.compiler_options(tiling.is_serial, tiling.skipped_passes)
    return Program(measure, lambda: (tiling, fingerprint()), devices, options)


def _leaves(tree: PyTree) -> list[jax.Array]:
    return [plain(leaf) for leaf in jax.tree.leaves(tree)]


def _tree(shapes: PyTree, leaves: list[jax.Array]) -> PyTree:
    """Undoes `_leaves`."""
    return jax.tree.map(typed_like, shapes, jax.tree.unflatten(jax.tree.structure(shapes), leaves))


def _over_jobs_and_devices(
    function: Callable[..., Any], devices: Devices, other_inputs: tuple[P, ...], outputs: Any
) -> Callable[..., Any]:
    """Maps `function(data, tile, ...)` over stacked jobs, and spreads its seeds over devices."""

    def over_jobs(data: PyTree, tile: Tile, *rest: Any) -> Any:
        if len(tile.seeds) > 1:
            return jax.vmap(lambda *own: function(data, *own))(tile, *rest)
        # Vmapping the step would make every branch on it run both of its sides.
        alone = function(data, *jax.tree.map(lambda leaf: leaf[0], (tile, *rest)))
        return jax.tree.map(lambda leaf: leaf[None], alone)

    over_jobs.__name__ = function.__name__
    if devices.count == 1:
        return over_jobs
    inputs, mesh = (P(), _TILE, *other_inputs), devices.mesh
    return jax.shard_map(over_jobs, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _could_deadlock(jaxpr: Any, devices: Devices) -> bool:
    """Whether two such programs, run side by side, could wait for each other for ever.

    Programs that span devices must reach them all in one order. And on a CPU, a batched LAPACK
    call blocks one of XLA's threads while the others work on it, so all can be blocked at once.
    """
    is_cpu = devices.first.platform == "cpu"
    return devices.count > 1 or (is_cpu and bool(operations_in(jaxpr) & _LAPACK_PRIMITIVES))


def _trim_cache() -> None:
    with _cache_lock:
        while len(_cache) > 1 and sum(entry.size for entry in _cache.values()) > CACHE_BYTES:
            _cache.popitem(last=False)
