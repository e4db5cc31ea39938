"""The list of transports, and those of them that one pool has opened."""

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
    """The open transports of one pool, with staging for those that cannot reach its memory.

    The owner and the reader share them. This also answers a reader's request for a link.
    """

    def __init__(self, pool: KVPool, config: TransferConfig, server: Server) -> None:
        self.opened: dict[str, Transport[Any, Any]] = {}
        self.staged: set[str] = set()  # those that go through host memory
        self.receive_staging: ReceiveStaging | None = None
        self.send_staging: SendStaging | None = None
        self.copier = Copier(pool.device) if config.force_staging or pool.device.type == "cuda" else None
        self._pool = pool
        self._config = config
        self._hello = server.hello
        self._admitted: dict[Session, dict[str, Disconnect]] = {}
        server.answer(protocol.LINK, self._admit)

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

    async def _open(
        self, transport: type[Transport[Any, Any]], listen: Address, leased: Callable[..., Blocks]
    ) -> Transport[Any, Any]:
        """Open a transport on the pool itself if it can reach that, and otherwise on the staging memory."""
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
        if not (self.receive_staging and self.send_staging):
            self.receive_staging, self.send_staging = await in_thread(
                functools.partial(self._allocate_staging, self.copier)
            )
        staging = self.send_staging.memory
        check = functools.partial(leased, staged=True)
        regions = sorted([*staging.regions, self.receive_staging.region], key=lambda region: region.address)
        opened = await transport.open(
            TransportContext(staging.geometry, regions, listen, self._config, check)
        )
        self.staged.add(transport.name)
        return opened

    def _allocate_staging(self, copier: Copier) -> tuple[ReceiveStaging, SendStaging]:
        """Split `staging_mib`. Receiving gets an eighth, since its pages only pass through."""
        memory = memory_of(self._pool)
        layout = self._pool.layout
        nbytes = int(self._config.staging_mib * 2**20)
        pages = max(1, min(SLICE_BYTES, nbytes // 8 // SLOTS) // layout.page_bytes)
        slot_bytes = pages * layout.page_bytes
        send_staging = SendStaging(memory, layout, nbytes - SLOTS * slot_bytes, copier)
        return ReceiveStaging(memory, slot_bytes), send_staging  # last, since it starts a thread

    def _admit(self, session: Session, link: protocol.LinkRequest) -> protocol.LinkReply:
        """Accept a reader's link. A peer has one for each transport, so a new one ends the old."""
        transport = self.opened.get(link.transport)
        if not transport:
            raise Unavailable(self._hello.transports.get(link.transport, "the peer does not know it"))
        if session not in self._admitted:
            self._admitted[session] = {}
            session.on_end.callback(self._disconnect, session)
        links = self._admitted[session]
        if link.transport in links:
            links.pop(link.transport)()
        request = decode(Decoder(transport.request_type), link.ask)
        reply, disconnect = transport.accept(request)
        links[link.transport] = disconnect
        return protocol.LinkReply(Raw(encode(reply)), staged=link.transport in self.staged)

    def _disconnect(self, session: Session) -> None:
        for disconnect in self._admitted.pop(session).values():
            disconnect()

    async def close(self) -> None:
        for transport in self.opened.values():
            await transport.close()
        for worker in (self.receive_staging, self.copier):
            if worker:
                await in_thread(worker.close)
