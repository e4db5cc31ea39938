"""The owner of asyncio tasks, and a wait that keeps memory safe under cancellation."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Sequence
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
    """The owner of a group of tasks, none of which outlives `close`.

    By default a task that fails is logged, and the rest go on. With `fail_fast` it cancels the rest, and its
    error is kept in `failure` for the owner to raise. Unlike a TaskGroup, this never cancels the owner's own
    task, which would stay marked as being cancelled. `on_done` is called each time that a task has ended.
    """

    def __init__(self, *, fail_fast: bool = False, on_done: Callable[[], None] | None = None) -> None:
        self.failure: BaseException | None = None
        self._fail_fast = fail_fast
        self._on_done = on_done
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
        error = None if task.cancelled() else task.exception()
        if error and not self._fail_fast:
            log.error("a background task failed", exc_info=error)
        elif error and not self.failure:
            self.failure = error
            for other in self._running:
                other.cancel()
        if self._on_done:
            self._on_done()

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


async def run_all(works: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Run `works` together and return their results, or raise the first failure.

    A failure or a cancellation stops them all, and is raised only once every one has ended.
    """
    if len(works) == 1:
        return [await works[0]]
    tasks = Tasks(fail_fast=True)
    spawned = [tasks.spawn(work) for work in works]
    try:
        if spawned:
            await asyncio.wait(spawned)
    finally:
        await tasks.close()
    if tasks.failure:
        raise tasks.failure
    return [task.result() for task in spawned]


async def merged(*streams: AsyncIterator[T]) -> AsyncGenerator[T, None]:
    """Yield the items of `streams` as they come, and then raise the first failure, which stops them all.

    Items that the caller has yet to take are kept, so it is for short streams. Closing it stops them too.
    """
    items: deque[T] = deque()
    changed = asyncio.Event()
    tasks = Tasks(fail_fast=True, on_done=changed.set)

    async def drain(stream: AsyncIterator[T]) -> None:
        async for item in stream:
            items.append(item)
            changed.set()

    try:
        for stream in streams:
            tasks.spawn(drain(stream))
        while items or len(tasks):
            if items:
                yield items.popleft()
            else:
                changed.clear()
                await changed.wait()
    finally:
        await tasks.close()
    if tasks.failure:
        raise tasks.failure
