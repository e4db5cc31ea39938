"""The reader's end of `pdmesh bench transfer`: each transport in turn with its limit, round after round."""

import asyncio
import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from pdmesh.address import Address
from pdmesh.bench.link import limits
from pdmesh.bench.link.owner import HOST, LIMIT, OFFER, USAGE, CpuUsage, LimitRequest, PoolSpec
from pdmesh.bench.link.workload import check, clear, draw, layout_of
from pdmesh.config.schema import TransferConfig
from pdmesh.connector.core import ConnectorCore, endpoint_for
from pdmesh.connector.transports import TRANSPORTS
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.keys import Secrets
from pdmesh.control.messages import LayoutMessage
from pdmesh.control.peer import Peer
from pdmesh.data.device import is_gpu
from pdmesh.data.memory import HOST as CPU
from pdmesh.data.memory import allocate
from pdmesh.data.pool import KVPool
from pdmesh.errors import Unavailable
from pdmesh.tasks import uninterruptible

# As the report names them.
LIMITS = {"ipc": "device copy", "rdma": "ib_read_bw", "shm": "memcpy", "tcp": "iperf3 -Z"}
NETWORK_TOOLS: dict[str, limits.Tool] = {"rdma": "ib_read_bw", "tcp": "iperf3"}
MEMCPY_BYTES = 256 << 20  # well beyond a processor's cache


@dataclass
class TransportResult:
    """The median figures of one transport, beside its link's limit."""

    transport: str
    gb_per_second: float
    cpu_seconds_per_gb: float  # of both processes
    limit: str
    limit_gb_per_second: float | None
    share_of_limit: float | None
    staged: bool  # it passed through host memory at either end


@dataclass
class LinkResult:
    """The outcome of a link test. Its fields are those that `--json` prints."""

    nbytes: int
    piece_bytes: int
    rounds: int
    rows: list[TransportResult] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # a transport or a limit, and why
    memory_growth_bytes: int = 0  # of the two processes' peaks, from before the first load
    device: str = "cpu"  # of the reader's pool
    device_copy_gb_per_second: float | None = None  # within that GPU
    gpu_faults: dict[str, str] = field(default_factory=dict)  # why a transport was staged at the reader


class _Sample(NamedTuple):
    """One load, from the request for an offer to the confirmed release."""

    seconds: float
    cpu_seconds: float
    staged: bool


