"""A reader's links: one pooled for each owner and transport, and the choice among them."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw
from msgspec.msgpack import Decoder

from pdmesh.config.schema import TransferConfig
from pdmesh.connector import protocol
from pdmesh.connector.transports import TRANSPORTS, Transports
from pdmesh.control.messages import Hello, decode, encode
from pdmesh.control.peer import Peer
from pdmesh.data.staging.inbox import Inbox
from pdmesh.data.transport import SLICE_BYTES, Link
from pdmesh.errors import Unavailable
from pdmesh.tasks import Tasks

log = logging.getLogger(__name__)

RETRY_SECONDS = 30.0  # before a better transport that would not connect is tried again


class Route:
    """A link, and the staging at either end of it."""

    def __init__(self, name: str, link: Link, *, staged: bool, inbox: Inbox | None) -> None:
        self.name = name
        self.link = link
        self.staged = staged  # at the owner's end
        self.slice_bytes = inbox.slot_bytes if inbox else SLICE_BYTES
        self.read = inbox.before(link) if inbox else link.read


@dataclass
class _Ways:
    """What is known of the ways to one owner."""

    routes: dict[str, Route] = field(default_factory=dict)
    refused: dict[str, tuple[float, str]] = field(default_factory=dict)  # until when, and why
    last: tuple[str, str] | None = None  # the transport of the last read, and why no better one
    connecting: asyncio.Lock = field(default_factory=asyncio.Lock)


class Routes:
    def __init__(self, transports: Transports, hello: Hello, config: TransferConfig) -> None:
        self.fallbacks = 0
        self._transports = transports
        self._hello = hello
        self._config = config
        self._ways: dict[Peer, _Ways] = {}
        self._closing = Tasks()

    @property
    def links(self) -> dict[str, tuple[str, str]]:
        return {str(peer.address): ways.last for peer, ways in self._ways.items() if ways.last}

    async def best(self, peer: Peer, *, fall_back: bool) -> Route:
        """The best route that works. With `fall_back` that is TCP, if both ends allow it."""
        if peer not in self._ways:
            self._ways[peer] = _Ways()
            peer.ended.add_done_callback(lambda _: self._drop(peer))
        ways = self._ways[peer]
        names = list(TRANSPORTS) if self._config.transport == "auto" else [self._config.transport]
        if fall_back and not self._missing(peer, "tcp"):
            self.fallbacks += len(names) > 1
            names = ["tcp"]
        reasons: list[str] = []
        for name in names:
            if not (reason := self._missing(peer, name)):
                route = ways.routes.get(name)
                try:
                    if not route or route.link.broken:
                        route = await self._connect(peer, ways, name, reasons, last_resort=name == names[-1])
                    ways.last = name, "; ".join(reasons)
                    return route
                except Unavailable as error:
                    if peer.failure:
                        raise
                    reason = error.message
            reasons.append(f"no {name}: {reason}")
        raise Unavailable("; ".join(reasons))

    def _missing(self, peer: Peer, name: str) -> str:
        if ours := self._hello.transports[name]:
            return ours
        theirs = peer.hello.transports.get(name, "it does not know this transport")
        return theirs and f"at the peer, {theirs}"

    async def _connect(
        self, peer: Peer, ways: _Ways, name: str, reasons: list[str], *, last_resort: bool
    ) -> Route:
        transport, staged = self._transports.opened[name], False

        async def handshake(ask: Any) -> Any:
            nonlocal staged
            reply = await peer.call(protocol.LINK, protocol.LinkAsk(name, Raw(encode(ask))))
            staged = reply.staged
            return decode(Decoder(transport.answer_type), reply.answer)

        until, reason = ways.refused.get(name, (0.0, ""))
        if time.monotonic() < until:
            raise Unavailable(reason)
        async with ways.connecting:
            if old := ways.routes.get(name):
                if not old.link.broken:
                    return old
                self._closing.spawn(ways.routes.pop(name).link.close())
            if ways.refused.get(name, (0.0, ""))[0] != until:  # the load ahead of this one has just tried
                raise Unavailable(ways.refused[name][1])
            try:
                link = await transport.connect(peer.host, handshake)
            except Unavailable as error:
                if not last_resort and not self._missing(peer, "tcp"):
                    ways.refused[name] = time.monotonic() + RETRY_SECONDS, error.message
                raise
        if peer.failure:
            self._closing.spawn(link.close())
            raise peer.failure.at(peer.address, "link")
        log.info("reading from %s over %s%s", peer.address, name, "".join(f"; {why}" for why in reasons))
        inbox = self._transports.inbox if name in self._transports.staged else None
        route = ways.routes[name] = Route(name, link, staged=staged, inbox=inbox)
        return route

    def _drop(self, peer: Peer) -> None:
        for route in self._ways.pop(peer, _Ways()).routes.values():
            self._closing.spawn(route.link.close())

    async def close(self) -> None:
        for peer in list(self._ways):
            self._drop(peer)
        await self._closing.join()
