"""Which devices, threads and hosts a sweep runs on."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sgdjax._machine import host_memory
from sgdjax._pytree import PyTree

_Result = TypeVar("_Result")
# What a `with` block sets holds only in its own thread.
_INHERITED_SETTINGS: list[Any] = [
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.debug_nans,
    jax.debug_infs,
    jax.log_compiles,
]


@dataclasses.dataclass(frozen=True, eq=False)
class Devices:
    """This host's devices, side by side along the seed axis."""

    mesh: Mesh
    settings: list[Any]

    @classmethod
    def current(cls) -> "Devices":
        """All of this host's devices, or the one that `jax.default_device` names."""
        chosen = jax.default_device.value
        if chosen is None or isinstance(chosen, str):
            devices = jax.local_devices(backend=chosen)
        else:
            devices = [chosen]
        return cls(Mesh(np.array(devices), ("seed",)), [x.value for x in _INHERITED_SETTINGS])

    @property
    def platform(self) -> str:
        return self.mesh.devices[0].platform

    @property
    def description(self) -> str:
        count = self.mesh.size * jax.process_count()
        kind = self.mesh.devices[0].device_kind
        return kind if count == 1 else f"{count} x {kind}"

    def memory(self) -> int:
        """Bytes that each device has."""
        statistics = self.mesh.devices[0].memory_stats()
        if not statistics or "bytes_limit" not in statistics:
            return host_memory() // self.mesh.size
        return statistics["bytes_limit"]

    def everywhere(self, tree: PyTree) -> PyTree:
        """A copy on each device."""
        return self._put(tree, PartitionSpec())

    def by_seed(self, tree: PyTree) -> PyTree:
        """Arrays with the leading axes (lane, seed), spread over the devices."""
        return self._put(tree, PartitionSpec(None, "seed"))

    def in_thread(self, function: Callable[[], _Result]) -> _Result:
        """Calls `function` under the caller's JAX settings, which new threads do not inherit."""
        with jax.default_device(self.mesh.devices[0]), contextlib.ExitStack() as stack:
            for setting, value in zip(_INHERITED_SETTINGS, self.settings, strict=True):
                stack.enter_context(setting(value))
            return function()

    def _put(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        if self.mesh.size == 1:
            return jax.device_put(tree)
        return jax.device_put(tree, NamedSharding(self.mesh, spec))


def rows_of_this_host(count: int) -> np.ndarray:
    """The places of the seeds that this process runs."""
    return np.arange(jax.process_index(), count, jax.process_count())


def wait_for_other_hosts() -> None:
    """Returns once every process has called it."""
    share_between_hosts([np.zeros(1)])


def share_between_hosts(arrays: list[np.ndarray]) -> None:
    """Fills in, in place, the rows that other processes ran."""
    hosts = jax.process_count()
    if hosts == 1:
        return
    from jax.experimental import multihost_utils

    for array in arrays:
        # As bytes, because JAX would narrow 64-bit numbers on the way.
        shares = multihost_utils.process_allgather(array.reshape(-1).view(np.uint8))
        for host, share in enumerate(shares):
            array[host::hosts] = share.view(array.dtype).reshape(array.shape)[host::hosts]
