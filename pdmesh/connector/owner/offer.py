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
    """The state that all the offers of one pool share."""

    layout: KVLayout
    copier: Copier | None  # if the pool is staged, or on a GPU, where a mark must wait for its kernels
    send_staging: SendStaging | None
    always_staged: bool  # no transport reads the pool itself, so copying need not wait for a reader
    wait_for_copies: bool  # `staging="sync"`: marking blocks ready returns only once they are staged


class Offer:
    """The blocks behind one lease: how much of them is written and staged, and the readers that follow that.

    `mark_ready` and `leased` may be called from any thread; all else belongs to the event loop.
    """

    def __init__(
        self, record: LeaseRecord, blocks: Blocks, context: OwnerContext, revoke: Callable[[], None]
    ) -> None:
        self.record = record
        self.blocks = blocks
        self.context = context
        self.revoke = revoke
        self.loop = asyncio.get_running_loop()
        self.timer: asyncio.TimerHandle | None = None
        self.freed: Future[Outcome] = shared_future()

        # For each layer, how many leading blocks are written, and how many are copied to the staging ring.
        # Other threads read these lists, so they are replaced and never changed.
        self._ready = [0] * context.layout.layers
        self._copied = [0] * context.layout.layers
        self._ring = range(0)
        none_copied = list(self._ready)
        self._staged_lease = StagedLease(
            blocks, record.readers or 1, none_copied, self._ready, self._on_copied, self._on_error
        )
        self._failure: Error | None = None
        self._followers: set[asyncio.Event] = set()
        self._lock = threading.Lock()
        self._closed = False
        if context.always_staged:
            self.stage()

    @property
    def complete(self) -> bool:
        return self._ready[-1] == len(self.blocks)

    def mark_ready(self, layers: int, blocks: int) -> Future[None] | None:
        """Record that these layers of these blocks are written. Returns the copy that this starts, if any."""

        def mark() -> None:
            if self._failure:  # an earlier mark's kernels may not have ended well
                return
            self._ready = [n if n > blocks else blocks for n in self._ready[:layers]] + self._ready[layers:]
            self._notify()
            if self.context.send_staging:
                self._staged_lease.written = self._ready
                self.context.send_staging.advance(self._staged_lease)

        with self._lock:
            return None if self._closed else self._after_copies(mark, after_kernels=True)

    def leased(self, layers: range, positions: range, *, staged: bool) -> Blocks:
        """The blocks that a transport may serve for this read, which must ask only for what is ready."""
        ready = self._copied if staged else self._ready
        if layers.stop > len(ready) or positions.stop > ready[layers.stop - 1]:
            raise ProtocolError("those pages are not ready, or not in the lease")
        return ring_blocks(self._ring, positions) if staged else self.blocks[positions.start : positions.stop]

    async def notices(self, *, staged: bool) -> AsyncGenerator[Ready, None]:
        """Yield what is ready, coalescing small steps, until all of it is."""
        changed = asyncio.Event()
        self._followers.add(changed)
        sent = 0  # pages
        due = None  # when the pages that are held back must be announced
        total = len(self.blocks) * self.context.layout.layers
        try:
            while sent < total:
                changed.clear()
                if self.record.outcome:
                    raise self._failure or LeaseLost(
                        f"the lease was {self.record.outcome} before it was ready"
                    )
                ready = self._copied if staged else self._ready
                new_pages = sum(ready) - sent
                if new_pages:
                    due = due or self.loop.time() + NOTICE_SECONDS
                    large = new_pages * self.context.layout.page_bytes >= NOTICE_BYTES
                    all_layers = ready[0] == ready[-1]
                    if large or all_layers or self.loop.time() >= due:
                        sent += new_pages
                        due = None
                        yield Ready(ready, (self._ring.start, self._ring.stop) if staged else None)
                        continue
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await changed.wait()
        finally:
            self._followers.discard(changed)

    def stage(self) -> None:
        """Start copying to the staging pool, unless that has begun."""
        if send_staging := self.context.send_staging:
            self._after_copies(lambda: send_staging.add(self._staged_lease))

    def consume(self, reader: Hello, load: str, position: float) -> Future[None] | None:
        """Tell the staging ring that a load needs nothing below `position`."""
        send_staging = self.context.send_staging
        if not send_staging:
            return None

        def tell() -> None:
            self._staged_lease.readers = self.record.readers or reader.ranks
            send_staging.consume(self._staged_lease, reader.epoch, load, position)

        return self._after_copies(tell)

    def close(self, outcome: Outcome) -> None:
        """End the offer with its lease. The blocks are free once the copies that read them have ended."""
        if self.timer:
            self.timer.cancel()
        self._wake()
        with self._lock:
            self._closed = True
        if earlier := self._after_copies(lambda: None):
            earlier.add_done_callback(lambda _: self.freed.set_result(outcome))
        else:
            self.freed.set_result(outcome)
        if send_staging := self.context.send_staging:
            self._after_copies(lambda: send_staging.remove(self._staged_lease))

    def _after_copies(self, job: Callable[[], None], *, after_kernels: bool = False) -> Future[None] | None:
        """Run `job` after the copies queued so far; without a copy engine, that is now. A fault revokes."""
        copier = self.context.copier
        if not copier:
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
        self._ring = ring
        self._copied = copied
        self._notify()

    def _on_error(self, error: Error) -> None:
        if self._closed or self._failure:
            return
        log.error("revoking a lease: %s", error)
        self._failure = error
        self.record.cause = error.message
        self.loop.call_soon_threadsafe(self.revoke)

    def _notify(self) -> None:
        if self._followers:  # a follower that joins later checks what is ready before it waits
            self.loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        for changed in self._followers:
            changed.set()
