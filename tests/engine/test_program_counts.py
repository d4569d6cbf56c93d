"""How many programs a study compiles: on an accelerator or on small data, most of the wait."""

import collections
import dataclasses

import jax
import numpy as np
import pytest

import sgdjax as sj
from sgdjax.engine import programs
from sgdjax.engine.backends.general import General
from sgdjax.engine.backends.gpu_kernel import GpuKernel
from sgdjax.engine.devices import Devices

TWELVE = [2**k for k in range(12)]
X = np.random.default_rng(0).normal(size=(2100, 6))
LINEAR = sj.problems.logistic(X, X[:, 0] + X[:, 1] ** 2 > 1, l2=0.01)
NETWORK = sj.problems.mlp(X, X[:, 0] + X[:, 1] ** 2 > 1, (16,))


@pytest.fixture
def lowered(monkeypatch):
    """Each new program's name. It is lowered for the accelerators that it is meant for."""
    names, trace, is_lowering = [], programs.Program.trace, []
    monkeypatch.setattr(programs, "_cache", collections.OrderedDict())
    kernel_block = GpuKernel.run_block

    def run_block(self, *arguments):
        if is_lowering:
            is_lowering.append("kernel")
            return kernel_block(self, *arguments)
        # The general step stands in for the kernel, which this machine may not run.
        return General(dataclasses.replace(self.tiling)).run_block(*arguments)

    def counted(self, *arguments):
        is_lowering.append(True)
        traced = trace(self, *arguments)
        for platform in ["cuda"] if "kernel" in is_lowering else ["cuda", "tpu"]:
            traced.lower(lowering_platforms=(platform,))
        is_lowering.clear()
        names.append(self.function.__name__)
        return trace(self, *arguments)

    monkeypatch.setattr(GpuKernel, "run_block", run_block)
    monkeypatch.setattr(programs.Program, "trace", counted)
    with jax.default_device(jax.devices()[0]):
        yield names


def sweep_twelve(problem, seeds=128):
    rates = np.geomspace(0.01, 1, 8)
    settings = dict(seeds=seeds, steps=2, records=2, metrics=["loss"], layout="accelerator")
    return sj.sweep(problem, batch_size=TWELVE, learning_rate=rates, **settings)


def tune(problem):
    return sj.tune(problem, batch_size=[8, 16, 32], epochs=1, seeds=4, layout="accelerator")


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernel needs jax 0.11.2")
@pytest.mark.parametrize("study, loops, measures", [(sweep_twelve, 5, 1), (tune, 1, 2)])
def test_batch_sizes_share_the_kernel(lowered, monkeypatch, study, loops, measures):
    monkeypatch.setattr(Devices, "is_hopper", True)
    study(LINEAR)
    assert collections.Counter(lowered) == {"start": 1, "advance": loops, "measure": measures}


@pytest.mark.slow
def test_small_batches_of_a_network_share_a_stack(lowered):
    sweep_twelve(NETWORK, seeds=2)
    assert collections.Counter(lowered) == {"start": 3, "advance": 4, "measure": 3}


@pytest.mark.slow
def test_tuning_a_network_takes_one_loop_for_each_batch_size(lowered):
    tune(NETWORK)
    assert collections.Counter(lowered) == {"start": 1, "advance": 3, "measure": 1}


@pytest.mark.slow
def test_on_a_cpu_a_small_tuning_takes_one_loop_for_each_method(lowered):
    methods = {"sgd": {"optimizer": sj.optim.sgd}, "adam": {"optimizer": sj.optim.adam}}
    sj.tune(LINEAR, methods, batch_size=[1, 4, 16, 64], epochs=1, layout="cpu")
    assert lowered.count("advance") == 2
