"""Estimates for models whose constants are unknown, such as neural networks.

They are measured, at given parameters or from a sweep. None is a bound.
"""

from sgdjax.diagnostics.critical import CriticalBatchSize, critical_batch_size
from sgdjax.diagnostics.estimated import Estimated
from sgdjax.diagnostics.probes import NoiseScale, noise_scale, top_curvature

__all__ = [
    "CriticalBatchSize",
    "Estimated",
    "NoiseScale",
    "critical_batch_size",
    "noise_scale",
    "top_curvature",
]
