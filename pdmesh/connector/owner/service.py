"""The owner's side of the protocol: a thin shell that drives the lease table."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, Mapping

from pdmesh.connector import protocol
from pdmesh.connector.future import on_loop
from pdmesh.connector.manifest import Manifest, ManifestMessage
from pdmesh.connector.owner.departures import Departure, version_1_reason
from pdmesh.connector.owner.lease import Lease, manifest_fields, manifest_of
from pdmesh.connector.owner.lease_table import LeaseRecord, LeaseTable, Outcome
from pdmesh.connector.owner.listing import Listing
from pdmesh.connector.owner.offer import Offer, OwnerContext
from pdmesh.control.server import Server, Session
from pdmesh.data.plan import Blocks
from pdmesh.data.pool import memory_of
from pdmesh.data.slots import LeaseSlots
from pdmesh.errors import InvalidRequest, LeaseLost, ProtocolError
from pdmesh.threads import in_thread


class Owner:
    """The offers of one connector, and the handlers of the calls that readers make on them."""

    def __init__(
        self, server: Server, context: OwnerContext, slots: LeaseSlots, address: str, seconds: float
    ) -> None:
        self.table = LeaseTable(seconds, server.hello.layouts)
        self._hello = server.hello
        self._names = list(context.pools)  # a transport names a group by its index
        self._context = context
        self._slots = slots
        self._address = address
        self._loop = asyncio.get_running_loop()
        self._offers: dict[str, tuple[Offer, Lease, Listing]] = {}
        self._awaiting_key: dict[str, set[asyncio.Event]] = {}  # loads that wait for the offer of a key
        server.stream(protocol.FIND, self._find)
        server.stream(protocol.FOLLOW, self._follow)
        server.stream(protocol.GROWTH, self._growth)
        server.answer(protocol.CONSUMED, self._consumed)
        server.answer(protocol.RENEW, self._renew)
        server.stream(protocol.CHECKSUM, self._checksum)
        server.answer(protocol.RELEASE, self._release)

    def offer(
        self,
        blocks: Mapping[str, Blocks],
        *,
        readers: int | None,
        key: str | None,
        growing: bool,
        attachment: bytes | None,
    ) -> tuple[Offer, Lease]:
        record = self.table.grant(os.urandom(16).hex(), key=key, readers=readers, now=self._loop.time())
        offer = Offer(
            record,
            blocks,
            self._context,
            lambda: self.end(record, "cancelled"),
            growing=growing,
            attachment=attachment,
        )
        manifest = Manifest(
            address=self._address,
            key=key,
            epoch=self._hello.epoch,
            lease=record.id,
            seconds=self.table.seconds,
            growing=growing,
            attached=attachment is not None,
            by_rank=readers is None,
            **manifest_fields(offer),
        )
        lease = Lease(offer, manifest)
        listing = Listing(self._slots, record.id)
        self._offers[record.id] = (offer, lease, listing)
        # An attachment comes with the answer to a release, and a growing lease may yet be given one.
        if not growing and attachment is None:
            listing.publish_token(offer.digest())
        self._expire_when_due(offer)
        if key is not None:
            offer.on_complete = functools.partial(self._list_key, record.id)
            for offered in self._awaiting_key.get(key, ()):
                offered.set()
        return offer, lease

    def leased(self, lease: str, group: int, layers: range, positions: range, *, staged: bool) -> Blocks:
        """The lease check of a transport. It runs on the transport's threads."""
        return self._open_offer(lease).groups[self._names[group]].leased(layers, positions, staged=staged)

    async def notices(self, lease: Lease) -> AsyncGenerator[protocol.Ready, None]:
        """What `follow` would answer for a lone pool, for a caller that sends it in a call of its own."""
        offer = self._open_offer(manifest_of(lease).lease)
        async with contextlib.aclosing(offer.notices(offer.group(""))) as notices:
            async for notice in notices:
                yield notice

    def end(self, record: LeaseRecord, outcome: Outcome) -> None:
        """End a lease that its readers have not ended. A release that has already arrived comes first."""
        if not record.outcome:
            self._context.collect_releases()
        self.table.end(record, outcome, self._loop.time())
        self._close_if_ended(record)

    def close(self) -> None:
        for record in list(self.table.open.values()):
            self.end(record, "cancelled")

    def _open_offer(self, lease: str) -> Offer:
        if entry := self._offers.get(lease):  # one look-up, since the loop may remove it meanwhile
            return entry[0]
        raise self.table.why_not_open(lease)

    def _visit(self, session: Session, lease: str) -> Offer:
        """The open offer that a reader has come to, for a hold or a load."""
        offer = self._open_offer(lease)
        offer.record.arrived.add(session.hello.epoch)
        offer.announce_arrival()
        return offer

    def _list_key(self, lease_id: str) -> None:
        """Let readers find a ready lease by its key in the slots. Any thread may call it."""
        if not on_loop(self._loop):
            with contextlib.suppress(RuntimeError):  # the loop is closed, and the lease ended before it
                self._loop.call_soon_threadsafe(self._list_key, lease_id)
        elif lease_id in self._offers:
            offer, lease, listing = self._offers[lease_id]
            with contextlib.suppress(InvalidRequest):  # no manifest can carry this key, as `find` will say
                listing.publish_key(offer.record.key or "", manifest_of(lease))

    def _expire_when_due(self, offer: Offer) -> None:
        now = self._loop.time()
        if now >= offer.record.deadline:  # the process may have been stopped, while readers went on
            self._context.collect_releases()
        self.table.expire(offer.record, now)
        if not self._close_if_ended(offer.record):
            offer.timer = self._loop.call_at(offer.record.deadline + 0.001, self._expire_when_due, offer)

    def _close_if_ended(self, record: LeaseRecord) -> bool:
        """Close the offer if its lease has ended, and say whether it has."""
        if record.outcome and record.id in self._offers:
            offer, _, listing = self._offers.pop(record.id)
            listing.withdraw()  # first, since closing lets the blocks and their staging be written again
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
        self._visit(session, record.id)
        _, lease, _ = self._offers[record.id]
        yield ManifestMessage.of(manifest_of(lease), session.version)

    async def _follow(
        self, session: Session, follow: protocol.Follow
    ) -> AsyncGenerator[protocol.Ready, None]:
        offer = self._visit(session, follow.lease)
        group = offer.group(follow.group)
        if follow.gather:
            notices = offer.gathered_notices(group, session.hello, follow, range(*follow.gather))
        elif follow.staged:
            notices = offer.staged_notices(group, session.hello, follow.load, follow.start)
        else:
            notices = offer.notices(group)
        async with contextlib.aclosing(notices):
            async for notice in notices:
                yield notice

    def _growth(self, session: Session, growth: protocol.Growth) -> AsyncGenerator[protocol.Named, None]:
        return self._visit(session, growth.lease).growth(growth.known)

    def _consumed(self, session: Session, consumed: protocol.Consumed) -> None:
        offer = self._open_offer(consumed.lease)
        offer.consume(offer.group(consumed.group), session.hello, consumed.load, consumed.position)

    def _renew(self, session: Session, renew: protocol.Renew) -> None:
        self.table.renew(self._visit(session, renew.lease).record, renew.budget, self._loop.time())

    async def _checksum(self, session: Session, request: protocol.Checksum) -> AsyncGenerator[int, None]:
        group = self._open_offer(request.lease).group(request.group)
        heads = range(*request.heads)
        layers = range(*request.layers) if request.layers else range(group.layout.layers)
        if not heads or heads.stop > len(group.layout.heads) or not layers:
            raise ProtocolError("no such heads or layers")
        blocks = group.leased(layers, range(*request.positions), staged=False)
        memory = memory_of(self._context.pools[request.group])
        yield await in_thread(lambda: memory.checksum(blocks, heads, layers))

    def _release(self, session: Session, release: protocol.Release) -> bool | protocol.Attached:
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
                self.table.release_early(release.key, reader.epoch, self._departure(session, release), now)
                return False
        except LeaseLost:
            return release.reason == "read" and self.table.was_confirmed(
                release.lease, reader.epoch, release.load
            )
        # A reader of protocol 1 would miss the attachment, and cannot have followed the growth.
        understood = session.version > 1 or not (offer.growing or offer.attachment is not None)
        asked = release.reason == "read" if release.reason else bool(release.load or release.digest)
        intact = asked and understood and offer.sealed and release.digest == offer.digest()
        if intact and release.load and offer.attachment is None:
            self.table.note_confirmed(offer.record.id, reader.epoch, release.load)
        self.table.release(offer.record, reader.epoch, self._departure(session, release, intact), now)
        if not self._close_if_ended(offer.record):
            offer.announce_arrival()
            for group in offer.groups.values():
                offer.consume(group, reader, release.load, protocol.LAST_POSITION)
        return protocol.Attached(offer.attachment) if intact and offer.attachment is not None else intact

    def _departure(self, session: Session, release: protocol.Release, intact: bool = False) -> Departure:
        reason = release.reason
        if not reason:
            ours = next(iter(self._hello.layouts.values()))
            reason = version_1_reason(ours, session.hello.layout, confirmed=intact)
        elif reason == "read" and not intact:
            reason = "declined"
        return Departure(reason, session.hello.layouts, release.neighbours)
