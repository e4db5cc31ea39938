"""`pdmesh doctor` and `pdmesh bench transfer` with `--device`."""

import asyncio
import contextlib
import json
import re
import sys
import threading
from unittest import mock

import pytest
from click.testing import CliRunner

from pdmesh.address import Address
from pdmesh.bench.link import reader
from pdmesh.bench.link.owner import serve_owner
from pdmesh.cli import main
from pdmesh.data.device import use_device
from tests.gpu.real import REAL_GPU
from tests.ipc.far import FarConnector
from tests.pools import filled

SETTINGS = ("--set=transfer.staging_mib=1", "--set=transfer.rdma_device=none")


def invoke(*arguments, settings=SETTINGS):
    with mock.patch("pdmesh.launch.process.start_logging"):  # or it would outlast the test
        return CliRunner().invoke(main, [*map(str, arguments), *settings], catch_exceptions=False)


def _start_owner(config, device):
    started = threading.Event()
    state = {}

    async def serve():
        use_device(device)
        async with serve_owner(Address("127.0.0.1", 0), config, device=device) as state["address"]:
            state["stop"] = threading.Event()
            started.set()
            await asyncio.to_thread(state["stop"].wait)

    state["thread"] = threading.Thread(target=asyncio.run, args=(serve(),))
    state["thread"].start()
    assert started.wait(60)
    return state


def _stop_owner(state):
    state["stop"].set()
    state["thread"].join()


@pytest.fixture
def second_process(far, monkeypatch):
    """The commands' own would not have the stand-in for a GPU."""

    @contextlib.asynccontextmanager
    async def local_owner(config, secrets=(), device=None):
        state = far.run(_start_owner, config, device, keep=True)
        yield far.call(state, "get", "address")
        await asyncio.to_thread(far.run, _stop_owner, state)

    if not REAL_GPU:
        monkeypatch.setattr(reader, "local_owner", local_owner)
        monkeypatch.setattr(sys.modules["pdmesh.cli.doctor"], "TRIAL_BYTES", 64 << 10)


@pytest.mark.system
def test_doctor_shows_the_speed_of_ipc_beside_a_copy_and_why_there_is_no_gpudirect(device, second_process):
    found = json.loads(invoke("doctor", "--device", device, "--json").stdout)
    assert found["transports"]["ipc"]["ok"]
    assert f"GB/s between two processes on {device}, bytes checked" in found["transports"]["ipc"]["detail"]
    assert "GB/s for a plain copy" in found["gpu"]["copy"]["detail"]
    assert not found["gpu"]["gpudirect"]["ok"]
    assert "rdma transport is not available" in found["gpu"]["gpudirect"]["fix"]


@pytest.mark.system
async def test_doctor_tries_a_peers_gpu_only_with_a_device(far, device):
    async with FarConnector(far, filled(device=device), staging_mib=1) as owner:
        without = await asyncio.to_thread(invoke, "doctor", "--peer", owner.address)
        with_it = await asyncio.to_thread(invoke, "doctor", "--peer", owner.address, "--device", device)
    assert re.search(r"^ipc +no +not tried", without.stdout, re.M)
    assert re.search(r"^ipc +yes +mapped its pools", with_it.stdout, re.M)
    assert "would read from it over ipc." in with_it.stdout


@pytest.mark.system
def test_bench_transfer_measures_ipc_beside_a_copy(device, second_process):
    flags = ("--size-mib=1", "--piece-kib=512", "--rounds=1", "--transport=ipc")
    shown = invoke("bench", "transfer", "--device", device, *flags).stdout
    assert re.search(r"^ipc +[\d.]+ +[\d.]+ +device copy +[\d.]+ +[\d.]+", shown, re.M)
    assert f"A plain copy within {device} moves" in shown


@pytest.mark.parametrize(
    "command", ["doctor --device", "bench transfer --device", "bench transfer --owner-device"]
)
def test_a_device_that_is_absent_is_named(command):
    result = invoke(*command.split(), "cuda:99")
    assert result.exit_code
    assert re.search(
        rf"{command.split()[-1]} is 'cuda:99', but torch .* sees \d+ CUDA devices", result.stderr
    )
