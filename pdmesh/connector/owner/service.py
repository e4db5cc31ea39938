"""The owner's side of the protocol: a thin shell that drives the lease table."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import AsyncGenerator

from pdmesh.connector import protocol
from pdmesh.connector.manifest import Manifest, ManifestMessage
from pdmesh.connector.owner.lease import Lease
from pdmesh.connector.owner.lease_table import LeaseRecord, LeaseTable, Outcome
from pdmesh.connector.owner.offer import Offer, OwnerContext
from pdmesh.control.server import Server, Session
from pdmesh.data.memory import Memory
from pdmesh.data.plan import Blocks
from pdmesh.errors import LeaseLost, ProtocolError
from pdmesh.tasks import uninterruptible
from pdmesh.threads import in_thread


class Owner:
    def __init__(
        self, server: Server, memory: Memory, source: OwnerContext, address: str, seconds: float
    ) -> None:
        self.table = LeaseTable(seconds)
        self._hello = server.hello
        self._memory = memory
        self._source = source
        self._address = address
        self._loop = asyncio.get_running_loop()
        self._offers: dict[str, tuple[Offer, Lease]] = {}
        self._early: dict[str, set[asyncio.Event]] = {}  # loads that wait for the offer of a key
        server.stream(protocol.FIND, self._find)
        server.stream(protocol.FOLLOW, self._follow)
        server.answer(protocol.CONSUMED, self._consumed)
        server.answer(protocol.RENEW, self._renew)
        server.stream(protocol.CHECKSUM, self._checksum)
        server.answer(protocol.RELEASE, self._release)

    def offer(self, blocks: Blocks, *, readers: int | None, key: str | None) -> tuple[Offer, Lease]:
        term = self.table.grant(secrets.token_hex(16), key=key, readers=readers, now=self._loop.time())
        offer = Offer(term, blocks, self._source, lambda: self.end(term, "cancelled"))
        manifest = Manifest(
            address=self._address,
            key=key,
            epoch=self._hello.epoch,
            lease=term.id,
            layout=self._source.layout,
            blocks=tuple(blocks.tolist()),
            seconds=self.table.seconds,
        )
        made = self._offers[term.id] = offer, Lease(offer, manifest)
        self._watch(offer)
        if key is not None:
            for offered in self._early.get(key, ()):
                offered.set()
        return made

    def leased(self, lease: str, layers: range, positions: range, *, staged: bool) -> Blocks:
        """The lease check of a transport. It runs on the transport's threads."""
        return self._open(lease).leased(layers, positions, staged=staged)

    def end(self, term: LeaseRecord, outcome: Outcome) -> None:
        self.table.end(term, outcome, self._loop.time())
        self._settle(term)

    def close(self) -> None:
        for term in list(self.table.open.values()):
            self.end(term, "cancelled")

    def _open(self, lease: str) -> Offer:
        if made := self._offers.get(lease):
            return made[0]
        raise LeaseLost("the lease has lapsed, or was revoked or released")

    def _watch(self, offer: Offer) -> None:
        self.table.expire(offer.term, self._loop.time())
        if not self._settle(offer.term):
            offer.timer = self._loop.call_at(offer.term.deadline + 0.001, self._watch, offer)

    def _settle(self, term: LeaseRecord) -> bool:
        """Close the offer if its term has ended, and say whether it has."""
        if term.outcome and (made := self._offers.pop(term.id, None)):
            made[0].close(term.outcome)
        return term.outcome is not None

    async def _find(self, session: Session, key: str) -> AsyncGenerator[ManifestMessage, None]:
        offered = asyncio.Event()
        self._early.setdefault(key, set()).add(offered)
        try:
            while not (term := self.table.find(key, self._loop.time())):
                offered.clear()
                await offered.wait()
        finally:
            self._early[key].remove(offered)
            if not self._early[key]:
                del self._early[key]
        yield ManifestMessage.of(self._offers[term.id][1].manifest)

    async def _follow(
        self, session: Session, follow: protocol.Follow
    ) -> AsyncGenerator[protocol.Ready, None]:
        offer = self._open(follow.lease)
        if follow.staged:
            if not self._source.outbox:
                raise ProtocolError("this pool is not staged")
            joined = offer.consume(session.hello, follow.load, follow.start)
            offer.stage()
            if joined:
                await uninterruptible(asyncio.wrap_future(joined))
        async with contextlib.aclosing(offer.notices(staged=follow.staged)) as notices:
            async for notice in notices:
                yield notice

    def _consumed(self, session: Session, consumed: protocol.Consumed) -> None:
        self._open(consumed.lease).consume(session.hello, consumed.load, consumed.position)

    def _renew(self, session: Session, renew: protocol.Renew) -> None:
        self.table.renew(self._open(renew.lease).term, renew.budget, self._loop.time())

    async def _checksum(self, session: Session, ask: protocol.Checksum) -> AsyncGenerator[int, None]:
        layout, heads = self._source.layout, range(*ask.heads)
        if not heads or heads.stop > len(layout.heads):
            raise ProtocolError("no such heads")
        blocks = self.leased(ask.lease, range(layout.layers), range(*ask.positions), staged=False)
        yield await in_thread(lambda: self._memory.checksum(blocks, heads))

    def _release(self, session: Session, release: protocol.Release) -> bool:
        """Needs no agreement on KV, so that a reader that refuses a manifest can still free its blocks."""
        reader, now = session.hello, self._loop.time()
        try:
            if release.lease or release.key is None:
                offer = self._open(release.lease)
            elif term := self.table.find(release.key, now):
                offer = self._open(term.id)
            else:
                self.table.decline(release.key, reader.epoch, now, reader.ranks)
                return False
        except LeaseLost:
            return False
        self.table.release(offer.term, reader.epoch, now, reader.ranks)
        if not self._settle(offer.term):
            offer.consume(reader, release.load, math.inf)
        return release.digest == protocol.digest(offer.blocks)
