"""Two asyncio idioms that keep memory safe under cancellation."""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")


async def uninterruptible(work: Awaitable[T]) -> T:
    """Await `work` until it ends, however often the caller is cancelled; only then pass that on.

    For work that touches memory which the caller frees when it returns.
    """
    future = asyncio.ensure_future(work)
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        if not future.cancelled():
            future.exception()  # the cancellation outranks it
        raise cancelled
    return future.result()


class Tasks:
    """The owner of background tasks. Unlike in a TaskGroup, one that fails is logged and the rest go on."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)

    async def join(self) -> None:
        """Wait until every task has ended, also those spawned meanwhile."""
        while self._running:
            await uninterruptible(asyncio.wait(list(self._running)))

    async def close(self, grace: float = 0) -> None:
        """Cancel every task that is still running after `grace` seconds, and wait until all have ended."""
        if grace and self._running:
            await asyncio.wait(self._running, timeout=grace)
        for task in self._running:
            task.cancel()
        await self.join()
