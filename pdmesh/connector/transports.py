"""Opens the transports that a pool can use, with staging for those that cannot reach it."""

import functools
from collections.abc import Callable
from typing import Any

from msgspec import Raw
from msgspec.msgpack import Decoder

from pdmesh.address import Address
from pdmesh.config.schema import TransferConfig
from pdmesh.connector import protocol
from pdmesh.control.messages import decode, encode
from pdmesh.control.server import Server, Session
from pdmesh.data.plan import Blocks
from pdmesh.data.pool import KVPool, memory_of
from pdmesh.data.rdma import RdmaTransport
from pdmesh.data.shm import ShmTransport
from pdmesh.data.staging.copier import Copier
from pdmesh.data.staging.receive import SLOTS, ReceiveStaging
from pdmesh.data.staging.send import SendStaging
from pdmesh.data.tcp import TcpTransport
from pdmesh.data.transport import SLICE_BYTES, Disconnect, Transport, TransportContext
from pdmesh.errors import Unavailable
from pdmesh.threads import in_thread

# Best first.
TRANSPORTS: dict[str, type[Transport[Any, Any]]] = {
    transport.name: transport for transport in (RdmaTransport, ShmTransport, TcpTransport)
}


class Transports:
    def __init__(self, pool: KVPool, config: TransferConfig, server: Server) -> None:
        self.opened: dict[str, Transport[Any, Any]] = {}
        self.staged: set[str] = set()
        self.inbox: ReceiveStaging | None = None
        self.outbox: SendStaging | None = None
        self.copier = Copier(pool.device) if config.force_staging or pool.device.type == "cuda" else None
        self._pool = pool
        self._config = config
        self._hello = server.hello
        self._admitted: dict[Session, dict[str, Disconnect]] = {}
        server.answer(protocol.LINK, self._admit)

    async def open(self, listen: Address, leased: Callable[..., Blocks]) -> None:
        """Open all that `transport` allows, and put in the hello why each of the others is missing."""
        wanted = self._config.transport
        for name in TRANSPORTS:
            self._hello.transports[name] = ""
            try:
                if wanted not in ("auto", name):
                    raise Unavailable(f'it is set to transport="{wanted}"')
                self.opened[name] = await self._open(TRANSPORTS[name], listen, leased)
            except Unavailable as error:
                if name == wanted:
                    raise Unavailable(f"the {name} transport is not available: {error.message}") from None
                self._hello.transports[name] = error.message

    async def _open(
        self, transport: type[Transport[Any, Any]], listen: Address, leased: Callable[..., Blocks]
    ) -> Transport[Any, Any]:
        memory = memory_of(self._pool)
        if not self.copier or (transport.reaches_gpu and not self._config.force_staging):
            check = functools.partial(leased, staged=False)
            try:
                return await transport.open(
                    TransportContext(memory.geometry, memory.regions, listen, self._config, check)
                )
            except Unavailable:
                if not self.copier:
                    raise
        if not (self.inbox and self.outbox):
            self.inbox, self.outbox = await in_thread(functools.partial(self._allocate_staging, self.copier))
        staging, check = self.outbox.memory, functools.partial(leased, staged=True)
        regions = sorted([*staging.regions, self.inbox.region], key=lambda region: region.address)
        opened = await transport.open(
            TransportContext(staging.geometry, regions, listen, self._config, check)
        )
        self.staged.add(transport.name)
        return opened

    def _allocate_staging(self, copier: Copier) -> tuple[ReceiveStaging, SendStaging]:
        """An eighth is for what comes in, which only passes through; the rest waits for readers."""
        memory, layout, nbytes = (
            memory_of(self._pool),
            self._pool.layout,
            int(self._config.staging_mib * 2**20),
        )
        pages = max(1, min(SLICE_BYTES, nbytes // 8 // SLOTS) // layout.page_bytes)
        inbox = ReceiveStaging(memory, pages * layout.page_bytes)
        return inbox, SendStaging(memory, layout, nbytes - inbox.region.length, copier)

    def _admit(self, session: Session, link: protocol.LinkAsk) -> protocol.LinkAnswer:
        """A peer has one link for each transport: a new one ends the old."""
        if not (transport := self.opened.get(link.transport)):
            raise Unavailable(self._hello.transports.get(link.transport, "the peer does not know it"))
        if session not in self._admitted:
            self._admitted[session] = {}
            session.on_end.callback(self._hang_up, session)
        links = self._admitted[session]
        if link.transport in links:
            links.pop(link.transport)()
        answer, links[link.transport] = transport.accept(decode(Decoder(transport.request_type), link.ask))
        return protocol.LinkAnswer(Raw(encode(answer)), staged=link.transport in self.staged)

    def _hang_up(self, session: Session) -> None:
        for hang_up in self._admitted.pop(session).values():
            hang_up()

    async def close(self) -> None:
        for transport in self.opened.values():
            await transport.close()
        for engine in (self.inbox, self.copier):
            if engine:
                await in_thread(engine.close)
