"""A path: the queue pairs between one of a reader's ports and one of an owner's, driven by the event loop.

A queue pair completes its requests in the order of posting, so small reads have one of their own, and the
batches of large ones take turns on the others. A path fails as a whole.
"""

import asyncio
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pdmesh.data.rdma.handshake import RegisteredRegion
from pdmesh.data.rdma.posting import KeyedRequests
from pdmesh.data.rdma.queues import Requester
from pdmesh.data.rdma.requests import MAX_BATCH_BYTES, MAX_BATCH_REQUESTS, Batch, BatchLimit, Segment
from pdmesh.data.rdma.verbs import SEND_FENCE
from pdmesh.data.transport import Breakage
from pdmesh.errors import TransferError

# Beside a busy thread the loop can wait 5 ms for the GIL, so what is posted must keep the port busy as long.
POSTED_SECONDS = 0.005
MIN_POSTED_BYTES = 8 << 20
DRAIN_SECONDS = 1.0  # after this a flush is given up, and the queue pairs are destroyed undrained


class Listener(Protocol):
    """Whoever posts on a path. Each batch comes back once, by the `job` that it was posted with."""

    def arrived(self, jobs: list[Any]) -> None:
        """These batches are complete."""

    def failed(self, path: "Path") -> None:
        """The path has its `breakage`, and takes no more. Its NIC may still write."""

    def lost(self, jobs: list[Any]) -> None:
        """The path is closed and writes nothing more. These batches may not have arrived."""


