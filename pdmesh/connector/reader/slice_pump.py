"""The data path of a load: it follows what is ready, reads it in slices, and keeps the lease alive."""

import asyncio
import secrets

import numpy as np

from pdmesh.connector import protocol
from pdmesh.connector.manifest import Manifest
from pdmesh.connector.reader.context import LoadSpec, ReaderContext
from pdmesh.connector.reader.health import RateMeter
from pdmesh.connector.reader.links import PooledLink
from pdmesh.connector.reader.slices import Slice, SliceSchedule
from pdmesh.control.peer import Peer
from pdmesh.data.plan import Pages
from pdmesh.data.transport import Read
from pdmesh.errors import InvalidRequest, ProtocolError, TransferError
from pdmesh.layout import KVLayout, head_bytes
from pdmesh.tasks import Tasks
from pdmesh.threads import in_thread

FIRST_RENEWAL_SECONDS = 0.25  # a manifest may be old, so renew early; but most loads are over by then


async def keep_alive(peer: Peer, manifest: Manifest, deadline: float) -> None:
    """Renew the manifest's lease until cancelled, but never past `deadline`."""
    while True:
        budget = max(0.0, deadline - asyncio.get_running_loop().time())
        await peer.call(protocol.RENEW, protocol.Renew(manifest.lease, budget))
        await asyncio.sleep(max(0.001, manifest.seconds / 4))


class SlicePump:
    """The mover of one manifest's bytes, which keeps a few slices in flight on the link that it is given.

    It never retries. But its progress outlives a link, so the next `run` goes on from where this one failed.
    """

    def __init__(
        self, context: ReaderContext, manifest: Manifest, owner_layout: KVLayout, heads: range, spec: LoadSpec
    ) -> None:
        self.load_id = secrets.token_hex(8)
        self.blocks = np.array(manifest.blocks, dtype=np.int64)
        self.positions = range(spec.skip, spec.skip + len(spec.into))
        if self.positions.stop > len(self.blocks):
            raise InvalidRequest(
                f"the manifest has {len(self.blocks)} blocks: too few to skip {spec.skip} "
                f"and fill the {len(spec.into)} of `into`"
            )
        self.done = not self.positions
        self.slices_arrived = 0
        self._schedule = SliceSchedule(context.layout.layers, self.positions)
        self._context = context
        self._manifest = manifest
        self._spec = spec
        # `heads` counts from the model's first head; these count from each pool's.
        their_first = owner_layout.heads.start
        our_first = context.layout.heads.start
        self._their_heads = range(heads.start - their_first, heads.stop - their_first)
        self._our_heads = range(heads.start - our_first, heads.stop - our_first)
        self._ring = range(0)  # the owner's staging blocks, if the link is staged
        self._changed = asyncio.Event()  # set when more is ready, and when a task ends

    async def run(self, peer: Peer, link: PooledLink) -> None:
        """Read what is left. However this ends, nothing writes to the pool afterwards."""
        self._schedule.rewind()
        tasks = Tasks(fail_fast=True, on_done=self._changed.set)
        first_renewal = asyncio.get_running_loop().call_later(
            min(FIRST_RENEWAL_SECONDS, self._manifest.seconds / 16),
            lambda: tasks.spawn(keep_alive(peer, self._manifest, self._spec.deadline)),
        )
        try:
            if self._manifest.ready and not link.staged:
                self._schedule.ready = [len(self.blocks)] * self._context.layout.layers
            else:
                tasks.spawn(self._follow(peer, staged=link.staged))
            await self._post_reads(tasks, peer, link)
            if self._context.config.verify:
                await self._verify(peer)
        finally:
            first_renewal.cancel()
            await tasks.close()
        self.done = True

    async def _post_reads(self, tasks: Tasks, peer: Peer, link: PooledLink) -> None:
        schedule = self._schedule
        page_bytes = len(self._our_heads) * head_bytes(self._context.layout)
        max_pages = max(1, link.slice_bytes // page_bytes)
        max_reads = 2 * self._context.config.streams  # so that each stream has its next slice waiting
        rate = self._context.owners.health(peer.address).rate
        reported = schedule.consumed
        while not schedule.finished:
            if tasks.failure:
                raise tasks.failure
            # A staging ring that is shorter than the lease moves on only as we report what we have read.
            if link.staged and len(self._ring) < len(self.blocks) and schedule.consumed > reported:
                reported = schedule.consumed
                consumed = protocol.Consumed(self._manifest.lease, self.load_id, reported)
                tasks.spawn(peer.call(protocol.CONSUMED, consumed))
            while len(schedule.in_flight) < max_reads and (taken := schedule.take(max_pages)):
                tasks.spawn(self._read(link, rate, taken))
            self._changed.clear()
            await self._changed.wait()

    async def _read(self, link: PooledLink, rate: RateMeter, taken: Slice) -> None:
        layers, positions = taken
        if link.staged:
            theirs = protocol.ring_blocks(self._ring, positions)
        else:
            theirs = self.blocks[positions.start : positions.stop]
        skip = self._spec.skip
        ours = self._spec.into[positions.start - skip : positions.stop - skip]
        into = Pages(self._context.memory.geometry, layers, ours, self._our_heads)
        with rate.reading(into.nbytes):
            await link.read(Read(self._manifest.lease, layers, positions, theirs, self._their_heads, into))
        self._context.bytes_read[link.name] += into.nbytes
        self._schedule.arrived(taken)
        self.slices_arrived += 1

    async def _follow(self, peer: Peer, *, staged: bool) -> None:
        follow = protocol.Follow(self._manifest.lease, self.load_id, staged, self._schedule.consumed)
        with peer.open(protocol.FOLLOW, follow) as notices:
            async for notice in notices:
                self._ring = range(*notice.ring) if notice.ring else range(0)
                if len(notice.blocks) != self._context.layout.layers or (staged and not self._ring):
                    raise ProtocolError("the owner's notice makes no sense")
                self._schedule.ready = notice.blocks
                self._changed.set()

    async def _verify(self, peer: Peer) -> None:
        """Compare the two pools themselves, so that staging copies are covered too."""
        request = protocol.Checksum(
            self._manifest.lease,
            positions=(self.positions.start, self.positions.stop),
            heads=(self._their_heads.start, self._their_heads.stop),
        )
        with peer.open(protocol.CHECKSUM, request) as replies:
            ours = await in_thread(lambda: self._context.memory.checksum(self._spec.into, self._our_heads))
            theirs = await replies.one()
        if ours != theirs:
            raise TransferError(
                f"checksum mismatch: {ours:08x} here, {theirs:08x} at the owner", stage="verify"
            )