class _ReaderEnd:
    """The reader's end of a link test: it times loads from the owner, and the link's own limit."""

    def __init__(
        self, peer: Peer, pool: KVPool, config: TransferConfig, result: LinkResult, names: Sequence[str]
    ) -> None:
        self._peer = peer
        self._pool = pool
        self._config = config
        self._result = result
        self._seeds = itertools.count()
        sizes = [MEMCPY_BYTES] * 2 if "shm" in names else []
        self._buffers = [allocate(size, CPU).fill_(1) for size in sizes]
        sizes = [min(result.nbytes, MEMCPY_BYTES)] * 2 if is_gpu(pool.device) else []
        self._gpu_buffers = [allocate(size, pool.device) for size in sizes]

    async def usage(self) -> CpuUsage:
        ours, theirs = CpuUsage.now(), await self._peer.call(USAGE, True)
        return CpuUsage(ours.cpu_seconds + theirs.cpu_seconds, ours.peak_bytes + theirs.peak_bytes)

    async def load(self, connector: ConnectorCore) -> _Sample:
        (request,) = draw(self._pool.blocks, self._pool.blocks // 2, next(self._seeds))
        await asyncio.to_thread(clear, self._pool, request.into)
        before = await self.usage()
        began = time.perf_counter()
        manifest = (await self._peer.call(OFFER, request.blocks.tolist())).to_manifest()
        address = Address.parse(manifest.address)._replace(host=self._peer.host)
        done = await connector.load(
            msgspec.structs.replace(manifest, address=str(address)), request.into.tolist()
        )
        seconds = time.perf_counter() - began
        after = await self.usage()
        await asyncio.to_thread(check, self._pool, request)
        return _Sample(seconds, after.cpu_seconds - before.cpu_seconds, done.staged)

    def device_copy(self) -> float | None:
        return limits.device_copy(*self._gpu_buffers) if self._gpu_buffers else None

    async def limit(self, transport: str) -> float | None:
        if transport == "ipc":
            return self.device_copy()
        if transport == "shm":
            return limits.memcpy(*self._buffers)
        if LIMITS[transport] in self._result.skipped:
            return None
        tool = NETWORK_TOOLS[transport]
        try:
            with self._peer.open(LIMIT, LimitRequest(tool)) as server:
                address = Address(self._peer.host, await server.one())
                return await limits.measure(tool, address, self._config, self._pool)
        except Unavailable as error:
            self._result.skipped[LIMITS[transport]] = error.message
            return None


async def measure(
    owner: Address,
    config: TransferConfig,
    nbytes: int,
    piece_bytes: int,
    rounds: int,
    on_round: Callable[[], None],
    secret: Secrets = None,
    *,
    device: torch.device = CPU,
    transports: Sequence[str] = tuple(TRANSPORTS),
    with_limits: bool = True,
) -> LinkResult:
    """Run a link test against the owner at `owner`, over each of `transports` that `config` allows."""
    names = [name for name in transports if config.transport in ("auto", name)]
    layout = layout_of(piece_bytes, layers=min(32, max(1, nbytes // piece_bytes)))
    blocks = max(1, nbytes // layout.block_bytes)
    result = LinkResult(blocks * layout.block_bytes, piece_bytes, rounds, device=str(device))
    async with (
        Endpoint(secret=secret, silence_seconds=config.silence_seconds) as endpoint,
        contextlib.AsyncExitStack() as stack,
    ):
        peer = await endpoint.connect(owner)
        await stack.enter_context(peer.open(HOST, PoolSpec(LayoutMessage.of(layout), 2 * blocks))).one()
        pool = KVPool(layout, 2 * blocks, device)
        await asyncio.to_thread(clear, pool, np.arange(pool.blocks))  # or the time would count page faults
        reader = _ReaderEnd(peer, pool, config, result, names)
        baseline = await reader.usage()

        connectors = {}
        for name in names:
            try:
                only = msgspec.structs.replace(config, transport=name)
                own = await stack.enter_async_context(endpoint_for(pool, only, secret=secret, model_id=""))
                connector = await stack.enter_async_context(ConnectorCore(pool, own, only))
                await reader.load(connector)  # connects, and is not counted
                result.gpu_faults |= connector.stats().gpu_faults
                connectors[name] = connector
            except Unavailable as error:
                if config.transport != "auto" or (name == "tcp" and not connectors):
                    raise
                result.skipped[name] = error.message

        samples: dict[str, list[tuple[_Sample, float | None]]] = {name: [] for name in connectors}
        copies = []
        for _ in range(rounds):
            for name, connector in connectors.items():
                sample = await reader.load(connector)
                samples[name].append((sample, await reader.limit(name) if with_limits else None))
            copies.append(reader.device_copy())
            on_round()
        result.memory_growth_bytes = (await reader.usage()).peak_bytes - baseline.peak_bytes

    result.device_copy_gb_per_second = _median(copies)
    result.rows = [_row(name, taken, result.nbytes / 1e9) for name, taken in samples.items()]
    return result


def _row(name: str, taken: Sequence[tuple[_Sample, float | None]], gigabytes: float) -> TransportResult:
    speed = gigabytes / statistics.median(load.seconds for load, _ in taken)
    cpu = statistics.median(load.cpu_seconds for load, _ in taken) / gigabytes
    limit = _median([limit for _, limit in taken])
    staged = any(load.staged for load, _ in taken)
    return TransportResult(name, speed, cpu, LIMITS[name], limit, speed / limit if limit else None, staged)


def _median(figures: Sequence[float | None]) -> float | None:
    return statistics.median(filter(None, figures)) if all(figures) else None


@contextlib.asynccontextmanager
async def local_owner(
    config: TransferConfig, secrets: Sequence[str] = (), device: torch.device = CPU
) -> AsyncIterator[Address]:
    """Run an owner in a child process, and yield its address."""
    settings = msgspec.json.encode(config).decode()
    command = [sys.executable, "-m", "pdmesh.bench.link.owner", settings, str(device)]
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, start_new_session=True)
    assert child.stdin
    assert child.stdout
    try:
        child.stdin.write(msgspec.json.encode(secrets) + b"\n")  # an argument would show in the process list
        line = await child.stdout.readline()
        if not line:
            raise Unavailable("the second process did not start")
        yield Address.parse(line.decode())
    finally:
        child.stdin.close()
        await uninterruptible(child.wait())
