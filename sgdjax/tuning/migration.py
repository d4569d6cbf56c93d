"""Finds and reads the race files of format 1, which sgdjax 0.2.0 wrote."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from sgdjax._traces.fingerprints import fingerprint, trace_fingerprint
from sgdjax.engine.jobs import JobResults
from sgdjax.engine.step import key_of
from sgdjax.samplers.base import Batch, uniform_weights
from sgdjax.samplers.uniform import Shuffle, Uniform
from sgdjax.sweeping.provenance import Identity
from sgdjax.sweeping.stored_runs import StoredRuns, points_of, reading

PATTERN = "tune1-*.npz"


def file_name(identity: Identity, sampler: Any, terms: Any, runs: list[Any]) -> str:
    """The name that such a race had: a hash of its traces, and of the versions of the libraries."""
    traces = dict(identity["traces"])
    if isinstance(sampler, Uniform):
        draws = trace_fingerprint(_draw, sampler, key_of(0), np.int32(0))
        traces["sampler"] = f"{traces['sampler'].partition('-')[0]}-{draws}"
    versions = identity["versions"] | {"sgdjax": "0.2.0"}
    released = {**identity, "traces": traces, "versions": versions}
    return PATTERN.replace("*", fingerprint([(released, terms), *runs]))


def read(path: Path, results: JobResults) -> StoredRuns:
    """The file holds arrays by position, and nothing of its job."""
    job, count = results.job, len(results.params)
    with reading(path) as file:
        step, values, work, *leaves = (file[f"arr_{index}"] for index in range(len(file)))
        runs = step, values, work, leaves[:count], leaves[count:]
        return StoredRuns(job.seeds, points_of(job), job.stops, *runs)


def _draw(sampler: Uniform, key: Any, step: Any) -> Batch:
    """The same batch as `sampler.draw`, by the very operations that 0.2.0 hashed."""
    n, length = sampler.n, sampler.capacity
    if isinstance(sampler, Shuffle):
        epoch, start = sampler._place(jnp.asarray(step, jnp.uint32))
        slots = jnp.arange(length, dtype=jnp.uint32) % np.uint32(n)
        indices = sampler._rows_from(key, epoch, start + slots)
    else:
        indices = sampler._indices(key, step, jnp.arange(length, dtype=jnp.int32) % n)
    return Batch(indices, uniform_weights(sampler.batch_size, jnp.arange(length, dtype=jnp.int32)))
