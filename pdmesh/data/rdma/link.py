"""The RDMA link: many reads over the paths to one owner, driven by the event loop.

Reads take turns, a batch at a time, and each batch goes to the path that has least to do. When a path fails,
its batches are posted again on the others, once its NIC can no longer write.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from pdmesh.data.rdma.path import Path
from pdmesh.data.rdma.requests import Batch, RequestPlanner
from pdmesh.data.rdma.slot_reads import SlotBuffers
from pdmesh.data.slots import BUCKET_BYTES, bucket_offset
from pdmesh.data.transport import (
    GRACE_SECONDS,
    SLICE_BYTES,
    SMALL_BYTES,
    Breakage,
    Confirmation,
    Link,
    Read,
    Verdict,
)
from pdmesh.errors import Unavailable
from pdmesh.tasks import Tasks

log = logging.getLogger(__name__)

MAX_SLICE_BYTES = 64 << 20


class _PendingRead:
    """The progress of one read's batches."""

    def __init__(self, batches: Sequence[Batch], *, small: bool) -> None:
        self.unposted = deque(batches)
        self.posted = 0  # on paths that may still write them
        self.small = small
        self.cancelled = False
        self.ended = asyncio.Event()  # set only once every NIC has done with its memory


_Job = tuple[_PendingRead, Batch]


