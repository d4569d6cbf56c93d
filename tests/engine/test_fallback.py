"""A change in JAX that breaks a fast backend makes a sweep slower, and never wrong or dead."""

import ast
import dataclasses
import pathlib

import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import sgdjax as sj
from sgdjax.engine import dispatch
from sgdjax.engine.backends import BACKENDS, General
from sgdjax.engine.devices import Devices
from sgdjax.problems import storage

X = np.random.default_rng(0).normal(size=(64, 12))
DENSE = sj.problems.logistic(X, X[:, 0] > 0)
#: For each fast backend, a sweep that it takes.
SWEEPS = {
    "GpuKernel": dict(problem=DENSE, layout="accelerator"),
    "DenseCpu": dict(problem=DENSE),
    "DenseSaga": dict(problem=DENSE, estimator=sj.estimators.saga),
    "DenseRefreshing": dict(problem=DENSE, estimator=sj.estimators.svrg),
    "SparseCpu": dict(problem=sj.problems.logistic(scipy.sparse.csr_array(X), X[:, 0] > 0)),
    "NetworkCpu": dict(problem=sj.problems.cnn(X, X[:, 0] > 0, channels=[2])),
}
RUNS = dict(batch_size=4, learning_rate=0.1, seeds=2, steps=5, records=2, metrics=["loss"])


def moved(*_, **__):
    raise ImportError("JAX has moved this")


@pytest.mark.parametrize("stage", ["choose", "prepare", "run_block"])
@pytest.mark.parametrize("backend", BACKENDS[:-1], ids=lambda backend: backend.__name__)
def test_the_reference_takes_over_from_a_backend_that_breaks(backend, stage, monkeypatch):
    sweep = SWEEPS[backend.__name__]
    monkeypatch.setattr(storage, "_MAX_EXPANDED", 0)
    monkeypatch.setattr(Devices, "is_hopper", "layout" in sweep)
    monkeypatch.setattr(dispatch, "BACKENDS", [General])
    expected = sj.sweep(**sweep, **RUNS)

    broken = dataclasses.dataclass(frozen=True)(type("Broken", (backend,), {stage: moved}))
    monkeypatch.setattr(dispatch, "BACKENDS", [broken, General])
    with pytest.warns(UserWarning, match="Broken backend failed.*JAX has moved this"):
        xr.testing.assert_allclose(sj.sweep(**sweep, **RUNS), expected)


@pytest.mark.slow
def test_the_reference_rewrites_nothing_in_its_steps_or_its_metrics(monkeypatch):
    sweep = dict(problem=sj.problems.cnn(X, X[:, 0] > 0, channels=[3]), **RUNS)
    monkeypatch.setattr("sgdjax._traces.substitution._replaced", moved)
    with pytest.warns(UserWarning, match="NetworkCpu backend failed.*JAX has moved this"):
        result = sj.sweep(**sweep)
    monkeypatch.undo()
    xr.testing.assert_allclose(result, sj.sweep(**sweep), rtol=1e-4, atol=1e-6)


def test_only_the_gpu_kernel_imports_an_unstable_part_of_jax_at_its_top():
    def imports(path):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from (
                    f"{getattr(node, 'module', '')}.{x.name}".strip(".") for x in node.names
                )

    unstable = "jax._src", "jax.extend", "jax.experimental", "jax.interpreters"
    paths = pathlib.Path(sj.__file__).parent.rglob("*.py")
    found = {path.name for path in paths if any(x.startswith(unstable) for x in imports(path))}
    assert found == {"mosaic.py"}
