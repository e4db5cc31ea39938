"""The list of transports, and those of them that one connector has opened."""

import asyncio
import dataclasses
import functools
import logging
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any

from msgspec import Raw
from msgspec.msgpack import Decoder

from pdmesh.address import Address
from pdmesh.backoff import Backoff
from pdmesh.config.schema import TransferConfig
from pdmesh.connector import protocol
from pdmesh.connector.gathering import Gathering, GatherPath
from pdmesh.control.messages import decode, encode
from pdmesh.control.server import Server, Session
from pdmesh.data import rdma
from pdmesh.data.device import is_gpu
from pdmesh.data.ipc import IpcTransport
from pdmesh.data.memory import Region, join_regions
from pdmesh.data.plan import Blocks, Geometry
from pdmesh.data.pool import KVPool, memory_of
from pdmesh.data.rdma import RdmaTransport
from pdmesh.data.shm import ShmTransport
from pdmesh.data.slots import LeaseSlots
from pdmesh.data.staging.copier import Copier
from pdmesh.data.staging.receive import ReceiveStaging, slot_count
from pdmesh.data.staging.send import SendStaging, staging_blocks
from pdmesh.data.tcp import TcpTransport
from pdmesh.data.transport import Disconnect, Transport, TransportContext
from pdmesh.errors import ConfigError, ProtocolError, Unavailable
from pdmesh.layout import KVLayout
from pdmesh.tasks import Tasks
from pdmesh.threads import in_thread

log = logging.getLogger(__name__)

# Best first.
TRANSPORTS: dict[str, type[Transport[Any, Any]]] = {
    transport.name: transport for transport in (IpcTransport, RdmaTransport, ShmTransport, TcpTransport)
}
# While RDMA is missing, its ports are looked at again after a backoff.
FIRST_PORT_CHECK_SECONDS = 2.0
MAX_PORT_CHECK_SECONDS = 60.0
MAX_SLOT_BYTES = 16 << 20
ANY_PORT = Address("127.0.0.1", 0)


