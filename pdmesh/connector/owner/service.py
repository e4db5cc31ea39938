"""The owner's side of the protocol: a thin shell that drives the lease table."""

import asyncio
import contextlib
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
from pdmesh.threads import in_thread


class Owner:
    """The offers of one pool, and the handlers of the calls that readers make on them."""

    def __init__(
        self, server: Server, memory: Memory, context: OwnerContext, address: str, seconds: float
    ) -> None:
        self.table = LeaseTable(seconds)
        self._hello = server.hello
        self._memory = memory
        self._context = context
        self._address = address
        self._loop = asyncio.get_running_loop()
        self._offers: dict[str, tuple[Offer, Lease]] = {}
        self._awaiting_key: dict[str, set[asyncio.Event]] = {}  # loads that wait for the offer of a key
        server.stream(protocol.FIND, self._find)
        server.stream(protocol.FOLLOW, self._follow)
        server.answer(protocol.CONSUMED, self._consumed)
        server.answer(protocol.RENEW, self._renew)
        server.stream(protocol.CHECKSUM, self._checksum)
        server.answer(protocol.RELEASE, self._release)

    def offer(self, blocks: Blocks, *, readers: int | None, key: str | None) -> tuple[Offer, Lease]:
        record = self.table.grant(secrets.token_hex(16), key=key, readers=readers, now=self._loop.time())
        offer = Offer(record, blocks, self._context, lambda: self.end(record, "cancelled"))
        manifest = Manifest(
            address=self._address,
            key=key,
            epoch=self._hello.epoch,
            lease=record.id,
            layout=self._context.layout,
            blocks=tuple(blocks.tolist()),
            seconds=self.table.seconds,
        )
        lease = Lease(offer, manifest)
        self._offers[record.id] = (offer, lease)
        self._expire_when_due(offer)
        if key is not None:
            for offered in self._awaiting_key.get(key, ()):
                offered.set()
        return offer, lease

    def leased(self, lease: str, layers: range, positions: range, *, staged: bool) -> Blocks:
        """The lease check of a transport. It runs on the transport's threads."""
        return self._open_offer(lease).leased(layers, positions, staged=staged)

    def end(self, record: LeaseRecord, outcome: Outcome) -> None:
        self.table.end(record, outcome, self._loop.time())
        self._close_if_ended(record)

    def close(self) -> None:
        for record in list(self.table.open.values()):
            self.end(record, "cancelled")

    def _open_offer(self, lease: str) -> Offer:
        if entry := self._offers.get(lease):  # one look-up, since the loop may remove it meanwhile
            offer, _ = entry
            return offer
        raise self.table.why_not_open(lease)

    def _expire_when_due(self, offer: Offer) -> None:
        self.table.expire(offer.record, self._loop.time())
        if not self._close_if_ended(offer.record):
            offer.timer = self._loop.call_at(offer.record.deadline + 0.001, self._expire_when_due, offer)

    def _close_if_ended(self, record: LeaseRecord) -> bool:
        """Close the offer if its lease has ended, and say whether it has."""
        if record.outcome and record.id in self._offers:
            offer, _ = self._offers.pop(record.id)
            offer.close(record.outcome)
        return record.outcome is not None

    async def _find(self, session: Session, key: str) -> AsyncGenerator[ManifestMessage, None]:
        offered = asyncio.Event()
        self._awaiting_key.setdefault(key, set()).add(offered)
        try:
            while not (record := self.table.find(key, self._loop.time())):
                offered.clear()
                await offered.wait()
        finally:
            self._awaiting_key[key].remove(offered)
            if not self._awaiting_key[key]:
                del self._awaiting_key[key]
        _, lease = self._offers[record.id]
        yield ManifestMessage.of(lease.manifest)

    async def _follow(
        self, session: Session, follow: protocol.Follow
    ) -> AsyncGenerator[protocol.Ready, None]:
        offer = self._open_offer(follow.lease)
        notices = (
            offer.staged_notices(session.hello, follow.load, follow.start)
            if follow.staged
            else offer.notices()
        )
        async with contextlib.aclosing(notices):
            async for notice in notices:
                yield notice

    def _consumed(self, session: Session, consumed: protocol.Consumed) -> None:
        self._open_offer(consumed.lease).consume(session.hello, consumed.load, consumed.position)

    def _renew(self, session: Session, renew: protocol.Renew) -> None:
        self.table.renew(self._open_offer(renew.lease).record, renew.budget, self._loop.time())

    async def _checksum(self, session: Session, request: protocol.Checksum) -> AsyncGenerator[int, None]:
        layout = self._context.layout
        heads = range(*request.heads)
        if not heads or heads.stop > len(layout.heads):
            raise ProtocolError("no such heads")
        blocks = self.leased(request.lease, range(layout.layers), range(*request.positions), staged=False)
        yield await in_thread(lambda: self._memory.checksum(blocks, heads))

    def _release(self, session: Session, release: protocol.Release) -> bool:
        """Count a reader's release, and return whether the lease was intact until now.

        It needs no agreement on KV, so that a reader that refuses a manifest can still free its blocks.
        """
        reader = session.hello
        now = self._loop.time()
        try:
            if release.lease or release.key is None:
                offer = self._open_offer(release.lease)
            elif record := self.table.find(release.key, now):
                offer = self._open_offer(record.id)
            else:
                self.table.decline(release.key, reader.epoch, now, reader.ranks)
                return False
        except LeaseLost:
            return False
        self.table.release(offer.record, reader.epoch, now, reader.ranks)
        if not self._close_if_ended(offer.record):
            offer.consume(reader, release.load, len(offer.blocks))
        return release.digest == protocol.digest(offer.blocks)
