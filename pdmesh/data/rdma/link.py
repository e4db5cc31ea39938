"""The RDMA link: many reads on one queue pair, driven by the event loop.

A queue pair completes its requests in the order of posting. So reads take turns, a batch at a time, and only
enough is posted to keep the wire busy: that is all that a small read can be stuck behind.
"""

import asyncio
import contextlib
import itertools
from collections import deque
from typing import NamedTuple

from pdmesh.data.rdma.queues import Requester
from pdmesh.data.rdma.requests import BATCH_REQUESTS, RequestPlanner, Requests, batches
from pdmesh.data.transport import GRACE_SECONDS, Breakage, Link, Read
from pdmesh.errors import TransferError

MAX_POSTED_BYTES = 8 << 20
DRAIN_SECONDS = 1.0  # after this a flush is given up, and the queue pair is destroyed undrained


class _PendingRead:
    """The progress of one read's work requests."""

    def __init__(self, requests: Requests, batch_requests: int) -> None:
        self.batches = batches(requests, batch_requests)
        self.unposted: int = requests.shape[1]
        self.posted = 0  # and not yet complete
        self.ended = asyncio.Event()  # set only once the NIC has done with its memory


class _Batch(NamedTuple):
    """Work requests that were posted together. Only the last is signalled, with `tag`."""

    tag: int
    pending: _PendingRead
    requests: int
    nbytes: int


class RdmaLink(Link):
    """A reader's queue pair to one owner. It has no thread: the loop posts reads and polls for their end."""

    def __init__(self, queue: Requester, planner: RequestPlanner, silence_seconds: float) -> None:
        self._queue = queue
        self._planner = planner
        self._silence_seconds = silence_seconds
        self._batch_requests = max(1, min(BATCH_REQUESTS, queue.depth // 2))
        self._tags = itertools.count(1)
        self._round_robin: deque[_PendingRead] = deque()  # the reads with something left to post
        self._posted: deque[_Batch] = deque()
        self._posted_requests = 0
        self._posted_bytes = 0
        self._freed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._last_progress = 0.0
        self._timer: asyncio.TimerHandle | None = None  # watches for silence; once broken, bounds the drain
        self._loop.add_reader(queue.fd, self._on_completions)

    async def read(self, read: Read) -> None:
        await self.perform(self._planner.requests(read))

    async def perform(self, requests: Requests) -> None:
        """Post `requests` and wait for them. Cancelling stops the posting, and waits for what is posted."""
        self._raise_if_broken()
        pending = _PendingRead(requests, self._batch_requests)
        self._round_robin.append(pending)
        self._post()
        try:
            await pending.ended.wait()
        except asyncio.CancelledError:
            if pending in self._round_robin:
                self._round_robin.remove(pending)
            pending.unposted = 0

            def abort_if_posted() -> None:
                if pending.posted:  # only a flush of the whole queue pair takes a request back
                    self.abort()

            overdue = self._loop.call_later(GRACE_SECONDS, abort_if_posted)
            while pending.posted and not pending.ended.is_set():
                with contextlib.suppress(asyncio.CancelledError):
                    await pending.ended.wait()
            overdue.cancel()
            raise
        if pending.unposted or pending.posted:
            self._raise_if_broken()

    def _post(self) -> None:
        """Post a batch of each pending read in turn, while the queue has room."""
        if not self._posted:
            self._last_progress = self._loop.time()
        room = self._queue.depth - self._batch_requests
        while self._round_robin and self._posted_requests <= room and self._posted_bytes < MAX_POSTED_BYTES:
            pending = self._round_robin.popleft()
            requests, nbytes = next(pending.batches)
            batch = _Batch(next(self._tags), pending, requests.shape[1], nbytes)
            pending.unposted -= batch.requests
            pending.posted += batch.requests
            if pending.unposted:
                self._round_robin.append(pending)
            self._posted.append(batch)  # first, since a post that fails may have posted a part
            self._posted_requests += batch.requests
            self._posted_bytes += nbytes
            try:
                self._queue.post(requests, batch.tag)
            except TransferError as error:
                self._break(Breakage("error", error.message))
                return
        if self._posted and not self._timer:
            self._timer = self._loop.call_later(self._silence_seconds, self._check_progress)

    def _on_completions(self) -> None:
        try:
            completions = self._queue.completions()
        except TransferError as error:
            self._break(Breakage("error", error.message))
            self._free()
            return
        for tag, failure in completions:
            if failure:
                self._break(Breakage("error", f"the read failed: {failure}"))
            if not self.broken:
                self._complete(self._posted.popleft())
            elif self._posted and tag == self._posted[-1].tag:  # drained
                self._free()
        if not self.broken:
            self._post()

    def _complete(self, batch: _Batch) -> None:
        self._last_progress = self._loop.time()
        self._posted_requests -= batch.requests
        self._posted_bytes -= batch.nbytes
        batch.pending.posted -= batch.requests
        if not (batch.pending.posted or batch.pending.unposted):
            batch.pending.ended.set()

    def _check_progress(self) -> None:
        self._on_completions()  # it may be this process that was silent
        if self.broken:
            return
        left = self._last_progress + self._silence_seconds - self._loop.time()
        if not self._posted:
            self._timer = None
        elif left > 0:
            self._timer = self._loop.call_later(left, self._check_progress)
        else:
            self._break(Breakage("silence", f"no read completed for {self._silence_seconds:g} s"))

    def abort(self) -> None:
        self._break(Breakage("closed", "the link was closed"))

    def _break(self, breakage: Breakage) -> None:
        """Fail the link and flush the queue pair. Its reads end once it has drained, in `_free`."""
        if self.broken:
            return
        self.breakage = breakage
        if self.on_break:
            self._loop.call_soon(self.on_break)
        if self._timer:
            self._timer.cancel()
        self._queue.flush()
        self._timer = self._loop.call_later(DRAIN_SECONDS if self._posted else 0, self._free)

    def _free(self) -> None:
        """Destroy the queue pair, and only then let the reads on it end."""
        if self._freed.is_set():
            return
        assert self._timer
        self._timer.cancel()
        self._loop.remove_reader(self._queue.fd)
        try:
            self._queue.close()
        finally:  # that fails only if the device has been removed, and then it writes nothing either
            for pending in (*self._round_robin, *(batch.pending for batch in self._posted)):
                pending.ended.set()
            self._freed.set()

    async def close(self) -> None:
        self.abort()
        try:
            await self._freed.wait()
        finally:
            self._free()