class Transports:
    """The open transports of one connector, with staging for those that cannot reach its pools.

    The owner and the reader share them. This also answers a reader's request for a link.
    """

    def __init__(self, pools: Mapping[str, KVPool], config: TransferConfig, server: Server) -> None:
        device, *others = sorted({pool.device for pool in pools.values()}, key=str)
        if others:
            raise ConfigError(f"a connector's pools must be on one device, not on {device} and {others[0]}")
        self.opened: dict[str, Transport[Any, Any]] = {}
        self.staged: set[str] = set()  # those that go through host memory
        self.receive_staging: ReceiveStaging | None = None
        self.send_staging: list[SendStaging] = []  # by group
        self.gathering = Gathering(pools, config.gather_mib)
        self.slots = LeaseSlots()
        self.copier = Copier(device) if config.force_staging or device.type == "cuda" else None
        self._memories = [memory_of(pool) for pool in pools.values()]
        self._device = device
        self._config = config
        self._hello = server.hello
        self._admitted: dict[Session, dict[str, Disconnect]] = {}
        self._staging_sources: list[Geometry] = []  # these two are filled when staging is allocated
        self._staging_regions: list[Region] = []
        self._allocating = asyncio.Lock()
        self._why_staged: dict[str, str] = {}  # of those that should have reached the GPU
        self._read_over_ipc = False  # by some reader that is connected now
        self._tasks = Tasks()
        layouts = [pool.layout for pool in pools.values()]
        nbytes = int(config.staging_mib * 2**20)
        self._slot_count = slot_count(config.streams)
        self._slot_bytes = _slot_bytes(layouts, nbytes, self._slot_count)
        if self.copier:
            pool_blocks = [pool.blocks for pool in pools.values()]
            capacities = staging_blocks(layouts, pool_blocks, nbytes - self._slot_count * self._slot_bytes)
            for memory, layout, capacity in zip(self._memories, layouts, capacities, strict=True):
                self.send_staging.append(SendStaging(memory, layout, capacity, self.copier))
        server.stream(protocol.LINK, self._admit)

    @property
    def choices(self) -> list[str]:
        """The transports that a load tries, best first. A host pool does not miss ipc."""
        if self._config.transport != "auto":
            return [self._config.transport]
        return [name for name in TRANSPORTS if name != "ipc" or name in self.opened or is_gpu(self._device)]

    @property
    def always_staged(self) -> bool:
        """Whether an offer should be staged before its reader comes.

        ipc serves only some readers, so it counts as a direct path only while one of them uses it.
        """
        return bool(self.staged) and not self._direct_for_any_reader and not self._read_over_ipc

    @property
    def _direct_for_any_reader(self) -> bool:
        return bool(self.opened.keys() - self.staged - {"ipc"})

    @property
    def faults(self) -> dict[str, str]:
        """By transport, why its direct path to or from the GPU has failed."""
        ipc = self.opened.get("ipc")
        return ({"ipc": ipc.fault} if isinstance(ipc, IpcTransport) and ipc.fault else {}) | self._why_staged

    async def open(self, listen: Address, leased: Callable[..., Blocks]) -> None:
        """Open all that `transport` allows, and put in the hello why each of the others is missing."""
        if self.copier:
            self.copier.start()
        configured = self._config.transport
        for name in TRANSPORTS:
            self._hello.transports[name] = ""
            try:
                if configured not in ("auto", name):
                    raise Unavailable(f'it is set to transport="{configured}"')
                self.opened[name] = await self._open(TRANSPORTS[name], listen, leased)
            except Unavailable as error:
                if name == configured:
                    raise Unavailable(f"the {name} transport is not available: {error.message}") from None
                self._hello.transports[name] = error.message
        if configured == "auto" and "rdma" not in self.opened:
            self._tasks.spawn(self._open_rdma_later(listen, leased))

    async def _open_rdma_later(self, listen: Address, leased: Callable[..., Blocks]) -> None:
        """Try again whenever the active ports have changed. A port may come up long after its host."""
        backoff = Backoff(FIRST_PORT_CHECK_SECONDS, MAX_PORT_CHECK_SECONDS)
        tried: list[rdma.Port] = []
        while "rdma" not in self.opened:
            await asyncio.sleep(backoff.next())
            try:
                if (ports := rdma.describe()) != tried:
                    tried = ports
                    self.opened["rdma"] = await self._open(TRANSPORTS["rdma"], listen, leased)
            except (Unavailable, ConfigError) as error:
                self._hello.transports["rdma"] = error.message
        self._hello.transports["rdma"] = ""
        log.info("an RDMA port has come up")

    async def _open(
        self, transport: type[Transport[Any, Any]], listen: Address, leased: Callable[..., Blocks]
    ) -> Transport[Any, Any]:
        """Open a transport on the pools themselves if it can reach them, and otherwise on staging memory."""
        if transport is IpcTransport and self._config.force_staging:
            raise Unavailable("it cannot be staged, and force_staging is set")
        why_staged = ""
        if not self.copier or (transport.reaches_gpu and not self._config.force_staging):
            sources = [memory.geometry for memory in self._memories]
            regions = join_regions(region for memory in self._memories for region in memory.regions)
            check = functools.partial(leased, staged=False)
            try:
                return await transport.open(self._context(sources, regions, listen, check))
            except Unavailable as error:
                if not self.copier or transport is IpcTransport:
                    raise
                why_staged = error.message
        # While a better transport reaches the pools, this one may never be used, so its staging can wait.
        if transport.reaches_gpu or not self._direct_for_any_reader:
            await self._allocate_staging()
        check = functools.partial(leased, staged=True)
        opened = await transport.open(
            self._context(self._staging_sources, self._staging_regions, listen, check)
        )
        self.staged.add(transport.name)
        if why_staged:
            log.warning("%s is staged through host memory, which is slower: %s", transport.name, why_staged)
            self._why_staged[transport.name] = why_staged
        return opened

    def _context(
        self,
        sources: list[Geometry],
        regions: Sequence[Region],
        listen: Address,
        leased: Callable[..., Blocks],
    ) -> TransportContext:
        device = self._memories[0].device
        return TransportContext(sources, regions, listen, self._config, leased, self.slots, device)

    async def prepare(self, name: str) -> None:
        """Allocate what a link over this transport needs at this end, or raise Unavailable."""
        if name in self.staged and not self.receive_staging:
            try:
                await self._allocate_staging()
            except ConfigError as error:
                raise Unavailable(f"it has no staging memory: {error.message}") from None

    async def gather_path(self, name: str) -> GatherPath:
        """This end of a gathered link over an open transport, or raise Unavailable."""
        transport = type(self.opened[name])
        if not transport.min_piece_bytes:
            raise Unavailable(f"{name} does not gather")

        def unasked(*_: object) -> Blocks:
            raise ProtocolError("a transport that gathers is one-sided")

        return await self.gathering.open(
            lambda sources, regions: transport.open(self._context(sources, regions, ANY_PORT, unasked))
        )

    async def _allocate_staging(self) -> None:
        def allocate() -> None:
            sending = [staging.allocate() for staging in self.send_staging]
            # Last, since it starts a thread.
            receiving = ReceiveStaging(self._memories, self._slot_bytes, self._slot_count)
            self._staging_sources += [memory.geometry for memory in sending]
            self._staging_regions += [region for memory in sending for region in memory.regions]
            self._staging_regions.append(receiving.region)
            self.receive_staging = receiving

        async with self._allocating:
            if not self.receive_staging:
                await in_thread(allocate)

    async def _admit(
        self, session: Session, link: protocol.LinkRequest
    ) -> AsyncGenerator[protocol.LinkReply, None]:
        """Accept a reader's link. A peer has one of each kind, so a new one ends the old."""
        transport = self.opened.get(link.transport)
        if not transport:
            why_not = self._hello.transports.get(link.transport, "it does not know this transport")
            raise Unavailable(f"at the peer, {why_not}")
        request = decode(Decoder(transport.request_type), link.ask)
        if link.gathered:
            kind, transport = "gathered", (await self.gather_path(link.transport)).transport
        else:
            kind = link.transport
            await self.prepare(link.transport)
        if session not in self._admitted:
            self._admitted[session] = {}
            session.on_end.callback(self._disconnect, session)
        links = self._admitted[session]
        if kind in links:
            links.pop(kind)()
        reply, disconnect = transport.accept(request)
        transport.deliver_releases(reply, session.deliver)
        links[kind] = disconnect
        self._survey_readers()
        answer = encode(dataclasses.asdict(reply, dict_factory=_without_none))
        yield protocol.LinkReply(Raw(answer), staged=link.gathered or kind in self.staged)

    def collect_releases(self) -> None:
        for transport in self.opened.values():
            transport.collect_releases()

    def _disconnect(self, session: Session) -> None:
        for disconnect in self._admitted.pop(session).values():
            disconnect()
        self._survey_readers()

    def _survey_readers(self) -> None:
        """A reader that cannot map the pools goes on to link over another transport."""
        self._read_over_ipc = any(links.keys() == {"ipc"} for links in self._admitted.values())

    async def close(self) -> None:
        await self._tasks.close()
        for transport in self.opened.values():
            await transport.close()
        await self.gathering.close()
        for worker in (self.receive_staging, self.copier):
            if worker:
                await in_thread(worker.close)


def _without_none(fields: list[tuple[str, object]]) -> dict[str, object]:
    return {name: value for name, value in fields if value is not None}


def _slot_bytes(layouts: Sequence[KVLayout], staging_bytes: int, slots: int) -> int:
    """The size of a receiving slot. Together they get an eighth of staging, as pages only pass through."""
    page_bytes = max(layout.page_bytes for layout in layouts)
    slot_bytes = max(1, min(MAX_SLOT_BYTES, staging_bytes // 8 // slots) // page_bytes) * page_bytes
    return slot_bytes + -slot_bytes % 8  # so that each is aligned for any group's copies
