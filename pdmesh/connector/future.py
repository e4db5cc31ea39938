"""A thread's handle on a coroutine that runs on another thread's loop."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from pdmesh.errors import InvalidRequest

T = TypeVar("T")


def on_loop(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


def check_may_block(loop: asyncio.AbstractEventLoop, call: str) -> None:
    if on_loop(loop):
        raise InvalidRequest(
            f"{call} would block the connector's event loop, which also runs done-callbacks: "
            "await the asynchronous form, or call it from another thread"
        )


class LoopFuture(Future[T]):
    """The future of a coroutine on another thread's loop.

    It ends only when the coroutine has: `cancel` asks that to stop, and the future says when it has stopped.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> None:
        super().__init__()
        self._loop = loop
        loop.call_soon_threadsafe(self._start, work)

    def _start(self, work: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(work)
        self._task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[T]) -> None:
        if task.cancelled():
            super().cancel()
            self.set_running_or_notify_cancel()
        elif error := task.exception():
            self.set_exception(error)
        else:
            self.set_result(task.result())

    def cancel(self) -> bool:
        if not self.done():
            # One turn later, so that the coroutine has begun and its clean-up runs.
            self._loop.call_soon_threadsafe(self._loop.call_soon, lambda: self._task.cancel())
        return self.cancelled()

    def result(self, timeout: float | None = None) -> T:
        if not self.done():
            check_may_block(self._loop, "waiting for this future")
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            check_may_block(self._loop, "waiting for this future")
        return super().exception(timeout)

    def result_or_cancel(self) -> T:
        """Wait for the result. An interrupt cancels the work, and is raised once that has stopped."""
        try:
            return self.result()
        finally:
            self.cancel()
            wait([self])
