"""The link's own limit, measured by tools that operators already trust."""

import asyncio
import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import time
from collections.abc import AsyncIterator
from typing import Literal

import torch

from pdmesh.address import Address
from pdmesh.config.schema import TransferConfig
from pdmesh.data.device import on_device, synchronize
from pdmesh.data.pool import KVPool, memory_of
from pdmesh.data.rdma import perftest
from pdmesh.data.tcp.sockets import choose_congestion_control
from pdmesh.errors import Unavailable
from pdmesh.tasks import uninterruptible

Tool = Literal["iperf3", "ib_read_bw"]
PACKAGES = {"iperf3": "iperf3", "ib_read_bw": "perftest"}
TOOL_SECONDS = 30
DEVICE_COPIES = 16
CLIENT_ATTEMPTS = 50  # neither server says, unbuffered, when it has begun to listen


def server_command(tool: Tool, listen: Address, config: TransferConfig, pool: KVPool) -> list[str]:
    if tool == "ib_read_bw":
        return _ib_read_bw(config, pool, listen.port)
    return ["iperf3", "--server", "--one-off", "--bind", listen.host, "--port", str(listen.port)]


async def measure(tool: Tool, server: Address, config: TransferConfig, pool: KVPool) -> float:
    """GB/s from the server to here, the way that KV flows."""
    if tool == "ib_read_bw":
        command = _ib_read_bw(config, pool, server.port, server.host)
    else:
        with socket.socket() as sock:
            congestion = choose_congestion_control(sock)
        command = ["iperf3", "-c", server.host, "-p", str(server.port), "-Z", "-R", "-t", "1", "--json"]
        command += ["-C", congestion] if congestion else []
    for _ in range(CLIENT_ATTEMPTS):
        try:
            async with running(command) as process, asyncio.timeout(TOOL_SECONDS):
                output = (await process.communicate())[0].decode(errors="replace")
        except TimeoutError:
            raise Unavailable(f"{tool} gave no result in {TOOL_SECONDS} s: is {server} open?") from None
        if "Connection refused" not in output and "Couldn't connect" not in output:
            break
        await asyncio.sleep(0.1)
    if tool == "ib_read_bw":
        return perftest.gigabytes_per_second(output)
    try:
        return float(json.loads(output)["end"]["sum_received"]["bits_per_second"]) / 8e9
    except (ValueError, KeyError):
        raise Unavailable(f"iperf3 gave no result: {' '.join(output.split())[-200:]}") from None


def _ib_read_bw(config: TransferConfig, pool: KVPool, port: int, server: str | None = None) -> list[str]:
    """With the pool's piece size, on the NIC that the pool would use."""
    return perftest.command(
        config, pool.layout.page_bytes, port, server, regions=memory_of(pool).regions, seconds=2
    )


def memcpy(source: torch.Tensor, destination: torch.Tensor) -> float:
    """GB/s of one contiguous copy on one thread."""
    began = time.perf_counter()
    ctypes.memmove(destination.data_ptr(), source.data_ptr(), source.nbytes)
    return source.nbytes / (time.perf_counter() - began) / 1e9


def device_copy(source: torch.Tensor, destination: torch.Tensor) -> float:
    """GB/s of a contiguous copy within one GPU. It is repeated, since one takes no longer than the wait."""
    began = time.perf_counter()
    with on_device(source.device):
        for _ in range(DEVICE_COPIES):
            destination.copy_(source)
    synchronize(source.device)
    return DEVICE_COPIES * source.nbytes / (time.perf_counter() - began) / 1e9


def free_port(listen: Address) -> Address:
    """The address itself or, for port 0, one with a port that was free just now."""
    try:
        with socket.create_server(listen, family=listen.family) as sock:
            return listen._replace(port=sock.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise Unavailable(f"cannot open {listen}: {error}") from None


@contextlib.asynccontextmanager
async def running(command: list[str]) -> AsyncIterator[asyncio.subprocess.Process]:
    if not shutil.which(command[0]):
        raise Unavailable(f"{command[0]} is missing: install the package {PACKAGES[command[0]]} at both ends")
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=asyncio.subprocess.STDOUT)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            if process.returncode is None:
                os.kill(process.pid, signal.SIGKILL)  # process.kill() could reap it behind the loop's back
        await uninterruptible(process.wait())
