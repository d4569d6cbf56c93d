"""How the measuring of snapshots is cut up. It decides speed and memory, never values."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

from sgdjax import _xla
from sgdjax._machine import readable_bytes
from sgdjax.engine import derivatives, sparse_rows
from sgdjax.engine.backends import Backend, Tiling
from sgdjax.engine.backends.base import CHEAP_PADDING, SMALL_LOOP_PASSES
from sgdjax.engine.devices import Devices
from sgdjax.engine.workload import Workload, clip, even_part
from sgdjax.problems import Problem, SparseMatrix

if TYPE_CHECKING:
    from sgdjax.engine.metrics import Metrics

# How many copies of the parameters, and of one row's activations, such a metric holds.
_COPIES_OF_PARAMS, _COPIES_OF_ACTIVATIONS = 8, 4


class DerivativeTiling(NamedTuple):
    """What the metrics that take derivatives hold at once.

    Attributes:
        snapshots: The most that are differentiated side by side.
        rows: Examples in one backward pass.
        gradients: Separate gradients of each snapshot, which the noise scale compares.
    """

    snapshots: int = 1
    rows: int = derivatives.MODEL_BATCH_SIZE
    gradients: int = 1

    @classmethod
    def choose(cls, problem: Problem, workload: Workload, devices: Devices) -> "DerivativeTiling":
        fixed = _COPIES_OF_PARAMS * workload.model
        row = workload.example + _COPIES_OF_ACTIVATIONS * (workload.activations + workload.patches)
        # The runs themselves keep the other half.
        room, rows = devices.budget / 2, derivatives.MODEL_BATCH_SIZE
        if workload.is_separable or workload.is_linear:
            rows = clip((room - fixed) / row, 1, 256 if devices.is_cpu else 4096)
        rows = min(rows, problem.n)
        if (needed := fixed + rows * row) > room:
            raise ValueError(
                f"The metrics that take derivatives need about "
                f"{readable_bytes(needed / room * devices.memory)}, but the sweep may use "
                f"{readable_bytes(devices.memory)}. Pass a larger memory= if the device has it."
            )
        # More would not be faster: a CPU would leave its cache, and an accelerator is full.
        room = min(room, 2**20 if devices.is_cpu else 2**28)
        snapshots, size = clip(room / needed, 1), derivatives.noise_batch_size(problem)
        gradients = (room / snapshots - fixed) / (2 * workload.model + size * row)
        return cls(snapshots, rows, even_part(problem.n // size, gradients))


@dataclasses.dataclass(frozen=True)
class MetricTiling:
    """How the measuring is cut up.

    Attributes:
        rows: Examples in one matrix product.
        group: Snapshots that the host gathers for one call. None measures each tile's in place.
        is_serial: Whether each operation keeps to one core of a CPU.
        skipped_passes: Those of XLA's passes for a CPU that would make this program slower.
        unfolds: Whether convolutions are computed as matrix products.
        is_sparse: Whether the data come as `sparse_rows.by_length` gives them.
        shares_products: Whether a group is measured side by side, and not one after another.
        derivative: How the metrics that take derivatives are cut up.
    """

    rows: int
    group: int | None
    is_serial: bool = False
    skipped_passes: tuple[str, ...] = ()
    unfolds: bool = False
    is_sparse: bool = False
    shares_products: bool = True
    derivative: DerivativeTiling = dataclasses.field(default_factory=DerivativeTiling)

    @classmethod
    def choose(
        cls,
        problem: Problem,
        metrics: "Metrics",
        workload: Workload,
        backend: Backend,
        devices: Devices,
    ) -> "MetricTiling":
        tiling = backend.tiling
        chosen = cls._for_losses(problem.n, metrics.passes, workload, tiling, devices)
        # The metrics rewrite no more than the steps do, so that the reference rewrites nothing.
        chosen = dataclasses.replace(chosen, unfolds=backend.unfolds)
        if not metrics.differentiating:
            return chosen._if_sparse(problem, metrics, workload, tiling)
        derivative = DerivativeTiling.choose(problem, workload, devices)
        return dataclasses.replace(chosen, derivative=derivative)

    def data(self, problem: Problem, metrics: "Metrics") -> tuple[Problem, "Metrics"]:
        """The problem and the metrics in the form that they are measured in."""
        if not self.is_sparse:
            return problem, metrics
        held_out: Any = {
            name: sparse_rows.by_length(data.on_device()) for name, data in metrics.held_out.items()
        }
        return sparse_rows.by_length(problem), dataclasses.replace(metrics, **held_out)

    def _if_sparse(
        self, problem: Any, metrics: "Metrics", workload: Workload, tiling: Tiling
    ) -> "MetricTiling":
        """The tiling for sparse products, if those are faster; or else this one."""
        is_alike = all(type(data) is type(problem) for data in metrics.held_out.values())
        if not (self.group and is_alike and sparse_rows.is_sparse(problem)):
            return self
        group, classes = self.group, workload.model // problem.X.shape[1]
        if isinstance(problem.X, SparseMatrix):
            at_record = min(tiling.seeds_per_task, workload.seeds) * workload.points
            group = even_part(at_record, min(64 / classes, 2**22 / workload.model))
        elif classes > 1 or group < 64 or problem.X.size < 2**20:
            return self  # The dense product suits many classes, and little work pays for no copy.
        # More weights than this would leave the L1 cache.
        group = min(group, 128)
        return MetricTiling(
            sparse_rows.ROWS, group, self.is_serial, SMALL_LOOP_PASSES, is_sparse=True
        )

    @classmethod
    def _for_losses(
        cls, n: int, passes: int, workload: Workload, tiling: Tiling, devices: Devices
    ) -> "MetricTiling":
        """For snapshots that each cost so many passes over `n` examples."""
        example, activations = workload.example, workload.activations + workload.patches
        if not devices.shares_host_memory:
            row = example + workload.jobs * tiling.seeds * tiling.points * activations
            return cls(clip(min(2**28, devices.budget / 2) / row, 1, n), None)
        # The predictions should stay in the L2 cache, unless long rows pay for more.
        cached, rows = 2**11 * (128 + example), 512 if example > 256 else 256
        most = min(clip(cached / (rows * activations), 16, 512), clip(2**21 / workload.model, 1))
        at_record = min(tiling.seeds_per_task, workload.seeds) * workload.points
        count, cost = at_record * (workload.records - 1) + 1, passes * n * workload.model
        # A group of the usual size needs no new program, but its padding is work for nothing.
        group, costly = min(most, 128), 25 * CHEAP_PADDING
        if count * cost > 2 * costly or (group - count) * cost > costly / 5:
            # Every segment ends on a padded group, so keep it quick, unless one record fills it.
            group = even_part(count, min(most, max(costly / cost, at_record + 1)))
        is_serial = workload.seeds >= devices.threads
        if not workload.is_linear:
            # Other models' snapshots share no product, so a group only spreads the cost of a call.
            cheap = 2**22 / (n * (workload.model + activations))
            if workload.has_matrices and cheap < 16:
                rows, group = clip(cached / activations, 64, rows), even_part(count, 16 * cheap)
                return cls(rows, group, is_serial, shares_products=False)
            group = clip(cheap, 1, most)
        is_multiclass = workload.is_linear and workload.has_matrices
        return cls(
            clip(cached / (group * activations), 64, rows),
            group,
            is_serial,
            skipped_passes=(_xla.LIBRARY_CALLS,) if is_multiclass else (),
        )
