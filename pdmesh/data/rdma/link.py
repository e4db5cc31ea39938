"""Many reads on one queue pair, driven by the event loop.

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
from pdmesh.data.transport import Link, Read
from pdmesh.errors import TransferError

WINDOW_BYTES = 8 << 20
DRAIN_SECONDS = 1.0  # after this a flush is given up, and the queue pair is destroyed undrained


class _PendingRead:
    def __init__(self, requests: Requests, batch_requests: int) -> None:
        self.batches = batches(requests, batch_requests)
        self.unposted: int = requests.shape[1]
        self.posted = 0  # and not yet complete
        self.ended = asyncio.Event()  # set only once the NIC has done with its memory


class _Batch(NamedTuple):
    tag: int
    job: _PendingRead
    requests: int
    nbytes: int


class RdmaLink(Link):
    def __init__(self, queue: Requester, planner: RequestPlanner, silence_seconds: float) -> None:
        self._queue = queue
        self._planner = planner
        self._silence_seconds = silence_seconds
        self._batch_requests = max(1, min(BATCH_REQUESTS, queue.depth // 2))
        self._tags = itertools.count(1)
        self._turns: deque[_PendingRead] = deque()  # the jobs with something left to post
        self._posted: deque[_Batch] = deque()
        self._posted_requests = self._posted_bytes = 0
        self._why_broken = ""
        self._freed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._last_progress = 0.0
        self._timer: asyncio.TimerHandle | None = None  # watches for silence; once broken, bounds the drain
        self._loop.add_reader(queue.fd, self._on_completions)

    async def read(self, read: Read) -> None:
        await self.perform(self._planner.requests(read))

    async def perform(self, requests: Requests) -> None:
        """Cancelling stops the posting, and waits for what is already posted."""
        if self.broken:
            raise TransferError(self._why_broken)
        job = _PendingRead(requests, self._batch_requests)
        self._turns.append(job)
        self._post()
        try:
            await job.ended.wait()
        except asyncio.CancelledError:
            if job in self._turns:
                self._turns.remove(job)
            job.unposted = 0
            while job.posted and not job.ended.is_set():
                with contextlib.suppress(asyncio.CancelledError):
                    await job.ended.wait()
            raise
        if job.unposted or job.posted:
            raise TransferError(self._why_broken)

    def _post(self) -> None:
        if not self._posted:
            self._last_progress = self._loop.time()
        room = self._queue.depth - self._batch_requests
        while self._turns and self._posted_requests <= room and self._posted_bytes < WINDOW_BYTES:
            job = self._turns.popleft()
            requests, nbytes = next(job.batches)
            batch = _Batch(next(self._tags), job, requests.shape[1], nbytes)
            job.unposted -= batch.requests
            job.posted += batch.requests
            if job.unposted:
                self._turns.append(job)
            self._posted.append(batch)  # first, since a post that fails may have posted a part
            self._posted_requests += batch.requests
            self._posted_bytes += nbytes
            try:
                self._queue.post(requests, batch.tag)
            except TransferError as error:
                self._break(error.message)
                return
        if self._posted and not self._timer:
            self._timer = self._loop.call_later(self._silence_seconds, self._check_progress)

    def _on_completions(self) -> None:
        try:
            completions = self._queue.completions()
        except TransferError as error:
            self._break(error.message)
            self._free()
            return
        for tag, failure in completions:
            if failure:
                self._break(f"the read failed: {failure}")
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
        batch.job.posted -= batch.requests
        if not (batch.job.posted or batch.job.unposted):
            batch.job.ended.set()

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
            self._break(f"no read completed for {self._silence_seconds:g} s")

    def abort(self) -> None:
        self._break("the link was closed")

    def _break(self, why: str) -> None:
        if self.broken:
            return
        self.broken, self._why_broken = True, why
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
            for job in (*self._turns, *(batch.job for batch in self._posted)):
                job.ended.set()
            self._freed.set()

    async def close(self) -> None:
        self.abort()
        try:
            await self._freed.wait()
        finally:
            self._free()
