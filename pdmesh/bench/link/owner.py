"""The owner's end of `pdmesh bench transfer`: it makes the pool that a reader asks for, and offers blocks."""

import asyncio
import contextlib
import resource
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec
import torch
from msgspec import Struct

from pdmesh.address import Address
from pdmesh.bench.link import limits
from pdmesh.bench.link.workload import fill
from pdmesh.config.schema import TransferConfig
from pdmesh.connector.connector import Connector
from pdmesh.connector.manifest import ManifestMessage
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.keys import Secrets
from pdmesh.control.messages import LayoutMessage, Method
from pdmesh.control.server import Session
from pdmesh.data.memory import HOST as CPU
from pdmesh.data.pool import KVPool
from pdmesh.errors import InvalidRequest, Overloaded

MAX_POOL_BYTES = 32 << 30


class PoolSpec(Struct):
    """The pool that the reader asks the owner to make."""

    layout: LayoutMessage
    blocks: int


class LimitRequest(Struct):
    """A request to start the server of a tool that measures the link's own limit."""

    tool: limits.Tool


class CpuUsage(Struct):
    """The CPU time and peak memory of a process."""

    cpu_seconds: float
    peak_bytes: int

    @classmethod
    def now(cls) -> "CpuUsage":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return cls(time.process_time(), peak if sys.platform == "darwin" else peak * 1024)


HOST: Method[PoolSpec, None] = Method("bench.host", PoolSpec, None)  # the pool lasts as long as the call
OFFER: Method[list[int], ManifestMessage] = Method("bench.offer", list[int], ManifestMessage)
LIMIT: Method[LimitRequest, int] = Method(
    "bench.limit", LimitRequest, int
)  # the port of a server that lasts as the call
USAGE: Method[bool, CpuUsage] = Method("bench.usage", bool, CpuUsage)


class _OwnerEnd:
    """The RPC handlers of the owner's end. They serve one reader at a time."""

    def __init__(
        self, listen: Address, config: TransferConfig, secret: Secrets, device: torch.device
    ) -> None:
        self._device = device
        self._listen = listen
        self._secret = secret
        self._config = config
        self._busy = asyncio.Lock()
        self._connector: Connector | None = None

    def _port(self, offset: int) -> Address:
        """The address `offset` ports after its own. Fixed ports can be allowed in a firewall."""
        return self._listen._replace(port=self._listen.port and self._listen.port + offset)

    async def host(self, session: Session, spec: PoolSpec) -> AsyncGenerator[None, None]:
        layout = spec.layout.to_layout()
        if spec.blocks * layout.block_bytes > MAX_POOL_BYTES:
            raise InvalidRequest(f"a pool may hold at most {MAX_POOL_BYTES >> 30} GiB")
        if self._busy.locked():
            raise Overloaded("another benchmark is running against this end")
        async with self._busy:
            pool = KVPool(layout, spec.blocks, self._device)
            await asyncio.to_thread(fill, pool)
            options = msgspec.structs.asdict(self._config)
            listen = str(self._port(1))
            data_port = self._port(2).port
            async with Connector(
                pool, listen=listen, data_port=data_port, secret=self._secret, insecure=True, **options
            ) as connector:
                self._connector = connector
                try:
                    yield None
                    await asyncio.Future()
                finally:
                    self._connector = None

    def _require_connector(self) -> Connector:
        if not self._connector:
            raise InvalidRequest("there is no pool yet")
        return self._connector

    async def offer(self, session: Session, blocks: list[int]) -> AsyncGenerator[ManifestMessage, None]:
        lease = await self._require_connector().offer(blocks)
        yield ManifestMessage.of(lease.manifest)

    async def limit(self, session: Session, limit: LimitRequest) -> AsyncGenerator[int, None]:
        listen = limits.free_port(self._port(3))
        async with limits.running(
            limits.server_command(limit.tool, listen, self._config, self._require_connector().pool)
        ):
            yield listen.port
            await asyncio.Future()


@contextlib.asynccontextmanager
async def serve_owner(
    listen: Address,
    config: TransferConfig,
    *,
    secret: Secrets = None,
    insecure: bool = False,
    device: torch.device = CPU,
) -> AsyncIterator[Address]:
    """Serve readers from pools on `device`, and yield the address that is bound."""
    numeric = await listen.for_listening(insecure=insecure or bool(secret))
    end = _OwnerEnd(numeric, config, secret, device)
    async with Endpoint(secret=secret, silence_seconds=config.silence_seconds) as endpoint:
        endpoint.server.stream(HOST, end.host)
        endpoint.server.stream(OFFER, end.offer)
        endpoint.server.stream(LIMIT, end.limit)
        endpoint.server.answer(USAGE, lambda session, _: CpuUsage.now())
        yield endpoint.server.listen(numeric)


async def _as_child() -> None:
    """Serve a local benchmark's parent. Standard input closes when the parent ends, however it does."""
    config = msgspec.json.decode(sys.argv[1], type=TransferConfig)
    secret = msgspec.json.decode(sys.stdin.buffer.readline(), type=list[str])
    device = torch.device(sys.argv[2])
    async with serve_owner(Address("127.0.0.1", 0), config, secret=secret, device=device) as address:
        print(address, flush=True)
        await asyncio.to_thread(sys.stdin.buffer.read)


if __name__ == "__main__":
    import uvloop

    uvloop.run(_as_child())