class _SendQueue:
    """What is posted on one queue pair, and not yet complete."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.requests = 0
        self.last_progress = 0.0


class _Posted(NamedTuple):
    queue: _SendQueue
    requests: int
    nbytes: int
    job: Any


class Path:
    """Connected queue pairs, with the keys under which their two NICs know each window."""

    def __init__(
        self,
        queues: Requester,
        theirs: Sequence[RegisteredRegion],
        ours: Sequence[RegisteredRegion],
        silence_seconds: float,
    ) -> None:
        self.port = queues.port
        self.listener: Listener | None = None
        self.breakage: Breakage | None = None
        self._queues = queues
        self._theirs = [(window.key, window.iova - window.address) for window in theirs]
        self._ours = [(window.key, window.iova - window.address) for window in ours]
        self._small, *large = (_SendQueue(index) for index in range(queues.count))
        # A version 1 owner has one queue pair, on which small reads would wait for all that is posted.
        self._large = large or [self._small]
        line_rate = self.port.gbits / 8 * 1e9 if large else 0
        self.max_posted_bytes = max(MIN_POSTED_BYTES, int(line_rate * POSTED_SECONDS))
        self.batch_limit = BatchLimit(
            requests=min(MAX_BATCH_REQUESTS, max(1, queues.depth // 2)),
            nbytes=min(MAX_BATCH_BYTES, self.max_posted_bytes // 4),
            message_bytes=queues.max_message,
        )
        self.posted_bytes = 0
        self._posted: dict[int, _Posted] = {}  # by tag
        self._undrained: set[int] = set()
        self._tags = itertools.count(1)
        self._silence_seconds = silence_seconds
        self._idle = asyncio.Event()  # set when a trial has arrived, or the path is closed
        self._closed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None  # watches for silence; once failed, bounds the drain
        self._loop.add_reader(queues.fd, self._on_completions)

    @property
    def load(self) -> float:
        return self.posted_bytes / self.max_posted_bytes

    def try_post(self, batch: Batch, job: Any, *, small: bool) -> bool:
        """Post `batch` if there is room for it."""
        if small:
            queue = self._small
        elif self.posted_bytes < self.max_posted_bytes:
            queue = min(self._large, key=lambda each: each.requests)
        else:
            return False
        if queue.requests + batch.length > self._queues.depth:
            return False
        keyed = [self._keyed(segment) for segment in batch.segments]
        self._post(_Posted(queue, batch.length, batch.nbytes, job), keyed, SEND_FENCE if batch.fenced else 0)
        return True

    async def trial(self, requests: Sequence[KeyedRequests]) -> None:
        """Make a few single READs on a path that has no listener yet.

        However this ends, nothing writes afterwards: unless they have arrived, the path is closed.
        """
        try:
            for each in requests:
                if not self.breakage:
                    self._idle.clear()
                    self._post(_Posted(self._small, 1, each.lengths[0], None), [each], 0)
                    await self._idle.wait()
            if self.breakage:
                raise TransferError(self.breakage.reason)
        except BaseException:
            await self.close()
            raise

    def _keyed(self, segment: Segment) -> KeyedRequests:
        (rkey, their_shift), (lkey, our_shift) = self._theirs[segment.theirs], self._ours[segment.ours]
        requests = segment.requests
        if their_shift or our_shift:
            requests = requests + np.array([[their_shift], [our_shift], [0]])
        return KeyedRequests(rkey, lkey, *requests.tolist())

    def _post(self, posted: _Posted, keyed: Sequence[KeyedRequests], flags: int) -> None:
        queue, tag = posted.queue, next(self._tags)
        if not queue.requests:
            queue.last_progress = self._loop.time()
        self._posted[tag] = posted  # first, since a post that fails may have posted a part
        queue.requests += posted.requests
        self.posted_bytes += posted.nbytes
        if not self._timer:
            self._timer = self._loop.call_later(self._silence_seconds, self._check_progress)
        try:
            self._queues.post(queue.index, keyed, tag, flags)
        except TransferError as error:
            self.fail(Breakage("error", error.message))

    def _on_completions(self) -> None:
        try:
            completions = self._queues.completions()
        except TransferError as error:
            self.fail(Breakage("error", error.message))
            self._destroy()
            return
        now = self._loop.time()
        arrived = []
        for tag, failure in completions:
            if failure:
                self.fail(Breakage("error", f"the read failed: {failure}"))
            if self.breakage:
                self._undrained.discard(tag)
                continue
            queue, requests, nbytes, job = self._posted.pop(tag)
            queue.requests -= requests
            queue.last_progress = now
            self.posted_bytes -= nbytes
            arrived.append(job)
        if arrived and self.listener:
            self.listener.arrived(arrived)
        elif arrived:
            self._idle.set()
        if self.breakage and not self._undrained:
            self._destroy()

    def _check_progress(self) -> None:
        self._on_completions()  # it may be this process that was silent
        if self.breakage:
            return
        busy = [queue.last_progress for queue in (self._small, *self._large) if queue.requests]
        if not busy:
            self._timer = None
        elif (left := min(busy) + self._silence_seconds - self._loop.time()) > 0:
            self._timer = self._loop.call_later(left, self._check_progress)
        else:
            self.fail(Breakage("silence", f"no read completed for {self._silence_seconds:g} s"))

    def fail(self, breakage: Breakage) -> None:
        """Flush the queue pairs. They are destroyed once they have drained."""
        if self.breakage:
            return
        self.breakage = breakage
        if self._timer:
            self._timer.cancel()
        self._undrained = set(self._posted)
        self._queues.flush()
        self._timer = self._loop.call_later(DRAIN_SECONDS if self._posted else 0, self._destroy)
        if self.listener:
            self.listener.failed(self)

    def _destroy(self) -> None:
        """Destroy the queue pairs, and only then give back what was on them."""
        if self._closed.is_set():
            return
        assert self._timer
        self._timer.cancel()
        self._loop.remove_reader(self._queues.fd)
        self._queues.close()
        self._closed.set()
        self._idle.set()
        if self.listener:
            self.listener.lost([posted.job for posted in self._posted.values()])

    async def close(self) -> None:
        """Fail, and wait until nothing can write. If cancelled, it does not wait for the drain."""
        self.fail(Breakage("closed", "the link was closed"))
        try:
            await self._closed.wait()
        finally:
            self._destroy()
