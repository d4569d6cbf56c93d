"""Many devices and many hosts, in processes of their own."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import xarray as xr

import sgdjax as sj
from tests.support.replay import small_problem

SETTINGS = dict(batch_size=4, learning_rate=[0.1, 0.3], steps=30, records=3, metrics=["loss"])
SCRIPT = f"""
import sys, jax
folder, devices, *cluster = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", int(devices))
if cluster:
    address, process = cluster
    jax.distributed.initialize(
        address, 2, int(process), coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
import sgdjax as sj
from tests.support.replay import small_problem
settings = {{**{SETTINGS!r}, "checkpoint": folder + "/checkpoint"}}
sj.sweep(small_problem(), **{{**settings, "seeds": 1, "steps": 10, "records": 1}})
result = sj.sweep(small_problem(), **settings, seeds=7)
sj.results.save(result, f"{{folder}}/{{jax.process_index()}}.nc")
"""


def launch(folder, *argument_lists):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    environment = {k: v for k, v in environment.items() if not k.lower().endswith("_proxy")}
    processes = [
        subprocess.Popen([sys.executable, "-c", SCRIPT, folder, *arguments], env=environment)
        for arguments in argument_lists
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def assert_as_on_one_device(path, device):
    result = sj.results.load(path)
    assert result.attrs["device"] == device
    xr.testing.assert_allclose(result, sj.sweep(small_problem(), **SETTINGS, seeds=7), atol=1e-6)


def test_four_devices_run_and_extend_a_sweep_whose_seeds_they_do_not_divide(tmp_path):
    launch(tmp_path, ["4"])
    assert_as_on_one_device(tmp_path / "0.nc", "4 x cpu")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_hosts_share_the_seeds_and_each_gets_the_whole_result(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    launch(tmp_path, ["1", address, "0"], ["1", address, "1"])
    for process in (0, 1):
        assert_as_on_one_device(tmp_path / f"{process}.nc", "2 x cpu")


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator")
@pytest.mark.parametrize("name", ["nice", "shuffle", "replacement", "independent", "partition"])
def test_an_accelerator_draws_the_batches_of_the_cpu(name):
    n = 1_000_003
    options = {} if name in ("nice", "shuffle") else {"importance": np.arange(1, n + 1)}
    sampler = getattr(sj.samplers, name)(n, 64, **options)
    draw = jax.jit(jax.vmap(type(sampler).draw, (None, None, 0)))
    here = draw(sampler, jax.random.key(3), np.arange(500))
    with jax.default_device(jax.devices("cpu")[0]):
        on_cpu = draw(sampler, jax.random.key(3), np.arange(500))
    np.testing.assert_array_equal(here.indices, on_cpu.indices)
    np.testing.assert_allclose(here.weights, on_cpu.weights, rtol=1e-6)
