"""Threads for blocking work: `in_thread` for one call, and `Executor` for threads of an object's own."""

import asyncio
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from pdmesh.tasks import uninterruptible

log = logging.getLogger(__name__)
T = TypeVar("T")
THREAD_LIMITS = "ulimit -u, and the container's pids.max"


async def in_thread(work: Callable[[], T]) -> T:
    """Run `work` on a thread of the event loop's default executor, and return its result.

    A cancelled caller still waits for it to end. If no thread can be had, as while the interpreter exits,
    `work` runs on the caller's thread.
    """
    outcome: Future[T] = shared_future()
    claim = threading.Lock()

    def run_once() -> None:
        if claim.acquire(blocking=False):
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    try:
        asyncio.get_running_loop().run_in_executor(None, run_once)
    except RuntimeError:  # an executor that fails to start a thread has queued the job all the same
        run_once()
    return await uninterruptible(asyncio.wrap_future(outcome))


def shared_future() -> Future[Any]:
    """A future that any thread may wait for, and that no waiter can cancel for the others."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Executor:
    """A pool of up to `threads` daemon threads, started as they are needed. Jobs begin in the order given.

    Unlike ThreadPoolExecutor it accepts jobs while the interpreter exits, and a job that never returns, such
    as a read from a hung mount, cannot hold up the exit. For such work it can also refuse jobs: while
    `max_queued` are waiting, and while no job has ended for `stall_timeout` seconds although one is running.
    """

    def __init__(
        self, name: str, threads: int = 1, *, max_queued: float = math.inf, stall_timeout: float = math.inf
    ) -> None:
        self._name = f"pdmesh-{name}"
        self._max_threads = threads
        self._max_queued = max_queued
        self._stall_timeout = stall_timeout
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._unfinished = 0  # queued or running
        self._last_progress = 0.0  # when a job last ended, or came to an idle executor
        self._failed_starts = 0
        self._closed = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Queue `job`. Raises RuntimeError if closed, full or stalled, or if no thread can be had."""
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError(f"{self._name} is closed")
            if not self._unfinished:
                self._last_progress = time.monotonic()
            elif time.monotonic() - self._last_progress > self._stall_timeout:
                raise RuntimeError(f"{self._name} has ended no job for {self._stall_timeout:g} s")
            elif self._unfinished - len(self._threads) >= self._max_queued:
                raise RuntimeError(f"{self._name} already has {self._max_queued} jobs queued")
            all_busy = self._unfinished >= len(self._threads)
            if all_busy and len(self._threads) < self._max_threads:
                self._start_thread()
            self._unfinished += 1
            self._jobs.put((job, future))
        return future

    def try_submit(self, job: Callable[[], object]) -> bool:
        """Queue a job that nobody waits for, so its failure is logged. Returns False if it was refused."""
        try:
            future = self.submit(job)
        except RuntimeError:
            return False
        future.add_done_callback(self._log_failure)
        return True

    def close(self, timeout: float | None = None) -> None:
        """Refuse new jobs, and block until the accepted ones have ended or `timeout` seconds have passed.

        Jobs that are left after the timeout still run. It may be called again.
        """
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._jobs.put(None)
        started = time.monotonic()
        for thread in self._threads:
            thread.join(None if timeout is None else max(0, started + timeout - time.monotonic()))

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:  # the interpreter is exiting, or the process is at its limit of threads
            shortage = f"{self._name} is short of threads: {error} (see {THREAD_LIMITS})"
            if not self._threads:
                raise RuntimeError(shortage) from None
            self._failed_starts += 1
            if self._failed_starts.bit_count() == 1:  # so that it cannot flood the log
                log.warning("%s; it goes on with %d", shortage, len(self._threads))
        else:
            self._threads.append(thread)

    def _work(self) -> None:
        while item := self._jobs.get():
            self._run(*item)
            del item  # or an idle thread would keep its last job alive, and with it a KV pool

    def _run(self, job: Callable[[], T], future: Future[T]) -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            self._unfinished -= 1
            self._last_progress = time.monotonic()

    def _log_failure(self, future: Future[Any]) -> None:
        if error := future.exception():
            log.error("a job of %s failed", self._name, exc_info=error)
