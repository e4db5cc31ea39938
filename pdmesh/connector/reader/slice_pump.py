"""Moving one manifest's bytes: follow what is ready, read it in slices, and keep the lease alive."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pdmesh.config.schema import TransferConfig
from pdmesh.connector import protocol
from pdmesh.connector.manifest import Manifest
from pdmesh.connector.reader.links import LinkPool, PooledLink
from pdmesh.connector.reader.slices import Slice, SliceSchedule
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.peer import Peer
from pdmesh.data.memory import Memory
from pdmesh.data.plan import Blocks, Pages
from pdmesh.data.transport import Read
from pdmesh.errors import InvalidRequest, ProtocolError, TransferError
from pdmesh.layout import KVLayout, head_bytes
from pdmesh.tasks import uninterruptible
from pdmesh.threads import in_thread

FIRST_RENEWAL_SECONDS = 0.25  # a ticket may be old, so renew early; but most loads are over by then
GRACE_SECONDS = 1.0  # for posted reads to end by themselves, before their link is broken


@dataclass(frozen=True)
class ReaderContext:
    """What all the loads into one pool share."""

    layout: KVLayout
    memory: Memory
    endpoint: Endpoint
    routes: LinkPool
    config: TransferConfig
    bytes_read: dict[str, int]
    gates: list[Callable[[], Awaitable[None]]] = field(default_factory=list)  # awaited before each slice


@dataclass(frozen=True)
class LoadSpec:
    """What one load asks of each of its manifests."""

    skip: int
    into: Blocks
    deadline: float  # on the loop's clock
    offer_timeout: float | None


async def keep_alive(peer: Peer, manifest: Manifest, deadline: float) -> None:
    while True:
        budget = max(0.0, deadline - asyncio.get_running_loop().time())
        await peer.call(protocol.RENEW, protocol.Renew(manifest.lease, budget))
        await asyncio.sleep(max(0.001, manifest.seconds / 4))


class SlicePump:
    """Its progress outlives a link, so a load that loses one goes on over the next from where it was."""

    def __init__(
        self, target: ReaderContext, manifest: Manifest, theirs: KVLayout, heads: range, wanted: LoadSpec
    ) -> None:
        self.id = secrets.token_hex(8)
        self.blocks = np.array(manifest.blocks, dtype=np.int64)
        self.positions = range(wanted.skip, wanted.skip + len(wanted.into))
        if self.positions.stop > len(self.blocks):
            raise InvalidRequest(
                f"the manifest has {len(self.blocks)} blocks: too few to skip {wanted.skip} "
                f"and fill the {len(wanted.into)} of `into`"
            )
        self.schedule = SliceSchedule(target.layout.layers, self.positions)
        self.slices_arrived = 0
        self._target = target
        self._manifest = manifest
        self._wanted = wanted
        self._their_heads = range(heads.start - theirs.heads.start, heads.stop - theirs.heads.start)
        self._our_heads = range(
            heads.start - target.layout.heads.start, heads.stop - target.layout.heads.start
        )
        self._ring = range(0)
        self._tasks: set[asyncio.Task[None]] = set()
        self._reads: set[asyncio.Task[None]] = set()  # those of the tasks that move bytes
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()

    async def over(self, peer: Peer, route: PooledLink) -> None:
        """Read what is left. However this ends, nothing writes to the pool afterwards."""
        self.schedule.rewind()
        self._failure = None
        renewal = asyncio.get_running_loop().call_later(
            min(FIRST_RENEWAL_SECONDS, self._manifest.seconds / 16),
            lambda: self._spawn(keep_alive(peer, self._manifest, self._wanted.deadline)),
        )
        try:
            if self._manifest.ready and not route.staged:
                self.schedule.ready = [len(self.blocks)] * self._target.layout.layers
            else:
                self._spawn(self._follow(peer, staged=route.staged))
            await self._post(peer, route)
            if self._target.config.verify:
                await self._verify(peer)
        finally:
            renewal.cancel()
            await self._stop(route)

    async def _post(self, peer: Peer, route: PooledLink) -> None:
        page_bytes = len(self._our_heads) * head_bytes(self._target.layout)
        most_pages = max(1, route.slice_bytes // page_bytes)
        most_reads = 2 * self._target.config.streams  # so that each stream has its next slice waiting
        reported = self.schedule.consumed
        while not self.schedule.finished:
            if self._failure:
                raise self._failure
            if route.staged and len(self._ring) < len(self.blocks) and self.schedule.consumed > reported:
                reported = self.schedule.consumed
                consumed = protocol.Consumed(self._manifest.lease, self.id, reported)
                self._spawn(peer.call(protocol.CONSUMED, consumed))
            while len(self._reads) < most_reads and (taken := self.schedule.take(most_pages)):
                self._reads.add(self._spawn(self._read(route, taken)))
            self._changed.clear()
            await self._changed.wait()

    async def _read(self, route: PooledLink, taken: Slice) -> None:
        layers, positions = taken
        if route.staged:
            blocks = protocol.ring_blocks(self._ring, positions)
        else:
            blocks = self.blocks[positions.start : positions.stop]
        skip = self._wanted.skip
        ours = self._wanted.into[positions.start - skip : positions.stop - skip]
        into = Pages(self._target.memory.geometry, layers, ours, self._our_heads)
        for gate in self._target.gates:
            await gate()
        await route.read(Read(self._manifest.lease, layers, positions, blocks, self._their_heads, into))
        self._target.bytes_read[route.name] += into.nbytes
        self.schedule.arrived(taken)
        self.slices_arrived += 1

    async def _follow(self, peer: Peer, *, staged: bool) -> None:
        follow = protocol.Follow(self._manifest.lease, self.id, staged, self.schedule.consumed)
        with peer.open(protocol.FOLLOW, follow) as notices:
            async for notice in notices:
                self._ring = range(*notice.ring or (0, 0))
                if len(notice.blocks) != self._target.layout.layers or (staged and not self._ring):
                    raise ProtocolError("the owner's notice makes no sense")
                self.schedule.ready = notice.blocks
                self._changed.set()

    async def _verify(self, peer: Peer) -> None:
        """Compare the two pools themselves, so that staging copies are covered too."""
        positions, heads = self.positions, self._their_heads
        ask = protocol.Checksum(
            self._manifest.lease, (positions.start, positions.stop), (heads.start, heads.stop)
        )
        with peer.open(protocol.CHECKSUM, ask) as replies:
            ours = await in_thread(lambda: self._target.memory.checksum(self._wanted.into, self._our_heads))
            theirs = await replies.one()
        if ours != theirs:
            raise TransferError(
                f"checksum mismatch: {ours:08x} here, {theirs:08x} at the owner", stage="verify"
            )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._reads.discard(task)
        failure = None if task.cancelled() else task.exception()
        self._failure = self._failure or failure
        self._changed.set()

    async def _stop(self, route: PooledLink) -> None:
        """Stop posting, and await what is posted. Only if that takes too long is the link broken."""
        if not self._tasks:
            return
        for task in self._tasks:
            task.cancel()

        def hurry() -> None:
            if not all(read.done() for read in self._reads):  # or it is only the loop that is late
                route.link.abort()

        overdue = asyncio.get_running_loop().call_later(GRACE_SECONDS, hurry)
        try:
            await uninterruptible(asyncio.wait(list(self._tasks)))
        finally:
            overdue.cancel()
