"""One lease's blocks at their owner: which are ready, where a reader finds them, and when they are free."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from dataclasses import dataclass

from pdmesh.connector.owner.lease_table import LeaseRecord, Outcome
from pdmesh.connector.protocol import Ready, ring_blocks
from pdmesh.control.messages import Hello
from pdmesh.data.plan import Blocks
from pdmesh.data.staging.copier import Copier
from pdmesh.data.staging.send import SendStaging, StagedLease
from pdmesh.errors import Error, LeaseLost, ProtocolError
from pdmesh.layout import KVLayout
from pdmesh.threads import shared_future

log = logging.getLogger(__name__)

# A notice waits until it is worth a read of its own or covers every layer, but only so long.
NOTICE_BYTES = 1 << 20
NOTICE_SECONDS = 0.02


@dataclass(frozen=True)
class OwnerContext:
    """What all the offers of one pool share."""

    layout: KVLayout
    copier: Copier | None  # if the pool is staged, or on a GPU, where a layer is written only at an event
    outbox: SendStaging | None
    always_staged: bool  # no transport reads the pool itself, so copying need not wait for a reader
    wait_for_copies: bool


class Offer:
    """`mark_ready` and `leased` may be called from any thread; all else belongs to the event loop."""

    def __init__(
        self, term: LeaseRecord, blocks: Blocks, source: OwnerContext, revoke: Callable[[], None]
    ) -> None:
        self.term = term
        self.blocks = blocks
        self.source = source
        self.revoke = revoke
        self.loop = asyncio.get_running_loop()
        self.timer: asyncio.TimerHandle | None = None
        self.freed: Future[Outcome] = shared_future()

        # Other threads read these lists, so they are replaced and never changed.
        self._ready = self._staged = [0] * source.layout.layers
        self._ring = range(0)
        nothing = list(self._ready)
        self._parcel = StagedLease(
            blocks, term.readers or 1, nothing, self._ready, self._on_copied, self._on_error
        )
        self._failure: Error | None = None
        self._followers: set[asyncio.Event] = set()
        self._lock = threading.Lock()
        self._closed = False
        if source.always_staged:
            self.stage()

    @property
    def complete(self) -> bool:
        return self._ready[-1] == len(self.blocks)

    def mark_ready(self, layers: int, blocks: int) -> Future[None] | None:
        """Returns the copy that this started, if any."""

        def mark() -> None:
            if self._failure:  # an earlier mark's kernels may not have ended well
                return
            self._ready = [n if n > blocks else blocks for n in self._ready[:layers]] + self._ready[layers:]
            self._notify()
            if self.source.outbox:
                self._parcel.written = self._ready
                self.source.outbox.advance(self._parcel)

        with self._lock:
            return None if self._closed else self._in_turn(mark, after_kernels=True)

    def leased(self, layers: range, positions: range, *, staged: bool) -> Blocks:
        ready = self._staged if staged else self._ready
        if layers.stop > len(ready) or positions.stop > ready[layers.stop - 1]:
            raise ProtocolError("those pages are not ready, or not in the lease")
        return ring_blocks(self._ring, positions) if staged else self.blocks[positions.start : positions.stop]

    async def notices(self, *, staged: bool) -> AsyncGenerator[Ready, None]:
        """What is ready, coalesced, until all of it is."""
        changed = asyncio.Event()
        self._followers.add(changed)
        sent, due = 0, None
        total = len(self.blocks) * self.source.layout.layers
        try:
            while sent < total:
                changed.clear()
                if self.term.outcome:
                    raise self._failure or LeaseLost(f"the lease was {self.term.outcome} before it was ready")
                ready = self._staged if staged else self._ready
                if fresh := sum(ready) - sent:
                    due = due or self.loop.time() + NOTICE_SECONDS
                    large = fresh * self.source.layout.page_bytes >= NOTICE_BYTES
                    if large or ready[0] == ready[-1] or self.loop.time() >= due:
                        sent, due = sent + fresh, None
                        yield Ready(ready, (self._ring.start, self._ring.stop) if staged else None)
                        continue
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await changed.wait()
        finally:
            self._followers.discard(changed)

    def stage(self) -> None:
        """Start copying to the staging pool, unless that has begun."""
        if outbox := self.source.outbox:
            self._in_turn(lambda: outbox.add(self._parcel))

    def consume(self, reader: Hello, load: str, position: float) -> Future[None] | None:
        """Tell the staging ring that a load needs nothing below `position`."""
        if not (outbox := self.source.outbox):
            return None

        def tell() -> None:
            self._parcel.readers = self.term.readers or reader.ranks
            outbox.consume(self._parcel, reader.epoch, load, position)

        return self._in_turn(tell)

    def close(self, outcome: Outcome) -> None:
        """The term has ended. The blocks are free once the copies that read them have ended too."""
        if self.timer:
            self.timer.cancel()
        self._wake()
        with self._lock:
            self._closed = True
        if earlier := self._in_turn(lambda: None):
            earlier.add_done_callback(lambda _: self.freed.set_result(outcome))
        else:
            self.freed.set_result(outcome)
        if outbox := self.source.outbox:
            self._in_turn(lambda: outbox.remove(self._parcel))

    def _in_turn(self, job: Callable[[], None], *, after_kernels: bool = False) -> Future[None] | None:
        """Run `job` after the copies queued so far; without a copy engine, that is now. A fault revokes."""
        if not (copier := self.source.copier):
            job()
            return None
        try:
            return copier.submit(job, after_kernels=after_kernels, on_fault=self._on_fault)
        except RuntimeError as error:
            self._on_fault(error)
            return None

    def _on_fault(self, error: RuntimeError) -> None:
        self._on_error(LeaseLost(f"the copy engine failed: {error}"))

    def _on_copied(self, ring: range, copied: list[int]) -> None:
        self._ring, self._staged = ring, copied
        self._notify()

    def _on_error(self, error: Error) -> None:
        if self._closed or self._failure:
            return
        log.error("revoking a lease: %s", error)
        self._failure = error
        self.loop.call_soon_threadsafe(self.revoke)

    def _notify(self) -> None:
        if self._followers:  # one that comes later looks before it waits
            self.loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        for changed in self._followers:
            changed.set()
