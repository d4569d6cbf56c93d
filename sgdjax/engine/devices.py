"""The devices, threads and hosts that a sweep runs on."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sgdjax._machine import core_count, host_memory
from sgdjax._pytree import PyTree
from sgdjax._traces.freshness import JAX_SETTINGS, jax_settings
from sgdjax._xla import cpu_options

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Devices:
    """This host's devices, which share the seeds between them.

    Attributes:
        mesh: The devices, along the axis "seed".
        is_cpu: Whether programs are shaped for a CPU, or for an accelerator.
        memory: Bytes of working memory that the sweep may use on each device.
        settings: The caller's values of JAX's per-thread settings.
    """

    mesh: Mesh
    is_cpu: bool
    memory: float
    settings: tuple[Any, ...]

    @classmethod
    def current(cls, layout: str | None = None, memory: float | None = None) -> "Devices":
        """All of this host's devices, or the one that `jax.default_device` names.

        Args:
            layout: "cpu" or "accelerator", to shape programs for another kind of device.
            memory: Bytes of working memory on each device; by default half of what it has.
        """
        chosen = jax.default_device.value
        is_one = not isinstance(chosen, str | None)
        devices = [chosen] if is_one else jax.local_devices(backend=chosen)
        statistics = devices[0].memory_stats() or {}
        memory = memory or (statistics.get("bytes_limit") or host_memory() / len(devices)) / 2
        is_cpu = (layout or devices[0].platform) == "cpu"
        return cls(Mesh(np.array(devices), ("seed",)), is_cpu, memory, jax_settings())

    @property
    def count(self) -> int:
        return self.mesh.size

    @property
    def first(self) -> Any:
        return self.mesh.devices[0]

    @property
    def description(self) -> str:
        count = self.count * jax.process_count()
        return self.first.device_kind if count == 1 else f"{count} x {self.first.device_kind}"

    @property
    def is_hopper(self) -> bool:
        """Whether these are H100 or H200 cards, under a JAX that our use of them was tried on."""
        is_card = getattr(self.first, "compute_capability", None) == "9.0"
        return is_card and "NVIDIA" in self.first.device_kind and jax.__version_info__ >= (0, 11, 2)

    @property
    def threads(self) -> int:
        """One for each core; for an accelerator, enough to compile side by side and keep it fed."""
        return max(1, core_count() // self.count) if self.is_cpu else min(core_count(), 8)

    @property
    def float_bytes(self) -> int:
        return jnp.result_type(float).itemsize

    @property
    def budget(self) -> float:
        """How many numbers one thread's task may hold on one device."""
        return self.memory / self.float_bytes / self.threads

    @property
    def precision(self) -> str | None:
        """What matrix products must ask for to get full precision. A CPU gives it unasked."""
        return None if self.is_cpu else "highest"

    @property
    def shares_host_memory(self) -> bool:
        """Whether the host can regroup the device's arrays at next to no cost."""
        return self.is_cpu and self.count == 1

    def compiler_options(
        self, is_serial: bool = False, skipped_passes: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        """XLA's options that suit any program here. The arguments are for a CPU."""
        if self.first.platform == "cpu":
            return cpu_options(is_serial, skipped_passes)
        # A step's small kernels do not fill the card, so independent ones should overlap.
        return {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"} if self.is_hopper else {}

    def everywhere(self, tree: PyTree) -> PyTree:
        """A copy on each device."""
        return self._put(tree, PartitionSpec())

    def by_seed(self, tree: PyTree) -> PyTree:
        """Arrays with the leading axes (job, seed), spread over the devices."""
        return self._put(tree, PartitionSpec(None, "seed"))

    def in_thread(self, function: Callable[[], _Result]) -> _Result:
        """Calls `function` under the caller's JAX settings, which new threads do not inherit."""
        with jax.default_device(self.first), contextlib.ExitStack() as stack:
            for setting, value in zip(JAX_SETTINGS, self.settings, strict=True):
                stack.enter_context(setting(value))
            return function()

    def _put(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        return jax.device_put(tree, NamedSharding(self.mesh, spec) if self.count > 1 else None)


def seeds_of_this_host(count: int) -> np.ndarray:
    """The positions of the seeds that this process runs."""
    return np.arange(jax.process_index(), count, jax.process_count())


def wait_for_other_hosts() -> None:
    """Returns once every process has called it."""
    share_between_hosts([np.zeros(1)])


def share_between_hosts(arrays: list[np.ndarray]) -> None:
    """Fills in, in place, the seeds that other processes ran. They lie along the first axis."""
    hosts = jax.process_count()
    if hosts == 1:
        return
    from jax.experimental import multihost_utils

    for array in arrays:
        # As bytes, because JAX would narrow 64-bit numbers on the way.
        shares = multihost_utils.process_allgather(array.reshape(-1).view(np.uint8))
        for host, share in enumerate(shares):
            array[host::hosts] = share.view(array.dtype).reshape(array.shape)[host::hosts]
