"""The reader's end of `pdmesh bench transfer`: each transport in turn with its limit, round after round."""

import asyncio
import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from pdmesh.address import Address
from pdmesh.bench.link import limits
from pdmesh.bench.link.owner import HOST, LIMIT, OFFER, USAGE, CpuUsage, LimitRequest, PoolSpec
from pdmesh.bench.link.workload import check, draw, layout_of
from pdmesh.config.schema import TransferConfig
from pdmesh.connector.connector import Connector
from pdmesh.connector.transports import TRANSPORTS
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.keys import Secrets
from pdmesh.control.messages import LayoutMessage
from pdmesh.control.peer import Peer
from pdmesh.data.memory import allocate
from pdmesh.data.plan import Blocks
from pdmesh.data.pool import KVPool
from pdmesh.errors import Unavailable
from pdmesh.tasks import uninterruptible

LIMITS = {"rdma": "ib_read_bw", "shm": "memcpy", "tcp": "iperf3 -Z"}  # as the report names them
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


@dataclass
class LinkResult:
    """The outcome of a link test. Its fields are those that `--json` prints."""

    nbytes: int
    piece_bytes: int
    rounds: int
    rows: list[TransportResult] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # a transport or a limit, and why
    memory_growth_bytes: int = 0  # of the two processes' peaks, from before the first load


class _ReaderEnd:
    """The reader's end of a link test: it times loads from the owner, and the link's own limit."""

    def __init__(self, peer: Peer, pool: KVPool, config: TransferConfig, result: LinkResult) -> None:
        self._peer = peer
        self._pool = pool
        self._config = config
        self._result = result
        self._seeds = itertools.count()
        sizes = [MEMCPY_BYTES] * 2 if config.transport in ("auto", "shm") else []
        self._buffers = [allocate(size, torch.device("cpu")).fill_(1) for size in sizes]

    async def usage(self) -> CpuUsage:
        ours, theirs = CpuUsage.now(), await self._peer.call(USAGE, True)
        return CpuUsage(ours.cpu_seconds + theirs.cpu_seconds, ours.peak_bytes + theirs.peak_bytes)

    async def load(self, connector: Connector) -> tuple[float, float]:
        """Seconds and CPU seconds, from the request for an offer to the confirmed release."""
        (request,) = draw(self._pool.blocks, self._pool.blocks // 2, next(self._seeds))
        await asyncio.to_thread(self._clear, request.into)
        before = await self.usage()
        began = time.perf_counter()
        manifest = (await self._peer.call(OFFER, request.blocks.tolist())).to_manifest()
        address = Address.parse(manifest.address)._replace(host=self._peer.host)
        await connector.load(msgspec.structs.replace(manifest, address=str(address)), request.into.tolist())
        seconds = time.perf_counter() - began
        after = await self.usage()
        await asyncio.to_thread(check, self._pool, request)
        return seconds, after.cpu_seconds - before.cpu_seconds

    def _clear(self, blocks: Blocks) -> None:
        """Zero the blocks, so that bytes left by an earlier round cannot pass for this one's."""
        for layer in range(self._pool.layout.layers):
            self._pool.layer(layer).view(torch.uint8).numpy()[blocks] = 0

    async def limit(self, transport: str) -> float | None:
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
) -> LinkResult:
    """Run a link test against the owner at `owner`, over each transport that `config` allows."""
    layout = layout_of(piece_bytes, layers=min(32, max(1, nbytes // piece_bytes)))
    blocks = max(1, nbytes // layout.block_bytes)
    result = LinkResult(blocks * layout.block_bytes, piece_bytes, rounds)
    async with (
        Endpoint(secret=secret, silence_seconds=config.silence_seconds) as endpoint,
        contextlib.AsyncExitStack() as stack,
    ):
        peer = await endpoint.connect(owner)
        await stack.enter_context(peer.open(HOST, PoolSpec(LayoutMessage.of(layout), 2 * blocks))).one()
        pool = KVPool(layout, 2 * blocks)
        for layer in range(layout.layers):
            await asyncio.to_thread(pool.layer(layer).zero_)  # so that no page is first touched in the time
        reader = _ReaderEnd(peer, pool, config, result)
        baseline = await reader.usage()

        connectors = {}
        for name in TRANSPORTS if config.transport == "auto" else [config.transport]:
            try:
                options: dict[str, Any] = {**msgspec.structs.asdict(config), "transport": name}
                connector = await stack.enter_async_context(Connector(pool, secret=secret, **options))
                await reader.load(connector)  # connects, and is not counted
                connectors[name] = connector
            except Unavailable as error:
                if config.transport != "auto" or (name == "tcp" and not connectors):
                    raise
                result.skipped[name] = error.message

        samples: dict[str, list[tuple[float, float, float | None]]] = {name: [] for name in connectors}
        for _ in range(rounds):
            for name, connector in connectors.items():
                samples[name].append((*await reader.load(connector), await reader.limit(name)))
            on_round()
        result.memory_growth_bytes = (await reader.usage()).peak_bytes - baseline.peak_bytes

    gigabytes = result.nbytes / 1e9
    for name, taken in samples.items():
        seconds, cpu, limit = (
            statistics.median(column) if all(column) else 0 for column in zip(*taken, strict=True)
        )
        speed = gigabytes / seconds
        share = speed / limit if limit else None
        result.rows.append(TransportResult(name, speed, cpu / gigabytes, LIMITS[name], limit or None, share))
    return result


@contextlib.asynccontextmanager
async def local_owner(config: TransferConfig, secrets: Sequence[str] = ()) -> AsyncIterator[Address]:
    """Run an owner in a child process, and yield its address."""
    command = [sys.executable, "-m", "pdmesh.bench.link.owner", msgspec.json.encode(config).decode()]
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
