"""Worker threads that still work while the interpreter exits, when ThreadPoolExecutor's refuse to."""

import asyncio
import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from pdmesh.tasks import uninterruptible

T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """Run `work` on a thread, to its end. Once the interpreter is exiting and lends none, run it here."""
    try:
        running = asyncio.get_running_loop().run_in_executor(None, work)
    except RuntimeError:
        return work()
    return await uninterruptible(running)


def shared_future() -> Future[Any]:
    """A future that any thread may wait for, and that no waiter can cancel for the others."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Workers:
    """Up to `most` threads, started as they are needed. Jobs begin in the order given."""

    def __init__(self, most: int, name: str) -> None:
        self._most = most
        self._name = name
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._unfinished = 0
        self._closed = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Raises RuntimeError once closed, or if there is no thread and none can be started."""
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError(f"{self._name} is closed")
            if len(self._threads) <= min(self._unfinished, self._most - 1):
                self._hire()
            self._unfinished += 1
            self._jobs.put((job, future))
        return future

    def _hire(self) -> None:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        try:
            thread.start()
            self._threads.append(thread)
        except RuntimeError:
            if not self._threads:
                raise

    def _work(self) -> None:
        # No name is bound to a job, so an idle thread keeps no pool alive.
        for _ in itertools.starmap(self._run, iter(self._jobs.get, None)):
            pass

    def _run(self, job: Callable[[], T], future: Future[T]) -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            self._unfinished -= 1

    def close(self) -> None:
        """Blocks until every job has ended."""
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
