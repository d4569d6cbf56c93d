"""Backends: ways to take a block of steps. They differ in speed, and never in results."""

from sgdjax.engine.backends.base import Backend, Tile, Tiling
from sgdjax.engine.backends.dense_cpu import DenseCpu
from sgdjax.engine.backends.dense_estimators import DenseRefreshing, DenseSaga
from sgdjax.engine.backends.general import General
from sgdjax.engine.backends.gpu_kernel import GpuKernel
from sgdjax.engine.backends.network_cpu import NetworkCpu
from sgdjax.engine.backends.sparse_cpu import SparseCpu

#: A job gets the first backend that takes it. The last takes every job.
BACKENDS: list[type[Backend]] = [
    GpuKernel,
    DenseCpu,
    DenseSaga,
    DenseRefreshing,
    SparseCpu,
    NetworkCpu,
    General,
]

__all__ = ["BACKENDS", "Backend", "Tile", "Tiling"]
