"""The data path of one group of a load: it follows what is ready, and reads it in slices."""

import asyncio
import math
from collections.abc import AsyncIterator
from typing import NamedTuple

from pdmesh.connector import protocol
from pdmesh.connector.block_list import BlockList
from pdmesh.connector.ranks import in_group
from pdmesh.connector.reader.context import LoadSpec, ReaderContext
from pdmesh.connector.reader.health import RateMeter
from pdmesh.connector.reader.links import PooledLink
from pdmesh.connector.reader.shares import OwnerShare, shifted
from pdmesh.connector.reader.slices import Slice, SliceSchedule
from pdmesh.control.peer import Peer
from pdmesh.data.plan import Pages
from pdmesh.data.pool import memory_of
from pdmesh.data.transport import SLICE_BYTES, Read
from pdmesh.errors import InvalidRequest, ProtocolError, TransferError
from pdmesh.layout import KVLayout, head_bytes
from pdmesh.tasks import Tasks
from pdmesh.threads import in_thread

SLICE_SECONDS = 0.1  # a slice above SLICE_BYTES is at most what the link moves in this time


class Source(NamedTuple):
    """One group of a lease, as one load knows it."""

    lease: str
    load_id: str
    group: str
    layout: KVLayout  # the owner's
    named: BlockList


class Run(NamedTuple):
    """One attempt at a lease's bytes over one link, which its groups share."""

    peer: Peer
    link: PooledLink
    tasks: Tasks
    changed: asyncio.Event
    rate: RateMeter


