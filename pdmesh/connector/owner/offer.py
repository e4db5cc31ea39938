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
from pdmesh.data.staging.copier import Copier, CopyQueue
from pdmesh.data.staging.send import SendStaging
from pdmesh.data.staging.windows import LoadKey, StagedLease, WindowTable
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

        # For each layer, how many leading blocks are written. Other threads read it, so it is only replaced.
        self._ready = [0] * context.layout.layers
        self._staged = StagedLease(
            blocks, self._ready, self._notify, self._on_error, context.always_staged, record.readers or 1
        )
        self._copies = CopyQueue(context.copier, self._on_fault) if context.copier else None
        self._failure: Error | None = None
        self._followers: set[asyncio.Event] = set()
        self._lock = threading.Lock()
        self._closed = False

    @property
    def complete(self) -> bool:
        return self._ready[-1] == len(self.blocks)

    def mark_ready(self, layers: int, blocks: int) -> Future[None] | None:
        """Record that these layers of these blocks are written. Returns the copy that this starts, if any."""

        def mark() -> None:
            if self._failure:  # this mark's kernels, or an earlier one's, may not have ended well
                return
            self._ready = [n if n > blocks else blocks for n in self._ready[:layers]] + self._ready[layers:]
            self._notify()
            if self.context.send_staging:
                self.context.send_staging.apply(lambda table: table.mark(self._staged, self._ready))

        with self._lock:
            return None if self._closed else self._after_marks(mark, after_kernels=True)

    def leased(self, layers: range, positions: range, *, staged: bool) -> Blocks:
        """The blocks that a transport may serve for this read, which must ask only for what is ready."""
        window = self._staged.window_at(positions.start) if staged else None
        ready = window.copied if window else [] if staged else self._ready
        if layers.stop > len(ready) or positions.stop > ready[layers.stop - 1]:
            raise ProtocolError("those pages are not ready, or not in the lease")
        return (
            ring_blocks(window.ring, positions) if window else self.blocks[positions.start : positions.stop]
        )

    def notices(self) -> AsyncGenerator[Ready, None]:
        """Yield what is ready in the pool itself, until all of it is."""
        return self._coalesced(lambda: Ready(self._ready))

    async def staged_notices(self, reader: Hello, load: str, start: int) -> AsyncGenerator[Ready, None]:
        """Yield what one load can read in staging, from `start` on, until that is all."""
        if not self.context.send_staging:
            raise ProtocolError("this pool is not staged")
        if start >= len(self.blocks):
            return
        key = LoadKey(reader.epoch, load)

        def progress() -> Ready:
            # A load reports its progress only while its ring is shorter than the lease, which is whenever
            # there may be another window. And it gets that one only then, with no read of the last in flight.
            staged_load = self._staged.loads.get(key)
            window = staged_load.window if staged_load else None
            return Ready(window.copied, (window.ring.start, window.ring.stop)) if window else Ready([])

        self._staged.readers = self.record.readers or reader.ranks
        self._tell_staging(lambda table: table.follow(self._staged, key, start))
        try:
            async with contextlib.aclosing(self._coalesced(progress)) as notices:
                async for notice in notices:
                    yield notice
        finally:
            self._tell_staging(lambda table: table.unfollow(self._staged, key))

    def consume(self, reader: Hello, load: str, position: int) -> None:
        """Tell staging that a load needs nothing below `position`."""
        self._tell_staging(lambda table: table.consume(self._staged, LoadKey(reader.epoch, load), position))

    def close(self, outcome: Outcome) -> None:
        """End the offer with its lease. The blocks are free once the copies that read them have ended."""
        if self.timer:
            self.timer.cancel()
        self._wake()
        self._tell_staging(lambda table: table.remove(self._staged))
        with self._lock:
            self._closed = True
        if earlier := self._after_marks(lambda: None):
            earlier.add_done_callback(lambda _: self.freed.set_result(outcome))
        else:
            self.freed.set_result(outcome)

    async def _coalesced(self, progress: Callable[[], Ready]) -> AsyncGenerator[Ready, None]:
        """Yield `progress()` as it grows, but for small steps, until it covers the lease."""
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
                notice = progress()
                new_pages = sum(notice.blocks) - sent
                if new_pages > 0:
                    due = due or self.loop.time() + NOTICE_SECONDS
                    large = new_pages * self.context.layout.page_bytes >= NOTICE_BYTES
                    all_layers = notice.blocks[0] == notice.blocks[-1]
                    if large or all_layers or self.loop.time() >= due:
                        sent += new_pages
                        due = None
                        yield notice
                        continue
                else:
                    due = None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await changed.wait()
        finally:
            self._followers.discard(changed)

    def _after_marks(self, job: Callable[[], None], *, after_kernels: bool = False) -> Future[None] | None:
        """Run `job` after the marks so far and their copies; without a copy engine, now. A fault revokes."""
        if not self._copies:
            job()
            return None
        try:
            return self._copies.submit(job, after_kernels=after_kernels)
        except RuntimeError as error:
            self._on_fault(error)
            return None

    def _tell_staging(self, event: Callable[[WindowTable], None]) -> None:
        """Queue an event that need not wait for any kernel."""
        staging = self.context.send_staging
        if staging and self._copies and not self._closed:
            self._copies.submit_first(lambda: staging.apply(event))

    def _on_fault(self, error: Exception) -> None:
        self._on_error(LeaseLost(f"the copy engine failed: {error}"))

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
