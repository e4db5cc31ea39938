"""A reader's links: one pooled for each owner and transport, and the choice among them."""

import asyncio
import logging
import math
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
from pdmesh.data.staging.receive import ReceiveStaging
from pdmesh.data.transport import SLICE_BYTES, Link
from pdmesh.errors import Error, Unavailable, with_context
from pdmesh.tasks import Tasks

log = logging.getLogger(__name__)

# A better transport that has failed is tried again after a pause, which doubles while it goes on failing.
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 60.0


class PooledLink:
    """A link, and the staging at either end of it."""

    def __init__(self, name: str, link: Link, *, staged: bool, inbox: ReceiveStaging | None) -> None:
        self.name = name
        self.link = link
        self.staged = staged  # at the owner's end
        self.slice_bytes = inbox.slot_bytes if inbox else SLICE_BYTES
        self.read = inbox.staged_read(link) if inbox else link.read
        self.blamed = False  # many loads fail with one link, and that is one failure


@dataclass
class _LinkState:
    """What is known of one transport to one owner."""

    route: PooledLink | None = None
    why_not: str = ""  # while it is set, loads pass this transport over
    failures: int = 0
    pause: float = 0.0
    retry_at: float = -math.inf
    connecting: asyncio.Lock = field(default_factory=asyncio.Lock)

    def back_off(self, reason: str, now: float) -> None:
        self.failures += 1
        self.pause = min(LONGEST_PAUSE_SECONDS, 2 * self.pause or FIRST_PAUSE_SECONDS)
        self.why_not, self.retry_at = reason, now + self.pause

    def broke(self, reason: str, now: float) -> None:
        """A link that had long been sound is made again by the next load. One that flaps backs off."""
        if now > self.retry_at + LONGEST_PAUSE_SECONDS:
            self.pause, self.retry_at = 0.0, now
        else:
            self.back_off(reason, now)


class LinkPool:
    def __init__(self, transports: Transports, hello: Hello, config: TransferConfig) -> None:
        self.fallbacks = 0
        self._transports = transports
        self._hello = hello
        self._names = list(TRANSPORTS) if config.transport == "auto" else [config.transport]
        self._ways: dict[Peer, dict[str, _LinkState]] = {}
        self._last: dict[Peer, tuple[str, str]] = {}
        self._retries = Tasks()
        self._closing = Tasks()

    @property
    def links(self) -> dict[str, tuple[str, str]]:
        """For each owner, the transport of the last read, and why it was no better one."""
        return {str(peer.address): last for peer, last in self._last.items()}

    async def best(self, peer: Peer, fell_back: str = "") -> PooledLink:
        """The best route that works. For a load that `fell_back`, for that reason, it is TCP."""
        if peer not in self._ways:
            self._ways[peer] = {name: _LinkState() for name in self._names}
            peer.ended.add_done_callback(lambda _: self._drop(peer))
        ways = self._ways[peer]
        names, reasons = (["tcp"], [fell_back]) if fell_back else (self._names, [])
        for name in names:
            try:
                route = await self._route(peer, name, ways[name])
            except Unavailable as error:
                if peer.failure:
                    raise
                reasons.append(f"no {name}: {error.message}")
                continue
            if not peer.failure and self._last.get(peer) != (last := (name, "; ".join(reasons))):
                self._last[peer] = last
                log.info("reading from %s over %s", peer.address, "; ".join([name, *reasons]))
            return route
        raise Unavailable("; ".join(reasons))

    def fall_back(self, peer: Peer, route: PooledLink, error: Error) -> str:
        """A read has failed. Returns the reason for its load to go on over TCP, if that is a way out."""
        if not self._optional(peer, route.name):
            return ""
        self.fallbacks += 1
        if route.link.broken and not route.blamed and peer in self._ways:
            route.blamed = True
            self._ways[peer][route.name].broke(error.message, time.monotonic())
        return f"no {route.name}: {error.message}"

    def _missing(self, peer: Peer, name: str) -> str:
        if ours := self._hello.transports[name]:
            return ours
        theirs = peer.hello.transports.get(name, "it does not know this transport")
        return theirs and f"at the peer, {theirs}"

    def _optional(self, peer: Peer, name: str) -> bool:
        """Whether TCP could serve in its place."""
        return name != "tcp" and not self._missing(peer, "tcp")

    async def _route(self, peer: Peer, name: str, way: _LinkState) -> PooledLink:
        if way.route and not way.route.link.broken:
            return way.route
        if reason := self._missing(peer, name):
            raise Unavailable(reason)
        if not way.why_not:
            return await self._connect(peer, name, way)
        if time.monotonic() >= way.retry_at and not way.connecting.locked():
            self._retries.spawn(self._retry(peer, name, way))  # a trial can take seconds, so no load waits
        raise Unavailable(way.why_not)

    async def _retry(self, peer: Peer, name: str, way: _LinkState) -> None:
        try:
            if time.monotonic() >= way.retry_at:
                await self._connect(peer, name, way)
        except Error as error:
            log.debug("still no %s to %s: %s", name, peer.address, error.message)

    async def _connect(self, peer: Peer, name: str, way: _LinkState) -> PooledLink:
        transport, staged, failures = self._transports.opened[name], False, way.failures

        async def handshake(ask: Any) -> Any:
            nonlocal staged
            reply = await peer.call(protocol.LINK, protocol.LinkAsk(name, Raw(encode(ask))))
            staged = reply.staged
            return decode(Decoder(transport.reply_type), reply.answer)

        async with way.connecting:
            if way.route:
                if not way.route.link.broken:
                    return way.route
                self._closing.spawn(way.route.link.close())
                way.route = None
            if way.failures != failures:  # the load ahead of this one has just tried
                raise Unavailable(way.why_not)
            try:
                link = await transport.connect(peer.host, handshake)
            except Error as error:
                if way.why_not or (isinstance(error, Unavailable) and self._optional(peer, name)):
                    way.back_off(error.message, time.monotonic())
                raise
        if peer.failure:
            self._closing.spawn(link.close())
            raise with_context(peer.failure, peer.address, "link")
        inbox = self._transports.inbox if name in self._transports.staged else None
        way.route, way.why_not = PooledLink(name, link, staged=staged, inbox=inbox), ""
        return way.route

    def _drop(self, peer: Peer) -> None:
        self._last.pop(peer, None)
        for way in self._ways.pop(peer, {}).values():
            if way.route:
                self._closing.spawn(way.route.link.close())

    async def close(self) -> None:
        await self._retries.close()
        for peer in list(self._ways):
            self._drop(peer)
        await self._closing.join()