class RdmaLink(Link):
    """A reader's paths to one owner. It has no thread: the loop posts reads and polls for their end.

    It is broken once no path is left. `slots` is the address of the owner's lease slots, if it has any.
    `flush` is called after each read, for a GPU that does not order a NIC's writes before its own work.
    """

    on_degraded: Callable[[], None] | None = None  # called when it lacks a path, and goes on

    def __init__(
        self,
        planner: RequestPlanner,
        paths: Sequence[Path],
        buffers: SlotBuffers,
        slots: int | None = None,
        flush: Callable[[], None] | None = None,
    ) -> None:
        self.geometries = planner.sources
        self.confirms = slots is not None
        self.paths: list[Path] = []  # those that carry reads now
        self._all_paths = paths
        self._planner = planner
        self._buffers = buffers
        self._slots = slots
        self._flush = flush
        self._small: deque[_PendingRead] = deque()  # these two hold the reads with something left to post
        self._large: deque[_PendingRead] = deque()
        self._reads = 0
        self._trials = Tasks()
        self._renewal: asyncio.TimerHandle | None = None
        self._stale = False
        self._loop = asyncio.get_running_loop()

    async def start(self, prove: Callable[[Path], Awaitable[None]]) -> None:
        """Prove every path, and return with the first that works. The others join as they do."""

        async def join(path: Path) -> str:
            try:
                await prove(path)
            except Unavailable as error:
                await path.close()
                return error.message
            self._add(path)
            return ""

        def report(trial: asyncio.Task[str]) -> None:
            if not trial.cancelled() and not trial.exception() and trial.result():
                self.degrade(trial.result())

        trials = [self._trials.spawn(join(path)) for path in self._all_paths]
        while not self.paths:
            if not (running := [trial for trial in trials if not trial.done()]):
                raise Unavailable(trials[0].result() or "its path failed as soon as it was made")
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for trial in trials:
            trial.add_done_callback(report)

    def _add(self, path: Path) -> None:
        if path.breakage:
            return
        path.listener = self
        self.paths.append(path)
        # Twice what the paths take, so that the next slices are planned while those are on the wire.
        capacity = sum(each.max_posted_bytes for each in self.paths)
        self.slice_bytes = min(max(SLICE_BYTES, capacity // 4), MAX_SLICE_BYTES)
        self.window = max(Link.window, 2 * capacity // self.slice_bytes)
        self._post()

    async def read(self, read: Read) -> None:
        await self._read_pages(self._planner.plan(read))

    async def read_slots(self, offset: int, nbytes: int) -> bytes | None:
        if self._slots is None:
            return None
        with self._buffers.reading(self._slots + offset, nbytes) as slot:
            if not slot:
                return None
            await self.perform([slot.batch])
            return bytes(slot.buffer)

    async def read_and_confirm(self, read: Read, confirmation: Confirmation) -> Verdict:
        """A fence orders one queue pair only. So unless the pages are one batch, the token is read later."""
        batches = self._planner.plan(read)
        if self._slots is not None and len(batches) == 1 and batches[0].length < self._planner.limit.requests:
            with self._buffers.reading(self._slots + bucket_offset(confirmation.token), BUCKET_BYTES) as slot:
                if slot:
                    await self._read_pages([slot.after(batches[0])])
                    return Verdict.INTACT if confirmation.token in bytes(slot.buffer) else Verdict.UNKNOWN
        await self._read_pages(batches)
        return await self.confirm(confirmation)

    async def _read_pages(self, batches: Sequence[Batch]) -> None:
        try:
            await self.perform(batches)
        finally:  # what a failed read wrote must not land after the kernels of the blocks' next user
            flushed = self._flush_writes()
        if not flushed:
            self._raise_if_broken()

    def _flush_writes(self) -> bool:
        """Returns False, with the link broken, if the driver fails."""
        try:
            if self._flush:
                self._flush()
        except Unavailable as error:
            self._break(Breakage("error", error.message))
            return False
        return True

    async def perform(self, batches: Sequence[Batch]) -> None:
        """Post `batches` and wait for them. Cancelling stops the posting, and waits for what is posted."""
        self._raise_if_broken()
        nbytes = sum(batch.nbytes for batch in batches)
        pending = _PendingRead(batches, small=nbytes <= SMALL_BYTES + BUCKET_BYTES)
        self._waiting(pending).append(pending)
        self._reads += 1
        try:
            self._post()
            await pending.ended.wait()
        except asyncio.CancelledError:
            await self._withdraw(pending)
            raise
        finally:
            self._reads -= 1
            if self._stale:
                self._loop.call_soon(self._renew)
        if pending.unposted:
            self._raise_if_broken()

    async def _withdraw(self, pending: _PendingRead) -> None:
        pending.cancelled = True
        if pending in self._waiting(pending):
            self._waiting(pending).remove(pending)

        def abort_if_posted() -> None:
            if pending.posted:  # only a flush of the whole queue pair takes a request back
                self.abort()

        overdue = self._loop.call_later(GRACE_SECONDS, abort_if_posted)
        while pending.posted:
            with contextlib.suppress(asyncio.CancelledError):
                await pending.ended.wait()
        overdue.cancel()

    def _waiting(self, pending: _PendingRead) -> deque[_PendingRead]:
        return self._small if pending.small else self._large

    def _post(self) -> None:
        """Post a batch of each waiting read in turn, small reads first, while a path has room."""
        for waiting in self._small, self._large:
            while waiting and self._post_next(waiting):
                pass

    def _post_next(self, waiting: deque[_PendingRead]) -> bool:
        pending = waiting[0]
        batch = pending.unposted[0]
        for path in sorted(self.paths, key=lambda path: path.load):
            if path.try_post(batch, (pending, batch), small=pending.small):
                pending.unposted.popleft()
                pending.posted += 1
                if pending.unposted:
                    waiting.rotate(-1)
                else:
                    waiting.popleft()
                return True
        return False

    def arrived(self, jobs: list[_Job]) -> None:
        for pending, _ in jobs:
            pending.posted -= 1
            self._end_if_settled(pending)
        self._post()

    def failed(self, path: Path) -> None:
        assert path.breakage
        self.paths.remove(path)
        if self.paths:
            self.degrade(f"{path.port.name} failed: {path.breakage.reason}")
        else:
            self._break(path.breakage)

    def lost(self, jobs: list[_Job]) -> None:
        for pending, batch in jobs:
            if not (pending.unposted or pending.cancelled):
                self._waiting(pending).appendleft(pending)
            pending.unposted.appendleft(batch)
            pending.posted -= 1
        for pending in (*self._small, *self._large, *(pending for pending, _ in jobs)):
            self._end_if_settled(pending)
        self._post()

    def _end_if_settled(self, pending: _PendingRead) -> None:
        if not pending.posted and (not pending.unposted or pending.cancelled or self.broken):
            pending.ended.set()

    def degrade(self, reason: str) -> None:
        """Report that the link lacks a path."""
        if self.broken:
            return
        left = ", ".join(path.port.name for path in self.paths)
        log.warning("an RDMA link goes on over %s alone: %s", left, reason)
        if self.on_degraded:
            self.on_degraded()

    def renew_after(self, seconds: float) -> None:
        """From then on, close at the first moment without a read, so that the next load makes a new link."""

        def expire() -> None:
            self._stale = True
            self._renew()

        if self._renewal:
            self._renewal.cancel()
        self._renewal = self._loop.call_later(seconds, expire)

    def _renew(self) -> None:
        if not self._reads:
            self.abort()

    def abort(self) -> None:
        self._break(Breakage("closed", "the link was closed"))

    def _break(self, breakage: Breakage) -> None:
        """Fail every path. A read ends once those that had a batch of it are destroyed, in `lost`."""
        if self.broken:
            return
        self.breakage = breakage
        if self.on_break:
            self._loop.call_soon(self.on_break)
        if self._renewal:
            self._renewal.cancel()
        for path in self._all_paths:
            path.fail(breakage)

    async def close(self) -> None:
        self.abort()
        async with contextlib.AsyncExitStack() as stack:  # each is closed even if this is cancelled
            stack.push_async_callback(self._trials.close)
            for path in self._all_paths:
                stack.push_async_callback(path.close)
