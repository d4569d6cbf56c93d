"""The backend for networks on a CPU: the general step, with the operations replaced that XLA is
slow at there. Convolutions become matrix products, and small products stay out of the library.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

from sgdjax._traces.products import flat_products, small_products
from sgdjax._traces.substitution import substituted
from sgdjax.engine.backends.base import Tile
from sgdjax.engine.backends.general import General
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import Job
from sgdjax.engine.rewriting import rewritten
from sgdjax.engine.workload import Workload
from sgdjax.problems import Problem


@dataclasses.dataclass(frozen=True)
class NetworkCpu(General):
    """See the module."""

    @classmethod
    def choose(
        cls, problem: Problem, job: Job, workload: Workload, devices: Devices
    ) -> Self | None:
        if not (devices.is_cpu and (workload.is_network or workload.patches)):
            return None
        return dataclasses.replace(cls._for_cpu(workload, devices), unfolds=workload.patches > 0)

    def stepper(self, problem: Problem, tile: Tile) -> Callable[..., Any]:
        # Convolutions are replaced before they are differentiated, and products afterwards.
        one_run = super().stepper(rewritten(problem, self.unfolds), tile)
        return substituted(one_run, small_products, flat_products)