class SlicePump:
    """The mover of one group's share, which keeps a few slices in flight. A LeasePump drives it."""

    def __init__(self, context: ReaderContext, source: Source, share: OwnerShare, spec: LoadSpec) -> None:
        self.slices_arrived = 0
        self._context = context
        self._source = source
        pool = context.pools[source.group]
        self._relayed = spec.notices
        self._memory = memory_of(pool)
        self._into = spec.into[source.group]
        skip = spec.skip[source.group]
        self._positions = range(skip, skip + len(self._into))
        self._schedule = SliceSchedule(len(share.layers), self._positions)
        # A share counts from the model's first layer and head; these count from each pool's.
        self._their_layers = shifted(share.layers, source.layout.first_layer)
        self._their_heads = shifted(share.heads, source.layout.heads.start)
        self._our_layers = shifted(share.layers, pool.layout.first_layer)
        self._our_heads = shifted(share.heads, pool.layout.heads.start)
        self._page_bytes = len(share.heads) * head_bytes(pool.layout)
        self._nbytes = len(share.layers) * len(self._into) * self._page_bytes
        self._group_index = 0  # among the owner's groups
        self._ring = range(0)  # the owner's staging blocks, if the link is staged
        self._reported = 0  # to the owner's staging, as consumed

    @property
    def finished(self) -> bool:
        return self._schedule.finished

    def check_length(self, what: str) -> None:
        length = len(self._source.named.blocks)
        if self._positions.stop > length:
            raise InvalidRequest(
                f"{in_group(self._source.group)}{what} has {length} blocks: too few to skip "
                f"{self._positions.start} and fill the {len(self._into)} of `into`"
            )

    def whole_read(self, peer: Peer) -> Read:
        source, positions = self._source, self._positions
        theirs = source.named.blocks[positions.start : positions.stop]
        into = Pages(self._memory.geometry, self._our_layers, self._into, self._our_heads)
        group = list(peer.hello.layouts).index(source.group)
        return Read(source.lease, self._their_layers, positions, theirs, self._their_heads, into, group)

    def start(self, run: Run, *, ready: bool) -> None:
        """Begin on another link. With `ready`, the whole lease is known to be written."""
        schedule = self._schedule
        schedule.rewind()
        self._group_index = list(run.peer.hello.layouts).index(self._source.group)
        self._reported = schedule.consumed
        if ready and not run.link.staged:
            schedule.ready = [self._positions.stop] * len(self._our_layers)
        elif not schedule.finished:
            run.tasks.spawn(self._follow(run))

    def post(self, run: Run, *, may_wait: bool) -> None:
        """Start the reads that can be started. With `may_wait`, the load may outlast this group's reads."""
        schedule = self._schedule
        named = len(self._source.named.blocks)
        # The owner's staging keeps a ring for us until we report that we are past it. Others may be waiting
        # for that room, and we for theirs, so only a load that ends with this ring need not say so.
        if run.link.staged and self._into.size and (may_wait or len(self._ring) < named):
            consumed = protocol.LAST_POSITION if schedule.finished else schedule.consumed
            if consumed > self._reported:
                self._reported = consumed
                report = protocol.Consumed(
                    self._source.lease, self._source.load_id, consumed, self._source.group
                )
                run.tasks.spawn(run.peer.call(protocol.CONSUMED, report))
        while (room := run.link.link.window - len(schedule.in_flight)) > 0:
            taken = schedule.take(self._slice_pages(run, room), named)
            if not taken:
                break
            run.tasks.spawn(self._read(run, taken))

    def _slice_pages(self, run: Run, room: int) -> int:
        """The size of the next slice: what is ready, shared among the `room` reads that may begin.

        A cancelled load waits for its reads, and a link's rate is taken from their ends. So only a link that
        is known to be fast gets slices above SLICE_BYTES.
        """
        nbytes = run.link.slice_bytes
        if nbytes > SLICE_BYTES and self._nbytes > SLICE_BYTES:
            share = (
                math.ceil(self._schedule.backlog(len(self._source.named.blocks)) / room) * self._page_bytes
            )
            nbytes = max(SLICE_BYTES, min(nbytes, share, int(run.rate.estimate() * SLICE_SECONDS)))
        return max(1, nbytes // self._page_bytes)

    async def verify(self, peer: Peer) -> None:
        """Compare the two pools themselves, so that staging copies are covered too."""
        if not self._positions:
            return
        request = protocol.Checksum(
            self._source.lease,
            positions=(self._positions.start, self._positions.stop),
            heads=(self._their_heads.start, self._their_heads.stop),
            group=self._source.group,
            layers=(self._their_layers.start, self._their_layers.stop),
        )
        with peer.open(protocol.CHECKSUM, request) as replies:
            ours = await in_thread(
                lambda: self._memory.checksum(self._into, self._our_heads, self._our_layers)
            )
            theirs = await replies.one()
        if ours != theirs:
            where = in_group(self._source.group)
            raise TransferError(
                f"{where}checksum mismatch: {ours:08x} here, {theirs:08x} at the owner",
                stage="verify",
            )

    async def _read(self, run: Run, taken: Slice) -> None:
        layers, positions = taken
        heads = self._their_heads
        if run.link.gathered:
            heads, of = range(len(heads)), len(self._source.layout.heads)
            theirs = protocol.gathered_blocks(self._ring, positions, heads=len(heads), of=of)
        elif run.link.staged:
            theirs = protocol.ring_blocks(self._ring, positions)
        else:
            theirs = self._source.named.blocks[positions.start : positions.stop]
        skip = self._positions.start
        ours = self._into[positions.start - skip : positions.stop - skip]
        into = Pages(
            self._memory.geometry, self._our_layers[layers.start : layers.stop], ours, self._our_heads
        )
        their_layers = self._their_layers[layers.start : layers.stop]
        read = Read(self._source.lease, their_layers, positions, theirs, heads, into, self._group_index)
        nbytes = into.nbytes
        with run.rate.reading(nbytes):
            await run.link.read(read)
        self._context.bytes_read[run.link.name] += nbytes
        if run.link.through_host:
            self._context.owners.links.bytes_staged[run.link.name] += nbytes
        self._schedule.arrived(taken)
        self.slices_arrived += 1

    async def _follow(self, run: Run) -> None:
        source, staged = self._source, run.link.staged
        if self._relayed and not staged:  # they tell of the owner's pool, and not of its staging
            await self._heed(run, self._relayed.follow())
            return
        follow = protocol.Follow(source.lease, source.load_id, staged, self._schedule.consumed, source.group)
        if run.link.gathered:
            follow.gather = (self._their_heads.start, self._their_heads.stop)
        with run.peer.open(protocol.FOLLOW, follow) as notices:
            await self._heed(run, notices)

    async def _heed(self, run: Run, notices: AsyncIterator[protocol.Ready]) -> None:
        async for notice in notices:
            self._ring = range(*notice.ring) if notice.ring else range(0)
            if len(notice.blocks) != self._source.layout.layers or (run.link.staged and not self._ring):
                raise ProtocolError("the owner's notice makes no sense")
            self._schedule.ready = notice.blocks[self._their_layers.start : self._their_layers.stop]
            run.changed.set()
